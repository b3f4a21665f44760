"""Telling the kind of data from a source's settings and its first records, and warning of doubtful settings."""

import copy
import itertools
import json
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, get_args

from msgspec.structs import replace

from prebake.errors import BadRecord, UsageError
from prebake.messages import DROPPED
from prebake.readers.unit import Columns
from prebake.recipe.schema import JUDGED_KINDS, MARKER_KEYS, TEXT_KEYS, KindName, Source
from prebake.records import columns
from prebake.records.columns import QUESTION_PAIRS, Record, fold, quoted_names
from prebake.records.fields import Field, is_template
from prebake.records.image_layouts import without_images
from prebake.records.kinds import GUESSING_ORDER, KINDS, kind_of
from prebake.records.kinds.base import Candidate
from prebake.records.kinds.chat import chat_columns
from prebake.records.kinds.preference import unused_side
from prebake.records.parts import matters_to_text
from prebake.records.templates import Templates, template_text
from prebake.records.transform.code import TransformCode
from prebake.records.values import is_blank
from prebake.records.whole import checks_unused
from prebake.tokenizer.spec import TokenizerSpec

_log = logging.getLogger("prebake")
_ENOUGH = 32  # records looked at
_SPEAKERS = {name for name, role in columns.ROLES.items() if role in ("user", "assistant")} | {"system"}
_NAME_THEM = (
    "Name the columns with --text, --prompt and --completion, or --messages; for pairs, --chosen and --rejected"
)


def recognise(
    source: Source,
    sample: Iterable[Record],
    spec: TokenizerSpec,
    code: TransformCode | None,
    warn: Callable[[str], None] = _log.warning,
) -> tuple[Source, str | None]:
    """The source with its kind and columns filled in, and its `prompt_layout`.

    `warn` is told of settings that are probably not meant.
    """
    kinds = _allowed_kinds(source)
    for name in TEXT_KEYS:
        if setting := getattr(source, name):
            Field(setting, name, {}, source.max_record_size)  # a mistake in a template is no fault of a record
    records = list(itertools.islice(transformed(source, sample, spec, code), _ENOUGH))
    kinds, records = _apart_from_images(source, kinds, records)
    if not records:  # nothing to go by: take the usual columns, and let the run say what became of the records
        kinds = [min(kinds, key=get_args(KindName).index)]
        records = [{getattr(source, name) or name: "" for name in KINDS[kinds[0]].settings}]
    found = _first_fit(source, kinds, records)
    if found.kind == "preference" and not found.prompt:
        found = _with_later_prompt(source, found, records)
    if found.kind in JUDGED_KINDS and source.train_on not in ("replies", "last_reply"):
        raise UsageError(
            f'Source "{source.name}" holds preference data, which trains what follows the prompt.\n'
            f"Leave out train_on: {source.train_on}."
        )
    if found.images and found.kind == "text":  # the setting was meant for the recipe's other sources
        found = replace(found, images=None)
    if found.images and not kind_of(found).takes_images:
        raise UsageError(
            f'Source "{source.name}" holds {found.kind} data with images ("{found.images}"). Images are supported only '
            "in chats, instructions, prompts with completions, and captions.\n"
            "Make one of those of its records with a transform. " + columns.way_past(found.images) + "."
        )
    templates = Templates(found, spec)
    if templates.exist and "alpaca" in kinds and _are_questions(found, records):
        found = replace(found, kind="alpaca")
    guessed = [name for name in ("kind", *kind_of(found).settings) if getattr(found, name) != getattr(source, name)]
    if found.kind in JUDGED_KINDS and any(map(columns.system_prompt, records)):
        guessed.append("system")
    found = replace(found, guessed=source.guessed or tuple(guessed))  # validation files go by their source
    layout = prompt_layout(found, records, templates.exist)
    if chats := layout == "chat":
        templates.get()
    elif found.kind == "completion" and source.response_marker:
        raise UsageError("A prompt and a completion need no response_marker: the completion is what is trained.")
    for warning in _doubts(source, found, spec, chats):
        warn(warning)
    return found, layout


def prompt_layout(source: Source, records: list[Record], has_template: bool) -> str | None:
    """A name for what shows in a document's ids where its prompt ends. None if it may end anywhere."""
    if kind_of(source).uses_template(source, records, has_template):
        return "chat"
    if source.kind == "tokens":  # without a mask, the prompt is all of the ids
        masks = (columns.optional(record, name) for record in records for name in columns.MASKS)
        return "tokens" if records and not source.labels and all(mask is None for mask in masks) else None
    if source.kind in ("completion", *JUDGED_KINDS):
        return None
    return f"after {source.response_marker}" if source.kind == "rendered" else source.kind


def _are_questions(found: Source, records: list[Record]) -> bool:
    """Whether these are questions and answers as text, which a chat model expects as a chat."""
    named = found.kind == "completion" and (fold(found.prompt), fold(found.completion)) in QUESTION_PAIRS
    return named and not kind_of(found).uses_template(found, records, True)


def _allowed_kinds(source: Source) -> list[KindName]:
    """The kinds that the source's settings leave open, such as only pairs once it names a `chosen` column."""
    naming = {name for kind in KINDS.values() for name in kind.settings}
    given = [name for name in source.__struct_fields__ if name in naming and getattr(source, name)]
    if source.kind and source.kind not in JUDGED_KINDS and (source.completion or source.messages):
        given = [name for name in given if name != "rejected"]  # a recognised source names the side that it leaves out
    kinds = [name for name, kind in KINDS.items() if set(given) <= set(kind.settings) and source.kind in (None, name)]
    if not kinds:
        clash = " and ".join(([f"kind: {source.kind}"] if source.kind else []) + given)
        raise UsageError(f'Source "{source.name}" sets {clash}, which belong to different kinds of data. Keep one.')
    if not source.response_marker and (source.kind == "rendered" or source.instruction_marker):
        raise UsageError(f'Source "{source.name}" needs a response_marker: the text that opens a reply.')
    if source.kind:
        return kinds
    # Columns that the user names are joined as written; only `kind: alpaca` lays them out.
    left_out = {"text" if source.response_marker else "rendered", "alpaca" if given else None}
    return [kind for kind in kinds if kind not in left_out]


def _apart_from_images(
    source: Source, kinds: list[KindName], records: list[Record]
) -> tuple[list[KindName], list[Record]]:
    """The records without their images, and the kinds that remain: text beside an image is its caption."""
    apart = [without_images(record, source.images) if source.images else (record, None) for record in records]
    left_out = "text" if any(listed is not None for _, listed in apart) else "caption"
    return [kind for kind in kinds if kind != left_out or source.kind], [record for record, _ in apart]


def transformed(
    source: Source, sample: Iterable[Record], spec: TokenizerSpec, code: TransformCode | None
) -> Iterator[Record]:
    """The records as the source's transform and `ignore` leave them. Raises only if the transform fails on all."""
    if code is None:
        yield from (columns.without(record, source.ignore) for record in sample)
        return
    from prebake.records.transform.running import Skip, Transform

    transform = Transform(code, source, spec)
    failure, passed = None, False
    for record in sample:
        try:
            results = transform(copy.deepcopy(record))
        except Skip as skip:
            results, passed = [], passed or str(skip) != DROPPED
        except BadRecord as error:  # the run reports it with its place, or skips it
            failure = failure or error
            continue
        passed = passed or bool(results)
        yield from (columns.without(result, source.ignore) for result in results)
    if failure and not passed:
        raise failure


def _first_fit(source: Source, kinds: list[KindName], records: list[Record]) -> Source:
    """Recognise the first record that fits a kind. A stray one at the top is then a bad record like any other."""
    failures = []
    for record in records:
        try:
            return _fit(source, kinds, _filled(record, records))
        except BadRecord as error:
            failures.append(error)
    raise failures[0]


def _with_later_prompt(source: Source, pairs: Source, records: list[Record]) -> Source:
    """Pairs need no prompt, so a first record that lacks its own must not make all the others lose theirs."""
    for record in records:
        with suppress(BadRecord):
            found = _fit(source, ["preference"], record)
            if found.prompt and (found.chosen, found.rejected) == (pairs.chosen, pairs.rejected):
                return found
    return pairs


def _filled(record: Record, records: list[Record]) -> Record:
    """The record with its blanks filled from the others, since a null does not show what a column holds."""

    def first_value(key: str) -> Any:
        return next((other[key] for other in records if not is_blank(other.get(key))), record[key])

    return {
        key: first_value(key) if is_blank(value) and fold(key) not in columns.UNSUPPORTED else value
        for key, value in record.items()
    }


def _fit(source: Source, kinds: list[KindName], record: Record) -> Source:
    """The source with the first of these `kinds` that the record fits, and its columns. Raises BadRecord if none."""
    names = columns.spellings(record)
    judging = Candidate(record, names, source, kinds)
    for name in (name for name in kinds if name in JUDGED_KINDS):
        if settings := KINDS[name].find(judging):
            return _checked(replace(source, kind=name, **settings), source, record)
    if fine_tuning := [name for name in kinds if name not in JUDGED_KINDS]:
        kinds, source = fine_tuning, replace(source, rejected=source.rejected or unused_side(judging))
    if not source.text:
        columns.refuse_unsupported(record, one_side=bool(source.rejected))
    if len(kinds) > 2 and names.keys() in ({"role", "content"}, {"from", "value"}):
        raise _single_message()
    candidate = Candidate(record, names, source, kinds)
    attempts = [*((kind, kind.find) for kind in KINDS.values()), *((kind, kind.guess) for kind in GUESSING_ORDER)]
    for kind, attempt in attempts:
        if kind.name in kinds and (settings := attempt(candidate)):
            if kind.name == "text" and len(kinds) > 2 and _has_a_role(record):
                raise _single_message()
            return _checked(replace(source, kind=kind.name, **settings), source, record)
    raise _unrecognised(record, kinds)


def _unrecognised(record: Record, kinds: list[KindName]) -> BadRecord:
    way_out = _NAME_THEM
    nested = [key for key, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if delimiter := next((mark for mark in ";\t|" for name in record if mark in str(name)), None):
        way_out += f". If {delimiter!r} stands between the cells of this file, pass --delimiter {delimiter!r}"
    elif any(isinstance(value, list) and value and isinstance(value[0], int) for value in record.values()):
        way_out += "; for token ids, --input-ids"
    elif nested and not chat_columns(record):
        way_out += _how_to_flatten(record, max(nested, key=lambda key: len(record[key])))
    wanted = "the kind of data" if kinds[1:] else f"which columns hold the {' and '.join(KINDS[kinds[0]].settings)}"
    return BadRecord(f"cannot tell {wanted}; this record has {quoted_names(record)}", way_out)


def _has_a_role(record: Record) -> bool:
    roles = (columns.optional(record, name) for name in ("role", "from", "speaker", "sender", "author_role"))
    return any(isinstance(role, str) and fold(role) in _SPEAKERS for role in roles)


def _single_message() -> BadRecord:
    return BadRecord(
        "this record is a single message, not a chat",
        'Write each chat as {"messages": [...]}, or name the column with --text to train on every message',
    )


def _how_to_flatten(record: Record, key: str) -> str:
    """Advice for a list of records inside a record. It keeps the other columns, such as an instruction for them all."""
    path = f".{key}" if key.isascii() and key.isidentifier() else f".[{json.dumps(key)}]"
    others = [name for name in record if name != key]
    program = f"del({path}) + {path}[]" if others else f"{path}[]"
    advice = f'. If "{key}" holds the records, give each a line, as jq -c {shlex.quote(program)} does'
    if others:
        advice += f". Each then also has {quoted_names(others)}, which a template such as that of --prompt can include"
    return advice


def _checked(found: Source, given: Source, record: Record) -> Source:
    """Return `found`, unless the record lacks a column that the user named, or has one that its kind refuses."""
    for name, setting in kind_of(found).named_in(given).items():
        if not is_template(setting):
            columns.required(record, setting, name)
    if is_fine_tuning(found) and found.kind not in JUDGED_KINDS:
        columns.refuse_unsupported(record, verdicts=True, one_side=bool(found.rejected))
    return found


def describe(source: Source) -> str:
    """What a recognised source holds, in words for its user."""
    kind = kind_of(source)
    shown = {
        name: "a template" if is_template(given) else f'"{given}"' for name, given in kind.named_in(source).items()
    }
    images = f', with images in "{source.images}"' if source.images else ""
    return kind.description_of(source).format_map(dict.fromkeys(kind.settings, '""') | shown) + images


def needed_columns(source: Source) -> frozenset[str] | None:
    """The columns to read, or None for all. They are part of each shard's name."""
    if source.transform or not (source.kind or (source.text and not source.response_marker)):
        return None
    kind = kind_of(source)
    named = list(kind.named_in(source).values())
    if any(map(is_template, named)):
        return None
    named += [source.images] if source.images else []
    watched = () if kind.name == "text" else columns.UNSUPPORTED
    ignored = set(map(fold, source.ignore))

    def unused(name: str) -> bool:
        """Whether a column must be seen in order to tell that it may be left out."""
        is_corpus = kind.name in ("text", "rendered")
        return checks_unused(source) and fold(name) not in ignored and (not is_corpus or matters_to_text(name))

    return Columns({*named, *map(str.strip, named), *kind.other_columns, *watched}, kind.later_columns, unused)


def is_fine_tuning(source: Source) -> bool:
    return kind_of(source).is_fine_tuning(source)


def _doubts(given: Source, found: Source, spec: TokenizerSpec, chats: bool) -> Iterator[str]:
    """Warnings about settings that work, but probably not as meant. `chats` says if a chat template is used."""
    for name in (*TEXT_KEYS, *MARKER_KEYS):
        literal = re.sub(r"\{\{.*?\}\}|\{%.*?%\}", "", getattr(given, name) or "")
        if "\\n" in literal and "\n" not in literal:
            yield (
                f"{name} holds a backslash and an n, which stay as they are. "
                """For a line break write $'...\\n' in bash, or "...\\n" in YAML."""
            )
    if chats:
        words = set(re.findall(r"\w+", template_text(given, spec)))
        if "strftime_now" in words:
            words.add("date")
        if unread := [name for name in given.template_args if name not in words]:
            yield f"the chat template does not read {quoted_names(unread)} of template_args. Check the spelling."
    elif found.kind != "tokens":
        if found.kind == "completion" and given.chat_template and not given.kind:
            yield (
                "prompts and completions are joined as written, without the chat_template. "
                "To make chats of them pass --kind alpaca; to confirm it, --kind completion."
            )
        yield from _start_token_in_dispute(spec)


def _start_token_in_dispute(spec: TokenizerSpec) -> Iterator[str]:
    if spec.add_bos_token and not spec.leading and "bos_token" in spec.roles:
        yield (
            "documents get no start token, as tokenizer.json says, but tokenizer_config.json has add_bos_token: true. "
            "If the model expects one, begin the text or the prompt with a template's {{ bos_token }}; "
            "if not, correct the config."
        )
    elif spec.add_bos_token is False and spec.leading:
        yield (
            "documents get a start token, as tokenizer.json says, but tokenizer_config.json has add_bos_token: false. "
            "If the model expects none, set post_processor to null in tokenizer.json; otherwise correct the config."
        )
