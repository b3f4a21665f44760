"""The background builder: its disk, its life and its failures."""

import contextlib
import gc
import json
import os
import re
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from prebake.streaming.reader import client as link

import prebake
from prebake import files
from prebake.builder.output import remove_temporary_files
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


def test_a_limit_below_two_pools_is_refused_at_once(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(4000))
    with pytest.raises(prebake.UsageError, match=r"too small for a shuffle_window of 200 kB") as refusal:
        prebake.stream(path, tmp_path / "cache", cache_limit="300kB", **ONE_WORKER)
    advised = re.search(r"cache_limit to ([\d.]+ .B)", str(refusal.value))[1]
    assert list(prebake.stream(path, tmp_path / "cache", cache_limit=advised, **ONE_WORKER))


def test_shards_larger_than_their_input_end_in_advice_that_works(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [f"{n} " + "1,2;3.4" * 99 for n in range(1500)])
    prebake.stream(path, tmp_path / "cache", **ONE_WORKER)
    limit = disk_use(tmp_path / "cache/tokenizers") + 450_000
    with pytest.raises(prebake.UsageError, match="rows being read need") as refusal:
        list(prebake.stream(path, tmp_path / "cache", cache_limit=limit, **ONE_WORKER))
    advised = re.search(r"cache_limit to ([\d.]+ .B)", str(refusal.value))[1]
    assert list(prebake.stream(path, tmp_path / "other", cache_limit=advised, **ONE_WORKER))


def test_threads_can_wait_for_different_pools(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "STALL_SECONDS", 20.0)
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", sentences(4000)), tmp_path / "cache", **SMALL)
    places = range(0, 700, 150)
    expected = [rows[place]["input_ids"].tolist() for place in places]
    for path in tmp_path.glob("cache/.prebake/pools/*"):
        path.unlink()
    with ThreadPoolExecutor(len(places)) as threads:
        assert list(threads.map(lambda place: rows[place]["input_ids"].tolist(), places)) == expected


def test_the_last_reader_sees_the_builder_out(tmp_path, builders):
    rows = prebake.stream(write_jsonl(tmp_path / "d.jsonl", sentences(4000)), tmp_path / "cache", **ONE_WORKER)
    rows[0]
    del rows
    gc.collect()
    assert not (tmp_path / "cache/.prebake/stream.lease").exists()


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
    with pytest.raises(prebake.UsageError, match="finished dataset"):
        prebake.stream(path, tmp_path / "cache", cache_limit=limit, **ONE_WORKER)[0]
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
    with pytest.raises(prebake.PrebakeError, match=r"died twice while building pool 0 .*d\.jsonl"):
        rows[0]


@pytest.mark.slow
def test_a_stall_names_the_missing_shard(tmp_path, builders, monkeypatch):
    monkeypatch.setattr(link, "STALL_SECONDS", 4.0)
    rows = with_transform(tmp_path, "if 'Log 0.150:' in record['text']: time.sleep(99)", sentences(200))
    with pytest.raises(prebake.PrebakeError, match=r"without progress for pool 0 .* the shard for .*d\.jsonl"):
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
