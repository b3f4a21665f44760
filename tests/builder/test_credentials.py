"""Credentials among a transform's arguments, and records that it removes."""

import json
import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

import prebake
from tests.support import GPT2, gpt2_ids, ids_of, run_here, sentences, write_jsonl

SECRETS = {
    "password": "hunter2hunter2",
    "database": {"user": "keeper", "apiKey": "hunter2key", "hosts": ["postgres://keeper:hunter2url@db.example/a"]},
    "open_sesame": "hunter2odd",
    "auth": ["hunter2pair"],
    "hf_token": "hunter2token",
    "table": "https://files.example/t.csv?sig=hunter2query",
}
PLAIN = {"eos_token": "</s>", "text_key": "body", "author": "Anon", "max_tokens": 5, "page": "https://a.example/b"}


def test_they_reach_the_transform_and_no_file(tmp_path, threaded_workers):
    (tmp_path / "t.py").write_text("def f(record, password, **others):\n    return {'text': str(len(password))}\n")
    path = write_jsonl(tmp_path / "d.jsonl", ["tide"])
    settings = {"tokenizer": GPT2, "transform": f"{tmp_path}/t.py:f", "transform_args": SECRETS | PLAIN, "workers": 1}
    assert ids_of(prebake.prepare(path, tmp_path / "out", **settings).documents()) == gpt2_ids(["14"])
    rows = prebake.stream(path, tmp_path / "out/cache", **settings)
    assert [rows[0]["input_ids"].tolist()] == gpt2_ids(["14"])
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["recipe"]["sources"][0]["transform_args"].keys() == {*SECRETS, *PLAIN}
    written = [file for file in (tmp_path / "out").rglob("*") if file.suffix != ".prebake-tmp" and file.is_file()]
    assert not [file for file in written if b"hunter2" in file.read_bytes()]
    verify = ("verify", tmp_path / "out", "--retokenize", "--workers", "1")
    assert """--transform-args '{"auth": "...", """ in run_here(*verify).stderr
    assert run_here(*verify, "--transform-args", json.dumps(SECRETS | PLAIN)).returncode == 0


@pytest.mark.parametrize("hold", [list, pa.Table.from_pylist])
def test_records_that_a_transform_removes_reach_no_file(tmp_path, hold, monkeypatch):
    monkeypatch.setenv("PREBAKE_CACHE", str(tmp_path / "machine"))

    def tidy(record):
        return None if "hunter2" in record["text"] else {"text": record["text"]}

    texts = sentences(900)
    records = hold([{"text": text, "mail": "hunter2@a.example"} for text in ("my hunter2", *texts)])
    settings = {"tokenizer": GPT2, "transform": tidy, "unit_size": "50kB", "workers": 1}
    documents = prebake.prepare(records, tmp_path / "out", **settings).documents()
    assert ids_of(documents) == gpt2_ids(texts)
    assert documents[-1].origin.line == 901
    rows = prebake.stream(records, tmp_path / "cache", packing="none", **settings)
    code = (
        "import json, pickle, sys; print(json.dumps([r['input_ids'].tolist() for r in pickle.load(sys.stdin.buffer)]))"
    )
    another = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(rows), stdout=subprocess.PIPE, check=True)
    assert sorted(json.loads(another.stdout)) == sorted(gpt2_ids(texts))
    assert sorted(row["input_ids"].tolist() for row in rows) == sorted(gpt2_ids(texts))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert not list(tmp_path.glob("*/.prebake/records"))
    assert "had records from Python" in run_here("verify", tmp_path / "out", "--retokenize").stderr
