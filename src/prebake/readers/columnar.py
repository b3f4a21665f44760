"""Parquet and Arrow. A section holds the needed columns of some rows, in Arrow's stream format."""

import functools
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from prebake import files
from prebake.errors import BadRecord
from prebake.files import FileInfo
from prebake.places import Place
from prebake.readers.stored import BLOCK, COPY_AGAIN, read_range, refusal
from prebake.readers.tasks import FileRange
from prebake.readers.unit import Columns, Located, Needed, Numbered, Parser, Record, Section, too_large
from prebake.recipe.schema import Source

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MOST_ROWS = 1024  # in one read: a footer tells little of the size of dictionary-encoded values
_FETCH_AT_ONCE = 64 * BLOCK
_UNREADABLE = (ValueError, OverflowError, KeyError, RecursionError, pa.ArrowException)


class ArrowRows(Parser, frozen=True, tag="ArrowRows"):
    def records(self, section: Section, notes: Counter[str]) -> Numbered:
        for number, record in enumerate(self._records(section.data)):
            if section.beside and isinstance(record, dict):
                record.update({name: values[number] for name, values in section.beside.items()})
            yield number, record

    def _records(self, data: bytes) -> Iterable[Record | BadRecord]:
        batch = pa.ipc.open_stream(data).read_next_batch()
        if len(data) <= self.max_size:
            with suppress(*_UNREADABLE):
                return _rows(batch)
        return (self._row(batch.slice(index, 1)) for index in range(batch.num_rows))

    def _row(self, batch: Any) -> Record | BadRecord:
        if batch.nbytes > self.max_size:
            return too_large(self.max_size)
        try:
            return _rows(batch)[0]
        except UnicodeDecodeError:
            return BadRecord("a string is not valid UTF-8", "Write the file again with its text as UTF-8")
        except _UNREADABLE as error:
            return BadRecord(f"a value cannot be read ({error})")


def _rows(batch: Any) -> list[Record]:
    names = batch.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*map(_values, batch.columns), strict=True)]


def _values(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        if not pa.types.is_interval(kind):
            column = column.cast(pa.string())
    elif pa.types.is_float32(kind):  # 0.1, not 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return [_as_text(value) for value in column.to_pylist()]
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict" if "map<" in str(kind) else None)
    return [_with_json_parsed(value, kind) for value in values] if "arrow.json" in str(kind) else values


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Arrow's JSON type, in which `datasets` keeps messages and tools of mixed shapes, arrives as text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _as_text(value: bytes | None) -> str | bytes | None:
    """Bytes as text if they are UTF-8, since some writers do not mark their strings as such."""
    try:
        return value if value is None else value.decode()
    except UnicodeDecodeError:
        return value


class _Footer(NamedTuple):
    metadata: Any
    offsets: list[int]  # of each row group's first byte
    rows_before: list[int]

    def groups(self, span: FileRange) -> range:
        return range(bisect_left(self.offsets, span.start), bisect_left(self.offsets, span.stop))


@contextmanager
def _explained(file: FileInfo, what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, ValueError, MemoryError) as error:
        detail = str(error).strip().partition("\n")[0].rstrip(".") or "it claims more than fits in memory"
        raise refusal(file.url, f"the {what} file is cut short or damaged ({detail})", COPY_AGAIN) from None


@functools.lru_cache(maxsize=16)
def _footer(file: FileInfo) -> _Footer:
    from pyarrow.parquet import ParquetFile

    with files.reader(file) as stream, _explained(file, "Parquet"):
        metadata = ParquetFile(stream).metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        columns = (group.column(0) for group in groups if group.num_columns)
        starts = (column.dictionary_page_offset or column.data_page_offset for column in columns)
        # Whatever a writer recorded, each group falls in exactly one range, and in order.
        offsets = list(accumulate((min(max(start, 0), file.size - 1) for start in starts), max))
        return _Footer(metadata, offsets, list(accumulate((group.num_rows for group in groups), initial=0)))


def parquet_metadata(file: FileInfo, key: str) -> bytes:
    """What a file's footer holds under this key, or nothing."""
    return bytes((_footer(file).metadata.metadata or {}).get(key.encode(), b""))


def parquet_extent(span: FileRange) -> int:
    footer = _footer(span.file)
    return sum(footer.metadata.row_group(index).total_byte_size for index in footer.groups(span))


def parquet_sections(span: FileRange, source: Source, columns: Needed, unit_size: int) -> Located:
    """The row groups whose first byte lies in this range."""
    from pyarrow.parquet import ParquetFile

    file, footer = span.file, _footer(span.file)
    groups = footer.groups(span)
    if not groups:
        return
    first, rows = footer.rows_before[groups.start], footer.rows_before[groups.stop] - footer.rows_before[groups.start]
    start, stop = footer.offsets[groups.start], [*footer.offsets, file.size][groups.stop]
    at_once = files.is_remote(file.url) and stop - start <= _FETCH_AT_ONCE
    batch_size = min(max(rows * unit_size // (4 * parquet_extent(span) + 1), 1), _MOST_ROWS)
    done = 0
    with files.reader(file) as stream, _explained(file, "Parquet"):
        parquet = ParquetFile(
            stream,
            metadata=footer.metadata,
            pre_buffer=at_once,
            buffer_size=0 if at_once else (8 if files.is_remote(file.url) else 1) * BLOCK,
            page_checksum_verification=True,
        )
        names = _chosen(parquet.schema_arrow.names, columns, source.id)
        if names and _may_be_blank(footer, groups, _chosen(names, columns, beside=False) or ()):
            names = None
        more = [name for name in _kept(parquet.schema_arrow.names, columns) if names and name not in names]
        read = parquet.iter_batches(batch_size, list(groups), names and names + more, use_threads=False)
        batches = ((batch.select(names) if more else batch, _kept_values(batch, columns)) for batch in read)
        for section, count in _sections(batches, file.url, first, source, columns, unit_size):
            done += count
            yield section, span.start + (stop - start) * done // max(rows, 1)
        if done != rows:
            raise ValueError(f"its footer counts {rows} rows where there are {done}")


def _may_be_blank(footer: _Footer, groups: range, names: Collection[str]) -> bool:
    """Whether the footer's statistics show a null or an empty text in one of these columns."""
    for group in map(footer.metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            facts = chunk.statistics if chunk.path_in_schema.partition(".")[0] in names else None
            if facts is not None and (facts.null_count or (facts.has_min_max and facts.min_raw == b"")):
                return True
    return False


def _is_blank_somewhere(column: Any) -> bool:
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return bool(column.null_count) or (is_text and column.index("").as_py() >= 0)


def arrow_sections(file: FileInfo, source: Source, columns: Needed, unit_size: int) -> Located:
    """The rows of a file in either of Arrow's IPC forms."""
    with files.reader(file) as stream, _explained(file, "Arrow"):
        if read_range(file, 0, 6) == b"ARROW1":
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(stream)
        for section, _ in _sections(_validated(batches, columns, source.id), file.url, 0, source, columns, unit_size):
            yield section, stream.tell()
        # A stream cut between two batches, or followed by another, reads without complaint.
        if batches is reader and (stream.read(1) or read_range(file, file.size - 8, file.size) != _END_OF_STREAM):
            raise ValueError("it does not end with its end marker")


def _validated(batches: Iterable[Any], columns: Needed, id_column: str | None) -> Iterator[Any]:
    for batch in batches:
        if names := _chosen(batch.schema.names, columns, id_column):
            chosen = batch.select(names)
            chosen.validate(full=True)  # damaged offsets would crash the process
            if not any(map(_is_blank_somewhere, chosen.columns)):
                yield chosen, _kept_values(batch, columns)
                continue
        batch.validate(full=True)
        yield batch, _kept_values(batch, columns)


def _chosen(names: list[str], columns: Needed, id_column: str | None = None, beside: bool = True) -> list[str] | None:
    """Which of a table's columns to read, or None for all. If it has no needed one, the error must list them all."""
    wanted = {name.lower() for name in columns or ()}
    if wanted.isdisjoint(name.strip().lower() for name in names):
        return None
    if beside and isinstance(columns, Columns):
        wanted |= columns.beside | {name.strip().lower() for name in names if columns.also(name)}
    return [name for name in names if name.strip().lower() in wanted or name.lower() == (id_column or "").lower()]


def _kept(names: list[str], columns: Needed) -> list[str]:
    return [name for name in names if isinstance(columns, Columns) and name.strip().lower() in columns.kept]


def _kept_values(batch: Any, columns: Needed) -> dict[str, list[Any]]:
    def values(column: Any) -> list[Any]:
        column.validate(full=True)
        return _values(column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column)

    return {name: values(batch[name]) for name in _kept(batch.schema.names, columns)}


def _sections(
    batches: Iterable[Any], url: str, row: int, source: Source, columns: Needed, unit_size: int
) -> Iterator[tuple[Section, int]]:
    """Turn batches, each with its `_kept_values`, into sections, each with its number of rows.

    Only the needed columns go into a section's bytes, so that reading others too moves no boundary between units.
    """
    parser = ArrowRows(source.max_record_size)
    for batch, kept in batches:
        needed, first = _chosen(batch.schema.names, columns, beside=False) or batch.schema.names, row
        others = [name for name in batch.schema.names if name not in needed]
        looked_at = {}
        for name in others:
            with suppress(*_UNREADABLE):  # a column that is only looked at must not stop the others
                looked_at[name] = _values(batch[name])
        for rows in _halved((batch.select(needed) if others else batch).replace_schema_metadata(), unit_size):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_batch(rows)
            data = sink.getvalue().to_pybytes()
            beside = {name: values[row - first :][: rows.num_rows] for name, values in looked_at.items()}
            own = {name: values[row - first : row - first + rows.num_rows] for name, values in kept.items()}
            yield Section(Place(url, "row", row + 1), parser, data, 0, len(data), None, beside, own), rows.num_rows
            row += rows.num_rows


def _halved(batch: Any, unit_size: int) -> Iterator[Any]:
    if batch.num_rows > 1 and batch.nbytes > unit_size // 2:
        middle = batch.num_rows // 2
        yield from _halved(batch.slice(0, middle), unit_size)
        yield from _halved(batch.slice(middle), unit_size)
    elif batch.num_rows:
        yield batch
