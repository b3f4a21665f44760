"""A prepared dataset, open for reading."""

import logging
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from prebake import files
from prebake.errors import UsageError
from prebake.loading.documents import Document, DocumentList
from prebake.loading.info import count_source, describe_pass, info_of
from prebake.loading.order import Order, checked_split
from prebake.loading.rows import Rows
from prebake.loading.sources import StoredSource
from prebake.loading.stored import StoredDataset
from prebake.recipe.schema import Split
from prebake.recipe.values import format_size, parse_cache_limit
from prebake.store.cache import ChunkCache
from prebake.store.folder import Folder
from prebake.store.index import stored_sizes
from prebake.store.manifest import Manifest, opened_in, version_of
from prebake.store.shard import token_dtype
from prebake.store.versions import check_lenders, read_version


class Dataset:
    """A prepared dataset, made by `prebake.open` or `prebake.prepare`. It never writes to its folder.

    >>> data = prebake.open("out")
    >>> data.info()["tokens"], data.documents()[0], data.rows(seq_len=1024)[0]
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        version: str | None = None,
    ) -> None:
        url = files.absolute(url)
        limit = parse_cache_limit(cache_limit)
        self._stored = _opened(url, read_version(url, version), files.absolute(cache) if cache else None, limit)

    def __repr__(self) -> str:
        return f"<prebake dataset at {files.display(self._stored.folder.url)}>"

    @property
    def version(self) -> str:
        """The name by which `prebake.open(path, version=...)` finds this data after a later `prepare`."""
        return version_of(self._stored.manifest)

    def info(
        self,
        global_batch_size: int | None = None,
        *,
        weights: Mapping[str, float] | None = None,
        world_size: int | None = None,
        **row_settings: Any,
    ) -> dict[str, Any]:
        """Exact counts of the train rows, with those of the validation split under "validation". No token is read.

        With a `global_batch_size`, steps are counted too, and with a `world_size` how evenly the ranks work.
        `weights` and `row_settings` are as for `rows`.

        >>> data.info(256, seq_len=4096)["steps"]
        """
        order = self._stored.choose(_with_weights(row_settings, weights)).order(self._stored.data)
        info, validation = info_of(order, global_batch_size, world_size), order.held_out()
        names = [source.name for source in order.sources]
        held_out = [count_source(validation, source)[0].one_pass for source in validation.sources]
        seq_len = info["settings"]["seq_len"]
        for name, counts in zip(names, held_out, strict=True):
            info["sources"][name]["validation"] = describe_pass([counts], seq_len)
        return {**info, "validation": describe_pass(held_out, seq_len)}

    def documents(self, source: str | None = None, split: Split = "train") -> Sequence[Document]:
        """The documents of a `split`, unpacked and in input order: those of one `source`, or else of all.

        >>> print(data.documents("chat", "validation")[0])
        """
        return DocumentList(self._stored, self._stored.sources(source), checked_split(split))

    def rows(
        self,
        split: Split = "train",
        source: str | None = None,
        weights: Mapping[str, float] | None = None,
        **row_settings: Any,
    ) -> Rows:
        """The packed rows of a `split`, in their final order: those of one `source`, or else the mix of all.

        `weights` gives each source's share by its name, and `row_settings` are keys such as `seq_len` and `seed`.
        Whatever is not given is the recipe's. Nothing is tokenized again.

        >>> rows = data.rows(weights={"web": 9, "math": 1}, seq_len=4096, epochs=2)
        """
        if weights is not None and source is not None:
            raise UsageError("Pass source to read one source, or weights to mix several, not both.")
        if source is not None:
            if row_settings.get("stages"):
                raise UsageError("Pass source to read one source, or stages to mix several, not both.")
            row_settings["stages"] = ()
        chosen = self._stored.choose(_with_weights(row_settings, weights), checked_split(split), source)
        check_lenders(
            self._stored.folder,
            [s.entry for s in {s.base: s for s in chosen.read()}.values() if isinstance(s, StoredSource)],
        )
        order = Order(self._stored.data, chosen.read(), chosen.weights, "train", chosen.settings)
        if split != "train":
            order = order.held_out(chosen.settings.num_rows if "num_rows" in row_settings else None)
        order.refuse_empty()
        _warn_of_thrashing(order)
        return Rows(order, row_settings)

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer into `folder`, with the chat template, added tokens and stop tokens of this data.

        Call it after saving the model there: the stop tokens are added to the model's generation_config.json.

        >>> model.save_pretrained("model")
        >>> data.save_tokenizer("model")
        """
        from prebake.records.serving import save_tokenizer

        save_tokenizer(self._stored.folder.url, self._stored.tokenizer, os.fspath(folder))


def stored_of(data: Dataset) -> StoredDataset:
    """What lies behind a dataset, for the other packages of prebake. It is no part of the public interface."""
    return data._stored  # noqa: SLF001


def dataset_of(url: str, manifest: Manifest) -> Dataset:
    """The dataset that a build returned. The folder's own manifest may be another recipe's by now."""
    data = Dataset.__new__(Dataset)
    data._stored = _opened(url, manifest)  # noqa: SLF001
    return data


def _opened(url: str, manifest: Manifest, cache: str | None = None, limit: int | None = None) -> StoredDataset:
    remote = files.is_remote(url) or any(files.is_remote(lender.url) for lender in manifest.lenders())
    folder = Folder(url, ChunkCache(cache, limit) if remote else None)
    return StoredDataset(folder, opened_in(folder, manifest))


def _warn_of_thrashing(order: Order) -> None:
    """Warn if remote rows are shuffled across more data than the cache holds."""
    cache = order.folder.cache
    if not (order.folder.remote and cache and order.settings.shuffle and order.split == "train"):
        return
    size = 0.0
    for reading in {reading.source.base: reading for reading in order.readings.values()}.values():
        shards = reading.source.totals["train"].kept.tokens * token_dtype(order.tokenizer.vocab_size).itemsize
        size += shards * min(1, reading.sizes.window / stored_sizes(reading.source, "train").sum())
    if size > cache.limit:
        logging.getLogger("prebake").warning(
            f"These rows are shuffled across {format_size(size)} of {files.display(order.folder.url)}, but the "
            f"cache holds {format_size(cache.limit)}, so it would thrash: the same data would be downloaded many "
            f"times. Pass a shuffle_window of about {format_size(cache.limit / 2)}, or raise cache_limit."
        )


def _with_weights(row_settings: Mapping[str, Any], weights: Mapping[str, float] | None) -> Mapping[str, Any]:
    if not isinstance(weights, Mapping | None):
        raise UsageError('weights must map the names of sources to numbers, such as {"web": 0.9, "chat": 0.1}.')
    for name, weight in (weights or {}).items():
        if not isinstance(weight, Real):
            raise UsageError(f'The weight of source "{name}" cannot be {weight!r}. Give a number, 0 or more.')
    return row_settings if weights is None else {**row_settings, "weights": {n: float(w) for n, w in weights.items()}}
