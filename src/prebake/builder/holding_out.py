"""The rule by which each source holds records out, and what keeps copies of those records from being trained.

No train document may equal a held-out one, and a stream must know that of each document as it builds it. Where sources
have one share and hash alike, equal documents go to the same split. All other held-out documents are read first. Where
that would take too long, only the finished dataset can drop the copies, and streams are refused.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.borrowing import borrowed, lent_sources
from prebake.errors import StorageError
from prebake.messages import ENDS_ANYWHERE, FOLLOWS_RECORD
from prebake.readers import Task
from prebake.recipe.held_out import RULES, divides
from prebake.recipe.schema import JUDGED_KINDS, Recipe, Source
from prebake.records.recognition import prompt_layout
from prebake.store.folder import WORK
from prebake.store.manifest import SourceEntry, read_manifest
from prebake.store.sealed import read_json
from prebake.store.shard import Shard
from prebake.store.versions import read_version
from prebake.tokenizer.spec import TokenizerSpec

_MARK = f"{WORK}/validation_by.json"  # for a folder that has no manifest yet

_LITTLE = 16 * 2**20  # bytes of input that are read first as a precaution
_MOST = 256 * 2**20  # and where the hash cannot tell
_LENT_SHARD = 64 * 2**10  # to read a borrowed shard's hashes takes about as long as to tokenize so many bytes


def with_rules(recipe: Recipe, output: str | None) -> tuple[Recipe, list[str]]:
    """The recipe with `validation_by` in just the sources that need it, and a sentence for each that the folder set.

    A folder keeps its rules, or a rerun would train on what was held out.
    """
    is_open = any(divides(source) and not source.validation_by for source in recipe.sources)
    former = _former_rules(output) if output and is_open else {}
    # A new source follows the others, so that equal documents still share a split.
    usual = "tokens" if set(former.values()) == {"tokens"} else "prompt"
    sources, told = [], []
    for source in recipe.sources:
        rule = (source.validation_by or former.get(source.name, usual)) if divides(source) else None
        sources.append(replace(source, validation_by=rule))
        if not source.validation_by and rule not in (None, "prompt"):
            told.append(
                f'Source "{source.name}": holds records out by {rule}, as this folder has done. '
                "To change that, set validation_by."
            )
    return replace(recipe, sources=tuple(sources)), told


def remember_rules(output: str, recipe: Recipe) -> None:
    """Call this before anything is built."""
    rules = {source.name: source.validation_by for source in recipe.sources if source.validation_by}
    if read_json(path := files.join(output, _MARK), dict[str, str]) != rules:
        files.write(path, [identity.canonical(rules)])


def _former_rules(output: str) -> dict[str, str]:
    from prebake.migrations.manifests import rules_of_unfinished

    with suppress(StorageError):
        if rules := {one.name: one.validation_by for one in read_manifest(output).sources if one.validation_by}:
            return rules
        return read_json(files.join(output, _MARK), dict[str, str]) or {}
    unmarked = rules_of_unfinished(output)  # asked first, since another rank may be marking the folder and building
    marked = read_json(files.join(output, _MARK), dict[str, str])
    return unmarked if marked is None else marked


@dataclass(frozen=True)
class ReadFirst:
    """The held-out documents that are read before any train shard is built."""

    tasks: tuple[Task, ...] = ()
    shards: tuple[Shard, ...] = ()  # borrowed ones
    borrowers: tuple[Source, ...] = ()  # whose train shards may hold copies of them
    complete: bool = True  # they are all that is held out
    size: int = 0  # about how many bytes of input, apart from validation files
    refusal: str = ""  # why a stream cannot drop the copies, if it cannot

    @property
    def is_slow(self) -> bool:
        return self.size > _LITTLE


class Sample(NamedTuple):
    """What a source's first records show."""

    layout: str | None  # their `prompt_layout`
    several: bool  # its transform makes several documents of one


class _Division(NamedTuple):
    """How a source divides its documents. Two with one `rule` give equal documents the same hash."""

    share: float
    rule: tuple[str, str] | None  # with the layout of what it hashes. None if more than a document's ids decide

    def avoids(self, other: "_Division") -> bool:
        """Whether the hash keeps all that the other may hold out from being trained here."""
        same = self.rule is not None and self.rule == other.rule
        return self.share == 1 or not other.share or (same and self.share >= other.share)


def read_first(recipe: Recipe, spec: TokenizerSpec, tasks: Sequence[Task], samples: Mapping[int, Sample]) -> ReadFirst:
    """`samples` has an entry for the number of each source that is not borrowed."""
    if recipe.dedupe:  # it is never read before it is finished
        return ReadFirst()
    sources = recipe.sources
    loans = {number: _loan(source, spec) for number, source in enumerate(sources) if source.prepared}
    own = [loans[n][0] if n in loans else {_division(source, spec, samples[n])} for n, source in enumerate(sources)]
    holders = {number for number, divisions in enumerate(own) if any(one.share for one in divisions)}
    whole = {number for number, source in enumerate(sources) if source.validation == 1 and number not in loans}

    # Sources that divide alike are compared once. A lender has dropped the copies within its own source.
    users: dict[_Division, set[int]] = defaultdict(set)
    for number, divisions in enumerate(own):
        for division in divisions:
            users[division].add(number)
    needed: set[int] = set()
    borrowers: set[int] = set()
    for trained, held_out in product(users, repeat=2):
        if not trained.avoids(held_out):
            needed |= {n for n in users[held_out] if n not in loans or users[trained] != {n}}
            borrowers |= {n for n in users[trained] if n in loans and users[held_out] != {n}}

    def chosen(numbers: set[int], borrowers: set[int]) -> ReadFirst:
        read = tuple(task for task in tasks if task.source in numbers)
        size = sum(task.size * task.scale for task in read if borrowers or task.source not in whole)
        size += _LENT_SHARD * sum(len(e.shards) for n in (numbers & loans.keys()) | borrowers for e in loans[n][1])
        lent = ((sources[n], entry) for n in sorted(numbers & loans.keys()) for entry in loans[n][1] if size <= _MOST)
        shards = (
            borrowed(shard, s.prepared or "") for s, e in lent for shard in e.shards if shard.validation.documents
        )
        return ReadFirst(read, tuple(shards), tuple(sources[n] for n in sorted(borrowers)), numbers == holders, size)

    if holders and _may_agree(sources) and not (everything := chosen(holders, set(loans))).is_slow:
        return everything
    if (least := chosen(needed, borrowers)).size <= _MOST:
        return least
    return ReadFirst(refusal=_refusal(sources[min(needed - whole or needed)].name, sources, spec, samples))


def _refusal(name: str, sources: Sequence[Source], spec: TokenizerSpec, samples: Mapping[int, Sample]) -> str:
    def tells(rule: str) -> bool:
        even = (replace(source, validation=0.5, validation_by=rule) for source in sources)
        divisions = {_division(source, spec, samples[number]) for number, source in enumerate(even)}
        return all(one.avoids(other) for one, other in product(divisions, repeat=2))

    way_out = "Prepare this recipe and open the result"
    if not any(source.prepared for source in sources):
        way_out += ", or hold out files with validation_paths in place of a share"
        if rule := next(filter(tells, RULES), None):
            way_out += f", or give all sources the same validation, with validation_by: {rule}"
    cause = (
        f"under {spec.name}, which may give different texts the same ids"
        if spec.is_lossy
        else "where sources differ in validation, validation_by or the layout of their prompts, a column decides, "
        "texts are truncated, a prompt may end anywhere in the ids, or a record gives several documents"
    )
    return (
        f'A stream or a follower would train on copies of documents that source "{name}" holds out. Their hash does '
        f"not tell them {cause}. There is too much input to find them first.\n{way_out}."
    )


def _division(source: Source, spec: TokenizerSpec, sample: Sample) -> _Division:
    share, rule = source.validation, source.validation_by
    if rule not in RULES or sample.several:
        return _Division(share, None)
    if rule == "tokens":  # pairs then go by their prompt as it is written, and not by their ids
        return _Division(share, None if source.kind in JUDGED_KINDS else (rule, ""))
    # Two texts may be equal once they are cut. A cut example still holds all of its prompt.
    is_cut = source.truncate and (source.kind == "text" or source.train_on == "everything")
    loses_text = source.kind != "tokens" and (is_cut or spec.is_lossy)
    return _Division(share, None if loses_text or not sample.layout else (rule, sample.layout))


def _loan(source: Source, spec: TokenizerSpec) -> tuple[set[_Division], list[SourceEntry]]:
    """How a borrowed source was divided, and the lender's sources that make it up."""
    lender = read_version(source.prepared or "", source.version)
    entries = {entry.name: entry for entry in lent_sources(source, lender)}
    divisions = set()
    for written in (written for written in lender.recipe["sources"] if written["name"] in entries):
        entry = entries[written["name"]]
        keys = ("validation", "truncate", "train_on", "response_marker")
        settings = {key: written[key] for key in keys if key in written}
        theirs = replace(source, validation_by=entry.validation_by, **{"validation": 0, **settings})
        has_template = bool(theirs.chat_template or spec.templates)
        layout = None if ENDS_ANYWHERE in entry.notes else prompt_layout(theirs, [], has_template)
        divisions.add(_division(theirs, spec, Sample(layout, FOLLOWS_RECORD in entry.notes)))
        if entry.lenders and entry.totals["validation"].kept.documents:
            divisions.add(_Division(1, None))
    return divisions, list(entries.values())


def _may_agree(sources: Sequence[Source]) -> bool:
    """Whether records with different prompts may well give the same ids, or a record of ids may hold several."""
    plain = [source for source in sources if not source.transform]
    unlike = len({(source.kind, source.train_on) for source in sources}) > 1
    return unlike or any(source.prepared or source.kind in ("tokens", "completion", *JUDGED_KINDS) for source in plain)
