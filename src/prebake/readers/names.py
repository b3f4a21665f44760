"""What a file's name says of its content: its format, its compression, and whether it holds ready ids."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prebake import files
from prebake.files import FileInfo, without_query
from prebake.readers.stored import refusal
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
ID_FORMATS = ("megatron", "npy")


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


def is_array(url: str, form: Format | None) -> bool:
    return form == "npy" or (form is None and _has_suffix(url, ".npy"))


def choose_id_files(found: list[FileInfo], form: Format | None) -> list[FileInfo]:
    """The files of ids among a folder's. Beside its pairs Megatron keeps arrays, which hold indices and no ids."""
    urls = {file.url for file in found}
    pairs = [file for file in found if form != "npy" and _is_half(file.url) and _other_half(file.url) in urls]
    return pairs or [file for file in found if form != "megatron" and _has_suffix(file.url, ".npy")]


def with_other_halves(listed: Iterable[FileInfo], form: Format | None) -> Iterator[FileInfo]:
    """The files, with each of Megatron's pairs as its .idx and then its .bin, whichever of the two was named."""
    known = {file.url: file for file in listed}
    for file in known.values():
        if form not in (None, "megatron") or not _is_half(file.url):
            if form == "megatron":
                raise refusal(file.url, "Megatron's files end in .idx and .bin", "Name one of a pair, or drop --format")
            yield file
            continue
        other = _other_half(file.url)
        try:
            pair = file, known.get(other) or files.stat(other)
        except (FileNotFoundError, IsADirectoryError):
            if form or _has_suffix(file.url, ".idx"):
                raise refusal(file.url, f"{files.display(other)} is missing", "Put both files side by side") from None
            yield file  # some other binary file, which its reader will tell
        else:
            yield from pair if _has_suffix(file.url, ".idx") else pair[::-1]


def indices_of(listed: list[FileInfo], form: Format | None) -> dict[FileInfo, FileInfo]:
    """For each .bin of a listing, its .idx."""
    known = {file.url: file for file in listed if form in (None, "megatron") and _is_half(file.url)}
    halves = ((file, known.get(_other_half(url))) for url, file in known.items() if _has_suffix(url, ".bin"))
    return {file: index for file, index in halves if index}


def _has_suffix(url: str, suffix: str) -> bool:
    return files.without_query(url).endswith(suffix)


def _is_half(url: str) -> bool:
    return files.without_query(url).endswith((".idx", ".bin"))


def _other_half(url: str) -> str:
    path = files.without_query(url)
    return path[:-3] + ("bin" if path.endswith(".idx") else "idx") + url[len(path) :]
