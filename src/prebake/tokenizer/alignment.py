"""Which characters each token stands for, worked out from the ids, since `tokenizers` 1.0 gives no offsets.

The text is rewritten as the model sees it, a character at a time, so that every byte knows the character it came
from. The tokens' spellings are then laid along those bytes. The result is that of the library before 1.0.
"""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from prebake.errors import DataError
from prebake.tokenizer.library import normalizer
from prebake.tokenizer.spec import BYTE_PIECES, steps

_GAP = b"\xff"  # stands for whitespace that is in no token; UTF-8 never holds this byte
_DROP_WHITESPACE = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")
_WHITESPACE = r"[^\S\x1c-\x1f]"  # Python alone counts those four separators as whitespace
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_BYTE_OF = {ord(piece): byte for byte, piece in enumerate(BYTE_PIECES)}

SeenBytes = tuple[bytes, int, int]  # bytes as the model sees them, and the range of characters that they came from


class Aligner:
    """Finds each token's characters. It takes the `stages` of a tokenizer.json, and the function to `encode` by it."""

    def __init__(self, stages: dict[str, Any], unknown_id: int | None, encode: Callable[[str], list[int]]) -> None:
        self._encode, self._unknown_id = encode, unknown_id
        self._model = stages["model"]
        vocab = msgspec.json.decode(self._model["vocab"])
        numbered = vocab.items() if isinstance(vocab, dict) else ((p, n) for n, (p, _) in enumerate(vocab))
        self._pieces = {number: piece for piece, number in numbered}
        normalizing, splitting = steps(stages.get("normalizer")), steps(stages.get("pre_tokenizer"))
        self._byte_level = any(step["type"] == "ByteLevel" for step in splitting)
        self._drops_whitespace = any(step["type"] in _DROP_WHITESPACE for step in splitting)
        self._space_mark = next((step["replacement"] for step in splitting if step["type"] == "Metaspace"), " ")
        drops_bytes = self._byte_level and unknown_id is None
        self._lacked = bytes(byte for point, byte in _BYTE_OF.items() if drops_bytes and chr(point) not in vocab)

        # Steps that act on the ends of a text would act on every character here.
        within = [step for step in normalizing if step["type"] not in ("Prepend", "Strip")]
        self._normalize = normalizer({"type": "Sequence", "normalizers": within}) if within else str
        self._strips = any(step["type"] == "Strip" and step["strip_left"] for step in normalizing)
        self._prefix = b"".join(self._seen(step["prepend"]) for step in normalizing if step["type"] == "Prepend")
        self._replaced = _replaced_together(within)
        self._added = {token["id"]: token for token in stages["added_tokens"]}
        self._matched_raw = {n for n, token in self._added.items() if not (token["normalized"] and normalizing)}
        self._spelling = functools.cache(self._spell)
        self._cluster_parts = functools.lru_cache(maxsize=2**16)(self._divide)

    def ranges(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        """The range of characters of each of `ids`, which are the ids of `text`."""
        parts = list(self._parts(text, ids))
        seen = b"".join(part[0] for part in parts) + _GAP
        sizes = [*(len(part[0]) for part in parts), 1]
        starts, stops = (np.repeat([*(part[side] for part in parts), len(text)], sizes).tolist() for side in (1, 2))
        ranges, at, end = [], 0, len(seen) - 1
        for number, following in itertools.zip_longest(ids, ids[1:]):
            while at < end and seen[at] == _GAP[0]:
                at += 1
            spelling = self._spelling(number)
            if not seen.startswith(spelling, at):
                if number == self._unknown_id:
                    spelling = self._unknown_run(seen, at, following)
                else:  # an added token that is also in the vocabulary may have come from the model
                    at, spelling = _find(seen, at, self._spell_piece(number) if number in self._pieces else spelling)
            ranges.append((starts[at], stops[max(at, at + len(spelling) - 1)]))
            at += len(spelling)
        return ranges

    def _unknown_run(self, seen: bytes, at: int, following: int | None) -> bytes:
        """The bytes from `at` on that one unknown token stands for."""

        def goes_beyond(size: int) -> bool:
            ids = self._encode(seen[at : at + size].replace(_GAP, b" ").decode(errors="ignore"))
            return self._unknown_id in ids[:-1]

        size = 8
        while at + size < len(seen) and not goes_beyond(size):
            size *= 2
        run = seen[at : at + bisect.bisect(range(1, size + 1), False, key=goes_beyond)]
        if following in self._matched_raw:  # cut short, an added token would pass for unknown characters
            added = self._spelling(following)
            run = run[: len(seen[at : at + len(run) + len(added)].partition(added)[0])]
        return run.partition(_GAP)[0].decode(errors="ignore").encode()

    def _parts(self, text: str, ids: Sequence[int]) -> Iterator[SeenBytes]:
        done = 0
        for match in self._added_pattern(frozenset(self._matched_raw.intersection(ids))).finditer(text):
            yield from self._parts_between(text, done, match.start())
            yield match[match.lastindex or 0].encode(), *match.span()
            done = match.end()
        yield from self._parts_between(text, done, len(text))

    def _added_pattern(self, ids: frozenset[int]) -> re.Pattern[str]:
        """Finds these added tokens, with the whitespace that they swallow."""
        patterns = []
        for token in sorted((self._added[number] for number in ids), key=lambda token: -len(token["content"])):
            pattern = f"({re.escape(token['content'])})"
            pattern = rf"(?<!\w){pattern}(?!\w)" if token["single_word"] else pattern
            patterns.append(f"{_WHITESPACE}*" * token["lstrip"] + pattern + f"{_WHITESPACE}*" * token["rstrip"])
        return re.compile("|".join(patterns) or "(?!)")

    def _parts_between(self, text: str, start: int, stop: int) -> Iterator[SeenBytes]:
        """The parts of a stretch that holds no added token, which the library normalizes on its own."""
        if self._strips:
            start = stop - len(text[start:stop].lstrip())
        if start < stop:
            yield self._prefix, start, start + 1
        for match in self._replaced.finditer(text, start, stop):
            at = match.start()
            for seen, place in self._cluster_parts(match[0]):
                yield seen, at + place, at + place + 1

    def _divide(self, cluster: str) -> list[tuple[bytes, int]]:
        """What the normalizer makes of characters that it may treat as one, and which of them each part stands for."""
        whole, each = self._seen(cluster), [self._seen(character) for character in cluster]
        if whole == b"".join(each):
            return list(zip(each, range(len(cluster)), strict=True))
        return [(whole, 0 if unicodedata.category(cluster[-1])[0] in "MLC" else len(cluster) - 1)]

    def _seen(self, text: str) -> bytes:
        text = self._normalize(text)
        if self._drops_whitespace:
            words = re.split(_WHITESPACE, text)
            return _GAP.join(word.replace(self._space_mark, " ").encode() for word in words)
        return text.replace(self._space_mark, " ").encode().translate(None, self._lacked)

    def _spell(self, number: int) -> bytes:
        """A token's bytes, written as `_seen` writes text."""
        if token := self._added.get(number):
            content: str = token["content"]
            return content.encode() if number in self._matched_raw else self._prefix + self._seen(content)
        return self._spell_piece(number)

    def _spell_piece(self, number: int) -> bytes:
        piece: str = self._pieces[number]
        if self._model.get("byte_fallback") and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        piece = piece.removeprefix(self._model.get("continuing_subword_prefix") or "") or piece
        piece = piece.removesuffix(self._model.get("end_of_word_suffix") or "") or piece
        if self._byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1")
        return piece.replace(self._space_mark, " ").encode()


def _find(seen: bytes, at: int, spelling: bytes) -> tuple[int, bytes]:
    """The place and the bytes of a token that does not simply come next."""
    if spelling.startswith(b" ") and seen.startswith(spelling[1:], at):  # the pre-tokenizer added that space
        return at, spelling[1:]
    if (found := seen.find(spelling, at)) >= 0:  # what lies before it was dropped
        return found, spelling
    raise DataError(
        "Under tokenizers 1.0 prebake cannot tell which characters this tokenizer's tokens stand for, "
        "which the loss mask needs.\nUse an earlier release: pip install 'tokenizers<1'"
    )


def _replaced_together(normalizing: list[dict[str, Any]]) -> re.Pattern[str]:
    """Divides a text into what a normalizer treats as one: a `Replace` step's match, or a letter with its marks."""
    if not normalizing:
        return re.compile(".", re.DOTALL)
    patterns = []
    for pattern in (step["pattern"] for step in normalizing if step["type"] == "Replace"):
        try:
            patterns.append(re.compile(pattern.get("Regex") or re.escape(pattern["String"])).pattern)
        except re.error:  # in a dialect that Python lacks
            continue
    return re.compile("|".join([*patterns, f"\r\n|.[{_joining()}]*"]), re.DOTALL)


@functools.cache
def _joining() -> str:
    """The characters that join the one before: combining marks, and Hangul's vowels and final consonants."""
    marks = (chr(point) for point in range(0x300, 0x20000))
    return "".join(mark for mark in marks if unicodedata.category(mark)[0] == "M") + "\u1160-\u11ff\uff9e\uff9f\u200d"
