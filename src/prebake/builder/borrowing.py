"""Sources that are another prepared dataset, the lender. Its shards are listed in the manifest, and never copied."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from prebake import files
from prebake.errors import DataError, StorageError, UsageError, suggestion
from prebake.images import PROCESSOR
from prebake.recipe.schema import JUDGED_KINDS, Source
from prebake.records.fields import is_template
from prebake.records.serving import stored_spec
from prebake.store.companion import read_places, write_origins
from prebake.store.folder import Folder, Lender, borrowed_name
from prebake.store.index import joined_indexes
from prebake.store.manifest import (
    ColumnFacts,
    Manifest,
    SourceEntry,
    TokenizerEntry,
    read_manifest,
    read_tokenizer,
    version_of,
)
from prebake.store.shard import Shard, token_dtype
from prebake.store.versions import read_version
from prebake.tokenizer.finding import MAIN
from prebake.tokenizer.spec import TokenizerSpec, vocabulary_of


def settle_loan(source: Source, tokenizer: TokenizerSpec, output: str | None) -> Source:
    """A borrowing source with its version, kind and chat template filled in, once the lender has been checked."""
    if not (url := source.prepared):
        return source
    if files.is_sealed(url):
        raise UsageError(
            f"{_place(source)}, whose password or query no manifest may hold.\nUse a bucket, a mount or an open server."
        )
    if output and os.path.realpath(output) == os.path.realpath(url):
        raise UsageError(f"{_place(source)}, which is the output itself.\nName another folder as the output.")
    if output and files.is_remote(output) and not files.is_remote(url):
        logging.getLogger("prebake").warning(
            f"{_place(source)}, a local folder, and nothing is copied to {files.display(output)}. Every machine that "
            "trains needs that folder at the same path. If they lack it, borrow from a copy in a bucket."
        )
    try:
        lender = read_version(url, source.version)
        if not source.version and output:
            lender = _as_first_borrowed(source, url, lender, output)
    except StorageError as error:
        raise StorageError(f"{_place(source)}, which cannot be opened.\n{error}") from None
    entry = lent_sources(source, lender)[0]
    _check_tokenizer(source, url, lender.tokenizer, tokenizer)
    labels = "labels" if entry.kind == "tokens" and entry.fine_tuning else None  # they make ready ids examples
    source = replace(source, **_template_settings(source, lender, tokenizer))
    images = "images" if any(shard.images for one in lent_sources(source, lender) for shard in one.shards) else None
    if images and read_tokenizer(url, lender.tokenizer, PROCESSOR) != tokenizer.processor:
        raise UsageError(
            f"{_place(source)}, whose images were counted by another processor than this recipe's.\n"
            f"Give this recipe the lender's tokenizer, {lender.tokenizer.name}, and the same processor_args."
        )
    return replace(source, version=version_of(lender), kind=entry.kind, labels=labels, images=images)


def borrowed_entry(source: Source, folder: Folder) -> SourceEntry:
    """The manifest's entry for a settled source, still without its packing. Its origins are written to `folder`."""
    url, version = source.prepared or "", source.version or ""
    entries = lent_sources(source, read_version(url, version))
    further = (lender for entry in entries for lender in entry.lenders or ())
    return replace(
        entries[0],
        name=source.name,
        weight=source.weight,
        skips={},  # those were no records of this run
        records=0,
        notes=dict(sum((Counter(entry.notes) for entry in entries), Counter[str]())),
        shards=[borrowed(shard, url) for entry in entries for shard in entry.shards],
        index=joined_indexes([entry.index for entry in entries]),
        repeats=UNSET,
        columns=_common_columns(entries),
        origins=write_origins(folder, (places for entry in entries for places in read_places(Folder(url), entry))),
        lenders=list(dict.fromkeys([Lender(url, version), *further])),
    )


def _common_columns(entries: Sequence[SourceEntry]) -> dict[str, ColumnFacts]:
    """The kept columns that all of these sources have, and of one type."""
    common = set.intersection(*({(name, facts.type) for name, facts in one.columns.items()} for one in entries))
    return {name: facts for name, facts in entries[0].columns.items() if (name, facts.type) in common}


def borrowed(shard: Shard, lender: str) -> Shard:
    """A shard's entry with paths that name its lender."""

    def lent(path: str) -> str:
        folder, _, name = path.partition("/")
        return f"{folder}/{borrowed_name(name, lender)}"

    drops = replace(shard.drops, path=lent(shard.drops.path)) if shard.drops else shard.drops
    companion = shard.companion and replace(shard.companion, key=borrowed_name(shard.companion.key, lender))
    columns = replace(shard.columns, path=lent(shard.columns.path)) if shard.columns else shard.columns
    return replace(shard, path=lent(shard.path), companion=companion, drops=drops, columns=columns)


def lent_sources(source: Source, lender: Manifest) -> list[SourceEntry]:
    """The lender's sources that become this one."""
    names = [entry.name for entry in lender.sources]
    if source.source is not None:
        if source.source not in names:
            hint = suggestion(source.source, names)
            raise UsageError(f'{_place(source)}, which has no source "{source.source}". {hint}')
        return [lender.sources[names.index(source.source)]]
    kinds = {(entry.kind, entry.fine_tuning) for entry in lender.sources}
    if len(names) > 1 and (len(kinds) > 1 or lender.sources[0].weight is not None or _is_particular(lender)):
        raise UsageError(
            f"{_place(source)}, whose sources have weights, stages, lenders or different kinds, and do not merge.\n"
            f"List it once for each that you want, with `source` set to one of: {', '.join(names)}."
        )
    return lender.sources


def _is_particular(lender: Manifest) -> bool:
    """Whether it has stages, or sources that are borrowed or judged, which lose their meaning when merged."""
    return bool(lender.rows.stages or lender.lenders() or lender.sources[0].kind in JUDGED_KINDS)


def _template_settings(source: Source, lender: Manifest, ours: TokenizerSpec) -> dict[str, Any]:
    """The settings that name, under this tokenizer, the template that rendered the borrowed chats."""
    written = {entry.name for entry in lent_sources(source, lender)}
    recipe = {"sources": [some for some in lender.recipe.get("sources", ()) if some["name"] in written]}
    if not (uses := lender.tokenizer.used_by(recipe).template_uses):
        return {}
    first, template = uses[0], uses[0].chat_template
    if any(replace(use, source=first.source) != first for use in uses):
        logging.getLogger("prebake").warning(
            f"{_place(source)}, whose sources use different chat templates, or different template_args. A saved "
            f'tokenizer gets that of "{first.source}". To keep the others too, list it once for each `source`.'
        )
    if not is_template(template or "") and not lender.tokenizer.folder.endswith(ours.key):
        theirs = stored_spec(source.prepared or "", lender.tokenizer).templates
        template = template if theirs == ours.templates else theirs.get(template or "default")
    return {"chat_template": template, "template_args": first.template_args}


def _as_first_borrowed(source: Source, url: str, present: Manifest, output: str) -> Manifest:
    """The version of the lender that the output has borrowed already, or else the present one."""
    former = _former_entry(source, output)
    if not former or not former.lenders or (pinned := former.lenders[0].version) == version_of(present):
        return present
    same = False
    with suppress(UsageError):  # the source has gone from it
        same = _checksums(lent_sources(source, present)) == _checksums([former])
        if same and _common_columns(lent_sources(source, present)).keys() > former.columns.keys():
            return present  # it has only gained columns
    go_on = f'To take its present data, give the source version: "{version_of(present)}".'
    try:
        lender = read_version(url, pinned)
    except StorageError:
        if same:
            return present
        raise DataError(
            f"{_place(source)}, which has changed and no longer keeps version {pinned}.\n{go_on} "
            "Saved states will then not resume as they are."
        ) from None
    if not same:
        logging.getLogger("prebake").warning(f"{_place(source)}, which has changed. It stays at {pinned}. {go_on}")
    return lender


def _former_entry(source: Source, output: str) -> SourceEntry | None:
    try:
        manifest = read_manifest(output)
    except StorageError:
        return None
    keys = ("name", "prepared", "source")
    same = any(all(written.get(key) == getattr(source, key) for key in keys) for written in manifest.recipe["sources"])
    return next((entry for entry in manifest.sources if same and entry.name == source.name), None)


def _checksums(entries: Sequence[SourceEntry]) -> list[str]:
    return [shard.content for entry in entries for shard in entry.shards]


def _check_tokenizer(source: Source, url: str, theirs: TokenizerEntry, ours: TokenizerSpec) -> None:
    """Each of the lender's ids must stand for the same token here. This tokenizer may have more."""
    place = f"{_place(source)}, which was made with {theirs.name}"
    if (stored := read_tokenizer(url, theirs)) != ours.files[MAIN]:
        known = vocabulary_of(ours.files[MAIN])
        for token, number in vocabulary_of(stored).items():
            if known.get(token) != number:
                here = f"id {known[token]}" if token in known else "no token"
                raise UsageError(
                    f"{place}. There {token!r} is id {number}, and in {ours.name} it is {here}.\n"
                    "Use that tokenizer, or prepare the lender's inputs with this one."
                )
    if token_dtype(theirs.vocab_size) != token_dtype(ours.vocab_size):
        raise UsageError(f"{place}, whose ids are stored in fewer bytes.\nPrepare its inputs with this tokenizer.")
    if theirs.end_id != ours.end_id:
        logging.getLogger("prebake").warning(
            f"{place} and the end token {theirs.end_id}. Its documents keep it; this recipe's is {ours.end_id}."
        )


def _place(source: Source) -> str:
    return f'Source "{source.name}" borrows from {files.display(source.prepared or "")}'
