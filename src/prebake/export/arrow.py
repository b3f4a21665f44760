"""The folder that `datasets.load_from_disk` opens as a DatasetDict, with the columns of a tokenized dataset."""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.documents import IGNORE, DocumentBatch
from prebake.export.judged import mismatched, named_sides, verdict_columns
from prebake.identity import key_of

FILE_TOKENS = 2**26


def write_dataset_dict(splits: Mapping[str, Iterable[DocumentBatch]], folder: str, key: str) -> None:
    """Write each split into `folder`. `datasets` names its caches after `key`, so other data must have another."""
    for split, chunks in splits.items():
        (place := Path(folder, split)).mkdir()
        state: dict[str, Any] = {
            "_data_files": [{"filename": name} for name in _write_files(chunks, place)],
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


def _write_files(chunks: Iterable[DocumentBatch], folder: Path) -> list[str]:
    remaining, names = iter(chunks), []
    for number, first in enumerate(remaining):
        names.append(f"data-{number:05}.arrow")
        tokens, schema = 0, _table(first.take(np.arange(0))).schema
        with pa.OSFile(os.fspath(folder / names[-1]), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for chunk in chain([first], remaining):
                writer.write_table(_table(chunk))
                if (tokens := tokens + len(chunk.tokens)) >= FILE_TOKENS:
                    break
    return names


def _table(chunk: DocumentBatch) -> Any:
    """A chunk's columns. Plain examples get only three, since the trainers' collators pass all on to the model."""
    sides, others = named_sides(chunk), verdict_columns(chunk)
    # The rest is what LLaMA-Factory's collators look up in pairs and in feedback.
    if "label" in others:
        sides["kl_"], others["kto_tags"] = mismatched(chunk), others["label"]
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
