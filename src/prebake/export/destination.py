"""Where an export goes. It is written in a hidden folder on that disk, and gets its name once it is whole.

A receipt beside it says what it holds, so that the same export need not be written twice.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import xxhash

from prebake import files
from prebake.errors import StorageError, UsageError
from prebake.identity import canonical
from prebake.readers.non_data import ABOUT
from prebake.store.sealed import read_json

RECEIPT = ".prebake-export"


class Receipt(msgspec.Struct, frozen=True):
    key: str  # a hash of the data and of the export's settings
    files: dict[str, tuple[int, str]]  # each file's size and checksum, by its path from the receipt's folder


class Destination:
    """Where an export goes: a folder of its own or, with `suffixes`, the prefix of some files among others.

    `key` is a hash of what the export holds. A destination that holds anything else is refused.
    """

    def __init__(self, path: str, key: str, suffixes: Sequence[str] = ()) -> None:
        self._path, self._key, self._suffixes = path, key, suffixes
        self._folder, self._prefix = os.path.split(path) if suffixes else (path, "")
        self._receipt = f".{self._prefix}{RECEIPT}" if suffixes else RECEIPT

    def is_finished(self) -> bool:
        """Whether this very export is there already, whole and unchanged. One that lacks files can be finished."""
        receipt = self._read_receipt()
        if receipt and receipt.key == self._key:
            present = {name: facts for name, facts in receipt.files.items() if os.path.lexists(self._at(name))}
            if all(self._is_unchanged(name, *facts) for name, facts in present.items()):
                return present == receipt.files
        self._refuse_filled()
        return False

    @contextmanager
    def staged(self) -> Iterator[str]:
        """A folder or a prefix to write to, whose files then become the destination's."""
        # A folder that exists may be a mount point or a link, which a rename cannot replace.
        in_place = bool(self._suffixes) or os.path.isdir(self._folder)
        parent = self._folder if in_place else os.path.dirname(self._folder)
        staging = os.path.join(parent, f".{os.urandom(8).hex()}{files.TEMPORARY}")
        try:
            os.makedirs(staging)
            yield os.path.join(staging, self._prefix)
            names = _files_of(staging)
            receipt = Receipt(self._key, {name: _describe(os.path.join(staging, name)) for name in names})
            Path(staging, self._receipt).write_bytes(canonical(receipt))
            # The receipt goes first: by it, a later run knows the files of one that was killed among the moves.
            self._publish(staging, [self._receipt, *names], in_place)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise StorageError(
                f"Cannot write {files.display(self._path)}: {cause}.\n"
                "Nothing was exported. Check the path, its permissions and the free space on its disk."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _at(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _read_receipt(self) -> Receipt | None:
        with suppress(StorageError):
            return read_json(self._at(self._receipt), Receipt)
        return None

    def _is_unchanged(self, name: str, size: int, checksum: str) -> bool:
        """Only a file that is newer than the receipt is read."""
        with suppress(OSError):
            status, written = os.stat(self._at(name)), os.stat(self._at(self._receipt)).st_mtime_ns
            return status.st_size == size and (
                status.st_mtime_ns <= written or _describe(self._at(name))[1] == checksum
            )
        return False

    def _publish(self, staging: str, names: list[str], in_place: bool) -> None:
        for name in names:
            with open(os.path.join(staging, name), "r+b") as file:
                os.fsync(file.fileno())
        if self.is_finished():  # another process has written the same meanwhile
            return
        if in_place:
            # An earlier export under this prefix may have left a template or records that are not this one's.
            earlier, about = self._read_receipt(), os.path.join(ABOUT, self._prefix)
            present = {os.path.join(about, name) for name in _files_of(self._at(about))}
            for name in present.intersection(earlier.files if earlier else ()).difference(names):
                Path(self._at(name)).unlink(missing_ok=True)
            _move(names, staging, self._folder)
            return
        try:
            os.rename(staging, self._folder)
        except OSError:
            if not self.is_finished():
                raise

    def _refuse_filled(self) -> None:
        for path in (self._path + suffix for suffix in self._suffixes if os.path.lexists(self._path + suffix)):
            raise UsageError(
                f"{files.display(path)} exists already, with other data.\nRemove it, or give -o another prefix."
            )
        if self._suffixes:
            return
        if os.path.lexists(self._folder) and not os.path.isdir(self._folder):
            raise UsageError(f"{files.display(self._folder)} is not a folder.\nGive -o a new or an empty folder.")
        present = files.names(self._folder)
        if names := sorted(name for name in present if not name.endswith((files.TEMPORARY, RECEIPT))):
            held = "another export, or one whose files were changed" if RECEIPT in present else f'"{names[0]}"'
            raise UsageError(
                f"{files.display(self._folder)} is not empty: it holds {held}.\n"
                "An export replaces nothing. Give -o a new or an empty folder."
            )


def _files_of(folder: str) -> list[str]:
    """The paths of all files in a folder and below it. An index comes last, since readers start from it."""
    names = (str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(names, key=lambda name: (name in ("index.json", "dataset_dict.json"), name))


def _move(names: list[str], staging: str, folder: str) -> None:
    moves = [(os.path.join(staging, name), os.path.join(folder, name)) for name in names]
    try:
        for staged, final in moves:
            os.makedirs(os.path.dirname(final), exist_ok=True)
            os.rename(staged, final)
    except BaseException:
        # The receipt stays, so that the next run finishes this export whatever is left of it.
        for final in (final for staged, final in moves[1:] if not os.path.exists(staged)):
            with suppress(OSError):
                os.unlink(final)
        raise


def _describe(path: str) -> tuple[int, str]:
    """A file's size and checksum."""
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
