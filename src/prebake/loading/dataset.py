"""A prepared dataset, open for reading."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from prebake import files
from prebake.errors import DataError, UsageError, suggestion
from prebake.loading.changes.saved import weighted_names
from prebake.loading.documents import Document, DocumentList
from prebake.loading.info import count_pass, describe_pass
from prebake.loading.order import judged_kind
from prebake.loading.prepared import PreparedOrder
from prebake.loading.rows import Rows
from prebake.loading.stored import StoredDataset
from prebake.migrations.reasons import reworded
from prebake.recipe.schema import SPLITS, Split
from prebake.recipe.values import parse_cache_limit
from prebake.store.cache import ChunkCache
from prebake.store.folder import Folder
from prebake.store.manifest import Manifest, version_of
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
        self._stored = _opened(
            url, reworded(read_version(url, version)), files.absolute(cache) if cache else None, limit
        )

    def __repr__(self) -> str:
        return f"<prebake dataset at {files.display(self._stored.folder.url)}>"

    @property
    def version(self) -> str:
        """The name by which `prebake.open(path, version=...)` finds this data after a later `prepare`."""
        return version_of(self._stored.manifest)

    def info(
        self, global_batch_size: int | None = None, *, weights: Mapping[str, float] | None = None, **row_settings: Any
    ) -> dict[str, Any]:
        """Exact counts of the train rows, with those of the validation split under "validation". No token is read.

        With a `global_batch_size`, steps are counted too. `weights` and `row_settings` are as for `rows`.

        >>> data.info(256, seq_len=4096)["steps"]
        """
        sources = self._stored.manifest.sources
        info = self._stored.order("train", sources, self._stored.weights(weights), row_settings).info(global_batch_size)
        held_out = list(map(count_pass, self._stored.order("validation", sources, None, row_settings).layouts))
        seq_len = info["settings"]["seq_len"]
        for source, counts in zip(sources, held_out, strict=True):
            info["sources"][source.name]["validation"] = describe_pass([counts], seq_len)
        return {**info, "validation": describe_pass(held_out, seq_len)}

    def documents(self, source: str | None = None, split: Split = "train") -> Sequence[Document]:
        """The documents of a `split`, unpacked and in input order: those of one `source`, or else of all.

        >>> print(data.documents("chat", "validation")[0])
        """
        return DocumentList(self._stored, self._stored.sources(source), _checked(split))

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

        Here `shuffle_window` is the bytes of shards whose rows are shuffled together, by default all of them. In a
        stream it counts bytes of input instead.

        >>> rows = data.rows(weights={"web": 9, "math": 1}, seq_len=4096, epochs=2)
        """
        if weights is not None and source is not None:
            raise UsageError("Pass source to read one source, or weights to mix several, not both.")
        mix = self._stored.weights(weights) if _checked(split) == "train" and source is None else None
        if source is not None:
            if row_settings.get("stages"):
                raise UsageError("Pass source to read one source, or stages to mix several, not both.")
            row_settings["stages"] = ()
        names = weighted_names(mix, self._stored.settings(row_settings).stages)
        sources = [entry for entry in self._stored.sources(source) if names is None or entry.name in names]
        check_lenders(self._stored.folder, sources)
        order = self._stored.order(split, sources, mix, row_settings)
        self._refuse_empty(order)
        order.warn_of_thrashing()
        return Rows(order)

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer into `folder`, with the chat template, added tokens and stop tokens of this data.

        Call it after saving the model there: the stop tokens are added to the model's generation_config.json.

        >>> model.save_pretrained("model")
        >>> data.save_tokenizer("model")
        """
        from prebake.records.serving import save_tokenizer

        save_tokenizer(self._stored.folder.url, self._stored.tokenizer, os.fspath(folder))

    def _refuse_empty(self, order: PreparedOrder) -> None:
        if order.split == "validation":
            if not order.length:
                names = ", ".join(f'"{source.name}"' for source in order.sources)
                way_out = "Prepare it with a larger share held out, such as --validation 0.01."
                raise DataError(
                    f"{files.display(self._stored.folder.url)} has no validation rows in {names}.\n"
                    + (_all_too_long(order) if any(layout.shards for layout in order.layouts) else way_out)
                )
            return
        for source, layout in zip(order.sources, order.layouts, strict=True):
            if layout.rows:
                continue
            held_out = not layout.shards and any(shard.validation.documents for shard in source.shards)
            if held_out and order.length and not order.weights:
                logging.getLogger("prebake").warning(f'Source "{source.name}" gives validation rows only.')
                continue
            way_out = "Check its paths, its skips in prebake info and the share held out, or give it a weight of 0."
            if layout.stored["documents"]:
                way_out = _all_too_long(order)
            elif layout.shards:
                way_out = (
                    "dedupe or decontaminate dropped all its documents; prebake show --dropped says why. "
                    "Remove it from the recipe, or give it a weight of 0."
                )
            raise DataError(f'Source "{source.name}" is empty: it has no train rows.\n{way_out}')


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
    return StoredDataset(Folder(url, ChunkCache(cache, limit) if remote else None), manifest)


def _all_too_long(order: PreparedOrder) -> str:
    other_way = "" if judged_kind(order) else ", or set overlong to split"
    return f"All its documents are too long for a row, and were dropped. Raise seq_len{other_way}."


def _checked(split: Split) -> Split:
    if split not in SPLITS:
        raise UsageError(f"There is no split {split!r}. {suggestion(str(split), SPLITS)}")
    return split
