"""Runs scripts as ranks that are forked from one interpreter, which has imported torch and the trainers.

These imports take seconds, which is longer than most tests train. Each rank is still a process of its own, with the
variables that torchrun sets, and it imports prebake itself. A test of starting or launching uses the real torchrun.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TORCH = "import torch, torch._dynamo"
TRAINERS = f"{TORCH}; from trl import SFTTrainer"

_servers = {}


class Ended(NamedTuple):
    statuses: list
    stdout: str
    stderr: str


def launch(*command, ranks=None, cwd=ROOT, python=sys.executable, imports=TRAINERS, **variables):
    """Runs `python *command` to its end: a script or `-m module`. With `ranks`, as torchrun would on loopback."""
    environments = [{**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = environments[0] | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    if (key := (python, imports)) not in _servers:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        _servers[key] = subprocess.Popen([python, "-m", __name__, imports], cwd=ROOT, **pipes)
    with tempfile.TemporaryDirectory() as logs:
        try:
            request = [list(map(str, command)), str(cwd), environments, logs]
            print(json.dumps(request), file=_servers[key].stdin, flush=True)
            answer = next(line for line in _servers[key].stdout if line.startswith("ended "))
        except BaseException:
            _end(key)
            raise
        printed = (Path(logs, name).read_text(errors="replace") for name in "12")
        return Ended(json.loads(answer.removeprefix("ended ")), *printed)


def output_of(*command, **options):
    """As `launch`, where every rank must succeed."""
    ended = launch(*command, **options)
    assert not any(ended.statuses), f"{ended.statuses}\n{ended.stderr[-6000:]}"
    return ended.stdout


def _end(key):
    with _servers.pop(key) as server:
        server.terminate()


@atexit.register
def _end_all():
    for key in list(_servers):
        _end(key)


def _serve():
    """Answers each request with its ranks' statuses. It returns only in a rank, with what that rank is to run."""
    running = []

    def kill_ranks(*_):
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    signal.signal(signal.SIGALRM, kill_ranks)
    signal.signal(signal.SIGTERM, lambda *_: kill_ranks() or os._exit(0))
    for command, cwd, environments, logs in map(json.loads, sys.stdin):
        for environment in environments:
            if not (pid := os.fork()):
                return command, cwd, environment, logs
            running.append(pid)
        statuses = dict.fromkeys(running)
        while running:
            pid, status = os.wait()
            if pid in running:
                running.remove(pid)
                statuses[pid] = os.waitstatus_to_exitcode(status)
                if status:
                    signal.alarm(10)  # the others may wait for this rank for ever
        signal.alarm(0)
        print("ended", json.dumps(list(statuses.values())), flush=True)
    os._exit(0)


def _become_rank(command, cwd, environment, logs):
    import numpy as np
    import torch

    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (1, 2):
        os.dup2(os.open(f"{logs}/{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.update(environment)
    for name in _INHERITED - environment.keys():
        os.environ.pop(name, None)
    torch.seed()  # or ranks that should differ by chance would agree
    np.random.seed()
    if command[0] == "-m":
        sys.argv, sys.path[0] = command[1:], cwd
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.abspath(command[0]))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _INHERITED = set(os.environ)
    gc.disable()
    exec(sys.argv[1])
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    _become_rank(*_serve())
