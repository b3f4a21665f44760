"""How workers are started and shared changes no byte, and leaves no process behind."""

import psutil
import pytest

import prebake
from prebake.api import load_recipe
from prebake.builder import processes
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import make_plan
from prebake.builder.prepare import prepare
from tests.support import ROOT, dataset_files, sentences, write_jsonl

TOKENIZER = ROOT / "tests/golden/inputs/tokenizer"
LONG = [" ".join(sentences(12, seed)) + "<|endoftext|>" * (seed % 3 == 0) for seed in range(200)]


@pytest.fixture
def started(monkeypatch):
    """Every worker process that is started."""
    found, start = [], processes.start_module

    def recorded(*arguments, **options):
        found.append(start(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(processes, "start_module", recorded)
    return found


def test_the_worker_that_starts_early_is_used_and_an_unchanged_run_starts_none(tmp_path, started):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(5))
    for _ in range(2):
        prebake.prepare(path, tmp_path / "out", tokenizer=TOKENIZER, workers=1)
        assert len(started) == 1


def test_a_run_that_fails_before_any_work_ends_that_worker(tmp_path, started):
    with pytest.raises(prebake.PrebakeError):
        prebake.prepare(tmp_path / "absent.jsonl", tmp_path / "out", tokenizer=TOKENIZER)
    assert [psutil.pid_exists(process.pid) for process in started] == [False]


def test_two_threads_of_one_process_write_what_one_worker_does(tmp_path, started):
    path = write_jsonl(tmp_path / "d.jsonl", [*LONG[:100], "", *LONG[100:]])  # one unit goes record by record
    recipe = load_recipe(path, {"tokenizer": TOKENIZER, "unit_size": "20kB"})
    assert prepare(recipe, str(tmp_path / "three"), workers=3).engine == "fastokens"
    assert len(started) == 2
    prepare(recipe, str(tmp_path / "one"), workers=1)
    assert dataset_files(tmp_path / "three") == dataset_files(tmp_path / "one")


@pytest.mark.parametrize(
    ("records", "settings", "shared"),
    [
        (LONG, {}, True),
        (sentences(2000), {}, False),
        ([{"text": text, "embedding": [0.123456] * 500} for text in LONG], {}, False),
        ([{"prompt": text, "completion": text} for text in LONG], {}, False),
        (LONG, {"text": "{{ text }}"}, False),
        (LONG, {"transform": "copy:copy"}, False),
    ],
)
def test_only_long_plain_texts_go_to_threads(tmp_path, records, settings, shared):
    recipe = load_recipe(write_jsonl(tmp_path / "d.jsonl", records), {"tokenizer": TOKENIZER, **settings})
    assert make_plan(find_inputs(recipe)).settings.mostly_encoding == shared
