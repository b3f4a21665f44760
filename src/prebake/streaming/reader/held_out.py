"""A stream's validation rows: the held-out documents of a fixed set of units, prepared as a small dataset."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import msgspec

from prebake import files, readers
from prebake.builder.order import MOST_VALIDATION_TASKS, validation_order
from prebake.builder.plan import Plan, make_plan
from prebake.builder.prepare import Build
from prebake.errors import UsageError
from prebake.identity import canonical
from prebake.loading.dataset import dataset_of
from prebake.loading.order import RowOrder
from prebake.loading.rows import order_of
from prebake.recipe.schema import Recipe, Source
from prebake.store.folder import WORK
from prebake.streaming.reader.inputs import BuilderSupply

FOLDER = f"{WORK}/validation"
_FEWEST_UNITS = 8  # of each source; up to MOST_VALIDATION_TASKS, enough for one unit's worth of documents


def held_out_order(supply: BuilderSupply, num_rows: int | None) -> RowOrder:
    inputs, _ = supply.planned()
    chosen = holding_out(inputs.recipe)
    only_held_out = tuple(msgspec.structs.replace(inputs.recipe.sources[number], train=0.0) for number in chosen)
    rows = msgspec.structs.replace(inputs.recipe.rows, stages=())  # they also name the sources that are left out
    inputs = replace(
        inputs,
        recipe=msgspec.structs.replace(inputs.recipe, sources=only_held_out, rows=rows),
        transforms=[inputs.transforms[number] for number in chosen],
        files=[inputs.files[number] for number in chosen],
    )
    output = files.join(supply.cache, FOLDER)

    def planned() -> Plan:
        plan = make_plan(inputs)
        tasks = [task for number in range(len(chosen)) for task in _sample(plan, number)]
        record = [[(files.redact(p.file.url), p.start, p.stop, task.units) for p in task.ranges] for task in tasks]
        files.write(files.join(output, "units.json"), [canonical(record)])
        return Plan(plan.settings, tasks)

    manifest = Build(inputs, planned, output, "local", supply.workers).run().manifest
    assert manifest
    return order_of(dataset_of(output, manifest).rows("validation", num_rows=num_rows))


def holding_out(recipe: Recipe) -> list[int]:
    """The numbers of the sources that have a validation share. There must be one."""
    if not (chosen := [number for number, source in enumerate(recipe.sources) if source.validation]):
        raise UsageError("This recipe holds nothing out. Give it a share such as validation: 0.01.")
    return chosen


def sample_tasks(source: Source, count: int, extent: Callable[[int], int]) -> tuple[list[int], int]:
    """Some of a source's `count` tasks, from all over it whatever the seed, and how many units to take of each."""
    units = min(max(math.ceil(1 / source.validation), _FEWEST_UNITS), MOST_VALIDATION_TASKS)
    picked = sorted(islice(filter(extent, validation_order(count)), units))
    return picked, max(2, math.ceil(units / max(len(picked), 1)))


def _sample(plan: Plan, number: int) -> list[readers.Task]:
    source, tasks = plan.settings.recipe.sources[number], plan.tasks_of(number)
    picked, units = sample_tasks(source, len(tasks), lambda index: readers.extent(tasks[index], source))
    return [msgspec.structs.replace(tasks[index], units=units) for index in picked]
