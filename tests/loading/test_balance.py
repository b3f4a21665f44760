"""The rows of a step are dealt to ranks by their cost."""

import numpy as np
import pytest

import prebake
from tests.loading.made import Made, make


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(7.5, 1.5, 1100).clip(2, 32768).astype(int).tolist()
    return make(tmp_path_factory.mktemp("long"), Made(lengths, 1100), seq_len=32768).rows()


def operations(positions):
    """Of a decoder of width 4,096: 24 d² for each token, and 4 d for each token that it attends to."""
    return 24 * 4096**2 * positions.size + 4 * 4096 * int((positions + 1).sum())


def steps_of(rows, micro, **options):
    """By step, round and rank: the first id of each row, and the batch's operations."""
    ranks = [prebake.Batches(rows, 32, micro, rank, 8, prefetch=0, **options) for rank in range(8)]
    read = [[(batch["input_ids"][:, 0], operations(batch["position_ids"])) for batch in rank] for rank in ranks]
    firsts, work = (np.array([[batch[part] for batch in rank] for rank in read]).swapaxes(0, 1) for part in (0, 1))
    return firsts.reshape(-1, 32), work.max(axis=1).sum() / work.mean(axis=1).sum()


@pytest.mark.parametrize("micro", [1, 4])
def test_a_step_keeps_its_rows_and_its_ranks_work_more_alike(rows, micro):
    (dealt, balanced), (sliced, contiguous) = steps_of(rows, micro), steps_of(rows, micro, balance=False)
    order = {int(row["input_ids"][0]): position for position, row in enumerate(rows)}
    positions = np.vectorize(order.get)(dealt)
    assert np.sort(positions).ravel().tolist() == list(range(positions.size))
    assert (np.diff(positions.reshape(-1, micro)) > 0).all()
    assert (np.sort(dealt) == np.sort(sliced)).all()
    assert balanced - 1 < (contiguous - 1) / 2
    if micro == 1:
        expected = {"world_size": 8, "contiguous": contiguous, "balanced": balanced}
        assert rows.info(32, world_size=8)["imbalance"] == pytest.approx(expected, abs=0.01)


def test_a_stage_that_cannot_begin_is_refused(tmp_path):
    data = make(tmp_path, {"a": Made([9] * 20, weight=1), "b": Made([9] * 20, weight=1)})
    late = {"from_row": 5000, "weights": {"a": 1, "b": 0}}
    with pytest.raises(prebake.UsageError, match=r"Stage 1 .*never.* 40 rows"):
        next(iter(prebake.Batches(data.rows(stages=[late]), 2)))
    assert len(list(prebake.Batches(data.rows(stages=[late], num_rows=5002), 5002))) == 1
    with pytest.raises(prebake.UsageError, match=r"stage 1 .*never.*stage 2"):
        data.rows(stages=[{"from_tokens": "1B", "weights": {"a": 0, "b": 1}}, late])
