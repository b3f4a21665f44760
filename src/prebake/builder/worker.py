"""A worker process: takes a builder from its parent, then calls its methods until the parent goes."""

import gc
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from prebake.builder.rejects import Rejected
from prebake.errors import PrebakeError


def serve(descriptors: list[int]) -> None:
    """Answer the calls on each of these sockets. The first one brings the builder."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import prebake.records.encoder  # noqa: F401  The parent is still planning, so this takes no time from the work.
    from prebake.tokenizer.processor import hide_torch

    gc.freeze()
    first, *others = map(_channel, descriptors)
    builder = _receive(first)
    if not any(builder.settings.transforms):
        hide_torch(builder.settings.tokenizer)
    sys.setswitchinterval(0.0003)  # a thread that writes needs the GIL after each of its many calls to the system
    for channel in others:
        threading.Thread(target=_answer, args=(channel, builder), daemon=True).start()
    _answer(first, builder)


def _channel(descriptor: int) -> BinaryIO:
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    return cast(BinaryIO, connection.makefile("rwb"))


def _receive(channel: BinaryIO) -> Any:
    try:
        return pickle.load(channel)
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        os._exit(0)


def _answer(channel: BinaryIO, builder: object) -> None:
    try:
        while True:
            pickle.dump(attempt(_receive(channel), builder), channel, pickle.HIGHEST_PROTOCOL)
            sys.stdout.flush()
            channel.flush()
    except ConnectionError:
        os._exit(0)
    except BaseException:
        if threading.current_thread() is threading.main_thread():
            raise
        traceback.print_exc()
        os._exit(1)  # if only this thread ended, the parent would wait for its answer for ever


def attempt(call: Callable[[Any], Any], argument: object) -> tuple[Any, Exception | None]:
    """The result of a call, or else its error in a form that can be sent back."""
    try:
        return call(argument), None
    except (PrebakeError, Rejected) as error:
        return None, error
    except MemoryError:
        return None, PrebakeError("A worker ran out of memory.\nPass fewer --workers, or a smaller --unit-size.")
    except Exception:
        return None, RuntimeError(f"in a worker:\n{traceback.format_exc()}")


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however it died
    os._exit(0)


if __name__ == "__main__":
    serve(list(map(int, sys.argv[1:])))
