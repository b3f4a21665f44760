"""Pairs in a stream are counted as in a prepared dataset."""

import pytest

import prebake
from tests.support import GPT2, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")


def test_a_stream_counts_equal_pairs_and_does_not_warn_of_mere_statistics(tmp_path, capfd, caplog):
    rejected = [" no", " a b c d e f g i"]
    pairs = [{"prompt": f"Q{n}", "chosen": " a b c d e f g h", "rejected": rejected[n % 2]} for n in range(8)]
    path = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    rows = prebake.stream([path], tmp_path / "cache", tokenizer=GPT2, workers=1, seq_len=6, num_rows=4, overlong="cut")
    assert len(list(rows)) == 4
    source = rows.info()["sources"]["data"]
    assert (source["equal_pairs"], source["chosen_longer"]) == (4, 0.5)
    told = capfd.readouterr().err + caplog.text
    assert 'counted as "dropped documents"' in told
    assert "the chosen side" not in told
