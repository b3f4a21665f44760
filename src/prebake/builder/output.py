"""The output folder: reserving it, marking it finished, and knowing when it needs no work."""

import os
from itertools import chain
from typing import NamedTuple

import msgspec

from prebake import files
from prebake.errors import StorageError, UsageError
from prebake.files.local import explained
from prebake.identity import COMPANION_VERSION, MATCHING_VERSION, canonical, checksum_of
from prebake.images import PROCESSOR
from prebake.records.kinds import KINDS
from prebake.store.folder import IMAGES, MANIFEST, TENSOR_FOLDERS, TOKENIZERS, WORK, Folder, lender_of
from prebake.store.images import images_of
from prebake.store.manifest import (
    Manifest,
    NewerFormat,
    encode_manifest,
    faulty_tokenizer_files,
    manifest_checksum,
    read_manifest,
)
from prebake.store.sealed import read_json
from prebake.store.versions import replace_manifest

_FINISHED = f"{WORK}/finished.json"


class _Mark(msgspec.Struct):
    stamp: str  # of the inputs
    manifest: str  # its checksum
    engine: str
    revisions: dict[str, int] = {}  # of the code that built it


class Finished(NamedTuple):
    """A dataset that was prepared from the present inputs."""

    manifest: Manifest
    engine: str
    current: bool  # False if an earlier release built it, and this one has something to add or to correct


def reserve(output: str) -> None:
    """Mark a folder as prebake's. One that holds anything else is refused, so that nothing of the user's is lost."""
    if not files.is_remote(output) and os.path.isfile(output):
        raise UsageError(f"{files.display(output)} is a file. Name a folder as the output.")
    present = set(files.names(output)) - {"lost+found"}
    ours = WORK in present
    if MANIFEST in present:
        try:
            ours = bool(read_manifest(output))
        except NewerFormat:
            raise
        except StorageError:
            pass
    if present and not ours:
        raise UsageError(
            f"{files.display(output)} is not empty and is not a prebake dataset (it holds {min(present)}).\n"
            "Name a new or empty folder as the output."
        )
    if files.is_remote(output):
        files.write(files.join(output, WORK, "claimed"), [b"prebake\n"], replace=False)
    else:
        with explained("write", output):
            os.makedirs(os.path.join(output, WORK), exist_ok=True)


def can_write(output: str) -> bool:
    """Whether this process may write to the folder, which it finds out by trying."""
    try:
        files.write(files.join(output, WORK, "claimed"), [b"prebake\n"])
    except (StorageError, UsageError):
        return False
    return True


def find_finished(output: str, stamp: str, processor: bytes = b"") -> Finished | None:
    """The dataset in this folder, if the inputs with this stamp were prepared here and every file is in place.

    The `processor` is no part of a stamp, since it matters only if the dataset has images.
    """
    try:
        mark = read_json(files.join(output, _FINISHED), _Mark)
        if not mark or mark.stamp != stamp:
            return None
        manifest = read_manifest(output, checksum=mark.manifest)
    except StorageError:
        return None
    if manifest.tokenizer.has_images and manifest.tokenizer.files[PROCESSOR] != checksum_of(processor):
        return None
    folders = (*TENSOR_FOLDERS, IMAGES) if manifest.tokenizer.has_images else TENSOR_FOLDERS
    sizes = {file.url: file.size for name in folders for file in files.walk(files.join(output, name))}
    images = images_of(Folder(output), (shard for shard in manifest.shards() if not lender_of(shard.path)))
    own = (stored for stored in chain(manifest.stored(), images) if not lender_of(stored.path))
    try:
        whole = all(sizes.get(files.join(output, stored.path)) == stored.size for stored in own)
    except StorageError:  # a shard's table of images is damaged
        return None
    if not whole or faulty_tokenizer_files(output, manifest.tokenizer):
        return None
    return Finished(manifest, mark.engine, mark.revisions == _revisions(manifest))


def publish(output: str, manifest: Manifest, stamp: str, engine: str) -> None:
    """Write the manifest, which makes the folder a dataset."""
    data = encode_manifest(manifest)
    replace_manifest(output, data)
    mark = _Mark(stamp, manifest_checksum(data), engine, _revisions(manifest))
    files.write(files.join(output, _FINISHED), [canonical(mark)])


def remove_temporary_files(output: str) -> None:
    """Delete what killed workers left half written. Only for the holder of the lease."""
    parents = (files.join(output, name) for name in (TOKENIZERS, IMAGES))
    nested = [path for parent in parents for name in files.names(parent) if os.path.isdir(path := f"{parent}/{name}")]
    for folder in (output, *(files.join(output, name) for name in TENSOR_FOLDERS), *nested):
        for name in files.names(folder):
            if name.endswith(files.TEMPORARY):
                files.remove(files.join(folder, name))


def _revisions(manifest: Manifest) -> dict[str, int]:
    used = {source.kind for source in manifest.sources}
    steps = {"companions": COMPANION_VERSION}
    if manifest.recipe.get("dedupe") or manifest.recipe.get("decontaminate"):
        steps["matching"] = MATCHING_VERSION
    return steps | {name: kind.revision for name, kind in KINDS.items() if name in used}
