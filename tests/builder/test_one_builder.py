"""`prepare` at the top of a script that every rank runs, under real torchrun with gloo."""

import json
import os
import signal
import subprocess
import sys

import pytest

import prebake
from prebake.builder import once
from prebake.builder.once import Failure
from prebake.store.manifest import NewerFormat
from tests.services.seaweed import free_ports
from tests.support import (
    GPT2,
    expect_marked_to_end,
    gpt2_ids,
    sentences,
    wait_until,
    write_jsonl,
)

TEXTS = sentences(1500)

# No __main__ guard, on purpose.
SCRIPT = """
import errno, fcntl, json, os, pathlib, sys
import prebake, prebake.runtime.lease

rank, how = os.environ["RANK"], sys.argv[1]
prebake.runtime.lease.LEASE_SECONDS = 4.0
pathlib.Path(f"pid-{os.getpid()}").touch()
if how == "no-flock":
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")
    fcntl.flock = fcntl.lockf = refuse
if how == "group-first":
    import torch.distributed
    torch.distributed.init_process_group("gloo")
try:
    out = f"out-{rank}" if how == "own-disk" else "out"
    data = prebake.prepare("d.jsonl", out, tokenizer=%r, unit_size="10kB", workers=1, transform="gate:wait")
    result = data.info()["tokens"]
except prebake.DataError as error:
    result = str(error)
pathlib.Path(f"result-{rank}").write_text(json.dumps(result))
if how in ("group-first", "group-after"):
    import torch.distributed
    if how == "group-after":
        torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
# Holds the build in its middle until the test lets it go on, and tells which rank's worker came there.
GATE = """
import os, pathlib, time
def wait(record):
    if record["text"].startswith("Log 0.700:"):
        pathlib.Path(f"at-gate-{os.getppid()}").touch()
        while os.path.exists("closed"):
            time.sleep(0.02)
    return record
"""


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "PREBAKE_TEST_MARK": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
        write_jsonl(folder / "d.jsonl", TEXTS)
        (folder / "train.py").write_text(SCRIPT.replace("%r", repr(GPT2)))
        (folder / "gate.py").write_text(GATE)

    def torchrun(self, how):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        return self._start([*launcher, f"--master-port={free_ports(1)[0]}", "train.py", how])

    def rank(self, rank):
        """As Slurm starts one: its death does not take the others along."""
        return self._start([sys.executable, "train.py", "plain"], RANK=str(rank))

    def _start(self, command, **variables):
        environment = {**self.environment, **variables}
        return subprocess.Popen(command, cwd=self.folder, env=environment, stderr=subprocess.PIPE, text=True)

    def pids(self, prefix):
        return [int(path.name.removeprefix(prefix)) for path in self.folder.glob(f"{prefix}*")]

    def result(self, rank):
        return json.loads((self.folder / f"result-{rank}").read_text())

    def finish(self, process):
        _, said = process.communicate(timeout=120)
        assert process.returncode == 0, said
        return said


@pytest.fixture
def job(tmp_path):
    yield Job(tmp_path)
    expect_marked_to_end(tmp_path)


def tokens():
    return sum(map(len, gpt2_ids(TEXTS)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["group-first", "group-after", "no-flock"])
def test_a_shared_folder_gets_one_builder_and_one_display(job, how):
    said = job.finish(job.torchrun(how))
    assert job.result(0) == job.result(1) == tokens()
    assert len(job.pids("at-gate-")) == 1
    assert said.count("Reading") == said.count("is ready") == 1


@pytest.mark.slow
def test_a_folder_for_each_machine_gets_a_builder_each(job):
    job.finish(job.torchrun("own-disk"))
    assert job.result(0) == job.result(1) == tokens()
    assert len(job.pids("at-gate-")) == 2


@pytest.mark.slow
def test_a_stopped_builder_is_replaced_and_does_no_harm_when_woken(job):
    (job.folder / "closed").touch()
    launcher = job.torchrun("group-after")
    (builder,) = wait_until(lambda: job.pids("at-gate-"))
    os.kill(builder, signal.SIGSTOP)
    (job.folder / "closed").unlink()
    wait_until(lambda: list(job.folder.glob("result-*")))
    manifest = (job.folder / "out/manifest.json").stat()
    os.kill(builder, signal.SIGCONT)
    job.finish(launcher)
    assert job.result(0) == job.result(1) == tokens()
    assert (job.folder / "out/manifest.json").stat().st_ino == manifest.st_ino


@pytest.mark.slow
def test_a_builder_killed_under_torchrun_leaves_nothing_and_the_rerun_goes_on(job):
    (job.folder / "closed").touch()
    launcher = job.torchrun("group-after")
    os.kill(wait_until(lambda: job.pids("at-gate-"))[0], signal.SIGKILL)
    launcher.communicate(timeout=120)  # torchrun ends the other rank
    (job.folder / "closed").unlink()
    assert ", 0 reused" not in job.finish(job.torchrun("group-after"))
    assert job.result(0) == job.result(1) == tokens()


@pytest.mark.slow
def test_a_killed_builder_hands_the_work_on(job):
    (job.folder / "closed").touch()
    builder = job.rank(0)
    wait_until(lambda: job.pids("at-gate-"))
    waiter = job.rank(1)
    builder.kill()
    builder.communicate()
    (job.folder / "closed").unlink()
    assert ", 0 reused" not in job.finish(waiter)
    assert job.result(1) == tokens()


@pytest.mark.slow
def test_a_bad_record_reaches_every_rank_and_no_later_run(job):
    (job.folder / "closed").touch()
    write_jsonl(job.folder / "d.jsonl", [*TEXTS, {"text": ["a", "list"]}])
    launcher = job.torchrun("group-first")
    wait_until(lambda: job.pids("at-gate-"))
    (job.folder / "closed").unlink()
    job.finish(launcher)
    assert job.result(0) == job.result(1)
    assert "d.jsonl, line 1501" in job.result(0)
    write_jsonl(job.folder / "d.jsonl", TEXTS)
    job.finish(job.torchrun("group-first"))
    assert job.result(0) == job.result(1) == tokens()


@pytest.mark.parametrize(("raised", "told"), [(prebake.DataError,) * 2, (NewerFormat, prebake.StorageError)])
def test_an_error_reaches_the_waiters_of_its_attempt_only(tmp_path, monkeypatch, raised, told):
    (tmp_path / ".prebake").mkdir()
    holder = once.folder_lease(str(tmp_path))
    assert holder.take()

    def builder_fails(_):
        Failure.write(str(tmp_path / ".prebake/failure.json"), "inputs", raised("line 3"))
        holder.release()

    monkeypatch.setattr(once._Watch, "wait", builder_fails)
    with pytest.raises(told, match="line 3"):
        once.run_once(str(tmp_path), "inputs", lambda: None, lambda _: "built")
    assert once.run_once(str(tmp_path), "inputs", lambda: None, lambda _: "built") == "built"


def test_a_builder_that_lives_but_makes_no_progress_is_reported(tmp_path, monkeypatch):
    (tmp_path / ".prebake").mkdir()
    holder = once.folder_lease(str(tmp_path))
    assert holder.take()
    monkeypatch.setattr(once, "STALL_SECONDS", 0.2)
    with pytest.raises(prebake.PrebakeError, match="has finished nothing"):
        once.run_once(str(tmp_path), "inputs", lambda: None, lambda _: "built")
    holder.release()
