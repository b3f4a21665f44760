"""What a build tells its readers: an outline before it starts, and in the end a manifest and the files it lists."""

import json
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.borrowing import borrowed_entry
from prebake.builder.dropping import borrowed_without_copies, settle_drops
from prebake.builder.holding_out import remember_rules
from prebake.builder.indexing import index_of, indexed
from prebake.builder.keeping import check_kept
from prebake.builder.plan import BuildSettings, Plan
from prebake.builder.queue import TaskQueue
from prebake.builder.receipts import Receipts
from prebake.builder.rejects import (
    KnownLines,
    check_bad_records,
    count_records,
    known_lines,
    nothing_usable,
    reject_lines,
    total,
    with_lines_counted,
)
from prebake.builder.schedule import WHOLE, Part
from prebake.dedupe.held_out import in_batches
from prebake.errors import StorageError
from prebake.messages import BAD_RECORD, UNFORESEEN, UNUSED
from prebake.recipe.held_out import reads_validation_paths
from prebake.recipe.schema import Source
from prebake.records.recognition import is_fine_tuning
from prebake.store.columns import count_values, summed
from prebake.store.companion import write_origins
from prebake.store.folder import REJECTS, TOKENIZERS, Folder
from prebake.store.manifest import (
    ColumnFacts,
    Manifest,
    NewerFormat,
    SourceEntry,
    TokenizerEntry,
    faulty_tokenizer_files,
    read_manifest,
)
from prebake.store.outline import BuiltUnit, Outline, SourceOutline, outline_path
from prebake.store.unfinished import Started, mark_build_begun, mark_started, read_started
from prebake.tokenizer.spec import TokenizerSpec

NOT_STORED = "<not stored"  # begins each value of transform_args in a recorded recipe
_TURN_SECONDS = 2.0


def assemble(plan: Plan, results: list[list[BuiltUnit]], queue: TaskQueue) -> Manifest:
    """Write all that the manifest refers to besides the shards, given the units of every task."""
    folder, settings, tasks = queue.builder.folder, plan.settings, plan.tasks
    recipe, known, receipts = settings.recipe, known_lines(tasks, results), queue.builder.receipts
    by_source: list[list[BuiltUnit]] = [[] for _ in recipe.sources]
    for task, units in zip(tasks, results, strict=True):
        by_source[task.source] += units
    _list_rejects(folder, recipe.sources, by_source, known)
    joined: dict[int, list[BuiltUnit]] = {}  # by source, with the units of its validation_paths
    for number, (source, units) in enumerate(zip(recipe.sources, by_source, strict=True)):
        skips = total(unit.skips for unit in units)
        may_be_empty = source.prepared or (source.train == 0 and UNUSED in skips)
        if not (may_be_empty or any(unit.has_documents for unit in units)):
            raise nothing_usable(source, skips)
        check_bad_records(source, count_records(units), recipe.max_bad_records, folder.join(REJECTS))
        joined.setdefault(number - reads_validation_paths(recipe.sources, number), []).extend(units)
    entries = [
        borrowed_entry(recipe.sources[number], folder)
        if recipe.sources[number].prepared
        else replace(_source_entry(number, units, queue, known), index=index_of(plan, number, results, receipts))
        for number, units in joined.items()
    ]
    unplanned = () if settings.held_out.complete else chain.from_iterable(results)
    unforeseen = {unit.shard.path for unit in unplanned if unit.notes.keys() & UNFORESEEN}
    entries = [_with_values(entry, queue) for entry in settle_drops(entries, unforeseen, queue)]
    entries = [indexed(entry, folder, recipe.rows, settings.test_sets, queue.on_workers) for entry in entries]
    tokenizer = store_tokenizer(folder.url, settings.tokenizer)
    return Manifest(tokenizer=tokenizer, rows=recipe.rows, recipe=recorded_recipe(settings), sources=entries)


def tokenizer_entry(spec: TokenizerSpec) -> TokenizerEntry:
    return TokenizerEntry(
        name=files.redact(spec.name),
        folder=f"{TOKENIZERS}/{spec.key_with_processor}",
        files={name: identity.checksum_of(data) for name, data in spec.stored_files.items()},
        vocab_size=spec.vocab_size,
        end_id=spec.end_id,
        pad_id=spec.pad_id,
        leaky_model=spec.leaky_model,
    )


def store_tokenizer(output: str, spec: TokenizerSpec) -> TokenizerEntry:
    """Write those of the tokenizer's files that the output lacks or holds damaged."""
    entry = tokenizer_entry(spec)
    for name in faulty_tokenizer_files(output, entry):
        files.write(files.join(output, entry.folder, name), [spec.stored_files[name]])
    return entry


def holds_another_recipe(output: str, settings: BuildSettings) -> bool:
    """Whether a folder holds a dataset that was prepared with other settings. Its inputs may have changed since."""
    try:
        stored = read_manifest(output).recipe
    except StorageError as error:
        return isinstance(error, NewerFormat)
    own = recorded_recipe(settings)
    return any(stored.get(key) != own.get(key) for key in {*stored, *own} - {"keys", "engine", "folder"})


def _list_rejects(
    folder: Folder, sources: Sequence[Source], by_source: list[list[BuiltUnit]], known: KnownLines
) -> None:
    if any(BAD_RECORD in unit.skips for units in by_source for unit in units):
        pairs = zip(sources, by_source, strict=True)
        lines = (line for source, units in pairs for line in reject_lines(folder, source.name, units, known))
        files.write(folder.join(REJECTS), lines)
    else:
        files.remove(folder.join(REJECTS))


def _source_entry(number: int, units: list[BuiltUnit], queue: TaskQueue, known: KnownLines) -> SourceEntry:
    folder, recipe = queue.builder.folder, queue.builder.settings.recipe
    source, skips = recipe.sources[number], total(unit.skips for unit in units)
    filled = [unit for unit in units if unit.has_documents]
    warnings = list(queue.builder.settings.warnings.get(source.name, ()))
    if source.validation and not any(unit.shard.validation.documents for unit in filled):
        warnings.append(
            f'Source "{source.name}" has too few documents for a validation share of {source.validation}: none is held '
            "out. Raise the share, or divide the source into more documents. If they have few different prompts, set "
            "validation_by: tokens."
        )
    types: dict[str, Any] = {}
    check_kept(source, units, types, complete=bool(filled))
    return SourceEntry(
        validation_by=source.validation_by or "",
        columns={name: ColumnFacts(kind) for name, kind in types.items()},
        name=source.name,
        kind=source.kind or "text",
        fine_tuning=is_fine_tuning(source),
        weight=source.weight,
        skips=skips,
        notes=total(unit.notes for unit in units),
        records=sum(unit.records for unit in units),
        shards=[unit.shard for unit in filled],
        unit_size=recipe.unit_size,
        warnings=warnings,
        origins=write_origins(folder, ([with_lines_counted(place, known) for place in unit.places] for unit in filled)),
    )


def _with_values(entry: SourceEntry, queue: TaskQueue) -> SourceEntry:
    """The entry with all facts of its kept columns. Its shards must have their final drop lists."""
    if not entry.columns:
        return entry
    found = list(in_batches(queue.builder.folder, queue.on_workers, count_values, entry.shards, list(entry.columns)))
    columns = {}
    for name, facts in entry.columns.items():
        values, digest = summed(some[name].tokens for some in found), sum(some[name].digest for some in found)
        columns[name] = replace(facts, values=dict(values or {}), digest=f"{digest:x}")
    return replace(entry, columns=columns)


def recorded_recipe(settings: BuildSettings) -> dict[str, Any]:
    """The recipe as the manifest keeps it, for `verify --retokenize` and for people."""
    recipe = json.loads(files.without_secrets(json.dumps(identity.stated(settings.recipe))))
    for source in recipe["sources"]:
        if (arguments := source["transform_args"]) and source["transform"] not in identity.OWN_TRANSFORM_KEYS:
            # Any of them may be a password. The digits tell one recipe from another, and are too few to find it by.
            hidden = f"{NOT_STORED}: {identity.key_of(identity.unsigned(arguments))[:4]}>"
            source["transform_args"] = dict.fromkeys(arguments, hidden)
    if not any(settings.transforms):
        recipe.pop("folder", None)
    return {**recipe, "keys": settings.source_keys}


def outline_of(output: str, plan: Plan) -> Outline:
    settings, receipts, sources = plan.settings, Receipts(Folder(output), plan.settings), []
    for number, tasks in plan.sources.items():
        source, listing = settings.recipe.sources[number], plan.listing(number)
        sources.append(
            SourceOutline(
                name=source.name,
                kind=source.kind or "text",
                fine_tuning=is_fine_tuning(source),
                first_task=tasks.start,
                keep=list(source.keep),
                validation_by=source.validation_by or "",
                receipts=[receipts.name(plan.tasks[task]) for task in tasks],
                **{name: column.tolist() for name, column in listing._asdict().items()},
            )
        )
    return Outline(
        recipe=recorded_recipe(settings),
        tokenizer=tokenizer_entry(settings.tokenizer),
        test_sets=settings.test_sets,
        sources=sources,
        borrowed=borrowed_without_copies(settings, output),
        knows_held_out=settings.held_out.complete,
        refusal=settings.held_out.refusal,
    )


def publish_outline(output: str, plan: Plan, part: Part) -> None:
    """Write the tokenizer, the outline and the mark of a started run, unless another part has."""
    data = identity.canonical(outline_of(output, plan))
    started = Started(plan.key, part.of, part.first_id, part.id_step, identity.checksum_of(data))
    path = files.join(output, outline_path(started.outline))
    # A bucket may allow one write a second to a name. So the lower parts go first, and the others find it done.
    turn = time.monotonic() + (_TURN_SECONDS * part.number.bit_length() if files.is_remote(output) else 0)
    while read_started(output) != started or not files.exists(path):
        if time.monotonic() >= turn:
            store_tokenizer(output, plan.settings.tokenizer)
            remember_rules(output, plan.settings.recipe)
            files.write(path, [data])
            mark_started(output, started)
            break
        time.sleep(0.5)
    mark_build_begun(output)


def confirm_outline(output: str, plan: Plan) -> None:
    """Tell the followers of a build that had nothing to do that they may read. Another recipe's outline is replaced."""
    redone = Plan(plan.settings.with_reference_engine(), plan.tasks)
    if (started := read_started(output)) and started.plan in (plan.key, redone.key):
        mark_build_begun(output)
    else:
        publish_outline(output, plan, WHOLE)
