"""A source's layout for any row settings: the stored one, or one packed once per machine."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from prebake import files, identity
from prebake.files.local import explained
from prebake.identity import layout_key
from prebake.loading.layout import Layout
from prebake.recipe.schema import RowSettings, Split
from prebake.store.block import LeftOut
from prebake.store.cache import machine_cache
from prebake.store.folder import LAYOUTS, Folder
from prebake.store.lazy_shards import with_documents
from prebake.store.manifest import Page, SourceEntry
from prebake.store.pages import contents_of, group_pages, naming_records, pack_page
from prebake.store.sealed import seal, unseal

_SLOW_SHARDS = 1000  # packing more than this is a wait worth explaining


def layout_of(
    folder: Folder,
    source: SourceEntry,
    split: Split,
    settings: RowSettings,
    left_out: LeftOut | None = None,
    numbers: Sequence[int] | None = None,
) -> Layout:
    """The rows of a source, or of the shards at the positions `numbers`, without the tokens that are `left_out`."""
    key = layout_key(settings, split)
    if key in source.layouts and left_out is None and numbers is None:
        return Layout(folder, folder, source, source.layouts[key], split, settings)
    shards = with_documents(source.shards, split) if numbers is None else [source.shards[n] for n in numbers]
    if not shards:
        return Layout(folder, folder, source, [], split, settings)

    cache = machine_cache()
    name = identity.repacking_key(settings, split, source.fine_tuning, contents_of(shards, left_out))
    index = files.join(cache, LAYOUTS, f"{name}.json")
    pages = _read_index(cache, index)
    if pages is None:
        from filelock import SoftFileLease

        if len(shards) > _SLOW_SHARDS:
            purpose = (
                "for the rest of its pass. This happens once on each machine."
                if left_out
                else "for row settings that it was not prepared with. This happens once on each machine; to avoid it, "
                "run prebake prepare with them."
            )
            logging.getLogger("prebake").warning(
                f'Packing the {len(shards):,} shards of source "{source.name}" {purpose}'
            )
        with explained("write", index):
            os.makedirs(os.path.dirname(index), exist_ok=True)
            with SoftFileLease(f"{index}.lease"):
                pages = _read_index(cache, index)
                if pages is None:
                    with naming_records(folder, source):
                        pages, first = [], 0
                        for page in group_pages(shards, split, settings):
                            omitted = left_out and left_out.from_shard(first)
                            pages.append(pack_page(folder, cache, page, split, settings, source.fine_tuning, omitted))
                            first += len(page)
                    files.write(index, [seal(pages)])
    return Layout(folder, Folder(cache), source, pages, split, settings, numbers)


def _read_index(cache: str, index: str) -> list[Page] | None:
    """The cached pages, or None unless all of them are there: users may delete any part of the cache."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        pages = unseal(files.read(index), list[Page])
        if all(files.stat(files.join(cache, page.path)).size == page.size for page in pages):
            return pages
    return None
