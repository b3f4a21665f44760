"""Where the prompt of preference data ends and its replies begin, whichever way a record lays them out."""

import os
import re
from typing import Any

from prebake.records.columns import ROLES, as_list, fold, holds_messages, is_blank, optional

Messages = list[Any]

_OPENING = "\n\nAssistant:"  # of a reply in a transcript such as those of hh-rlhf
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def as_messages(value: Any) -> Messages | None:
    """The messages that a column holds as a list, as a single one or, as OpenAI's `input` does, under a key."""
    if isinstance(value, dict):
        value = value.get("messages", [value])
    listed = as_list(value)
    return listed if holds_messages(listed) else None


def beside_messages(prompt: Any) -> dict[str, Any]:
    """What a prompt that is an object holds besides its messages, such as OpenAI's tools."""
    holds_them = isinstance(prompt, dict) and "messages" in prompt
    return {key: value for key, value in prompt.items() if key != "messages"} if holds_them else {}


def role_of(message: Any) -> str | None:
    """The role in prebake's own words. An item of OpenAI's Responses API has none."""
    if not isinstance(message, dict):
        return None
    return ROLES.get(fold(optional(message, "role") or optional(message, "from")))


def is_whole_chat(side: Messages) -> bool:
    """Whether a side begins with a prompt of its own, rather than with the reply."""
    return role_of(side[0]) in ("system", "developer", "user")


def is_empty(value: Any) -> bool:
    """Whether a prompt or a reply is null, an empty list, or text of nothing but whitespace."""
    return is_blank(value) or (isinstance(value, str) and value.isspace())


def has_question(prompt: Messages) -> bool:
    """Whether the user has a turn in this prompt, and says something in the last one."""
    question: Any = next((message for message in reversed(prompt) if role_of(message) == "user"), {})
    return any(not is_empty(optional(question, key)) for key in ("content", "value", "text", "parts"))


def at_last_question(chat: Messages) -> tuple[Messages, Messages]:
    """A chat up to and including the user's last turn, and all that answers it."""
    end = max((number + 1 for number, message in enumerate(chat) if role_of(message) == "user"), default=0)
    return chat[:end], chat[end:]


def divide_chats(prompt: Messages, sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """The turns that the sides share, and the rest of each. `prompt` is the record's own, which they may repeat."""
    whole = [side for side in sides if is_whole_chat(side)]
    if whole and len(whole) < len(sides):  # ms-swift has a whole chat, and beside it another last reply
        prompt = at_last_question(whole[0])[0]
    chats = [side if is_whole_chat(side) and _repeats(side, prompt) else prompt + side for side in sides]
    if len(chats) == 1:
        shared, reply = at_last_question(chats[0]) if whole else (prompt, sides[0])
        return shared, [reply]
    size, most = 0, min(map(len, chats)) - 1
    while size < most and chats[0][size] == chats[1][size]:
        size += 1
    return chats[0][:size], [chat[size:] for chat in chats]


def _repeats(side: Messages, prompt: Messages) -> bool:
    """Whether a side that opens with a question holds the whole chat. It does not if it follows a system prompt."""
    return not prompt or role_of(prompt[-1]) == "user" or side[: len(prompt)] == prompt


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
