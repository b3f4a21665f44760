"""The errors that users see, and the helpers that word them. A message names the place, the cause and the way out."""

import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType


class PrebakeError(Exception):
    """Anything prebake can explain. The command prints it without a traceback.

    A message may quote a file's name or its content, so it is shown without terminal codes, and never at great length.
    """

    def __str__(self) -> str:
        return fit_to_show(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class UsageError(PrebakeError, ValueError):
    """A recipe, flag or argument is wrong."""


class DataError(PrebakeError):
    """An input file or one of its records cannot be used."""


class StorageError(PrebakeError):
    """A dataset, disk or bucket cannot be read or written."""


class MissingFile(StorageError):
    """A file that a dataset lists is gone."""

    url = ""


class DamagedFile(MissingFile):
    """A file that a dataset lists is not as it was written, and so as good as gone. A cache can build it again."""


class BadRecord(Exception):
    """One record cannot be used. The pipeline adds its place and the offer of `--on-error skip`.

    `cause` starts in lower case and `way_out` with a capital; neither ends in a full stop.
    """

    def __init__(self, cause: str, way_out: str = "Correct the record") -> None:
        super().__init__(cause, way_out)
        self.cause = cause
        self.way_out = way_out


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}, which is not installed.\nIn a clone of prebake, run: pip install '.[{extra}]'"
        ) from None


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise UsageError("prebake does not support Windows: run it on Linux, for example under WSL.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    from difflib import get_close_matches

    choices = sorted(known)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def first_few(names: Sequence[str], shown: int = 3) -> str:
    """A list for a message, such as "a, b, c and 20 more"."""
    return ", ".join(names[:shown]) + f" and {len(names) - shown:,} more" * (len(names) > shown)


# Control characters other than tab and newline, lone surrogates, and the marks that reorder text.
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Users' text with everything that a terminal would obey spelled out instead."""
    return re.sub(_UNPRINTABLE, lambda match: match[0].encode("unicode_escape").decode(), text)


_LONGEST_LINE, _LONGEST_MESSAGE = 2_000, 10_000  # characters


def fit_to_show(message: str) -> str:
    """A printable message of bounded length. Middles are left out, since the place is first and the way out last."""
    lines = (_shortened(line, _LONGEST_LINE) for line in printable(message).split("\n"))
    return _shortened("\n".join(lines), _LONGEST_MESSAGE)


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = limit // 2 - 30  # of each end, which leaves room for the note
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"
