"""What a run shows on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
import threading
import time
from datetime import timedelta
from socket import gethostname
from typing import Self

from prebake.errors import printable
from prebake.recipe.values import format_size

_LINE_EVERY = 10.0  # seconds


def say(text: str) -> None:
    """Print to stderr. Off a terminal each line starts with the time in UTC and this host, as a cluster's log needs."""
    stamp = "" if sys.stderr.isatty() else time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime()) + f"{gethostname()} "
    lines = (f"{stamp}{line}\n" for line in printable(text).split("\n"))
    print("".join(lines), end="", file=sys.stderr, flush=True)  # one write, so that no other process comes between


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = self._tokens = 0
        self._started = self._last_line = time.monotonic()
        self._first = self._started, 0  # when the first unit was done, and its bytes
        self._lock = threading.Lock()
        self._bar = None
        if total and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (progress.BarColumn(20), progress.TextColumn("{task.description}"))
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task("starting", total=total)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        elif self._total:
            say(f"Reading {format_size(self._total)}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, size: int, tokens: int) -> None:
        """Count a unit of so many stored bytes."""
        with self._lock:
            if not self._done:
                self._last_line = time.monotonic()
                self._first = self._last_line, size
            self._done = min(self._total, self._done + size)
            self._tokens += tokens
            if self._bar:
                self._bar.update(self._task, completed=self._done, description=self._status())
            elif self._done and time.monotonic() - self._last_line >= _LINE_EVERY:
                self._last_line = time.monotonic()
                say(self._status())

    def _status(self) -> str:
        elapsed = time.monotonic() - self._started
        # The first unit also waits for the tokenizer and the held-out documents, so it says little of the others.
        seconds, size = time.monotonic() - self._first[0], self._done - self._first[1]
        left = timedelta(seconds=round(seconds * (self._total - self._done) / size)) if size > 0 else "?"
        return (
            f"{self._done / self._total:.0%} of {format_size(self._total)}, {format_size(self._done / elapsed)}/s, "
            f"{self._tokens / elapsed:,.0f} tokens/s, {left} left"
        )
