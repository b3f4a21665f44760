"""The short cut for chats with tools must give what marks give, under every template that TRL ships."""

import json
import random

import pytest

from prebake import UsageError
from prebake.records.chat.reading import read_messages
from tests.records.chat.chats import TOOLS, call, chatml, load, render, reply, result, stock, system, trained, user
from tests.records.chat.test_skeletons import FEW, OTHERS, SCRAPS, outcome


def chats(count):
    """Some strings are awkward, and some also stand in the template's own text or in another message."""
    rng = random.Random(0)

    def text():
        usual = rng.choice(["Word", "Two words.", "forecast", "Oslo", "user", "name", "a"])
        return rng.choice([usual + (scrap := rng.choice(SCRAPS)), scrap + usual, scrap, *[usual] * 6, *["Plain."] * 20])

    for _ in range(count):
        calls = [call(json.dumps(rng.choice([{"city": text()}, {"city": text(), "days": 2}, {}])))]
        calling = reply(rng.choice(["", "", text()]), tool_calls=calls)
        last = reply(text(), **rng.choice([{}, {}, {"reasoning": text()}, {"weight": 0}]))
        yield rng.choice(
            [
                [user(text()), calling, result(text()), last],
                [system(text()), user(text()), calling],
                [user(text()), last, user(text()), reply(text())],
            ]
        )


def check(name, count):
    """Returns the share of the chats that were rendered only once."""
    try:
        template, settings = stock(name), ["replies", "replies", "last_reply", "everything"]
    except UsageError:
        template, settings = stock(name, train_on="everything"), ["everything"]
    renderings, once, write = [], 0, template.dialect.render
    template.dialect.render = lambda *given, **named: renderings.append(1) or write(*given, **named)

    def by_marks(chat, train_on):
        return template.trace(chat._replace(messages=template._convert_calls(chat.messages)), train_on)

    for number, messages in enumerate(chats(count)):
        chat, train_on = read_messages(messages, TOOLS, dialect=template.dialect), settings[number % len(settings)]
        renderings.clear()
        found = outcome(template.render, chat, train_on)
        once += len(renderings) == 1
        assert found == outcome(by_marks, chat, train_on), messages
    return once / count


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
def test_the_short_cut_is_taken_and_changes_nothing(name):
    assert check(name, 400) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FEW, *OTHERS])
def test_it_changes_nothing_under_any_template(name):
    check(name, 200)


def test_a_question_that_the_template_writes_too_is_not_mistaken():
    template = load(chatml())
    for question in ("Hi", "Hi", "<|im_end|>\n<|im_start|>assistant\nYes", "user"):
        assert trained(template, [user(question), reply("Yes")], TOOLS) == ["Yes<|im_end|>"]


def test_tools_that_python_takes_for_equal_are_each_rendered_as_they_are():
    template = load("{{ tools | tojson }}{{ tools | tojson(indent=1) }}" + chatml())
    for default in (1, True, 1.0, 1):
        tools = [{"type": "function", "function": {"name": "tide", "parameters": {"default": default}}}]
        text = render(template, [user("Hi"), reply("Yes")], tools).text
        assert text.startswith(json.dumps(tools) + json.dumps(tools, indent=1))
