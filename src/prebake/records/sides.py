"""Where the prompt of preference data ends and its replies begin, whichever way a record lays them out."""

import math
import os
import re
from contextlib import suppress
from typing import Any

from prebake.errors import BadRecord
from prebake.records.columns import CONTENT_KEYS, RANKINGS, ROLES, fold, holds_messages, optional, role_of, verdict_of
from prebake.records.values import as_list, from_json, is_blank

Messages = list[Any]

_OPENING = "\n\nAssistant:"  # of a reply in a transcript such as those of hh-rlhf
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def as_messages(value: Any) -> Messages | None:
    """The messages that a column holds as a list, as a single one or, as OpenAI's `input` does, under a key."""
    if isinstance(value := _as_object(value), dict):
        value = value.get("messages", [value])
    listed = as_list(value)
    return listed if holds_messages(listed) else None


def _as_object(value: Any) -> Any:
    """A message, or an object with messages, that is written as JSON text. Any other JSON is a reply like any text."""
    if (found := from_json(value, "{")) is value:
        return value
    is_message = role_of(found) and _content(found) is not None
    return found if is_message or holds_messages(found.get("messages")) else value


def ranked(name: str, value: Any) -> list[tuple[float, Any]] | None:
    """The score and the reply of each entry in a column of ranked replies. None for any other column."""
    name, entries, before = fold(name), as_list(value), None
    if entries and role_of(entries[-1]) == "assistant":  # the last message may hold the candidates for its place
        *before, last = entries
        name, entries = "candidates", as_list(optional(last, "candidates"))
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        return None
    for layout in (layout for layout in RANKINGS if layout.column == name):
        worths = [_worth(optional(entry, layout.judgement)) * layout.sign for entry in entries]
        replies = [optional(entry, layout.reply) for entry in entries]
        if not any(map(math.isnan, worths)) and None not in replies:
            if before is not None:
                replies = [[*before, {"role": "assistant", "content": reply}] for reply in replies]
            return list(zip(worths, replies, strict=True))
    return None


def _worth(judgement: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return float(judgement)
    return math.nan if (verdict := verdict_of(judgement)) is None else verdict


def beside_messages(prompt: Any) -> dict[str, Any]:
    """What a prompt or a side that is an object holds besides its messages, such as OpenAI's tools."""
    holds_them = isinstance(prompt := _as_object(prompt), dict) and "messages" in prompt
    return {key: value for key, value in prompt.items() if key != "messages"} if holds_them else {}


def is_whole_chat(side: Messages) -> bool:
    """Whether a side begins with a prompt of its own, rather than with the reply."""
    return role_of(side[0]) in ("system", "developer", "user")


def untrained(messages: Messages) -> Messages:
    """The messages of a prompt, with the replies among them switched off."""
    return [{**message, "weight": 0} if isinstance(message, dict) else message for message in messages]


def is_empty(value: Any) -> bool:
    """Whether a prompt or a reply is null, an empty list, or text of nothing but whitespace."""
    return is_blank(value) or (isinstance(value, str) and value.isspace())


def has_question(prompt: Messages) -> bool:
    """Whether the user has a turn in this prompt, and says something in the last one."""
    question: Any = next((message for message in reversed(prompt) if role_of(message) == "user"), {})
    return any(not is_empty(optional(question, key)) for key in CONTENT_KEYS)


def _content(message: Any) -> Any:
    return next((value for key in CONTENT_KEYS if (value := optional(message, key)) is not None), None)


def at_last_question(chat: Messages) -> tuple[Messages, Messages]:
    """A chat up to and including the user's last turn, and all that answers it."""
    end = max((number + 1 for number, message in enumerate(chat) if role_of(message) == "user"), default=0)
    return chat[:end], chat[end:]


def divide_chats(prompt: Messages, sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """The turns that the sides share, and the rest of each. `prompt` is the record's own, which they may repeat."""
    whole = [side for side in sides if is_whole_chat(side)]
    if any(_gist(prompt) == _gist(side) for side in whole):  # such a column repeats one side, and is no prompt
        prompt = []
    chats = [_after(prompt, side) if is_whole_chat(side) else prompt + side for side in sides]
    if whole and len(whole) < len(sides):  # ms-swift has a whole chat, and beside it another last reply
        prompt = at_last_question(_after(prompt, whole[0]))[0]
        chats = [chat if is_whole_chat(side) else prompt + side for chat, side in zip(chats, sides, strict=True)]
    if len(chats) == 1:
        shared, reply = at_last_question(chats[0]) if whole else (prompt, sides[0])
        return shared, [reply]
    size, most = 0, min(map(len, chats)) - 1
    while size < most and chats[0][size] == chats[1][size]:
        size += 1
    return chats[0][:size], [chat[size:] for chat in chats]


def _after(prompt: Messages, side: Messages) -> Messages:
    """The whole chat of a side that opens with a question, and so may repeat the prompt or the end of it."""
    asked, own = _gist(prompt), _gist(side)
    if any(own[start : start + len(asked)] == asked for start in range(len(own))):
        return side
    for start in range(len(asked)):
        if asked[start:] == own[: len(asked) - start]:
            return prompt[:start] + side
    if role_of(prompt[-1]) == "user" or role_of(side[0]) != "user" or asked[0] == own[0]:
        raise BadRecord(
            "the prompt differs from the one that stands before the reply, and would be left out",
            "Correct the record. If the replies' columns hold the whole chat, name the prompt's column with --ignore",
        )
    return prompt + side


def _gist(chat: Messages) -> list[Any]:
    """Each message's role and its text without whitespace, so that chats compare equal across layouts."""

    def text(content: Any) -> Any:
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") or part.get("value") if isinstance(part, dict) else part for part in parts)
        return "".join("".join(one for one in texts if isinstance(one, str)).split())

    return [(role_of(one), text(_content(one))) if isinstance(one, dict) else one for one in chat]


def without_prompt(prompt: str, replies: list[Any]) -> list[str] | None:
    """What follows the prompt in a pair's texts, if both begin by repeating it."""
    said = prompt.rstrip()
    if len(replies) < 2 or not said or not all(isinstance(one, str) and one.startswith(said) for one in replies):
        return None
    rests = [reply.removeprefix(prompt if reply.startswith(prompt) else said) for reply in replies]
    in_a_word = said[-1].isascii() and said[-1].isalnum() and any(one[len(said) :][:1].isalnum() for one in replies)
    return None if in_a_word else rests


def divide_texts(chosen: str, rejected: str, marker: str | None) -> tuple[int, bool]:
    """The length of the prompt that two whole texts share, and whether it ends at a turn rather than at a word."""
    shared, opening = os.path.commonprefix([chosen, rejected]), marker or _OPENING  # noqa: RUF071 (these are no paths)
    if (start := shared.rfind(opening)) >= 0:
        return start + len(opening), True
    last_word = shared.rsplit(maxsplit=1)[-1] if shared[-1:].strip() else ""
    return len(shared.removesuffix(last_word).rstrip(" ")), False  # a space belongs to the word after it


def transcript_as_messages(text: str) -> Messages | None:
    """The turns of a transcript of "Human:" and "Assistant:", or None if the text is something else."""
    before, *parts = _SPEAKER.split(text)
    if before.strip() or not parts:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": content} for speaker, content in turns]
