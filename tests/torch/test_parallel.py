import subprocess
import sys

import pytest

from tests.forks import output_of
from tests.hf import scenarios
from tests.support import ROOT, python_of

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    for count in (7, 60):  # before the ranks would race to write them
        scenarios.recipe(tmp_path, count)
    return tmp_path


def test_fsdp2_and_tensor_parallelism_take_the_step_of_documents_alone(folder):
    output_of("-m", "tests.torch.parallel", folder, "with_torch", ranks=4)


def test_so_do_trainers_under_fsdp2_and_tensor_and_context_parallelism(folder):
    output_of("-m", "tests.torch.parallel", folder, "with_trainers", ranks=2)


def test_so_do_deepspeed_and_its_ulysses(folder):
    scenarios = ["with_deepspeed", "with_ulysses"]
    output_of("-m", "tests.torch.parallel", folder, *scenarios, ranks=2, python=python_of("deepspeed"))


def test_the_tests_for_a_gpu_pass_as_far_as_a_cpu_can_run_them(monkeypatch):
    monkeypatch.setenv("PREBAKE_TEST_DEVICE", "cpu")
    monkeypatch.delenv("PREBAKE_TEST_REQUIRE_ALL", raising=False)
    command = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "12 passed" in done.stdout, done.stdout[-6000:]
