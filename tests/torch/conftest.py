import pytest

import prebake
from tests.loading.made import lengths
from tests.support import ROOT


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    each = [list(range(15 * number + 5, 15 * number + 8 + size)) for number, size in enumerate(lengths(14, 20))]
    records = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in each]
    tokenizer = str(ROOT / "tests/golden/inputs/tokenizer")
    return prebake.prepare(records, tmp_path_factory.mktemp("data"), tokenizer=tokenizer, seq_len=48, workers=1)
