"""Batches in the layout that the model's attention needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from prebake.documents import IGNORE
from prebake.records.serving import served_tokenizer
from prebake.rows.order import RowOrder
from prebake.rows.rows import Row
from prebake.torch.batch import Batch, BatchFormat
from prebake.torch.models import image_fields, is_packed


class TrainerCollator:
    """Packed rows come in the format that the model needs. Other rows get a plain attention mask."""

    def __init__(self, order: RowOrder) -> None:
        self.packed = is_packed(order.settings)
        self.format = BatchFormat(
            order.settings.seq_len, images=image_fields(order)
        )  # for packed rows, replaced once the model is known
        # A Trainer that has no processing_class saves its collator's tokenizer instead.
        self.tokenizer = served_tokenizer(order.folder.url, order.tokenizer)
        self._pad_id = order.tokenizer.pad_id
        # What a rank takes when the last step has no row left for it.
        padding = np.full(2, order.tokenizer.pad_id)
        self._filler = Row(input_ids=padding, labels=np.full(2, IGNORE), position_ids=np.arange(2), images=[])

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        rows = rows or [self._filler]
        if self.packed:
            return self.format.collate(rows, self._pad_id)
        rows = self.format.images.filled(rows) if self.format.images else rows
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        width = int(lengths.max())
        batch = replace(self.format, width=width).collate(rows, self._pad_id)
        del batch["position_ids"]  # not every model takes them
        batch["attention_mask"] = (torch.arange(width) < lengths[:, None]).long()
        return batch
