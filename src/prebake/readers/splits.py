"""The split that a file of records belongs to by its name, in a folder such as train.jsonl, dev.jsonl, test.jsonl."""

import re
from collections.abc import Collection, Iterable

from prebake.files import FileInfo
from prebake.files.addresses import WILDCARD
from prebake.readers.names import label_of
from prebake.recipe.schema import Source

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_ANY_WORD = "|".join(_SPLIT_OF)
_AMONG_OTHER_WORDS = re.compile(rf"(?<![^-._ /\d])({_ANY_WORD})(?=[-._ /\d])", re.IGNORECASE)
_ALONE = re.compile(rf"(?<![^/])({_ANY_WORD})(?:[-_ \d]|of)*[./]", re.IGNORECASE)
_REVISION = re.compile(r"^(hf://[^@]+)@[^/]*")


def splits_of(source: Source, found: list[FileInfo]) -> dict[FileInfo, str]:
    """The split of each file that is named for one. A file that the source names directly has none."""
    roots = sorted(map(_root_of, source.paths), key=len, reverse=True)
    named = {_REVISION.sub(r"\1", path) for path in source.paths}
    below = {}
    for file in found:
        url = _REVISION.sub(r"\1", file.url)
        if url not in named and (source.format or label_of(url).format or "text") != "text":
            below[file] = next((url.removeprefix(root) for root in roots if url.startswith(root)), "")

    def split_of(path: str, pattern: re.Pattern[str]) -> str | None:
        return _SPLIT_OF[match[1].lower()] if (match := pattern.search(path)) else None

    # Beside a file that is named for training, test_sft.jsonl is a split. Without one, dev_notes.jsonl is none.
    has_train = any(split_of(path, _AMONG_OTHER_WORDS) == "train" for path in below.values())
    pattern = _AMONG_OTHER_WORDS if has_train else _ALONE
    return {file: split for file, path in below.items() if (split := split_of(path, pattern))}


def _root_of(path: str) -> str:
    """The folder that a path spells out. A glob that spells out a split, as test/*.jsonl does, asks for it."""
    path = _REVISION.sub(r"\1", path)
    wildcard = WILDCARD.search(path)
    return (path[: wildcard.start()].rpartition("/")[0] if wildcard else path.rstrip("/")) + "/"


def named_for(split: str, names: Iterable[str]) -> dict[str, str]:
    """Those of a dataset's splits that are named for this one, as test_sft is for test, each with its other words."""
    matches = ((name, _AMONG_OTHER_WORDS.search(f"{name} ")) for name in names)
    return {
        name: (name[: match.start()] + name[match.end() :]).strip("-._ ")
        for name, match in matches
        if match and _SPLIT_OF[match[1].lower()] == split
    }


def split_meant(wanted: str, names: Collection[str]) -> str | None:
    """The split of this name, or else the only one that is named for it."""
    others = list(named_for(wanted, names))
    return wanted if wanted in names else others[0] if len(others) == 1 else None
