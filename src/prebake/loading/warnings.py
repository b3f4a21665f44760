"""The one list of warnings about a dataset, which `prepare`, `show`, `info`, the report and the trainers all show.

It is made from stored counts, so it is the same whether the data was built just now or long ago. To warn of a note,
give its code a line in `messages.ADVICE`. To warn of counts, write a function like `_cuts` and add it to `_CHECKS`.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from prebake.messages import (
    BAD_RECORD,
    CONTAMINATED,
    DUPLICATE,
    HELD_OUT,
    HELD_OUT_TOO_LATE,
    KEPT_AS_TEXT,
    NEAR_DUPLICATE,
    SEAM_IN_A_WORD,
    UNUSED,
    by_reason,
    note_warnings,
)
from prebake.recipe.schema import RowSettings, Split
from prebake.store.folder import REJECTS
from prebake.store.manifest import Repeats

# Skips that need no warning, however many.
_ASKED_FOR = (UNUSED, DUPLICATE, NEAR_DUPLICATE, HELD_OUT, HELD_OUT_TOO_LATE)
_HEAVY_PASSES = 4
_MOST_LOST = 0.05  # of a source's trained tokens, under `overlong: auto`
_MOST_TOO_LONG = 0.02  # of its documents; a few giants alone are no reason to refuse
_MANY_SKIPS = 0.05
_MUCH_PADDING = 0.1
_MOSTLY = 0.75
_ENOUGH_TO_TELL = 20  # records

_told: set[tuple[str, str]] = set()  # each dataset's folder, and a warning that this process has shown for it


class SourceFacts(NamedTuple):
    """What the checks know of one source."""

    counts: Mapping[str, Any]  # its entry under "sources" in `info`
    examples: int  # the documents of both splits, and the skips
    records: int  # that gave those examples, or 0 if that is not known
    fine_tuning: bool
    settings: RowSettings
    split: Split
    repeats: Repeats | None = None
    images: bool = False  # whether the dataset has any


def source_warnings(name: str, facts: SourceFacts) -> list[str]:
    if facts.counts["weight"] == 0:
        return []
    found = [f'Source "{name}" {warning}' for check in _CHECKS for warning in check(facts)]
    return found + note_warnings(name, facts.counts["notes"])


def row_warnings(info: Mapping[str, Any], settings: RowSettings, sources: int) -> Iterator[str]:
    """The warnings about the rows of all sources together."""
    if info["rows"] and info.get("steps") == 0:
        way_out = "" if settings.packing == "none" else " or seq_len"  # unpacked rows are as many at any length
        yield f"The {info['rows']:,} rows do not fill one step. Lower the global batch size{way_out}."
    # The last row of each source may be nearly empty, whatever the settings.
    if info["padding"] > _MUCH_PADDING + sources / max(1, info["rows_per_epoch"]):
        way_out = (
            "That wastes work if rows are padded to seq_len: pack with best_fit, unless the model cannot take that"
            if settings.packing == "none"
            else "prebake report compares other values of seq_len"
        )
        yield f"Padding fills {info['padding']:.1%} of the rows. {way_out}."


def show_warnings(folder: str, warnings: Iterable[str], shown: Collection[str] = ()) -> None:
    """Log the warnings of the dataset in `folder`, except those that were `shown` already while it was planned."""
    for warning in warnings:
        _told.add((folder, warning))
        if warning not in shown:
            logging.getLogger("prebake").warning(warning)


def show_once(folder: str, warnings: Iterable[str]) -> None:
    """Log those warnings of the dataset in `folder` that this process has not shown yet."""
    show_warnings(folder, [warning for warning in warnings if (folder, warning) not in _told])


def too_long(counts: Mapping[str, int]) -> int:
    return counts["cut_documents"] + counts["dropped_documents"]


def loses_much(counts: Mapping[str, int]) -> bool:
    """Whether `overlong: auto` refuses a source with these counts."""
    many = too_long(counts) > _MOST_TOO_LONG * counts["documents"]
    return many and counts["lost_trained_tokens"] > _MOST_LOST * counts["trained_tokens"]


def _no_rows(source: SourceFacts) -> Iterator[str]:
    if not source.counts["rows"] and source.split == "train" and not source.settings.by:
        yield "has no train rows."


def _missing_values(source: SourceFacts) -> Iterator[str]:
    if missing := source.counts.get("missing_documents"):
        yield (
            f"has {missing:,} documents that lack a value which where needs, and they are left out. To decide for "
            "them, test for it, as in: score.isna() or score >= 3."
        )


def _many_passes(source: SourceFacts) -> Iterator[str]:
    passes, settings = source.counts["passes"], source.settings
    if source.counts["weight"] and passes > max(_HEAVY_PASSES, 0 if settings.num_rows else settings.num_epochs + 1):
        lower = "num_rows or its weight" if settings.num_rows else "its weight"
        yield f"is repeated {passes:,.1f} times. Lower {lower}, or give it more data."
    elif settings.num_rows and passes > _HEAVY_PASSES:
        yield f"is repeated {passes:,.1f} times. Lower num_rows, or give it more data."


def _cuts(source: SourceFacts) -> Iterator[str]:
    counts, documents = source.counts, "documents" if source.split == "train" else "validation documents"
    if counts["cut_documents"] or counts["dropped_documents"]:
        yield (
            f"has {documents} longer than {source.settings.seq_len:,} tokens: {counts['cut_documents']:,} are cut and "
            f"{counts['dropped_documents']:,} dropped, of {counts['documents']:,}. Raise seq_len to keep them whole."
            + " Training refuses to start with so much lost, unless overlong is set."
            * (source.settings.overlong == "auto" and source.split == "train" and loses_much(counts))
            + " To give images fewer tokens, set processor_args." * source.images
        )
    if equal := counts.get("equal_pairs"):
        yield (
            f"has {equal:,} pairs whose sides are equal in their first {source.settings.seq_len:,} tokens, which is "
            "why they are among the dropped. Raise seq_len to keep them."
        )
    if source.fine_tuning and source.settings.packing == "concat" and counts["split_documents"]:
        yield (
            f"has {counts['split_documents']:,} fine-tuning {documents} that concat splits across rows, which parts "
            "replies from their prompts. Packing with best_fit keeps them whole."
        )
    elif source.fine_tuning and source.settings.overlong == "split" and counts["split_documents"]:
        yield (
            f"has {counts['split_documents']:,} fine-tuning {documents} that overlong: split divides. The later pieces "
            "lose the system prompt and all else that came before. Raise seq_len, or set overlong to slide."
        )


def _all_examples(source: SourceFacts) -> str:
    """What skips and notes were counted among, in words. A transform or `each_reply` makes several of one record."""
    if 0 < source.records < source.examples:
        return f"the {source.examples:,} examples that its {source.records:,} records give"
    return f"{source.examples:,} records"


def _skips(source: SourceFacts) -> Iterator[str]:
    skips = {code: count for code, count in source.counts["skips"].items() if code not in _ASKED_FOR}
    if (skipped := sum(skips.values())) > _MANY_SKIPS * source.examples:
        advice = "Check that this is meant"
        # Many duplicates are usual. So many test items are not: the test set may be a train split, or hold boilerplate.
        if any(code.startswith(CONTAMINATED.format("")) for code in skips):
            advice += ": prebake show --dropped prints such documents, and what they matched"
        yield f"skips {skipped:,} of {_all_examples(source)}: {by_reason(skips)}. {advice}."
    if BAD_RECORD in skips:
        yield f"has bad records: {skips[BAD_RECORD]:,} set aside. {REJECTS} says where and why."


def _seams(source: SourceFacts) -> Iterator[str]:
    if (joined := source.counts["notes"].get(SEAM_IN_A_WORD, 0)) > source.examples / 2:
        keys = ("chosen", "rejected") if source.counts["kind"] == "preference" else ("completion",)
        flags = " ".join(f"--{key} ' {{{{ {key} }}}}'" for key in keys)
        yield (
            f"joins the prompt and the completion inside a word in {joined:,} of {_all_examples(source)}. "
            f"For a space between them, put the column's name in a template, as in {flags}."
        )


def _spellings(source: SourceFacts) -> Iterator[str]:
    spelling = source.counts["notes"].get(KEPT_AS_TEXT, 0)
    if spelling > source.examples / 2 and source.examples >= _ENOUGH_TO_TELL:
        yield (
            f"spells control tokens in {spelling:,} of {_all_examples(source)}, and they stay text. If some are meant "
            "as tokens, name them with --parse-tokens. To confirm that they are text, pass --special-tokens text."
        )


def _verdicts(source: SourceFacts) -> Iterator[str]:
    if source.examples < _ENOUGH_TO_TELL:
        return
    if (share := source.counts.get("chosen_longer", 0)) > _MOSTLY:
        yield (
            f"prefers the longer reply in {share:.0%} of its pairs, so a model may learn length rather than quality. "
            "Balance the pairs, or use a loss that corrects for length."
        )
    if (share := source.counts.get("labelled_true", 0.5)) > _MOSTLY or share < 1 - _MOSTLY:
        yield f"has {share:.0%} of its replies labelled true. Give the rarer label more weight in the loss."


def _duplicates(source: SourceFacts) -> Iterator[str]:
    if (repeats := source.repeats) and repeats.duplicates and source.split == "train":
        examples = "; ".join(f"{one} repeats {other}" for one, other in repeats.examples)
        yield (
            f"has {'about ' * repeats.estimated}{repeats.duplicates:,} duplicates among its "
            f"{source.counts['documents']:,} documents{' (estimated from a sample)' * repeats.estimated}. "
            f"Set dedupe: exact to drop them. For example, {examples}."
        )


# Each gives the ends of sentences that begin with: Source "name"
_CHECKS = (_no_rows, _missing_values, _duplicates, _verdicts, _many_passes, _cuts, _skips, _seams, _spellings)
