"""The pools that a stream has passed. With their row counts, finding any row is a seek."""

import os
import threading
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import Any

import msgspec

from prebake import files
from prebake.errors import DataError, UsageError
from prebake.files.local import explained
from prebake.identity import canonical
from prebake.store.sealed import seal, unseal
from prebake.streaming.protocol.pools import STREAMS, PoolEntry, PoolName, Stream, WalkPosition, following


class LedgerLine(msgspec.Struct, frozen=True):
    """A pool in the cache's copy of the ledger, which also keeps what `info` tells."""

    name: PoolName
    entry: PoolEntry
    counts: dict[int, dict[str, int]]  # by source
    skips: dict[int, dict[str, int]]
    notes: dict[int, dict[str, int]]
    records: dict[int, int] = {}


class CachedLedger:
    """Every pool built in this cache. The builder appends to it, and any process reads on from where it was."""

    def __init__(self, cache: str, stream: Stream) -> None:
        self.folder = files.join(cache, STREAMS, stream.key)
        self._path = files.join(self.folder, "ledger.jsonl")
        self._lines: dict[PoolName, LedgerLine] = {}
        self._read = 0

    def get(self, name: PoolName) -> LedgerLine | None:
        if name not in self._lines:
            self._catch_up()
        return self._lines.get(name)

    def append(self, line: LedgerLine) -> None:
        with explained("write", self._path):
            os.makedirs(self.folder, exist_ok=True)
            with open(self._path, "ab") as file:
                # The first break ends a line that a kill left torn.
                file.write(b"\n" + seal(line) + b"\n")

    def _catch_up(self) -> None:
        start = self._read
        try:
            complete, _, _ = files.read(self._path, start).rpartition(b"\n")
        except FileNotFoundError:
            return
        for text in complete.split(b"\n"):
            with suppress(msgspec.DecodeError):
                line = unseal(text, LedgerLine)
                self._lines[line.name] = line
        self._read = start + len(complete)


class Ledger:
    """One strand's pools from its first on, as one reader knows them."""

    lock = threading.Lock()  # guards the three fields: a state may be saved while another thread reads ahead

    def __init__(self, strand: int) -> None:
        self.entries: list[PoolEntry] = []
        self.offsets = [0]  # the rows before each pool, and last their total
        self.next: PoolName | None = PoolName(strand, 0, WalkPosition())
        self._strand = strand

    def name(self, number: int) -> PoolName:
        return PoolName(self._strand, number, self.entries[number - 1].end if number else WalkPosition())

    def add(self, name: PoolName, entry: PoolEntry) -> None:
        """Note a pool, or check it against what was noted."""
        with self.lock:
            if name.number == len(self.entries):
                self.entries.append(entry)
                self.offsets.append(self.offsets[-1] + entry.rows)
                self.next = following(name, entry)
        if not self.entries[name.number].agrees(entry):
            raise DataError(
                f"Pool {name.number} of this stream holds other documents than when its state was saved.\n"
                "Restore the input files and the recipe, with its test sets, as they were, or start without the "
                "saved state. If prebake was upgraded, it may have corrected these documents: the release that saved "
                "the state can go on with it."
            )

    def catch_up(self, cached: CachedLedger) -> bool:
        """Take over the pools that the cache knows of. True if there were any."""
        before = len(self.entries)
        while (name := self.next) and (line := cached.get(name)):
            self.add(name, line.entry)
        return len(self.entries) > before

    def rows_in(self, epochs: int) -> int | None:
        """The rows of so many epochs, once that is known."""
        with self.lock:
            number = bisect_right(self.entries, epochs - 1, key=lambda entry: entry.end.epoch)
            if number < len(self.entries):
                return self.offsets[number + 1]
            if self.next is None:
                return self.offsets[-1] + (epochs - self.entries[-1].end.epoch) * self.entries[-1].rows
        return None

    def saved(self, rows: int) -> Any:
        """The pools of so many rows, as JSON. The first is always among them, since the mix is worked out from it."""
        entries = self.entries[: bisect_left(self.offsets, max(rows, 1))]
        return msgspec.json.decode(canonical([msgspec.structs.astuple(entry)[:-1] for entry in entries]))

    def restore(self, saved: Any) -> None:
        try:
            entries = msgspec.convert(saved, list[PoolEntry])
        except msgspec.ValidationError as error:
            raise UsageError(f"The saved state's ledger is damaged: {error}.\nLoad another checkpoint.") from None
        for number, entry in enumerate(entries):
            self.add(self.name(number), entry)


def _new_lock() -> None:
    Ledger.lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)
