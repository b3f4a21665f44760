import os
import subprocess
import sys

import pytest

from tests.hf import scenarios
from tests.support import ROOT, python_of, torchrun

pytestmark = pytest.mark.slow


def check(*command, cwd=ROOT):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize("kind", scenarios.KINDS)
@pytest.mark.parametrize("scenario", scenarios.ON_ONE_RANK)
def test_on_the_current_transformers(tmp_path, scenario, kind):
    scenario(tmp_path, kind)


def test_the_same_on_transformers_4(tmp_path):
    check(python_of("fms"), "-m", "tests.hf.scenarios", tmp_path, "one")


@pytest.mark.parametrize("environment", ["current", "fms"])
def test_two_ranks_see_every_row_once_and_resume_exactly(tmp_path, environment):
    for count in (60, 70, 300):  # before the ranks would race to write them
        scenarios.recipe(tmp_path, count)
    python = sys.executable if environment == "current" else python_of(environment)
    check(*torchrun(2, python), "-m", "tests.hf.scenarios", tmp_path, "two")


@pytest.mark.parametrize("example", ["trainer.py", "sft.py"])
def test_the_examples_train(tmp_path, example):
    assert "tokens_per_second" in check(sys.executable, ROOT / "examples" / example, cwd=tmp_path)
