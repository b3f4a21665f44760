"""An export from start to end: choose what it holds, write it unless it is there already, and sum it up."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from prebake import files
from prebake.builder.exported import facts_of
from prebake.documents import DocumentBatch
from prebake.errors import DataError
from prebake.export import checks, mds, megatron
from prebake.export.about import RECORDS, write_about
from prebake.export.chunks import RECORD, document_chunks, row_chunks
from prebake.export.destination import Destination
from prebake.identity import key_of, stated
from prebake.loading.dataset import Dataset, stored_of
from prebake.loading.rows import order_of
from prebake.loading.selection import Selection
from prebake.loading.state import described_order
from prebake.order.arrays import offsets_of
from prebake.readers.non_data import ABOUT
from prebake.recipe.schema import SPLITS, RowSettings, Split
from prebake.store.index import Fingerprint
from prebake.store.manifest import SourceEntry


def export(
    data: Dataset,
    to: str,
    destination: str,
    *,
    split: Split | None = None,
    source: str | None = None,
    row_settings: Mapping[str, Any] | None = None,
    filters: Mapping[str, Any] = {},
    drop_masks: bool = False,
    origins: bool = False,
) -> str:
    """Write documents, or rows if there are `row_settings`, and return a summary.

    `filters` are the row settings that choose documents, which hold for both.
    Without a `split`, the format `datasets` gets every split that has documents, and the others get the train split.
    """
    path = checks.local_path(destination, to)
    stored = stored_of(data)
    chosen = {name: stored.choose(filters, name, source, mixed=False) for name in SPLITS}
    sources = [entry for entry in stored.manifest.sources if entry.name in {s.base for s in chosen["train"].sources}]
    left_out = [] if source or split == "validation" else _never_read(sources, stored.manifest.rows)
    sources = [entry for entry in sources if entry.name not in left_out]
    checks.check_format(sources, to, drop_masks, origins)
    documents = {name: sum(s.kept(name).documents for entry in sources for s in entry.shards) for name in SPLITS}
    both = to == "datasets" and split is None and documents["validation"]
    splits = SPLITS if both else (split or "train",)
    if not documents[splits[0]]:
        raise DataError(f"There are no {splits[0]} documents to export.\nSee what the dataset holds with prebake info.")
    masked = [entry.name for entry in sources if _has_masks(entry, splits)]
    turns = to == "mds" and not drop_masks and bool(masked or any(entry.fine_tuning for entry in sources))
    row_settings = _rows_for(to, turns, row_settings)
    if to == "megatron":
        checks.check_megatron([] if drop_masks else masked, row_settings)

    identified = {each["name"] for each in stored.manifest.recipe["sources"] if each.get("id")}
    # Borrowed shards have the ids that their lender's recipe named.
    records = any(entry.columns or entry.lenders or entry.name in identified for entry in sources)
    chunks: dict[str, Iterator[DocumentBatch]] = {}
    length = 0
    orders: list[Any] = []
    for name in splits:
        if row_settings is None:
            checks.warn_of_weights(sources, name, to)
            own = chosen[name]._replace(sources=[each for each in chosen[name].sources if each.base not in left_out])
            orders.append([Selection.of(each, name, own.settings) for each in own.sources])
            chunks[name] = document_chunks(stored.selected(own, name), not drop_masks, origins, records)
            continue
        # Beside the train rows, num_rows is about those alone.
        given = {key: value for key, value in row_settings.items() if key != "num_rows" or name == splits[0]}
        rows = data.rows(name, source, **given, **filters)
        checks.check_rows(rows, to, turns, drop_masks)
        orders.append((described_order(order_of(rows)), stated(rows.settings)))
        chunks[name] = row_chunks(rows, not drop_masks, origins, records)
        length = rows.settings.seq_len

    tokenizer, names = stored.tokenizer, {entry.name for entry in sources}
    tokenizer = replace(tokenizer, template_uses=[use for use in tokenizer.template_uses if use.source in names])
    contents = [_content(entry, origins, records) for entry in sources]
    key = key_of(to, splits, drop_masks, orders, tokenizer.files, tokenizer.template_uses, contents)
    target = Destination(path, key, megatron.SUFFIXES if to == "megatron" else ())
    place = files.display(path) + (".bin and .idx" if to == "megatron" else "")
    if target.is_finished():
        return f"This export is in {place} already. Nothing was written."
    facts = facts_of(stored.folder.url, tokenizer, sources)
    noun = "documents" if row_settings is None else "rows"
    notes = [f"A row has up to {length:,} tokens."] if length else []
    layout = [f"The layout is llm-foundry's for {'fine-tuning (turns)' if turns else 'pretraining (tokens)'}."]
    with target.staged() as staged:
        folder, prefix = os.path.split(staged)  # only Megatron has a prefix
        (about := Path(folder, ABOUT, prefix)).mkdir(parents=True)
        written = {name: _Counted(some, about / RECORDS.format(name), turns) for name, some in chunks.items()}
        if to == "megatron":
            megatron.write_megatron(written[splits[0]], staged, tokenizer.vocab_size)
        elif to == "mds":
            _write_mds(written[splits[0]], staged, turns)
        else:
            from prebake.export import tables

            if to == "datasets":
                tables.write_dataset_dict(written, staged, key)
            else:
                tables.write_parquet(written[splits[0]], staged, facts, bridge=to != "parquet")
        amounts = {name: f"{n.items:,} {noun}, {n.tokens:,} tokens" for name, n in written.items()}
        notes += layout if to == "mds" else []
        notes += ["The loss masks were dropped: every token is trained."] if drop_masks and masked else []
        write_about(about, prefix, to, stored.folder.url, tokenizer, facts.tokenizer, sources, amounts, notes)

    lines = [f"Exported {n.items:,} {name} {noun} ({n.tokens:,} tokens) to {place}" for name, n in written.items()]
    card = files.display(os.path.join(path.removesuffix(prefix), ABOUT, prefix, "README.md"))
    lines.append(f"{card} says how to load it, with its tokenizer.")
    if left_out:
        lines.append(f"Left out for a weight of 0: {', '.join(left_out)}. Export one with --source.")
    if to == "mds":
        lines += layout
    if drop_masks and masked:
        lines.append(f"The loss masks of {', '.join(masked)} were dropped: every token is trained.")
    if "validation" not in splits and (held_out := documents["validation"]):
        lines.append(f"The {held_out:,} held-out documents are not in it: export them with --split validation.")
    return "\n".join(lines)


def _rows_for(to: str, turns: bool, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The row settings with the format's own defaults, or None if it gets documents."""
    if to == "mds" and not turns:
        # llm-foundry cuts each sample at max_seq_len and shuffles by itself, so its converters concatenate in order.
        return {"packing": "concat", "shuffle": False, **(given or {})}
    if (to == "datasets" or turns) and given is not None:
        # axolotl, LLaMA-Factory and llm-foundry's fine-tuning would not see where the documents of a row end.
        return {"packing": "none", "stride": None, "attend_across": False, **given}
    return (given or {}) if to == "megatron-bridge" else given


def _never_read(sources: Sequence[SourceEntry], rows: RowSettings) -> list[str]:
    """The sources with a weight of 0 in every stage, other than those that are there for validation alone."""
    unweighted = (entry for entry in sources if entry.weight == 0 and entry.totals["train"].kept.documents)
    return [entry.name for entry in unweighted if not any(stage.weights.get(entry.name) for stage in rows.stages)]


def _has_masks(entry: SourceEntry, splits: Sequence[Split]) -> bool:
    counts = (shard.counts(split) for shard in entry.shards for split in splits)
    return any(count.trained_tokens < count.tokens for count in counts)


def _content(entry: SourceEntry, origins: bool, records: bool) -> Any:
    """All of a source that bears on an export, and nothing that changes when the same input is prepared elsewhere."""
    checksums = [
        [file.checksum for file in shard.files()] if origins or records else shard.content for shard in entry.shards
    ]
    return replace(
        entry,
        shards=checksums,
        index=None,
        index_file=None,
        totals={},
        fingerprint=Fingerprint(),
        repeats=UNSET,
        origins=entry.origins if origins else None,
    )


class _Counted:
    """Passes chunks on to a writer. It counts their samples and tokens, and writes a line for each to `records`."""

    def __init__(self, chunks: Iterable[DocumentBatch], records: Path, trained_only: bool) -> None:
        self._chunks, self._records, self._trained_only = chunks, records, trained_only
        self.items = self.tokens = self.untrained = 0

    def __iter__(self) -> Iterator[DocumentBatch]:
        for whole in self._chunks:
            chunk = whole
            if self._trained_only:
                chunk = whole.take(np.flatnonzero(np.diff(offsets_of(whole.trained)[whole.offsets])))
                self.untrained += len(whole) - len(chunk)
            if RECORD in chunk.columns:
                with self._records.open("ab") as file:
                    file.write(msgspec.json.Encoder().encode_lines(chunk.columns[RECORD]))
            self.items += len(chunk.offsets) - 1
            self.tokens += len(chunk.tokens)
            yield chunk


def _write_mds(chunks: _Counted, folder: str, turns: bool) -> None:
    if not turns:
        mds.write_tokens(chunks, folder)
        return
    counts = mds.write_turns(chunks, folder) + Counter({"have nothing to train, and are left out": chunks.untrained})
    for remark, count in counts.items():
        checks.warn(f"{count:,} samples {remark}.")
