"""Pairs and labelled replies become documents. The sides are tokenized apart, and are then kept or skipped together."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from prebake import identity, messages
from prebake.documents import CHOSEN_TOKENS, LABEL, LOT, MARGIN, RECORD, SHARED_TOKENS, DocumentBatch, Tally
from prebake.order.arrays import Ints
from prebake.records.kinds.drafts import Draft
from prebake.records.kinds.judged import Judged, prompt_of

Tokenize = Callable[[list[Draft], Ints, Tally], DocumentBatch]


def tokenize_sides(judged: list[Judged], records: Ints, tokenize: Tokenize, tally: Tally) -> DocumentBatch:
    """A document for each side. Its group is the index of its example in `judged`, whose record is in `records`."""
    width, drafts = len(judged[0].drafts), [draft for one in judged for draft in one.drafts]
    of_sides = Tally(tally.engine, notes=tally.notes)
    sides = tokenize(drafts, np.arange(len(drafts)) // width, of_sides)
    tally.engine, tally.disagreed = of_sides.engine, of_sides.disagreed
    failed = dict(of_sides.rejects)
    tally.rejects += [(int(records[group]), error) for group, error in failed.items()]

    groups = sides.columns[RECORD]
    whole = np.bincount(groups, minlength=len(judged)) == width
    tally.skips.update([messages.EMPTY] * (len(judged) - int(whole.sum()) - len(failed)))
    columns = {**sides.columns, RECORD: records[groups]}
    sides = DocumentBatch(sides.tokens, sides.offsets, sides.trained, groups, columns)
    return sides.take(np.flatnonzero(whole[groups]))


def join_sides(sides: DocumentBatch, judged: list[Judged], limit: int | None, tally: Tally) -> DocumentBatch:
    """One document for each group of `tokenize_sides` that can be trained on. `limit` cuts each side."""
    assert sides.groups is not None
    width = len(judged[0].drafts)
    kept: list[int] = []
    shared = []
    for first, group in zip(range(0, len(sides), width), sides.groups[::width].tolist(), strict=True):
        ids, masks = zip(*map(sides.document, range(first, first + width)), strict=True)
        alike, longest = _common_length(*ids) if width == 2 else 0, max(map(len, ids))
        if width == 2 and len(set(map(prompt_of, judged[group].drafts))) == 1:
            _start_together(masks, alike)
        cut = limit is not None and longest > limit
        if not all(mask[:limit].any() for mask in masks):
            tally.skips[messages.NOTHING_TRAINED_BEFORE_CUT.format(limit) if cut else messages.NOTHING_TRAINED] += 1
        elif alike == longest:
            tally.skips[messages.EQUAL_SIDES] += 1
        elif limit and alike >= limit:
            tally.skips[messages.EQUAL_BEFORE_CUT.format(limit)] += 1
        else:
            kept += range(first, first + width)
            shared.append(alike)
            tally.notes.update([messages.CUT.format(limit)] if cut else [])

    numbers = np.array(kept, np.int64)
    judged = [judged[group] for group in sides.groups[numbers[::width]]]
    sides = sides.take(numbers, np.minimum(sides.lengths[numbers], limit) if limit else None)
    lots = [identity.split_lot(one.prompt.encode(errors="surrogatepass")) for one in judged]
    values = np.array([one.value for one in judged], np.float64)
    columns = {name: values[::width] for name, values in sides.columns.items()} | {LOT: np.array(lots, np.uint64)}
    if width == 1:
        columns[LABEL] = values.astype(np.uint8)
        _count(values == 1, messages.DESIRABLE, messages.UNDESIRABLE, tally)
    else:
        chosen, rejected = sides.lengths[::2], sides.lengths[1::2]
        columns |= {CHOSEN_TOKENS: chosen, SHARED_TOKENS: np.array(shared, np.int64), MARGIN: values}
        _count(chosen > rejected, messages.CHOSEN_LONGER, messages.CHOSEN_NOT_LONGER, tally)
    return DocumentBatch(sides.tokens, sides.offsets[::width], sides.mask, columns=columns)


def _count(answers: NDArray[np.bool_], if_true: str, if_false: str, tally: Tally) -> None:
    tally.notes.update(if_true if answer else if_false for answer in answers.tolist())


def _common_length(first: Ints, second: Ints) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def _start_together(masks: Sequence[NDArray[np.bool_]], alike: int) -> None:
    """Start both sides' masks at the same token, where one reply has merged with the prompt's last token."""
    firsts = [int(mask.argmax()) for mask in masks]
    if all(mask[first] for mask, first in zip(masks, firsts, strict=True)):
        for mask, first in zip(masks, firsts, strict=True):
            mask[min(*firsts, alike) : first] = True
