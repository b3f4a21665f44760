"""What the benchmarks share: timing whole processes, and printing tables."""

import argparse
import compileall
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import prebake

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREBAKE = [str(Path(sys.executable).with_name("prebake"))]
PEERS = [sys.executable, str(Path(__file__).with_name("peers.py"))]


class Measured(NamedTuple):
    seconds: float
    memory: float  # MB: the peak of the resident memory of all its processes together
    disk: float  # MB
    output: str


def options(description):
    # Installing a wheel compiles it. A checkout may otherwise be compiled anew by every process that is timed.
    compileall.compile_dir(Path(prebake.__file__).parent, quiet=2)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="the folder of make_corpus.py")
    return parser


def measure(command, out=None, runs=1):
    """The median of some runs. `out` is emptied before each, and left as the last one wrote it."""
    results = []
    for _ in range(runs):
        if out:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir(parents=True)
        os.sync()  # so that no run pays for what the one before it wrote
        seconds, memory, output = _run([str(word) for word in command])
        disk = sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) if out else 0
        results.append(Measured(seconds, memory / 1e6, disk / 1e6, output))
    return statistics.median_low(results)


def beside_peers(command, peers, path, tokenizer, out):
    """Ours runs before, between and after the peers, so that a slow spell of the machine falls on all alike."""
    own, others = [measure(command, out, runs=3)], {}
    for peer in peers:
        others[peer] = measure([*PEERS, peer, path, tokenizer, out], out)
        own.append(measure(command, out, runs=3))
    return statistics.median_low(own), others


def _run(command):
    peak, ended = 0, threading.Event()

    def watch():
        nonlocal peak
        while not ended.wait(0.2):
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(True)]))

    with tempfile.TemporaryFile("w+") as said:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=said, text=True)
        threading.Thread(target=watch).start()
        output, _ = process.communicate()
        seconds = time.perf_counter() - start
        ended.set()
        if process.returncode:
            said.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{said.read()[-3000:]}")
    return seconds, peak, output


_CPU_TIMES = """
import os, sys, prebake.builder.prepare, prebake.loading.dataset
before = os.times()
prebake.prepare(sys.argv[1], sys.argv[3], tokenizer=sys.argv[2])
driver, driver_system, workers, workers_system, _ = (now - then for now, then in zip(os.times(), before))
print(driver + driver_system, workers + workers_system)
"""


def driver_share(path, tokenizer, out):
    """The CPU time of the one process that all workers depend on, imports aside, as a share of all."""
    driver, workers = map(float, measure([sys.executable, "-c", _CPU_TIMES, path, tokenizer, out], out).output.split())
    shutil.rmtree(out)
    return f"{driver / (driver + workers):.1%} ({driver:.2f} s of CPU beside the workers' {workers:.1f} s)"


def table(*titles):
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def repeated(work, times):
    """The corpus so many times over. Each copy's texts get a prefix, so that no shard can be reused."""
    path = work / f"corpus-x{times}.jsonl"
    if not path.exists():
        corpus = (work / "corpus.jsonl").read_bytes()
        with path.open("wb") as file:
            for copy in range(times):
                file.write(corpus.replace(b'{"text": "', b'{"text": "%d ' % copy))
    return path
