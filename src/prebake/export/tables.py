"""The formats that pyarrow writes: Parquet, Megatron-Bridge's packed Parquet, and the folders of `datasets`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prebake.builder.exported import FOOTER_KEY, ExportFacts
from prebake.documents import CHOSEN_TOKENS, IGNORE, LABEL, MARGIN, DocumentBatch
from prebake.export.chunks import ORIGIN, ORIGINS, SEQ_LENGTHS
from prebake.identity import canonical, key_of
from prebake.order.arrays import Ints, offsets_of
from prebake.places import Origin

FILE_TOKENS = 2**26
_ORIGIN_TYPE = pa.struct({"source": pa.string(), "file": pa.string(), "line": pa.int64(), "id": pa.string()})


def write_parquet(chunks: Iterable[DocumentBatch], folder: str, facts: ExportFacts, bridge: bool) -> None:
    table, suffix = (_bridge_table, ".idx.parquet") if bridge else (_parquet_table, ".parquet")

    def writer(path: str, schema: Any) -> Any:
        schema = schema.with_metadata({FOOTER_KEY: canonical(facts)})
        return pq.ParquetWriter(path, schema, compression="zstd", write_statistics=False)

    # The names hold no word such as "validation", from which `datasets` would infer a split.
    _write_files(chunks, folder, "part-{:05}" + suffix, table, writer)


def _parquet_table(chunk: DocumentBatch) -> Any:
    columns = {}
    for prefix, side in _named_sides(chunk).items():
        ids = side.tokens.astype(np.int32)
        columns[f"{prefix}input_ids"] = _lists(ids, side.offsets)
        columns[f"{prefix}labels"] = _lists(np.where(side.trained, ids, IGNORE), side.offsets)
    columns |= _verdict_columns(chunk)
    if SEQ_LENGTHS in chunk.columns:
        lengths = np.concatenate(list(chunk.columns[SEQ_LENGTHS]))
        positions = np.arange(len(chunk.tokens)) - np.repeat(offsets_of(lengths)[:-1], lengths)
        columns["position_ids"] = _lists(positions, chunk.offsets)
        columns["seq_lengths"] = _lists(lengths, offsets_of([len(row) for row in chunk.columns[SEQ_LENGTHS]]))
    if ORIGIN in chunk.columns:
        columns[ORIGIN] = pa.array(map(_plain, chunk.columns[ORIGIN]), _ORIGIN_TYPE)
    if ORIGINS in chunk.columns:
        columns[ORIGINS] = pa.array([list(map(_plain, row)) for row in chunk.columns[ORIGINS]], pa.list_(_ORIGIN_TYPE))
    return pa.table(columns)


def _bridge_table(chunk: DocumentBatch) -> Any:
    """Bridge's mask says whether the next token is trained, and its starts count from the row's."""
    each = chunk.columns.get(SEQ_LENGTHS, np.diff(chunk.offsets)[:, None])
    counts, edges = [len(row) for row in each], offsets_of(np.concatenate(list(each)))
    mask = np.roll(chunk.trained, -1)
    mask[edges[1:] - 1] = False
    columns = {
        "input_ids": _lists(chunk.tokens, chunk.offsets),
        "loss_mask": _lists(mask, chunk.offsets).cast(pa.list_(pa.int8())),
        "seq_start_id": _lists(edges[:-1] - np.repeat(chunk.offsets[:-1], counts), offsets_of(counts)),
    }
    return pa.table(columns)


def _plain(origin: Origin | None) -> tuple[Any, ...] | None:
    """An origin as a value of `_ORIGIN_TYPE`. Its id becomes text, since a column has one type."""
    if origin is None:
        return None
    return (origin.source, origin.file, origin.line, None if origin.id is None else str(origin.id))


def _lists(values: NDArray[Any], offsets: Ints) -> Any:
    return pa.ListArray.from_arrays(_int32(offsets), _int32(values))


def _int32(values: NDArray[Any]) -> Any:
    """The values as an Arrow array, made without `pa.array`, which would import pandas."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values, np.int32))])


def write_dataset_dict(splits: Mapping[str, Iterable[DocumentBatch]], folder: str, key: str) -> None:
    """Write each split into `folder`. `datasets` names its caches after `key`, so other data must have another."""
    for split, chunks in splits.items():
        (place := Path(folder, split)).mkdir()
        names = _write_files(chunks, place, "data-{:05}.arrow", _dataset_table, _stream_writer)
        state: dict[str, Any] = {
            "_data_files": [{"filename": name} for name in names],
            "_fingerprint": key_of(key, split)[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": split,
        }
        (place / "state.json").write_text(json.dumps(state, indent=2))
        (place / "dataset_info.json").write_text("{}")  # the features follow from the files' schema
    Path(folder, "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))


@contextmanager
def _stream_writer(path: str, schema: Any) -> Iterator[Any]:
    with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def _write_files(
    chunks: Iterable[DocumentBatch],
    folder: str | Path,
    pattern: str,
    table: Callable[[DocumentBatch], Any],
    open_writer: Callable[[str, Any], Any],
) -> list[str]:
    """Write the chunks into numbered files of about `FILE_TOKENS` each, and return their names."""
    remaining, names = iter(chunks), []
    for number, first in enumerate(remaining):
        names.append(pattern.format(number))
        tokens, schema = 0, table(first.take(np.arange(1))).schema
        with open_writer(os.path.join(folder, names[-1]), schema) as writer:
            for chunk in chain([first], remaining):
                writer.write_table(table(chunk))
                if (tokens := tokens + len(chunk.tokens)) >= FILE_TOKENS:
                    break
    return names


def _dataset_table(chunk: DocumentBatch) -> Any:
    """A chunk's columns. Plain examples get only three, since the trainers' collators pass all on to the model."""
    sides, others = _named_sides(chunk), _verdict_columns(chunk)
    # The rest is what LLaMA-Factory's collators look up in pairs and in feedback.
    if "label" in others:
        sides["kl_"], others["kto_tags"] = _mismatched(chunk), others["label"]
    if others:
        others |= dict.fromkeys(("images", "videos", "audios"), pa.nulls(len(chunk)))
    columns = {prefix + name: values for prefix, side in sides.items() for name, values in _sequences(side).items()}
    return pa.table(columns | others)


def _sequences(chunk: DocumentBatch) -> dict[str, Any]:
    ids, offsets = chunk.tokens.astype(np.int32), chunk.offsets.astype(np.int32)
    columns = {
        "input_ids": ids,
        "labels": np.where(chunk.trained, ids, IGNORE),
        "attention_mask": np.ones(len(ids), np.int8),
    }
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}


def _named_sides(chunk: DocumentBatch) -> dict[str, DocumentBatch]:
    """The sequences of a chunk by the prefix of their columns: the two sides of pairs, or else the documents."""
    if CHOSEN_TOKENS not in chunk.columns:
        return {"": chunk}
    sides = chunk.sides()
    return {name: sides.take(np.arange(n, len(sides), 2)) for n, name in enumerate(("chosen_", "rejected_"))}


def _verdict_columns(chunk: DocumentBatch) -> dict[str, Any]:
    """The margin of pairs, which is 0 where there is none, or the label of feedback."""
    if MARGIN in chunk.columns:
        return {"margin": pa.array(np.nan_to_num(chunk.columns[MARGIN]), pa.float64())}
    return {"label": pa.array(chunk.columns[LABEL].astype(np.bool_))} if LABEL in chunk.columns else {}


def _mismatched(chunk: DocumentBatch) -> DocumentBatch:
    """Each document's prompt with the reply of the one before it, by which KTO estimates its divergence."""
    documents = [chunk.document(number) for number in range(len(chunk))]
    edges = [start + int(mask.argmax()) for start, (_, mask) in zip(chunk.offsets.tolist(), documents, strict=False)]
    parts = DocumentBatch(chunk.tokens, np.sort(np.append(chunk.offsets, np.array(edges, np.int64))), chunk.mask)
    prompts = np.arange(0, len(parts), 2)
    joined = parts.take(np.stack((prompts, np.roll(prompts + 1, 1)), axis=1).ravel())
    return DocumentBatch(joined.tokens, joined.offsets[::2], joined.mask)
