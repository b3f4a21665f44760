"""A record's messages, from the form in which they were written to that of `Chat`."""

import json
import re
from collections.abc import Callable
from itertools import repeat, takewhile
from operator import is_
from typing import TYPE_CHECKING, Any

from prebake.errors import BadRecord
from prebake.records.chat import layouts
from prebake.records.chat.joining import Turn, join_replies, switch_parts_off
from prebake.records.chat.layouts import MEDIA_KEYS, REASONING_KEYS, TEXT_ONLY, Part
from prebake.records.chat.messages import Chat, Message
from prebake.records.chat.switches import RANGE_KEYS, SWITCHES, is_trained, listed_switches
from prebake.records.chat.tools import read_calls, read_tools, read_written_calls
from prebake.records.columns import ROLES
from prebake.records.values import excerpt, fields, parse_json, without_nulls

if TYPE_CHECKING:
    from prebake.records.chat.dialect import Dialect

Unread = Callable[[str, Any], None]

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_PLAIN_ROLES = ("user", "assistant", "system")
_OWN_KEYS = frozenset(("role", "content", "reasoning", "tool_calls", "tool_call_id"))
_CALL_KEYS = ("tool_calls", "function_call", "function_calls", "input", "tooluse", "functioncall")


def read_messages(
    messages: Any,
    tools: Any = None,
    system: Any = None,
    train_turns: Any = None,
    dialect: "Dialect | None" = None,
    unread: Unread | None = None,
) -> Chat:
    """`tools`, `system` and `train_turns` come from the record's other columns.

    `dialect` is that of the template which will render the chat. It tells which keys that template reads for itself.
    `unread` is told of every key that nothing reads.
    """
    if isinstance(messages, str):
        messages = parse_json(messages, "the list of messages") if messages.strip() else []
    if not isinstance(messages, list):
        raise BadRecord(f"the messages should be a list, not {excerpt(messages)}")
    if not (tools or system or train_turns) and _are_plain(messages):
        return Chat(messages, plain=True)
    try:
        return _Reader(messages, dialect, unread).read(tools, system, train_turns)
    except RecursionError:
        raise BadRecord("the chat is nested too deeply") from None


def _are_plain(messages: list[Any]) -> bool:
    for message in messages:
        if type(message) is not dict or len(message) != 2:
            return False
        if type(message.get("content")) is not str or message.get("role") not in _PLAIN_ROLES:
            return False
    return True


class _Reader:
    """Reads the messages of one chat."""

    def __init__(self, entries: list[Any], dialect: "Dialect | None", unread: Unread | None) -> None:
        self._unread = unread or (lambda key, value: None)
        self._entries = entries
        self._dialect = dialect
        self._null_filled = any(map(_shows_filled_nulls, entries))
        self._tools: list[dict[str, Any]] = []  # those that stand on a system message

    def read(self, tools: Any, system: Any, train_turns: Any) -> Chat:
        listed = listed_switches(train_turns, len(self._entries)) if train_turns else None
        turns: list[Turn] = []
        for number, entry in enumerate(self._entries, 1):
            try:
                made = [Turn(dict(entry))] if _are_plain([entry]) else self._read_entry(entry)
            except BadRecord as error:
                raise BadRecord(f"in message {number}, {error.cause}", error.way_out) from None
            for turn in made:
                turn.trained &= listed is None or listed[number - 1]
                if not (turns and join_replies(turns[-1], turn)):
                    turns.append(turn)
        if system:
            _add_system(turns, _text(layouts.read_parts(system), "content"))
        definitions = read_tools(tools, self._null_filled) or []
        if self._tools:
            definitions = definitions + [tool for tool in self._tools if tool not in definitions]
        messages = [turn.message for turn in turns]
        if self._dialect and not self._dialect.shows_ids:
            _order_results(messages)
        replies = [(index, turn) for index, turn in enumerate(turns) if turn.message["role"] == "assistant"]
        return Chat(
            messages,
            definitions or None,
            untrained=frozenset(index for index, turn in replies if not turn.trained),
            plain=_are_plain(messages),
            holes=tuple((index, hole) for index, turn in replies if turn.trained for hole in turn.holes),
        )

    def _template_reads(self, role: str, key: str) -> bool:
        return self._dialect is not None and self._dialect.reads(role, key)

    def _read_entry(self, entry: Any) -> list[Turn]:
        """An entry is one message, unless it holds the results of tools, which each become a message before it."""
        rest = layouts.as_message(fields(entry, "a message"))
        if rest is None:
            return []
        role = _pop_role(rest)
        for key in MEDIA_KEYS:
            if rest.get(key):
                raise BadRecord(f'"{key}" is not supported', TEXT_ONLY)
        parts = self._pop_parts(role, rest)
        role = "assistant" if role == "call" else role
        results = [turn for part in parts if part.kind == "result" for turn in self._read_entry(part.value)]
        if results and role == "assistant":
            raise BadRecord("a reply holds the result of a tool", "Give the result a message of its own")
        turn = self._assemble(role, parts, rest)
        if results and not turn.message["content"].strip():
            return results
        return results + (self._unwrapped(turn) if role == "tool" else [turn])

    def _pop_parts(self, role: str, rest: Message) -> list[Part]:
        """Take all that a message says out of its keys: text, reasoning, calls and results."""
        key = next((key for key in ("content", "value", "text", "refusal", "parts") if key in rest), "content")
        body, filled = rest.pop(key, None), self._null_filled
        calls = [call for name in ("tool_calls", "function_call") for call in read_calls(rest.pop(name, None), filled)]
        if role == "assistant" and rest.get("function_calls") and not self._template_reads(role, "function_calls"):
            written = read_written_calls(rest.pop("function_calls"), filled)
            calls = calls or written  # some files hold the same calls in both forms
        if role == "call":
            if isinstance(body, str) and (thought := _THOUGHT.match(body)):  # as LLaMA-Factory allows
                body, rest["reasoning"] = body[thought.end() :], thought[1].strip()
            body, calls = None, calls + read_calls(body, filled)
        if role == "tool" and key != "parts" and not isinstance(body, str | None) and not layouts.holds_parts(body):
            body = json.dumps(without_nulls(body) if filled else body, ensure_ascii=False, default=str)
        parts = [
            part._replace(value=read_calls(part.value, filled)) if part.kind == "call" else part
            for part in layouts.read_parts(body)
        ]
        given = [rest.pop(name) for name in REASONING_KEYS if name in rest]
        if reasoning := next(filter(None, given), ""):
            if not isinstance(reasoning, str):
                raise BadRecord(f"the reasoning should be text, not {excerpt(reasoning)}")
            parts = [Part("reasoning", reasoning), *(part for part in parts if part.kind != "reasoning")]
        if body is None and not (role == "tool" or calls or reasoning or rest.get("function_calls")):
            raise BadRecord("there is no content")
        return [*parts, Part("call", calls)] if calls else parts

    def _assemble(self, role: str, parts: list[Part], rest: Message) -> Turn:
        message: Message = {"role": role, "content": _text(parts, "content")}
        reasoning = _text(parts, "reasoning")
        calls = [call for part in parts if part.kind == "call" for call in part.value]
        if (calls or reasoning) and role != "assistant":
            what = "tool calls" if calls else "reasoning"
            raise BadRecord(f"a {role} message has {what}, which only a reply can have")
        if reasoning.strip():
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        turn = Turn(message, is_trained(rest))
        if role == "assistant" and turn.trained:
            switch_parts_off(turn, parts, rest)
        elif turn.trained:
            for key in (key for key in SWITCHES if key in rest and key != "weight"):
                self._unread(key, rest[key])
        for key, value in rest.items():
            self._pass_on(message, key, value)
        return turn

    def _pass_on(self, message: Message, key: str, value: Any) -> None:
        """Give the template a key that is not one of a message's usual ones. Tell if nothing will read it."""
        role = message["role"]
        if key in ("weight", layouts.CACHE_CONTROL):
            return
        if key not in _OWN_KEYS and (role, key) != ("tool", "name") and not self._template_reads(role, key):
            if key in SWITCHES or key in RANGE_KEYS:
                return
            if key in ("tools", "functions") and role in ("system", "developer"):
                self._tools += read_tools(value, self._null_filled) or []
                return
            if value not in ("", [], {}):
                self._unread(key, value)
        message[key] = without_nulls(value)

    def _unwrapped(self, turn: Turn) -> list[Turn]:
        """A tool's result without the tags that the template will add. Hermes puts several in one message."""
        content = turn.message["content"].strip()
        if not content.startswith("<") or self._dialect is None or not (tag := self._dialect.result_tag):
            return [turn]
        opening, closing = f"<{tag}>", f"</{tag}>"
        if not (content.startswith(opening) and content.endswith(closing)):
            return [turn]
        results = re.split(rf"{closing}\s*{opening}", content[len(opening) : -len(closing)])
        return [Turn(turn.message | {"content": result.strip()}) for result in results]


def _order_results(messages: list[Message]) -> None:
    """Put results that name their calls by id into the order of those calls."""
    for start, message in enumerate(messages, 1):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        if len(ids) > 1:
            results = list(takewhile(lambda one: one["role"] == "tool", messages[start:]))
            if None not in ids and all(result.get("tool_call_id") in ids for result in results):
                results.sort(key=lambda result: ids.index(result["tool_call_id"]))
                messages[start : start + len(results)] = results


def _shows_filled_nulls(entry: Any) -> bool:
    """A table gives every message and every part the keys of all the others, so questions too have null tool calls."""
    if not isinstance(entry, dict):
        return False
    body = entry.get("content") or entry.get("parts")
    if not isinstance(body, list) and not any(map(is_, entry.values(), repeat(None))):
        return False
    holders = [entry, *(part for part in body if isinstance(part, dict))] if isinstance(body, list) else [entry]
    if not any(value is None and str(key).lower() in _CALL_KEYS for keys in holders for key, value in keys.items()):
        return False
    message = fields(entry, "a message")
    return ROLES.get(str(message.get("role", message.get("from"))).strip().lower()) == "user"


def _pop_role(rest: Message) -> str:
    written = rest.pop("role" if "role" in rest else "from", None)
    if written is None:
        raise BadRecord(f'there is no "role" or "from"; the keys are {excerpt(", ".join(rest))}')
    role = ROLES.get(str(written).strip().lower())
    if role is None:
        raise BadRecord(
            f"the role {excerpt(written)} is unknown", "Rename it to system, user, assistant or tool with a transform"
        )
    return role


def _text(parts: list[Part], kind: str) -> str:
    return "".join([part.value for part in parts if part.kind == kind])


def _add_system(turns: list[Turn], system: str) -> None:
    if not turns or turns[0].message["role"] not in ("system", "developer"):
        turns.insert(0, Turn({"role": "system", "content": system}))
    elif turns[0].message["content"].strip() != system.strip():
        raise BadRecord('the "system" column and the first message hold different system prompts', "Keep one of them")
