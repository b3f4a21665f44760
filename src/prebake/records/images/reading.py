"""Reads the images of one unit, several at once, and holds their bytes until the unit's documents are known."""

import base64
import binascii
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import quote, unquote

from prebake import files
from prebake.errors import BadRecord, StorageError
from prebake.files import FileInfo
from prebake.files.addresses import is_web
from prebake.files.local import explained
from prebake.images import pictures
from prebake.images.pictures import UnusableImage
from prebake.order.arrays import Ints
from prebake.recipe.schema import Source
from prebake.records.image_layouts import Reference, is_inline
from prebake.store.folder import Folder
from prebake.store.images import TRANSFERS, image_files, image_name, write_image
from prebake.store.tensors import Stored

Named = tuple[Reference, int]  # an image, and the index of the record that names it

_IN_MEMORY = 32 * 2**20  # of the unit's images; the rest wait in a temporary file


class Picture(NamedTuple):
    """An image that has been read and checked."""

    width: int
    height: int
    size: int
    name: str
    shown: str  # how a message names it


def bad_image(shown: str, error: UnusableImage) -> BadRecord:
    return BadRecord(f"the image {shown} {error}", error.way_out)


class UnitImages:
    """The images of one unit. `stamps` lists each file that was looked for, with the size -1 if it was missing."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._offsets: dict[str, int] = {}  # in the spool, by name
        self._lock = threading.Lock()  # guards those two
        self.stamps: list[FileInfo] = []

    def read(self, data_files: Sequence[str], named: Iterable[Named]) -> dict[Named, Picture | BadRecord]:
        """`data_files` holds the address of each record's file."""
        wanted = {(image, index): (image, data_files[index]) for image, index in named}
        distinct = list(dict.fromkeys(wanted.values()))
        with ThreadPoolExecutor(TRANSFERS) as threads:
            found = dict(zip(distinct, threads.map(self._read, distinct), strict=True))
        return {key: found[value] for key, value in wanted.items()}

    def store(self, folder: Folder, table: Ints) -> None:
        """Write the images of this table into the dataset, unless they are there."""

        def write(file: Stored) -> None:
            with self._lock:
                self._spool.seek(self._offsets[file.checksum])
                data = self._spool.read(file.size)
            write_image(folder, file, data)

        with ThreadPoolExecutor(TRANSFERS) as threads:
            list(threads.map(write, dict.fromkeys(image_files(table))))

    def _read(self, wanted: tuple[Reference, str]) -> Picture | BadRecord:
        (reference, data_file), shown = wanted, "that the record holds"
        try:
            if isinstance(reference, bytes):
                data = reference
            elif is_inline(reference):
                data = _from_base64(reference)
            else:
                url, is_outside = self._address(reference, data_file)
                shown = files.display(url)
                data = self._fetch(url) if is_outside else self._read_file(url)
            width, height = pictures.measure(data)
        except UnusableImage as error:
            return bad_image(shown, error)
        name = image_name(data)
        with self._lock, explained("write", tempfile.gettempdir()):
            if name not in self._offsets:
                self._offsets[name] = self._spool.seek(0, 2)
                self._spool.write(data)
                self._spool.flush()
        return Picture(width, height, len(data), name, shown)

    def _address(self, path: str, data_file: str) -> tuple[str, bool]:
        """Where an image lies, and whether that is an address which the recipe has not named."""
        base, named = files.without_query(data_file), self._source.image_folder
        beside = base.rpartition("/")[0] + "/" + data_file[len(base) :]
        if re.search("[\0\ud800-\udfff]", path):
            raise UnusableImage("has a NUL or half a character in its name")
        path = path.removeprefix("file://")  # as Qwen's examples write a path
        if files.is_remote(path):
            return files.absolute(path), not _lies_in(path, named or beside)
        path = posixpath.normpath(path.replace("\\", "/"))  # also as Windows writes it
        url = _followed(path, beside)
        # The hub's cache keeps each file as a link into one folder, so the data file's own link counts too.
        folders = [beside] if files.is_remote(base) else [beside, os.path.dirname(os.path.realpath(base))]
        if named:
            # Paths start in image_folder, but for one that leads into it from outside the data's folder.
            if _lies_in(url, *folders) or not _lies_in(url, named):
                url = _followed(path, named)
            folders.append(named)
        if not _lies_in(url, *folders):
            # Records could otherwise have any picture on this machine copied into the dataset.
            raise UnusableImage(
                f"as {files.display_value(path)} lies outside the data's folder, or is a link that leads out of it",
                "If it belongs to the data, name a folder that holds it with --image-folder",
            )
        return url, False

    def _read_file(self, url: str) -> bytes:
        if files.is_fixed(url) or files.is_sealed(url):  # one cannot change, and no file may hold the other's secret
            return self._download(url)
        self.stamps.append(stamp := files.stamp(url))
        if stamp.size <= 0:
            raise _missing() if stamp.size else UnusableImage("is empty")
        return self._download(url, self._within_limit(stamp.size))

    def _fetch(self, url: str) -> bytes:
        if not self._source.fetch_images:
            raise UnusableImage("is an address, and those are not fetched", "Allow it with --fetch-images")
        if not is_web(url):
            return self._read_file(url)
        try:
            return self._download(url)
        except StorageError:  # among the addresses of a dataset, some hosts are always gone
            raise UnusableImage("cannot be fetched", "Check the address, or remove the record") from None

    def _download(self, url: str, size: int | None = None) -> bytes:
        try:
            data = files.read(url, 0, (size or self._source.max_record_size) + 1)
        except FileNotFoundError:
            raise _missing() from None
        self._within_limit(len(data))
        return data

    def _within_limit(self, size: int) -> int:
        if size > self._source.max_record_size:
            raise UnusableImage("is larger than max_record_size", "Scale it down, or raise --max-record-size")
        return size


def _followed(path: str, folder: str) -> str:
    """Where a path leads that starts in this folder."""
    if path.startswith("/"):
        return path
    if not files.is_remote(folder):
        return posixpath.normpath(files.join(folder, path))
    while path.startswith("../") and files.without_query(folder).rstrip("/").count("/") > 2:
        folder, path = files.without_query(folder).rstrip("/").rpartition("/")[0], path[3:]
    return files.join(folder, quote(path) if is_web(folder) else path)


def _lies_in(url: str, *folders: str) -> bool:
    """Whether it lies in any of these folders, once links are followed."""
    if files.is_remote(url):
        roots = (files.join(files.without_query(folder), "") for folder in folders)
        return url.startswith(tuple(roots)) and "/../" not in unquote(url)
    roots = (os.path.join(os.path.realpath(folder), "") for folder in folders if not files.is_remote(folder))
    return os.path.realpath(url).startswith(tuple(roots))


def _missing() -> UnusableImage:
    return UnusableImage("is missing", "Restore it, or name the folder where its path starts with --image-folder")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==", altchars=b"-_")  # either alphabet, padded or not
    except (binascii.Error, ValueError):
        raise UnusableImage("is not valid base64") from None
