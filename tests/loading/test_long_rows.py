"""Blocks grow with the rows only where those are packed."""

import prebake
from tests.support import GPT2, sentences, write_jsonl


def test_a_stream_of_long_unpacked_rows_starts_on_a_part_of_its_input(tmp_path, threaded_workers):
    texts = sentences(60_000)
    path = write_jsonl(tmp_path / "d.jsonl", texts)
    assert path.stat().st_size > 8 * 2**20
    settings = {"tokenizer": GPT2, "unit_size": 2**17, "workers": 1, "packing": "none", "seq_len": 2**17}
    rows = prebake.stream(path, tmp_path / "cache", **settings)
    assert len(rows[0]["input_ids"])
    assert rows.info()["sources"]["data"]["counted"]["documents"] < len(texts) / 2
