"""The items of the test sets that a recipe names under `decontaminate`, and the screening of a shard for them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from prebake import identity, messages
from prebake.dedupe.contamination import ItemIndex
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import Record
from prebake.records.fields import Field
from prebake.store.drops import Drop, with_drops
from prebake.store.folder import Folder
from prebake.store.shard import Shard, ShardReader
from prebake.tokenizer.decoding import decoder
from prebake.tokenizer.finding import MAIN
from prebake.tokenizer.spec import TokenizerSpec

# An item is the first of these columns that it has.
_USUAL = ("prompt", "question", "problem", "instruction", "query", "input", "messages", "conversations", "text")
_SHOWN = 2000  # characters of an item that a drop list keeps


class Item(NamedTuple):
    test_set: str
    place: str
    text: str


@dataclass(frozen=True)
class Screen:
    """Drops the train documents that hold one of these items. It travels to the workers."""

    items: list[Item]

    def __getstate__(self) -> dict[str, Any]:
        return {"items": self.items}

    @cached_property
    def key(self) -> str:
        """Stands for which documents are dropped."""
        return identity.screen_key([item.text for item in self.items])

    @cached_property
    def reuse_key(self) -> str:
        """Stands for all that a drop list says."""
        return identity.key_of(self.items)

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex([item.text for item in self.items])

    def screened(self, folder: Folder, tokenizer: TokenizerSpec, shard: Shard) -> Shard:
        """The shard's entry with a drop list, if it needs one."""
        if not shard.train.documents:
            return shard
        documents = ShardReader(folder.open(shard)).documents(shard.documents("train"))
        decode = decoder(tokenizer.files[MAIN])
        texts = [decode(documents.tokens[start:stop].tolist()) for start, stop in pairwise(documents.offsets.tolist())]
        hits = ((number, self.items[item]) for number, item in self.index.search(texts).items())
        drops = [
            Drop(number, messages.CONTAMINATED.format(item.test_set), item=(item.place, item.text[:_SHOWN]))
            for number, item in hits
        ]
        return with_drops(folder, shard, drops)


def item_text(record: Record, source: Source) -> str:
    """A record's prompt or text. Raises BadRecord if it has neither."""
    setting = source.prompt or source.text or source.messages
    name = setting or next((name for name in _USUAL if columns.optional(record, name) is not None), None)
    if not name:
        raise BadRecord(
            f"cannot tell which column holds the test item; this record has {columns.quoted_names(record)}",
            "Name it, as in decontaminate: [{paths: [test.jsonl], text: COLUMN}]",
        )
    field = _field(name, source.max_record_size)
    value = field.column(record)
    return "\n".join(_asked(value)) if isinstance(value, list) else field.text(record, str)


def _asked(turns: Sequence[Any]) -> Iterator[str]:
    """The texts of a list, or of a chat's user."""
    for turn in turns:
        if not isinstance(turn, dict):
            yield from _asked(turn) if isinstance(turn, list) else [columns.as_text(turn, "the item")]
        elif str(turn.get("role") or turn.get("from") or "user").lower() in ("user", "human"):
            yield from _asked([turn.get("content") or turn.get("value") or turn.get("text")])


@functools.lru_cache(maxsize=64)
def _field(setting: str, max_size: int) -> Field:
    return Field(setting, "text", {}, max_size)
