import datetime
import itertools
import json
import os
import subprocess
import sys
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import prebake
from prebake.api import load_recipe
from tests.support import GPT2, ROOT, gpt2_ids, ids_of, sentences, status_of, write_jsonl

TEXTS = sentences(1200, longest=6)
RECORDS = [{"text": text, "number": number} for number, text in enumerate(TEXTS)]
SMALL = {"tokenizer": str(ROOT / "tests/golden/inputs/tokenizer"), "workers": 1}


def texts_of(documents):
    return [str(document).strip("⟦⟧").removesuffix("<|im_end|>") for document in documents]


@pytest.mark.usefixtures("threaded_workers")
def test_every_kind_of_collection_gives_the_ids_of_the_reference(tmp_path):
    table = pa.Table.from_pylist(RECORDS)
    collections = {
        "list": RECORDS,
        "generator": (record for record in RECORDS),
        "dataset": datasets.Dataset.from_list(RECORDS).with_format("numpy"),
        "iterable": datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
        "pandas": pd.DataFrame(RECORDS, index=[7] * len(RECORDS)),
        "polars": pl.DataFrame(RECORDS).cast({"text": pl.Categorical}),
        "table": table.cast(pa.schema({"text": pa.string_view(), "number": pa.int64()})),
        "batch": table.to_batches()[0],
        "reader": table.to_reader(100),
    }
    recipe = {"sources": [{"name": name, "records": records} for name, records in collections.items()]}
    data = prebake.prepare(recipe, tmp_path, tokenizer=GPT2, id="number", workers=1)
    expected = gpt2_ids(TEXTS)
    for name in collections:
        assert ids_of(data.documents(name)) == expected, name
        assert (data.documents(name)[700].origin.line, data.documents(name)[700].origin.id) == (701, 700)


def test_a_dataset_is_read_as_it_shows_itself(tmp_path):
    whole = datasets.Dataset.from_list(RECORDS)
    changed = whole.filter(lambda r: r["number"] % 3).shuffle(seed=1).map(lambda r: {"text": r["text"].upper()})
    views = {
        "changed": changed.select(range(700)),
        "lazy": whole.select(range(9)).with_transform(lambda rows: {"text": [text[::-1] for text in rows["text"]]}),
    }
    data = prebake.prepare({"sources": [{"name": n, "records": view} for n, view in views.items()]}, tmp_path, **SMALL)
    for name, view in views.items():
        assert texts_of(data.documents(name)) == [record["text"] for record in view]


def test_a_dataset_dict_holds_out_its_validation_split(tmp_path, caplog):
    parts = {"train": RECORDS[:50], "validation": RECORDS[50:60], "test": RECORDS[60:70]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    data = prebake.prepare(splits, tmp_path, **SMALL)
    assert texts_of(data.documents()) == TEXTS[:50]
    assert texts_of(data.documents(split="validation")) == TEXTS[50:60]
    assert "does not use test" in caplog.text
    with pytest.raises(prebake.UsageError, match=r'no split "trian".*Did you mean "train"'):
        prebake.prepare(splits, tmp_path, split="trian", **SMALL)


@pytest.mark.parametrize("hold", [list, lambda records: pd.DataFrame(records, dtype=object)])
def test_values_keep_their_types_and_keys(tmp_path, hold):
    values = [1, 1.5, 2**70, "1", True, {"b": 1, "a": None}, {"c": [1, 2.0]}, [], None]
    given = [*values, np.arange(2), datetime.date(2024, 2, 29)]
    records = hold([{"value": value} for value in given])
    data = prebake.prepare(records, tmp_path, transform=lambda r: {"text": json.dumps(r["value"])}, **SMALL)
    assert texts_of(data.documents()) == [*map(json.dumps, values), "[0, 1]", '"2024-02-29"']


def test_chats_equal_those_from_a_file(tmp_path):
    lines = (ROOT / "tests/golden/inputs/chats.jsonl").read_text().splitlines()
    chats = list(map(json.loads, lines))
    expected = prebake.prepare(write_jsonl(tmp_path / "chats.jsonl", chats), tmp_path / "file", **SMALL).documents()
    sources = [{"name": "dicts", "records": chats}, {"name": "frame", "records": pd.DataFrame(chats)}]
    data = prebake.prepare({"sources": sources}, tmp_path / "memory", **SMALL)
    assert list(data.documents("dicts")) == list(data.documents("frame")) == list(expected)


@pytest.mark.usefixtures("threaded_workers")
@pytest.mark.parametrize("hold", [list, datasets.Dataset.from_list])
def test_a_rerun_writes_nothing_and_a_change_is_noticed(tmp_path, hold):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    prebake.prepare(hold(RECORDS), tmp_path, **SMALL)
    before = stamps()
    prebake.prepare(hold(RECORDS), tmp_path, **SMALL)
    assert stamps() == before
    data = prebake.prepare(hold([*RECORDS[:-1], {"text": "new", "number": 0}]), tmp_path, **SMALL)
    assert texts_of(data.documents()[-2:]) == [TEXTS[-2], "new"]
    assert status_of("clean", tmp_path, "--old-versions") == 0
    assert [str(path) for path in tmp_path.glob(".prebake/records/*")] == [data.documents()[0].origin.file]


def test_a_stream_takes_records_and_a_limit_ends_endless_ones(tmp_path):
    endless = ({"text": f"line {number}"} for number in itertools.count())
    rows = prebake.stream(endless, tmp_path, limit=30, packing="none", tokenizer=GPT2, workers=1)
    assert sorted(row["input_ids"].tolist() for row in rows) == sorted(gpt2_ids([f"line {n}" for n in range(30)]))


def test_copying_holds_little_in_memory(tmp_path):
    tracemalloc.start()
    recipe = load_recipe(({"text": "x" * 100_000} for _ in range(300)), {"tokenizer": "any"}, str(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize(recipe.sources[0].paths[0]) / 5


def test_a_reader_of_batches_is_taken_as_it_is(tmp_path):
    reader = pa.Table.from_pylist(RECORDS[:3]).to_reader(2)
    assert texts_of(prebake.prepare(reader, tmp_path, **SMALL).documents()) == TEXTS[:3]


def test_paths_may_still_come_from_a_generator(tmp_path):
    write_jsonl(tmp_path / "d.jsonl", TEXTS[:3])
    assert texts_of(prebake.prepare(tmp_path.glob("*.jsonl"), tmp_path / "out", **SMALL).documents()) == TEXTS[:3]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"text": "a"}, ("text", "b")], "record 2: this is a tuple, not a dict"),
        ([{"text": "a", "when": object()}], 'record 1: "when" holds a value .* it is a object'),
        (iter(()), "has no records"),
        (iter([None, *RECORDS]), "record 1: this is a NoneType, not a dict"),
        (pa.table({"text": pa.array([], pa.string())}), "has no records"),
        (pl.LazyFrame(RECORDS), "records cannot be a LazyFrame"),
        ({"sources": [{"records": RECORDS, "paths": ["a.jsonl"]}]}, "take the place of paths"),
    ],
)
def test_bad_records_are_named_and_nothing_is_written(tmp_path, records, message):
    with pytest.raises(prebake.PrebakeError, match=message):
        prebake.prepare(records, tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


RANK = """
import sys, prebake
banned = {"tide", "gull", "salt", "keel"}
records = ({"text": f"line {number}"} for number in range(3000))
def clean(record):
    return None if record["text"] in banned or record["text"] in {"line 1", "line 2"} else record
data = prebake.prepare(records, sys.argv[1], tokenizer=sys.argv[2], transform=clean, workers=1)
print(len(data.documents()), data.version)
"""


def test_ranks_agree_on_records_and_on_a_function(tmp_path):
    command = [sys.executable, "-c", RANK, tmp_path / "out", SMALL["tokenizer"]]
    environments = [{**os.environ, "PYTHONHASHSEED": str(seed)} for seed in range(3)]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for env in environments]
    [printed] = {rank.communicate()[0] for rank in ranks}
    assert printed.startswith("2998 ")
    assert len(list((tmp_path / "out/shards").iterdir())) == 1
