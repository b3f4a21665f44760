"""The manual's examples run, its links lead somewhere, and its references are complete."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prebake.cli import COMMANDS, command_parser
from prebake.recipe.load import TOP_KEYS
from tests.support import ROOT

NAVIGATION = ROOT / "docs/index.md"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {NAVIGATION, ROOT / "docs/changelog.md"})]
BLOCK = re.compile(r"^```(python|sh|\w+ file=\S+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNER = """
import json, pathlib, subprocess, sys
names = {"__name__": "__main__"}
for label, code in json.loads(sys.argv.pop()):
    if label == "sh":
        subprocess.run(["sh", "-ec", code], check=True)
    elif label == "python":
        exec(code, names)
    else:
        pathlib.Path(label.partition("file=")[2]).write_text(code)
"""
LOOPBACK = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}  # for torchrun and its ranks


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """A page's blocks run in order, in one folder, and one that is marked `file=NAME` is saved there.

    Those marked `notest` need a cluster, a bucket or more code. A guide must end with a saved model.
    """
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = {**os.environ, **LOOPBACK, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-c", RUNNER, json.dumps(BLOCK.findall(page.read_text()))]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    if page.name.startswith("guide-"):
        [saved] = tmp_path.glob("out/*-model")
        assert {"config.json", "model.safetensors", "tokenizer.json"} <= {path.name for path in saved.iterdir()}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_navigation_of_the_site_lists_every_page():
    assert [page.name for page in PAGES[1:] if page.stem not in NAVIGATION.read_text().splitlines()] == []


def test_every_recipe_key_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [key for key in (*TOP_KEYS, "name", "paths", "weight") if f"`{key}`" not in reference] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_manual(name):
    manual = "".join(page.read_text() for page in PAGES)
    own = [action for action in command_parser(name)._actions if not action.dest.startswith(("setting.", "help"))]
    assert f"prebake {name}" in (ROOT / "docs/reference.md").read_text()
    assert [a.option_strings for a in own if a.option_strings and not any(f in manual for f in a.option_strings)] == []
