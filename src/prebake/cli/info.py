"""Count a dataset's documents, tokens, rows and steps exactly, reading no token."""

import argparse
import json
import logging
from typing import Any

from prebake.cli.flags import add_row_flags, given_settings, positive, ranks_of
from prebake.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "prebake info OUT [--seq-len N] [--global-batch-size N] [--json] [options]"
    parser.add_argument("dataset", metavar="OUT", help="the folder or address of a prepared dataset")
    parser.add_argument("--global-batch-size", type=positive, metavar="N", help="rows in a step, over all ranks")
    parser.add_argument("--world-size", type=positive, metavar="N", help="ranks that share a step (8)")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    add_row_flags(parser, "rows (the recipe's, unless given)")


def run(arguments: argparse.Namespace) -> None:
    from prebake import api

    data = api.open(arguments.dataset)
    info = data.info(arguments.global_batch_size, world_size=ranks_of(arguments), **given_settings(arguments))
    if arguments.json:
        print(json.dumps({**info, "version": data.version}, indent=2))
        return
    print(printable("\n".join([*_overview(info), "", *_table(info), *_stages(info), *_remarks(info)])))
    for warning in info["warnings"]:
        logging.getLogger("prebake").warning("%s", warning)


def _overview(info: dict[str, Any]) -> list[str]:
    from prebake.store.packing import sharing_advice

    settings, held_out = info["settings"], info["validation"]
    lines = {
        "tokenizer": f"{info['tokenizer']} ({info['vocab_size']:,} ids)",
        "documents": f"{info['documents']:,}",
        "tokens": f"{info['tokens']:,} ({info['trained_tokens']:,} trained)",
        "rows": f"{info['rows']:,} of {settings['seq_len']:,} tokens ({settings['packing']})",
        "padding": f"{info['padding']:.2%}",
    }
    if "images" in info:
        lines["images"] = f"{info['images']:,} ({info['image_share']:.1%} of the tokens in rows)"
    if shareable := info.get("shareable_tokens"):
        lines["prefixes"] = sharing_advice(shareable, info["tokens"] - info["cut_tokens"] - info["dropped_tokens"])
    if "shared_tokens" in info:
        lines["prefixes"] = f"{info['shared_tokens']:,} tokens are shared, and computed once"
    if "steps" in info:
        lines["steps"] = (
            f"{info['steps']:,} of {info['global_batch_size']:,} rows ({info['steps_per_epoch']:,} an epoch; "
            f"rows left over: {info['leftover_rows']:,})"
        )
        lines["Trainer"] = f"{info['trainer_steps']:,} steps" + ", of which the last is short" * bool(
            info["leftover_rows"]
        )
        lines["each step"] = f"{info['tokens_per_step']:,.0f} tokens ({info['trained_tokens_per_step']:,.0f} trained)"
    if uneven := info.get("imbalance"):
        lines["imbalance"] = (
            f"the slowest of {uneven['world_size']:,} ranks does {uneven['balanced']:.2f} times the mean work "
            f"({uneven['contiguous']:.2f} without balancing)"
        )
    if held_out["documents"]:
        lines["validation"] = (
            f"{held_out['documents']:,} documents, {held_out['tokens']:,} tokens, {held_out['rows']:,} rows"
        )
    return [f"{name:<12}{value}" for name, value in lines.items()]


def _table(info: dict[str, Any]) -> list[str]:
    cells = [["source", "kind", "documents", "tokens", "trained", "rows", "share", "passes"]]
    for name, source in info["sources"].items():
        counts = (f"{source[key]:,}" for key in ("documents", "tokens", "trained_tokens", "rows"))
        cells.append([name, source["kind"], *counts, f"{source['token_share']:.1%}", f"{source['passes']:,.2f}"])
    return _aligned(cells)


def _stages(info: dict[str, Any]) -> list[str]:
    if not info.get("stages"):
        return []
    counts = ["from_row", "rows", *(("from_step", "steps") if "steps" in info else ())]
    cells = [["stage", "source", "share", "passes", *(key.replace("_", " ") for key in counts)]]
    for stage in info["stages"]:
        number, extent = str(stage["stage"]), [f"{stage[key]:,}" for key in counts]
        for name, use in stage["sources"].items():
            if use["rows_used"]:
                cells.append([number, name, f"{use['token_share']:.1%}", f"{use['passes']:,.2f}", *extent])
                number, extent = "", [""] * len(counts)
    return ["", *map(str.rstrip, _aligned(cells))]


def _aligned(cells: list[list[str]]) -> list[str]:
    """A table whose first two columns hold names, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(line)) for line in cells]


def _remarks(info: dict[str, Any]) -> list[str]:
    from prebake.loading.selection import LEFT_OUT
    from prebake.messages import STATISTICS, by_reason

    lines = []
    for name, source in info["sources"].items():
        if "chosen_longer" in source:
            lines.append(f"{name}: the chosen side is the longer one in {source['chosen_longer']:.1%} of the pairs")
        if "labelled_true" in source:
            lines.append(f"{name}: {source['labelled_true']:.1%} of the replies are labelled true")
        too_long = {
            way: source[f"{way}_documents"] for way in ("split", "cut", "dropped") if source[f"{way}_documents"]
        }
        notes = {code: count for code, count in source["notes"].items() if code not in STATISTICS}
        left_out = {reason: source[key] for key, reason in LEFT_OUT.items() if key in source}
        told = {"skipped": source["skips"], "noted": notes, "left out": left_out, "too long for its row": too_long}
        for title, counts in told.items():
            if counts:
                lines.append(f"{name}, {title}: {by_reason(counts)}")
    return ["", *lines] if lines else []
