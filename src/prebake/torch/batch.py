"""What a model takes, and how it is made from rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from prebake.documents import IGNORE
from prebake.errors import UsageError
from prebake.loading.batches import Batch as ArrayBatch
from prebake.loading.batches import shifted_labels
from prebake.loading.reader import Tokens
from prebake.loading.rows import sides_of
from prebake.order.arrays import offsets_of
from prebake.torch.images import ImageFields, Placed


class Batch(ArrayBatch):
    """The keyword arguments of a model, as tensors. Counts are attributes, so that `model(**batch)` never sees them.

    There is no attention mask, and `use_cache` is off: with either, transformers lets packed documents see each other.
    """

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """A copy on `device`. By default the host does not wait for pinned tensors."""
        return self._map(lambda t: t.to(device, non_blocking=t.is_pinned() if non_blocking is None else non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(torch.Tensor.pin_memory)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        batch = Batch({key: change(value) if torch.is_tensor(value) else value for key, value in self.items()})
        vars(batch).update(
            {key: change(value) if torch.is_tensor(value) else value for key, value in vars(self).items()}
        )
        return batch


@dataclass(frozen=True)
class BatchFormat:
    """Which fields a batch has, and in which shape."""

    width: int | None  # rows are padded to this; without one they are joined into one
    boundaries: bool = False  # where each document begins, for flash attention
    seq_idx: bool = False  # each token's document, for layers that carry a state along the row
    position_grids: bool = False  # positions four times: plain, and as time, height and width
    shift_labels: bool = False
    judged: str | None = None  # the kind of the rows, if they are pairs or feedback
    images: ImageFields | None = None  # if the dataset has any

    def make(self, tokens: Tokens) -> Batch:
        shape = (-1, self.width) if self.width else (1, -1)
        labels = shifted_labels(tokens.labels) if self.shift_labels else tokens.labels
        positions = torch.from_numpy(tokens.position_ids.reshape(shape))
        batch = Batch(
            input_ids=torch.from_numpy(tokens.input_ids.reshape(shape)),
            labels=torch.from_numpy(labels.reshape(shape)),
            position_ids=positions.repeat(4, 1, 1) if self.position_grids else positions,
            use_cache=False,
        )
        if self.boundaries:
            edges = np.zeros(len(tokens.seq_lengths) + 1, np.int32)
            np.add.accumulate(tokens.seq_lengths, out=edges[1:])
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(edges)
            # Any upper bound will do, and one that never changes spares torch.compile another graph.
            batch["max_length_q"] = batch["max_length_k"] = self.width or int(tokens.seq_lengths.max())
        if self.seq_idx:
            batch["seq_idx"] = (positions == 0).cumsum(1, dtype=torch.int32) - 1
        return batch

    def collate(self, rows: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
        """A batch of rows as `Rows` gives them."""
        if self.judged:
            return self._collate_judged(rows, pad_id)
        if self.images:
            return self.images.complete(self.collate_undecoded(rows, pad_id))
        return self.collate_tokens(rows, pad_id)

    def collate_undecoded(self, rows: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
        """A batch of rows with images, for `images` to complete."""
        assert self.images
        if any("images" not in row for row in rows):
            raise _stripped("images")
        filled = self.images.filled(rows)
        lengths = [len(row["input_ids"]) for row in filled]
        width = self.width and max(self.width, *lengths)
        batch = replace(self, width=width).collate_tokens(filled, pad_id)
        starts = offsets_of([width or length for length in lengths]).tolist()
        batch["images"] = [
            Placed(start + image.start, image.image if isinstance(image, Placed) else image)
            for start, row in zip(starts, filled, strict=False)
            for image in row["images"]
        ]
        batch.sources = [getattr(row, "source", None) for row in rows]
        batch.tokens = sum(len(row["input_ids"]) for row in rows)
        return batch

    def collate_tokens(self, rows: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
        """The fields that come from the rows' tokens."""
        parts: list[tuple[Any, Any, Any]] = []
        for row in rows:
            if missing := [key for key in ("input_ids", "labels", "position_ids") if key not in row]:
                raise _stripped(missing[0])
            parts.append((row["input_ids"], row["labels"], row["position_ids"]))
            if self.width and (gap := self.width - len(row["input_ids"])):
                if gap < 0:
                    raise UsageError(
                        f"A row has {self.width - gap:,} tokens, but this collator pads to {self.width:,}.\n"
                        "Make the collator from the rows that it is given."
                    )
                parts.append((np.full(gap, pad_id), np.full(gap, IGNORE), np.arange(gap)))
        input_ids, labels, position_ids = (np.concatenate(key, dtype=np.int64) for key in zip(*parts, strict=True))
        # From the positions, since a Trainer strips `seq_lengths` before it calls a collator.
        seq_lengths = np.diff(np.flatnonzero(position_ids == 0), append=len(position_ids))
        batch = self.make(Tokens(input_ids, labels, position_ids, seq_lengths))
        batch.sources = [getattr(row, "source", None) for row in rows]
        batch.tokens = sum(len(row["input_ids"]) for row in rows)
        batch.trained_tokens = int(np.count_nonzero(labels != IGNORE))
        return batch

    def _collate_judged(self, rows: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
        """Nothing is packed, so the batch is only as wide as its longest sequence."""
        paired = self.judged == "preference"
        sides = [side for some in zip(*map(sides_of, rows), strict=True) for side in some] if paired else rows
        lengths = [len(side["input_ids"]) for side in sides]
        batch = replace(self, width=self.width and max(lengths), judged=None).collate(sides, pad_id)
        batch.sources, batch.lengths = [getattr(row, "source", None) for row in rows], torch.tensor(lengths)
        name = "margin" if paired else "label"
        setattr(batch, name, torch.from_numpy(np.array([row[name] for row in rows])))
        return batch


def _stripped(key: str) -> UsageError:
    return UsageError(
        f"A row reached the collator without its {key}.\n"
        "Pass rows on whole; with a transformers Trainer, set remove_unused_columns=False."
    )
