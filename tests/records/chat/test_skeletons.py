"""The short cut for plain chats must give what tracing each chat gives, under every template that TRL ships."""

import random

import pytest

from prebake import UsageError
from prebake.errors import BadRecord
from prebake.records.chat.reading import read_messages
from tests.records.chat.chats import TRL_TEMPLATES, chatml, load, reply, stock, trained, user

SCRAPS = [
    *["<think>", "</think>", "<think>\n", "\n</think>\n\n", "<think></think>", "/no_think", "/think", "<", "t"],
    *[" ", "\n", "\n\n", "\t", "\u2003", "", '"', "\\", "é", "{{ eos_token }}", "{% raw %}", "~@^0(;", "_70421_"],
    *["<|im_start|>assistant\n", "<|im_end|>", "<EOS>", "<BOS>", "[/INST]", "<|eot_id|>", "<|end|>", "assistant"],
    *["<tool_response>", "</tool_response>", "<tool_call>", "<|channel|>final<|message|>", "<|channel>thought\n"],
    *["<channel|>", "<start_of_turn>model\n", "<｜Assistant｜>", "[THINK]", "[/THINK]", "<image>"],
]
SHAPES = ["ua", "sua", "uaua", "uaa", "uau"]
ROLES = {"s": "system", "u": "user", "a": "assistant"}
FEW = ["smollm2", "qwen3", "llama3_1", "gptoss", "deepseek_r1_distill", "qwen3_training"]
OTHERS = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if path.stem not in FEW)


def chats():
    """Each scrap at the start, at the end and in place of a question and of a reply, and then mixtures of them."""
    rng = random.Random(0)
    for scrap in SCRAPS:
        for content in (scrap + "Word", "Word" + scrap, scrap):
            shape = rng.choice(SHAPES)
            for role in "ua":
                places = [place for place, letter in enumerate(shape) if letter == role]
                odd = rng.choice(places)
                yield shape, [content if place == odd else "Plain." for place in range(len(shape))]
    for shape in SHAPES * 12:
        yield shape, ["".join(rng.choices([*SCRAPS, *["Word"] * 40], k=rng.randint(1, 3))) for _ in shape]


def outcome(way, chat, train_on):
    try:
        return way(chat, train_on)
    except BadRecord as error:
        return error.cause


def check(name, variables=None):
    """Returns the share of the chats that were not traced."""
    try:
        template, settings = stock(name, variables), ["replies", "replies", "last_reply", "everything"]
    except UsageError:
        template, settings = stock(name, variables, train_on="everything"), ["everything"]
    full_way, traced, all_chats = template.trace, [], list(chats())
    template.trace = lambda *arguments: traced.append(1) or full_way(*arguments)
    for number, (shape, contents) in enumerate(all_chats):
        chat = read_messages([{"role": ROLES[role], "content": c} for role, c in zip(shape, contents, strict=True)])
        train_on = settings[number % len(settings)]
        assert outcome(template.render, chat, train_on) == outcome(full_way, chat, train_on), chat.messages
    return 1 - len(traced) / len(all_chats)


@pytest.mark.parametrize("name", FEW)
def test_the_short_cut_is_taken_and_changes_nothing(name):
    assert check(name) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_it_changes_nothing_under_any_template(name):
    check(name)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "nemotron_3_nano"])
def test_nor_where_the_prompt_supplies_the_think_tags(name):
    check(name, {"enable_thinking": False})


def test_a_template_that_looks_inside_a_content_is_traced():
    template = load(chatml("{{ 'Note: ' if m.role == 'assistant' and '!' in m.content }}{{ m.content }}"))
    assert trained(template, [user("Hi"), reply("Yes")]) == ["Yes<|im_end|>"]
    assert trained(template, [user("Hi"), reply("Yes!")]) == ["Note: Yes!<|im_end|>"]
