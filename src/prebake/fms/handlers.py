"""The transform that runs a dataset's handlers on one record. It leaves the tokenizing to the encoder where it can."""

import functools
import re
from collections.abc import Callable, Sized
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError

from prebake import messages
from prebake.errors import BadRecord, UsageError
from prebake.fms import tokens
from prebake.fms.tokens import LazyIds
from prebake.records.budget import DEFAULT_SIZE, BudgetedSandbox
from prebake.records.chat.environment import CompiledTemplate
from prebake.records.chat.tools import AsWritten
from prebake.records.columns import Record, as_text, holds_messages, quoted_names
from prebake.records.fields import render_record, template_failure
from prebake.records.transform.running import Skip
from prebake.records.transform.running import TransformTokenizer as Tokenizer
from prebake.records.values import as_list

_CONVERSATIONS = ("messages", "conversation", "chat", "turns")
_PLACEHOLDER = re.compile(r"\{\{([\s\w.-]+)\}\}")
_SPACED_NAME = re.compile(r"\{\{\s*(\w[\w.-]*(?: +\w[\w.-]*)+)\s*\}\}")


def apply(
    record: Record,
    tokenizer: Tokenizer,
    steps: list[dict[str, Any]],
    text: str | None = None,
    response: str | None = None,
    instruction: str | None = None,
) -> Record:
    """Run the `steps` on a record. Recipes name this function as their transform, so its path must stay.

    `text` is the column that the trainer tokenizes if no handler has. `response` and `instruction` are its markers.
    """
    for step in steps:
        arguments = dict(step)
        function, drop = _STEPS[arguments.pop("do")], arguments.pop("drop", ())
        made = function(record, tokenizer, **arguments)
        record = made if drop == "all" else {key: value for key, value in record.items() if key not in drop} | made
    if "input_ids" in record:
        return _ready(record, tokenizer, response, instruction)
    if text is None:
        return record
    whole = tokens.with_leading(tokenizer, _text(record, text))
    if whole.endswith(tokenizer.eos_token):
        return {"text": tokens.without_end(tokenizer, whole)}
    # The trainer ends the column of this name even if only whitespace follows its last end token.
    return {"text": tokens.with_end(tokenizer, whole) if text == "text" else whole}


def _ready(record: Record, tokenizer: Tokenizer, response: str | None, instruction: str | None) -> Record:
    ids, labels, limit = record["input_ids"], record.get("labels"), None
    if isinstance(ids, LazyIds):
        if ids.example is not None:
            return ids.example
        ready, limit = {"input_ids": ids.ids}, ids.limit
    else:
        ready = {name: record[name] for name in ("input_ids", "attention_mask") if name in record}
    if labels is not None:
        ready["labels"] = labels.ids if isinstance(labels, LazyIds) else labels
    elif response and (listed := as_list(ready["input_ids"])):
        ready["labels"] = tokens.labels_by_markers(tokenizer, listed, limit, response, instruction)
    return ready


def _column(record: Record, name: str) -> Any:
    if name not in record:
        raise BadRecord(
            f'no "{name}" column; at that handler, this record has {quoted_names(record)}',
            "Correct the name in the data config or in its flags",
        )
    return record[name]


def _text(record: Record, name: str) -> str:
    return as_text(_column(record, name), name)


def _token_columns(ids: LazyIds, labels: LazyIds | None = None) -> Record:
    """The columns that a tokenizing handler makes. The ids stand in for the mask, since only its length is used."""
    return {"input_ids": ids, "attention_mask": ids} | ({} if labels is None else {"labels": labels})


def _tokenize(record: Record, tokenizer: Tokenizer, source: str, limit: int | None, special: bool) -> Record:
    if not (text := _text(record, source)):
        raise Skip(messages.EMPTY)
    return _token_columns(LazyIds(lambda: tokens.encode(tokenizer, text, special), limit))


def _mask_input(
    record: Record, tokenizer: Tokenizer, prompt: str, completion: str, end: bool, limit: int | None, special: bool
) -> Record:
    asked, answer = tokens.join(tokenizer, _text(record, prompt), _text(record, completion))

    def encode() -> list[int]:
        return tokens.encode(tokenizer, asked + answer + (tokenizer.eos_token if end else ""), special)

    if end and special:
        example = {"prompt": tokens.with_leading(tokenizer, asked), "completion": tokens.with_end(tokenizer, answer)}
        ids = LazyIds(encode, limit, example)
        return _token_columns(ids, ids)
    if not answer.strip():
        raise Skip(messages.EMPTY_COMPLETION)
    ids = LazyIds(encode, limit)
    labels = LazyIds(lambda: tokens.labels_after(tokenizer, asked, answer, ids.ids, special), limit)
    return _token_columns(ids, labels)


def _chat(record: Record, source: str) -> Record:
    tools = AsWritten(as_list(record.get("tools")) or ()) or record.get("tools")
    return {"messages": _column(record, source), "tools": tools, "documents": record.get("documents")}


def _mask_chat(record: Record, tokenizer: Tokenizer, source: str, limit: int | None) -> Record:
    chat = _chat(record, source)
    ids = LazyIds(lambda: tokenizer.encode(tokenizer.render(**chat), False), limit, chat)
    return _token_columns(ids, ids)


def _render_chat(record: Record, tokenizer: Tokenizer, target: str, source: str | None) -> Record:
    if source is None:
        if not _columns_of_messages(tokenizer.chat_template or "").isdisjoint(record):
            return {target: _render_whole_record(record, tokenizer)}
        source = next((name for name in (*_CONVERSATIONS, *record) if holds_messages(record.get(name))), "messages")
    return {target: tokenizer.render(**_chat(record, source))}


def _render_whole_record(record: Record, tokenizer: Tokenizer) -> str:
    """The text of a chat template that takes the whole record as its `messages`."""
    compiled = CompiledTemplate(tokenizer.chat_template or "", tokenizer.special_tokens_map)
    variables = {name: record.get(name) for name in ("tools", "documents")}
    try:
        return compiled.render({**variables, "messages": record, "add_generation_prompt": False})
    except (BadRecord, UsageError):  # it is over its budget
        raise
    except Exception as error:
        raise template_failure("the template", error, record) from None


@functools.cache
def _columns_of_messages(template: str) -> frozenset[str]:
    """The columns that a template reads as in messages['chat']. It then takes the whole record as its `messages`."""
    found = re.findall(r"""\bmessages(?:(?:\[|\.get\()\s*['"]([^'"]+)|\.(\w+))""", template)
    return frozenset(quoted or plain for quoted, plain in found)


@functools.cache
def compile_jinja(template: str, old: bool, followed: bool) -> Template:
    """A handler's template. An `old` one may name a column with spaces, as in {{ the name }}.

    Jinja drops a template's last line break, unless it is `followed` by the end token.
    """
    environment = BudgetedSandbox(undefined=StrictUndefined, keep_trailing_newline=followed)

    def by_name(match: re.Match[str]) -> str:
        try:
            environment.parse(match[0])
        except TemplateSyntaxError:
            return f"{{{{ element['{match[1]}'] }}}}"
        return match[0]

    try:
        return environment.compile_checked(_SPACED_NAME.sub(by_name, template) if old else template)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"the template is not valid Jinja: {error.message}\n"
            "A column whose name has spaces is written {{ element['the name'] }}."
        ) from None


def render_jinja(template: Template, record: Record, special_tokens: dict[str, str]) -> str:
    """Render as fms-hf-tuning does: a null prints as None, and a list as in Python."""
    return render_record(template, {**special_tokens, **record, "element": record}, record, "", DEFAULT_SIZE)


def _jinja(record: Record, tokenizer: Tokenizer, target: str, template: str, old: bool, end: bool) -> Record:

    text = render_jinja(compile_jinja(template, old, end), record, tokenizer.special_tokens_map)
    return {target: text + tokenizer.eos_token if end else text}


def _substitute(record: Record, tokenizer: Tokenizer, target: str, template: str, end: bool) -> Record:
    text = _PLACEHOLDER.sub(lambda m: str(_column(record, m[1] if m[1] in record else m[1].strip())), template)
    return {target: text + tokenizer.eos_token if end else text}


def _add_end(record: Record, tokenizer: Tokenizer, target: str) -> Record:
    if not (text := _text(record, target)).strip():
        raise Skip(messages.EMPTY)
    return {target: text + tokenizer.eos_token}


def _duplicate(record: Record, _: Tokenizer, source: str, copy: str) -> Record:
    value = _column(record, source)
    if copy in record:
        raise BadRecord(f'"{source}" cannot be duplicated as "{copy}", which exists', "Remove that column first")
    return {source: value, copy: value}


def _skip(record: Record, _: Tokenizer, source: str, longest: int) -> Record:
    value = _column(record, source)
    if not isinstance(value, Sized):
        raise BadRecord(f'"{source}" is {"null" if value is None else value}, which has no length')
    if len(value) > longest:
        raise Skip(messages.TOO_LONG.format(source, longest))
    return {}


def _rename(record: Record, _: Tokenizer, mapping: dict[str, str]) -> Record:
    renamed = {new: _column(record, old) for old, new in mapping.items()}
    for old in mapping:
        del record[old]
    for name in renamed.keys() & record.keys():
        raise BadRecord(f'a column cannot be renamed to "{name}", which exists', "Remove that column first")
    return renamed


# Each gives the columns that it makes.
_STEPS: dict[str, Callable[..., Record]] = {
    "tokenize": _tokenize,
    "mask_input": _mask_input,
    "mask_chat": _mask_chat,
    "render_chat": _render_chat,
    "jinja": _jinja,
    "substitute": _substitute,
    "add_end": _add_end,
    "duplicate": _duplicate,
    "skip": _skip,
    "rename": _rename,
    # A JSON record may leave out a column that others have. A handler that needs it says so.
    "select": lambda record, _, names: {name: record[name] for name in names if name in record},
    "remove": lambda record, _: {},
}
