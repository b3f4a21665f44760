"""One rank's batches of rows as NumPy arrays, resumable on any number of ranks."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from prebake.errors import MissingFile, UsageError
from prebake.loading.collating import Arrays, Batch, Judged, Padding, ends_of, joined, shifted_labels
from prebake.loading.order import Order
from prebake.loading.prefetch import prefetched
from prebake.loading.reader import FILLER, RowReader, Tokens, count_tokens, read_ahead, trace_row
from prebake.loading.resuming import Allowed
from prebake.loading.rows import Row, Rows, check_rows, order_of, read_row
from prebake.loading.run import Run
from prebake.order.arrays import Ints
from prebake.order.balance import dealt
from prebake.places import Origin
from prebake.recipe.values import positive_integer
from prebake.runtime.rank import checked_rank


class Batches:
    """One rank's batches of `rows` as NumPy arrays, for a trainer without torch. Its states are those of a Loader.

    Each batch holds `input_ids`, `labels` and `position_ids`, of the shape `[micro_batch_size, seq_len]`. Positions
    restart at each document, and padding is one more document without labels. `batch.segment_ids` numbers the
    documents. Rows that share prefixes give `ends` instead: token `i` attends to token `j` if `j <= i < ends[j]`.
    The arguments are those of `prebake.torch.Loader`.

    For batches of another form, a subclass overrides `from_tokens`, `from_rows` and `finished`, as the Loader does.

    >>> for batch in prebake.Batches(rows, 256, 4, rank, world_size):
    ...     train_on(batch["input_ids"], batch["labels"], batch["position_ids"])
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
        pad_to_multiple: int | None = None,
        shift_labels: bool = False,
        prefetch: int = 8,
        balance: bool = True,
    ) -> None:
        check_rows(rows)
        self.rank, self.world_size = checked_rank(rank, world_size)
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
        self._drop_last = rows.split == "train" if drop_last is None else drop_last
        self.prefetch = prefetch and positive_integer(prefetch, "prefetch")
        self._shift_labels, self._balance = shift_labels, balance and rows.split == "train"
        self.padded = not flatten  # whether `from_tokens` takes its rows filled up to seq_len
        self._padding = Padding.of(rows, pad_to_multiple)
        self._given, self._run = rows, Run(rows, size, given=rows)
        self._place = (0, 0)  # whole steps, and batches of the next one, that were handed out
        self._ended = self._started = False
        self.dropped_rows: int | None = None  # known at the end, if the length is not known before
        if (length := self._order.quick_length) is not None:
            self._count_dropped(length)
        if self.rank == 0:
            rows.warn()

    @property
    def step(self) -> int:
        """How many whole steps have been handed out."""
        return self._place[0]

    @property
    def rows(self) -> Rows:
        """The rows of this run, with the changes that its state holds. Those before its last change are not known."""
        return self._run.rows

    def __len__(self) -> int:
        """This rank's batches from the first step to the last. Every rank has as many."""
        length = self._run.again[1] if self._run.again else len(self.rows) - self._run.first_row(0)
        return -(-(length - length % self.global_batch_size * self._drop_last) // self._round)

    def __iter__(self) -> Iterator[Batch]:
        if not self._started:  # not before now, since a state may bring other row settings
            self.rows.check()
            self._started = True
        if self._ended:
            self._begin_again()
        while not self._ended:
            run, place = self._run, self._place
            batches = self._batches(run, *place)
            with closing(prefetched(batches, self.prefetch) if self.prefetch else batches) as ahead:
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
        return self._run.state_dict(self._row())

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: Allowed = False) -> None:
        """Go on from a `state` that `state_dict` returned, on any number of ranks.

        With `allow_changes`, the weights, the sources, their records, the row settings and the global batch size may
        be others. Each source then goes on from where it was, and within its pass no token comes twice or is lost.

        >>> loader = prebake.torch.Loader(data.rows(weights={"web": 1, "math": 3}, seq_len=8192), 512, model=model)
        >>> loader.load_state_dict(checkpoint["loader"], allow_changes=True)
        """
        run, row = self._run.resumed(state, allow_changes, self.rank == 0)
        self._started = row > 0
        self._go_to(run.stepping_from(row), run.steps_to(row))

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
        run = self._run
        rows = self._order.available(run.first_row(self.step + steps))
        step = (rows - run.first_row(0)) // self.global_batch_size if self._drop_last else run.steps_to(rows)
        self._go_to(run, max(step, self.step))

    def from_tokens(self, tokens: Tokens) -> Batch:
        """The batch of some rows that hold nothing but tokens."""
        return self._arrays(tokens, self._given.settings.seq_len if self.padded else None)

    def from_rows(self, rows: list[Row]) -> Batch:
        """The batch of some rows with images, or of pairs or labelled replies."""
        settings, pad_id = self._given.settings, self._given.tokenizer.pad_id
        width = settings.seq_len if self.padded else None
        if not self._given.judged:
            batch = self.from_tokens(joined(rows, pad_id, width))
            batch.images = [row["images"] for row in rows]
            return batch
        judged = Judged.of(rows, settings.share_prefixes)
        if width and judged.longest > width:  # seq_len limits each side of a pair, and both may lie in one row
            width *= 2
        batch = self._arrays(joined(judged.parts, pad_id, width), width)
        vars(batch).update(judged.attributes(batch["labels"].shape))
        return batch

    def finished(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same batches, after whatever is best done on several at once."""
        return batches

    @property
    def _order(self) -> Order:
        return order_of(self._run.rows)

    def _arrays(self, tokens: Tokens, width: int | None) -> Batch:
        tokens, width = self._padding.added(tokens, width)
        labels = shifted_labels(tokens.labels) if self._shift_labels else tokens.labels
        arrays = {"input_ids": tokens.input_ids, "labels": labels, "position_ids": tokens.position_ids}
        batch = Arrays({key: values.reshape(-1, width) for key, values in arrays.items()})
        if self._given.settings.share_prefixes:
            batch["ends"] = ends_of(batch["position_ids"])
        return batch

    def _row(self) -> int:
        """The first row of the step that is not yet whole."""
        return self._order.available(self._run.first_row(self.step))

    def _begin_again(self) -> None:
        """Train rows go on at the next row, for as many steps as before."""
        run, row = self._run, self._row()
        if run.rows.split != "train":
            self._go_to(Run(self._given, self.global_batch_size), 0)
            return
        rows = order_of(self._given).quick_length or (run.again[1] if run.again else row)
        rows = max(rows - rows % self.global_batch_size, self.global_batch_size) if self._drop_last else rows
        longer = run.rows.with_settings(num_rows=row + rows)
        self._go_to(run.stepping_from(row)._replace(rows=longer, again=(row, rows)), self.step)

    def _go_to(self, run: Run, step: int) -> None:
        before = self._order.quick_length, self._run.steps_from
        self._run, self._place, self._ended = run, (step, 0), False
        if ((length := self._order.quick_length), run.steps_from) != before:
            self.dropped_rows = None
            if length is not None:
                self._count_dropped(length)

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

    def _batches(self, run: Run, step: int, skip: int) -> Generator[Batch, None, None]:
        """From batch `skip` of `step` to the end."""
        batches = self.finished(self._planned_batches(run, step, skip))
        while True:
            try:  # not around the yield, where closing this generator as Python shuts down would print a traceback
                batch = next(batches, None)
            except MissingFile as error:
                order_of(run.rows).recover(error)
                batches = self.finished(self._planned_batches(run, step, skip))
                continue
            if batch is None:
                return
            yield batch
            step, skip = (step + 1, 0) if batch.ends_step else (step, skip + 1)

    def _planned_batches(self, run: Run, step: int, skip: int) -> Iterator[Batch]:
        order, size, micro = order_of(run.rows), self.global_batch_size, self.micro_batch_size
        plain = not (run.rows.judged or order.tokenizer.has_images)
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
            counts, costs = counts[:, :2], counts[:, 2] * self._balance
            step_counts = np.add.reduceat(counts, np.arange(0, stop - start, size)).tolist()
            positions = self._positions(start, stop, costs)
            own = np.where((positions != FILLER)[:, None], counts[np.maximum(positions - start, 0)], 0)
            batch_counts = own.reshape(-1, micro, 2).sum(axis=1).tolist()

            per_plan = max(1, read_ahead(order) // micro)
            per_step = size // self._round
            for first in range(skip, len(batch_counts), per_plan):
                planned = positions[first * micro : (first + per_plan) * micro]
                reader = RowReader(order, planned, pad=plain and self.padded)
                for number in range(first, min(first + per_plan, len(batch_counts))):
                    row = (number - first) * micro
                    if plain:
                        batch = self.from_tokens(reader.read(row, row + micro))
                    else:
                        batch = self.from_rows([read_row(reader, each) for each in range(row, row + micro)])
                    batch.sources = reader.sources[row : row + micro]
                    batch.trace = partial(_origins, order, planned[row : row + micro])
                    batch.tokens, batch.trained_tokens = batch_counts[number]
                    batch.step = step + number // per_step
                    batch.step_tokens, batch.step_trained_tokens = step_counts[number // per_step]
                    batch.ends_step = (number + 1) % per_step == 0 or number + 1 == len(batch_counts)
                    yield batch
                del reader  # before the next plan is made beside it
            if last:
                return
            step, skip = step + steps, 0

    def _positions(self, start: int, stop: int, costs: Ints) -> Ints:
        """This rank's rows in the steps from `start` to `stop`, of which the last may be partial."""
        rest = (stop - start) % self.global_batch_size
        steps = costs[: len(costs) - rest].reshape(-1, self.global_batch_size)
        firsts = np.arange(start, stop - rest, self.global_batch_size)
        whole = (firsts[:, None, None] + dealt(steps, self.world_size, self.micro_batch_size)[:, self.rank]).ravel()
        # The rest is spread evenly, so that as few batches as possible are all padding.
        partial = np.full(-(-rest // self._round) * self.micro_batch_size, FILLER)
        own = np.array_split(np.arange(stop - rest, stop), self.world_size)[self.rank] if rest else partial
        partial[: len(own)] = own
        return np.concatenate((whole, partial))


def _origins(order: Order, positions: Ints) -> list[list[Origin | None]]:
    return [[origin for origin, _ in trace_row(order, at)] if at != FILLER else [] for at in positions.tolist()]
