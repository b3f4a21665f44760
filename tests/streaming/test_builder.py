"""The background builder: its disk, its life and its failures."""

import contextlib
import gc
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import prebake
from prebake import files
from prebake.builder.output import remove_temporary_files
from prebake.streaming import client as link
from tests.support import GPT2, gpt2_ids, kill_marked, processes_marked, sentences, wait_until, write_jsonl

SMALL = {"tokenizer": GPT2, "unit_size": "50kB", "seq_len": 256, "shuffle_window": "200kB"}
ONE_WORKER = {**SMALL, "workers": 1}  # each further worker loads the tokenizer again


@pytest.fixture
def builders(tmp_path, monkeypatch):
    """Lists the builders that this test has caused."""
    monkeypatch.setenv("PREBAKE_TEST_MARK", str(tmp_path))

    def running():
        found = []
        for process in processes_marked(tmp_path):
            with contextlib.suppress(Exception):
                if "prebake.streaming.builder" in process.cmdline():
                    found.append(process)
        return found

    yield running
    kill_marked(tmp_path)


def disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def with_transform(tmp_path, body, texts):
    (tmp_path / "step.py").write_text(f"import os, time\ndef step(record):\n    {body}\n    return record\n")
    path = write_jsonl(tmp_path / "d.jsonl", texts)
    return prebake.stream(path, tmp_path / "cache", transform=f"{tmp_path}/step.py:step", workers=1, **SMALL)


READER = """
import json, sys, zlib, prebake
rows = prebake.stream("d.jsonl", "cache", cache_limit=int(sys.argv[2]), **json.loads(sys.argv[3]))
print([zlib.crc32(rows[i]["input_ids"]) for i in range(int(sys.argv[1]), len(rows), 2)])
"""


@pytest.mark.slow
def test_the_limit_holds_with_two_readers_and_changes_no_row(tmp_path, builders):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(30_000))
    settings = {**SMALL, "num_rows": 8000}
    unlimited = prebake.stream(path, tmp_path / "unlimited", **settings)
    expected = [zlib.crc32(row["input_ids"]) for row in unlimited]
    limit = disk_use(tmp_path / "unlimited/tokenizers") + 700_000
    assert disk_use(tmp_path / "unlimited/shards") > 3_000_000
    del unlimited
    wait_until(lambda: not builders())

    command = [[sys.executable, "-c", READER, str(rank), str(limit), json.dumps(settings)] for rank in (0, 1)]
    readers = [subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) for words in command]
    outputs, peak = [], 0
    thread = threading.Thread(target=lambda: outputs.extend(reader.communicate()[0] for reader in readers))
    thread.start()
    wait_until(lambda: (tmp_path / "cache/shards").exists())
    while thread.is_alive():
        peak = max(peak, disk_use(tmp_path / "cache"))
        thread.join(0.01)
    assert [json.loads(output) for output in outputs] == [expected[0::2], expected[1::2]]
    assert peak <= limit
    wait_until(lambda: not processes_marked(tmp_path))


@pytest.mark.usefixtures("threaded_builders")
def test_a_limit_below_two_windows_is_refused_at_once(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(4000))
    with pytest.raises(prebake.UsageError, match=r"shuffle_window of 200 kB") as refusal:
        prebake.stream(path, tmp_path / "cache", cache_limit="300kB", **ONE_WORKER)
    advised = re.search(r"cache_limit to ([\d.]+ .B)", str(refusal.value))[1]
    assert list(prebake.stream(path, tmp_path / "cache", cache_limit=advised, **ONE_WORKER))


@pytest.mark.usefixtures("threaded_builders")
def test_shards_larger_than_their_input_end_in_advice_that_works(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [f"{n} " + "1,2;3.4" * 99 for n in range(1500)])
    prebake.stream(path, tmp_path / "cache", **ONE_WORKER)
    limit = disk_use(tmp_path / "cache/tokenizers") + 450_000
    with pytest.raises(prebake.UsageError, match="rows being read need") as refusal:
        list(prebake.stream(path, tmp_path / "cache", cache_limit=limit, **ONE_WORKER))
    advised = re.search(r"cache_limit to ([\d.]+ .B)", str(refusal.value))[1]
    assert list(prebake.stream(path, tmp_path / "other", cache_limit=advised, **ONE_WORKER))


def test_threads_can_wait_for_different_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "STALL_SECONDS", 20.0)
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", sentences(4000)), tmp_path / "cache", **SMALL)
    places = range(0, 700, 150)
    expected = [rows[place]["input_ids"].tolist() for place in places]
    rows = prebake.stream(tmp_path / "d.jsonl", tmp_path / "empty", **SMALL)
    with ThreadPoolExecutor(len(places)) as threads:
        assert list(threads.map(lambda place: rows[place]["input_ids"].tolist(), places)) == expected


def test_the_last_reader_sees_the_builder_out(tmp_path, builders):
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", sentences(4000)), tmp_path / "cache", **ONE_WORKER)
    rows[0]
    del rows
    assert not list(tmp_path.rglob("*.lease"))


def test_a_write_survives_the_sweep_of_a_builder_that_starts(tmp_path):
    def chunks():
        yield b"half "
        remove_temporary_files(str(tmp_path))
        yield b"written"

    files.write(str(tmp_path / "shards/one"), chunks(), replace=False)
    assert [(path.name, path.read_bytes()) for path in tmp_path.glob("shards/*")] == [("one", b"half written")]


def test_a_limit_never_evicts_a_finished_dataset(tmp_path, builders):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(4000))
    data = prebake.prepare(path, tmp_path / "cache", **ONE_WORKER)
    limit = disk_use(tmp_path / "cache/tokenizers") + 410_000
    assert list(prebake.stream(path, tmp_path / "cache", cache_limit=limit, **ONE_WORKER))
    other = write_jsonl(tmp_path / "other.jsonl", sentences(4000, 1))
    with pytest.raises(prebake.UsageError, match="finished dataset"):
        prebake.stream(other, tmp_path / "cache", cache_limit=limit, **ONE_WORKER)[0]
    assert len(list(data.documents())) == 4000


def test_one_builder_serves_a_cache_and_goes_with_its_readers(tmp_path, builders):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(4000))
    streams = [prebake.stream(path, tmp_path / "cache", seed=seed, workers=1, **SMALL) for seed in (0, 1)]
    assert not builders()
    assert streams[0][0]["input_ids"].tolist() != streams[1][0]["input_ids"].tolist()
    (builder,) = builders()
    assert len(builder.children()) == 1
    streams.clear()
    gc.collect()
    wait_until(lambda: not processes_marked(tmp_path))


@pytest.mark.slow
def test_the_builder_goes_when_its_reader_is_killed(tmp_path, builders):
    write_jsonl(tmp_path / "d.jsonl", sentences(4000))
    script = f"import prebake, time\nrows = prebake.stream('d.jsonl', 'cache', **{SMALL})\nrows[0]\ntime.sleep(99)"
    reader = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path)
    wait_until(builders)
    reader.kill()
    wait_until(lambda: not processes_marked(tmp_path), 15)
    reader.wait()


def test_a_stream_of_changed_input_takes_over_the_cache(tmp_path, builders):
    path = write_jsonl(tmp_path / "d.jsonl", ["before"])
    old = prebake.stream(path, tmp_path / "cache", **SMALL)
    assert old[0]["input_ids"].tolist() == gpt2_ids(["before"])[0]
    write_jsonl(path, ["after"])
    assert prebake.stream(path, tmp_path / "cache", **SMALL)[0]["input_ids"].tolist() == gpt2_ids(["after"])[0]


@pytest.mark.slow
def test_a_killed_builder_is_reported_and_replaced(tmp_path, builders, caplog):
    texts = sentences(8000)
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", texts), tmp_path / "cache", **SMALL)
    rows[0]
    builders()[0].kill()
    assert sum(len(row["input_ids"]) for row in rows) == sum(map(len, gpt2_ids(texts)))
    assert "builder has died" in caplog.text


@pytest.mark.slow
def test_a_builder_that_keeps_dying_is_an_error(tmp_path, builders):
    rows = with_transform(
        tmp_path, "if 'Log 0.150:' in record['text']: os.kill(os.getppid(), 9); time.sleep(99)", sentences(200)
    )
    with pytest.raises(prebake.PrebakeError, match=r"died twice .*shard for .*d\.jsonl"):
        rows[0]


@pytest.mark.slow
def test_a_stall_names_the_missing_shard(tmp_path, builders, monkeypatch):
    monkeypatch.setattr(link, "STALL_SECONDS", 4.0)
    rows = with_transform(tmp_path, "if 'Log 0.150:' in record['text']: time.sleep(99)", sentences(200))
    with pytest.raises(prebake.PrebakeError, match=r"without progress .*shard for .*d\.jsonl"):
        rows[0]


def test_a_bad_record_reaches_the_reader_or_is_listed(tmp_path, builders):
    texts = sentences(3000)
    path = write_jsonl(tmp_path / "d.jsonl", [*texts[:2500], {"text": ["a list"]}, *texts[2500:]])
    rows = prebake.stream(path, tmp_path / "cache", **SMALL)
    for _ in range(2):
        with pytest.raises(prebake.DataError, match=r"d\.jsonl, line 2501"):
            list(rows)
    rows = prebake.stream(path, tmp_path / "cache", on_error="skip", **SMALL)
    assert sum(len(row["input_ids"]) for row in rows) == sum(map(len, gpt2_ids(texts)))
    assert rows.info()["sources"]["data"]["skips"] == {"bad record": 1}
    (listed,) = (json.loads(found.read_text()) for found in tmp_path.glob("cache/.prebake/streams/*/*rejects.jsonl"))
    _, *lines = path.read_bytes()[listed["from_byte"] - 1 :].splitlines()  # those that start there or later
    assert lines[listed["line"] - 1] == b'{"text": ["a list"]}'


def checksums(rows):
    return [zlib.crc32(row["input_ids"]) for row in rows]


def write_long(path, count):
    path.write_bytes(gzip.compress(write_jsonl(path, sentences(count)).read_bytes()))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("long", [False, True])
@pytest.mark.usefixtures("threaded_builders")
def test_a_limit_without_a_window_holds_and_the_order_resumes_under_any_limit(tmp_path, long):
    path = write_long(tmp_path / "d.jsonl.gz", 12_000) if long else write_jsonl(tmp_path / "d.jsonl", sentences(12_000))
    settings = {**ONE_WORKER, "shuffle_window": None, "epochs": 2}
    prebake.stream(path, tmp_path / "cache", **settings)
    limit = disk_use(tmp_path / "cache/tokenizers") + 900_000

    def batches(cache, limit):
        return prebake.Batches(prebake.stream(path, tmp_path / cache, cache_limit=limit, **settings), 32)

    first, seen, peak = batches("cache", limit), [], 0
    for batch in first:
        seen.append(zlib.crc32(batch["input_ids"]))
        peak = max(peak, disk_use(tmp_path / "cache"))
        if batch.step == 70:
            state = first.state_dict()
    assert peak <= limit
    for cache, other in (("cache", limit), ("larger", 2 * limit), ("unlimited", None)):
        resumed = batches(cache, other)
        resumed.load_state_dict(state)
        assert [zlib.crc32(batch["input_ids"]) for batch in resumed] == seen[71:]
    assert disk_use(tmp_path / "unlimited") > limit + 500_000


@pytest.mark.parametrize("harm", ["lost", "flipped", "cut", "replaced input"])
@pytest.mark.usefixtures("threaded_builders")
def test_what_a_cache_has_lost_of_a_long_file_is_built_again(tmp_path, harm):
    path = write_long(tmp_path / "d.jsonl.gz", 2500)
    expected = checksums(prebake.stream(path, tmp_path / "cache", **ONE_WORKER))
    if harm == "replaced input":
        os.replace(shutil.copy2(path, tmp_path / "copy"), path)
    for shard in sorted(tmp_path.glob("cache/shards/*"))[::3]:
        data = shard.read_bytes()
        shard.unlink()
        if harm != "lost":
            shard.write_bytes({"flipped": bytes(byte ^ 1 for byte in data), "cut": data[:-9]}.get(harm, data))
    assert checksums(prebake.stream(path, tmp_path / "cache", **ONE_WORKER)) == expected
    assert len(list(prebake.open(tmp_path / "cache").documents())) == 2500


@pytest.mark.usefixtures("threaded_builders")
def test_the_next_window_is_built_ahead_and_no_more(tmp_path):
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", sentences(8000)), tmp_path / "cache", **ONE_WORKER)
    rows[0]
    wait_until(lambda: len(list(tmp_path.glob("cache/.prebake/receipts/*.json"))) >= 8)
    time.sleep(0.5)
    assert len(list(tmp_path.glob("cache/shards/*"))) <= 10


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_workers_of_a_dataloader_read_a_stream(tmp_path, builders, start):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(3000))
    expected = checksums(prebake.stream(path, tmp_path / "alone", num_rows=700, **ONE_WORKER))
    rows = prebake.stream(path, tmp_path / "cache", num_rows=700, **ONE_WORKER)
    if start == "fork":
        rows[0]
    loader = torch.utils.data.DataLoader(rows, 16, num_workers=2, collate_fn=list, multiprocessing_context=start)
    assert checksums(row for batch in loader for row in batch) == expected
    assert prebake.open(tmp_path / "cache").version == prebake.open(tmp_path / "alone").version
    del loader, rows
    gc.collect()
    wait_until(lambda: not builders())
    assert not list(tmp_path.rglob("*.lease"))


@pytest.mark.usefixtures("threaded_builders")
def test_too_many_bad_records_stop_a_run_that_has_changed_too(tmp_path):
    settings = {**ONE_WORKER, "on_error": "skip", "max_bad_records": 0.01, "shuffle": False}
    path = write_jsonl(tmp_path / "d.jsonl", [*sentences(4000), *[{"text": ["a list"]}] * 200])
    first = prebake.Batches(prebake.stream(path, tmp_path / "cache", **settings), 4, prefetch=0)
    next(iter(first))
    changed = prebake.Batches(prebake.stream(path, tmp_path / "cache", **settings | {"seq_len": 128}), 4)
    changed.load_state_dict(first.state_dict(), allow_changes=True)
    with pytest.raises(prebake.DataError, match="more than the max_bad_records"):
        list(changed)
