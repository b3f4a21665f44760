"""Read a task: choose each file's reader, and gather what they give into units."""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import msgspec

from prebake import files
from prebake.errors import DataError
from prebake.files import FileInfo
from prebake.places import Place
from prebake.readers import cut
from prebake.readers.delimited import delimited_sections
from prebake.readers.identify import HEAD, Content, Syntax, identify
from prebake.readers.jsonl import JsonLines
from prebake.readers.names import label_of
from prebake.readers.stored import BLOCK, StoredBlocks, check_unchanged, for_each, read_range, reading
from prebake.readers.tasks import FileRange, Task
from prebake.readers.text import PARAGRAPH_END, Text
from prebake.readers.unit import OVERSIZE, Located, Needed, Parser, Section, Unit
from prebake.recipe.schema import Format, Source

_EXPANSION = 4  # of compressed text, roughly
_RECORD_SIZE = 4096  # a guess, for a task that ends after some records


def read_units(task: Task, source: Source, columns: Needed, unit_size: int) -> Iterator[Unit]:
    """The task's units in order."""
    sections: list[Section] = []
    unchecked: dict[FileInfo, None] = {}
    size = reported = passed = position = 0
    left, unit_size = task.limit, max(1, unit_size // task.scale)
    fetched = _fetch_group(task, source)
    for span in task.ranges:
        unchecked |= (own := dict.fromkeys(filter(None, (span.file, span.index))))
        with reading(span.file):
            for section, offset in _sections(span, source, columns, unit_size, fetched.pop(span.file, b"")):
                if left is not None:
                    left -= (count := sum(1 for _ in islice(section.records(Counter()), left)))
                    section = section if left else msgspec.structs.replace(section, limit=count)
                sections.append(section)
                size += section.stop - section.start
                position = max(position, passed + offset - span.start)
                if left == 0:
                    break
                if size >= unit_size or section.data.endswith(OVERSIZE):  # refuse at once, not after skipping it
                    for_each(check_unchanged, unchecked)
                    yield Unit(sections, position - reported, task.scale)
                    sections, size, reported, unchecked = [], 0, position, dict(own)
        if left == 0:
            break
        passed += span.stop - span.start
    for_each(check_unchanged, unchecked)
    if sections:
        yield Unit(sections, max(position, task.size) - reported, task.scale)


def extent(task: Task, source: Source) -> int:
    """About how many bytes of records the task holds, times its scale. Reads at most a file's head or its footer."""
    if len(task.ranges) == 1 and task.limit is None:
        with reading(task.ranges[0].file):
            return task.scale * _extent(task.ranges[0], source)
    size = sum(_expanded(span.file) for span in task.ranges)
    return task.scale * (size if task.limit is None else min(size, task.limit * _RECORD_SIZE))


def lines_before(file_url: str, start: int, since: int = 0) -> int:
    """How many lines begin before this offset, and at or after `since`."""
    step, stop = 16 * BLOCK, start - 1
    chunks = (files.read(file_url, at, min(at + step, stop)) for at in range(max(since - 1, 0), stop, step))
    return sum(chunk.count(b"\n") for chunk in chunks) + (since == 0 < start)


def _fetch_group(task: Task, source: Source) -> dict[FileInfo, bytes]:
    """Download a task's small remote files at once. Together they are no larger than a unit."""

    def fetch(file: FileInfo) -> bytes:
        with reading(file):
            return read_range(file, 0, file.size)

    if len(task.ranges) < 2 or task.limit is not None:
        return {}
    in_order = (span.file for span in task.ranges if span.end_id is None and not _is_parquet(span, source))
    remote = [file for file in in_order if files.is_remote(file.url)]
    return dict(zip(remote, for_each(fetch, remote), strict=True))


def _expanded(file: FileInfo) -> int:
    return max(file.size, 1) * (_EXPANSION if label_of(file.url).compression else 1)


def _extent(span: FileRange, source: Source) -> int:
    if span.end_id is not None:
        return span.stop - span.start
    if _is_parquet(span, source):
        return _parquet_extent(span, source)
    if not span.whole and _enterable(span.file, source.format, source.encoding):
        return span.stop - span.start
    return 0 if span.start else _expanded(span.file)


def _is_parquet(span: FileRange, source: Source) -> bool:
    return (source.format or label_of(span.file.url).format) == "parquet"


def _parquet_extent(span: FileRange, source: Source) -> int:
    from prebake.readers import columnar

    try:
        return columnar.parquet_extent(span)
    except DataError:
        _enterable(span.file, source.format, source.encoding)  # says what it is, if not Parquet at all
        raise


@functools.lru_cache(maxsize=1024)
def _enterable(file: FileInfo, form: Format | None, encoding: str | None) -> Syntax | None:
    """The syntax of a file that can be read from any line on, or None if it must be read from its start."""
    content = identify(file.url, iter(StoredBlocks(file, first=HEAD)), form, encoding)
    return content.syntax if content.as_stored and content.syntax in ("lines", "text") else None


def _sections(span: FileRange, source: Source, columns: Needed, unit_size: int, fetched: bytes) -> Located:
    file = span.file
    if span.end_id is not None:
        from prebake.readers import ids

        read = ids.megatron_sections if span.index else ids.npy_sections
        yield from read(span, source.max_record_size, unit_size)
    elif _is_parquet(span, source):
        _parquet_extent(span, source)
        yield from _columnar_sections("parquet", span, source, columns, unit_size)
    elif not span.whole and (syntax := _enterable(file, source.format, source.encoding)):
        yield from ((section, span.stop) for section in cut.line_range(span, _parser(syntax, source, columns)))
    elif span.start == 0:
        stored = StoredBlocks(file, fetched=fetched)
        content = identify(file.url, iter(stored), source.format, source.encoding)
        if content.syntax in ("parquet", "arrow"):
            yield from _columnar_sections(content.syntax, span, source, columns, unit_size)
        else:
            for section in _text_sections(content, file.url, source, columns, unit_size):
                yield section, stored.position


def _parser(syntax: Syntax, source: Source, columns: Needed) -> Parser:
    if syntax == "text":
        return Text(source.max_record_size, source.document_per)
    return JsonLines(source.max_record_size, None if columns is None else tuple(sorted(map(str.lower, columns))))


def _columnar_sections(syntax: Syntax, span: FileRange, source: Source, columns: Needed, unit_size: int) -> Located:
    from prebake.readers import columnar

    if syntax == "parquet":
        return columnar.parquet_sections(span, source, columns, unit_size)
    return columnar.arrow_sections(span.file, source, columns, unit_size)


def _text_sections(content: Content, url: str, source: Source, columns: Needed, unit_size: int) -> Iterator[Section]:
    syntax, blocks, _ = content
    max_size, per = source.max_record_size, source.document_per
    if syntax in ("csv", "tsv"):
        yield from delimited_sections(blocks, url, syntax == "tsv", source, columns, unit_size)
        return
    parser = _parser(syntax, source, columns)
    if syntax == "text" and per == "file":
        yield Section.of(Place(url, "line", 1), parser, cut.whole(blocks, max_size))
        return
    noun = "line"
    if syntax in ("array", "objects"):
        from prebake.readers.json_values import array_as_lines, objects_as_lines

        noun, blocks = "record", (array_as_lines if syntax == "array" else objects_as_lines)(blocks, url)
    separator = PARAGRAPH_END if syntax == "text" and per == "paragraph" else cut.LINE_END
    for before, run in cut.runs(blocks, separator, unit_size, max_size):
        yield Section.of(Place(url, noun, before + 1), parser, run)
