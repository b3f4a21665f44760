import json
import shutil
import subprocess
import sys
import threading
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import prebake
from prebake.torch import Batch, Collator, Loader, Meter, meter
from tests.loading.made import PAD, Made, flat, ids, lengths, make


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    sources = {"text": Made(lengths(120), held_out=4), "chat": Made(lengths(60, 14), prompt=3, held_out=3)}
    return make(tmp_path_factory.mktemp("data"), sources)


def unpadded(batches):
    rows = [[token for token in row if token != PAD] for batch in batches for row in batch["input_ids"].tolist()]
    return [row for row in rows if row]


def plain(batch):
    return {key: (value.tolist(), value.dtype) if torch.is_tensor(value) else value for key, value in batch.items()}


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(36, 80), st.booleans())
def test_every_world_size_sees_the_same_steps(data, world, micro, accumulation, count, drop):
    rows, size = data.rows(num_rows=count), world * micro * accumulation
    loaders = [Loader(rows, size, micro, rank, world, drop_last=drop) for rank in range(world)]
    ranks = [list(loader) for loader in loaders]
    assert {len(batches) for batches in ranks} == {len(loader) for loader in loaders} == {len(loaders[0])}
    steps = count // size if drop else -(-count // size)
    assert {(loader.step, loader.dropped_rows) for loader in loaders} == {(steps, count % size if drop else 0)}
    for step in range(steps):
        expected = rows[step * size : (step + 1) * size]
        batches = [batch for batches in ranks for batch in batches if batch.step == step]
        assert sorted(unpadded(batches)) == sorted(ids(expected))
        assert world > 1 or unpadded(batches) == ids(expected)
        assert [batch.ends_step for batch in batches] == ([False] * (len(batches) // world - 1) + [True]) * world
        for batch in batches:
            assert batch["input_ids"].shape == (micro, 16)
            assert batch.tokens == (batch["input_ids"] != PAD).sum()
            assert batch.trained_tokens == (batch["labels"] != -100).sum()
            assert batch.step_tokens == len(flat(expected))
            assert batch.step_trained_tokens == sum(label != -100 for label in flat(expected, "labels"))


def test_steps_larger_than_a_plan(data):
    rows = data.rows(num_rows=2300)
    assert unpadded(Loader(rows, 1100, 100, drop_last=False)) == ids(rows)


def test_a_partial_step_is_dropped_aloud_or_filled(data, caplog):
    assert len(unpadded(Loader(data.rows(num_rows=21), 8))) == 16
    assert "last 5 of 21 rows" in caplog.text
    held_out = data.rows("validation")
    assert unpadded(Loader(held_out, 1000, 4)) == ids(held_out)
    [filler] = Loader(data.rows(num_rows=1), 2, 1, 1, 2, drop_last=False, flatten=True)
    assert (filler.tokens, filler["labels"].tolist()) == (0, [[-100, -100]])
    with pytest.raises(prebake.UsageError, match="only 3 rows"):
        Loader(data.rows(num_rows=3), 8)


@pytest.mark.parametrize("taken", [0, 4, 5, 9])
def test_a_state_resumes_at_its_last_whole_step_on_any_world_size(data, taken):
    loader = Loader(data.rows(), 8, 2, rank=1, world_size=2)
    list(islice(loader, taken))
    longer = data.rows(epochs=2)
    resumed = Loader(longer, 8, 4)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert unpadded(resumed) == ids(longer[taken // 2 * 8 : len(longer) // 8 * 8])


def test_a_finished_run_that_is_given_more_rows_goes_on_at_the_next(data):
    loader = Loader(data.rows(num_rows=20), 8, drop_last=False)
    list(loader)
    for count, expected in [(20, []), (32, ids(data.rows()[20:32]))]:
        resumed = Loader(data.rows(num_rows=count), 8, drop_last=False)
        resumed.load_state_dict(loader.state_dict())
        assert unpadded(resumed) == expected


def test_a_loader_goes_on_where_it_was_left(data):
    rows = data.rows(num_rows=40)
    loader = Loader(rows, 8, 2)
    assert unpadded(islice(loader, 7)) + unpadded(loader) == ids(rows)
    finished = loader.state_dict()
    running = iter(loader)
    next(running)
    loader.load_state_dict(finished)
    assert list(running) == []


@pytest.mark.parametrize("drop_last", [True, False])
def test_train_rows_go_on_into_their_next_epoch_and_resume_there(data, drop_last):
    size = next(size for size in (8, 9) if len(data.rows()) % size)
    loader, read, states = Loader(data.rows(), size, drop_last=drop_last), [], []
    steps = len(loader)
    for epoch in range(3):
        for batch in loader:
            read.append(unpadded([batch]))
            states.append(json.dumps(loader.state_dict()))
        assert (loader.step, len(loader)) == ((epoch + 1) * steps, steps)
    rows = [row for step in read for row in step]
    assert rows == ids(data.rows(epochs=3)[: len(rows)]) and len(rows) > 3 * (len(data.rows()) - size)

    resumed = Loader(data.rows(), size, drop_last=drop_last)
    resumed.load_state_dict(json.loads(states[steps + 1]))
    assert [unpadded([batch]) for _ in range(2) for batch in resumed] == read[steps + 2 :]


def test_validation_rows_start_over(data):
    loader = Loader(data.rows("validation"), 4)
    assert unpadded(loader) == unpadded(loader) == ids(data.rows("validation"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("weights", [None, {"text": 1, "chat": 3}])
def test_a_changed_run_resumes_from_a_distributed_checkpoint(data, tmp_path, weights):
    first = Loader(data.rows(weights={"text": 3, "chat": 1}), 4)
    list(islice(first, 4))
    changed = Loader(data.rows(weights=weights, seq_len=24), 4)
    changed.load_state_dict(first.state_dict(), allow_changes=True)
    list(islice(changed, 3))
    dcp.save({"loader": changed}, checkpoint_id=tmp_path)
    resumed = Loader(data.rows(weights=weights, seq_len=24), 4)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert resumed.step == 7
    assert unpadded(resumed) == unpadded(changed)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_takes_weights_that_it_has_no_keys_for(data, tmp_path):
    first = Loader(data.rows(), 4)
    list(islice(first, 4))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    resumed, expected = (Loader(data.rows(weights={"text": 1, "chat": 3}), 4) for _ in range(2))
    state = resumed.state_dict()
    del state["order"]["weights"]
    dcp.load({"loader": state}, checkpoint_id=tmp_path)
    resumed.load_state_dict(state, allow_changes=True)
    expected.load_state_dict(first.state_dict(), allow_changes=True)
    assert resumed.step == 4
    assert unpadded(resumed) == unpadded(expected)


def test_a_loader_that_was_made_before_its_process_knew_its_rank_is_refused(data, monkeypatch):
    early, told = Loader(data.rows(), 8), Loader(data.rows(), 8, rank=0, world_size=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(prebake.UsageError, match="after the process group"):
        next(iter(early))
    assert next(iter(told)).step == 0


def test_a_state_is_refused_for_other_data_or_settings(data, tmp_path):
    loader = Loader(data.rows(), 8)
    list(islice(loader, 3))
    state = loader.state_dict()
    for rows, size, message in [
        (data.rows(seed=1), 8, "seed was 0 and is now 1"),
        (data.rows(weights={"text": 1, "chat": 1}), 8, "weights"),
        (data.rows(), 4, "global_batch_size was 8"),
        (data.rows(num_rows=8), 8, "only 8"),
        (make(tmp_path / "other", {"text": Made(lengths(99))}).rows(), 8, "data is not the same"),
    ]:
        with pytest.raises(prebake.UsageError, match=message):
            Loader(rows, size).load_state_dict(state)
    with pytest.raises(prebake.UsageError, match="damaged"):
        loader.load_state_dict({**state, "ledger": state["ledger"][:-9]})
    with pytest.raises(prebake.UsageError, match="not a state"):
        loader.load_state_dict({"loader": state})
    copy = Loader(prebake.open(shutil.copytree(data._stored.folder.url, tmp_path / "copy")).rows(), 8)
    copy.load_state_dict(state)
    assert copy.step == 3


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, (1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, 4)),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, (2, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, (0, 1)),
    ],
)
def test_the_rank_comes_from_the_launcher(data, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = Loader(data.rows(), 8)
    assert (loader.rank, loader.world_size) == expected


@pytest.mark.parametrize("arguments", [(0,), (8.0,), (8, 3), (8, 2, 2, 2), (8, 2, 1), (8, None, 0, 3)])
def test_impossible_sizes_are_refused(data, arguments):
    with pytest.raises(prebake.UsageError):
        Loader(data.rows(), *arguments)


def test_the_thread_ends_with_its_iterator_and_passes_errors_on(tmp_path):
    make(tmp_path, Made([16] * 200))
    before = set(threading.enumerate())
    next(iter(Loader(prebake.open(tmp_path).rows(), 2)))
    assert set(threading.enumerate()) <= before
    next((tmp_path / "shards").glob("data-801-*")).unlink()
    loader = Loader(prebake.open(tmp_path).rows(shuffle=False), 2)
    with pytest.raises(prebake.StorageError, match="missing"):
        list(loader)
    assert loader.step == 25


HOLDS_ITS_ITERATOR = """
import atexit, sys, threading, time

def reading():
    return any(thread.name == "prebake-prefetch" for thread in threading.enumerate())

@atexit.register  # the first to be registered runs last
def at_the_very_end():
    print(reading())
    try:
        list(batches)
    except RuntimeError as error:
        print(error)

import prebake

batches = iter(prebake.torch.Loader(prebake.open(sys.argv[1]).rows(epochs=100), 2, flatten=True))
for _ in range(3):
    time.sleep(0.01)
    next(batches)
print(reading())
"""


def test_the_thread_ends_before_python_does(tmp_path):
    make(tmp_path, Made([16] * 200))
    command = [sys.executable, "-c", HOLDS_ITS_ITERATOR, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["True", "False", "No more batches are read, because Python is shutting down."]


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("settings", [{}, {"packing": "concat", "stride": 9, "attend_across": True}])
def test_a_collator_gives_the_loaders_batches(data, settings, flatten):
    rows = data.rows(**settings)
    theirs = DataLoader(rows, 4, collate_fn=Collator(rows, flatten=flatten), drop_last=True)
    for collated, loaded in zip(theirs, Loader(rows, 4, flatten=flatten, prefetch=0), strict=True):
        assert plain(collated) == plain(loaded.to("cpu"))
        assert (collated.tokens, collated.trained_tokens) == (loaded.to("cpu").tokens, loaded.trained_tokens)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_the_same_rows(data, start):
    rows = data.rows()
    batches = list(DataLoader(rows, 4, collate_fn=Collator(rows), num_workers=2, multiprocessing_context=start))
    assert unpadded(batches) == ids(rows)
    assert sum(batch.tokens for batch in batches) == len(flat(rows))


def test_the_meter_counts_real_tokens_and_waiting(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def batches():
        for number in range(4):
            clock.now += 1
            batch = Batch()
            batch.step_tokens, batch.ends_step = 80, number % 2 == 1
            yield batch

    watched, readings = Meter(batches()), []
    for batch in watched:
        clock.now += 3
        if batch.ends_step:
            readings.append(watched.read())
    assert readings == [{"tokens": 80, "seconds": 8, "tokens_per_second": 10, "data_wait": 0.25}] * 2


def test_the_public_names():
    assert prebake.torch.__all__ == ["Batch", "Collator", "Loader", "Meter"]
