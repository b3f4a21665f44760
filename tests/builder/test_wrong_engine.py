"""A fast engine that is caught once is trusted nowhere, by `prepare` and by a stream alike."""

import prebake
from prebake.tokenizer.fast import Fast
from tests.support import GPT2, gpt2_ids, ids_of, sentences, write_jsonl

SABOTAGE = """
from prebake.tokenizer.fast import Fast

right = Fast.encode


def wrong(self, texts):
    return right(self, [text.replace("Log", "LOG") for text in texts])


def spoil(record):
    Fast.encode = wrong
    return record
"""


def test_the_reference_redoes_the_work(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Fast, "encode", Fast.encode)  # recognition runs the transform in this process too
    (tmp_path / "sabotage.py").write_text(SABOTAGE)
    path = write_jsonl(tmp_path / "d.jsonl", texts := sentences(800))  # a smaller input would not get that engine
    settings = {
        "tokenizer": GPT2,
        "transform": "sabotage.py:spoil",
        "unit_size": "50kB",
        "packing": "none",
        "workers": 1,
    }

    assert ids_of(prebake.prepare(path, tmp_path / "out", **settings).documents()) == gpt2_ids(texts)
    assert "redoes all the work" in caplog.text
    rows = prebake.stream(path, tmp_path / "cache", **settings)
    assert sorted(row["input_ids"].tolist() for row in rows) == sorted(gpt2_ids(texts))
    assert ids_of(prebake.open(tmp_path / "cache").documents()) == gpt2_ids(texts)
    for folder in ("out", "cache"):
        assert sorted(row["input_ids"].tolist() for row in prebake.follow(tmp_path / folder)) == sorted(gpt2_ids(texts))
