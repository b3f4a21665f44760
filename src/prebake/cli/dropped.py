"""`prebake show --dropped`: each dropped document on the left, and what it matched on the right."""

import json
import sys
from itertools import islice
from typing import Any

from prebake import api
from prebake.errors import printable
from prebake.inspection.dropped import Dropped, Quoted, dropped_with_matches
from prebake.loading.dataset import stored_of
from prebake.places import Origin, origin_as_json

_LONGEST = 1200  # characters of a side


def show_dropped(path: str, source: str | None, count: int, as_json: bool) -> None:
    data = stored_of(api.open(path))
    drops = islice(dropped_with_matches(data, data.sources(source)), count)
    if as_json:
        sys.stdout.write("[")
        sys.stdout.writelines(",\n" * bool(number) + json.dumps(_as_json(drop)) for number, drop in enumerate(drops))
        print("]")
    elif not sum(map(_print, drops)):
        print("No document is dropped here. Only dedupe and decontaminate drop any.", file=sys.stderr)


def _print(drop: Dropped) -> int:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    alike = f", {drop.similarity:.0%} alike" if drop.similarity and drop.similarity < 1 else ""
    table, sides = Table(box=None, expand=True, pad_edge=False), [drop.document, drop.match or Quoted(None, "")]
    for side in sides:
        table.add_column(Text(printable(str(side.origin or ""))), ratio=1, overflow="fold")
    table.add_row(*(Text(printable(side.text[:_LONGEST]) + " […]" * (len(side.text) > _LONGEST)) for side in sides))
    Console().print(Text(printable(f"── {drop.source}: {drop.reason}{alike}")), table, "")
    return 1


def _as_json(drop: Dropped) -> dict[str, Any]:
    def plain(side: Quoted) -> dict[str, Any]:
        origin = origin_as_json(side.origin) if isinstance(side.origin, Origin) else side.origin
        return {"origin": origin, "text": side.text}

    match = plain(drop.match) if drop.match else None
    return {"reason": drop.reason, "similarity": drop.similarity, **plain(drop.document), "match": match}
