"""Under PREBAKE_TEST_REQUIRE_ALL=1 no test can skip, in whatever way it tries."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

SKIPS = """
import pytest
def test_data(public_data): pass
def test_call(): pytest.skip("no server")
def test_import(): pytest.importorskip("not_installed")
@pytest.mark.skipif(True, reason="another system")
def test_mark(): pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("required", "status", "counts"), [("", 0, "5 skipped"), ("1", 1, "2 failed, 3 errors")])
def test_skips_fail_where_everything_must_run(tmp_path, required, status, counts):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_each.py").write_text(SKIPS)
    (tmp_path / "test_whole_file.py").write_text("import pytest\npytest.importorskip('not_installed')")
    variables = {"PREBAKE_TEST_REQUIRE_ALL": required, "PREBAKE_TEST_DATA": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "--basetemp", tmp_path / "tmp"]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith(counts)
