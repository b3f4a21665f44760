"""The manifest, which makes a folder a dataset and is written last, and the copy of the tokenizer that it lists."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from prebake import files
from prebake.errors import StorageError
from prebake.identity import canonical, checksum_of
from prebake.images import PROCESSOR
from prebake.recipe.schema import RowSettings
from prebake.store.folder import MANIFEST, Folder, Lender
from prebake.store.index import Fingerprint, StoredIndex
from prebake.store.shard import Counts, Shard
from prebake.store.tensors import Stored, damaged, missing
from prebake.store.unfinished import why_missing

FORMAT = 3
_KINDS_WITHOUT_TEMPLATE = ("text", "rendered", "completion", "tokens")
_SEAL = b',"checksum":"%s"}\n'
_SEAL_SIZE = len(_SEAL % bytes(16))


class Repeats(msgspec.Struct, frozen=True):
    """A source's train documents that equal an earlier one. Each example names both records."""

    duplicates: int
    examples: list[tuple[str, str]]
    estimated: bool


class ColumnFacts(msgspec.Struct, frozen=True):
    """A kept column of a source."""

    type: Literal["number", "string", "boolean"]
    # The train tokens of each value, as text: booleans are true and false, and "" is missing. Empty if there are over
    # 1,000 values, or fractions.
    values: dict[str, int] = {}
    digest: str = ""  # stands for every document's value, so that a run which chooses by the column notices an edit


class Totals(msgspec.Struct, frozen=True):
    """The counts of one split of a source, so that nobody has to add up its shards."""

    stored_documents: int = 0  # with the dropped ones
    kept: Counts = Counts()
    packing: str = ""  # a hash of the recipe's row settings, to which `packed` and the stored blocks belong
    packed: dict[str, int] = {}


class SourceEntry(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    fine_tuning: bool  # `overlong` applies to its documents; other documents are split across rows
    weight: float | None
    skips: dict[str, int]  # what became no document, by reason
    notes: dict[str, int]  # what else was changed or is worth a warning, by reason
    records: int = 0  # that were read; 0 if that is not known, as for borrowed shards
    unit_size: int = 0
    totals: dict[str, Totals] = {}  # by split
    fingerprint: Fingerprint = Fingerprint()
    index_file: Stored | None = None
    origins: Stored | None = None  # where the input of each shard lay
    repeats: Repeats | msgspec.UnsetType = msgspec.UNSET  # absent if there is none
    validation_by: str = ""  # the rule by which it holds out a share, if it does
    columns: dict[str, ColumnFacts] = {}  # those that it keeps
    warnings: list[str] = []  # about its settings, from when it was prepared
    lenders: list[Lender] | msgspec.UnsetType = msgspec.UNSET  # of borrowed shards; the first is the recipe's
    # These two lie in the index file.
    index: Any = None  # an `Index`
    shards: Sequence[Shard] = ()


class TemplateUse(msgspec.Struct, frozen=True, omit_defaults=True):
    """A source whose records went through a chat template, and its settings for that."""

    source: str = msgspec.field(name="name")
    chat_template: str | None = None
    template_args: dict[str, Any] = {}


class TokenizerEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    folder: str  # from the dataset's folder; holds tokenizer.json
    files: dict[str, str]  # name -> checksum
    vocab_size: int  # the largest id plus one
    end_id: int
    pad_id: int
    template_uses: list[TemplateUse] = []  # not stored: `used_by` takes them from the recipe
    train_on: list[tuple[str, str]] = []  # likewise: each source's kind, and what is trained of it
    leaky_model: str = ""  # the type of the model beside it, if plain packed batches would leak in that

    @property
    def has_images(self) -> bool:
        """Whether some source was read with images. Only then is the model's processor stored with its tokenizer."""
        return PROCESSOR in self.files

    def used_by(self, recipe: Mapping[str, Any]) -> "TokenizerEntry":
        """This entry with the chat templates of a recipe, given as a manifest holds it."""
        sources = recipe.get("sources", ())
        chats = [s for s in sources if s.get("kind") not in _KINDS_WITHOUT_TEMPLATE or s.get("images")]
        # A transform, or whoever made the files, may have rendered the chats with the template that the recipe names.
        rendered = [s for s in sources if s.get("chat_template") and (s.get("transform") or s["kind"] != "completion")]
        uses = msgspec.convert(chats or rendered, list[TemplateUse])
        train_on = [(s.get("kind"), s.get("train_on", "replies")) for s in sources]
        return msgspec.structs.replace(self, template_uses=uses, train_on=train_on)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    prebake_format: int = FORMAT
    tokenizer: TokenizerEntry
    rows: RowSettings
    recipe: dict[str, Any]  # as resolved, without credentials; for `verify --retokenize` and `save_tokenizer`
    sources: list[SourceEntry]
    checksum: str | msgspec.UnsetType = msgspec.UNSET  # the seal of a manifest that was read, which is its version

    def lenders(self) -> list[Lender]:
        """The datasets whose shards this one borrows."""
        return list(dict.fromkeys(lender for source in self.sources for lender in source.lenders or ()))

    def shards(self) -> Iterator[Shard]:
        return (shard for source in self.sources for shard in source.shards)

    def stored(self) -> Iterator[Stored]:
        """Every file of the dataset but the tokenizer's and the images."""
        for source in self.sources:
            for shard in source.shards:
                yield from shard.files()
            pages = {block.page for task in source.index.tasks for block in task.blocks.values()}
            yield from filter(None, (source.origins, source.index_file, *sorted(pages, key=lambda page: page.path)))


class _Version(msgspec.Struct):
    prebake_format: int


def encode_manifest(manifest: Manifest) -> bytes:
    sources = [
        msgspec.structs.replace(source, index=msgspec.UNSET, shards=msgspec.UNSET) for source in manifest.sources
    ]
    body = canonical(msgspec.structs.replace(manifest, sources=sources, checksum=msgspec.UNSET))[:-1]
    return body + _SEAL % checksum_of(body).encode()


def opened_in(folder: Folder, manifest: Manifest) -> Manifest:
    """The manifest with its sources' indexes read from this folder, when they are needed."""
    sources = []
    for source in manifest.sources:
        index = StoredIndex(folder, source.index_file) if source.index_file else source.index
        sources.append(msgspec.structs.replace(source, index=index, shards=index.shards))
    return msgspec.structs.replace(manifest, sources=sources)


def version_of(manifest: Manifest) -> str:
    """The name by which `prebake.open` finds a manifest, also after another has replaced it."""
    return manifest.checksum or checksum_of(encode_manifest(manifest)[:-_SEAL_SIZE])


def sealed_version(data: bytes) -> str | None:
    """The version of a stored manifest, or None if it is damaged."""
    return checksum_of(memoryview(data)[:-_SEAL_SIZE]) if _is_sealed(data) else None


def manifest_checksum(data: bytes) -> str:
    """The checksum by which the mark of a finished run names its manifest."""
    return checksum_of(data[:-_SEAL_SIZE] + b"}")


def _is_sealed(data: bytes) -> bool:
    return data[-_SEAL_SIZE:] == _SEAL % checksum_of(memoryview(data)[:-_SEAL_SIZE]).encode()


def read_manifest(root: str, *, checksum: str | None = None, name: str = MANIFEST) -> Manifest:
    """A dataset's manifest, checked. With a `checksum`, one that has another `manifest_checksum` is an error."""
    if os.path.isfile(root):
        raise StorageError(
            f"{files.display(root)} is a file, not a prebake dataset.\nName the folder that prebake prepare wrote."
        )
    url = files.join(root, name)
    try:
        data = files.read(url)
        for _ in range(2 if files.is_remote(url) else 0):  # it may have been damaged on the way
            data = data if _is_sealed(data) else files.read(url)
    except FileNotFoundError:
        raise StorageError(why_missing(root)) from None
    way_out = "Restore it from a copy, or run prebake prepare again, which reuses the shards."
    try:
        version = msgspec.json.decode(data, type=_Version).prebake_format
        if version > FORMAT:
            raise NewerFormat(
                f"{files.display(root)} has format {version}, and this prebake reads formats up to {FORMAT}.\n"
                "Upgrade prebake to open it."
            )
        if not _is_sealed(data) or (checksum and checksum != manifest_checksum(data)):
            raise StorageError(f"{files.display(url)} is damaged: its checksum is wrong.\n{way_out}")
        if version < FORMAT:
            from prebake.migrations.manifests import upgraded

            return upgraded(data)
        return opened_in(Folder(root), msgspec.json.decode(data, type=Manifest))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"{files.display(url)} is damaged, or not prebake's: {error}.\n{way_out}") from None


class NewerFormat(StorageError):
    """A later release wrote this dataset, which must be neither read nor overwritten."""


def read_tokenizer(root: str, entry: TokenizerEntry, name: str = "tokenizer.json") -> bytes:
    """One of the stored tokenizer's files, checked against the manifest."""
    return _read_checked(files.join(root, entry.folder, name), entry.files.get(name))


def faulty_tokenizer_files(root: str, entry: TokenizerEntry) -> list[str]:
    """The names of the files that are missing or damaged."""
    urls = {name: files.join(root, entry.folder, name) for name in entry.files}
    return [n for n, url in urls.items() if not files.exists(url) or checksum_of(files.read(url)) != entry.files[n]]


@functools.lru_cache(maxsize=2)
def _read_checked(url: str, checksum: str | None) -> bytes:
    try:
        data = files.read(url)
    except FileNotFoundError:
        raise missing(url) from None
    if checksum_of(data) != checksum:
        raise damaged(url, "it has another checksum than the manifest lists")
    return data
