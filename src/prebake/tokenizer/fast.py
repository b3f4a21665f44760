"""The fast engine, gigatoken. Texts on which it may differ from the reference go to the reference.

gigatoken ignores the settings of a tokenizer.json that it does not know, so it gets only the forms that the tests
prove exact. A token that it may get wrong gets a stand-in id above the vocabulary, which marks its text as doubtful.
"""

import functools
import mmap
import re
import string
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

import msgspec
import numpy as np
from gigatoken import Tokenizer
from numpy.typing import NDArray

from prebake.order.arrays import offsets_of, run_of
from prebake.tokenizer.library import Flat
from prebake.tokenizer.reference import Reference, plain_stages
from prebake.tokenizer.spec import BYTE_PIECES, MARKED_SPACE, AddedToken, TokenizerSpec, steps
from prebake.tokenizer.specials import any_of

_ISOLATING = (("Isolated", False), ("Removed", True))  # a Split's `behavior` and `invert`

# gigatoken's cache of words has no bound, so it is loaded anew once the process has grown by so many bytes.
CACHE = 224 * 2**20
# The same if one batch adds so many. Its table has then doubled to 128 MiB, and would soon take three times as much.
_LEAP = 56 * 2**20

PIECE = 2**18  # characters
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_SHORTEST_OPENING = 256  # bytes
_ASCII = bytes(range(128))
_UNSEEN, _PLAIN, _DIGIT, _DOUBTFUL = range(4)
# gigatoken knows Unicode 17, the reference's patterns Unicode 16, and its NFC only Unicode 9. These hold the characters
# that the two treat differently. Those that Python does not know are doubtful too, since a later reference may.
_NEWER = re.compile(
    "[\u0295\u07fd\u088f-\u08d3\u09fe\u0c3c\u0c5c\u0cdc\u0d3b\u0d3c\u0eba\u1715\u1abf-\u1aff\u1df6-\u1dfa\u20c1\u2b96"
    "\ua7ce\ua7cf\ua7d2\ua7d4\ua7f1\ua82c\ufbc3-\ufbd2\ufd90\ufd91\ufdc8-\ufdce"
    "\U00010500-\U00011fff\U00016100-\U0001cfff\U0001e000-\U0001e7df\U0001f6d8\U0001f777-\U0001f77a"
    "\U0001f8d0-\U0001f8d8\U0001fa54-\U0001fa57\U0001fa8a\U0001fa8e\U0001fac8\U0001facd\U0001faea\U0001faef\U0001fbfa"
    "\U0002b73a-\U0002b73f\U0002cea2-\U0002cead\U000323b0-\U0003347f]"
)


class Setup(NamedTuple):
    """A tokenizer.json as gigatoken needs it, and what the caller must do for the rest."""

    json: bytes
    has_stand_ins: bool
    byte_level: bool  # else it is of SentencePiece's sort, which needs no tables of Unicode
    isolates_digits: bool  # those of ASCII are added tokens; the caller splits a text at the others
    matches_after_nfc: bool  # some added tokens are found in the normalized text
    dividers: list[str]  # added tokens before which a text may be cut in two, without a change to its ids
    divides_at_spaces: bool  # the same holds for a space between two words


def set_up(spec: TokenizerSpec) -> Setup:
    """Raises ValueError for a tokenizer that gigatoken would misread."""
    stages = plain_stages(spec)
    model, added = stages["model"], stages["added_tokens"]
    splitting, normalizing = steps(stages.get("pre_tokenizer")), steps(stages.get("normalizer"))
    byte_level = not model.get("byte_fallback")
    digits = byte_level and splitting[:1] == [{"type": "Digits", "individual_digits": True}]
    _require("merges" in model and not model.get("continuing_subword_prefix") and not model.get("end_of_word_suffix"))
    vocab = msgspec.json.decode(model["vocab"], type=dict[str, int])
    if byte_level:
        *splits, last = splitting[digits:]
        _require(last["type"] == "ByteLevel" and last.get("use_regex", True) != bool(splits))
        _require(all(map(_isolates_matches, splits)) and not (digits and splits))
        _require(not (last["add_prefix_space"] and len(splitting) > 1))
        _require(all(step["type"] == "NFC" for step in normalizing))
        stages["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*splits, last]} if splits else last
        # No text gives such a piece, but gigatoken would take it for the one that stands for the same bytes.
        if (foreign := re.compile(f"[^{re.escape(BYTE_PIECES)}]")).search("".join(vocab)):
            model["vocab"] = vocab = {piece: number for piece, number in vocab.items() if not foreign.search(piece)}
    else:
        _require(not model.get("ignore_merges"))
        _require(all(step["type"] == "Prepend" or "String" in step.get("pattern", ()) for step in normalizing))
    needed = BYTE_PIECES if byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    if lacking := [piece for piece in needed if piece not in vocab]:
        model["vocab"] = vocab | {piece: spec.vocab_size + number for number, piece in enumerate(lacking)}
    doubtful = set(_found_otherwise(spec.added, byte_level))
    for number, token in enumerate(token for token in added if token["content"] in doubtful):
        token["id"] = spec.vocab_size + len(lacking) + number
    if digits:
        taken = {token.content for token in spec.added}
        _require(all(c.isascii() or unicodedata.category(c)[0] != "N" for c in "".join(taken)))
        _require(set(string.digits) <= vocab.keys())
        added += [{"id": vocab[digit], "content": digit} for digit in string.digits if digit not in taken]
    late = [token.content for token in spec.added if token.normalized and byte_level and normalizing]
    _require(all(unicodedata.is_normalized("NFC", token) for token in late))
    text, stand_ins = msgspec.json.encode(stages), bool(lacking or doubtful)
    spanning = any(t.single_word or re.search(r"\w ", t.content + " " * t.rstrip) for t in spec.added)
    return Setup(text, stand_ins, byte_level, digits, bool(late), _dividers(spec.added), byte_level and not spanning)


def _dividers(added: Sequence[AddedToken]) -> list[str]:
    """The tokens whose first character is inside no token, and begins none that depends on what stands before it."""
    unsafe = {character for token in added for character in token.content[1:]}
    unsafe |= {token.content[0] for token in added if token.lstrip or token.single_word}
    return [t.content for t in added if not (t.normalized or t.content[0] in unsafe or t.content[0].isspace())]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("gigatoken would misread this tokenizer")


def _isolates_matches(step: dict[str, Any]) -> bool:
    """Whether a step makes a word of each match of a pattern. gigatoken refuses the patterns that it does not know."""
    pattern = step.get("pattern", {}).get("Regex", "") if step["type"] == "Split" else ""
    misread = r"|\s*[\r\n]|" in pattern  # tiktoken's own spellings of cl100k, which end a text otherwise
    return bool(pattern) and not misread and (step["behavior"], step.get("invert", False)) in _ISOLATING


def _found_otherwise(added: Sequence[AddedToken], byte_level: bool) -> Iterator[str]:
    """The added tokens near which gigatoken may split a text differently from the reference."""
    yield from (token.content for token in added if token.single_word)
    if any(token.content != token.content.strip() or MARKED_SPACE in token.content for token in added):
        yield from (token.content for token in added if token.lstrip or token.rstrip)
    # The reference looks for the tokens that are not `normalized` first, and gigatoken for all at once.
    early = {token.content for token in added if not token.normalized}
    late = [token.content for token in added if token.normalized and byte_level]
    beginnings = {token[:stop] for token in early for stop in range(1, len(token))} if late else set()
    for token in late:
        ends = [token[start:] for start in range(len(token))]
        if beginnings.intersection(ends[1:]) or any(end[:n] in early for end in ends for n in range(1, len(end) + 1)):
            yield token


class Fast:
    """Threads may share one. Raises if gigatoken does not take the tokenizer, or would misread it."""

    def __init__(self, spec: TokenizerSpec, reference: Reference) -> None:
        self._setup = set_up(spec)
        self._reference, self._vocab_size = reference, spec.vocab_size
        self._turn = re.compile(any_of(self._setup.dividers).encode())
        self._sorts = np.zeros(0x110000, np.uint8)  # of each character that has been seen
        self._lock = threading.Lock()  # guards the fields below
        self._load()

    def _load(self) -> None:
        self._encode = Tokenizer.from_json(self._setup.json).backend.encode
        self._encoded, self._at_start = 0, _resident(0)

    def encode(self, texts: Sequence[str]) -> Flat:
        data = list(map(str.encode, texts))
        with self._lock:
            before = _resident(self._encoded)
            are_chats = bool(data) and self._turn.match(data[0])
            parts = list(self._with_shared_openings(data) if are_chats else map(self._encode, data))
            unusual = self._unusual(texts, data) if self._setup.byte_level else {}
            for number, characters in unusual.items():
                if characters:
                    pieces = re.split(f"([{characters}])", texts[number])
                    parts[number] = np.concatenate(list(map(self._encode, pieces)))
            self._encoded += sum(map(len, data))
            if _resident(self._encoded) > min(self._at_start + CACHE, before + _LEAP):
                del self._encode
                self._load()
        doubtful = {number for number, characters in unusual.items() if not characters}
        ids, counts = _joined(parts)
        if self._setup.has_stand_ins and len(ids) and ids.max() >= self._vocab_size:
            doubtful.update(run_of(offsets_of(counts), np.flatnonzero(ids >= self._vocab_size)).tolist())
        for number in doubtful:
            parts[number] = self._reference.encode([texts[number]])[0]
        return _joined(parts) if doubtful else (ids, counts)

    def pieces(self, text: str) -> Iterator[str]:
        """Cut a long text where that changes no id. The reference takes over 100 times the memory of its input."""
        start = 0
        while self._setup.divides_at_spaces and (space := _BETWEEN_WORDS.search(text, start + PIECE)):
            yield text[start : (start := space.start())]
        yield text[start:]

    def _with_shared_openings(self, data: list[bytes]) -> Iterator[NDArray[np.uint32]]:
        """The ids of each text. A system prompt or a list of tools that several begin with is encoded once."""
        opening = functools.cache(self._encode)
        for text in data:
            if turn := self._turn.search(text, _SHORTEST_OPENING):
                yield np.concatenate((opening(text[: turn.start()]), self._encode(text[turn.start() :])))
            else:
                yield self._encode(text)

    def _unusual(self, texts: Sequence[str], data: list[bytes]) -> dict[int, str]:
        """The texts that gigatoken would misread, each with the digits to split it at, or "" for the reference."""
        wide = list(compress(count(), map(ne, map(len, texts), map(len, data))))
        beyond_ascii = [data[number].translate(None, _ASCII).decode() for number in wide]
        points = np.frombuffer("".join(beyond_ascii).encode("utf-32-le"), "<u4")
        places = np.flatnonzero(self._sorts.take(points) != _PLAIN)
        points = points[places]
        for point in np.unique(points[self._sorts[points] == _UNSEEN]).tolist():
            self._sorts[point] = self._sort_of(chr(point))
        owners, sorts = run_of(offsets_of(list(map(len, beyond_ascii))), places), self._sorts[points]
        found: dict[int, set[str]] = {}
        for owner, point in zip(owners[sorts == _DIGIT].tolist(), points[sorts == _DIGIT].tolist(), strict=True):
            found.setdefault(wide[owner], set()).add(chr(point))
        doubtful = [wide[owner] for owner in np.unique(owners[sorts == _DOUBTFUL]).tolist()]
        if self._setup.matches_after_nfc:  # gigatoken looks for added tokens before it normalizes
            doubtful += [number for number in wide if not unicodedata.is_normalized("NFC", texts[number])]
        return {number: "".join(sorted(some)) for number, some in found.items()} | dict.fromkeys(doubtful, "")

    def _sort_of(self, character: str) -> int:
        category = unicodedata.category(character)
        if category == "Cn" or _NEWER.match(character):
            return _DOUBTFUL
        return _DIGIT if self._setup.isolates_digits and category[0] == "N" else _PLAIN


def _joined(parts: list[NDArray[np.uint32]]) -> Flat:
    return np.concatenate([np.zeros(0, np.uint32), *parts]), np.fromiter(map(len, parts), np.int64, len(parts))


def _resident(guess: int) -> int:
    """The bytes of memory that this process holds, or the guess where the system does not tell."""
    try:
        with open("/proc/self/statm", "rb", 0) as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return guess
