"""`prepare`, from a recipe to a manifest, and its closing summary."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from prebake import files
from prebake.builder.claims import HelpersClaims, LeadersClaims, claimed_together
from prebake.builder.inputs import Inputs, find_inputs
from prebake.builder.once import LeaseLost, beating, run_once
from prebake.builder.output import Finished, can_write, find_finished, publish, remove_temporary_files, reserve
from prebake.builder.plan import Plan, announce, make_plan
from prebake.builder.progress import say
from prebake.builder.publish import assemble, confirm_outline, holds_another_recipe, publish_outline
from prebake.builder.queue import TaskQueue, check_executor
from prebake.builder.receipts import Receipts
from prebake.builder.rejects import Rejected, total
from prebake.builder.schedule import WHOLE, Part, building_order, share_of
from prebake.builder.unit import UnitBuilder
from prebake.errors import PrebakeError
from prebake.messages import BAD_RECORD, UNFORESEEN, by_reason
from prebake.recipe.schema import Recipe
from prebake.recipe.values import format_size
from prebake.runtime.lease import Lease
from prebake.store.folder import REJECTS, Folder
from prebake.store.manifest import Manifest, version_of
from prebake.store.outline import BuiltUnit
from prebake.store.packing import is_worth_sharing, sharing_advice
from prebake.store.unfinished import build_name, forget_parts, has_begun, mark_part_done, missing_parts
from prebake.store.versions import earlier_versions, unused_files, used_paths


@dataclass(frozen=True)
class Outcome:
    """What one call of `prepare` has done."""

    manifest: Manifest | None  # None from a part that was not the last
    shards_built: int
    shards_reused: int
    engine: str
    unchanged: bool = False  # nothing was left for this process to do
    shown: Sequence[str] = ()  # the warnings that this process gave before it built


def prepare(
    recipe: Recipe, output: str, *, workers: int | None = None, executor: str = "local", part: Part | None = None
) -> Outcome:
    """Make `output` the finished dataset of this recipe, or with `part` build one share of it."""
    check_executor(executor, workers)
    inputs = find_inputs(recipe, output=output)

    shown: list[str] = []

    def planned() -> Plan:
        plan = make_plan(inputs)
        announce(inputs, plan)
        shown.extend(warning for some in plan.settings.warnings.values() for warning in some)
        return plan

    outcome = Build(inputs, planned, output, executor, workers, part).run()
    if outcome.unchanged and build_name() and not has_begun(output, build_name()) and can_write(output):
        confirm_outline(output, make_plan(inputs))
    return replace(outcome, shown=shown)


@dataclass
class Build:
    """One process's share in making a folder a finished dataset."""

    inputs: Inputs
    planned: Callable[[], Plan]  # called only by a process that builds
    output: str
    executor: str
    workers: int | None
    part: Part | None = None
    keep_other: bool = False  # leave the dataset of another recipe in place, and return no manifest
    _written: set[str] = field(default_factory=set)  # the shards that this process has built

    def run(self) -> Outcome:
        """Build here, help or wait for another process that does, or find that all is done."""
        if found := self._finished() or self._finished_by_an_earlier_release():
            if found.current:
                return _unchanged(found)
            if not can_write(self.output):
                logging.getLogger("prebake").warning(
                    f"{files.display(self.output)} was prepared by an earlier release and cannot be written to, so it "
                    "is used as it is. Where it can be written to, prepare adds origins and corrects known faults."
                )
                return _unchanged(found)
        reserve(self.output)
        if self.part or files.is_remote(self.output):
            return self._build(None)
        return run_once(self.output, self.inputs.stamp, self._done_by_another, self._build, self._assist)

    @cached_property
    def _plan(self) -> Plan:
        return self.planned()

    @cached_property
    def _order(self) -> list[int]:
        return building_order(self._plan)

    @cached_property
    def _together(self) -> dict[int, int]:
        return claimed_together(self._plan.tasks, self._order)

    def _finished(self) -> Finished | None:
        return find_finished(self.output, self.inputs.stamp, self.inputs.tokenizer.processor)

    def _finished_by_an_earlier_release(self) -> Finished | None:
        from prebake.migrations.stamps import former_stamp

        found = find_finished(self.output, former_stamp(self.inputs), self.inputs.tokenizer.processor)
        return found and found._replace(current=False)

    def _done_by_another(self) -> Outcome | None:
        found = self._finished()
        return _unchanged(found) if found and found.current else None

    def _assist(self, leader: Lease) -> bool:
        """Build tasks for the machine that leads. False if there may be more to do later."""
        try:
            claims = HelpersClaims(self.output, self._plan.key, lambda: not leader.is_free(), self._together)
            if not claims.is_open():
                return False
            with claims, self._queue() as queue:
                if built := queue.assist(self._plan.tasks, self._order, claims):
                    say(f"Helped another machine with {built:,} of the shards in {files.display(self.output)}")
            return claims.exhausted
        except Rejected:
            return True  # the leader takes that task over, and tells every process of the record
        except PrebakeError as error:
            logging.getLogger("prebake").warning(f"This machine leaves the build to the others: {error}")
            return True

    def _queue(self) -> TaskQueue:
        return TaskQueue(UnitBuilder(self._plan.settings, self.output), self.executor, self.workers, self.inputs.files)

    def _build(self, lease: Lease | None) -> Outcome:
        if self.keep_other and holds_another_recipe(self.output, self._plan.settings):
            return self._outcome(None, [])
        part = self.part or WHOLE
        with beating(self.output, part.number, part.of, lease):
            return self._build_and_publish(self._plan, lease)

    def _build_and_publish(self, plan: Plan, lease: Lease | None) -> Outcome:
        publish_outline(self.output, plan, self.part or WHOLE)
        order = self._order
        with self._queue() as queue:
            if self.part:
                share = {number: place for place, number in enumerate(share_of(plan.tasks, self.part))}
                own = queue.build([plan.tasks[n] for n in share], order=[share[n] for n in order if n in share])
                outcome = self._outcome(None, own)
                mark_part_done(self.output, plan.key, self.part.number, self.part.of)
                # Each part looks after it has written, so of two that end at once at least one sees that all is done.
                # Receipts tell that across runs with other N, and the marks where each machine sees other stamps.
                covered = Receipts(Folder(self.output), plan.settings).cover(plan.tasks)
                if not covered and missing_parts(self.output, plan.key, self.part.of):
                    return outcome
            with LeadersClaims(self.output, plan.key, self._together) if lease else nullcontext() as claims:
                results = queue.build(plan.tasks, order=order, claims=claims)
            if queue.builder.settings is not plan.settings:  # the reference engine's receipts have other names
                publish_outline(self.output, Plan(queue.builder.settings, plan.tasks), self.part or WHOLE)
            manifest = assemble(Plan(queue.builder.settings, plan.tasks), results, queue)
        if lease:
            if lease.lost:
                raise LeaseLost
            remove_temporary_files(self.output)
        outcome = self._outcome(manifest, results)
        publish(self.output, manifest, self.inputs.stamp, outcome.engine)
        forget_parts(self.output)
        return outcome

    def _outcome(self, manifest: Manifest | None, results: list[list[BuiltUnit]]) -> Outcome:
        units = [unit for units in results for unit in units]
        self._written.update(unit.shard.path for unit in units if not unit.reused)
        built = sum(unit.shard.path in self._written for unit in units)
        engine = ", ".join(sorted({unit.engine for unit in units if unit.engine})) or "none (all shards were reused)"
        return Outcome(manifest, built, len(units) - built, engine)


def _unchanged(found: Finished) -> Outcome:
    shards = sum(len(source.shards) for source in found.manifest.sources)
    return Outcome(found.manifest, 0, shards, found.engine, unchanged=True)


def run_facts(outcome: Outcome) -> dict[str, Any]:
    return {
        "finished": outcome.manifest is not None,
        "version": outcome.manifest and version_of(outcome.manifest),
        "shards_built": outcome.shards_built,
        "shards_reused": outcome.shards_reused,
        "engine": outcome.engine,
    }


def summarize(outcome: Outcome, output: str) -> str:
    shards = f"{outcome.shards_built:,} built, {outcome.shards_reused:,} reused"
    if outcome.manifest is None:
        return f"This part is done (shards: {shards}). {files.display(output)} opens once all parts are."
    sources = outcome.manifest.sources
    train, held_out = ([source.totals[split].kept for source in sources] for split in ("train", "validation"))
    tokens, trained = sum(counts.tokens for counts in train), sum(counts.trained_tokens for counts in train)
    skips = total(source.skips for source in sources)
    notes = {note: count for note, count in total(source.notes for source in sources).items() if note not in UNFORESEEN}
    settings = outcome.manifest.rows
    packed = [source.totals["train"].packed for source in sources]
    cut, dropped = (sum(counts.get(f"{way}_documents", 0) for counts in packed) for way in ("cut", "dropped"))
    held_out_documents, held_out_tokens = sum(c.documents for c in held_out), sum(c.tokens for c in held_out)
    too_long = f"{cut:,} cut and {dropped:,} dropped, at a seq_len of {settings.seq_len:,}"
    shareable, in_rows = (sum(counts.get(key, 0) for counts in packed) for key in ("shareable_tokens", "tokens"))
    lines = {
        "documents": f"{sum(counts.documents for counts in train):,}",
        "tokens": f"{tokens:,}" + (f" ({trained:,} trained)" if trained != tokens else ""),
        "validation": f"{held_out_documents:,} documents, {held_out_tokens:,} tokens" if held_out_documents else "",
        "skipped": by_reason(skips) or "none",
        "too long": too_long if cut or dropped else "",
        "prefixes": sharing_advice(shareable, in_rows) if is_worth_sharing(shareable, in_rows) else "",
        "rejects": f"listed in {files.display(files.join(output, REJECTS))}" if BAD_RECORD in skips else "",
        "repeats": _repeats(outcome.manifest),
        "noted": by_reason(notes),
        "shards": shards,
        "engine": outcome.engine,
        "version": version_of(outcome.manifest),
        "unused": _unused(outcome.manifest, output),
    }
    title = f"{files.display(output)} is {'up to date' if outcome.unchanged else 'ready'}"
    return "\n".join([title, *(f"  {name:<11}{value}" for name, value in lines.items() if value)])


def _repeats(manifest: Manifest) -> str:
    if not (counted := [source.repeats for source in manifest.sources if source.repeats]):
        return ""
    about = "about " * any(repeats.estimated for repeats in counted)
    return f"{about}{sum(each.duplicates for each in counted):,} duplicates"


def _unused(manifest: Manifest, output: str) -> str:
    if not (count := len(set(earlier_versions(output)) - {version_of(manifest)})):
        return ""
    size = format_size(sum(file.size for file in unused_files(output, used_paths(output, [manifest]))))
    versions = "an earlier version" if count == 1 else f"{count:,} earlier versions"
    return f"{size}, kept for {versions}; see prebake clean {files.display(output)} --old-versions --dry-run"
