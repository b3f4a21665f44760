"""Another machine's build as a follower sees it. It only reads files by name, so a web server will do."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from prebake import files
from prebake.builder.heartbeat import Heartbeat, read_heartbeat
from prebake.builder.outline import Outline, read_outline
from prebake.builder.parts import owners
from prebake.builder.receipts import PARTIAL, RECEIPTS, Receipt
from prebake.errors import DataError, PrebakeError, UsageError
from prebake.order.arrays import Ints
from prebake.runtime.rank import is_first_rank
from prebake.store.folder import MANIFEST, Folder
from prebake.store.sealed import read_sealed
from prebake.store.unfinished import Started, read_started

T = TypeVar("T")

RESTART_SECONDS = 30.0  # a failure that was there before a wait began may be that of a run which is being repeated
_WARN_SECONDS = 30.0


class NotBuilt(Exception):
    """A task that is needed has no usable receipt yet. Without a task, the build has not begun."""

    def __init__(self, task: int | None = None) -> None:
        self.task = task


class FollowedBuild:
    """The build in a folder. Making one waits until it has begun. It may be silent for `timeout` seconds."""

    outline: Outline
    task_sources: Ints

    def __init__(self, folder: Folder, timeout: float) -> None:
        self.folder, self._timeout = folder, timeout
        self._started: Started | None = None
        self._owners: list[int] = []
        self.key = self.wait_for(self._begun)

    def receipt(self, task: int, *, partial: bool = False) -> Receipt | None:
        """A task's receipt, if it has one. With `partial`, that for the first units of a task still being built."""
        name = self.outline.tasks[task].receipt + (PARTIAL if partial else "")
        return read_sealed(self.folder.join(RECEIPTS, name), Receipt)

    def wait_for(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` while it raises NotBuilt and whoever has to build that task is alive."""
        began = changed = time.monotonic()
        seen: tuple[int | None, Heartbeat | None] | None = None
        first, warned = None, not is_first_rank()
        while True:
            self.refresh()
            try:
                return attempt()
            except NotBuilt as missing:
                task = missing.task
            part = self._owners[task] if task is not None and self._owners else 0
            heartbeat, now = read_heartbeat(self.folder.url, part), time.monotonic()
            if seen is None:
                first = heartbeat
            if seen != (task, heartbeat):
                seen, changed = (task, heartbeat), now
            elif heartbeat and heartbeat.failure:  # seen twice: the task may have been finished just before it
                if heartbeat != first or now - changed > min(RESTART_SECONDS, self._timeout):
                    error = heartbeat.failure.error()
                    raise type(error)(f"{self._describe(part).capitalize()} in {self._place} has failed:\n{error}")
            elif now - changed > self._timeout:
                raise self._silent(part, heartbeat)
            if not warned and now - began > _WARN_SECONDS:
                warned = True
                logging.getLogger("prebake").warning(f"Still waiting for {self._describe(part)} in {self._place}.")
            time.sleep(min(2.0, (0.2 if self.folder.remote else 0.05) + (now - began) / 20))

    def refresh(self) -> None:
        """Take up a run that has replaced the first, as long as it builds the same data."""
        started = read_started(self.folder.url)
        if not started or started == self._started or not (outline := read_outline(self.folder.url, started)):
            return
        if self._started and outline.fingerprint != self.outline.fingerprint:
            raise DataError(
                f"{self._place} is now prepared from other files or settings than when this process began to follow "
                "it.\nStart all ranks anew. Give each version of the data that is followed a folder of its own."
            )
        self._owners = owners([task.size for task in outline.tasks], started.parts) if started.parts > 1 else []
        self.task_sources = np.array([task.source for task in outline.tasks], np.int64)
        self.outline, self._started = outline, started

    @property
    def _place(self) -> str:
        return files.display(self.folder.url)

    def _begun(self) -> str:
        finished = not self._started and files.exists(self.folder.join(MANIFEST))
        if finished and not read_heartbeat(self.folder.url, 0):
            self.refresh()  # a small build may have begun and ended just now
            if not self._started:
                raise UsageError(
                    f"{self._place} cannot be followed: an earlier release prepared it, or it was copied without its "
                    ".prebake folder.\nRead it with prebake.open, or run prebake prepare there again."
                )
        if not self._started:
            raise NotBuilt
        return self._started.outline

    def _describe(self, part: int) -> str:
        return f"part {part}/{self._started.parts} of the build" if self._started and self._owners else "the build"

    def _silent(self, part: int, heartbeat: Heartbeat | None) -> PrebakeError:
        subject = f"{self._describe(part).capitalize()} in {self._place}"
        if heartbeat:
            return PrebakeError(
                f"{subject} has given no sign of life for {self._timeout:g} seconds, so it has died.\n"
                "Run its prebake prepare again, which goes on where it stopped, and resume."
            )
        return PrebakeError(
            f"{subject} is not running, and has not begun in {self._timeout:g} seconds.\n"
            "Check the path, and start its prebake prepare. If that waits in a queue, pass a longer timeout."
        )
