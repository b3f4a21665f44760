"""Inputs that prebake itself exported as Parquet. Their footers say which tokenizer made the ids, and what they are."""

import re
from collections.abc import Sequence

import msgspec

from prebake import files, identity
from prebake.errors import DataError
from prebake.files import FileInfo
from prebake.readers.non_data import ABOUT
from prebake.recipe.schema import Source
from prebake.records.serving import stored_spec
from prebake.store.manifest import SourceEntry, TokenizerEntry
from prebake.tokenizer.finding import MAIN
from prebake.tokenizer.spec import TokenizerSpec, vocabulary_of

FOOTER_KEY = "prebake"


class ExportFacts(msgspec.Struct, frozen=True):
    """What an export says of itself. Files hold it, so fields may be added but never changed."""

    tokenizer: str  # its name
    vocab_size: int
    vocabulary: str  # as `vocabulary_key` gives it
    holds: list[str]  # "pretraining", "fine_tuning" or both


def facts_of(root: str, tokenizer: TokenizerEntry, sources: Sequence[SourceEntry]) -> ExportFacts:
    """The facts of an export of these sources, from the dataset at `root`."""
    name = _public_name(tokenizer.name)
    holds = sorted({"fine_tuning" if source.fine_tuning else "pretraining" for source in sources})
    return ExportFacts(
        name, tokenizer.vocab_size, vocabulary_key(stored_spec(root, tokenizer), tokenizer.vocab_size), holds
    )


def _public_name(name: str) -> str:
    """A model's name on the hub, or else that of its folder. An export gets passed on, so it names no private place."""
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", name):
        return name
    if cached := re.search(r"/models--([^/]+)/snapshots/", name):
        return cached[1].replace("--", "/")
    return files.without_query(name).removesuffix(f"/{MAIN}").rstrip("/").rpartition("/")[2].rpartition("@")[2]


def vocabulary_key(spec: TokenizerSpec, size: int) -> str:
    """A hash of the tokens with ids below `size`. A tokenizer with further tokens can read the same ids."""
    tokens = {number: token for token, number in vocabulary_of(spec.files[MAIN]).items()}
    return identity.key_of([tokens.get(number) for number in range(size)])


def as_exported(given: Source, found: Source, listed: Sequence[FileInfo], spec: TokenizerSpec) -> Source:
    """The source as recognised, but as pretraining data if it is an export of such. Refuses another vocabulary."""
    if found.kind != "tokens" or given.transform:
        return found
    from prebake.readers.columnar import parquet_metadata

    # An export is a folder, so one of its files speaks for all.
    firsts = {file.url.rpartition("/")[0]: file for file in reversed(listed) if file.url.endswith(".parquet")}
    holds, checked = set[str](), set[str]()
    for file in firsts.values():
        if file.url.endswith(".idx.parquet"):
            raise DataError(
                f"{files.display(file.url)} is named as Megatron-Bridge's packed rows, whose loss_mask is shifted by "
                "one token.\nPrepare the original records, or an export with --to parquet. If it is not, rename it."
            )
        try:
            facts = msgspec.json.decode(parquet_metadata(file, FOOTER_KEY), type=ExportFacts)
        except msgspec.DecodeError:  # another writer's file
            continue
        if facts.vocabulary not in checked and facts.vocabulary != vocabulary_key(spec, facts.vocab_size):
            raise DataError(
                f"{files.display(file.url)} was exported with the tokenizer {facts.tokenizer!r}, and its ids are other "
                f"tokens to {files.display(spec.name)}.\nName the tokenizer that made them: the export has "
                f"a copy in {ABOUT}/tokenizer. For another tokenizer, prepare the original texts."
            )
        checked.add(facts.vocabulary)
        holds.update(facts.holds)
    if "pretraining" not in holds or given.labels:
        return found
    if "fine_tuning" in holds:
        raise DataError(
            f'Source "{given.name}" is an export of both pretraining and fine-tuning data, whose long documents need '
            "different treatment.\nExport each --source on its own, or pass --labels labels to fine-tune on all."
        )
    return msgspec.structs.replace(found, labels=None)  # the column is still read, but makes no example of a document
