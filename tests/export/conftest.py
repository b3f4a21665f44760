import pytest

import prebake
from tests.support import GPT2, sentences, write_jsonl


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """A dataset with the text source "notes" and the masked source "pairs", in several shards."""
    folder = tmp_path_factory.mktemp("export")
    notes = write_jsonl(folder / "notes.jsonl", [*sentences(120), "tide " * 400])
    pairs = [{"prompt": text, "completion": f" Answer {i}."} for i, text in enumerate(sentences(40, 1, 10))]
    sources = [
        {"name": "notes", "paths": [notes], "weight": 1, "validation": 0.1},
        {"name": "pairs", "paths": [write_jsonl(folder / "pairs.jsonl", pairs)], "weight": 1},
    ]
    prebake.prepare({"sources": sources}, folder / "data", tokenizer=GPT2, seq_len=128, unit_size=8000, workers=1)
    return folder / "data"
