"""Take an address apart, show it without its password or its query, and match it against a glob pattern."""

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]*)://")
_WEB = ("http", "https")
_WITHOUT_QUERIES = ("s3", "s3a", "gs", "gcs", "hf")  # a ? is a wildcard there, or part of a name
_HOST = r"(?:\[[\w:.%]+\]|[^:/?#@\[\]]+)"
_PORT = r"(?::0*(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_END = r"(?=[/?#]|\Z)"
WILDCARD = re.compile(r"[*?\[]")


class Address(NamedTuple):
    """The parts of an address, each as written. `login` and `query` are secret, and None where there is none."""

    scheme: str
    login: str | None  # user:password
    place: str  # host, port and path
    query: str | None

    def __str__(self) -> str:
        login = "" if self.login is None else f"{self.login}@"
        query = "" if self.query is None else f"?{self.query}"
        return f"{self.scheme}://{login}{self.place}{query}"

    @property
    def has_broken_host(self) -> bool:
        """Whether a web address has no port after its host's colon. That may be the start of a password, cut off."""
        return self.scheme.lower() in _WEB and not re.match(rf"{_HOST}?(?:{_PORT}|:){_END}", self.place)

    @property
    def may_hide_password(self) -> bool:
        """Whether what reads as a short host name and a path may be a password, as in https://me:12/34@example.org."""
        host, colon, _ = re.split("[/?#]", self.place)[0].partition(":")
        unlikely = self.scheme.lower() in _WEB and "." not in host and host != "localhost" and host[:1] != "["
        return unlikely and (bool(colon) or self.login is not None) and "@" in f"{self.place}{self.query}"


def parse(url: str) -> Address | None:
    """The parts of a remote address, or None for a local path.

    An address that is valid is read as the standard says. In any other, the login may hold / ? and #, as keys in
    base64 do, and ends at the first @ that a host follows.
    """
    if not (start := _SCHEME.match(url)):
        return None
    scheme, rest = start[1].lower(), url[start.end() :]
    host = _HOST + ("" if scheme in _WITHOUT_QUERIES else _PORT) + _END
    match = re.match(rf"(?:([^/?#]*)@)?(?={host})", rest) or re.match(rf"(?s)(.*?)@(?={host})", rest)
    match = match or re.match(r"(?s)(.*)@", rest)
    login = match[1] if match else None
    if scheme == "hf" and ":" not in (login or ""):  # hf://gpt2@main names a revision
        login = None
    rest = rest if login is None else rest[len(login) + 1 :]
    place, mark, query = (rest, "", "") if scheme in _WITHOUT_QUERIES else rest.partition("?")
    return Address(start[1], login, place, query if mark else None)


def is_remote(url: str) -> bool:
    return _SCHEME.match(url) is not None


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_fixed(url: str) -> bool:
    """Whether what lies at this address can never change, as on the hub at a commit."""
    return url.startswith("hf://") and re.match(r"hf://(?:[^/@]+/){0,2}[^/@]+@[0-9a-f]{40}(?:/|$)", url) is not None


def without_query(url: str) -> str:
    """A path or an address up to the end of its file's name."""
    return url.partition("?")[0] if is_web(url) else url


def redact(text: str) -> str:
    """An address without its login and its query.

    Any other text is taken for a message from another library, where an address can only be guessed to end at a space.
    """
    if "://" not in text:
        return text
    if not (address := parse(text)):
        return re.sub(r"(?<![a-zA-Z0-9+])[a-zA-Z][a-zA-Z0-9+]*://\S*", lambda word: redact(word[0]), text)
    place = address.place.partition(":")[0] + ":***" if address.has_broken_host else address.place
    return f"{address.scheme}://{place}"


def display(url: str) -> str:
    """A path as messages give it: short, and without credentials."""
    if not (address := parse(url)):
        return url.removeprefix(os.path.join(os.getcwd(), ""))
    if address.may_hide_password:
        return f"{address.scheme}://***@{address.place.rpartition('@')[2] if '@' in address.place else '***'}"
    return redact(url)


def censored(text: str) -> str:
    """One word or value that a user gave, fit to be repeated. An address in it is taken to run to its end."""
    start = re.search(r"[a-zA-Z][a-zA-Z0-9+]{0,30}://", text)
    return text[: start.start()] + display(text[start.start() :]) if start else text


def display_value(value: Any) -> str:
    """The `repr` of a value that a user gave, without the credentials of any address in it."""

    def public(item: Any) -> Any:
        if isinstance(item, str):
            return censored(item)
        if type(item) in (list, tuple):
            return type(item)(map(public, item))
        return {public(key): public(inner) for key, inner in item.items()} if type(item) is dict else item

    try:
        return repr(public(value))
    except RecursionError:  # a list that holds itself
        return f"this {type(value).__name__}"


def is_dot_name(name: str, part: str, is_folder: bool) -> bool:
    """Whether `part` of a pattern passes over this name as on a disk, where no wildcard matches a first dot."""
    return name.startswith(".") and not part.startswith(".")


def matches(
    names: Sequence[str], parts: Sequence[str], passed_over: Callable[[str, str, bool], bool] = is_dot_name
) -> bool:
    """Whether a path fits a pattern, both split at their slashes.

    `**` stands for any number of names, but for at least one at the pattern's end. `passed_over` takes a name, a part,
    and whether more names follow, and tells which names that part must not match.
    """
    reached = {0}  # each number of names that the parts so far can cover
    for number, part in enumerate(parts, 1):
        after = set(reached) if part == "**" and number < len(parts) else set()
        for at, name in enumerate(names):
            follows = at in reached or (part == "**" and at in after)
            if follows and fnmatchcase(name, part) and not passed_over(name, part, at + 1 < len(names)):
                after.add(at + 1)
        reached = after
    return len(names) in reached
