"""Texts become ids: by gigatoken where it agrees with `tokenizers`, and by `tokenizers` elsewhere."""

import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from prebake.tokenizer.library import Flat
from prebake.tokenizer.reference import Reference, mend
from prebake.tokenizer.spec import TokenizerSpec
from prebake.tokenizer.specials import Specials

if TYPE_CHECKING:
    from prebake.tokenizer.fast import Fast

T = TypeVar("T")

SMALL_INPUT = 2**17  # bytes; the reference encodes so many in less time than gigatoken takes to load

_BATCH = 2**20  # characters; larger batches fall out of the processor's cache
_SAMPLES = 3
_SAMPLE_LENGTH = 1024
_PROBES = (
    "The tide's out; they'll WAIT, won't they? I'M sure.",
    " leading and trailing  spaces \n\n\tand\r\nbreaks   ",
    "a  1 1234567 3.14 x2 ½ ٣٤ ２ 10²",
    "naïve cafe\u0301 ﬁ Å Καλημέρα порт 港の灯 항구 ميناء बंदरगाह ท่าเรือ",
    "def f(x):\n    return {'k': x ** 2}  # <b>&amp;</b> ====\n",
    "👩‍🚀🙂 \u00a0\u2003\u2028\u200b\ufeff\ufffd▁ \x00 end",
    "a" * 300,
)

MAX_WORD = 8 * 2**20  # bytes; an engine takes about 60 bytes of memory for each byte of a word
TOO_LONG = (
    f"it holds a word larger than {MAX_WORD // 2**20} MiB (a run of letters, digits, whitespace or signs); "
    "divide it with line breaks"
)
_RUN = re.compile(r"[^\W\d_]+|\d+|\s+|[^\w\s]+|_+")
_STRIDE = 2**16


def _attempt(action: Callable[[], T]) -> T | BaseException:
    """The result of an action, or else the error that it raised."""
    try:
        return action()
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a Rust panic is no Exception
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            return error
        raise


class Tokenized:
    """The ids of some texts, and what it took to get them."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.ids: NDArray[np.uint32] = np.zeros(0, np.uint32)
        self.counts: NDArray[np.int64] = np.zeros(0, np.int64)
        self.failures: dict[int, str] = {}  # texts that not even the reference takes; they have no ids
        self.surrogates = 0
        self.disagreed = False


class Engine:
    """A tokenizer, ready to encode. Threads may share one.

    With `small_input`, the reference begins alone, and gigatoken is loaded only if the input proves large after all.
    """

    def __init__(self, spec: TokenizerSpec, reference_only: bool = False, small_input: bool = False) -> None:
        self.spec = spec
        self.specials = Specials(spec)
        self.reference = Reference(spec)
        self._fast: Fast | None = None
        self._starting_fast = threading.Lock()  # guards the count below
        # How many more characters the reference encodes before gigatoken is loaded; None once that is settled.
        self._small_allowance = 4 * SMALL_INPUT if small_input and not reference_only else None
        if reference_only or small_input:
            self.name = "tokenizers (as asked)" if reference_only else "tokenizers (the input is small)"
        else:
            self.name = self._start_fast()

    def _start_fast(self) -> str:
        from prebake.tokenizer.fast import Fast

        fast = _attempt(lambda: Fast(self.spec, self.reference))
        if isinstance(fast, BaseException):
            return "tokenizers (gigatoken does not take this tokenizer)"
        if not all(self._agrees(fast, probe) for probe in self._probes()):
            return "tokenizers (gigatoken gives other ids for this tokenizer)"
        self._fast = fast
        return "gigatoken"

    def _probes(self) -> Iterator[str]:
        yield from _PROBES
        yield "".join(token.content for token in self.spec.added)
        sorts = {(t.special, t.normalized, t.lstrip, t.rstrip, t.single_word): t.content for t in self.spec.added}
        for token in sorts.values():
            yield from (token, f"{token} a{token}b {token} c\n{token}\n  {token}{token}  1{token}2 é{token}_ {token}")

    def _agrees(self, fast: "Fast", text: str) -> bool:
        """Whether both engines give the same ids. If gigatoken raises, the text goes to the reference anyway."""
        result = _attempt(lambda: fast.encode([text])[0].tolist())
        return isinstance(result, BaseException) or result == _attempt(lambda: self.reference.ids(text))

    @functools.cached_property
    def _literal_reference(self) -> Reference:
        return Reference(self.spec, self.specials.disguises)

    def ranges(self, text: str, literal: bool) -> Sequence[tuple[int, int]]:
        """The characters of each token, by the reference."""
        text = mend(text)[0]
        return self._literal_reference.ranges(self.specials.swap(text)) if literal else self.reference.ranges(text)

    def ids(self, text: str) -> list[int]:
        """One text's ids, without the check of a sample, in which the reference would encode every short text."""
        result = Tokenized(self.name)
        ids: list[int] = self._encode_one(text, 0, False, self._fast, result)[0].tolist()
        if result.failures:
            raise ValueError(result.failures[0])
        return ids

    def encode(self, texts: Sequence[str], literal: frozenset[int] = frozenset()) -> Tokenized:
        """The ids of all `texts`, with a sample checked. `literal` numbers those that hold disguises."""
        with self._starting_fast:
            if self._small_allowance is not None:
                self._small_allowance -= sum(map(len, texts))
                if self._small_allowance < 0:
                    self._small_allowance, self.name = None, self._start_fast()
            fast, name = self._fast, self.name
        result = self._encode(texts, literal, fast, name)
        if fast and not self._sample_agrees(fast, texts, literal, result):
            result = self._encode(texts, literal, None, "tokenizers (gigatoken gave other ids for a sample)")
            result.disagreed = True
        return result

    def _encode(self, texts: Sequence[str], literal: frozenset[int], fast: "Fast | None", name: str) -> Tokenized:
        result = Tokenized(name)
        parts: list[Flat] = [(result.ids, result.counts)]
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        alone = literal.union(np.flatnonzero(lengths > _BATCH).tolist())
        for start, stop in _batches(lengths, alone):
            batch = functools.partial((fast or self.reference).encode, texts[start:stop])
            whole = None if start in alone else _attempt(batch)
            if isinstance(whole, tuple):
                parts.append(whole)
            else:
                parts.extend(self._encode_one(texts[n], n, n in literal, fast, result) for n in range(start, stop))
        result.ids = np.concatenate([ids for ids, _ in parts])
        result.counts = np.concatenate([counts for _, counts in parts])
        return result

    def _encode_one(self, text: str, number: int, literal: bool, fast: "Fast | None", result: Tokenized) -> Flat:
        if has_overlong_word(text):
            result.failures[number] = TOO_LONG
            return np.zeros(0, np.uint32), np.zeros(1, np.int64)
        text, surrogates = mend(text)
        result.surrogates += surrogates
        pieces = fast.pieces(text) if fast else [text]
        ids = _attempt(lambda: np.concatenate([self._encode_piece(piece, literal, fast) for piece in pieces]))
        if isinstance(ids, BaseException):
            result.failures[number] = str(ids)
            ids = np.zeros(0, np.uint32)
        return ids, np.array([len(ids)], np.int64)

    def _encode_piece(self, text: str, literal: bool, fast: "Fast | None") -> NDArray[np.uint32]:
        if literal:
            return np.array(self._literal_reference.ids(self.specials.swap(text)), np.uint32)
        if fast and isinstance(flat := _attempt(lambda: fast.encode([text])), tuple):
            return flat[0]
        return np.array(self.reference.ids(text), np.uint32)

    def _sample_agrees(self, fast: "Fast", texts: Sequence[str], literal: frozenset[int], result: Tokenized) -> bool:
        """Check a few places, chosen by the content alone. The reference is too slow for a long text whole."""
        if not texts:
            return True
        ends = np.cumsum(result.counts)
        for number in {(len(result.ids) + step * len(texts) // _SAMPLES) % len(texts) for step in range(_SAMPLES)}:
            text = texts[number]
            if number in literal or number in result.failures:
                continue
            if len(text) <= _SAMPLE_LENGTH:
                ids = result.ids[ends[number] - result.counts[number] : ends[number]]
                if ids.tolist() != self.reference.ids(mend(text)[0]):
                    return False
            else:
                start = len(result.ids) % (len(text) - _SAMPLE_LENGTH)
                if not self._agrees(fast, text[start : start + _SAMPLE_LENGTH]):
                    return False
        return True


_shared: dict[tuple[str, bool, bool], Engine] = {}
_loading_shared = threading.Lock()  # guards _shared


def shared_engine(spec: TokenizerSpec, reference_only: bool, small_input: bool) -> Engine:
    """The one engine of this process, which the first caller loads while the others wait."""
    key = (spec.key_with_processor, reference_only, small_input)
    with _loading_shared:
        if key not in _shared:
            _shared.clear()
            _shared[key] = Engine(spec, reference_only, small_input)
        return _shared[key]


def _batches(lengths: NDArray[np.int64], alone: frozenset[int]) -> Iterator[tuple[int, int]]:
    filled = np.cumsum(lengths) // _BATCH
    cuts = {0, len(lengths), *(np.flatnonzero(np.diff(filled)) + 1).tolist(), *alone, *(n + 1 for n in alone)}
    return itertools.pairwise(sorted(cuts))


def has_overlong_word(text: str) -> bool:
    """Whether a text holds a word above the limit. Such a word is long, so only every 65,536th place is looked at."""
    if len(text) <= MAX_WORD // 4:
        return False
    stop = 0
    for start in range(0, len(text), _STRIDE):
        if start >= stop and (run := _RUN.match(text, start)) and (stop := run.end()) - start > _STRIDE:
            before = _RUN.match(text[max(0, start - _STRIDE) : start + 1][::-1])
            assert before
            if len((before[0][1:] + run[0]).encode(errors="surrogatepass")) > MAX_WORD:
                return True
    return False
