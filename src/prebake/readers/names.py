"""What a file's name says of its content."""

from typing import NamedTuple

from prebake.files import without_query
from prebake.recipe.schema import Format

_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "ldjson", "jl"), "jsonl"),
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("txt", "text", "md", "markdown", "rst"), "text"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    "json": "json",
    "csv": "csv",
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


class Label(NamedTuple):
    format: Format | None
    compression: str | None


def base_name(url: str) -> str:
    return without_query(url).rpartition("/")[2]


def label_of(url: str) -> Label:
    suffixes = base_name(url).lower().rstrip().split(".")[1:]
    compression = _COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in _COMPRESSIONS else None
    named = _FORMATS.get(suffixes[-1]) if suffixes else None
    # In "a.parquet.gzip" the suffix names the codec inside the file.
    return Label(named, None if named == "parquet" else compression)
