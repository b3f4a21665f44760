"""From inputs to tasks: what each source holds, and the pieces that it is built in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from prebake import encoding, sources
from prebake.errors import BadRecord, DataError
from prebake.files import display, redact
from prebake.pipeline.inputs import BUILD_VERSION, Inputs
from prebake.pipeline.progress import say
from prebake.pipeline.rejects import Rejected, explain, place_of
from prebake.recipe.schema import Recipe, Source
from prebake.store.hashing import key_of
from prebake.store.shard import Reject

_NOT_TOKENIZING = ("name", "weight", "paths", "dataset", "config", "split", "revision", "limit")
_SAMPLE_RECORDS = 1000  # at most: recognition takes a few, unless a transform drops them
_SAMPLE_UNIT_SIZE = 256 * 1024


@dataclass(frozen=True)
class Job:
    """All that a worker needs besides its tasks."""

    recipe: Recipe  # with the kind and the columns of every source filled in
    tokenizer: encoding.TokenizerSpec
    transforms: list[encoding.TransformCode | None]
    keys: list[str]  # for each source, the hash of all that decides how a record becomes a document


class Work(NamedTuple):
    source: int
    task: sources.Task
    units: int | None = None  # only so many, from the task's start


@dataclass(frozen=True)
class Plan:
    job: Job
    work: list[Work]  # in input order

    @cached_property
    def key(self) -> str:
        """Stands for the tasks and their settings on any machine: it holds no stamp."""
        pieces = (piece for work in self.work for piece in work.task.pieces)
        return key_of(self.job.keys, [(redact(piece.file.url), piece.start, piece.stop) for piece in pieces])


def make_plan(inputs: Inputs) -> Plan:
    recipe = inputs.recipe
    recognised, keys = [], []
    work: list[Work] = []
    for number, (source, code) in enumerate(zip(recipe.sources, inputs.transforms, strict=True)):
        tasks = sources.plan_tasks(inputs.files[number], source, recipe.unit_size)
        source = _recognise(source, tasks, inputs.tokenizer, code)
        recognised.append(source)
        keys.append(key_of(BUILD_VERSION, recipe.engine, settings_key(source, inputs.tokenizer, code)))
        work += (Work(number, task) for task in tasks)
    return Plan(Job(replace(recipe, sources=tuple(recognised)), inputs.tokenizer, inputs.transforms, keys), work)


def first_units(source: Source, tasks: list[sources.Task]) -> Iterator[sources.Unit]:
    """A source from its start, in units small enough to look at."""
    for task in tasks:
        yield from sources.read_units(task, source, encoding.needed_columns(source), _SAMPLE_UNIT_SIZE)


def settings_key(source: Source, tokenizer: encoding.TokenizerSpec, code: encoding.TransformCode | None) -> str:
    """Stands for how a source's records become documents, wherever they lie."""
    settings = {name: value for name, value in source.chosen().items() if name not in _NOT_TOKENIZING}
    return key_of(tokenizer.key, code and code.key, settings)


def announce(inputs: Inputs, plan: Plan) -> None:
    """Print what was recognised rather than named."""
    for written, source in zip(inputs.recipe.sources, plan.job.recipe.sources, strict=True):
        if written != source:
            say(f'Source "{source.name}": {encoding.describe(source)}')


def _recognise(
    source: Source, tasks: list[sources.Task], tokenizer: encoding.TokenizerSpec, code: encoding.TransformCode | None
) -> Source:
    first_bad: list[Rejected] = []

    def good_records() -> Iterator[tuple[sources.Origin, int, dict[str, Any]]]:
        for unit in first_units(source, tasks):
            for origin, number, record in unit.records():
                if not isinstance(record, BadRecord):
                    yield unit.origins[origin], number, record
                elif not first_bad:
                    first_bad.append(Rejected(unit.origins[origin], Reject(0, number, record.cause, record.way_out)))

    sample = islice(good_records(), _SAMPLE_RECORDS)
    first = next(sample, None)
    if first is None and first_bad:
        raise DataError(explain(first_bad[0], offer_skip=False))
    if first is None:
        raise DataError(f'Source "{source.name}" is empty: no record in {where(source)}.\nCheck its paths.')
    try:
        return encoding.recognise(source, (record for _, _, record in chain([first], sample)), tokenizer, code)
    except BadRecord as bad:
        origin, number, _ = first
        raise DataError(f"{place_of(origin, number)}: {bad.cause}.\n{bad.way_out}.") from None


def where(source: Source) -> str:
    more = f" and {len(source.paths) - 3} more" if len(source.paths) > 3 else ""
    return source.dataset or ", ".join(map(display, source.paths[:3])) + more
