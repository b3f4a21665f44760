"""What many tests need: tokenizers by name, small input files, and the command."""

import contextlib
import functools
import io
import json
import logging
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer

from prebake.cli import main

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_END = 50256
ROOT = Path(__file__).parents[1]
PREBAKE = [sys.executable, "-m", "prebake"]

WORDS = ["tide", "harbour", "rope", "gull", "north", "lantern", "salt", "keel", "1742", "naïve", "港", "and", "the"]


@functools.cache
def reference(name):
    return Tokenizer.from_pretrained(name)


def sentences(count, seed=0, longest=60):
    """Distinct texts of varied length."""
    rng = random.Random(seed)
    return [f"Log {seed}.{i}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(count)]


def write_jsonl(path, records):
    """A string stands for {"text": string}."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records))
    return path


def run(*args, **options):
    return subprocess.run([*PREBAKE, *map(str, args)], capture_output=True, text=True, **options)


def status_of(*args):
    """Runs the command in this process, which saves starting one. What it prints is for `capsys`."""
    log = logging.getLogger("prebake")
    handlers = log.handlers
    try:
        return main(list(map(str, args)))
    finally:
        log.handlers = handlers


def run_here(*args, cwd="."):
    """As `run`, but in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.chdir(cwd), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = status_of(*args)
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def missing(reason):
    """Skips a test whose program or library is not installed. Under PREBAKE_TEST_REQUIRE_ALL=1 every skip fails."""
    pytest.skip(reason)


def ids_of(documents):
    return [document.input_ids.tolist() for document in documents]


def gpt2_ids(texts):
    """What the reference gives for each text, with one end token."""
    return [[*encoded.ids, GPT2_END] for encoded in reference(GPT2).encode_batch(texts)]


def dataset_files(folder):
    """The bytes of everything in a dataset but its working files."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and ".prebake" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def kill_marked(mark):
    for process in processes_marked(mark):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def expect_marked_to_end(mark):
    try:
        wait_until(lambda: not processes_marked(mark), 10)
    finally:
        kill_marked(mark)


def processes_marked(mark):
    """The live processes that inherited PREBAKE_TEST_MARK=mark, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("PREBAKE_TEST_MARK") == str(mark) and process.pid != os.getpid():
                found.append(process)
    return found


def python_of(environment):
    """The interpreter of one of the environments in tests/environments/."""
    if not (ROOT / f".venv-{environment}/installed").exists():
        missing(f"the {environment} environment is not installed: run make environments")
    return ROOT / f".venv-{environment}/bin/python"


def torchrun(ranks, python=sys.executable):
    """The start of a command that runs a script on so many ranks, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
