"""`prebake show --dropped`: each dropped document on the left, and what it matched on the right."""

import json
import sys
from itertools import islice
from typing import Any

from prebake import api
from prebake.errors import printable
from prebake.places import Origin, origin_as_json
from prebake.rows.dataset import stored_of
from prebake.tools.dropped import Dropped, Side, dropped_pairs

_LONGEST = 1200  # characters of a side


def show_dropped(path: str, source: str | None, count: int, as_json: bool) -> None:
    data = stored_of(api.open(path))
    pairs = islice(dropped_pairs(data, data.sources(source)), count)
    if as_json:
        sys.stdout.write("[")
        sys.stdout.writelines(",\n" * bool(number) + json.dumps(_as_json(pair)) for number, pair in enumerate(pairs))
        print("]")
    elif not sum(map(_print, pairs)):
        print("No document is dropped here. Only dedupe and decontaminate drop any.", file=sys.stderr)


def _print(pair: Dropped) -> int:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    alike = f", {pair.similarity:.0%} alike" if pair.similarity and pair.similarity < 1 else ""
    table, sides = Table(box=None, expand=True, pad_edge=False), [pair.document, pair.match or Side(None, "")]
    for side in sides:
        table.add_column(Text(printable(str(side.origin or ""))), ratio=1, overflow="fold")
    table.add_row(*(Text(printable(side.text[:_LONGEST]) + " […]" * (len(side.text) > _LONGEST)) for side in sides))
    Console().print(Text(printable(f"── {pair.source}: {pair.reason}{alike}")), table, "")
    return 1


def _as_json(pair: Dropped) -> dict[str, Any]:
    def plain(side: Side) -> dict[str, Any]:
        origin = origin_as_json(side.origin) if isinstance(side.origin, Origin) else side.origin
        return {"origin": origin, "text": side.text}

    match = plain(pair.match) if pair.match else None
    return {"reason": pair.reason, "similarity": pair.similarity, **plain(pair.document), "match": match}
