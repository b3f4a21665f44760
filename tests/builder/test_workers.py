"""How workers are started and shared changes no byte, and leaves no process behind."""

import json

import psutil
import pytest

import prebake
from prebake.builder import processes
from tests.support import ROOT, dataset_files, run_here, sentences, write_jsonl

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


def test_workers_with_two_threads_each_write_what_one_worker_does(tmp_path, started):
    path = write_jsonl(tmp_path / "d.jsonl", [*LONG[:100], "", *LONG[100:]])  # one unit goes record by record
    command = ["prepare", path, "--tokenizer", TOKENIZER, "--unit-size", "20kB", "--json"]
    assert json.loads(run_here(*command, "-o", tmp_path / "three", "--workers", 3).stdout)["engine"] == "gigatoken"
    assert len(started) == 3
    assert run_here(*command, "-o", tmp_path / "one", "--workers", 1).returncode == 0
    assert dataset_files(tmp_path / "three") == dataset_files(tmp_path / "one")


def test_a_transform_runs_on_the_main_thread_alone(tmp_path):
    (tmp_path / "steps.py").write_text(
        "import threading\n"
        "def same(record):\n"
        "    assert threading.current_thread() is threading.main_thread()\n"
        "    return record\n"
    )
    path, settings = write_jsonl(tmp_path / "d.jsonl", LONG), {"tokenizer": TOKENIZER, "unit_size": "20kB"}
    data = prebake.prepare(path, tmp_path / "out", transform=f"{tmp_path}/steps.py:same", workers=1, **settings)
    assert len(data.documents()) == len(LONG)
