"""Files that a dataset borrows from another, its lender.

Their paths name the lender, so whatever holds a shard can open it: shards/s3%3A%2F%2Fteam%2Ftokens/KEY.safetensors
stands for s3://team/tokens/shards/KEY.safetensors.
"""

from urllib.parse import quote, unquote

import msgspec

from prebake import files
from prebake.errors import MissingFile


class Lender(msgspec.Struct, frozen=True):
    url: str
    version: str


def borrowed_name(name: str, lender: str) -> str:
    """What a borrower calls a file of this name. One that the lender has itself borrowed keeps its name."""
    return name if "/" in name else f"{quote(lender, safe='').replace('.', '%2E')}/{name}"


def lender_of(path: str) -> tuple[str, str] | None:
    """The lender's address and the path there, if this path of a stored file is a borrowed one."""
    if "%2F" not in path or path.count("/") < 2:
        return None
    folder, lender, name = path.split("/", 2)
    return unquote(lender), f"{folder}/{name}"


def withdrawn(lender: str, path: str) -> MissingFile:
    return MissingFile(
        f"This dataset borrows from {files.display(lender)}, which no longer has {path}: the lender was moved, or "
        "prepared anew and cleaned.\nRestore it, or correct the source's `prepared` or `version` and prepare again."
    )
