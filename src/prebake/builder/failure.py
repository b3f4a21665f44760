"""Pass a builder's error on to the processes that wait for it, through a file."""

import os
from contextlib import suppress

import msgspec

from prebake import files
from prebake.errors import DataError, PrebakeError, StorageError, UsageError, printable
from prebake.identity import canonical
from prebake.store.sealed import read_json

_KINDS = {kind.__name__: kind for kind in (UsageError, DataError, StorageError)}


class Failure(msgspec.Struct):
    """An error as that file holds it."""

    attempt: str  # random, so that the same error in a later run differs from this one
    stamp: str  # what it answers: the inputs that were being built, or one wait of a stream's reader
    kind: str  # the public class that the error belongs to
    message: str

    @classmethod
    def of(cls, stamp: str, error: Exception) -> "Failure":
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
        message = str(error) if isinstance(error, PrebakeError) else f"The builder failed: {files.redact(repr(error))}"
        return cls(os.urandom(8).hex(), stamp, kind, printable(message))

    @classmethod
    def write(cls, path: str, stamp: str, error: Exception) -> None:
        with suppress(StorageError, OSError):  # on a full disk, each waiter finds that out for itself
            files.write(path, [canonical(cls.of(stamp, error))])

    @classmethod
    def read(cls, path: str) -> "Failure | None":
        with suppress(StorageError):
            return read_json(path, cls)
        return None

    def error(self) -> PrebakeError:
        return _KINDS.get(self.kind, PrebakeError)(self.message)
