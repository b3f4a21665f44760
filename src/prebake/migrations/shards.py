"""How releases 1 and 2 knew a shard: by the checksum of a file that also held its skips, notes and bad records."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from prebake.errors import StorageError
from prebake.identity import checksum_of
from prebake.migrations.reasons import TODAYS_WORDS
from prebake.store.checksums import CHUNK
from prebake.store.companion import CompanionReader, Reject
from prebake.store.folder import Folder
from prebake.store.shard import Shard
from prebake.store.tensors import Serialized, json_tensor, lay_out, with_header

_OLD_WORDS = {today: old for old, today in TODAYS_WORDS.items()}
# Shards held these notes alone.
_NOTES = re.compile(
    "closing code fence ignored|cut to .* tokens|has characters that the vocabulary lacks"
    "|(reasoning|tool definitions) dropped by the chat template|last reply trained without an end token"
    "|end of turn tokenized as plain text|padding tokens dropped|repeated header ignored|spells a special token"
    "|lone surrogates replaced|title row ignored"
)
# Release 1 stored these causes with the library's message behind them, and release 2 without it.
_SHORT_CAUSES = ("the transform failed", "the tokenizer cannot encode this text", "a value cannot be read")


class Former(NamedTuple):
    contents: tuple[str, ...]  # as release 2's states know the shard, and then as release 1's do, if that differs
    size: int  # of its file in release 2


def former(folder: Folder, shard: Shard) -> Former:
    """What the earlier releases made of the same unit. If it had bad records, that may come out wrong.

    A shard of format 3 is read whole. Of an older one only the companion's header is read.
    """
    if shard.digest:
        second, first = _written_the_old_way(folder, shard)
        checksums, size = [second.checksum, first.checksum], second.describe("").size
    else:
        checksums, size = [shard.checksum], shard.size
        if shard.companion:
            with suppress(StorageError):  # rows need no companion
                checksums.append(folder.open(shard.companion.stored).metadata.get("former_shard_checksum", ""))
    if shard.drops:  # release 1 dropped nothing
        return Former((checksums[0] + shard.drops.documents,), size)
    return Former(tuple(dict.fromkeys(filter(None, checksums))), size)


def _written_the_old_way(folder: Folder, shard: Shard) -> tuple[Serialized, Serialized]:
    """The shard as release 2 wrote it, and as release 1 did."""
    assert shard.companion
    file, companion = folder.open(shard), CompanionReader(folder.open(shard.companion.stored))
    tensors = {name: file.read(name) for name in file.tensors}
    metadata: dict[str, Any] = {
        "train": shard.train,
        "validation": shard.validation,
        "skips": {_OLD_WORDS.get(reason, reason): count for reason, count in companion.facts.skips.items()},
        "notes": {note: count for note, count in companion.facts.notes.items() if _NOTES.fullmatch(note)},
    }

    def written(rejects: list[Reject]) -> Serialized:
        entries, data = lay_out(tensors | ({"rejects": json_tensor(rejects)} if rejects else {}))
        chunks = [checksum_of(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK)]
        return with_header(entries, data, metadata | {"chunks": chunks})

    full = companion.rejects()
    short = [replace(one, cause=next(filter(one.cause.startswith, _SHORT_CAUSES), one.cause)) for one in full]
    second = written(short)
    return second, second if short == full else written(full)
