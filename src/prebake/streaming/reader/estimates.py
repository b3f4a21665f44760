"""What `info` says of a stream: exact counts of the pools built so far, and estimates of the whole."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from prebake.loading.info import SourceCounts, count_stages, describe
from prebake.loading.order import Locator
from prebake.order.schedule import Schedule
from prebake.streaming.protocol.ledger import LedgerLine
from prebake.streaming.protocol.pools import Stream
from prebake.streaming.reader.supply import PoolSupply


def estimate(
    order: Locator,
    supply: PoolSupply,
    stream: Stream,
    lines: Sequence[LedgerLine],
    schedule: Schedule,
    batch_size: int | None,
) -> dict[str, Any]:
    """A stream's `info`, from these pools of one epoch. The key "estimated" lists the counts that are not exact."""
    settings = order.settings
    counts, skips, notes = (defaultdict[int, Counter[str]](Counter) for _ in range(3))
    records: Counter[int] = Counter()
    for line in lines:
        records.update(line.records)
        for source in line.counts:
            counts[source].update(line.counts[source])
            skips[source].update(line.skips[source])
            notes[source].update(line.notes[source])

    passes: dict[int, Counter[str]] = {}
    complete = True
    for number, strand in enumerate(stream.strands):
        if not strand.sources:  # no longer read, since the run changed
            continue
        own = [line for line in lines if line.name.strand == number]
        whole = own[-1].entry.end.epoch > own[-1].name.start.epoch and len(own) == own[-1].name.number + 1
        complete &= whole
        pooled = sum((counts[source] for source in strand.sources), Counter[str]())
        for source in strand.sources:
            seen = counts[source] if whole or counts[source]["bytes"] else pooled  # one not yet met is like the others
            scale = 1 if whole else supply.sizes[source] / max(seen["bytes"], 1)
            passes[source] = Counter({name: round(count * scale) for name, count in seen.items()})

    strand_rows = [sum(passes[source]["rows"] for source in strand.sources) for strand in stream.strands]
    whole_run = [settings.epochs * rows for rows in strand_rows]
    length = settings.num_rows or schedule.length_through(whole_run, settings.epoch_end)
    members = [(number, source) for number, strand in enumerate(stream.strands) for source in strand.sources]
    counted = []
    for _, n in members:
        # A pool counts only the documents that it packs, so there may be more records than these.
        written, examples = supply.recipe.sources[n], max(counts[n]["documents"] + skips[n].total(), records[n])
        counted.append(
            SourceCounts(
                written.name, *supply.kinds[n], written.weight, passes[n], skips[n], notes[n], examples, records[n]
            )
        )

    def by_source(used: Sequence[int]) -> list[int]:
        return [used[strand] * passes[n]["rows"] // max(strand_rows[strand], 1) for strand, n in members]

    stages = [stage._replace(rows_used=by_source(stage.rows_used)) for stage in count_stages(schedule, length)]
    info = describe(order, counted, stages, schedule.length_through(strand_rows, settings.epoch_end), batch_size)
    for source in passes:
        exact = {name: count for name, count in counts[source].items() if name != "bytes"}
        info["sources"][supply.recipe.sources[source].name]["counted"] = exact

    known = ("vocab_size", "global_batch_size", *(("rows", "steps", "leftover_rows") if settings.num_rows else ()))
    estimated = [name for name in info if not complete and isinstance(info[name], int | float) and name not in known]
    if len(stream.strands) > 1:
        info["warnings"].insert(0, "The weights are approximate: they use the average row of each source's first pool.")
    if estimated:
        info["warnings"].insert(0, f"These are estimates from the pools built so far: {', '.join(estimated)}.")
    return {**info, "estimated": estimated}
