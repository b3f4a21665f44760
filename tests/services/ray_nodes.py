"""A real Ray cluster on loopback. It lives in a process of its own, so that the tests' process never imports Ray."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.services.web import Static
from tests.support import ROOT


class Nodes:
    """`environment` is for drivers."""

    def __init__(self, process, environment):
        self._process = process
        self.environment = {**environment, "RAY_ADDRESS": self._answer()}

    def add(self, folder):
        """Start a node with one CPU in this working directory, and return its id."""
        return self._ask("add", str(folder))

    def kill(self, node):
        """Return once the cluster has noticed, or it would tell the next test's driver of the death."""
        self._ask("kill", node)

    def _ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return next(line for line in self._process.stdout if line.startswith("answer ")).split()[1]


@contextmanager
def ray_nodes(folder):
    """A head node with one CPU, whose working directory is `folder`."""
    # Ray's sockets need a short path. The bootstrap file keeps the head from asking clouds' metadata addresses.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home, Static(folder) as collector:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "disabled",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": collector.url,  # a head reports even that reporting is off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-m", __name__, str(folder)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, env={**os.environ, **environment}, **pipes) as process:
            yield Nodes(process, environment)


def _serve(folder):
    from ray.cluster_utils import Cluster

    options = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    noticing = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    os.chdir(folder)
    cluster = Cluster(enable_token_auth=False)
    try:
        cluster.add_node(**options, include_dashboard=False, _system_config=noticing)
        print("answer", cluster.address, flush=True)
        for action, argument in map(json.loads, sys.stdin):
            if action == "add":
                os.chdir(argument)
                node = cluster.add_node(**options)
            else:
                node = next(node for node in cluster.worker_nodes if node.node_id == argument)
                cluster.remove_node(node, allow_graceful=False)
                cluster.wait_for_nodes(timeout=120)
            print("answer", node.node_id, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _serve(sys.argv[1])
