"""The columns that `keep` stores beside each document."""

import csv
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebake
from prebake.store.manifest import read_manifest
from prebake.tokenizer.engine import Engine
from tests.support import GPT2, dataset_files, gpt2_ids, run_here, sentences, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

QUICK = {"tokenizer": GPT2, "workers": 1, "unit_size": 3000}
RECORDS = [
    {
        "text": f"Text {n}: {text}" if n % 17 else "",  # an empty one gives no document
        "language": [None, "en", "de", "007"][n % 4],
        "score": None if n % 5 == 0 else n / 4,
        "grade": n % 3,
        "clean": [True, False, None][n % 3],
        "metadata": {"lang": "xy"[n % 2]} if n % 7 else None,
    }
    for n, text in enumerate(sentences(150, longest=8))
]
KEEP = ["language", "score", "grade", "clean", "metadata.lang"]


def expected(record):
    return {name: record[name] for name in KEEP[:-1]} | {"metadata.lang": (record["metadata"] or {}).get("lang")}


def stored(out):
    """The ids and the kept values of each stored document."""
    data = prebake.open(out)
    documents = [*data.documents(), *data.documents(split="validation")]
    return sorted(((one.input_ids.tolist(), one.columns) for one in documents), key=lambda pair: pair[0])


def wanted(records, values=expected):
    records = [record for record in records if record["text"]]
    ids = gpt2_ids([record["text"] for record in records])
    return sorted(zip(ids, map(values, records), strict=True), key=lambda pair: pair[0])


def written(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=40)
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(path, (table := pa.Table.from_pylist(records)).schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(r | {"metadata": r["metadata"] and json.dumps(r["metadata"])} for r in records)
    elif path.suffix == ".json":  # it leaves out what is missing
        path.write_text(json.dumps([{k: v for k, v in r.items() if v is not None} for r in records], indent=1))
    else:
        write_jsonl(path, records)
    return path


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_columns_are_the_same_whether_kept_at_once_or_added_later(tmp_path, monkeypatch, ending):
    path, settings = written(tmp_path / f"data.{ending}", RECORDS), {"validation": 0.2, "seq_len": 32, **QUICK}
    prebake.prepare(path, tmp_path / "first", keep=KEEP, **settings)
    assert stored(tmp_path / "first") == wanted(RECORDS)

    batches = prebake.Batches(prebake.prepare(path, tmp_path / "later", **settings).rows(), 4)
    next(steps := iter(batches))
    state, following = batches.state_dict(), next(steps)["input_ids"].tolist()
    before = {name: dataset_files(tmp_path / "later" / name) for name in ("shards", "companions")}
    monkeypatch.setattr(Engine, "encode", None)
    resumed = prebake.Batches(prebake.prepare(path, tmp_path / "later", keep=KEEP, **settings).rows(), 4)
    assert stored(tmp_path / "later") == wanted(RECORDS)
    assert before == {name: dataset_files(tmp_path / "later" / name) for name in before}
    resumed.load_state_dict(state)
    assert next(iter(resumed))["input_ids"].tolist() == following


def test_an_edited_value_of_a_table_is_noticed_and_tokenizes_nothing(tmp_path, monkeypatch):
    records = [record for record in RECORDS if record["text"]]
    prebake.prepare(written(tmp_path / "data.parquet", records), tmp_path / "out", keep=["grade"], **QUICK)
    edited = [record | {"grade": 9 - record["grade"]} for record in records]
    monkeypatch.setattr(Engine, "encode", None)
    prebake.prepare(written(tmp_path / "data.parquet", edited), tmp_path / "out", keep=KEEP, **QUICK)
    assert stored(tmp_path / "out") == wanted(edited)


def test_the_manifest_has_the_train_tokens_of_each_value(tmp_path):
    path, dev = write_jsonl(tmp_path / "a.jsonl", RECORDS), write_jsonl(tmp_path / "b.jsonl", RECORDS[100:])
    done = run_here(
        "prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out", "--validation-paths", dev, "--keep", *KEEP
    )
    assert done.returncode == 0
    facts = read_manifest(str(tmp_path / "out")).sources[0].columns
    assert [facts[name].type for name in KEEP] == ["string", "number", "number", "boolean", "string"]
    assert facts["score"].values == {}
    for name in ("language", "grade", "clean"):
        tokens = Counter()
        for ids, values in wanted(RECORDS[:100]):
            tokens["" if values[name] is None else str(values[name]).lower()] += len(ids)
        assert facts[name].values == tokens


def halves(record):
    for part, half in enumerate(["", record["text"][:12], record["text"][6:]]):
        yield {"text": half, "part": np.int64(part)}


@pytest.mark.parametrize("later", [False, True])
def test_a_transforms_results_come_before_the_record_as_it_was_read(tmp_path, monkeypatch, later):
    path, settings = write_jsonl(tmp_path / "data.jsonl", RECORDS), {"transform": halves, "text": "text", **QUICK}
    if later:
        prebake.prepare(path, tmp_path / "out", **settings)
        monkeypatch.setattr(Engine, "encode", None)
    prebake.prepare(path, tmp_path / "out", keep=["part", "grade"], **settings)
    made = [record | half for record in RECORDS for half in halves(record)]
    assert stored(tmp_path / "out") == wanted(made, lambda record: {"part": record["part"], "grade": record["grade"]})


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "tide ", "chosen": "rope", "rejected": "gull"},
        {"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]},
        {"instruction": "tide", "output": "rope"},
    ],
)
def test_every_kind_keeps_columns(tmp_path, record):
    path = write_jsonl(tmp_path / "data.jsonl", [record | {"Topic": topic} for topic in ("sea", "land")])
    data = prebake.prepare(path, tmp_path / "out", keep="topic", **QUICK)
    topics = Counter(values["topic"] for _, values in stored(tmp_path / "out"))
    assert topics == dict.fromkeys(("sea", "land"), len(data.documents()) // 2)


@pytest.mark.parametrize(
    ("keep", "line", "value", "message"),
    [
        ("langauge", 0, 0, 'No record .*"data".*"langauge"'),
        ("grade", 3, "high", r'line 4: .*"grade".*string.*number'),
        ("grade", 3, True, "line 4: .*boolean"),
        ("grade", 3, 2**60 + 1, "line 4: .* too large"),
        ("metadata", 0, 0, r"line 2: .*\n.*--keep metadata.lang"),
        ("tokens", 0, 0, "always there"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_its_place(tmp_path, keep, line, value, message):
    records = [record | {"grade": value} if number == line else record for number, record in enumerate(RECORDS)]
    with pytest.raises(prebake.PrebakeError, match=message):
        prebake.prepare(write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "out", keep=[keep], **QUICK)


def test_files_must_agree_on_a_type(tmp_path):
    paths = [write_jsonl(tmp_path / f"{value}.jsonl", [{"text": "tide " * 900, "grade": value}]) for value in (1, "b")]
    with pytest.raises(prebake.DataError, match=r"b.jsonl, line 1: .*string.*number"):
        prebake.prepare(paths, tmp_path / "out", keep=["grade"], **QUICK)


def test_clean_verify_and_a_borrower_know_the_columns(tmp_path):
    path, out = write_jsonl(tmp_path / "data.jsonl", RECORDS), tmp_path / "out"
    borrowing = {"sources": [{"prepared": out}]}
    prebake.prepare(path, out, keep=["grade"], **QUICK)
    prebake.prepare(borrowing, tmp_path / "borrower", **QUICK)
    prebake.prepare(path, out, keep=KEEP, **QUICK)
    prebake.prepare(borrowing, tmp_path / "borrower", **QUICK)
    assert run_here("clean", out, "--old-versions").returncode == 0
    assert len(list((out / "columns").iterdir())) == len(list((out / "shards").iterdir()))
    assert stored(tmp_path / "borrower") == wanted(RECORDS)
    assert list(read_manifest(str(tmp_path / "borrower")).sources[0].columns) == sorted(KEEP)

    damaged = next((out / "columns").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    assert damaged.name in run_here("verify", out).stderr
    damaged.unlink()
    prebake.prepare(path, out, keep=KEEP, **QUICK)
    assert run_here("verify", out, "--retokenize").returncode == 0


def test_a_stream_keeps_columns_and_its_state_outlasts_a_new_one(tmp_path):
    path, settings = write_jsonl(tmp_path / "data.jsonl", RECORDS), {"seq_len": 32, "shuffle_window": 6000, **QUICK}
    batches = prebake.Batches(prebake.stream(path, tmp_path / "cache", **settings), 4)
    steps = iter(batches)
    for _ in range(12):
        next(steps)
    state, rest = batches.state_dict(), [batch["input_ids"].tolist() for batch in steps]
    resumed = prebake.Batches(prebake.stream(path, tmp_path / "cache", keep=KEEP, **settings), 4)
    resumed.load_state_dict(state)
    assert rest and [batch["input_ids"].tolist() for batch in resumed] == rest

    list(prebake.stream(path, tmp_path / "other", keep=KEEP, **settings))
    assert stored(tmp_path / "other") == wanted(RECORDS)
    with pytest.raises(prebake.DataError, match='has a value in "typo"'):
        list(prebake.stream(path, tmp_path / "third", keep=["typo"], cache_limit="1GB", **settings))
