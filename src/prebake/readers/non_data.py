"""Tell data from whatever else lies in a folder."""

import logging
import re

from prebake import files
from prebake.errors import printable
from prebake.files import FileInfo
from prebake.readers.id_files import ID_FORMATS, choose_id_files
from prebake.readers.names import base_name, label_of
from prebake.recipe.schema import Format

_HIDDEN = re.compile(r"(?:^|/)(?:\.|(?:__MACOSX|__pycache__|_temporary|_delta_log|\$RECYCLE\.BIN)/)")
_HOUSEKEEPING = re.compile(
    r"(?:readme|licen[cs]e|changelog)(?:[-_.](?:[a-z]{2}(?:[-_][a-z]{2})?|mit|apache|data))?(?:\.(?:md|txt|rst))?"
    r"|copying|notice|citation\.cff|thumbs\.db|desktop\.ini|requirements\.txt|icon\r"
    r"|(?:dataset_info|dataset_infos|dataset_dict|state|dataset-metadata)\.json"
    r"|_success|_metadata|_common_metadata|_(?:started|committed)_.*|(?:md5|sha\d+)sums(?:\.txt)?"
    r"|~\$.*|#.*#|.*~|.*:zone\.identifier|.*\.(?:lock|bak|orig|old|swp|tmp|crc|md5|sha\d+|pyc)",
    re.IGNORECASE,
)
_PROJECT = (".yaml", ".yml", ".py", ".jinja", ".j2")  # a recipe and what it refers to
_NOTES = (".md", ".markdown", ".rst")


def is_hidden(relative_path: str) -> bool:
    return _HIDDEN.search(relative_path) is not None


def is_housekeeping(url: str) -> bool:
    return _HOUSEKEEPING.fullmatch(base_name(url)) is not None


def is_prebake_folder(names: set[str]) -> bool:
    """Whether these are the names inside a dataset or a cache, which may well lie among its own input."""
    return ".prebake" in names or {"manifest.json", "shards"} <= names


def select_data(found: list[FileInfo], form: Format | None, place: str) -> list[FileInfo]:
    """The files to read, of those that a folder holds. Warns of others that may be data too."""
    candidates = [file for file in found if not file.url.lower().endswith(_PROJECT)]
    formats = {file: label_of(file.url) for file in candidates}
    if form in ID_FORMATS:
        kept = set(choose_id_files(candidates, form))
    elif form:
        # Files that are named as this format, or not named as any; if there are none, the names are wrong.
        alike = {"jsonl": "json", "json": "jsonl", "csv": "tsv", "tsv": "csv"}.get(form)
        named = [file for file in candidates if formats[file].format in (form, alike or form)]
        unnamed = [file for file in candidates if formats[file].format is None]
        bare = {file for file in unnamed if not named or "." not in base_name(file.url) or formats[file].compression}
        kept = bare.union(named) or set(candidates)
    else:
        kept = {file for file in candidates if any(formats[file]) and ".tar." not in base_name(file.url).lower()}
        kept = {file for file in kept if not file.url.lower().endswith(_NOTES)} or kept
        kept = kept or set(choose_id_files(candidates, None))  # beside other data, they are mostly its index
    if kept and (ignored := [file for file in candidates if file not in kept]):
        logging.getLogger("prebake").warning(
            "%s: ignored %s, whose extension is not that of the data. To read such a file, name it in the paths.",
            printable(files.display(place)),
            some_names(ignored),
        )
    return [file for file in candidates if file in kept]


def some_names(found: list[FileInfo]) -> str:
    shown = ", ".join(printable(base_name(file.url)) for file in found[:3])
    return shown if len(found) <= 3 else f"{shown} and {len(found) - 3:,} more"
