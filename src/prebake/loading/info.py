"""What `info` says of some rows. It reads no token."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import sub
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from prebake import messages
from prebake.errors import UsageError
from prebake.identity import stated
from prebake.loading.order import Order, judged_kind
from prebake.loading.reader import count_tokens
from prebake.loading.selection import COUNTS, LEFT_OUT, Selection, can_be_scanned
from prebake.loading.sources import Source, StoredSource
from prebake.loading.warnings import SourceFacts, row_warnings, show_once, source_warnings
from prebake.order.balance import dealt, imbalance
from prebake.order.mixing import NEVER, Counted, Mix
from prebake.order.windows import Place
from prebake.recipe.schema import SPLITS, Split
from prebake.recipe.values import positive_integer
from prebake.store.index import stored_sizes
from prebake.store.manifest import Repeats, SourceEntry
from prebake.store.packing import Packed, is_worth_sharing
from prebake.store.shard import Counts

_IMAGES = ("images", "image_tokens")  # of those in rows; absent where there is none
_KEPT = ("documents", "tokens", "trained_tokens")
_LENGTHS = ("rows", "steps", "trainer_steps", "leftover_rows")
_WALKED_TASKS = 10**5
_CUTS = ("cut_documents", "cut_tokens", "dropped_documents", "dropped_tokens", "lost_trained_tokens", "split_documents")
_SHOWN_ENTRIES = 100  # of exclude
_SHARING = ("shared_tokens", "shareable_tokens")
_BALANCED_STEPS = 64  # from which the imbalance is estimated


class SourceCounts(NamedTuple):
    """What an order knows of one of its sources."""

    name: str
    kind: str
    fine_tuning: bool
    weight: float | None
    one_pass: Mapping[str, int]  # as `count_pass` gives it
    skips: Mapping[str, int]
    notes: Mapping[str, int]
    examples: int  # the documents and the skips, among which the notes were counted too
    records: int  # that gave those examples, or 0 if that is not known
    warnings: Sequence[str] = ()  # about its settings
    repeats: Repeats | None = None


Estimate = Callable[[Order, Source], tuple[SourceCounts, bool]]


class StageCounts(NamedTuple):
    """The rows of one stage, where 0 is that of the sources' own weights."""

    number: int
    positions: range
    rows_used: Sequence[int]  # by source


class WholePasses:
    """Stands in for the windows of some sources, with one for each pass. `passes` has counts as `count_pass` gives."""

    def __init__(self, passes: Mapping[str, Mapping[str, int]], mix_by: str) -> None:
        self._passes, self._amount = passes, "row_unique_tokens" if mix_by == "tokens" else "row_documents"

    def expect(self, places: Mapping[str, Place]) -> None:
        """Nothing is built."""

    def count(self, source: str, place: Place) -> Counted:
        counts = self._passes[source]
        amounts = counts["rows"], counts["row_unique_tokens"], max(1, counts[self._amount])
        return Counted(*amounts, Place(place.epoch + 1), 1.0, True, "")


def info_of(
    order: Order,
    global_batch_size: int | None = None,
    world_size: int | None = None,
    *,
    estimate: Estimate | None = None,
) -> dict[str, Any]:
    """The counts of an order's rows. "estimated" lists those that may be a little off."""
    order.confirm_exclusions(scan=True)
    found = [estimate(order, source) if estimate else count_source(order, source, True) for source in order.sources]
    counted, exact = [counts for counts, _ in found], all(exact for _, exact in found)
    walk = exact and not estimate and _is_quick_to_walk(order, counted)
    info = describe(order, counted, *_lengths(order, counted, walk), global_batch_size)
    if world_size is not None:
        info["imbalance"] = _imbalance(order, positive_integer(global_batch_size, "global_batch_size"), world_size)
    known = ["vocab_size", "global_batch_size", *(_LENGTHS if order.settings.num_rows else ())]
    estimated = []
    if not exact:
        known += _KEPT if all(_has_exact_documents(order, source) for source in order.sources) else ()
        estimated = [name for name in info if isinstance(info[name], int | float) and name not in known]
        part = "the windows built so far" if order.growing else "one window, since these row settings are not stored"
        info["warnings"].insert(0, f"These are estimates from {part}: {', '.join(estimated)}.")
    elif not (walk or order.settings.num_rows) and _ends_by_windows(order):
        estimated = [name for name in (*_LENGTHS, "rows_per_epoch", "steps_per_epoch") if name in info]
    for source in order.sources if order.growing else ():
        if reading := order.readings.get(source.name):
            seen = sum((window.counts for window in list(reading.seen.values())), Counter[str]())
            info["sources"][source.name]["counted"] = count_pass(seen, _kept(seen))
    return {**info, "estimated": estimated} if estimated or order.growing else info


def count_source(order: Order, source: Source, scan: bool = False) -> tuple[SourceCounts, bool]:
    """The counts of one pass over a source, and whether all are exact. `scan` counts all that a selection leaves."""
    packed, skips, notes, share = Counter[str](), Counter[str](), Counter[str](), 1.0
    reading = order.readings.get(source.name) or order.fresh_reading(source)
    if reading and reading.has_stored_counts:
        packed.update(source.totals[order.split].packed)
    elif reading:
        seen = reading.sample()
        share = min(1.0, sum(window.share for window in seen)) or 1.0
        for window in seen:
            packed, skips, notes = packed + window.counts, skips + window.skips, notes + window.notes
    records, examples = packed["records"], max(packed["kept_documents"] + skips.total(), packed["records"])
    exact = share > 1 - 1e-9
    scaled = packed if exact else Counter({name: round(count / share) for name, count in packed.items()})
    weight = (order.weights or {}).get(source.name)
    if reading and reading.selection and scan and not exact and (totals := reading.sieve.totals) is not None:
        dict.update(scaled, zip((f"kept_{name}" for name in COUNTS), totals[source.value].tolist(), strict=True))
    if isinstance(source, StoredSource):
        counts = stored_counts(source, order.split, weight, scaled)
        if Selection.of(source, order.split, order.settings):
            counts = counts._replace(name=source.name, one_pass=count_pass(scaled, _kept(scaled)))
        if source is not next(each for each in order.sources if each.base == source.base):  # one value tells these
            counts = counts._replace(skips={}, notes={}, warnings=(), repeats=None)
        return counts, exact
    about = source.name, source.kind, source.fine_tuning, weight
    return SourceCounts(*about, count_pass(scaled, _kept(scaled)), skips, notes, examples, records), exact


def stored_counts(source: StoredSource, split: Split, weight: float | None, packed: Mapping[str, int]) -> SourceCounts:
    """The counts of a finished source, given those of its packing."""
    entry, totals = source.entry, source.totals
    one_pass = count_pass(Counter(packed), totals[split].kept)
    told = entry.skips, entry.notes, count_examples(entry), entry.records, entry.warnings, entry.repeats or None
    return SourceCounts(entry.name, entry.kind, entry.fine_tuning, weight, one_pass, *told)


def count_examples(source: SourceEntry) -> int:
    """The documents of both splits and the skips, which together are all that the records gave."""
    return sum(source.totals[split].kept.documents for split in SPLITS) + sum(source.skips.values())


def count_pass(packed: Counter[str], kept: Counts) -> dict[str, int]:
    """The counts of one pass, from those of its packing and of its documents. Those of several sources add up."""
    counts = {**asdict(kept), **{name: packed[name] for name in ("rows", "judged_rows", *_CUTS)}}
    counts |= {f"row_{name}": packed[name] for name in ("tokens", "trained_tokens", "documents")}
    counts |= {name: packed[f"kept_{name}"] for name in LEFT_OUT}
    counts["row_unique_tokens"] = Packed.amounts(packed)[1]
    counts["row_unfolded_tokens"] = packed["tokens"] + packed["shared_tokens"]
    return counts | {name: packed[name] for name in (*_IMAGES, *_SHARING, "equal_pairs") if packed[name]}


def show_new_warnings(order: Order) -> None:
    """Log the warnings of `info` that this process has not shown. A growing source tells its own as it is built."""
    if not order.growing:
        counted = [count_source(order, source)[0] for source in order.sources]
        show_once(order.folder.url, describe(order, counted, *_lengths(order, counted, False), None)["warnings"])


def _kept(counts: Mapping[str, int]) -> Counts:
    return Counts(*(counts[f"kept_{name}"] for name in _KEPT))


def _has_exact_documents(order: Order, source: Source) -> bool:
    return can_be_scanned(source) if Selection.of(source, order.split, order.settings) else not source.growing


def _ends_by_windows(order: Order) -> bool:
    """Whether the counts of whole passes cannot tell exactly where the rows end."""
    readings = order.readings.values()
    weighted = len(readings) > 1 and (order.weights or order.settings.stages)
    divided = (stored_sizes(each.source, order.split).sum() > each.sizes.window for each in readings)
    return bool(order.marks[0].row or (weighted and any(divided)))


def _is_quick_to_walk(order: Order, counted: Sequence[SourceCounts]) -> bool:
    """Whether the order itself can be asked, window by window."""
    rows = {source.name: source.one_pass["rows"] for source in counted}
    if order.growing or not rows or not all(rows[name] for name in order.readings) or order.split != "train":
        return False
    if order.is_small:
        return bool(order.readings)
    tasks = sum(len(reading.source.column("splits")) for reading in order.readings.values())
    stored = order.settings.packing != "concat" and all(each.has_stored_counts for each in order.readings.values())
    return stored and tasks < _WALKED_TASKS and _ends_by_windows(order)


def _lengths(order: Order, counted: Sequence[SourceCounts], walk: bool) -> tuple[list[StageCounts], int]:
    """The counts of each stage, and the rows of one epoch. Without `walk`, each pass is taken for one window."""
    settings, passes = order.settings, {source.name: source.one_pass for source in counted if source.one_pass["rows"]}
    mixes = [order.weights, *(stage.weights for stage in settings.stages)]
    if not passes or any(weights and not any(weights.get(name) for name in passes) for weights in mixes):
        return [], 0
    # Over many epochs it hardly matters that sources come in turn, and counting so would take a step for each.
    many = settings.num_epochs > 100 or (settings.num_rows or 0) > 100 * sum(each["rows"] for each in passes.values())
    repeats = {name: order.readings[name].repeat if name in order.readings else 1 for name in passes}
    mix = Mix(WholePasses(passes, settings.mix_by), repeats, order.weights, settings.stages, settings.shuffle or many)
    if walk and not (many or order.marks[0].row or order.former) and _ends_by_windows(order):
        mix = order.mix
    epoch_length = _end_of(mix, 1, settings.epoch_end)
    length = (
        settings.num_rows or (order.length if walk else None) or _end_of(mix, settings.num_epochs, settings.epoch_end)
    )
    if order.split == "validation":
        length = min(length, epoch_length)
    return _count_stages(mix, length, [source.name for source in counted]), epoch_length


def _end_of(mix: Mix, epochs: int, epoch_end: str) -> int:
    ends = (each.end(epochs, epoch_end if mix.is_weighted(each.mark.stage) else "all") for each in mix.stretches(0))
    return next(end for end in ends if end < NEVER)


def _count_stages(mix: Mix, length: int, names: Sequence[str]) -> list[StageCounts]:
    """The counts of each stage that begins within the first `length` rows."""
    firsts: dict[int, int] = {}
    for stretch in mix.stretches(0):
        firsts.setdefault(stretch.mark.stage or 0, stretch.row)
        if stretch.stop >= length:
            break

    def rows_before(position: int) -> list[int]:
        cursors = mix.mark_at(position).cursors
        return [cursors[name].rows_before + cursors[name].offset if name in cursors else 0 for name in names]

    bounds = zip(firsts, pairwise([*firsts.values(), length]), strict=True)
    return [StageCounts(stage, range(a, b), list(map(sub, rows_before(b), rows_before(a)))) for stage, (a, b) in bounds]


def describe_pass(passes: Iterable[Mapping[str, int]], seq_len: int) -> dict[str, Any]:
    """The counts that `info` gives for one pass over some sources. Each of the `passes` is from `count_pass`."""
    counts: Counter[str] = Counter()
    for one in passes:
        counts.update(one)
    padded = counts["rows"] and not counts["judged_rows"]
    return {
        **{name: counts[name] for name in ("documents", "tokens", "trained_tokens", "rows")},
        "padding": 1 - counts["row_tokens"] / (counts["rows"] * seq_len) if padded else 0.0,
        **{name: counts[name] for name in _CUTS},
        **{name: counts[name] for name in (*_IMAGES, *LEFT_OUT, "shared_tokens") if counts[name]},
        **(
            {"shareable_tokens": saved}
            if is_worth_sharing(saved := counts["shareable_tokens"], counts["row_tokens"])
            else {}
        ),
        **({"image_share": counts["image_tokens"] / counts["row_tokens"]} if counts["images"] else {}),
        **({"equal_pairs": counts["equal_pairs"]} if counts["equal_pairs"] else {}),
    }


def describe(
    order: Order,
    counted: Sequence[SourceCounts],
    stages: Sequence[StageCounts],
    epoch_length: int,
    global_batch_size: int | None,
) -> dict[str, Any]:
    """The whole of an order's `info`: the totals, the steps, each stage, each source, and the warnings."""
    settings, length = order.settings, stages[-1].positions.stop if stages else 0
    if (judged := judged_kind(order)) and not settings.share_prefixes:
        settings = replace(settings, packing="none")
    used = [sum(stage.rows_used[number] for stage in stages) for number in range(len(counted))]

    tokens = _served(counted, used, "row_tokens")
    sources = {
        source.name: {
            "kind": source.kind,
            **describe_pass([source.one_pass], settings.seq_len),
            "weight": source.weight,
            **use,
            "skips": dict(source.skips),
            "notes": dict(source.notes),
            **_count_repeats(source.repeats if order.split == "train" else None),
            **_verdicts(source.notes),
        }
        for source, use in zip(counted, _uses(counted, used), strict=True)
    }
    info = {
        **describe_pass((source.one_pass for source in counted), settings.seq_len),
        "rows": length,
        "rows_per_epoch": epoch_length,
        "row_tokens": sum(tokens),
        "row_trained_tokens": sum(_served(counted, used, "row_trained_tokens")),
        "padding": 1 - sum(tokens) / (length * settings.seq_len) if length and not judged else 0.0,
    }
    if global_batch_size is not None:
        info |= _steps(info, global_batch_size, order.split)
    warnings = []
    for source in counted:
        weight = max([source.weight or 0, *(stage.weights[source.name] for stage in settings.stages)]) or source.weight
        facts = SourceFacts(
            sources[source.name] | {"weight": weight},
            source.examples,
            source.records,
            source.fine_tuning,
            settings,
            order.split,
            source.repeats,
            order.tokenizer.has_images,
        )
        warnings += [*source.warnings, *source_warnings(source.name, facts)]
    if settings.stages:
        info["stages"] = [_stage(stage, counted, global_batch_size) for stage in stages]
        for number in sorted(set(range(1, len(settings.stages) + 1)) - {stage.number for stage in stages}):
            warnings.append(f"Stage {number} is not reached in these {length:,} rows. Raise num_rows, or move it.")
    warnings += row_warnings(info, settings, len(counted))
    return {
        **info,
        "tokenizer": order.tokenizer.name,
        "vocab_size": order.tokenizer.vocab_size,
        "settings": stated(replace(settings, epochs=settings.num_epochs, exclude=settings.exclude[:_SHOWN_ENTRIES])),
        "sources": sources,
        "warnings": warnings,
    }


def _count_repeats(repeats: Repeats | None) -> dict[str, int]:
    return {"duplicates": repeats.duplicates} if repeats else {}


def _served(counted: Sequence[SourceCounts], used: Sequence[int], name: str) -> list[int]:
    """Each source's count of this `name` in the rows that are `used`. A partial pass counts at its rows' average."""
    pairs = zip(counted, used, strict=True)
    return [source.one_pass[name] * rows // source.one_pass["rows"] if rows else 0 for source, rows in pairs]


def _uses(counted: Sequence[SourceCounts], used: Sequence[int]) -> list[dict[str, Any]]:
    """For each source, the passes and the share of tokens that its `used` rows amount to."""
    total = sum(tokens := _served(counted, used, "row_unfolded_tokens"))
    return [
        {
            "rows_used": rows,
            "passes": rows / source.one_pass["rows"] if rows else 0.0,
            "token_share": its_tokens / total if its_tokens else 0.0,
        }
        for source, rows, its_tokens in zip(counted, used, tokens, strict=True)
    ]


def _stage(stage: StageCounts, counted: Sequence[SourceCounts], global_batch_size: int | None) -> dict[str, Any]:
    start, stop = stage.positions.start, stage.positions.stop
    described: dict[str, Any] = {"stage": stage.number, "from_row": start, "rows": stop - start}
    if size := global_batch_size:  # a step belongs to the stage of its last row
        described |= {"from_step": start // size, "steps": stop // size - start // size}
    uses = zip(counted, _uses(counted, stage.rows_used), strict=True)
    tokens = sum(_served(counted, stage.rows_used, "row_tokens"))
    return {**described, "row_tokens": tokens, "sources": {source.name: use for source, use in uses}}


def _verdicts(notes: Mapping[str, int]) -> dict[str, float]:
    """The share of pairs whose chosen side is the longer, or of feedback that is labelled true, in both splits."""
    counted = {
        "chosen_longer": (notes.get(messages.CHOSEN_LONGER, 0), notes.get(messages.CHOSEN_NOT_LONGER, 0)),
        "labelled_true": (notes.get(messages.DESIRABLE, 0), notes.get(messages.UNDESIRABLE, 0)),
    }
    return {name: yes / (yes + no) for name, (yes, no) in counted.items() if yes + no}


def _steps(info: dict[str, Any], global_batch_size: int, split: Split) -> dict[str, Any]:
    size, length = positive_integer(global_batch_size, "global_batch_size"), info["rows"]
    steps = length // size if split == "train" else -(-length // size)
    return {
        "global_batch_size": size,
        "steps": steps,
        "trainer_steps": -(-length // size),  # the Trainer's last step may be short
        "steps_per_epoch": info["rows_per_epoch"] // size if split == "train" else steps,
        "leftover_rows": max(0, length - steps * size),
        "tokens_per_step": info["row_tokens"] * size / length if length else 0.0,
        "trained_tokens_per_step": info["row_trained_tokens"] * size / length if length else 0.0,
    }


def _imbalance(order: Order, size: int, ranks: int) -> dict[str, float]:
    """The slowest rank's work over the mean, in the first steps and with one row in a batch."""
    if size % positive_integer(ranks, "world_size"):
        raise UsageError(f"A global_batch_size of {size} does not divide among {ranks} ranks.\nMake it a multiple.")
    first = order.marks[0].row
    steps = (order.available(first + _BALANCED_STEPS * size) - first) // size
    costs = count_tokens(order, first + np.arange(steps * size))[:, 2].reshape(steps, size)
    found = {"contiguous": dealt(0 * costs, ranks, 1), "balanced": dealt(costs, ranks, 1)}
    return {"world_size": ranks, **{name: imbalance(costs, places) for name, places in found.items()}}
