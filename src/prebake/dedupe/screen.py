"""The items of the test sets that a recipe names under `decontaminate`, and the screening of a shard for them."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from prebake import identity, messages
from prebake.dedupe.contamination import FEWEST_IN_A_TURN, WORDS, ItemIndex, letters_of, turn_key, word_lengths
from prebake.documents import DocumentBatch
from prebake.errors import BadRecord
from prebake.order.arrays import run_of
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

# An item is made of these columns. Only a record that has none of them gives its text.
_USUAL = ("prompt", "question", "problem", "instruction", "query", "input", "messages", "conversations")
NAME_IT = "Name the column, as in decontaminate: [{paths: [test.jsonl], text: COLUMN}]"
_SHOWN = 2000  # characters of an item that a drop list keeps
_DECODED = 2**16  # tokens at once. The library needs over 100 bytes for each
_LONGEST_TURN = 2**14  # characters

# What templates write between turns besides added tokens: a role's name after such a token, or a mark in plain text.
_ROLE = "(?:system|user|human|assistant|model|gpt|instruction|input|response|question|answer)"
_BETWEEN_TURNS = re.compile(
    rf"\A\s*{_ROLE}\n|(?:^|(?<=\s))(?:#+ )?{_ROLE}:|\[/?INST\]|<</?SYS>>|<\|\w+\|>|</?(?:think|start_of_turn)>", re.I
)


class Item(NamedTuple):
    test_set: str
    place: str
    text: str
    turns: tuple[str, ...] = ()  # the other forms in which a turn may ask it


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
        return identity.key_of(identity.MATCHING_VERSION, self.items)

    @cached_property
    def _texts(self) -> list[tuple[int, str]]:
        """What the index holds, after the number of its item. A short turn would be in none of its item's runs."""
        short = [
            (n, turn) for n, item in enumerate(self.items) for turn in item.turns if len(word_lengths(turn)) < WORDS
        ]
        return [*((number, item.text) for number, item in enumerate(self.items)), *short]

    @cached_property
    def index(self) -> ItemIndex:
        return ItemIndex([text for _, text in self._texts])

    @cached_property
    def turns(self) -> dict[tuple[bytes, str], int]:
        """The items that are looked for as whole turns, by `turn_key`: those of which the index has no run."""
        left = [self._texts[number] for number in self.index.unused]
        left += [(number, turn) for number, _ in left for turn in self.items[number].turns]
        return {turn_key(text): number for number, text in left[::-1] if len(word_lengths(text)) >= FEWEST_IN_A_TURN}

    @cached_property
    def unused(self) -> list[Item]:
        """The items that cannot be looked for."""
        left = (self.items[number] for number in self.index.unused if number < len(self.items))
        return [item for item in left if not any(turn_key(text) in self.turns for text in (item.text, *item.turns))]

    def screened(self, folder: Folder, tokenizer: TokenizerSpec, shard: Shard) -> Shard:
        """The shard's entry with a drop list, if it needs one."""
        if not shard.train.documents:
            return shard
        documents = ShardReader(folder.open(shard)).documents(shard.documents("train"))
        letters: list[bytes] = []
        found: dict[int, int] = {}
        for number, texts in groupby(_stretches(documents, tokenizer), itemgetter(0)):
            own = []
            for _, text in texts:
                own.append(letters_of(text))
                if self.turns and len(text) <= _LONGEST_TURN:
                    keys = map(turn_key, {text, *_BETWEEN_TURNS.split(text)})
                    if items := [self.turns[key] for key in keys if key in self.turns]:
                        found.setdefault(number, min(items))
            letters.append(b"".join(own))
        found |= {number: self._texts[text][0] for number, text in self.index.search_letters(letters).items()}
        hits = ((number, self.items[item]) for number, item in found.items())
        drops = [
            Drop(number, messages.CONTAMINATED.format(item.test_set), item=(item.place, item.text[:_SHOWN]))
            for number, item in hits
        ]
        return with_drops(folder, shard, drops)


def _stretches(documents: DocumentBatch, tokenizer: TokenizerSpec) -> Iterator[tuple[int, str]]:
    """Each document's number with its text, cut where a turn may end: at control tokens and the mask's edges."""
    decode, tokens = decoder(tokenizer.files[MAIN]), documents.tokens
    control = np.zeros(tokenizer.vocab_size, np.bool_)
    control[[tokenizer.end_id, *(one.id for one in tokenizer.added if one.special or one.content[:1] in "<[")]] = True
    marks = np.flatnonzero(control[tokens])
    turns = np.flatnonzero(np.diff(documents.trained)) + 1
    edges = np.unique(np.concatenate([documents.offsets, marks, marks + 1, turns]))
    for number, (start, stop) in zip(
        run_of(documents.offsets, edges[:-1]).tolist(), pairwise(edges.tolist()), strict=True
    ):
        while stop - start > _DECODED:
            # The last tokens may be only part of a character.
            for end in range(start + _DECODED, start + _DECODED - 4, -1):
                if not (text := decode(tokens[start:end].tolist())).endswith("\ufffd"):
                    break
            yield number, text
            start = end
        yield number, decode(tokens[start:stop].tolist())


def item_columns(record: Record, source: Source) -> dict[str, list[str]]:
    """What a record asks, by column: a text, or a chat's turns. Raises BadRecord if it has no such column."""
    setting = source.prompt or source.text or source.messages
    present = [name for name in (*_USUAL, "text") if columns.optional(record, name) is not None]
    names = [setting] if setting else [name for name in present if name in _USUAL] or present
    if not names:
        raise BadRecord(
            f"cannot tell which column holds the test item; this record has {columns.quoted_names(record)}", NAME_IT
        )
    found: dict[str, list[str]] = {}
    for name in names:
        field = _field(name, source.max_record_size)
        if isinstance(value := field.column(record), list | str) or not found:  # beside the first, only text counts
            texts = _asked(value) if isinstance(value, list) else [field.text(record, str)]
            found[name] = [text.encode(errors="replace").decode() for text in texts]
    return found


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
