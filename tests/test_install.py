"""What a user gets from a wheel or a git URL, outside the checkout and without torch."""

import shutil
import subprocess
import sys

import pytest

from tests.support import GPT2, ROOT, gpt2_ids, write_jsonl

pytestmark = pytest.mark.slow

READ = """
import importlib.util, importlib.resources, prebake
assert importlib.util.find_spec("torch") is None
assert importlib.resources.files("prebake").joinpath("py.typed").is_file()
print(prebake.open("out").rows()[0]["input_ids"].tolist())
try:
    prebake.torch
except prebake.UsageError as error:
    print(error)
"""


def call(*words, cwd=None):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_runs_once_installed(tmp_path, programs, way):
    if way == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    call(*pip, "uninstall", "-y", "prebake")
    call(*pip, "install", "--no-compile", package)

    write_jsonl(tmp_path / "d.jsonl", ["The tide is out."])
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    call(programs / "prebake", "prepare", "d.jsonl", "--tokenizer", GPT2, "-o", "out", cwd=tmp_path)
    said = call(programs / "python", "-c", READ, cwd=tmp_path)
    assert said.startswith(str(gpt2_ids(["The tide is out."])[0]))
    assert "pip install" in said
    call(programs / "prebake", "prepare", "examples/recipe.yaml", "-o", "mix", cwd=tmp_path)
    call(programs / "prebake", "report", "mix", "-o", "report.html", cwd=tmp_path)
    assert "lighthouse" in (tmp_path / "report.html").read_text()
