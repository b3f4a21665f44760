"""The manifests that `prepare` has replaced. Each stays a readable dataset until `clean`, since no shard is deleted."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prebake import files
from prebake.errors import StorageError, UsageError
from prebake.files import FileInfo
from prebake.files.addresses import is_web
from prebake.store.folder import (
    IMAGES,
    MANIFEST,
    MATCHING,
    RECORDS,
    SIGNATURES,
    TENSOR_FOLDERS,
    TOKENIZERS,
    WORK,
    Folder,
    lender_of,
    withdrawn,
)
from prebake.store.images import images_of
from prebake.store.manifest import Manifest, SourceEntry, read_manifest, sealed_version
from prebake.store.outline import OUTLINES

VERSIONS = "versions"

_VERSION = "[0-9a-f]{16}"
_LISTING = f"{WORK}/versions.txt"  # for readers on a web server, which lists no folder
# Only names that prebake gives: whatever else somebody has put here stays.
_OURS = re.compile(
    rf"({'|'.join(TENSOR_FOLDERS)})/[0-9a-f]{{32}}\.(safetensors|rows)|{TOKENIZERS}/[0-9a-f]+/.+"
    rf"|{IMAGES}/[0-9a-f]{{2}}/[0-9a-f]{{32}}"
    rf"|({VERSIONS}|{OUTLINES})/{_VERSION}\.json|({SIGNATURES}|{MATCHING})/.+"
    rf"|{RECORDS}/[0-9a-f]{{32}}\.\w+|.*{re.escape(files.TEMPORARY)}"
)


def version_path(version: str) -> str:
    return f"{VERSIONS}/{version}.json"


def replace_manifest(root: str, data: bytes) -> None:
    """Publish a manifest, after keeping the one that was there as a version, if that was sound."""
    with suppress(FileNotFoundError):
        former = files.read(files.join(root, MANIFEST))
        if former != data and (version := sealed_version(former)):
            files.write(files.join(root, version_path(version)), [former])
            files.write(files.join(root, _LISTING), ["\n".join(earlier_versions(root)).encode()])
    files.write(files.join(root, MANIFEST), [data])


def earlier_versions(root: str) -> list[str]:
    """The versions that were replaced at some time, and that `clean` has not removed."""
    try:
        if is_web(root):
            listed = re.findall(_VERSION, files.read(files.join(root, _LISTING)).decode(errors="replace"))
            return [version for version in listed if files.exists(files.join(root, version_path(version)))]
        names = files.names(files.join(root, VERSIONS))
    except (FileNotFoundError, StorageError, UsageError):
        return []
    return sorted(name.removesuffix(".json") for name in names if re.fullmatch(rf"{_VERSION}\.json", name))


def read_version(root: str, version: str | None) -> Manifest:
    """The manifest of this version, be it an earlier one or the present one. None stands for the present one."""
    named = isinstance(version, str) and re.fullmatch(_VERSION, version)
    if not (named and files.exists(files.join(root, version_path(named[0])))):
        present = read_manifest(root)
        if version in (None, present.checksum):
            return present
        # A prepare may have replaced it since the first look.
        if not (named and files.exists(files.join(root, version_path(named[0])))):
            known = ", ".join(dict.fromkeys([str(present.checksum), *earlier_versions(root)]))
            raise StorageError(
                f"{files.display(root)} has no version {version!r}: the name is wrong, or prebake clean removed it.\n"
                f"Choose from these, of which the first is the present one: {known}."
            )
    return read_manifest(root, name=version_path(named[0]))


def check_lenders(folder: Folder, sources: Iterable[SourceEntry]) -> None:
    """Fail now, and not hours into a run, if these sources borrow shards that their lenders no longer have."""
    for source in sources:
        try:
            for lender in source.lenders or ():
                read_version(lender.url, lender.version)
        except StorageError:  # a later version may still list the same shards
            for shard in source.shards:
                if (lent := lender_of(shard.path)) and not files.exists(folder.address(shard.path)):
                    raise withdrawn(*lent) from None


def used_paths(root: str, manifests: Iterable[Manifest]) -> set[str]:
    """The files that these manifests of the dataset at `root` need."""
    used: set[str] = set()
    for manifest in manifests:
        used.update(stored.path for stored in manifest.stored())
        own = (shard for shard in manifest.shards() if not lender_of(shard.path))
        used.update(image.path for image in images_of(Folder(root), own))
        used.update(f"{manifest.tokenizer.folder}/{name}" for name in manifest.tokenizer.files)
        for source in manifest.recipe.get("sources", ()):  # `verify --retokenize` and origins need its records
            paths = (*source.get("paths", ()), *source.get("validation_paths", ()))
            used.update(f"{RECORDS}/{path.rpartition(f'/{RECORDS}/')[2]}" for path in paths if f"/{RECORDS}/" in path)
    return used


def unused_files(root: str, used: set[str]) -> Iterator[FileInfo]:
    """The files that prebake wrote here, other than those with the `used` paths."""
    for file in files.walk(root):
        path = file.url.removeprefix(files.join(root, ""))
        if _OURS.fullmatch(path) and path not in used:
            yield file
