"""A reply that was written in pieces: as parts of which some are not trained, or as several messages."""

from dataclasses import dataclass, field

from prebake.errors import BadRecord
from prebake.records.chat.layouts import Part
from prebake.records.chat.messages import Hole, Message
from prebake.records.chat.switches import RANGE_KEYS, untrained_ranges


@dataclass(slots=True)
class Turn:
    """A message while its chat is being read."""

    message: Message
    trained: bool = True
    holes: list[Hole] = field(default_factory=list)


def switch_parts_off(turn: Turn, parts: list[Part], rest: Message) -> None:
    """Give a reply the holes that its parts and its ranges ask for. If they leave nothing, it is not trained at all."""
    sizes = {"content": 0, "reasoning": 0}
    for part in parts:
        if part.kind in sizes:
            start, sizes[part.kind] = sizes[part.kind], sizes[part.kind] + len(part.value)
            if not part.trained and part.value and part.kind in turn.message:
                turn.holes.append(Hole(part.kind, start, sizes[part.kind]))
    for key in RANGE_KEYS:
        if key in rest:
            turn.holes += [Hole("content", *gap) for gap in untrained_ranges(key, rest[key], sizes["content"])]
    calls = {part.trained for part in parts if part.kind == "call"}
    if not turn.holes and False not in calls:
        return
    texts = {key: list(turn.message.get(key, "")) for key in sizes}
    for key, start, end in turn.holes:
        texts[key][start:end] = " " * (end - start)
    turn.trained = True in calls or any("".join(text).strip() for text in texts.values())
    if turn.trained and False in calls:
        raise BadRecord(
            "a tool call is not to be trained, but the rest of its reply is", "Train all of the reply, or none of it"
        )


def join_replies(first: Turn, second: Turn) -> bool:
    """Add `second` to `first` if they are one reply: reasoning, text and calls in that order, in several messages."""
    one, two = first.message, second.message
    if one["role"] != "assistant" or two["role"] != "assistant":
        return False
    only_thinks = "reasoning" in one and "tool_calls" not in one and not one["content"].strip()
    if "reasoning" in two:
        if not only_thinks or first.trained != second.trained or first.holes or second.holes:
            return False
        two = two | {"reasoning": f"{one['reasoning']}\n\n{two['reasoning']}"}
    only_calls = "tool_calls" in two and not two["content"].strip()
    if not (only_thinks or only_calls) or "function_calls" in one:
        return False
    if first.trained != second.trained:
        if "tool_calls" in (two if first.trained else one):
            return False  # only text can be left out of a reply
        off = second if first.trained else first
        off.holes = [Hole(key, 0, len(off.message[key])) for key in ("content", "reasoning") if key in off.message]
    content = two["content"] if only_thinks else one["content"]
    dropped = first if only_thinks else second  # its content is blank
    dropped.holes = [hole for hole in dropped.holes if hole.key != "content"]
    first.message = one | two | {"content": content}
    if "tool_calls" in two:
        first.message["tool_calls"] = one.get("tool_calls", []) + two["tool_calls"]
    first.trained, first.holes = first.trained or second.trained, first.holes + second.holes
    return True
