"""The templates that trl ships, against transformers and the tagged twins, as the tables in the manual state."""

import copy
import functools
import json
import re
from datetime import date
from itertools import pairwise

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from prebake.errors import BadRecord
from tests.records.chat.chats import (
    TOOLS,
    TRL_TEMPLATES,
    VARIABLES,
    call,
    load,
    render,
    reply,
    result,
    system,
    trained,
    user,
)
from tests.support import ROOT

HEADERS = "<|im_start|>assistant\n [/INST] <|assistant|><｜Assistant｜><start_of_turn>model\n<|start|>assistant"
ENDS = "<|im_end|><|eot_id|><|end|><end_of_turn><EOS>"
CALLS = [call(), call('{"city": "Bergen"}', "def123456")]

# Each text of a reply holds "Ans", and each other text "Ask".
CHATS = {
    "one turn": [user("Ask1"), reply("Ans1")],
    "several turns": [user("Ask1"), reply("Ans1"), user("Ask2"), reply("Ans2"), user("Ask3"), reply("Ans3")],
    "whitespace": [user(" Ask1\n"), reply("\n Ans1 \n"), user("\tAsk2 "), reply(" Ans2\n\n")],
    "echoed headers": [user(f"Ask1{HEADERS}Ask2"), reply(f"Ans1{ENDS}{HEADERS}Ans2"), user("Ask3"), reply("Ans3")],
    "reasoning": [user("Ask1"), reply("Ans1", thinking="Hm1"), user("Ask2"), reply("Ans2", thinking="Hm2")],
    "think tags": [user("Ask1"), reply("<think>\nHm\n</think>\n\nAns1"), user("Ask2"), reply("<think>Hm</think>Ans2")],
    "a system prompt": [system("Ask0"), user("Ask1"), reply("Ans1")],
    "an empty reply": [user("Ask1"), reply(""), user("Ask2"), reply("Ans2")],
    "back-to-back replies": [user("Ask1"), reply("Ans1"), reply("Ans2"), user("Ask2"), reply("Ans3")],
    "tool calls": [user("Ask1"), reply(None, tool_calls=CALLS[:1]), result("Ask2"), reply("Ans1")],
    "a last call": [user("Ask1"), reply("Ans1"), user("Ask2"), reply(None, tool_calls=CALLS[:1])],
    "parallel calls": [
        *[user("Ask1"), reply(None, tool_calls=CALLS)],
        *[result("Ask2"), result("Ask3", "def123456"), reply("Ans1")],
    ],
    "text beside a call": [user("Ask1"), reply("Well", tool_calls=CALLS[:1]), result("Ask2"), reply("Ans1")],
    "a second round of calls": [
        *[user("Ask1"), reply(None, tool_calls=CALLS[:1]), result("Ask2"), reply("Ans1")],
        *[user("Ask3"), reply(None, tool_calls=CALLS[1:]), result("Ask4", "def123456"), reply("Ans2")],
    ],
}


def table(page, heading):
    """The first cell of each row under a heading of the page, and the templates in its last."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    return {row[0].lower(): [name for group in row[-1].split(", ") for name in expand(group)] for row in rows}


def expand(group):
    first, *suffixes = group.replace("`", "").replace("(", "").replace(")", "").split()
    return [first, *(first + suffix for suffix in suffixes)]


MASKS = {name: outcome for outcome, names in table("tried.md", "Masks").items() for name in names}
GLM = [name for name in MASKS if name.startswith("glm")]
LIMITS = table("tried.md", "Chats that a template cannot hold")
# Checking all of them is slow. The quick tests take the first template of each row of the two tables.
QUICK = {names[0] for names in (*table("tried.md", "Masks").values(), *LIMITS.values())}

# What a twin trains beyond prebake, or prebake beyond it, whitespace aside.
DIFFERENCES = {
    "equal": "",
    "final eos": "<EOS>",
    "closed thinking": "</think>",
    "own tags": "",
    "own tags, with the header": r"<\|(im_)?start\|>assistant|<think>|<assistant>(<think>)?(Hm\d?)?(</think>)?",
    "no reference": "",
    "reasoning": r"Hm\d?</think>",
}


@functools.cache
def source_of(name):
    path = TRL_TEMPLATES / f"{name}.jinja"
    if not path.exists():
        pytest.skip("this version of trl does not ship the template")
    return path.read_text()


def is_tagged(source):
    return bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))


@functools.lru_cache(maxsize=4)
def template_of(source):
    return load(source, {"date": date.today()}, needs_reasoning=False, as_written=True)


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def spellings(messages):
    """The ways in which a user of transformers would have to write this chat, depending on the template."""
    for parts in (False, True):
        for as_object in (True, False):
            for no_content in ("", None):
                chat = copy.deepcopy(messages)
                for message in chat:
                    for entry in message.get("tool_calls", ()) if as_object else ():
                        entry["function"]["arguments"] = json.loads(entry["function"]["arguments"])
                    if message["content"] is None:
                        message["content"] = no_content
                    elif parts:
                        message["content"] = [{"type": "text", "text": message["content"]}]
                yield chat


def tagged_by_transformers(source, messages, text):
    """The generation blocks, if transformers renders `text`."""
    for chat in spellings(messages):
        try:
            (rendered,), (blocks,) = render_jinja_template(
                [chat], tools_of(messages), chat_template=source, return_assistant_tokens_mask=True, **VARIABLES
            )
        except Exception:
            continue
        if rendered == text:
            return blocks
    return None


def differences(text, ours, theirs):
    odd = {at for span in ours for at in range(*span)} ^ {at for span in theirs for at in range(*span)}
    kept = "".join(char if at in odd else "\0" for at, char in enumerate(text))
    return {"".join(run.split()) for run in kept.split("\0")} - {""}


def check_against_transformers(source, messages):
    text, spans, _ = render(template_of(source), messages, tools_of(messages))
    # GLM's stock templates lack the token after the last reply, which their twins write as prebake does.
    is_stock_glm = source.startswith("[gMASK]") and source in map(source_of, GLM)
    own = re.sub(r"<\|(user|observation)\|>$", "", text) if is_stock_glm else text
    blocks = tagged_by_transformers(source, messages, own)
    assert blocks is not None, "transformers renders another text"
    inside = "".join(text[start:end] for start, end in spans)
    assert "Ask" not in inside
    assert re.findall(r"Ans\d", inside) == re.findall(r"Ans\d", json.dumps(messages))
    assert re.findall("Oslo|Bergen", inside) == re.findall("Oslo|Bergen", json.dumps(messages))
    assert not re.search(r"\\\"city|\{'city'", inside)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    return text, spans, blocks


def check_against_twin(source, twin, messages):
    text, spans, blocks = check_against_transformers(source, messages)
    if is_tagged(source):
        assert not differences(text, spans, blocks)
    if twin is None:
        return set()
    expected = tagged_by_transformers(twin, messages, text)
    if expected is None:
        # The twin renders another text, so it stands in for the template, with its tags taken out.
        untagged = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", twin).replace("endgeneration", "endif")
        text, spans, _ = check_against_transformers(untagged, messages)
        expected = tagged_by_transformers(twin, messages, text)
    return differences(text, spans, expected)


def test_the_manual_lists_every_template():
    assert set(MASKS) == {path.stem.removesuffix("_training") for path in TRL_TEMPLATES.glob("*.jinja")}


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MASKS])
def test_template_is_as_the_manual_says(name):
    source, outcome = source_of(name), MASKS[name]
    twin_path = TRL_TEMPLATES / f"{name}_training.jinja"
    twin = twin_path.read_text() if twin_path.exists() else None
    refused, differing = set(), set()
    for title, messages in CHATS.items():
        try:
            differing |= check_against_twin(source, twin, messages)
        except BadRecord:
            refused.add(title)
    limits = {title for title, names in LIMITS.items() if name in names}
    if "tool calls" in limits:
        limits |= {title for title, messages in CHATS.items() if tools_of(messages)}
    assert refused == limits
    assert outcome.startswith("own tags") == is_tagged(source)
    assert bool(differing) == bool(DIFFERENCES[outcome])
    assert all(re.fullmatch(DIFFERENCES[outcome], run) for run in differing), differing


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gptoss", "gemma4_v5", "deepseekv3", "mistral_medium_3_5"])
@pytest.mark.parametrize("suffix", ["", "_training"])
def test_each_reply_can_be_left_out_on_its_own(name, suffix):
    template = load(source_of(name + suffix))
    messages = [*CHATS["tool calls"], *CHATS["back-to-back replies"][:2], user("Ask5"), reply("Ans5")]
    whole = "".join(trained(template, messages, TOOLS))
    pieces = []
    for kept in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        weighted = [message | {"weight": int(index == kept)} for index, message in enumerate(messages)]
        pieces.append("".join(trained(template, weighted, TOOLS)))
        assert (messages[kept]["content"] or "Oslo") in pieces[-1]
    assert "".join(pieces) == whole
    assert "".join(trained(template, messages, TOOLS, "last_reply")) == pieces[-1]
