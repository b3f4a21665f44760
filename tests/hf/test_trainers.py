import sys

import pytest

from tests.forks import output_of
from tests.hf import scenarios
from tests.support import ROOT, python_of

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("threaded_builders")
@pytest.mark.parametrize("kind", scenarios.KINDS)
@pytest.mark.parametrize("scenario", scenarios.ON_ONE_RANK)
def test_on_the_current_transformers(tmp_path, scenario, kind):
    scenario(tmp_path, kind)


def test_the_same_on_transformers_4(tmp_path):
    output_of("-m", "tests.hf.scenarios", tmp_path, "one", python=python_of("fms"))


@pytest.mark.parametrize("environment", ["current", "fms"])
def test_two_ranks_see_every_row_once_and_resume_exactly(tmp_path, environment):
    for count in (60, 70, 300):  # before the ranks would race to write them
        scenarios.recipe(tmp_path, count)
    python = sys.executable if environment == "current" else python_of(environment)
    output_of("-m", "tests.hf.scenarios", tmp_path, "two", ranks=2, python=python)


@pytest.mark.parametrize("example", ["trainer.py", "sft.py"])
def test_the_examples_train(tmp_path, example):
    assert "tokens_per_second" in output_of(ROOT / "examples" / example, cwd=tmp_path)
