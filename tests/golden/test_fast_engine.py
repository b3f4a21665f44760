"""The golden inputs are so small that prepare gives them to the reference. Large ones go to fastokens, as these did."""

import dataclasses

import pytest

from prebake.api import load_recipe
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import make_plan
from prebake.builder.unit import UnitBuilder
from tests.support import ROOT


@pytest.mark.parametrize("case", ["chats", "rejects", "gzip", "mix", "other-kinds"])
def test_fastokens_gives_the_recorded_shards(tmp_path, case):
    plan = make_plan(find_inputs(load_recipe(ROOT / f"tests/golden/inputs/{case}.yaml", {})))
    builder = UnitBuilder(dataclasses.replace(plan.settings, input_size=None), str(tmp_path))
    assert "fastokens" in {unit.engine for task in plan.tasks for unit in builder.build_task(task)}
    recorded = list((ROOT / "tests/golden/recorded" / case).glob("dataset/shards/*"))
    assert recorded
    for path in recorded:
        assert (tmp_path / "shards" / path.name).read_bytes() == path.read_bytes()
