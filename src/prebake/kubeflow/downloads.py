"""Tell Kubeflow's stock initializers to download what the job reads, and no more."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from prebake.errors import UsageError
from prebake.kubeflow.job import DATASET, MODEL, Job

_PLAIN = re.compile(r"[\w./=+-]*")  # means nothing to a glob, to the kubelet or in a list with commas
_MOST_PATTERN_BYTES = 8_000

_warn = logging.getLogger("prebake").warning


class Download(NamedTuple):
    uri: str
    ignored: list[str]  # fnmatch patterns: of paths in a hub repository, or of whole keys in a bucket


def plan_downloads(job: Job, read: Sequence[str], has_transform: bool) -> dict[str, Download]:
    """The downloads by the path that they fill. `read` has the recipe's paths and globs, relative to the dataset."""
    downloads = {}
    if job.dataset_uri:
        downloads[DATASET] = _download(job.dataset_uri, _wanted(job, read, has_transform))
    if job.model_uri:
        downloads[MODEL] = _download(job.model_uri, [""])
    if not job.region and any(download.uri.startswith("s3://") for download in downloads.values()):
        unless = f"Unless the Secret {job.secret} has REGION, the" if job.secret else "The"
        _warn(f'{unless} s3:// initializer asks for the region "auto", which AWS does not have. Pass --region.')
    return downloads


def ignore_all_but(prefixes: Collection[str]) -> list[str]:
    """Patterns that match the paths that start with none of `prefixes`, since the initializers take no list to allow.

    For "ab" they are "[!a]*" and "a[!b]*". A path that is itself the start of a prefix, such as "a", is let through.
    """
    # Many or long prefixes are cut short until the patterns fit into a variable. That only lets more through.
    for length in (256, 128, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1):
        patterns = _departures({prefix[:length] for prefix in prefixes})
        if len(",".join(patterns).encode()) <= _MOST_PATTERN_BYTES:
            break
    return patterns


def _departures(prefixes: set[str]) -> list[str]:
    """One pattern for each place at which a path can part from all the prefixes."""
    following = defaultdict(set)
    for prefix in prefixes:
        for end, character in enumerate(prefix):
            if prefix[:end] in prefixes:
                break
            following[prefix[:end]].add(character)
    return [f"{start}[!{''.join(sorted(rest, key=_dash_last))}]*" for start, rest in sorted(following.items())]


def _wanted(job: Job, read: Sequence[str], has_transform: bool) -> list[str]:
    """The starts of the paths to download. An empty one stands for everything."""
    extra = [os.path.normpath(path) for path in job.download or ()]
    if outside := [path for path in extra if path.startswith(("/", "../")) or path == ".."]:
        raise UsageError(f"--download cannot be {outside[0]!r}. Give a path in the dataset, such as images, or a dot.")
    if not extra and (has_transform or not read):
        if "" not in map(_start_of, read):
            why = "a transform may open any of its files" if read else "the recipe names none of its files"
            _warn(f"All of {job.dataset_uri} will be downloaded, since {why}. Name what is needed with --download.")
        return [""]
    return [_start_of(path) for path in (*read, *extra)]


def _start_of(path: str) -> str:
    """The common beginning of all the files that a path or a glob names."""
    if path == ".":
        return ""
    if path.endswith((".idx", ".bin")):  # Megatron's files come in pairs
        path = path[:-3] + "*"
    return _plain_start(path + "/")


def _download(uri: str, wanted: Sequence[str]) -> Download:
    if uri.startswith("hf://"):
        return Download(uri, ignore_all_but(wanted))
    # The initializer lists by plain prefix, so that "web" would also bring "web-old/". A key with a dot may be a file,
    # and cannot be given a slash: the patterns then keep its neighbours out.
    key = uri.removeprefix("s3://").partition("/")[2].lstrip("/")
    if key and not key.endswith("/") and "." not in os.path.basename(key):
        uri, key = f"{uri}/", f"{key}/"
    patterns = ignore_all_but([_plain_start(os.path.join(key, start)) for start in wanted])
    return Download(uri, [pattern for pattern in patterns if pattern.startswith(key)])  # the rest is not even listed


def _plain_start(text: str) -> str:
    match = _PLAIN.match(text)
    return match[0] if match else ""


def _dash_last(character: str) -> tuple[bool, str]:
    """At the end of a class of characters, a dash makes no range."""
    return character == "-", character
