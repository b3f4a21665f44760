import os
import re
import subprocess

import psutil
import pytest

from tests.forks import output_of
from tests.support import ROOT, torchrun

TRAIN = [ROOT / "examples" / "train.py", "--steps", "8", "--out"]


def steps_in(output):
    found = re.findall(r"step (\d+) +loss (\S+) +checksum (\d+)", output)
    return {int(step): (float(loss), int(checksum)) for step, loss, checksum in found}


def train_alone(out):
    return steps_in(output_of(*TRAIN, out))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train_alone(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
def test_the_examples_loss_falls(unbroken):
    assert list(unbroken) == list(range(8))
    assert unbroken[7][0] < unbroken[0][0] - 1


@pytest.mark.slow
def test_two_ranks_are_killed_and_one_goes_on_as_if_unbroken(unbroken, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    before = {}
    with subprocess.Popen(
        [*torchrun(2), *TRAIN, tmp_path], stdout=subprocess.PIPE, text=True, env=environment
    ) as launcher:
        for line in launcher.stdout:
            before |= steps_in(line)
            if 3 in before:
                for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
                    process.kill()
                break
    after = train_alone(tmp_path)
    assert list(before) == [0, 1, 2, 3]
    assert 3 <= min(after) < 7
    assert max(after) == 7
    for step, (loss, checksum) in [*before.items(), *after.items()]:
        assert (loss, checksum) == (pytest.approx(unbroken[step][0], abs=1e-3), unbroken[step][1])
