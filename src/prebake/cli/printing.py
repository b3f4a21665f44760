"""How `prebake show` prints documents, as text or as JSON."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

from prebake import api
from prebake.documents import IMAGES, LABEL, MARGIN
from prebake.errors import printable
from prebake.inspection.dropped import Dropped, Quoted, dropped_with_matches, left_out
from prebake.inspection.show import Shown
from prebake.loading.dataset import stored_of
from prebake.loading.printing import decode, marked_text, sides, title
from prebake.messages import CUT, by_reason
from prebake.places import Origin, origin_as_json

_LONGEST_PIECE = 1500  # characters of a trained or an untrained stretch
_LONGEST = 1200  # characters of a dropped document, and of its match
_BOLD, _PLAIN = "\x1b[1m", "\x1b[0m"


def print_documents(tokenizer: bytes, documents: Iterable[Shown], as_json: bool, searched: bool) -> None:
    """A pair is printed as its two sides. Documents that were `searched` for are not shortened."""
    parted = (
        document._replace(ids=document.ids[part], mask=document.mask[part], side=name)
        for document in documents
        for name, part in sides(document.values)
    )
    if as_json:
        print("[" + ",\n".join(json.dumps(_as_json(tokenizer, document)) for document in parted) + "]")
        return
    colour = bool(os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    document = None
    for document in parted:
        source = document.source
        name = f"{source} #{document.number}" if document.row is None else f"row {document.row}, {source}"
        name += f", {document.side}" if document.side else ""
        line = f"── {title(name, document.mask, document.origin)}"
        line += printable("".join(f", {name} {value!r}" for name, value in document.columns.items()))
        pieces = decode(tokenizer, document.ids, document.mask, document.values)
        text = marked_text(pieces, None if searched else _LONGEST_PIECE, colour)
        print(f"{_BOLD}{line}{_PLAIN}" if colour else line, text, sep="\n", end="\n\n")
    if document is None:
        print(f"There is no {'such ' * searched}document in this split.", file=sys.stderr)


def _as_json(tokenizer: bytes, document: Shown) -> dict[str, Any]:
    values = document.values
    pieces = decode(tokenizer, document.ids, document.mask, values, escaped=False)
    plain: dict[str, Any] = {
        "source": document.source,
        "text": "".join(text for text, _ in pieces),
        "trained": [text for text, trained in pieces if trained],
        "input_ids": document.ids.tolist(),
        "loss_mask": document.mask.tolist(),
        "origin": document.origin and origin_as_json(document.origin),
    }
    if document.row is not None:
        plain["row"] = document.row
    if document.columns:
        plain["columns"] = document.columns
    if MARGIN in values:
        plain |= {"side": document.side.split()[0], "margin": None if math.isnan(values[MARGIN]) else values[MARGIN]}
    elif LABEL in values:
        plain["label"] = bool(values[LABEL])
    if IMAGES in values:
        keys = ("start", "stop", "width", "height")
        plain["images"] = [dict(zip(keys, row, strict=False)) for row in values[IMAGES].tolist()]
    return plain


def print_dropped(path: str, source: str | None, settings: Mapping[str, Any], count: int | None, as_json: bool) -> None:
    """Each document that is not trained whole, and on its right what it matched."""
    data = stored_of(api.open(path))
    chosen = data.choose(settings, "train", source, mixed=False)
    entries = [entry for entry in data.manifest.sources if any(entry.name == each.base for each in chosen.sources)]
    drops = islice(chain(dropped_with_matches(data, entries), left_out(data, chosen)), count)
    if as_json:
        sys.stdout.write("[")
        sys.stdout.writelines(
            ",\n" * bool(number) + json.dumps(_drop_as_json(drop)) for number, drop in enumerate(drops)
        )
        print("]")
    elif not sum(map(_print_drop, drops)):
        print("No stored document is dropped or cut at these row settings.", file=sys.stderr)
    for entry in entries:
        listed = {reason for shard in entry.shards if shard.drops for reason in shard.drops.reasons}
        unstored = {reason: count for reason, count in entry.skips.items() if reason not in listed}
        unstored |= {note: count for note, count in entry.notes.items() if note.startswith(CUT.partition("{")[0])}
        if unstored:
            print(printable(f"{entry.name}, lost before it was stored: {by_reason(unstored)}"), file=sys.stderr)
        if entry.weight == 0:
            print(printable(f"{entry.name} has a weight of 0 in the recipe."), file=sys.stderr)


def _print_drop(drop: Dropped) -> int:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    alike = f", {drop.similarity:.0%} alike" if drop.similarity and drop.similarity < 1 else ""
    table, both = Table(box=None, expand=True, pad_edge=False), [drop.document, *filter(None, [drop.match])]
    for side in both:
        table.add_column(Text(printable(str(side.origin or ""))), ratio=1, overflow="fold")
    table.add_row(*(Text(printable(side.text[:_LONGEST]) + " […]" * (len(side.text) > _LONGEST)) for side in both))
    Console().print(Text(printable(f"── {drop.source}: {drop.reason}{alike}")), table, "")
    return 1


def _drop_as_json(drop: Dropped) -> dict[str, Any]:
    def plain(side: Quoted) -> dict[str, Any]:
        origin = origin_as_json(side.origin) if isinstance(side.origin, Origin) else side.origin
        return {"origin": origin, "text": side.text}

    match = plain(drop.match) if drop.match else None
    return {"reason": drop.reason, "similarity": drop.similarity, **plain(drop.document), "match": match}
