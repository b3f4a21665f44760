"""Every key and fingerprint: what names a stored file, what decides its reuse, and what a saved state must match.

They take plain values, and never prebake's own source, the name of a class, or the wording of a message.

    tokenizer_key, transform_key, the settings  ->  settings_key  ->  source_key  +  unit_digest  ->  unit_key
    settings_key, the files' names and sizes    ->  task_key, by which a saved state knows a task again
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from prebake.files import Chunk, redact, unsealed
from prebake.recipe.schema import Recipe, Settings, Source

# Part of every shard's name. Raise it when the same input and settings must give other documents than before.
BUILD_VERSION = 2
# Raise it when companions must hold more. Those of stored shards are then written again, and the shards stay.
COMPANION_VERSION = 2
# Raise it when other documents must be dropped, or signatures or the working files of a search take another form.
MATCHING_VERSION = 2
# The transforms that ship with prebake have fixed keys, so that editing their source rebuilds nothing.
OWN_TRANSFORM_KEYS = {"prebake.fms.handlers:apply": "17b969863137910e8b3788dc64157529"}

# A source's settings that say where its records lie or how it is used, and not how a record becomes a document.
_NOT_TOKENIZING = (
    "name",
    "weight",
    "paths",
    "dataset",
    "config",
    "split",
    "revision",
    "limit",
    "id",
    "keep",
    "guessed",
    "transform_files",
    "image_folder",
)
# What S3, Google Cloud, CloudFront and Azure sign with. Other parameters may say which file is meant.
_SIGNING = re.compile(
    r"(?<=[?&])(x-(amz|goog)-[\w-]+|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy|sig|se|st)=[^&]*",
    re.IGNORECASE,
)
_HUB_COMMIT = re.compile(r'("hf://[^"@]+)@[0-9a-f]{40}/')

Range = tuple[str, int, int]  # a file's address, and the first and the last byte plus one


def canonical(value: Any) -> bytes:
    """JSON that is the same for equal values."""
    return msgspec.json.encode(value, order="deterministic")


def key_of(*values: Any) -> str:
    """A hash of these JSON values, fit to be the name of a file."""
    return xxhash.xxh3_128_hexdigest(canonical(values))


def number_of(*values: Any) -> int:
    """A hash of these JSON values that fits an int64."""
    return xxhash.xxh3_64_intdigest(canonical(values)) >> 1


def checksum_of(data: Chunk) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def content_key(chunks: Iterable[Chunk]) -> tuple[str, int]:
    """A hash of these bytes, and their length."""
    hasher, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        hasher.update(chunk)
        size += len(chunk)
    return hasher.hexdigest(), size


def stated(settings: Settings) -> dict[str, Any]:
    """Settings as manifests and states hold them. Defaults are written out, since a later release may have others."""

    def plain(value: Any) -> Any:
        if isinstance(value, Settings):
            return stated(value)
        if isinstance(value, tuple):
            return list(map(plain, value))
        return msgspec.to_builtins(value, str_keys=True, order="deterministic")

    # Functions are hashed separately, and a manifest keeps warnings with their sources.
    values = msgspec.structs.asdict(settings)
    return {name: plain(value) for name, value in values.items() if name not in ("functions", "warnings")}


def unsigned(value: Any) -> str:
    """JSON that stays the same when the addresses in it are signed anew."""
    if "://" not in (text := canonical(value).decode()):
        return text
    text = unsealed(text, lambda secret: json.dumps(secret, ensure_ascii=False)[1:-1])
    return re.sub(r'"(?i:https?)://[^"?]*\?[^"]*', lambda url: _SIGNING.sub("", url[0]), text)


# What a shard is made of.


def tokenizer_key(stored_files: Iterable[bytes]) -> str:
    """A hash of the files that a dataset keeps of its tokenizer."""
    return xxhash.xxh3_128_hexdigest(" ".join(map(xxhash.xxh3_128_hexdigest, stored_files)).encode())


def transform_key(module: str, function: str, sources: Mapping[str, bytes]) -> str:
    """A hash of a transform's code. `sources` holds that of its module, and of the local modules that it imports."""
    own = OWN_TRANSFORM_KEYS.get(f"{module}:{function}")
    return own or xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([module, function, sorted(sources.items())]))


def watching_key(transform: str, contents: Sequence[str]) -> str:
    """The key of a transform together with the `content_key` of each data file that it reads."""
    return key_of(transform, contents) if contents else transform


def settings_key(source: Source, tokenizer: str, transform: str | None) -> str:
    """A hash of the settings that turn records into documents, with the keys of its tokenizer and transform."""
    settings = {name: value for name, value in source.not_default().items() if name not in _NOT_TOKENIZING}
    if source.validation_by == "tokens":  # the names of stored shards leave it out
        del settings["validation_by"]
    return key_of(tokenizer, transform, settings)


def source_key(settings: str, engine: str) -> str:
    """Part of the name of each of a source's shards."""
    return key_of(BUILD_VERSION, engine, settings)


def unit_digest(sections: Iterable[tuple[msgspec.Struct, int | None, memoryview]]) -> str:
    """A hash of a unit's content and how it parses. Each section is a parser, a limit of records, and the bytes."""
    hasher = xxhash.xxh3_128()
    for parser, limit, data in sections:
        hasher.update(msgspec.json.encode((parser, limit, len(data))))
        hasher.update(data)
    return hasher.hexdigest()


def unit_key(source: str, digest: str) -> str:
    return key_of(source, digest)


def shard_key(unit: str, checksum: str) -> str:
    """Names a shard. If a unit later gives other documents, as when an image is edited, they get another name."""
    return key_of(unit, checksum)


def split_lot(ids: Chunk) -> int:
    """A hash of a document's ids or prompt that decides whether it is held out, so that duplicates share a split."""
    return xxhash.xxh3_64_intdigest(ids)


# What a run has done already. No shard or state holds these, so they may change between releases.


def reuse_key(source: str, revision: int, id_column: str | None) -> str:
    """A hash of all that decides a source's shards and their companions. `revision` is that of its kind of data."""
    return key_of(source, COMPANION_VERSION, revision, id_column)


def companion_key(reuse: str, digest: str, ids: Any) -> str:
    """Names a companion. `ids` are the columns of a table that its unit's digest leaves out."""
    return key_of(reuse, digest, msgspec.to_builtins(ids, str_keys=True))


def inputs_stamp(recipe: Recipe, tokenizer: str, transforms: Sequence[str | None], listed: Any) -> str:
    """A hash that changes whenever a recipe or a file that it names does. `listed` holds the files of each source."""
    settings = stated(msgspec.structs.replace(recipe, folder=""))
    return key_of(BUILD_VERSION, unsigned(settings), tokenizer, transforms, unsigned(listed), *recipe.warnings.values())


def listing_key(source: Source) -> str:
    """A hash of all that chooses a source's files on the hub."""
    return key_of(source.dataset, source.config, source.split, source.revision, source.paths, source.format)


def receipt_key(reuse: str, unit_size: int, files: Any) -> str:
    """Part of the name of a task's receipt. An edited file has another stamp, and so is read again."""
    # A hub file's stamp names its content, so a commit that leaves the file alone keeps its receipt.
    return key_of(reuse, unit_size, _HUB_COMMIT.sub(r"\1/", unsigned(files)))


def stream_inputs_key(sources: Sequence[str], recipe: Recipe, tasks: Any) -> str:
    """Tells a stream's builder which readers are its own."""
    on_error = recipe.on_error if recipe.max_bad_records is None else (recipe.on_error, recipe.max_bad_records)
    return key_of(sources, recipe.unit_size, on_error, unsigned(tasks))


def task_key(settings: str, files: Any) -> int:
    """A hash of a task's files, equal on all machines. The task's start is added to it, so that keys compress well."""
    return number_of(settings, files) >> 1


def plan_key(sources: Sequence[str], ranges: Iterable[Range]) -> str:
    """A hash of the tasks and their settings. It is equal on all machines, since it holds no file's stamp."""
    return key_of(sources, [(redact(url), start, stop) for url, start, stop in ranges])


def signature_key(checksum: str, near: bool) -> str:
    return key_of(MATCHING_VERSION, checksum, near)


def search_key(threshold: float | None, pieces: Any) -> str:
    """Names the files of one search for duplicates."""
    return key_of(MATCHING_VERSION, threshold, pieces)


# Which documents are dropped. A state holds the outcome, so the same data must always give the same.


def document_digest(ids: Chunk) -> bytes:
    return xxhash.xxh3_128_digest(ids)


def screen_key(texts: Sequence[str]) -> str:
    return key_of(sorted(texts))
