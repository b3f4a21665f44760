"""The golden inputs are so small that prepare gives them to the reference. Large ones go to gigatoken, as these did."""

import re

import pytest

import prebake
from tests.golden.test_golden import ANEW, assert_contents
from tests.support import ROOT


@pytest.mark.usefixtures("threaded_workers")
@pytest.mark.parametrize("case", ["chats", "rejects", "gzip", "mix", "other-kinds"])
def test_gigatoken_gives_the_recorded_documents(tmp_path, monkeypatch, capsys, case):
    monkeypatch.setattr("prebake.tokenizer.engine.SMALL_INPUT", 0)
    data = prebake.prepare(ROOT / f"tests/golden/inputs/{case}.yaml", tmp_path, workers=1, **ANEW.get(case, {}))
    assert re.search(r"engine +gigatoken", capsys.readouterr().err)
    assert_contents(data, case)
