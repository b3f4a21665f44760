"""Which files a transform reads while it runs, as Python's audit hooks and `sys.modules` show."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prebake import files
from prebake.errors import PrebakeError
from prebake.files import FileInfo
from prebake.records.transform.code import PRIVATE_PACKAGE, is_library_file

_EVENTS = frozenset(("open", "sqlite3.connect", "os.listdir", "os.scandir", "os.rename"))
_PREBAKE = os.path.abspath(f"{__file__}/../../..")
_NO_DATA = ("/dev/fd/", "/proc/", "/sys/", f"{_PREBAKE}/")
_recording = threading.local()


class OpenedFiles:
    """Collects each file and listed folder once, with the stamp that it had before it was read."""

    def __init__(self) -> None:
        self.new: dict[str, FileInfo] = {}  # its owner takes these out
        self._known: set[str] = set()
        self._modules: set[str] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        _recording.into = self
        try:
            yield
        finally:
            _recording.into = None
        # A module that has been imported before, or that is compiled, is not opened.
        for name in sys.modules.copy().keys() - self._modules:
            self._modules.add(name)
            with suppress(TypeError, KeyError):
                if not name.startswith(PRIVATE_PACKAGE):  # those are part of the transform's key
                    self.note(vars(sys.modules[name])["__file__"])

    def note(self, given: Any, writes: bool = False, lists: bool = False) -> None:
        path = os.path.abspath(os.fsdecode(given))
        if writes:  # the transform's own log or cache
            self.new.pop(path, None)
        elif path not in self._known and not (path.startswith(_NO_DATA) or path.endswith(".pyc")):
            # Imports list the folders of Python's path, in which much else changes.
            searched = lists and path in map(os.path.abspath, sys.path)
            special = not lists and os.path.exists(path) and not os.path.isfile(path)
            if searched or special or is_library_file(f"{path}/file"):
                return
            self.new[path] = files.stamp(path)
        self._known.add(path)


@functools.cache  # a hook cannot be removed
def _install_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (opened := getattr(_recording, "into", None)):
        with suppress(TypeError, ValueError, OSError, PrebakeError):  # a descriptor, or what the call itself refuses
            if event == "os.rename":
                opened.note(arguments[1], writes=True)
            else:
                writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
                opened.note(arguments[0], writes, lists=event.startswith("os."))
