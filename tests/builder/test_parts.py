import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import prebake
from prebake.api import load_recipe
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import make_plan
from prebake.builder.publish import publish_outline
from prebake.builder.schedule import Part, parse_part, share_of
from prebake.files import FileInfo
from prebake.readers import FileRange, Task
from prebake.runtime.processes import usable_cores
from prebake.store.unfinished import Started, mark_part_done, mark_started
from tests.services.gcs import Gcs
from tests.support import GPT2, PREBAKE, dataset_files, run, run_here, sentences, status_of, write_jsonl


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    path = write_jsonl(folder / "d.jsonl", sentences(1000))
    arguments = ["prepare", str(path), "--tokenizer", GPT2, "--unit-size", "10kB", "--workers", "1", "--json"]
    shards = json.loads(run(*arguments, "-o", folder / "out").stdout)["shards_built"]
    return arguments, shards, dataset_files(folder / "out")


@pytest.mark.usefixtures("threaded_workers")
def test_the_last_part_finishes_the_dataset_also_with_another_count(tmp_path, job):
    arguments, shards, expected = job
    out = tmp_path / "out"
    first = json.loads(run_here(*arguments, "-o", out, "--part", "1/3").stdout)
    assert not first["finished"]
    assert first["shards_built"] == pytest.approx(shards / 3, abs=1)
    info = run_here("info", out)
    assert info.returncode == 1
    assert "2 of 3 parts are missing (0, 2)" in info.stderr

    others = [json.loads(run_here(*arguments, "-o", out, "--part", part).stdout) for part in ("0/2", "1/2")]
    assert [part["finished"] for part in others] == [False, True]
    assert sum(part["shards_built"] for part in (first, *others)) == shards
    assert dataset_files(out) == expected


@pytest.mark.slow
def test_parts_that_end_at_once_leave_a_dataset(tmp_path, job):
    arguments, _, expected = job
    parts = [subprocess.Popen([*PREBAKE, *arguments, "-o", tmp_path, "--part", f"{i}/3"]) for i in range(3)]
    assert [part.wait() for part in parts] == [0, 0, 0]
    assert dataset_files(tmp_path) == expected


@pytest.mark.usefixtures("threaded_workers")
def test_the_last_part_finishes_also_where_each_sees_other_stamps(tmp_path, job):
    arguments, _, expected = job
    for number in range(2):
        os.utime(arguments[1], (number, number))
        assert json.loads(run_here(*arguments, "-o", tmp_path, "--part", f"{number}/2").stdout)["finished"] == (
            number == 1
        )
    assert dataset_files(tmp_path) == expected


def test_shares_are_disjoint_and_even_in_bytes():
    sizes = [900, 500, 400, *[10] * 90]
    work = [Task((FileRange(FileInfo(str(n), size, ""), 0, size),)) for n, size in enumerate(sizes)]
    shares = [[work[index] for index in share_of(work, Part(number, 3))] for number in range(3)]
    assert sorted(item.ranges[0].file for share in shares for item in share) == sorted(
        item.ranges[0].file for item in work
    )
    assert [sum(item.size for item in share) for share in shares] == [900, 900, 900]
    assert share_of(work, Part(199, 200)) == []


def slurm(task, first, last, count, step=1):
    values = {"ID": task, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (slurm(3, 0, 7, 8), (3, 8)),
        (slurm(8, 1, 8, 8), (7, 8)),
        (slurm(20, 10, 30, 3, step=10), (1, 3)),
        (slurm(5, 1, 6, 3), "without gaps"),
        ({"JOB_COMPLETION_INDEX": "2", "JOB_COMPLETIONS": "4"}, (2, 4)),
        ({"JOB_COMPLETION_INDEX": "2"}, "Set JOB_COMPLETIONS"),
        ({}, "found neither"),
    ],
)
def test_auto_reads_the_schedulers_variables(tmp_path, monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    if isinstance(expected, str):
        with pytest.raises(prebake.UsageError, match=expected):
            parse_part("auto", str(tmp_path))
    else:
        assert parse_part("auto", str(tmp_path))[:2] == expected


@pytest.mark.parametrize(
    ("first_id", "missing", "variables", "expected"),
    [
        (0, [0, 1, 3], slurm(3, 0, 3, 3), (3, 8)),
        (0, [2], slurm(2, 2, 2, 1), (2, 8)),
        (0, [0, 5], slurm(0, 0, 0, 1), (0, 8)),
        (0, [0, 1], slurm(1, 0, 1, 2), (1, 8)),
        (0, [2, 6], slurm(6, 2, 6, 2, step=4), (6, 8)),
        (1, [7], slurm(8, 8, 8, 1), (7, 8)),
        (0, [1, 5], slurm(1, 0, 3, 4), (1, 4)),  # all of it, in fewer parts
        (0, [1, 5], slurm(1, 0, 15, 16), (1, 16)),
        (0, [1, 5], slurm(9, 9, 9, 1), (0, 1)),
    ],
)
def test_resubmitted_tasks_keep_their_parts(tmp_path, monkeypatch, capsys, first_id, missing, variables, expected):
    mark_started(str(tmp_path), Started("plan", 8, first_id))
    for number in set(range(8)) - set(missing):
        mark_part_done(str(tmp_path), "plan", number, 8)
    monkeypatch.setattr("os.environ", variables)
    assert parse_part("auto", str(tmp_path))[:2] == expected
    assert ("builds all that is missing" in capsys.readouterr().err) == (expected == (0, 1))


def test_parts_in_a_bucket_do_not_write_to_one_name(job, monkeypatch):
    """Google Cloud Storage allows one write a second to an object."""
    arguments, _, _ = job
    plan = make_plan(find_inputs(load_recipe(arguments[1], {"tokenizer": GPT2, "unit_size": "10kB"})))
    monkeypatch.setattr("prebake.builder.publish._TURN_SECONDS", 600.0)  # no part tires of waiting for part 0
    with Gcs() as server, ThreadPoolExecutor(8) as threads:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        list(threads.map(lambda number: publish_outline("gs://bucket/out", plan, Part(7 - number, 8)), range(8)))
        assert "out/.prebake/started.json" in server.objects
        assert next(server.generations) == len(server.objects) + 1  # each was written once


def test_logs_carry_time_and_host_and_json_the_duration_and_the_error(tmp_path, capsys):
    path = write_jsonl(tmp_path / "d.jsonl", ["good", {"text": ["a list"]}])
    command = ["prepare", str(path), "--tokenizer", GPT2, "--workers", "1", "--json", "-o", str(tmp_path / "out")]
    assert status_of(*command) == 1
    printed, log = capsys.readouterr()
    result = json.loads(printed)
    assert (result["finished"], result["error"]["type"]) == (False, "DataError")
    assert "d.jsonl, line 2" in result["error"]["message"]
    assert result["seconds"] > 0
    lines = [line.split(" ", 2) for line in log.splitlines()]
    assert "\n".join(text for _, _, text in lines).endswith(result["error"]["message"])
    assert {host for _, host, _ in lines} == {socket.gethostname()}
    assert all(datetime.fromisoformat(time).tzinfo == UTC for time, _, _ in lines)
    assert status_of(*command, "--on-error", "skip") == 0
    assert json.loads(capsys.readouterr().out).keys() & {"seconds", "error"} == {"seconds"}


@pytest.mark.parametrize("text", ["4/4", "1", "-1/2", "0/0", "a/b"])
@pytest.mark.usefixtures("threaded_workers")
def test_an_impossible_part_is_refused(tmp_path, job, text):
    done = run_here(*job[0], "-o", tmp_path, f"--part={text}")
    assert done.returncode == 2 and "0 to N-1" in done.stderr


@pytest.mark.parametrize(
    ("tree", "cores"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/cpu.max": "50000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "2:cpu,cpuacct:/docker/a\n1:memory:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            4,
        ),
        ({}, 64),
    ],
)
def test_the_worker_count_follows_the_containers_quota(tmp_path, monkeypatch, tree, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
