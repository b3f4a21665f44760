"""One rank's batches of rows, resumable on any number of ranks."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from prebake.errors import UsageError
from prebake.loading.batches import Steps
from prebake.loading.reader import RowReader
from prebake.loading.rows import Rows, check_rows, order_of, read_row
from prebake.torch.batch import Batch
from prebake.torch.models import check_module, choose_format
from prebake.torch.ranks import find_rank

_FINISHED_IMAGE_BATCHES = 2  # at most, since each may take gigabytes


class Loader(Steps[Batch]):
    """One rank's batches of `rows`, in an order that does not depend on the number of ranks.

    Step `s` is the rows from `s * global_batch_size` on. Each rank takes a contiguous slice of them, in batches of
    `micro_batch_size` rows. The ranks are the data-parallel ones: those of a device `mesh`, of the `model`'s mesh or of
    the launcher, unless `rank` and `world_size` are given. A thread reads `prefetch` batches ahead, and with
    `pin_memory` pins them if there is a GPU.

    It goes on from where it is. After their end, train rows go on into their next epoch, and validation rows start
    over. Rows that do not fill a last step are left for the next iteration if they are train rows, and filled up with
    padding if they are validation rows; `drop_last` decides otherwise. `flatten` joins a batch's rows into one, without
    padding. With `shift_labels`, each label is the token after its input, for trainers whose loss does not shift.

    Given the `model`, batches get the form that it needs to keep packed documents apart, and a few small forward
    passes prove that it does, unless `probe` is false.

    >>> for batch in prebake.torch.Loader(rows, 256, model=model):
    ...     loss = model(**batch.to(device)).loss
    """

    def __init__(
        self,
        rows: Rows,
        global_batch_size: int,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        drop_last: bool | None = None,
        flatten: bool = False,
        prefetch: int = 8,
        pin_memory: bool = True,
        shift_labels: bool = False,
        model: Any = None,
        probe: bool = True,
        mesh: Any = None,
    ) -> None:
        check_rows(rows)
        order = order_of(rows)
        check_module(model)
        place = find_rank(rank, world_size, mesh, model)
        super().__init__(rows, global_batch_size, micro_batch_size, *place, drop_last, prefetch)
        self._rank_is_guessed = mesh is None and world_size is None
        self._model = weakref.ref(model) if model is not None and self._rank_is_guessed else None
        self._format = choose_format(order, model, flatten, shift_labels, probe, self.rank == 0, self.micro_batch_size)
        self._padded = bool(self._format.width) and not (self._format.judged or self._format.images)
        self._pin = pin_memory and torch.cuda.is_available()
        self._device: int | None = None  # the consumer's, for which batches are pinned

    def __iter__(self) -> Iterator[Batch]:
        self._check_rank()
        self._device = torch.cuda.current_device() if self._pin else None
        yield from super().__iter__()

    def _check_rank(self) -> None:
        """The process group may have been made, or the model divided, only after this Loader."""
        if not self._rank_is_guessed:
            return
        rank, world_size = find_rank(model=self._model and self._model())
        if (rank, world_size) != (self.rank, self.world_size):
            raise UsageError(
                f"This Loader was made as data-parallel rank {self.rank} of {self.world_size}, but the process is now "
                f"rank {rank} of {world_size}.\nMake the Loader after the process group, and after dividing the model. "
                "To keep what it has, pass rank and world_size."
            )
        self._rank_is_guessed, self._model = False, None

    def _make(self, reader: RowReader, rows: range) -> Batch:
        if not (reader.judged or reader.has_images):
            return self._format.make(reader.read(rows.start, rows.stop))
        collate = self._format.collate if reader.judged else self._format.collate_undecoded
        return collate([read_row(reader, row) for row in rows], self._given.tokenizer.pad_id)

    def _finished(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        images = self._format.images
        for batch in images.completed(batches, self._prefetch) if images else batches:
            if self._device is not None:
                with torch.cuda.device(self._device):  # or this thread would open a context on the first GPU
                    batch = batch.pin_memory()
            yield batch

    def _depth(self) -> int:
        return min(self._prefetch, _FINISHED_IMAGE_BATCHES) if self._format.images else self._prefetch
