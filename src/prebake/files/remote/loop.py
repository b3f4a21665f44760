"""One event loop for each process, on which the asynchronous clients run."""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        # Not fsspec's loop: a forked child shares its epoll set, and by closing a socket would deafen the parent.
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        loop.set_exception_handler(lambda *_: None)  # it would log dropped connections, with their addresses
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="prebake-io", daemon=True).start()
    return _loops[pid]


def run(work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result(timeout)
    finally:
        future.cancel()


def close_at_exit(close: Callable[[], Coroutine[Any, Any, Any]]) -> None:
    owner = os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            with suppress(Exception):
                run(close(), timeout=1)
