"""What prebake adds to a Trainer's log: the tokens, their rate, and the share of time spent waiting for data."""

import time
from collections.abc import Mapping
from typing import Any


class Figures:
    """Counts the tokens and times the steps of one run."""

    def __init__(self, tokens_seen: int = 0) -> None:
        self.tokens_seen = tokens_seen
        self._tokens, self._waited, self._worked = 0, 0.0, 0.0  # since the last log
        self._mark = time.perf_counter()

    def begin_step(self) -> None:
        self._waited += self.lap()  # the Trainer fetches all of a step's batches before it begins

    def end_step(self, tokens: int) -> None:
        self._tokens += tokens
        self.tokens_seen += tokens
        self._worked += self.lap()

    def lap(self) -> float:
        """The seconds since the last call. Those that the caller drops count neither as waiting nor as work."""
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before

    def take(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """The figures to put into this log."""
        figures: dict[str, float] = {}
        if "loss" in logs and (seconds := self._waited + self._worked):
            figures = {
                "tokens_seen": self.tokens_seen,
                "tokens_per_second": round(self._tokens / seconds, 1),
                "data_wait": round(self._waited / seconds, 4),
            }
            self._tokens, self._waited, self._worked = 0, 0.0, 0.0
        return figures | {name: self.tokens_seen for name in ("num_tokens", "eval_num_tokens") if name in logs}  # TRL's
