"""From built units to a pool: their packing, and the pool's line in the ledger. Builders and followers both do this."""

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from prebake import files, identity
from prebake.builder.receipts import BuiltUnit
from prebake.builder.skips import check_bad_records, count_records, reject_lines, total
from prebake.errors import printable
from prebake.loading.info import count_pass
from prebake.loading.layout import Layout
from prebake.messages import BAD_RECORD, STATISTICS, advice_on
from prebake.recipe.schema import Recipe
from prebake.store.folder import REJECTS, Folder
from prebake.store.images import images_of
from prebake.store.origins import write_origins
from prebake.store.pages import group_pages, naming_records, pack_page
from prebake.streaming.protocol.ledger import CachedLedger, LedgerLine
from prebake.streaming.protocol.pools import Pool, PoolEntry, PoolName, PoolSource, Stream, WalkPosition


def pool_of(name: PoolName, members: list[PoolSource], end: WalkPosition) -> Pool:
    pages = [page for member in members for page in member.pages]
    shards = [shard for member in members for shard in member.shards]
    checksum = identity.pool_checksum([shard.content for shard in shards])
    entry = PoolEntry(
        rows=sum(sum(page.block_rows) for page in pages),
        documents=sum(page.counts.get("documents", 0) for page in pages),
        tokens=sum(page.counts.get("tokens", 0) - page.counts.get("overlap_tokens", 0) for page in pages),
        checksum=checksum,
        end=end,
    )
    return Pool(name, entry, members)


class PoolPacker:
    """Packs the shards in `folder`, and writes the result into `cache`. `fine_tuning` has an entry for each source."""

    def __init__(self, folder: Folder, cache: str, recipe: Recipe, fine_tuning: Sequence[bool]) -> None:
        self._folder, self._cache, self._recipe, self._fine_tuning = folder, cache, recipe, fine_tuning
        self._ledgers: dict[Stream, CachedLedger] = {}
        self._told: set[str] = set()
        self._records = defaultdict[int, Counter[str]](Counter)  # of each source, in the pools made here

    def pack(self, stream: Stream, source: int, units: list[BuiltUnit]) -> PoolSource:
        """Pack a source's units, which are in input order."""
        units, folder = [unit for unit in units if unit.shard.train.documents], copy.copy(self._folder)
        origins = write_origins(Folder(self._cache), (unit.places for unit in units))
        packed = PoolSource(source, self._recipe.sources[source].name, [unit.shard for unit in units], origins, [])
        packed.images.extend(images_of(folder, packed.shards))
        with naming_records(folder, packed):
            for page in group_pages(packed.shards, "train", stream.settings):
                packed.pages.append(
                    pack_page(folder, self._cache, page, "train", stream.settings, self._fine_tuning[source])
                )
        return packed

    def record(self, stream: Stream, pool: Pool, built: dict[int, list[BuiltUnit]]) -> None:
        """Add a new pool to the cache's ledger, and tell of what did not become rows."""
        if not (ledger := self._ledgers.get(stream)):
            ledger = self._ledgers[stream] = CachedLedger(self._cache, stream)
        if (known := ledger.get(pool.name)) and known.entry == pool.entry:
            ledger.append(known)  # its earlier line may have been damaged since
            return
        line, folder = LedgerLine(pool.name, pool.entry, {}, {}, {}), copy.copy(self._folder)
        for member in pool.sources:
            name, units = member.name, built[member.source]
            counts = count_pass(Layout(folder, folder, member, member.pages, "train", stream.settings))
            counts.update(bytes=sum(unit.progress for unit in units))
            line.counts[member.source] = counts
            drop_reasons = (shard.drops.reasons for shard in member.shards if shard.drops)
            line.skips[member.source] = total([*(unit.skips for unit in units), *drop_reasons])
            line.notes[member.source] = total(unit.notes for unit in units)
            line.records[member.source] = sum(unit.records for unit in units)
            lost = [key.replace("_", " ") for key in ("cut_documents", "dropped_documents") if counts.get(key)]
            notes = (code for code in line.notes[member.source] if code not in STATISTICS)
            for reason in (*line.skips[member.source], *notes, *lost):
                advice = "Raise seq_len to keep them whole." if reason in lost else advice_on(reason)
                counted = f'Source "{name}" has records counted as "{reason}"; rows.info() keeps the counts.'
                self._tell(f"{counted} {advice}".rstrip())
            if not pool.name.start.epoch and BAD_RECORD in line.skips[member.source]:
                path = files.join(ledger.folder, f"{pool.name.strand}-{pool.name.number}-{member.source}-{REJECTS}")
                files.write(path, reject_lines(folder, name, units, None))
                self._tell(f"Bad records are listed in {files.display(ledger.folder)}.")
            self._records[member.source] += count_records(units)
            source, most = self._recipe.sources[member.source], self._recipe.max_bad_records
            check_bad_records(source, self._records[member.source], most, ledger.folder)
        ledger.append(line)

    def _tell(self, warning: str) -> None:
        if warning not in self._told:
            self._told.add(warning)
            logging.getLogger("prebake").warning("%s", printable(warning))
