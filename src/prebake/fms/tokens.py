"""Ids and labels exactly as fms-hf-tuning makes them, where they differ from those of a plain recipe."""

import functools
import re
from collections.abc import Callable

from prebake import messages
from prebake.documents import IGNORE
from prebake.records.columns import Record
from prebake.records.transform.running import Skip, TransformTokenizer

_SPACES = (" ", "\n", "\t")
_LAST_WORD = re.compile(r"\s?\S{0,16}\s{0,32}\Z")
_FIRST_WORD = re.compile(r"\s{0,32}\S{0,8}")


class LazyIds:
    """A column of tokens, worked out only if a later handler asks for its length.

    `example` is the record from which the encoder makes the same tokens, many records at once.
    """

    def __init__(self, make: Callable[[], list[int]], limit: int | None, example: Record | None = None) -> None:
        self._make = make
        self.limit = limit
        self.example = example

    @functools.cached_property
    def ids(self) -> list[int]:
        """All the ids, also those past the limit. The source's `truncate` cuts them later, and counts that."""
        return self._make()

    def __len__(self) -> int:
        return len(self.ids[: self.limit])


def encode(tokenizer: TransformTokenizer, text: str, special: bool = True) -> list[int]:
    """A text's ids. An end token that closes the text becomes its id, also where the tokenizer would miss it."""
    ids = tokenizer.encode(text, special)
    if text.endswith(tokenizer.eos_token) and tokenizer.eos_token_id not in ids[-2:]:
        return [*tokenizer.encode(text.removesuffix(tokenizer.eos_token), special), tokenizer.eos_token_id]
    return ids


def with_leading(tokenizer: TransformTokenizer, text: str) -> str:
    """fms-hf-tuning adds a start token even to a text that has one. The encoder does not, so write it here."""
    bos = tokenizer.bos_token
    return _second_leading(tokenizer, bos) + text if bos and text.startswith(bos) else text


@functools.cache
def _second_leading(tokenizer: TransformTokenizer, bos: str) -> str:
    """What to write before a text's leading token to get a second one. Llama 2 needs a space between them."""
    wanted = tokenizer.encode(f"{bos}a")
    return next((way for way in (bos, bos + " ") if tokenizer.encode(f"{way}{bos}a", False) == wanted), "")


def with_end(tokenizer: TransformTokenizer, text: str) -> str:
    """fms-hf-tuning adds an end token even to a text that has one. The encoder does not, so write it here."""
    return text + tokenizer.eos_token if text.rstrip().endswith(tokenizer.eos_token) else text


def without_end(tokenizer: TransformTokenizer, text: str) -> str:
    """Drop a final end token, which the encoder adds again by id. Left in the text, it would cause a warning."""
    rest = text.removesuffix(tokenizer.eos_token)
    absorbed = rest[-1:].isspace() and _absorbs(tokenizer, rest[-1])
    return text if absorbed or rest.rstrip().endswith(tokenizer.eos_token) else rest


@functools.cache
def _absorbs(tokenizer: TransformTokenizer, space: str) -> bool:
    """Whether the end token takes in this whitespace before it."""
    return encode(tokenizer, f"a{space}{tokenizer.eos_token}", False)[:-1] != tokenizer.encode(f"a{space}", False)


def join(tokenizer: TransformTokenizer, prompt: str, completion: str) -> tuple[str, str]:
    """Put a space between the two unless there is one, and divide them again where fms-hf-tuning's mask ends."""
    if not prompt.endswith(_SPACES) and not completion.startswith(_SPACES):
        completion = " " + completion
    if not prompt[-1:].isspace() and completion.startswith(" "):
        return prompt, completion
    before, after = _LAST_WORD.search(prompt[-49:]), _FIRST_WORD.match(completion)
    assert before and after
    seam, whole = len(prompt) + _shift(tokenizer, before[0], after[0]), prompt + completion
    return whole[:seam], whole[seam:]


@functools.lru_cache(maxsize=2**14)
def _shift(tokenizer: TransformTokenizer, before: str, after: str) -> int:
    """By how many characters the mask's end lies after the prompt's.

    fms-hf-tuning masks as many tokens as the prompt has alone, but whitespace can merge once the two are joined.
    """
    count, ranges = len(tokenizer.encode(before, False)), tokenizer.ranges(before + after)
    if not 0 < count <= len(ranges):
        return 0
    shift = ranges[count - 1][1] - len(before)
    crossed = after[:shift] if shift > 0 else before[len(before) + shift :]
    return shift if crossed.isspace() else 0  # never into the answer's first word


def labels_after(tokenizer: TransformTokenizer, prompt: str, answer: str, ids: list[int], special: bool) -> list[int]:
    """The labels that train the answer alone. A token that holds some of the prompt and of the answer is trained."""
    own = tokenizer.encode(prompt, special)
    masked = len(own)
    if ids[:masked] != own:
        masked -= len(tokenizer.encode(prompt, False))
        masked += sum(end <= len(prompt) for _, end in tokenizer.ranges(prompt + answer))
    return [IGNORE] * len(ids[:masked]) + ids[masked:]


def labels_by_markers(
    tokenizer: TransformTokenizer, ids: list[int], limit: int | None, response: str, instruction: str | None
) -> list[int]:
    """Ready ids have no text to search, so the markers are found as tokens, as fms-hf-tuning's collator does."""
    marker = _marker_ids(tokenizer, response)
    if not instruction:
        marker = marker[2:] or marker  # the first tokens may merge with what precedes them
    starts = [place + len(marker) for place in _find(marker, ids[:limit])]
    if not starts:
        raise Skip(messages.NO_MARKER)
    stops = _find(_marker_ids(tokenizer, instruction), ids) if instruction else []
    labels = [IGNORE] * len(ids)
    for start in starts if instruction else starts[-1:]:
        stop = next((place for place in stops if place >= start), len(ids))
        labels[start:stop] = ids[start:stop]
    return labels


@functools.cache
def _marker_ids(tokenizer: TransformTokenizer, marker: str) -> list[int]:
    return tokenizer.encode(marker, False)


def _find(marker: list[int], ids: list[int]) -> list[int]:
    return [i for i, token in enumerate(ids) if token in marker[:1] and ids[i : i + len(marker)] == marker]
