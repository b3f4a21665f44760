"""The columns in which known tools keep each kind of data, and reading them from a record in any letter case.

Names are in lower case here, and earlier entries win.
"""

import datetime
import decimal
import functools
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prebake.errors import BadRecord
from prebake.identity import OWN_TRANSFORM_KEYS
from prebake.messages import IMAGES_NEED
from prebake.recipe.schema import Source
from prebake.records.values import is_blank

Record = dict[str, Any]
Pairs = tuple[tuple[str, str], ...]

TEXTS = ("text", "content", "contents", "raw_content", "document", "body")
CAPTIONS = ("caption", "text", "description", "alt_text")
CERTAIN_CHATS = ("messages", "conversations")  # these are chats whatever the first record holds in them
CHATS = (*CERTAIN_CHATS, "conversation", "chat", "dialog", "dialogue")

# A prompt and its completion.
PLAIN_PAIRS: Pairs = (("prompt", "completion"), ("prompt", "response"))
QUESTION_PAIRS: Pairs = (("question", "answer"), ("question", "response"), ("query", "response"))
OTHER_PAIRS: Pairs = (("input", "output"), *QUESTION_PAIRS)
ALPACA_PAIRS: Pairs = (("instruction", "output"), ("instruction", "response"))
# A prompt of these names is a user's turn, and not the start of a text that the reply goes on with.
REQUESTS = ("instruction", "question", "query")

# The chosen and the rejected side of a pair, and its prompt.
SIDE_PAIRS: Pairs = (
    ("chosen", "rejected"),  # TRL
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("messages", "rejected_response"),  # ms-swift puts a rejected side beside a plain example
    ("messages", "rejected_messages"),
    ("response", "rejected_response"),
    ("output", "rejected_response"),
)
PAIR_PROMPTS = ("prompt", "conversations", "messages", *REQUESTS, "input", "context", "contents")
OF_ONE_SIDE = ("tools", "system", "documents")  # may also stand with the prefix chosen_ or rejected_
SIDE_COLUMNS = tuple(f"{side}_{name}" for side in ("chosen", "rejected") for name in OF_ONE_SIDE)
SIDES = frozenset(
    {"rejected", "rejected_response", "response_rejected", "rejected_messages", "preferred_output"}
    | {"non_preferred_output", "chosen", "chosen_response", "response_chosen"}
)
PREFERENCES = SIDES | {"kto_tag"}

IMAGE_COLUMNS = ("images", "image", "image_path", "image_url")  # of several that are filled, the first is used
IMAGE = "\U0010efffimage\U0010efff"  # marks an image's place in the text of a message
_MEDIA = {
    **dict.fromkeys((*IMAGE_COLUMNS, "pixel_values"), "images"),
    **dict.fromkeys(("audio", "audios", "input_features"), "audio"),
    **dict.fromkeys(("video", "videos"), "videos"),
}
UNSUPPORTED = frozenset({*PREFERENCES, *_MEDIA, "label"})
ROLES = {  # each spelling of a message's role, and what it stands for
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "system": "system",
    "developer": "developer",
}
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
SYSTEM = ("system", "system_prompt")
CHAT_COLUMNS = (*SYSTEM, "tools", "functions", "documents")  # what stands beside a chat's messages
REASONING = ("reasoning", "reasoning_content", "thinking")
VARIABLES = ("enable_thinking", "reasoning_effort")  # columns that are variables of the chat template
LATER_CHAT_COLUMNS = (  # more of those; `Kind.later_columns` says why they are apart
    *("systeminstruction", "system_instruction", "instructions", "toolconfig", "metadata", "train_turns"),
    *("chat_template_kwargs", *VARIABLES),
)
CONTENT_KEYS = ("content", "value", "text", "parts")  # where a message may hold what it says
_ITEMS = ("function_call", "function_call_output", "reasoning")  # in OpenAI's Responses API, messages without a role


class Ranking(NamedTuple):
    """Replies that stand in one list, each with its judgement."""

    column: str
    reply: str  # the key of the reply in an entry of that list
    judgement: str
    sign: int  # 1 if the higher judgement is the better one


RANKINGS = (
    Ranking("completions", "completion", "rank", -1),  # NeMo RL
    Ranking("completions", "completion", "score", 1),  # Vertex
    Ranking("candidates", "content", "preferencelabel", 1),  # Nova, on the last message
)

# Whether a reply is a good one. Only the first four words make feedback of a record, since others also name classes.
SURE_VERDICTS = {"true": True, "false": False, "desirable": True, "undesirable": False}
VERDICTS = {
    **SURE_VERDICTS,
    **dict.fromkeys("1 1.0 good yes correct positive preferred chosen accepted pass up thumbs_up like".split(), True),  # noqa: SIM905
    **dict.fromkeys("0 0.0 -1 -1.0 bad no incorrect wrong negative non_preferred dispreferred".split(), False),  # noqa: SIM905
    **dict.fromkeys("rejected fail failed down thumbs_down dislike".split(), False),  # noqa: SIM905
}


def fold(name: Any) -> str:
    return str(name).strip().casefold()


@functools.lru_cache(maxsize=256)
def _folded(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold(key): key for key in sorted(keys, key=lambda key: key == fold(key))}  # the plain spelling wins


def spellings(record: Record) -> dict[str, str]:
    """The record's columns as written, by their folded names."""
    return _folded(tuple(record))


def optional(record: Record, name: str) -> Any:
    key = name if name in record else spellings(record).get(fold(name))
    return None if key is None else record[key]


def system_prompt(record: Record) -> Any:
    if spellings(record).keys().isdisjoint(SYSTEM):
        return None
    return next((value for name in SYSTEM if not is_blank(value := optional(record, name))), None)


def required(record: Record, name: str, setting: str) -> Any:
    if name in record:
        return record[name]
    key = spellings(record).get(fold(name))
    if key is None:
        refuse_unsupported(record, one_side=setting in ("chosen", "rejected"))
        raise missing(record, name, setting)
    return record[key]


def missing(record: Record, name: str, setting: str) -> BadRecord:
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(map(str, record)), n=1)
    flag = f"--{setting.replace('_', '-')}"
    way_out = f"Name it with {flag} {nearest[0]}" if nearest else f"Name the right one with {flag}"
    if setting in ("text", "prompt", "completion"):
        if "{" in name:
            way_out = "In a template, write a column in double braces, as in {{ question }}"
        elif isinstance(optional(record, name.partition(".")[0]), dict):
            way_out = f"Reach into an object with a template: {flag} '{{{{ {name} }}}}'"
    return BadRecord(f'no "{name}" column; this record has {quoted_names(record)}', way_out)


def quoted_names(names: Iterable[Any]) -> str:
    quoted = [f'"{str(name)[:60]}"' for name in names]
    if len(quoted) > 20:
        quoted[19:] = [f"{len(quoted) - 19} more"]
    return " and ".join(filter(None, (", ".join(quoted[:-1]), *quoted[-1:]))) or "no columns"


def as_text(value: Any, name: str) -> str:
    """A single value as a JSON file would spell it; null is empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):  # NaN is how pandas writes null
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord(f'"{name}" holds bytes that are not UTF-8 text', "Decode them in a transform") from None
    if holds_messages(value):
        raise BadRecord(f'"{name}" holds a chat where text is expected', f"Name it with --messages {name}")
    sort = "a list" if isinstance(value, list | tuple) else "an object"
    raise BadRecord(f'"{name}" holds {sort} where text is expected', "Make text of it with a template or a transform")


def holds_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    return first.get("type") in _ITEMS or not spellings(first).keys().isdisjoint(("role", "from"))


def role_of(message: Any) -> str | None:
    """A message's role, as one of the values of ROLES. An item of OpenAI's Responses API has none."""
    if not isinstance(message, dict):
        return None
    return ROLES.get(fold(optional(message, "role") or optional(message, "from")))


def verdict_of(label: Any) -> bool | None:
    """Whether a label, if it is a verdict, says that its reply is a good one."""
    if not isinstance(label, str | int | float):
        return None
    return VERDICTS.get(re.sub(r"\b[ -]", "_", fold(label)))


def is_verdict(label: Any) -> bool:
    """Whether a label can only be a verdict on a reply, as in KTO, and no class."""
    return isinstance(label, bool | str) and fold(label) in SURE_VERDICTS


def without(record: Record, ignored: Sequence[str]) -> Record:
    """The record without the columns that the setting `ignore` names."""
    if not ignored:
        return record
    names = set(map(fold, ignored))
    return {name: value for name, value in record.items() if fold(name) not in names}


def way_past(*names: Any) -> str:
    """The advice for a refused part that may be left out."""
    return f"To leave it out, pass --ignore {shlex.join(map(str, names))}"


def follows_fms(source: Source) -> bool:
    """Whether a source comes from an fms-hf-tuning config, and so leaves out whatever that trainer does."""
    return source.transform in OWN_TRANSFORM_KEYS


def refuse_unsupported(record: Record, verdicts: bool = False, one_side: bool = False) -> None:
    """Refuse media and preference data. With `verdicts` that includes a true or false "label".

    With `one_side`, the user has chosen to fine-tune on one side of pairs, so their columns may be there.
    """
    columns = spellings(record)
    if UNSUPPORTED.isdisjoint(columns):
        return
    present = {name: key for name, key in columns.items() if name in UNSUPPORTED and not is_blank(record[key])}
    preferences = [key for name, key in present.items() if name in PREFERENCES and not (one_side and name in SIDES)]
    label = record[present["label"]] if "label" in present else None
    if verdicts and is_verdict(label):
        preferences.append(present["label"])
    if preferences:
        raise BadRecord(
            f"this is preference data ({quoted_names(preferences)}), but the source is not read as pairs or as "
            "feedback",
            "Keep such records in a source of their own, and name a pair's columns with --prompt, --chosen and "
            "--rejected. To fine-tune on one side of pairs, name it with --completion. " + way_past(*preferences),
        )
    for name, key in present.items():
        if name in _MEDIA:
            media = _MEDIA[name]
            why = "but the source is read as text alone" if media == "images" else "which prebake does not support"
            raise BadRecord(f'this record comes with {media} ("{key}"), {why}', f"{IMAGES_NEED} {way_past(key)}")
