"""One rank's batches of rows, resumable on any number of ranks."""

import logging
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
import torch

from prebake.errors import MissingFile, UsageError
from prebake.loading.reader import FILLER, RowReader, count_tokens, read_ahead
from prebake.loading.rows import Rows, order_of, read_row
from prebake.loading.state import Run, disclosed, enclosed, resume
from prebake.loading.warnings import show_new_warnings
from prebake.order.arrays import Ints
from prebake.recipe.values import positive_integer
from prebake.torch.batch import Batch, check_rows
from prebake.torch.models import check_module, choose_format
from prebake.torch.prefetch import prefetched
from prebake.torch.ranks import find_rank

_FINISHED_IMAGE_BATCHES = 2  # at most, since each may take gigabytes


class Loader:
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
        self.rank, self.world_size = find_rank(rank, world_size, mesh, model)
        self._rank_is_guessed = mesh is None and world_size is None
        self._model = weakref.ref(model) if model is not None and self._rank_is_guessed else None
        self.global_batch_size = size = positive_integer(global_batch_size, "global_batch_size")
        if micro_batch_size is None:
            micro_batch_size = max(1, size // self.world_size)
        self.micro_batch_size = positive_integer(micro_batch_size, "micro_batch_size")
        self._round = self.world_size * self.micro_batch_size  # the rows of one batch on every rank
        if size % self._round:
            raise UsageError(
                f"A global_batch_size of {size} does not divide among {self.world_size} ranks with a micro_batch_size "
                f"of {self.micro_batch_size}.\nMake it a multiple of {self._round}, or change the micro_batch_size."
            )
        self._drop_last = order.split == "train" if drop_last is None else drop_last
        self._format = choose_format(order, model, flatten, shift_labels, probe, self.rank == 0, self.micro_batch_size)
        self._prefetch = prefetch and positive_integer(prefetch, "prefetch")
        self._pin = pin_memory and torch.cuda.is_available()

        self._run = self._unchanged = Run(order, size)
        self._place = (0, 0)  # whole steps, and batches of the next one, that were handed out
        self._ended = False
        self._again: tuple[int, int] | None = None  # the first row and the rows of an iteration after the first
        self.dropped_rows: int | None = None  # a stream without a length knows at its end
        if order.length is not None:
            self._count_dropped(order.length)
        if self.rank == 0:
            show_new_warnings(order)

    @property
    def step(self) -> int:
        """How many whole steps have been handed out."""
        return self._place[0]

    def __len__(self) -> int:
        """This rank's batches from the first step to the last. Every rank has as many."""
        length = self._again[1] if self._again else len(Rows(self._run.order)) - self._run.first_row(0)
        return -(-(length - (self.dropped_rows or 0)) // self._round)

    def __iter__(self) -> Iterator[Batch]:
        self._check_rank()
        if self._ended:
            self._begin_again()
        while not self._ended:
            run, place = self._run, self._place
            batches = self._batches(run, *place, torch.cuda.current_device() if self._pin else None)
            depth = min(self._prefetch, _FINISHED_IMAGE_BATCHES) if self._format.images else self._prefetch
            with closing(prefetched(batches, depth) if depth else batches) as ahead:
                for batch in ahead:
                    place = self._place = (place[0] + 1, 0) if batch.ends_step else (place[0], place[1] + 1)
                    yield batch
                    if self._place != place or self._run is not run:  # a state was loaded, or another iterator went on
                        break
                else:
                    self._ended = True

    def state_dict(self) -> dict[str, Any]:
        """The place in the run, as a small dict of JSON values that is the same on every rank.

        A state that is saved inside a step repeats that step.

        >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        return enclosed({**self._run.state(self._row()), "again": self._again}, self._unchanged.order)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from a `state` that `state_dict` returned, on any number of ranks.

        With `allow_changes`, the weights, the sources, their files, the row settings and the global batch size may be
        others. Each source then goes on from where it was, and within its pass no token comes twice or is lost.

        >>> loader = prebake.torch.Loader(data.rows(weights={"web": 1, "math": 3}, seq_len=8192), 512)
        >>> loader.load_state_dict(checkpoint["loader"], allow_changes=True)
        """
        order, state = self._unchanged.order, disclosed(state)
        again = state.get("again") and tuple(state["again"])
        if again and (order.length or 0) > sum(again):
            again = None  # the rows have been given more epochs
        run, row, report = resume(
            order.resized(sum(again)) if again else order, state, self.global_batch_size, allow_changes
        )
        if row not in (run.first_row(run.steps_to(row)), run.order.length):
            run = run.stepping_from(row)
        if report and self.rank == 0:
            logging.getLogger("prebake").warning(report)
        self._again = again
        self._go_to(run, run.steps_to(row))

    def skip(self, steps: int) -> None:
        """Pass over the next so many `steps` without reading them. They count as handed out, also in a state.

        Call it on every rank. Inside a step, what remains of that step is the first to be passed over.

        >>> loader.load_state_dict(checkpoint["loader"])
        >>> loader.skip(200)
        """
        if steps == 0:
            return
        steps = positive_integer(steps, "steps")
        if self._ended:
            self._begin_again()
        run, step = self._run, self.step
        if (length := run.order.length) is not None:
            whole = (length - run.first_row(0)) // self.global_batch_size
            steps = min(steps, max(0, (whole if self._drop_last else run.steps_to(length)) - step))
        self._go_to(run, step + steps)

    def _row(self) -> int:
        """The first row of the step that is not yet whole."""
        row, order = self._run.first_row(self.step), self._run.order
        return order.available(row) if row and (self._ended or order.length is not None) else row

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

    def _begin_again(self) -> None:
        """Train rows go on at the next row, for as many steps as before."""
        if self._run.order.split != "train":
            self._go_to(self._unchanged, 0)
            return
        run, row = self._run, self._row()
        rows = self._unchanged.order.length or (self._again[1] if self._again else row)
        self._again = row, rows - rows % self.global_batch_size if self._drop_last else rows
        run = run if row == run.first_row(self.step) else run.stepping_from(row)
        self._go_to(run._replace(order=run.order.resized(sum(self._again))), self.step)

    def _go_to(self, run: Run, step: int) -> None:
        former, self._run, self._place, self._ended = self._run, run, (step, 0), False
        if (run.order.length, run.changes) != (former.order.length, former.changes):
            self.dropped_rows = None
            if run.order.length is not None:
                self._count_dropped(run.order.length)

    def _count_dropped(self, length: int) -> None:
        size, shift = self.global_batch_size, self._run.first_row(0)
        if self._drop_last and length - shift < size:
            raise UsageError(
                f"There are only {length:,} rows, too few for one global batch of {size:,}.\n"
                "Lower global_batch_size or seq_len, raise epochs, or pass drop_last=False."
            )
        self.dropped_rows = (length - shift) % size if self._drop_last else 0
        if self.dropped_rows and self.rank == 0:
            logging.getLogger("prebake").warning(
                f"The last {self.dropped_rows:,} of {length:,} rows do not fill a global batch of {size:,}, and are "
                "left for the next iteration. Pass drop_last=False to train them in this one."
            )

    def _batches(self, run: Run, step: int, skip: int, device: int | None) -> Generator[Batch, None, None]:
        """From batch `skip` of `step` to the end."""
        while True:
            try:
                batches, images = self._planned_batches(run, step, skip), self._format.images
                for batch in images.completed(batches, self._prefetch) if images else batches:
                    if device is not None:
                        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
                            batch = batch.pin_memory()
                    yield batch
                    step, skip = (step + 1, 0) if batch.ends_step else (step, skip + 1)
                return
            except MissingFile as error:
                run.order.recover(error)

    def _planned_batches(self, run: Run, step: int, skip: int) -> Iterator[Batch]:
        order, size, micro = run.order, self.global_batch_size, self.micro_batch_size
        for doubling in count():
            # The first plan is one step, so that a seek is quick. Later ones grow, to spread their cost.
            steps = min(2 ** min(doubling, 16), max(1, read_ahead(order) // size))
            start = run.first_row(step)
            stop = order.available(start + steps * size)
            last = stop < start + steps * size
            if last and self.dropped_rows is None:
                self._count_dropped(stop)
            if self._drop_last:
                stop -= (stop - start) % size
            if stop <= start:
                return

            counts = count_tokens(order, np.arange(start, stop))
            step_counts = np.add.reduceat(counts, np.arange(0, stop - start, size)).tolist()
            positions = self._positions(start, stop)
            own = np.where((positions != FILLER)[:, None], counts[np.maximum(positions - start, 0)], 0)
            batch_counts = own.reshape(-1, micro, 2).sum(axis=1).tolist()

            per_plan = max(1, read_ahead(order) // micro)
            per_step = size // self._round
            for first in range(skip, len(batch_counts), per_plan):
                reader = RowReader(
                    order,
                    positions[first * micro : (first + per_plan) * micro],
                    pad=bool(self._format.width) and not (self._format.judged or self._format.images),
                )
                for number in range(first, min(first + per_plan, len(batch_counts))):
                    row = (number - first) * micro
                    if reader.judged or reader.has_images:
                        rows = [read_row(reader, each) for each in range(row, row + micro)]
                        collate = self._format.collate if reader.judged else self._format.collate_undecoded
                        batch = collate(rows, order.tokenizer.pad_id)
                    else:
                        batch = self._format.make(reader.read(row, row + micro))
                    batch.sources = reader.sources[row : row + micro]
                    batch.tokens, batch.trained_tokens = batch_counts[number]
                    batch.step = step + number // per_step
                    batch.step_tokens, batch.step_trained_tokens = step_counts[number // per_step]
                    batch.ends_step = (number + 1) % per_step == 0 or number + 1 == len(batch_counts)
                    yield batch
            if last:
                return
            step, skip = step + steps, 0

    def _positions(self, start: int, stop: int) -> Ints:
        """This rank's rows in the steps from `start` to `stop`, of which the last may be partial."""
        rest = (stop - start) % self.global_batch_size
        share = self.global_batch_size // self.world_size
        whole = np.arange(start, stop - rest).reshape(-1, self.world_size, share)[:, self.rank].ravel()
        # The rest is spread evenly, so that as few batches as possible are all padding.
        partial = np.full(-(-rest // self._round) * self.micro_batch_size, FILLER)
        own = np.array_split(np.arange(stop - rest, stop), self.world_size)[self.rank] if rest else partial
        partial[: len(own)] = own
        return np.concatenate((whole, partial))
