"""Machines divide a list of tasks by creating files."""

import os

from prebake.builder.claims import Claim, HelpersClaims, LeadersClaims, claimed_together
from prebake.files import FileInfo
from prebake.readers import FileRange, Task


def tasks_of(sizes):
    return [Task((FileRange(FileInfo("/f", size, ""), 0, size),)) for size in sizes]


def test_a_long_job_needs_few_claims_and_a_large_task_ends_one():
    order = list(range(32_000))[::-1]
    assert len(set(claimed_together(tasks_of([1] * 32_000), order).values())) == 2_000
    assert claimed_together(tasks_of([1] * 500), range(500)) == {number: number for number in range(500)}
    together = claimed_together(tasks_of([1, 1, 10**6, 10**6, 1, 1]), range(6))
    assert list(together.values()) == [0, 0, 0, 3, 4, 4]


def test_the_leader_takes_over_all_tasks_of_a_claim_that_a_helper_left(tmp_path):
    together = {0: 0, 1: 0, 2: 2, 3: 2, 4: 4}
    with LeadersClaims(str(tmp_path), "key", together) as leader:
        drawn = leader.draw(range(5), lambda: False)
        assert next(drawn) == (0, Claim.OURS)
        with HelpersClaims(str(tmp_path), "key", lambda: True, together) as helper:
            helped = helper.draw(range(5), lambda: False)
            assert [next(helped)[1] for _ in range(3)] == [Claim.THEIRS, Claim.THEIRS, Claim.OURS]
        assert dict(drawn) == {1: Claim.OURS, 2: Claim.LEFT, 3: Claim.LEFT, 4: Claim.OURS}
        assert sorted(os.listdir(tmp_path / ".prebake/claims/key")) == ["0", "2", "4"]
