"""A dataset's images. Each distinct one is a file with its original bytes, named by their hash.

The manifest lists no image, since there may be millions. Each shard has a table of those that its documents hold.
"""

import copy
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from prebake import files, identity
from prebake.errors import MissingFile
from prebake.images import HEIGHT, SIZE, START, Image, names_of
from prebake.order.arrays import Ints
from prebake.store.folder import IMAGES, Folder, borrowed_name, lender_of, withdrawn
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import Stored, damaged, missing

TRANSFERS = 16  # images that are read or written at once
_DOWNLOADS = 3  # of bytes that keep failing their checksum, before the stored file is blamed


def image_name(data: bytes) -> str:
    return identity.content_key([data])[0]


def image_files(table: Ints, shard_path: str = "") -> list[Stored]:
    """The file of each image in a table. Those of a borrowed shard lie with its lender."""
    lent = lender_of(shard_path)
    names = names_of(table)
    paths = (f"{IMAGES}/{borrowed_name(name[:2], lent[0]) if lent else name[:2]}/{name}" for name in names)
    return list(map(Stored, paths, table[:, SIZE].tolist(), names))


def images_of(folder: Folder, shards: Iterable[Shard]) -> Iterator[Stored]:
    """The image files that these shards need. One that several shards hold comes once for each."""
    for shard in shards:
        if shard.images:
            # A folder of its own, since a stream's cache may have lost and regained the shard since it was open.
            yield from dict.fromkeys(image_files(ShardReader(copy.copy(folder).open(shard)).images, shard.path))


def is_whole(folder: Folder, shard: Shard) -> bool:
    """Whether a shard's files and its images are all there, each with the right size."""
    with suppress(FileNotFoundError, MissingFile):
        return all(_is_there(folder, file) for some in (shard.files(), images_of(folder, [shard])) for file in some)
    return False


def write_image(folder: Folder, file: Stored, data: bytes) -> None:
    if not _is_there(folder, file):
        files.write(folder.join(file.path), [data])


def read_image(folder: Folder, file: Stored) -> bytes:
    """An image's bytes, checked against its name."""
    url = folder.address(file.path)
    try:
        for _ in range(_DOWNLOADS if files.is_remote(url) else 1):
            if image_name(data := files.read(url)) == file.checksum:
                return data
    except FileNotFoundError:
        raise (withdrawn(*lent) if (lent := lender_of(file.path)) else missing(url)) from None
    raise damaged(url, "it has a wrong checksum")


def read_images(folder: Folder, table: Ints, stored: list[Stored]) -> list[Image]:
    """The images of a table, whose files are `stored`."""
    with ThreadPoolExecutor(TRANSFERS) as threads:
        data = (threads.map if folder.remote else map)(read_image, [folder] * len(stored), stored)
        return [Image(*row, one) for row, one in zip(table[:, START : HEIGHT + 1].tolist(), data, strict=True)]  # type: ignore[call-arg]


def _is_there(folder: Folder, file: Stored) -> bool:
    return files.stamp(folder.address(file.path)).size == file.size
