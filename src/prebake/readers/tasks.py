"""Divide files into tasks, from their names and sizes alone."""

import msgspec
import xxhash
from msgspec.structs import replace

from prebake.files import FileInfo
from prebake.readers.names import base_name, indices_of, is_array, label_of
from prebake.recipe.schema import Source

# A record that names an image file stands for far more bytes than its own. Shards and streams' orders depend on this.
IMAGE_SCALE = 64
_MOST_FILES = 4096  # in a task: opening a file takes time, however small it is


class FileRange(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A byte range of a file as stored."""

    file: FileInfo
    start: int
    stop: int
    index: FileInfo | None = None  # the .idx of one of Megatron's .bin files
    end_id: int | None = None  # the id that ends a document, if the file is a binary one of ids

    @property
    def whole(self) -> bool:
        return self.start == 0 and self.stop == self.file.size


class Task(msgspec.Struct, frozen=True, gc=False):
    """What one worker reads in one go: a byte range of a file, a group of small files, or one whole file."""

    ranges: tuple[FileRange, ...]
    source: int = 0  # its number in the recipe
    limit: int | None = None  # stop after this many records
    units: int | None = None  # stop after this many units
    scale: int = 1  # each of its bytes counts as so many, in units and in windows

    @property
    def size(self) -> int:
        """Its bytes as stored."""
        if len(self.ranges) == 1:  # a long plan asks this a million times
            return self.ranges[0].stop - self.ranges[0].start
        return sum(span.stop - span.start for span in self.ranges)


def plan_tasks(listed: list[FileInfo], source: Source, unit_size: int, number: int = 0, end_id: int = 0) -> list[Task]:
    """The tasks that cover these files, in input order. `number` is the source's, and `end_id` the tokenizer's."""
    indices = indices_of(listed, source.format)
    not_read = set(indices.values())
    wholes = [
        FileRange(file, 0, file.size, indices.get(file), end_id)
        if file in indices or is_array(file.url, source.format)
        else FileRange(file, 0, file.size)
        for file in listed
        if file not in not_read
    ]
    if source.limit is not None:
        return [Task(tuple(wholes), number, source.limit)]
    tasks: list[Task] = []
    group: list[FileRange] = []
    grouped = 0
    for whole in wholes:
        file = whole.file
        small = file.size < unit_size // 8
        if small:
            weight = max(file.size, unit_size // _MOST_FILES)
            group.append(whole)
            grouped += weight
        if group and (not small or grouped >= unit_size * 7 // 8 or _ends_group(file, weight * 3 / unit_size)):
            tasks.append(Task(tuple(group), number))
            group, grouped = [], 0
        if not small:
            size = max(file.size, 1)
            step = (_range_size(file, source, unit_size) or size) if whole.end_id is None else unit_size
            spans = (replace(whole, start=at, stop=min(at + step, file.size)) for at in range(0, size, step))
            tasks += (Task((span,), number) for span in spans)
    return [*tasks, Task(tuple(group), number)] if group else tasks


def _ends_group(file: FileInfo, chance: float) -> bool:
    """Whether a group ends with this file. The file alone decides, so a new one leaves distant groups as they were."""
    name = base_name(file.url).encode(errors="surrogatepass")
    return xxhash.xxh3_64_intdigest(name, seed=file.size) < chance * 2**64


def _range_size(file: FileInfo, source: Source, unit_size: int) -> int | None:
    """The size of a file's ranges, or None if its name says that it can only be read from its start.

    Where the content turns out to be so, the first range reads all of it and the others nothing.
    """
    label = label_of(file.url)
    form = source.format or label.format
    if form == "parquet":
        return max(unit_size // 2, 1)  # it is stored at about half its size
    by_line = form in ("jsonl", "json") or (form == "text" and source.document_per == "line")
    return unit_size if by_line and not label.compression else None
