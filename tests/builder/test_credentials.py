"""Credentials among a transform's arguments."""

import json

import prebake
from tests.support import GPT2, gpt2_ids, ids_of, run_here, write_jsonl

SECRETS = {
    "password": "hunter2hunter2",
    "database": {"user": "keeper", "apiKey": "hunter2key", "hosts": ["postgres://keeper:hunter2url@db.example/a"]},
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
    assert manifest["recipe"]["sources"][0]["transform_args"].items() >= PLAIN.items()
    written = [file for file in (tmp_path / "out").rglob("*") if file.suffix != ".prebake-tmp" and file.is_file()]
    assert not [file for file in written if b"hunter2" in file.read_bytes()]
    assert "leaves out the credentials" in run_here("verify", tmp_path / "out", "--retokenize").stderr
