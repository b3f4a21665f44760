import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake.errors import BadRecord
from prebake.records.chat.reading import read_messages
from tests.records.chat.chats import TOOLS, call, render, reply, result, stock, system, user


@pytest.mark.parametrize(
    "written",
    [
        [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "42", "weight": None}],
        [{"Role": "USER", "Content": "Hi"}, {"FROM": " Assistant", "Value": 42}],
        [user([{"type": "text", "text": "H"}, {"type": "text", "text": "i", "image_url": None}]), reply(["42"])],
        [user("Hi") | {"tool_calls": None}, reply("42", tool_calls=[], reasoning="", weight=1.0)],
        json.dumps([user("Hi"), reply("42")]),
    ],
)
def test_spellings_of_one_chat_read_alike(written):
    assert read_messages(written).messages == [user("Hi"), reply("42")]


def test_sharegpt_calls_equal_openai_calls():
    arguments = {"city": "Oslo"}
    turns = [("human", "Hi"), ("function_call", json.dumps({"name": "forecast", "arguments": arguments}))]
    turns += [("observation", "Cold"), ("gpt", "Dress well")]
    sharegpt = [{"from": role, "value": value} for role, value in turns]
    legacy = [user("Hi"), reply(None, function_call=call()["function"]), {"role": "function", "content": "Cold"}]
    openai = [user("Hi"), reply(None, tool_calls=[call()]), result("Cold"), reply("Dress well")]
    template, functions = stock("qwen2_5"), [TOOLS[0]["function"]]
    expected = render(template, openai, TOOLS)
    assert render(template, sharegpt, json.dumps(functions)) == expected
    assert render(template, [*legacy, reply("Dress well")], functions) == expected


def test_nulls_that_a_table_fills_in_do_not_reach_the_template():
    def record(arguments, schema):
        tool = {"type": "function", "function": {"name": "forecast", "parameters": {"properties": schema}}}
        return {"messages": [user("Hi"), reply(None, tool_calls=[call(arguments)])], "tools": [tool]}

    records = [record({"city": "Oslo"}, {"city": {"type": "string"}}), record({"days": 2}, {"days": {"default": 1}})]
    template = stock("qwen2_5")
    for written, stored in zip(records, pa.Table.from_pylist(records).to_pylist(), strict=True):
        assert stored != written
        assert render(template, **stored) == render(template, **written)


def test_nulls_that_were_written_stay():
    tools = [{"name": "forecast", "parameters": {"properties": {"days": {"default": None}}}}]
    text = render(stock("qwen2_5"), [user("Hi"), reply(None, tool_calls=[call({"days": None})])], tools).text
    assert '"default": null' in text
    assert '{"days": null}' in text


def test_system_column_comes_first_and_once():
    expected = [system("Be brief"), user("Hi")]
    assert read_messages([user("Hi")], system="Be brief").messages == expected
    assert read_messages(expected, system="Be brief").messages == expected
    with pytest.raises(BadRecord, match="different system prompts"):
        read_messages(expected, system="Be thorough")


def test_strings_cover_tools_and_arguments():
    chat = read_messages([user("Hi"), reply("", thinking="Hm", tool_calls=[call({"key": ["deep"]})])], TOOLS)
    assert {"Hi", "Hm", "key", "deep", "The weather."} <= set(chat.strings())


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}]), "image_url"),
        (user([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (user("See") | {"images": ["x.png"]}, "images"),
        (result([{"type": "image", "data": "x"}]), "image"),
        ({"role": "narrator", "content": "x"}, "narrator"),
        ({"speaker": "a", "content": "x"}, "speaker"),
        (reply(None), "no content"),
        (reply({"k": 1}), "should be text"),
        (reply("x", weight=0.5), "weight"),
        (reply(None, tool_calls=[{"function": {"arguments": "{}"}}]), "no name"),
        ({"from": "function_call", "value": "{oops"}, "JSON"),
        ("Hi", "should be an object"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(message, cause):
    with pytest.raises(BadRecord, match=f"in message 2, .*{cause}"):
        read_messages([user("Hi"), message])


KEYS = ["role", "content", "tool_calls", "function", "name", "arguments", "type", "text", "weight", "id", "thinking"]
VALUES = st.recursive(
    st.sampled_from([None, 0, 1.5, True, b"x", "", " ", "{}", "[1]", "{", "user", "tool", "text", "</think>"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), VALUES, VALUES)
def test_no_record_gives_a_traceback(qwen3, keys, arguments, tools):
    for messages in (
        arguments,
        [user("Hi"), reply("Yes") | keys],
        [user("Hi"), reply("", tool_calls=[call(arguments)])],
    ):
        for offered in (None, tools):
            try:
                text, spans, _ = render(qwen3, messages, offered)
            except BadRecord as error:
                assert error.cause[0].islower()
            else:
                assert all(0 <= start < end <= len(text) for start, end in spans)


@pytest.fixture(scope="module")
def qwen3():
    return stock("qwen3")


@pytest.mark.parametrize("name", ["glaive_toolcall_en_demo.json", "stock_toolcall_training.jsonl"])
def test_real_tool_calls_are_all_trained(public_data, qwen3, name):
    content = (public_data / "files" / name).read_text()
    for record in json.loads(content) if name.endswith(".json") else map(json.loads, content.splitlines()):
        messages = record.get("messages") or record["conversations"]
        text, spans, _ = render(qwen3, messages, record["tools"])
        speakers = [message.get("role") or message["from"] for message in messages]
        calls = speakers.count("function_call") + sum(len(message.get("tool_calls", ())) for message in messages)
        assert len(spans) == sum(speaker in ("assistant", "gpt", "function_call") for speaker in speakers)
        assert sum(text.count("<tool_call>", *span) for span in spans) >= calls
