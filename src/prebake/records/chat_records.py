"""A record as a chat: its messages, the columns beside them, and the template that is to render it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import parts
from prebake.records.chat.layouts import inside
from prebake.records.chat.messages import Chat
from prebake.records.chat.reading import read_messages
from prebake.records.chat.switches import SWITCHES
from prebake.records.chat.template import ChatTemplate
from prebake.records.chat.tools import arguments_of
from prebake.records.columns import (
    CHAT_COLUMNS,
    LATER_CHAT_COLUMNS,
    VARIABLES,
    Record,
    fold,
    follows_fms,
    optional,
    spellings,
    way_past,
    without,
)
from prebake.records.templates import Templates
from prebake.records.values import as_list, excerpt, is_blank, parse_json, strings_in

_TOOL_NAMES = frozenset(("tools", "functions", "toolconfig"))
_LOOSE_KEYS = ("id", "timestamp", "time", "at", "model", "index")  # what the names of a message's metadata end in
_BESIDE_COLUMNS = frozenset((*CHAT_COLUMNS, *LATER_CHAT_COLUMNS))


def read_chat(entries: Any, record: Record, system: Any, templates: Templates) -> tuple[Chat, ChatTemplate]:
    """`entries` are the record's messages as they were written, and `system` is its system prompt, if it has one."""
    if not templates.exist:
        raise BadRecord("this is a chat, and the tokenizer has no chat template", "Give one with --chat-template")
    source, unread = templates.source, dict[str, Any]()
    tools, other_system, documents, train_turns, variables = _read_beside(record)
    without_tools = bool(source.ignore) and not _TOOL_NAMES.isdisjoint(map(fold, source.ignore))
    has_tools = bool(tools) and tools != "[]" and not without_tools
    template = templates.get(has_tools)
    tools = tools if has_tools else None

    def note_unread(key: str, value: Any) -> None:
        if key not in unread or parts.part_in(key, value):  # a value that bears on training wins
            unread[key] = value

    chat = read_messages(entries, tools, system or other_system, train_turns, template.dialect, note_unread)
    if without_tools:
        chat = chat._replace(tools=None)
    elif chat.tools and not has_tools:  # they stood on the system message
        has_tools, template = True, templates.get(tools=True)
    notes = list(_unread_notes(unread, "the key {} of a message", messages.UNREAD_KEY, chat, source)) if unread else []
    if variables:
        usable = templates.usable(has_tools, variables)
        unread = {name: value for name, value in variables.items() if name not in usable and not is_blank(value)}
        notes += _unread_notes(unread, "the template variable {}", messages.UNREAD_VARIABLE, chat, source)
        chat, template = chat._replace(variables=usable), templates.get(has_tools, usable)
    if not is_blank(documents) and documents != "[]":
        chat = chat._replace(documents=as_list(documents))
        if not (chat.documents and template.dialect.has_documents):
            notes += _dropped("documents", messages.LOST_DOCUMENTS, source)
    # If the template drops calls too, rendering says so, and leaving out the definitions would not help.
    calls = ("tool_calls" in message for message in chat.messages)
    if chat.tools and not template.dialect.has_tools and (template.dialect.has_calls or not any(calls)):
        notes += _dropped("tools", messages.LOST_TOOLS, source)
    if not chat.plain and not follows_fms(source):
        called = _check_calls(chat)
        notes += [messages.UNDEFINED_TOOL] * (not without_tools and not _are_defined(called, chat))
    return chat._replace(notes=tuple(notes)) if notes else chat, template


def _unread_notes(unread: dict[str, Any], what: str, note: str, chat: Chat, source: Source) -> Iterator[str]:
    """Refuse the keys that hold something to train on, and note the others, which may be misspelled."""
    for key, value in without(unread, source.ignore).items():
        if key in SWITCHES and note == messages.UNREAD_KEY:
            if source.train_on == "everything" or follows_fms(source):
                continue
            raise BadRecord(
                f'"{key}" marks a message as trained that is no reply',
                f"To train every message, pass --train-on everything. {way_past(key)}",
            )
        if (part := parts.part_in(key, value)) and not follows_fms(source):
            read = [message.get(name, "") for message in chat.messages for name in ("content", "reasoning")]
            if part.what != parts.VERDICT.what and parts.stands_in(value, read):
                continue
            raise BadRecord(
                f"{what.format(excerpt(key))} holds {part.what}, which the chat template does not read",
                "To use it, put it into the content in a transform, or name a template that reads it with "
                f"--chat-template. {way_past(key)}",
            )
        if parts.noun_of(key) not in _LOOSE_KEYS:
            yield note.format(excerpt(key))


def _dropped(name: str, note: str, source: Source) -> list[str]:
    if follows_fms(source):
        return [note]
    raise BadRecord(
        f'the chat template drops "{name}", so the model would not see them',
        f"Name a template that renders a list of {name} with --chat-template. {way_past(name)}",
    )


def _check_calls(chat: Chat) -> set[str]:
    """The names of the tools that the trained replies call. Raises BadRecord if their arguments are broken."""
    trained = (message for index, message in enumerate(chat.messages) if index not in chat.untrained)
    functions = [call["function"] for message in trained for call in message.get("tool_calls", ())]
    for function in functions:
        arguments_of(function)
    return {function["name"] for function in functions}


def _are_defined(called: set[str], chat: Chat) -> bool:
    """Whether the model is told of these tools: in a definition, or in the text of a prompt."""
    if not (unknown := called - {tool.get("function", tool).get("name") for tool in chat.tools or ()}):
        return True
    # A user's words may name a tool by chance, but not in quotes.
    prompts = [message for message in chat.messages if message["role"] in ("system", "developer")]
    asked = "".join(message["content"] for message in chat.messages if message["role"] == "user")
    told = "\0".join(strings_in([prompts, chat.variables]))
    return all(name in told or f'"{name}"' in asked for name in unknown)


class Beside(NamedTuple):
    """What the columns beside a record's messages hold for its chat."""

    tools: Any = None
    system: Any = None  # under another name than those of `columns.SYSTEM`
    documents: Any = None  # retrieved passages
    train_turns: Any = None  # whether each message is trained
    variables: dict[str, Any] | None = None  # of the chat template


_NOTHING = Beside()


def _read_beside(record: Record) -> Beside:
    names = spellings(record)
    if _BESIDE_COLUMNS.isdisjoint(names):
        return _NOTHING

    def first(*columns: str) -> Any:
        return next((value for name in columns if name in names and (value := record[names[name]])), None)

    system = first("systeminstruction", "system_instruction")  # Gemini
    if "input" in names:  # OpenAI's Responses API
        system = system or first("instructions")
    return Beside(
        tools=first("tools", "functions") or inside(first("toolconfig"), "tools"),
        system=inside(system, "parts") or system,
        documents=optional(record, "documents"),
        train_turns=first("train_turns") or inside(first("metadata"), "train_turns"),
        variables=_variables(record, first("chat_template_kwargs")),
    )


def _variables(record: Record, given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        given = parse_json(given, '"chat_template_kwargs"') if given.strip() else None
    if not isinstance(given, dict | None):
        raise BadRecord(f'"chat_template_kwargs" should be an object, not {excerpt(given)}')
    variables = {}
    for name in VARIABLES:
        value = optional(record, name)
        if isinstance(value, str):  # a CSV file has nothing but text
            value = {"true": True, "false": False, "": None}.get(value.lower(), value)
        variables[name] = bool(value) if name == "enable_thinking" and value in (0, 1) else value
    pairs = (*variables.items(), *(given or {}).items())
    return {str(name): value for name, value in pairs if value is not None}
