"""Records that hold ready ids. They are checked, and stored as given."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake import messages
from prebake.documents import IGNORE
from prebake.errors import BadRecord
from prebake.order.arrays import Ints
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import Record
from prebake.records.kinds.base import Candidate, Found, Kind
from prebake.records.values import as_list, is_blank

_LENGTHS = ("seq_lengths", "seq_lens")  # of the examples in a packed record: TRL's name, and torchtune's

# The examples of a record, of which only a packed one has several. Each is its ids, and which of them are trained.
ReadyIds = list[tuple[NDArray[np.uint32], NDArray[np.bool_]]]


class Tokens(Kind[ReadyIds]):
    name = "tokens"
    settings = ("input_ids", "labels")
    other_columns = ("labels", "attention_mask", *columns.MASKS)
    later_columns = (*_LENGTHS, "position_ids")
    description = "token ids in {input_ids}"

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        found = {name: getattr(candidate.source, name) or candidate.names.get(name) for name in cls.settings}
        return found if found["input_ids"] else None

    @classmethod
    def is_fine_tuning(cls, source: Source) -> bool:
        """Ready ids are examples only where they come with labels."""
        return source.labels is not None

    def __call__(self, record: Record, notes: Counter[str]) -> ReadyIds | str:
        source, vocab_size = self.source, self.spec.vocab_size
        columns.refuse_unsupported(record)
        name = source.input_ids or "input_ids"
        value = columns.required(record, name, "input_ids")
        if is_blank(value):
            return messages.EMPTY
        ids = _integers(value, name)

        def beside(column: str) -> Ints | None:
            given = columns.optional(record, column)
            if column == "position_ids" and (axes := as_list(given)) and isinstance(axes[0], list):
                given = axes[0]  # Qwen-VL has a list for each axis, and all restart together
            values = None if is_blank(given) else _integers(given, column)
            if values is not None and len(values) != len(ids):
                cause = f'"{column}" has {len(values)} values and "{name}" has {len(ids)}'
                raise BadRecord(cause, "Give one for each id")
            return values

        attended = beside("attention_mask")
        kept = np.ones(len(ids), bool) if attended is None else attended != 0
        if not kept.any():
            return messages.EMPTY
        if (outside := kept & ((ids < 0) | (ids >= vocab_size))).any():
            raise BadRecord(
                f"the id {ids[outside][0]} is outside the tokenizer's vocabulary of {vocab_size}",
                "Give the tokenizer that made these ids",
            )
        trained = np.ones(len(ids), bool)
        if source.train_on != "everything":
            labels = beside(source.labels or "labels")
            if labels is not None:
                trained = labels != IGNORE
                if len(wrong := np.flatnonzero(kept & trained & (labels != ids))):
                    raise BadRecord(
                        f"the label at position {wrong[0]} is {labels[wrong[0]]} but the id there is {ids[wrong[0]]}",
                        "Give labels that are not shifted: each is -100 or equals its id",
                    )
            for column in columns.MASKS:
                if (mask := beside(column)) is not None:
                    trained &= mask != 0
        starts = _starts(record, kept, beside("position_ids"), attended)
        ids, trained = ids[kept].astype(np.uint32), trained[kept]
        if not trained.any():
            return messages.NOTHING_TRAINED
        if padding := len(kept) - len(ids):
            notes[messages.PADDING] += padding
        examples = [(ids[start:stop], trained[start:stop]) for start, stop in pairwise([0, *starts, len(ids)])]
        if starts:
            examples = [example for example in examples if example[1].any()]
            notes[messages.UNPACKED] += 1
            if untrained := len(starts) + 1 - len(examples):
                notes[messages.UNTRAINED_EXAMPLE] += untrained
        if source.train_on == "last_reply":
            for _, mask in examples:
                last = np.flatnonzero(mask)[-1]
                mask[: np.flatnonzero(~mask[:last]).max(initial=0)] = False
        return examples


def _starts(record: Record, kept: NDArray[np.bool_], positions: Ints | None, attended: Ints | None) -> list[int]:
    """Where the second and the later examples of a packed record begin, among the ids that are kept."""
    size = int(kept.sum())
    name = next((name for name in _LENGTHS if as_list(columns.optional(record, name))), None)
    if name:
        lengths = _integers(columns.optional(record, name), name)
        if lengths.min() < 0 or lengths.max() > len(kept) or lengths.sum() not in (size, len(kept)):
            raise BadRecord(
                f'"{name}" adds up to {sum(lengths.tolist())} and there are {len(kept)} ids',
                "Give the length of each example in the record",
            )
        starts = np.cumsum(lengths)
        if starts[-1] > size:  # they count the padding too
            starts = np.concatenate([[0], np.cumsum(kept)])[starts]
    elif positions is not None:
        zeros = positions[kept] == 0
        starts = np.flatnonzero(zeros[1:] & ~zeros[:-1]) + 1  # several zeros in a row are padding
    elif attended is not None and attended.max() > 1:  # axolotl and LLaMA-Factory number the examples in this mask
        starts = np.flatnonzero(np.diff(attended[kept])) + 1
    else:
        return []
    return sorted(set(starts.tolist()) - {0, size})


def _integers(value: Any, name: str) -> Ints:
    if isinstance(value, np.ndarray) and value.ndim == 1 and np.can_cast(value.dtype, np.int64) and value.dtype != bool:
        return value.astype(np.int64)
    values = as_list(value)
    allowed = {int, bool} if "mask" in name else {int}
    if values is not None and "mask" in name and not set(map(type, values)) <= allowed:
        values = [int(v) if isinstance(v, float | np.floating) and v >= 0 and v % 1 == 0 else v for v in values]
    if values is None or not (set(map(type, values)) <= allowed or all(isinstance(v, np.integer) for v in values)):
        raise BadRecord(f'"{name}" is not a flat list of whole numbers')
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise BadRecord(f'"{name}" holds {max(values, key=abs)}, which is no token id') from None
