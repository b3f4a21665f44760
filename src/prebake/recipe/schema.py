"""Every setting, with its type, default and meaning. The command's flags are made from these classes."""

import functools
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import NODEFAULT, Meta, Struct
from msgspec.structs import asdict, astuple, fields

from prebake.errors import UsageError
from prebake.files import with_secrets

Split = Literal["train", "validation"]
KindName = Literal["text", "rendered", "completion", "alpaca", "chat", "tokens", "preference", "feedback", "caption"]
TrainOn = Literal["replies", "last_reply", "each_reply", "everything"]
Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "megatron", "npy"]
Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
JUDGED_KINDS = ("preference", "feedback")  # a row of these holds one example, whatever the packing
TEXT_KEYS = ("text", "prompt", "completion", "chosen", "rejected")  # each holds a column's name or a template
MARKER_KEYS = ("response_marker", "instruction_marker")
SPLITS: tuple[Split, ...] = ("train", "validation")


def about(description: str, value: str | None = None) -> Meta:
    """A setting's line in `--help`, and the name that its `value` has there, unless the type tells that."""
    return Meta(description=description, title=value)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def not_default(self) -> dict[str, Any]:
        """The settings that differ from their defaults. A key made of these stays the same when settings are added."""
        defaults = _defaults(type(self))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def __reduce__(self) -> Any:
        return with_secrets(super().__reduce__(), astuple(self))


@functools.cache  # `fields` evaluates every annotation, which a recipe of many sources would feel
def _defaults(settings: type[Settings]) -> dict[str, Any]:
    return {f.name: f.default if f.default_factory is NODEFAULT else f.default_factory() for f in fields(settings)}


class Stage(Settings, frozen=True, kw_only=True):
    """New weights, from a row of the run on, or from the row at which so many tokens have gone by."""

    from_row: Positive | None = None
    from_tokens: Positive | None = None
    weights: dict[str, Annotated[float, Meta(ge=0)]]

    def __post_init__(self) -> None:
        if (self.from_row is None) == (self.from_tokens is None):
            raise UsageError("a stage needs either from_row or from_tokens")
        if not 0 < sum(self.weights.values()) < float("inf"):
            raise UsageError("a stage's weights must be finite, and at least one above 0")


class RowSettings(Settings, frozen=True, kw_only=True):
    """How documents become rows. Decided at read time: changing one tokenizes nothing."""

    seq_len: Annotated[int, Meta(ge=2, le=2**30), about("tokens in a row")] = 2048
    packing: Annotated[Literal["best_fit", "concat", "none"], about("how documents share a row")] = "best_fit"
    stride: Annotated[Positive | None, about("with concat, start a row every N tokens")] = None
    attend_across: Annotated[bool, about("with concat, let attention cross documents")] = False
    overlong: Annotated[
        Literal["auto", "cut", "cut_at_reply", "drop", "slide", "split", "error"],
        about("for a fine-tuning document above --seq-len"),
    ] = "auto"
    share_prefixes: Annotated[bool, about("documents in a row hold their common beginning once")] = False
    mix_by: Annotated[Literal["tokens", "documents"], about("what the weights are shares of")] = "tokens"
    epoch_end: Annotated[Literal["all", "first"], about("which sources must end to end an epoch")] = "all"
    seed: Annotated[int, about("seed of the shuffle")] = 0
    shuffle: Annotated[bool, about("shuffle the train rows")] = True
    shuffle_window: Annotated[
        Positive | None, about("bytes of input whose rows are shuffled together (4GB; less under a cache_limit)")
    ] = None
    epochs: Annotated[Positive | None, about("passes over the data, each shuffled anew (1)")] = None
    num_rows: Annotated[Positive | None, about("exactly this many rows, instead of whole epochs")] = None
    stages: Annotated[tuple[Stage, ...], about("later weights, by from_row or from_tokens")] = ()
    where: Annotated[str | dict[str, str] | None, about("train only documents for which this holds", "TEST")] = None
    exclude: Annotated[
        tuple[str, ...] | str, about("ids, FILE:LINE and files to leave out, or one @FILE that lists them", "ENTRY")
    ] = ()
    by: Annotated[str | None, about("make each value of a kept column a source", "COLUMN")] = None
    weights: Annotated[dict[str, float] | None, about("by name, in place of the sources' own")] = None
    repeat: Annotated[dict[str, Positive], about("a source's passes in each epoch, without weights")] = {}

    @property
    def num_epochs(self) -> int:
        """One, where `epochs` is not stated. A Trainer then goes by its own arguments."""
        return self.epochs or 1

    @property
    def cutting(self) -> str:
        """What is done with an overlong document. "auto" cuts at a reply, and is refused elsewhere if much is lost."""
        return "cut_at_reply" if self.overlong == "auto" else self.overlong

    def __post_init__(self) -> None:
        if self.packing != "concat" and (self.stride or self.attend_across):
            raise UsageError("stride and attend_across need packing: concat")
        if self.repeat and self.weights:
            raise UsageError("repeat is for a run without weights. Raise that source's weight instead")
        if self.share_prefixes and self.packing != "best_fit":
            raise UsageError("share_prefixes needs packing: best_fit")
        if self.overlong == "slide" and self.packing == "concat":
            raise UsageError("overlong: slide needs packing: best_fit or none")
        if self.stride and self.stride > self.seq_len:
            raise UsageError(f"a stride of {self.stride} would skip tokens; keep it at most seq_len, {self.seq_len}")
        for key in ("from_row", "from_tokens"):
            if (starts := [start for stage in self.stages if (start := getattr(stage, key))]) != sorted(set(starts)):
                raise UsageError(f"each stage must have a higher {key} than those before it")
        for number, (stage, later) in enumerate(pairwise(self.stages), 1):
            if later.from_row and later.from_row * self.seq_len <= (stage.from_tokens or 0):
                raise UsageError(f"stage {number} can never begin, since stage {number + 1} begins before it")


class Source(Settings, frozen=True, kw_only=True):
    """One body of data: where it lies, and how its records become documents."""

    name: str
    weight: Annotated[float, Meta(ge=0)] | None = None

    # Where the records lie. Local paths are absolute once the recipe is loaded.
    paths: tuple[str, ...] = ()
    validation_paths: Annotated[tuple[str, ...], about("files that are held out whole", "PATH")] = ()
    dataset: Annotated[str | None, about("a Hugging Face dataset, instead of paths", "NAME")] = None
    config: Annotated[str | None, about("that dataset's config", "NAME")] = None
    split: Annotated[str | None, about("its split; also of a folder (train)", "NAME")] = None
    revision: Annotated[str | None, about("its branch, tag or commit", "NAME")] = None
    prepared: str | None = None  # another prebake dataset, whose shards are borrowed
    source: str | None = None  # the one of its sources to borrow
    version: str | None = None  # of that dataset
    limit: Annotated[Positive | None, about("use only the first N records of each source")] = None
    id: Annotated[str | None, about("a column to keep with each document's origin", "COLUMN")] = None
    keep: Annotated[tuple[str, ...], about("columns to store, so that rows can be chosen by them", "COLUMN")] = ()

    # How files become records.
    format: Annotated[Format | None, about("where the files' names do not tell it")] = None
    encoding: Annotated[str | None, about("character encoding, if it is not Unicode", "NAME")] = None
    delimiter: Annotated[str | None, about("the character between CSV cells", "CHAR")] = None
    quoting: Annotated[bool | None, about("whether quotes enclose CSV or TSV cells")] = None
    document_per: Annotated[Literal["file", "line", "paragraph"], about("how text files are divided")] = "file"
    max_record_size: Annotated[Positive, about("refuse a record larger than this (128MiB)")] = 128 * 2**20

    # How records become documents. Whatever is left open is recognised from the records.
    transform: Annotated[str | None, about("a function from a record to any number of them", "MODULE:NAME")] = None
    transform_args: Annotated[dict[str, Any], about("the transform's keyword arguments")] = {}
    transform_files: Annotated[tuple[str, ...], about("files that it reads, to notice their changes", "FILE")] = ()
    kind: Annotated[KindName | None, about("the kind of data")] = None
    text: Annotated[str | None, about("the text: a column or a Jinja template", "COLUMN")] = None
    prompt: Annotated[str | None, about("the prompt: a column or a template", "COLUMN")] = None
    completion: Annotated[str | None, about("the completion: a column or a template", "COLUMN")] = None
    messages: Annotated[str | None, about("a chat's messages", "COLUMN")] = None
    chosen: Annotated[str | None, about("a pair's better reply: a column or a template", "COLUMN")] = None
    rejected: Annotated[str | None, about("a pair's worse reply: a column or a template", "COLUMN")] = None
    input_ids: Annotated[str | None, about("ready token ids", "COLUMN")] = None
    labels: Annotated[str | None, about("ready labels, -100 where untrained", "COLUMN")] = None
    images: Annotated[str | None, about("the images, or the messages that hold them", "COLUMN")] = None
    ignore: Annotated[tuple[str, ...], about("parts of a record that are knowingly left out", "NAME")] = ()
    guessed: tuple[str, ...] = ()  # not the user's to set: what recognition has filled in
    image_folder: Annotated[str | None, about("where their paths start (the data file's folder)", "PATH")] = None
    fetch_images: Annotated[bool, about("download images that records give as addresses")] = False
    train_on: Annotated[TrainOn, about("what is trained")] = "replies"
    chat_template: Annotated[str | None, about("a Jinja file, text or name, or another model", "TEMPLATE")] = None
    template_args: Annotated[dict[str, Any], about("variables for the chat template")] = {}
    response_marker: Annotated[str | None, about("the text that opens a reply", "TEXT")] = None
    instruction_marker: Annotated[str | None, about("the text that opens the turn after a reply", "TEXT")] = None
    special_tokens: Annotated[Literal["auto", "parse", "text"], about("how to read text that spells one")] = "auto"
    parse_tokens: Annotated[tuple[str, ...], about("control tokens that the data may spell anywhere", "TOKEN")] = ()
    min_tokens: Annotated[Positive | None, about("skip documents of fewer tokens")] = None
    max_tokens: Annotated[Positive | None, about("skip documents of more tokens")] = None
    truncate: Annotated[Positive | None, about("store only each document's first N tokens")] = None

    # Which documents go where, by a hash.
    validation: Annotated[Share, about("share of documents held out")] = 0.0
    validation_by: Annotated[
        str | None, about("what decides that: prompt (the default), tokens or a column", "RULE")
    ] = None
    train: Annotated[Share | None, about("share trained on, if not all the others")] = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.paths, self.dataset, self.prepared))) != 1:
            raise UsageError("a source needs paths, or else a Hugging Face dataset, or else a prepared one")
        if (self.source or self.version) and not self.prepared:
            raise UsageError("source and version choose within a prepared dataset, so they need prepared")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise UsageError("min_tokens is above max_tokens, which would skip every document")
        if self.validation + (self.train or 0) > 1 + 1e-9:
            raise UsageError("train and validation are shares, and add up to more than 1")


class PickledFunction(Struct, frozen=True):
    """A transform that was given as a function. `key` stands for its code and for the values that it captures."""

    name: str
    key: str
    pickled: bytes
    files: tuple[str, ...]  # where its code was written, for errors to name


class Recipe(Settings, frozen=True, kw_only=True):
    """A whole run. In a recipe file the keys of `rows`, and defaults for all sources, stand at the top level."""

    tokenizer: Annotated[Any, about("a hub name, a folder or a tokenizer.json", "NAME")]
    sources: tuple[Source, ...]
    rows: RowSettings = RowSettings()
    end_token: Annotated[str | None, about("what ends a document (the tokenizer's own)", "TOKEN")] = None
    add_special_tokens: Annotated[tuple[str, ...], about("tokens to add to the vocabulary", "TOKEN")] = ()
    processor_args: Annotated[dict[str, Any], about("settings of the vision model's processor")] = {}
    engine: Annotated[Literal["fast", "reference"], about("reference is the tokenizers library alone")] = "fast"
    on_error: Annotated[Literal["stop", "skip"], about("what a bad record does")] = "stop"
    max_bad_records: Annotated[Share | None, about("fail if more than this share is skipped as bad (0.1)")] = None
    unit_size: Annotated[int, Meta(ge=1, le=2**30), about("bytes of input in one shard (4MiB)")] = 4 * 2**20
    dedupe: Annotated[Literal["exact", "near"] | None, about("drop train documents that repeat earlier ones")] = None
    dedupe_threshold: Annotated[float, Meta(ge=0.5, le=1), about("the Jaccard similarity that is near")] = 0.8
    decontaminate: Annotated[tuple[Source, ...], about("drop train documents that hold these test items", "FILE")] = ()
    folder: str = ""  # where the recipe's transforms are found
    functions: dict[str, PickledFunction] = {}  # by the name of the source whose transform each one is
    warnings: dict[str, list[str]] = {}  # about how a source's settings were given, by its name


def refuse_mixed(kinds: Mapping[str, str]) -> None:
    """Pairs and feedback each need a trainer of their own. `kinds` holds the kind of each source, by its name."""
    for name, kind in kinds.items():
        if kind in JUDGED_KINDS and (other := next((n for n in kinds if kinds[n] != kind), None)):
            raise UsageError(
                f'Source "{name}" is of the kind {kind}, and "{other}" of the kind {kinds[other]}. No trainer takes '
                "both.\nGive each a recipe of its own. To fine-tune on one side of pairs, name it as the completion."
            )
