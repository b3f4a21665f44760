"""Several machines on one folder. A machine is a group of processes with a host name and inode numbers of its own."""

import json
import os
import subprocess
import sys
import zlib
from collections import Counter

import pytest

import prebake
from tests.support import (
    GPT2,
    ROOT,
    expect_marked_to_end,
    gpt2_ids,
    ids_of,
    sentences,
    wait_until,
    write_jsonl,
)

TEXTS = sentences(1500)
SETTINGS = {"tokenizer": GPT2, "unit_size": "10kB", "seq_len": 128, "shuffle_window": "100kB", "workers": 1}

SITE = """
import os, socket
socket.gethostname = lambda: os.environ["MACHINE"]
"""
# Notes which machine tokenizes each record. It waits once it has done as many as the test allows.
NOTE = """
import itertools, os, time
seen = itertools.count()
def note(record):
    machine = os.environ["MACHINE"]
    if os.environ["RANKS_PID"] != str(os.getpid()):  # a rank itself only looks at a sample
        with open(f"by-{machine}", "a") as log:
            print(str(record["text"]).split(":")[0], file=log)
        number = next(seen)
        while number >= int(open(f"allowed-{machine}").read() or 0):
            open(f"at-gate-{machine}", "w").close()
            time.sleep(0.02)
    return record
"""
SCRIPT = """
import json, os, sys, zlib
import prebake, prebake.files.local, prebake.runtime.lease

os.environ["RANKS_PID"] = str(os.getpid())
prebake.runtime.lease.LEASE_SECONDS = float(os.environ["LEASE"])
settings = {**json.loads(sys.argv[2]), "transform": "note:note"}
if sys.argv[1] == "stream":
    rows = prebake.stream("d.jsonl", "out", **settings)
    print([zlib.crc32(row["input_ids"]) for row in rows])
else:
    info, mount = prebake.files.local._info, os.environ["MACHINE"]
    prebake.files.local._info = lambda *given: (file := info(*given))._replace(stamp=file.stamp + mount)
    try:
        print(prebake.prepare("d.jsonl", "out", **settings).info()["tokens"])
    except prebake.DataError as error:
        print(json.dumps(str(error)))
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.open("abc", 0)
        write_jsonl(folder / "d.jsonl", TEXTS)
        for name, text in {"site/sitecustomize.py": SITE, "note.py": NOTE, "train.py": SCRIPT}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

    def rank(self, machine, call="prepare", lease=20, **settings):
        variables = {"MACHINE": machine, "LEASE": str(lease), "PREBAKE_TEST_MARK": str(self.folder)}
        variables["PYTHONPATH"] = os.pathsep.join([str(self.folder / "site"), str(ROOT / "src")])
        command = [sys.executable, "train.py", call, json.dumps(SETTINGS | settings)]
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | variables, stdout=subprocess.PIPE)

    def wait_at_gates(self, machines):
        wait_until(lambda: all((self.folder / f"at-gate-{machine}").exists() for machine in machines))

    def open(self, machines, records=10**9):
        for machine in machines:
            (self.folder / f"allowed-{machine}").write_text(str(records))

    def tokenized(self):
        """How often each record was."""
        return Counter(line for log in self.folder.glob("by-*") for line in log.read_text().splitlines())


def result_of(process):
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return json.loads(printed)


@pytest.fixture
def cluster(tmp_path):
    yield Cluster(tmp_path)
    expect_marked_to_end(tmp_path)


def test_every_machine_builds_and_no_record_is_tokenized_twice(cluster):
    ranks = [cluster.rank(machine) for machine in "aabbc"]
    cluster.wait_at_gates("abc")
    cluster.open("abc")
    assert {result_of(rank) for rank in ranks} == {sum(map(len, gpt2_ids(TEXTS)))}
    assert list(cluster.tokenized().values()) == [1] * len(TEXTS)
    assert ids_of(prebake.open(cluster.folder / "out").documents()) == gpt2_ids(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("dying", ["a", "b"], ids=["leader", "helper"])
def test_any_machine_may_die(cluster, dying):
    ranks = {}
    cluster.open("ab", 200)
    for machine in "ab":
        ranks[machine] = cluster.rank(machine, lease=3)
        cluster.wait_at_gates(machine)
    ranks[dying].kill()
    ranks.pop(dying).communicate()
    cluster.open(ranks)
    assert [result_of(rank) for rank in ranks.values()] == [sum(map(len, gpt2_ids(TEXTS)))]
    assert ids_of(prebake.open(cluster.folder / "out").documents()) == gpt2_ids(TEXTS)
    assert cluster.tokenized().total() < len(TEXTS) + 200  # what it had finished is kept


@pytest.mark.slow
def test_a_bad_record_that_a_helper_meets_reaches_all(cluster):
    write_jsonl(cluster.folder / "d.jsonl", [*TEXTS[:700], {"text": ["a list"]}, *TEXTS[700:]])
    ranks = [cluster.rank("a", shuffle=False)]
    cluster.wait_at_gates("a")
    cluster.open("b")
    ranks.append(cluster.rank("b", shuffle=False))
    wait_until(lambda: "Log 0.699" in cluster.tokenized())
    cluster.open("a")
    assert all("d.jsonl, line 701" in result_of(rank) for rank in ranks)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, "20MB"])
def test_the_machines_on_a_streams_cache_share_its_windows(cluster, limit):
    texts = sentences(4000)
    path = write_jsonl(cluster.folder / "d.jsonl", texts)
    ranks = [cluster.rank("a", "stream", cache_limit=limit)]
    cluster.wait_at_gates("a")
    ranks += [cluster.rank("b", "stream", cache_limit=limit) for _ in range(2)]
    wait_until(lambda: list(cluster.folder.glob(f"out/.prebake/stream-{'?' * 16}.lease")))  # the helper runs
    cluster.open("a", 500)  # into the second window
    cluster.wait_at_gates("b")
    cluster.open("ab")
    alone = prebake.stream(path, cluster.folder / "alone", **SETTINGS)
    assert list(map(result_of, ranks)) == [[zlib.crc32(row["input_ids"]) for row in alone]] * 3
    assert list(cluster.tokenized().values()) == [1] * len(texts)
