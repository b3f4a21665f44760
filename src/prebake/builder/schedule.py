"""Which tasks a process builds, and in what order.

Each part of a job array takes its share, with no lock and no word to the others. Tasks are built in the order in which
a follower needs them, so that it starts early.
"""

import heapq
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prebake import files
from prebake.builder.plan import Plan
from prebake.builder.progress import say
from prebake.errors import UsageError
from prebake.order.arrays import Ints, ranges
from prebake.order.reading import shares_of
from prebake.order.spread import NOBODY, spread, turns_for
from prebake.order.windows import FIRST_WINDOW_UNITS, VALIDATION_WINDOW_UNITS, block_edges, block_size
from prebake.readers import Task
from prebake.store.index import SPLIT_BITS
from prebake.store.unfinished import parts_to_rerun, read_started


class Part(NamedTuple):
    """One job of an array: `number` counts from 0, and there are `of` in all."""

    number: int
    of: int
    first_id: int = 0  # the scheduler's number for part 0
    id_step: int = 1


WHOLE = Part(0, 1)


def parse_part(text: str, output: str) -> Part:
    """The part that "I/N" names, or for "auto" the one that the scheduler's variables name."""
    if text == "auto" and "SLURM_ARRAY_TASK_ID" in os.environ:
        return _from_slurm(output)
    written = _from_kubernetes() if text == "auto" else text
    match = re.fullmatch(r"(\d+)/(\d+)", written)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part cannot be {written}. Write I/N with I from 0 to N-1, such as 0/8, or auto.")
    return Part(int(match[1]), int(match[2]))


def owners(sizes: Sequence[int], parts: int) -> list[int]:
    """For each task, the part that builds it. The largest goes to the part with the least so far, and so on down."""
    loads = [(0, number) for number in range(min(parts, len(sizes)))]
    found = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, found[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], found[index]))
    return found


def share_of(tasks: Sequence[Task], part: Part) -> list[int]:
    """The numbers of this part's tasks."""
    owner = owners([task.size * task.scale for task in tasks], part.of)
    return [number for number in range(len(tasks)) if owner[number] == part.number]


def _from_slurm(output: str) -> Part:
    variables = os.environ
    try:
        task, count = int(variables["SLURM_ARRAY_TASK_ID"]), int(variables["SLURM_ARRAY_TASK_COUNT"])
        first, step = int(variables.get("SLURM_ARRAY_TASK_MIN", 0)), int(variables.get("SLURM_ARRAY_TASK_STEP", 1))
        last = int(variables.get("SLURM_ARRAY_TASK_MAX", first + (count - 1) * step))
    except (KeyError, ValueError) as error:
        raise UsageError(f"--part auto cannot read Slurm's variables ({error}). Pass --part I/N.") from None
    gapless = last == first + (count - 1) * step
    if (earlier := read_started(output)) and count < earlier.parts:
        ids = range(earlier.first_id, earlier.first_id + earlier.parts * earlier.id_step, earlier.id_step)
        missing = [ids[number] for number in parts_to_rerun(output, earlier.parts)]
        # 0-3 after 0-7 may also mean all the work in four parts. It does if it leaves out a part that is missing.
        anew = count > 1 and gapless and (first, step) == (ids.start, ids.step) and max(missing, default=0) > last
        if missing and not anew and all(number in ids for number in (first, task, last)):
            say(f"Task {task} of the unfinished array runs again as part {ids.index(task)}/{earlier.parts}")
            return Part(ids.index(task), earlier.parts, ids.start, ids.step)
    if not gapless:
        raise UsageError(
            "--part auto needs a Slurm array without gaps, such as --array=0-7, or some tasks of an unfinished array "
            f"in {files.display(output)}.\nSubmit the whole array, which keeps what is finished, or pass --part I/N."
        )
    if count == 1:
        say(f"Task {task} is alone and belongs to no unfinished array, so it builds all that is missing")
    return Part((task - first) // step, count, first, step)


def _from_kubernetes() -> str:
    variables = os.environ
    if "JOB_COMPLETION_INDEX" in variables:
        total = variables.get("JOB_COMPLETIONS") or variables.get("JOB_COMPLETION_COUNT")
        if not total:
            raise UsageError(
                "--part auto found JOB_COMPLETION_INDEX, but Kubernetes does not tell a pod how many there are.\n"
                "Set JOB_COMPLETIONS to the Job's completions, or pass --part $(JOB_COMPLETION_INDEX)/N."
            )
        return f"{variables['JOB_COMPLETION_INDEX']}/{total}"
    raise UsageError(
        "--part auto found neither SLURM_ARRAY_TASK_ID nor JOB_COMPLETION_INDEX.\n"
        "Run it in a Slurm array or an Indexed Job, or pass --part I/N."
    )


def building_order(plan: Plan) -> list[int]:
    """The numbers of all tasks, sorted by how early a follower needs each."""
    recipe, rows = plan.settings.recipe, plan.settings.recipe.rows
    listings = {recipe.sources[source].name: (plan.listing(source), tasks) for source, tasks in plan.sources.items()}
    weights = {source.name: source.weight for source in recipe.sources if source.weight is not None}
    stored = {name: int(listing.sizes.sum()) for name, (listing, _) in listings.items()}
    shares = shares_of(stored, [weights, *(stage.weights for stage in rows.stages)])
    needed_after, first = np.full(len(plan.tasks), np.inf), FIRST_WINDOW_UNITS * recipe.unit_size
    for name, (listing, tasks) in listings.items():
        train, validation = (listing.sizes * (listing.splits & bit > 0) for bit in SPLIT_BITS.values())
        if name in shares:
            key = (rows.seed, name) if rows.shuffle else None
            order = first_pass(train, block := block_size(rows.seq_len, rows.shuffle_window, rows.packing), key)
            # A block is needed whole, as soon as its first task is.
            begins = np.diff(np.searchsorted(block_edges(train, block), order, "right"), prepend=-1) != 0
            before = np.maximum.accumulate((np.cumsum(train[order]) - train[order]) * begins)
            needed_after[tasks.start + order] = before / shares[name]
        sample = tasks.start + first_pass(validation, recipe.unit_size, (0, name))[:VALIDATION_WINDOW_UNITS]
        needed_after[sample] = np.minimum(needed_after[sample], first + recipe.unit_size)
    # Hopping between files would fetch a Parquet footer anew for every task. So ranges of files go in stretches that
    # double as a follower's first windows do, and in input order within each.
    ranged = np.array([not task.ranges[0].whole for task in plan.tasks], bool)
    needed_after[ranged] = first * (2 ** np.floor(np.log2(needed_after[ranged] / first + 1)) - 1)
    return list(np.argsort(needed_after, kind="stable").tolist())


def first_pass(stored: Ints, block: int, key: tuple[int, str] | None) -> Ints:
    """The tasks that have a size, as the first pass comes to them."""
    edges = block_edges(stored, block)
    blocks = np.arange(len(edges) - 1)
    if key:
        blocks = spread(len(blocks), np.arange(turns_for(len(blocks))), *key, 0)
        blocks = blocks[blocks != NOBODY]
    order = ranges(edges[blocks], np.diff(edges)[blocks])
    return order[stored[order] > 0]
