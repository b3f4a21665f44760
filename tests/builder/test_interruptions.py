"""Whatever stops a run, the next one goes on and ends with the same bytes."""

import errno
import os
import random
import resource
import signal
import subprocess
import time

import pytest

import prebake
from prebake import files
from tests.support import GPT2, PREBAKE, dataset_files, processes_marked, run, sentences, wait_until, write_jsonl


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a run of many shards, and the files that it gives when left alone."""
    folder = tmp_path_factory.mktemp("job")
    path = write_jsonl(folder / "d.jsonl", sentences(20_000))
    arguments = ["prepare", str(path), "--tokenizer", GPT2, "--unit-size", "10kB", "--workers", "2"]
    assert run(*arguments, "-o", folder / "out").returncode == 0
    return arguments, dataset_files(folder / "out")


def shards(out):
    return len(list(out.glob("shards/*.safetensors")))


def start(arguments, out):
    environment = {**os.environ, "PREBAKE_TEST_MARK": str(out)}
    return subprocess.Popen([*PREBAKE, *arguments, "-o", out], env=environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path, job):
    arguments, expected = job
    out, rng = tmp_path / "out", random.Random(0)
    for attempt in range(6):
        process, before = start(arguments, out), shards(out)
        if attempt % 3:
            wait_until(lambda: shards(out) > before or process.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05 if attempt % 3 else 0.8))
        process.kill()
        process.communicate()
        wait_until(lambda: not processes_marked(out))
        for path in out.glob("shards/*.safetensors"):
            assert path.read_bytes() == expected[f"shards/{path.name}"]
    assert shards(out)
    assert run(*arguments, "-o", out).returncode == 0
    assert dataset_files(out) == expected


@pytest.mark.slow
def test_ctrl_c_ends_quietly_and_leaves_no_process(tmp_path, job):
    arguments, expected = job
    out = tmp_path / "out"
    process = start(arguments, out)
    wait_until(lambda: shards(out))
    process.send_signal(signal.SIGINT)
    _, said = process.communicate()
    assert process.returncode == 130
    assert "Interrupted" in said
    assert "Traceback" not in said
    assert not processes_marked(out)
    assert run(*arguments, "-o", out).returncode == 0
    assert dataset_files(out) == expected


@pytest.mark.slow
def test_a_killed_worker_is_reported(tmp_path, job):
    out = tmp_path / "out"
    process = start(job[0], out)
    wait_until(lambda: shards(out))
    next(other for other in processes_marked(out) if other.pid != process.pid).kill()
    _, said = process.communicate()
    assert process.returncode == 1
    assert "signal 9" in said
    assert "--workers" in said


@pytest.mark.slow
def test_a_write_that_fails_midway_publishes_nothing(tmp_path, job):
    arguments, expected = job
    out = tmp_path / "out"
    full = run(*arguments, "-o", out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert full.returncode == 1
    assert "Cannot write" in full.stderr
    assert "Traceback" not in full.stderr
    assert not shards(out)
    assert run(*arguments, "-o", out).returncode == 0
    assert dataset_files(out) == expected


def test_what_a_kill_left_in_any_folder_is_swept_away(tmp_path, threaded_workers):
    left = [tmp_path / "out" / folder / f".0{files.TEMPORARY}" for folder in ("shards", "tokenizers/0a", "images/0a")]
    for path in (*left, tmp_path / "out/.prebake/claimed"):
        path.parent.mkdir(parents=True)
        path.write_text("half")
    prebake.prepare(write_jsonl(tmp_path / "a.jsonl", sentences(3)), tmp_path / "out", tokenizer=GPT2)
    assert [path for path in left if path.exists()] == []


def test_a_full_disk_says_what_to_do(tmp_path):
    def chunks():
        yield b"half"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(prebake.StorageError, match=r"No space left.*\nFree"):
        files.write(str(tmp_path / "shard"), chunks())
    assert not os.listdir(tmp_path)


def in_own_mounts(script, *arguments):
    """Runs a shell script that may mount things, unseen by any other process."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return subprocess.run([*unshare, "sh", "-ec", script, "sh", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.slow
def test_a_really_full_disk_and_then_more_space(tmp_path, job):
    arguments, expected = job
    (tmp_path / "disk").mkdir()
    script = """
        cd "$1"; shift
        mount -t tmpfs -o size=3m tmpfs disk
        "$@" -o disk/out || echo "status $?"
        mount -o remount,size=64m disk
        "$@" -o disk/out
        cp -r disk/out copy
    """
    done = in_own_mounts(script, tmp_path, *PREBAKE, *arguments)
    assert "status 1" in done.stdout
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert ", 0 reused" not in done.stdout
    assert dataset_files(tmp_path / "copy") == expected


@pytest.mark.slow
def test_a_really_full_disk_is_cleaned_and_refuses_records_from_python(tmp_path):
    for name in ("a", "b"):
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(50, seed=ord(name)))
    spill = f"import prebake; prebake.prepare([{{'text': 'tide'}}], 'other', tokenizer='{GPT2}')"
    script = f"""
        cd "$1"; shift
        mkdir disk; mount -t tmpfs -o size=12m tmpfs disk
        for name in a b; do "$@" prepare $name.jsonl --tokenizer {GPT2} -o disk/out; done
        cat /dev/zero > disk/filler || true
        PREBAKE_CACHE=disk "$1" -c "{spill}" || true
        "$@" clean disk/out --old-versions
        "$@" verify disk/out
        echo "$(ls disk/out/shards/*.safetensors | wc -l) shards left"
    """
    done = in_own_mounts(script, tmp_path, *PREBAKE)
    assert done.returncode == 0, done.stderr
    assert "StorageError: Cannot write disk" in done.stderr
    assert "Versions removed: " in done.stdout
    assert "1 shards left" in done.stdout


@pytest.mark.slow
def test_a_finished_dataset_is_used_from_a_read_only_mount(tmp_path):
    write_jsonl(tmp_path / "d.jsonl", sentences(50))
    script = f"""
        cd "$1"; shift
        "$@" prepare d.jsonl --tokenizer {GPT2} -o out
        mount --bind out out; mount -o remount,bind,ro out
        "$@" prepare d.jsonl --tokenizer {GPT2} -o out
        "$@" info out --seq-len 64; "$@" show out; "$@" verify out
        ! "$@" prepare d.jsonl --tokenizer {GPT2} -o out --limit 3
    """
    done = in_own_mounts(script, tmp_path, *PREBAKE)
    assert done.returncode == 0, done.stderr
    assert "up to date" in done.stdout
    assert "Read-only file system" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(3000))
    (tmp_path / "meddle.py").write_text(
        "def append(record):\n"
        "    if record['text'].startswith('Log 0.1000:'):\n"
        f"        open({str(path)!r}, 'a').write('\\n')\n"
        "    return record\n"
    )
    with pytest.raises(prebake.DataError, match=r"d\.jsonl.*changed"):
        prebake.prepare(
            path, tmp_path / "out", tokenizer=GPT2, unit_size="10kB", transform=f"{tmp_path}/meddle.py:append"
        )
    assert not (tmp_path / "out/manifest.json").exists()
