"""From inputs to tasks: what each source holds, and the pieces that it is built in."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from prebake import identity, readers
from prebake.builder.exported import as_exported
from prebake.builder.holding_out import ReadFirst, Sample, read_first
from prebake.builder.images import plan_images
from prebake.builder.inputs import Inputs
from prebake.builder.keeping import text_columns
from prebake.builder.progress import say
from prebake.builder.rejects import explain_record, where
from prebake.builder.screening import read_screen
from prebake.builder.watching import Changes
from prebake.dedupe.screen import Screen
from prebake.errors import BadRecord, DataError, UsageError
from prebake.files import FileInfo
from prebake.places import Place
from prebake.readers import Task
from prebake.readers.converted import partial_split_warnings
from prebake.readers.names import base_name
from prebake.readers.unit import Columns
from prebake.recipe.held_out import RULES, read_alike, reads_validation_paths
from prebake.recipe.schema import Recipe, Source, refuse_mixed
from prebake.recipe.values import format_size
from prebake.recipe.where import OWN_COLUMNS
from prebake.records import columns
from prebake.records.kinds import kind_of
from prebake.records.recognition import describe, needed_columns, recognise
from prebake.records.transform.code import TransformCode
from prebake.records.transform.running import Skip, Transform
from prebake.store.index import Listing, splits_of
from prebake.tokenizer.spec import TokenizerSpec

_SAMPLE_RECORDS = 1000  # at most: recognition takes a few, unless a transform drops them
_SAMPLE_UNIT_SIZE = 256 * 1024
_TRIED_RECORDS = 100


@dataclass(frozen=True)
class BuildSettings:
    """All that a worker needs besides its tasks. Each list has an entry for every source."""

    recipe: Recipe  # with the kind and the columns of every source filled in
    tokenizer: TokenizerSpec
    transforms: list[TransformCode | None]
    screen: Screen | None = None  # the items of the recipe's test sets
    input_size: int | None = None  # stored bytes; it decides how the work is done, and never its result

    warnings: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # about each source, by its name

    changes: Changes = dataclasses.field(default_factory=Changes)
    text_columns: tuple[tuple[str, ...], ...] = ()  # the kept ones whose cells of CSV stay strings
    held_out: ReadFirst = dataclasses.field(default_factory=ReadFirst)

    @cached_property
    def settings_keys(self) -> list[str]:
        text, images = self.tokenizer.key, self.tokenizer.key_with_processor
        pairs = zip(self.recipe.sources, self.transforms, strict=True)
        return [identity.settings_key(s, images if s.images else text, code.key if code else None) for s, code in pairs]

    @cached_property
    def source_keys(self) -> list[str]:
        return [identity.source_key(key, self.recipe.engine) for key in self.settings_keys]

    @cached_property
    def reuse_keys(self) -> list[str]:
        changed = self.changes.transforms
        keys = zip(self.source_keys, self.transforms, strict=True)
        watched = [identity.key_of(key, changed) if code and changed else key for key, code in keys]
        pairs = zip(watched, self.recipe.sources, strict=True)
        return [identity.reuse_key(identity.key_of(key, s.guessed), kind_of(s).revision, s.id) for key, s in pairs]

    @cached_property
    def receipt_keys(self) -> list[str]:
        """Test sets, validation files, kept columns and images bear on receipts, while shards and companions stay."""
        keys = [identity.key_of(key, self.screen.reuse_key) if self.screen else key for key in self.reuse_keys]
        held_out = [*map(self.task_key, self.held_out.tasks), *(shard.checksum for shard in self.held_out.shards)]
        for number, source in enumerate(self.recipe.sources):
            if held_out and source.validation < 1:
                keys[number] = identity.key_of(keys[number], identity.key_of(held_out))
            if source.keep:
                keys[number] = identity.key_of(keys[number], source.keep, self.text_columns[number])
        return [
            identity.key_of(key, self.changes.images, identity.unsigned(source.image_folder)) if source.images else key
            for key, source in zip(keys, self.recipe.sources, strict=True)
        ]

    def task_key(self, task: Task) -> str:
        """Stands for the documents of a task."""
        spans = [(readers.portable(span.file), span.start, span.stop) for span in task.ranges]
        changed = self.changes.images if self.recipe.sources[task.source].images else ""
        return identity.receipt_key(self.reuse_keys[task.source], self.recipe.unit_size, (spans, task.limit, changed))

    @property
    def test_sets(self) -> str:
        return self.screen.key if self.screen else ""

    def with_reference_engine(self) -> "BuildSettings":
        return dataclasses.replace(self, recipe=replace(self.recipe, engine="reference"))


@dataclass(frozen=True)
class Plan:
    """All the work of a build. It is the same on every machine that sees the same files."""

    settings: BuildSettings
    tasks: list[Task]  # in input order

    @cached_property
    def key(self) -> str:
        spans = ((span.file.url, span.start, span.stop) for task in self.tasks for span in task.ranges)
        return identity.plan_key([*self.settings.source_keys, self.settings.test_sets], spans)

    @cached_property
    def sources(self) -> dict[int, range]:
        """The numbers of each source's tasks, with those of its validation_paths."""
        sources = self.settings.recipe.sources
        edges = np.searchsorted([task.source for task in self.tasks], np.arange(len(sources) + 1)).tolist()
        own = [number for number in range(len(sources)) if not reads_validation_paths(sources, number)]
        return {number: range(edges[number], edges[after]) for number, after in pairwise([*own, len(sources)])}

    def listing(self, source: int) -> Listing:
        tasks, recipe = [self.tasks[number] for number in self.sources[source]], self.settings.recipe
        splits = [splits_of(each.train, each.validation) for each in recipe.sources]

        @lru_cache(1)  # a large file has many tasks
        def key(source: int, limit: int | None, *files: FileInfo) -> int:
            named = [(base_name(file.url), file.size) for file in files]
            return identity.task_key(self.settings.settings_keys[source], (named, limit, recipe.unit_size))

        keys = [key(t.source, t.limit, *[span.file for span in t.ranges]) + t.ranges[0].start for t in tasks]

        return Listing(
            np.array([task.size * task.scale for task in tasks], np.int64),
            np.array([splits[task.source] for task in tasks], np.uint8),
            np.array(keys, np.int64),
        )

    def tasks_of(self, source: int) -> list[Task]:
        return [task for task in self.tasks if task.source == source]


def make_plan(inputs: Inputs) -> Plan:
    """Cut the files into tasks, and recognise each source's kind from its first records."""
    recipe = inputs.recipe
    recognised: list[Source] = []
    tasks: list[Task] = []
    as_text: list[tuple[str, ...]] = [()] * len(recipe.sources)
    warnings: dict[str, list[str]] = {}
    samples: dict[int, Sample] = {}
    for number, (source, code) in enumerate(zip(recipe.sources, inputs.transforms, strict=True)):
        if source.prepared:  # it has no tasks
            recognised.append(source)
            continue
        if always := next((name for name in source.keep if name in OWN_COLUMNS), None):
            raise UsageError(
                f'Source "{source.name}" keeps "{always}", which is always there as a count of prebake\'s own.\n'
                "Take it out of keep. To keep a column of that name, give it another in a transform."
            )
        if reads_validation_paths(recipe.sources, number):
            source = read_alike(source, recipe.sources[number - 1], recognised[-1])
        own = readers.plan_tasks(inputs.files[number], source, recipe.unit_size, number, inputs.tokenizer.end_id)
        warned: list[str] = []
        source, own = plan_images(inputs, number, source, own, warned.append)
        units = first_units(source, own)
        first = list(islice(units, 1))
        found, layout = _recognise(source, chain(first, units), inputs.tokenizer, code, warned.append)
        recognised.append(as_exported(source, found, inputs.files[number], inputs.tokenizer))
        told = [*recipe.warnings.get(source.name, ()), *(f'Source "{source.name}": {warning}' for warning in warned)]
        warnings.setdefault(source.name, told).extend(partial_split_warnings(source.name, inputs.files[number]))
        alike = reads_validation_paths(recipe.sources, number)
        as_text[number] = as_text[number - 1] if alike else text_columns(first[0], source.keep)
        several = code and source.validation_by in RULES and _gives_several(source, first[0], inputs.tokenizer, code)
        samples[number] = Sample(layout, bool(several))
        tasks += own
    refuse_mixed({source.name: source.kind or "text" for source in recognised})
    recipe, size = replace(recipe, sources=tuple(recognised)), sum(task.size * task.scale for task in tasks)
    # Without images a dataset is the same whether or not its model can see.
    tokenizer = inputs.tokenizer if any(s.images for s in recognised) else replace(inputs.tokenizer, processor=b"")
    screen = read_screen(recipe.decontaminate, inputs.test_files)
    settings = recipe, tokenizer, inputs.transforms, screen, size, warnings, inputs.changes
    return Plan(BuildSettings(*settings, tuple(as_text), read_first(recipe, tokenizer, tasks, samples)), tasks)


def columns_to_read(source: Source) -> frozenset[str] | None:
    """The `needed_columns`, with those that `keep` and `validation_by` name or lead into."""

    def outer(*names: str) -> set[str]:
        return {columns.fold(name[:end]) for name in names for end, dot in enumerate(f"{name}.") if dot == "."}

    if not isinstance(needed := needed_columns(source), Columns):
        return needed
    rule = set() if source.validation_by in (None, *RULES) else outer(source.validation_by or "")
    wanted = Columns(needed, needed.beside | rule, needed.also)
    wanted.kept = frozenset(outer(*source.keep))
    return wanted


def first_units(source: Source, tasks: list[Task]) -> Iterator[readers.Unit]:
    """A source from its start, in units small enough to look at."""
    for task in tasks:
        yield from readers.read_units(task, source, needed_columns(source), _SAMPLE_UNIT_SIZE * task.scale)


def announce(inputs: Inputs, plan: Plan) -> None:
    """Print what was recognised rather than named, and warn of doubtful settings before the work starts."""
    pairs = zip(inputs.recipe.sources, plan.settings.recipe.sources, strict=True)
    for line in dict.fromkeys(f'Source "{found.name}": {describe(found)}' for given, found in pairs if given != found):
        say(line)
    for line in inputs.split_files:
        say(line)
    if (held_out := plan.settings.held_out).is_slow:
        say(f"A new build first reads {format_size(held_out.size)} to find the held-out documents")
    for warning in chain.from_iterable(plan.settings.warnings.values()):
        logging.getLogger("prebake").warning(warning)


def _recognise(
    source: Source,
    units: Iterable[readers.Unit],
    tokenizer: TokenizerSpec,
    code: TransformCode | None,
    warn: Callable[[str], None],
) -> tuple[Source, str | None]:
    first_bad: list[tuple[Place, int, BadRecord]] = []

    def good_records() -> Iterator[tuple[Place, int, dict[str, Any]]]:
        for unit in units:
            for place, number, record in unit.records():
                if not isinstance(record, BadRecord):
                    yield unit.places[place], number, record
                elif not first_bad:
                    first_bad.append((unit.places[place], number, record))

    sample = islice(good_records(), _SAMPLE_RECORDS)
    first = next(sample, None)
    if first is None and first_bad:
        raise DataError(explain_record(*first_bad[0]))
    if first is None:
        raise DataError(f'Source "{source.name}" is empty: no record in {where(source)}.\nCheck its paths.')
    try:
        if source.id:
            columns.required(first[2], source.id, "id")
        return recognise(source, (record for _, _, record in chain([first], sample)), tokenizer, code, warn)
    except BadRecord as bad:
        place, number, _ = first
        raise DataError(explain_record(place, number, bad)) from None


def _gives_several(source: Source, unit: readers.Unit, tokenizer: TokenizerSpec, code: TransformCode) -> bool:
    """Whether a transform makes several records of one of the first. A stream stops if it does so only later."""
    transform = Transform(code, source, tokenizer)
    for _, _, record in islice(unit.records(), _TRIED_RECORDS):
        with suppress(Skip, BadRecord):
            if not isinstance(record, BadRecord) and len(transform(record)) > 1:
                return True
    return False
