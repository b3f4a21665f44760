"""Throughput and data wait, from the counts that batches carry."""

import time
from collections.abc import Iterable, Iterator

from prebake.torch.batch import Batch


class Meter:
    """Passes the `batches` of a Loader or a Collator on, and times them. It makes no collective and reads no data.

    >>> meter = prebake.torch.Meter(loader)
    >>> for batch in meter:
    ...     train_on(batch)
    ...     print(meter.read()["tokens_per_second"])
    """

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = batches
        self._since: float | None = None
        self._waited = 0.0
        self._tokens = 0

    def __iter__(self) -> Iterator[Batch]:
        asked = time.perf_counter()
        if self._since is None:
            self._since = asked
        for batch in self._batches:
            self._waited += time.perf_counter() - asked
            if batch.step_tokens is None:
                self._tokens += batch.tokens or 0
            elif batch.ends_step:
                self._tokens += batch.step_tokens
            yield batch
            asked = time.perf_counter()

    def read(self) -> dict[str, float]:
        """The figures since the last reading. Take one after each optimizer step, or after every few.

        `tokens` leaves out padding. It counts all ranks for a Loader's batches, and this rank for a Collator's.
        `data_wait` is the share of the time that this rank waited for a batch.
        """
        now = time.perf_counter()
        seconds = 0.0 if self._since is None else now - self._since
        reading = {
            "tokens": self._tokens,
            "seconds": seconds,
            "tokens_per_second": self._tokens / seconds if seconds else 0.0,
            "data_wait": self._waited / seconds if seconds else 0.0,
        }
        self._since, self._waited, self._tokens = now, 0.0, 0
        return reading
