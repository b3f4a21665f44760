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

RECEIPT = ".prebake-export"


class Destination:
    """Where an export goes: a folder of its own or, with `suffixes`, the prefix of some files among others.

    `key` stands for what the export holds. A destination that holds anything else is refused.
    """

    def __init__(self, path: str, key: str, suffixes: Sequence[str] = ()) -> None:
        self._path, self._key, self._suffixes = path, key, suffixes
        self._folder, self._prefix = os.path.split(path) if suffixes else (path, "")
        self._receipt = f".{self._prefix}{RECEIPT}" if suffixes else RECEIPT

    def is_finished(self) -> bool:
        """Whether this very export is there already, whole and unchanged."""
        missing = missing_files(os.path.join(self._folder, self._receipt), self._key)
        if missing is None:
            self._refuse_filled()
        return missing == []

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
            write_receipt(os.path.join(staging, self._receipt), self._key, names)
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

    def _publish(self, staging: str, names: list[str], in_place: bool) -> None:
        for name in names:
            with open(os.path.join(staging, name), "r+b") as file:
                os.fsync(file.fileno())
        if self.is_finished():  # another process has written the same meanwhile
            return
        if in_place:
            # An earlier export under this prefix may have left a template or records that are not this one's.
            earlier, about = listed_files(os.path.join(self._folder, self._receipt)), os.path.join(ABOUT, self._prefix)
            present = (os.path.join(about, name) for name in _files_of(os.path.join(self._folder, about)))
            for name in set(present).intersection(earlier).difference(names):
                Path(self._folder, name).unlink(missing_ok=True)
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


class Receipt(msgspec.Struct, frozen=True):
    key: str  # stands for the data and for the export's settings
    files: dict[str, tuple[int, str]]  # each file's size and checksum, by its path from the receipt's folder


def write_receipt(path: str, key: str, names: list[str]) -> None:
    """Record the files with these names, which lie in the receipt's folder or below it."""
    located = {name: os.path.join(os.path.dirname(path), name) for name in names}
    listed = {name: (os.path.getsize(file), _checksum(file)) for name, file in located.items()}
    with open(path, "wb") as receipt:
        receipt.write(canonical(Receipt(key, listed)))


def listed_files(path: str) -> list[str]:
    """The files that a receipt lists, or none if there is no receipt."""
    try:
        with open(path, "rb") as file:
            return list(msgspec.json.decode(file.read(), type=Receipt).files)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return []


def missing_files(path: str, key: str) -> list[str] | None:
    """The files that the export with this key lacks. None means that it is not there, or that a file was changed.

    Only a file that is newer than the receipt is read, so the usual check costs one `stat` for each file.
    """
    try:
        with open(path, "rb") as file:
            receipt, written = msgspec.json.decode(file.read(), type=Receipt), os.fstat(file.fileno()).st_mtime_ns
        if receipt.key != key:
            return None
        missing = []
        for name, (size, checksum) in receipt.files.items():
            if not os.path.lexists(located := os.path.join(os.path.dirname(path), name)):
                missing.append(name)
                continue
            status = os.stat(located)
            if status.st_size != size or (status.st_mtime_ns > written and _checksum(located) != checksum):
                return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    return missing


def _checksum(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
