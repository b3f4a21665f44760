"""Tell data from whatever else lies in a folder."""

import logging
import re

from prebake import files
from prebake.errors import first_few, printable
from prebake.files import FileInfo
from prebake.readers.names import ID_FORMATS, base_name, choose_id_files, label_of
from prebake.readers.stored import refusal
from prebake.recipe.schema import Source

ABOUT = "__about__"  # the folder beside an export's data. pyarrow and `datasets` pass over a name like this
_HIDDEN = re.compile(rf"(?:^|/)(?:\.|(?:{ABOUT}|__MACOSX|__pycache__|_temporary|_delta_log|\$RECYCLE\.BIN)/)")
_HOUSEKEEPING = re.compile(
    r"(?:readme|licen[cs]e|changelog)(?:[-_.](?:[a-z]{2}(?:[-_][a-z]{2})?|mit|apache|data))?(?:\.(?:md|txt|rst))?"
    r"|copying|notice|citation\.cff|thumbs\.db|desktop\.ini|(?:requirements|robots)\.txt|icon\r"
    r"|(?:dataset_info|dataset_infos|dataset_dict|state|dataset-metadata)\.json"
    r"|_success|_metadata|_common_metadata|_(?:started|committed)_.*|(?:md5|sha\d+)sums(?:\.txt)?"
    r"|~\$.*|#.*#|.*~|.*:zone\.identifier|.*\.(?:lock|bak|orig|old|swp|tmp|crc|md5|sha\d+|pyc)",
    re.IGNORECASE,
)
_PROJECT = (".yaml", ".yml", ".py", ".jinja", ".j2")  # a recipe and what it refers to
_NOTES = (".md", ".markdown", ".rst")
_PACKED = r"pdf|docx?|xlsx?|pptx?|od[pst]|epub|zip|7z|rar|tar(?:\.\w+)?|tgz"  # these may hold text or records
_BINARY = re.compile(
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|ico|avif|heic|mp[34]|m4a|wav|flac|ogg|opus|avi|mov|mkv|webm|[ot]tf|woff2?|eot"
    rf"|(?P<packed>{_PACKED})|jar|whl|exe|dll|so|dylib|o|a|class|wasm"
    r"|bin|idx|index|faiss|np[yz]|pkl|pickle|pth?|ckpt|safetensors|gguf|onnx|model|h5|hdf5|db|sqlite3?)$",
    re.IGNORECASE,
)
# Files that are left out pass for notes and scripts while they are this few and this small, or smaller than the data.
_FEW, _SMALL = 3, 2**16


def is_hidden(relative_path: str) -> bool:
    return _HIDDEN.search(relative_path) is not None


def is_housekeeping(url: str) -> bool:
    return _HOUSEKEEPING.fullmatch(base_name(url)) is not None


def is_prebake_folder(names: set[str]) -> bool:
    """Whether these are the names inside a dataset or a cache, which may well lie among its own input."""
    return ".prebake" in names or {"manifest.json", "shards"} <= names


def select_data(found: list[FileInfo], source: Source, place: str) -> list[FileInfo]:
    """The files to read, of those that a folder holds. Others that may be data too are warned of, or refused."""
    form = source.format
    if form == "text":
        candidates = [file for file in found if not _belongs_to_recipe(file, source)]
    else:
        candidates = [file for file in found if not file.url.lower().endswith(_PROJECT)]
    formats = {file: label_of(file.url) for file in candidates}
    if form in ID_FORMATS:
        kept = set(choose_id_files(candidates, form))
    elif form:
        # Files that are named as this format, or not named as any; if there are none, the names are wrong.
        alike = {"jsonl": "json", "json": "jsonl", "csv": "tsv", "tsv": "csv"}.get(form)
        named = [file for file in candidates if formats[file].format in (form, alike or form)]
        unnamed = [file for file in candidates if formats[file].format is None]
        if form == "text":  # text goes by any extension, as code does
            bare = {file for file in unnamed if not _is_binary(file)}
        else:
            bare = {f for f in unnamed if not named or "." not in base_name(f.url) or formats[f].compression}
        kept = bare.union(named) or set(candidates)
    else:
        kept = {file for file in candidates if any(formats[file]) and not _is_binary(file)}
        if any(formats[file].format != "text" for file in kept):  # beside records, Markdown describes them
            kept = {file for file in kept if not file.url.lower().endswith(_NOTES)}
        kept = kept or set(choose_id_files(candidates, None))  # beside other data, they are mostly its index
        _refuse_if_outweighed(kept, [file for file in found if file not in kept], place)
    if kept and (ignored := [file for file in candidates if file not in kept]):
        logging.getLogger("prebake").warning(
            "%s: ignored %s, whose extension is not that of the data. To read such a file, name it in the paths.",
            printable(files.display(place)),
            some_names(ignored),
        )
    return [file for file in candidates if file in kept]


def _refuse_if_outweighed(kept: set[FileInfo], left_out: list[FileInfo], place: str) -> None:
    # A paper or the downloaded archive often lies beside the data, but many of them are the data.
    packed = [file for file in left_out if (match := _BINARY.search(base_name(file.url))) and match["packed"]]
    others = [file for file in left_out if not _is_binary(file)] + (packed if len(packed) > _FEW else [])
    size = sum(file.size for file in others)
    if kept and size > sum(file.size for file in kept) and (len(others) > _FEW or size > _SMALL):
        form = label_of(min(kept).url).format
        only = f"pass --format {form}" if form and form != "text" else "name them, or a glob with their extension"
        both = "unpack or convert them" if _is_binary(others[0]) else "pass their --format, such as text"
        raise refusal(
            place,
            f"the extensions choose {some_names(sorted(kept))} as the data, but most of the folder is "
            f"{some_names(others)}",
            f"To read the latter, {both}. To read only the former, {only}",
        )


def _is_binary(file: FileInfo) -> bool:
    return _BINARY.search(base_name(file.url)) is not None


def _belongs_to_recipe(file: FileInfo, source: Source) -> bool:
    """Whether this is a recipe, or the source's transform or chat template."""
    module = base_name((source.transform or "").rpartition(":")[0]).removesuffix(".py").rpartition(".")[2]
    if base_name(file.url) in (f"{module}.py", base_name(source.chat_template or "")):
        return True
    if not file.url.endswith((".yaml", ".yml")):
        return False
    keys = set(re.findall(rb"(?m)^(\w+):", files.read(file.url, 0, min(file.size, _SMALL)) if file.size else b""))
    return bool(keys & {b"sources", b"paths"} and keys & {b"tokenizer", b"format"})


def some_names(found: list[FileInfo]) -> str:
    return printable(first_few([base_name(file.url) for file in found]))
