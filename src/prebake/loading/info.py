"""What `info` says of prepared and of streamed rows. All of it comes from stored counts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from prebake import messages
from prebake.identity import stated
from prebake.loading.layout import Layout
from prebake.loading.order import Locator, judged_kind
from prebake.loading.warnings import SourceFacts, row_warnings, source_warnings
from prebake.order.schedule import Schedule
from prebake.recipe.schema import Split
from prebake.recipe.values import positive_integer
from prebake.store.manifest import Repeats

_IMAGES = ("images", "image_tokens")  # of those in rows; absent where there is none
_CUTS = ("cut_documents", "cut_tokens", "dropped_documents", "dropped_tokens", "split_documents")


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


class StageCounts(NamedTuple):
    """The rows of one stage, where 0 is that of the sources' own weights."""

    number: int
    positions: range
    rows_used: Sequence[int]  # by source


def count_stages(schedule: Schedule, length: int) -> list[StageCounts]:
    """The counts of each stage that begins within the first `length` rows."""
    counted = []
    for phase in schedule.phases(length):
        stop = min(length, phase.stop or length)
        counted.append(StageCounts(phase.stage, range(phase.row, stop), phase.mix.dealer.counts(stop - phase.row)))
    return counted


def count_pass(layout: Layout) -> dict[str, int]:
    """The counts of one pass over a layout's rows. Those of several layouts can be added up."""
    packed = {"row_tokens": layout.counts["tokens"], "row_trained_tokens": layout.counts["trained_tokens"]}
    packed["judged_rows"] = layout.counts["judged_rows"]  # their batches are as long as they need, so have no padding
    if equal_pairs := layout.counts["equal_pairs"]:  # among the dropped documents
        packed["equal_pairs"] = equal_pairs
    packed |= {name: layout.counts[name] for name in _IMAGES if layout.counts[name]}
    return {**layout.stored, "rows": layout.rows, **packed, **{name: layout.counts[name] for name in _CUTS}}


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
        **{name: counts[name] for name in _IMAGES if counts[name]},
        **({"image_share": counts["image_tokens"] / counts["row_tokens"]} if counts["images"] else {}),
        **({"equal_pairs": counts["equal_pairs"]} if counts["equal_pairs"] else {}),
    }


def describe(
    order: Locator,
    counted: Sequence[SourceCounts],
    stages: Sequence[StageCounts],
    epoch_length: int,
    global_batch_size: int | None,
) -> dict[str, Any]:
    """The whole of an order's `info`: the totals, the steps, each stage, each source, and the warnings."""
    settings, length = order.settings, stages[-1].positions.stop if stages else 0
    if judged := judged_kind(order):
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
        "settings": stated(settings),
        "sources": sources,
        "warnings": warnings,
    }


def _count_repeats(repeats: Repeats | None) -> dict[str, int]:
    return {"duplicates": repeats.duplicates, "also_held_out": repeats.held_out} if repeats else {}


def _served(counted: Sequence[SourceCounts], used: Sequence[int], name: str) -> list[int]:
    """Each source's count of this `name` in the rows that are `used`. A partial pass counts at its rows' average."""
    pairs = zip(counted, used, strict=True)
    return [source.one_pass[name] * rows // source.one_pass["rows"] if rows else 0 for source, rows in pairs]


def _uses(counted: Sequence[SourceCounts], used: Sequence[int]) -> list[dict[str, Any]]:
    """For each source, the passes and the share of tokens that its `used` rows amount to."""
    total = sum(tokens := _served(counted, used, "row_tokens"))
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
