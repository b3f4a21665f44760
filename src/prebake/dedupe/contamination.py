"""Find the documents that hold 13 words in a row of a test item.

Both sides are reduced to their letters and digits, in lower case and without accents. The item's words decide where a
run begins and ends, and a document may hold those letters anywhere. So no spacing or punctuation hides a match.
An item that has no such run is looked for as a whole turn.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake.order.arrays import Ints, offsets_of, ranges, run_of

WORDS = 13
FEWEST_WORDS = 8  # in a shorter item, which must then occur whole
FEWEST_IN_A_TURN = 2  # words of an item that is looked for as a whole turn
FEWEST_BYTES = 32  # of letters in a run, so that thirteen digits are not enough
MOST_ITEMS = 10  # that share a run; if more do, it is the frame of the test and no part of a question

_NO_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# As JSON writes them, once or more often, in the arguments of a call.
_ESCAPES = re.compile(r"\\(?<!\\\\)\\*(?:[nrt]|u([0-9a-fA-F]{4})(?:(?<=[dD][89abAB]..)\\+u([0-9a-fA-F]{4}))?)")
_OPERATOR = re.compile(r"(?<=\d) ?([-+*/^=<>×÷]) ?(?=\d)")
# In these scripts each character counts as a word: Thai, Lao, Tibetan, Burmese, Khmer, Tai, Javanese, CJK and others.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"
    "\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f\U00020000-\U000323af"
)
_WORD = f"(?=\\w)[{_UNSPACED}]|[^\\W_{_UNSPACED}]+"
_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 24
_BLOCK = 2**18  # bytes that are hashed at once

Hashes = NDArray[np.uint64]


def letters_of(text: str) -> bytes:
    return _folded(text).encode().translate(None, _NO_LETTERS)


def turn_key(text: str) -> tuple[bytes, str]:
    """What a turn and a short item must share. In so few letters, the sign between two numbers counts too."""
    return letters_of(text), "".join(_OPERATOR.findall(text))


def word_lengths(text: str) -> list[int]:
    """How many of a text's `letters_of` each of its words has."""
    return [len(word.encode()) for word in re.findall(_WORD, _folded(text))]


def _folded(text: str) -> str:
    def fold(match: re.Match[str]) -> str:
        plain = unicodedata.normalize("NFKD", match[0]).casefold()
        return "".join(c if c.isalnum() else "" if unicodedata.category(c)[0] == "M" else " " for c in plain)

    def unescape(match: re.Match[str]) -> str:
        return bytes.fromhex("".join(match.groups(""))).decode("utf-16-be", "replace") or " "

    text = _ESCAPES.sub(unescape, text) if "\\" in text else text
    return (text if text.isascii() else _NOT_ASCII.sub(fold, text)).lower()


class ItemIndex:
    """The runs of some items' texts. `unused` are the numbers of the items that are too short or too common."""

    def __init__(self, texts: Sequence[str]) -> None:
        reduced = list(map(letters_of, texts))
        firsts = {letters: number for number, letters in reversed(list(enumerate(reduced)))}
        self._letters = b"".join(reduced)
        begins = offsets_of(list(map(len, reduced)))
        runs = [_runs(number, word_lengths(texts[number])) for number in sorted(firsts.values())]
        item, start, length = np.concatenate([np.zeros((3, 0), np.int64), *runs], axis=1)
        start = start + begins[item]
        self._longest = int(length.max(initial=FEWEST_BYTES))
        hasher = _Hasher(self._letters)
        whole = hasher.of(start, length)

        order = np.lexsort((item, whole))
        whole, item, start, length = whole[order], item[order], start[order], length[order]
        opens = np.append(True, whole[1:] != whole[:-1])[: len(whole)]
        group = np.cumsum(opens) - 1
        telling = np.bincount(group, opens | (item != np.roll(item, 1)))[group] <= MOST_ITEMS
        usable = set(item[telling].tolist())
        self.unused = [number for number, letters in enumerate(reduced) if firsts[letters] not in usable]

        kept = np.flatnonzero(telling & opens)
        self._whole, self._item = whole[kept], item[kept]
        # A document is searched for the first bytes of the runs, and only then for runs of the lengths that begin so.
        heads = np.unique(np.stack((hasher.of(start[kept], FEWEST_BYTES), length[kept].astype(np.uint64)), 1), axis=0)
        self._heads, self._lengths = heads[:, 0].copy(), heads[:, 1].astype(np.int64)
        self._filter = np.zeros(2**_FILTER_BITS, np.bool_)
        self._filter[self._heads >> np.uint64(64 - _FILTER_BITS)] = True

    def search(self, texts: Sequence[str]) -> dict[int, int]:
        """For each text that holds a run, the item of its first."""
        return self.search_letters(list(map(letters_of, texts)))

    def search_letters(self, reduced: Sequence[bytes]) -> dict[int, int]:
        letters, edges = b"".join(reduced), offsets_of(list(map(len, reduced)))
        found: dict[int, int] = {}
        for block in range(0, len(letters) if len(self._heads) else 0, _BLOCK):
            hasher = _Hasher(letters[block : block + _BLOCK + self._longest])
            heads = hasher.of_all(FEWEST_BYTES)[:_BLOCK]
            places = np.flatnonzero(self._filter[(heads >> np.uint64(64 - _FILTER_BITS)).view(np.int64)])
            first, last = (np.searchsorted(self._heads, heads[places], side) for side in ("left", "right"))
            places, lengths = np.repeat(places, last - first), self._lengths[ranges(first, last - first)]
            text = run_of(edges, block + places)
            inside = block + places + lengths <= edges[text + 1]
            whole = hasher.of(places[inside], lengths[inside])
            nearest = np.searchsorted(self._whole, whole).clip(max=len(self._whole) - 1)
            hits = self._whole[nearest] == whole
            for number, item in zip(text[inside][hits].tolist(), self._item[nearest[hits]].tolist(), strict=True):
                found.setdefault(number, item)
        return found


def _runs(item: int, lengths: list[int]) -> Ints:
    """Rows of the item's number, and the start and the length of each of its runs, in letters."""
    edges = offsets_of(lengths)
    if len(lengths) < FEWEST_WORDS:
        return np.zeros((3, 0), np.int64)
    first = np.arange(max(1, len(lengths) - WORDS + 1))
    last = np.maximum(np.minimum(first + WORDS, len(lengths)), np.searchsorted(edges, edges[first] + FEWEST_BYTES))
    first, last = first[last <= len(lengths)], last[last <= len(lengths)]
    return np.stack((np.full(len(first), item), edges[first], edges[last] - edges[first]))


class _Hasher:
    """A polynomial hash of any stretch of some bytes, from running sums."""

    _powers: tuple[Hashes, Hashes] = (np.zeros(0, np.uint64),) * 2  # of the base, and of its inverse

    def __init__(self, data: bytes) -> None:
        powers = _Hasher._powers
        if len(powers[0]) <= len(data):
            rising, falling = (np.full(len(data) + 1, pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1))
            powers = _Hasher._powers = rising, falling
        self._inverses = powers[1]
        self._sums = np.zeros(len(data) + 1, np.uint64)
        np.cumsum(np.frombuffer(data, np.uint8) * powers[0][1 : len(data) + 1], out=self._sums[1:])

    def of(self, starts: Ints, lengths: Any) -> Hashes:
        hashes: Hashes = (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts]
        return hashes

    def of_all(self, length: int) -> Hashes:
        count = max(0, len(self._sums) - length)
        return (self._sums[length:] - self._sums[:count]) * self._inverses[:count]
