"""Records that a program holds, as the bytes of a file.

A table becomes an Arrow file, which keeps its types. Anything else becomes JSON lines, since Arrow would give the
values of a column one type: 1 would turn into 1.0 beside 1.5, and an object would gain the keys of its neighbours.
"""

import datetime
import decimal
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from prebake.errors import DataError, UsageError
from prebake.files import Chunk
from prebake.images import pictures

_BATCH_ROWS = 500


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether this is an instance of a library's class. A library that has not been imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def has_splits(value: Any) -> bool:
    return any(is_a(value, "datasets", name) for name in ("DatasetDict", "IterableDatasetDict"))


def is_library_table(value: Any) -> bool:
    """Whether this is a table of a library that prebake knows, and so no collection of paths."""
    others = ("datasets", "Dataset"), ("datasets", "IterableDataset"), ("pandas", "DataFrame")
    return is_table(value) or any(is_a(value, *kind) for kind in (*others, ("pyarrow", "RecordBatchReader")))


def is_table(records: Any) -> bool:
    """Whether these records are held in Arrow's form, and are the same whenever they are read."""
    if is_a(records, "datasets", "Dataset"):
        return bool(records.format["type"] != "custom")  # `with_transform` changes the rows as they are read
    return any(
        is_a(records, *kind) for kind in (("pyarrow", "Table"), ("pyarrow", "RecordBatch"), ("polars", "DataFrame"))
    )


def arrow_file(table: Any, limit: int | None) -> Iterator[Chunk]:
    """The first `limit` rows of a table, or all of them, in Arrow's stream format."""
    import pyarrow as pa

    written, writer = _Collected(), None
    for batch in _batches(table, min(len(table), limit or len(table))):
        schema = pa.schema([(field.name, _self_contained(field.type)) for field in batch.schema])
        writer = writer or pa.ipc.new_stream(written, schema)
        writer.write(batch.cast(schema).combine_chunks())
        yield from written.take()
    if writer:
        writer.close()
        yield from written.take()


def json_lines(records: Any, limit: int | None, source: str) -> Iterator[bytes]:
    """The first `limit` records, or all of them, each as a line."""
    encoder = json.JSONEncoder(ensure_ascii=False, default=_as_json)
    for number, record in enumerate(islice(_records(records, source), limit), 1):
        place = f'Source "{source}", record {number:,}'
        if not isinstance(record, Mapping):
            raise DataError(
                f"{place}: this is a {type(record).__name__}, not a dict.\n"
                'Give each record as a dict, such as {"text": ...} or {"messages": ...}.'
            )
        try:
            # A lone surrogate becomes JSON's own escape for it.
            yield encoder.encode(record).encode(errors="backslashreplace") + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(
                f'{place}: "{_faulty_column(record, encoder)}" holds a value that a data file could not: {error}.\n'
                "Leave that column out, or make text, numbers, lists and dicts of it."
            ) from None


def _batches(table: Any, rows: int) -> Iterator[Any]:
    import pyarrow as pa

    if is_a(table, "datasets", "Dataset"):
        shown = None if table.format["output_all_columns"] else table.format["columns"]
        table = table.with_format("arrow", shown)
    elif isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    for start in range(0, rows, _BATCH_ROWS):
        batch = table[start : min(start + _BATCH_ROWS, rows)]
        yield batch if isinstance(batch, pa.Table) else batch.to_arrow()


def _self_contained(kind: Any) -> Any:
    """The plain form of a type whose every slice would carry the values of the whole column."""
    import pyarrow as pa

    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def _records(records: Any, source: str) -> Any:
    if is_a(records, "pandas", "DataFrame"):
        return _frame_records(records)
    if is_a(records, "datasets", "IterableDataset"):
        return iter(records.with_format(None))
    if is_a(records, "pyarrow", "RecordBatchReader"):
        return (record for batch in records for record in batch.to_pylist())
    if not can_hold_records(records):
        raise UsageError(
            f'Source "{source}": records cannot be a {type(records).__name__}.\n'
            "Give a Hugging Face dataset, a pandas or polars frame, an Arrow table, or dicts. Files go under paths."
        )
    return iter(records)


def can_hold_records(value: Any) -> bool:
    iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return iterable and not isinstance(value, str | bytes | Mapping) and not is_a(value, "polars", "LazyFrame")


def _frame_records(frame: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(frame), _BATCH_ROWS):
        rows = frame.iloc[start : start + _BATCH_ROWS]
        yield from rows.astype(object).where(rows.notna(), None).to_dict("records")


def _as_json(value: Any) -> Any:
    """What the readers of files give for a value that JSON has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    if is_a(value, "PIL.Image", "Image"):
        return pictures.data_url(pictures.encode(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            if not pictures.is_image(value):
                raise
            return pictures.data_url(value)
    raise TypeError(f"it is a {type(value).__name__}")


def _faulty_column(record: Mapping[Any, Any], encoder: json.JSONEncoder) -> Any:
    for name, value in record.items():
        try:
            encoder.encode({name: value})
        except (TypeError, ValueError, RecursionError):
            return name
    return None


class _Collected:
    """A file for Arrow to write to, whose bytes are handed on as they come."""

    closed = False

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []

    def write(self, data: Any) -> None:
        self._chunks.append(memoryview(data))

    def take(self) -> list[Chunk]:
        chunks, self._chunks = self._chunks, []
        return chunks
