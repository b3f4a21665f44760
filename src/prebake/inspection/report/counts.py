"""What `info` says at any row settings, without packing a large dataset again and without storing a layout."""

from collections.abc import Sequence
from math import ceil
from typing import Any

from msgspec.structs import replace

from prebake.identity import layout_key
from prebake.inspection.report.sample import Sample
from prebake.loading.prepared import PreparedOrder
from prebake.loading.stored import StoredDataset
from prebake.recipe.schema import RowSettings
from prebake.store.folder import Folder
from prebake.store.manifest import Page, SourceEntry
from prebake.store.pages import count_packed, naming_records

_LONGEST_ROW = 2**30


def neighbours(settings: RowSettings) -> list[RowSettings]:
    """These settings with rows from a quarter to four times as long. A stride keeps its share of the row."""
    given, stride = settings.seq_len, settings.stride
    return [
        replace(settings, seq_len=length, stride=stride and max(1, stride * length // given))
        for length in (given // 4, given // 2, given, given * 2, given * 4)
        if 2 <= length <= _LONGEST_ROW
    ]


def counts_at(
    data: StoredDataset, samples: Sequence[Sample], settings: RowSettings, global_batch_size: int | None = None
) -> dict[str, Any]:
    """The train split's `info`. `estimated` says, of it and of each source, whether a sample was scaled up."""
    key = layout_key(settings, "train")
    sources = [
        sample.source if key in sample.source.layouts else _counted(data.folder, sample, settings) for sample in samples
    ]
    order = PreparedOrder(data.folder, data.manifest.tokenizer, sources, data.weights(None), "train", settings)
    info = order.info(global_batch_size)
    for sample in samples:
        info["sources"][sample.source.name]["estimated"] = sample.partial and key not in sample.source.layouts
    return {**info, "estimated": any(source["estimated"] for source in info["sources"].values())}


def _counted(folder: Folder, sample: Sample, settings: RowSettings) -> SourceEntry:
    """The source with a layout that has counts but no file, which is all that `info` looks at."""
    source = sample.source
    with naming_records(folder, source):
        packed = count_packed(folder, sample.shards, "train", settings, source.fine_tuning)
    counts = {
        name: round(count * (sample.token_scale if name.endswith("tokens") else sample.document_scale))
        for name, count in packed.items()
    }
    rows = ceil(packed["rows"] * sample.token_scale)
    pages = [Page("", 0, "", (rows,), counts | {"shards": sample.out_of})] if sample.shards else []
    return replace(source, layouts={layout_key(settings, "train"): pages})
