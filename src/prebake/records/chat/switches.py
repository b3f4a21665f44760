"""The ways in which other tools say "do not train this", of a message, of a part of one, or of a range of its text."""

from collections.abc import Hashable
from typing import Any

from prebake.errors import BadRecord
from prebake.records.chat.messages import Span, subtract
from prebake.records.values import excerpt, fields, parse_json

# Each key, and the value of it that means "trained".
SWITCHES = {
    "weight": True,  # OpenAI
    "loss": True,  # ms-swift
    "loss_scale": True,
    "train": True,  # axolotl
    "training": True,
    "loss_weight": True,  # LLaMA-Factory
    "loss_mask": True,  # verl
    "trainable": True,
    "masked": False,  # torchtune
}
RANGE_KEYS = ("train_detail", "training_detail")  # axolotl
_FLAGS: dict[Any, bool] = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}


def is_trained(keys: dict[str, Any]) -> bool:
    """Whether none of the keys of a message or a part switches it off."""
    if SWITCHES.keys().isdisjoint(keys):
        return True
    return False not in [read_flag(key, keys[key]) == on for key, on in SWITCHES.items() if key in keys]


def read_flag(key: str, value: Any) -> bool:
    flag = _FLAGS.get(value.lower() if isinstance(value, str) else value if isinstance(value, Hashable) else None)
    if flag is None:
        way_out = "Use 0 for a reply that is not trained, or else 1" if SWITCHES.get(key, True) else "Use true or false"
        raise BadRecord(f"the {key} is {excerpt(value)}", way_out)
    return flag


def untrained_ranges(key: str, detail: Any, size: int) -> list[Span]:
    """What axolotl's list of ranges leaves untrained in a text of this size. Each range includes its last character."""
    detail = parse_json(detail, f'"{key}"') if isinstance(detail, str) and detail.strip() else detail
    if not detail:
        return []
    trained = []
    for entry in detail if isinstance(detail, list) else [detail]:
        given = fields(entry, f'a range of "{key}"')
        first, last = given.get("begin_offset"), given.get("end_offset")
        if type(first) is not int or type(last) is not int or not 0 <= first <= min(last, size - 1):
            raise BadRecord(
                f'the range {excerpt(entry)} of "{key}" does not lie in the content',
                "Give each range a begin_offset and an end_offset, in characters",
            )
        if is_trained(given):
            trained.append((first, last + 1))
    return subtract([(0, size)], trained)


def listed_switches(flags: Any, count: int) -> list[bool]:
    """Nemotron's `train_turns`, which stands beside the messages and has a flag for each."""
    flags = parse_json(flags, '"train_turns"') if isinstance(flags, str) else flags
    if not isinstance(flags, list) or len(flags) != count:
        raise BadRecord(
            f'"train_turns" is {excerpt(flags)}, and there are {count} messages', "Give true or false for each message"
        )
    return [read_flag("flag in train_turns", flag) for flag in flags]
