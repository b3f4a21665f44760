import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake import UsageError
from prebake.errors import BadRecord
from prebake.messages import EMPTY_REPLY, LOST_REASONING, NO_END
from prebake.records.chat.replies import marked_spans
from tests.records.chat.chats import call, chatml, load, render, reply, result, stock, system, trained, user

TWO_TURNS = [user("Hi"), reply("Hello"), user("Bye"), reply("Later")]
CALLING = [user("Hi"), reply(None, tool_calls=[call()])]


def with_calls(arguments, kept=""):
    calls = "{% for c in (m.tool_calls or [])" + kept + " %}{{ c.function.name }} {{ " + arguments + " }}{% endfor %}"
    return chatml("{{ m.content or '' }}" + calls)


def test_train_on_picks_the_replies():
    template = load(chatml())
    assert trained(template, TWO_TURNS) == ["Hello<|im_end|>", "Later<|im_end|>"]
    assert trained(template, [*TWO_TURNS, user("Wait")], train_on="last_reply") == ["Later<|im_end|>"]
    assert trained(template, [user("Hi")], train_on="everything") == ["<|im_start|>user\nHi<|im_end|>\n"]
    assert trained(template, [user("Hi")]) == trained(template, []) == []


def test_a_reply_of_weight_zero_is_never_trained():
    template, messages = load(chatml()), [user("Hi"), reply("Hello", weight=0), user("Bye"), reply("Later")]
    assert trained(template, messages) == ["Later<|im_end|>"]
    assert trained(template, messages[:2], train_on="last_reply") == []
    whole = render(template, messages).text
    assert trained(template, messages, train_on="everything") == whole.split("Hello<|im_end|>")


SCRAPS = ["<|im_start|>assistant\n", "<|im_end|>", "assistant", "~@^", "~@^0(;", "~@", "1);", " ", "\n", "é", '"']
TEXTS = st.lists(st.sampled_from([*SCRAPS, "<think>", "</think>", "x"]), max_size=4).map("".join)
FILTERS = {"": str, "| trim": str.strip, "| tojson(ensure_ascii=true)": json.dumps, "| upper": str.upper}


@functools.cache
def filtering(name, tagged):
    body = f"{{{{ m.content {name} }}}}<|im_end|>"
    if tagged:
        body = (
            f"{{% if m.role == 'user' %}}{body}{{% else %}}{{% generation %}}{body}{{% endgeneration %}}{{% endif %}}"
        )
    return load(chatml(body, end="\n"))


@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize("name", FILTERS)
@given(turns=st.lists(st.tuples(st.sampled_from([user, reply]), TEXTS, st.booleans()), min_size=1, max_size=6))
def test_no_content_can_move_the_mask(name, tagged, turns):
    messages, text, expected = [], "", []
    for make, content, wanted in [*turns, (reply, "Done", True)]:
        messages.append(make(content) | {"weight": int(wanted)})
        text += f"<|im_start|>{messages[-1]['role']}\n"
        body = FILTERS[name](content) + "<|im_end|>"
        if make is reply and wanted and content.strip():
            expected.append((len(text), len(text) + len(body)))
        text += body + "\n"
    assert render(filtering(name, tagged), messages)[:2] == (text, expected)


def test_what_a_template_adds_to_the_last_reply_is_trained():
    template = load(chatml("{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}"))
    assert trained(template, TWO_TURNS) == ["Hello<|im_end|>", "<think></think>Later<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_not_trained():
    assert trained(stock("qwen3"), TWO_TURNS)[1] == "<think>\n\n</think>\n\nLater<|im_end|>"
    assert trained(stock("qwen3", {"enable_thinking": False}), TWO_TURNS)[1] == "Later<|im_end|>"


@pytest.mark.parametrize(
    "prompt", ["", "<|im_start|>assistant\n", "{% if add_generation_prompt %}<|im_start|>assistant now\n{% endif %}"]
)
def test_a_generation_prompt_may_be_missing_unasked_or_different(prompt):
    template = load("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + prompt)
    assert trained(template, [user("Hi"), reply("A"), reply("B")]) == ["A<|im_end|>", "B<|im_end|>"]


def test_templates_may_test_the_edges_of_content_and_the_names_of_tools():
    response = user("<tool_response>tool</tool_response>")
    wrapped = [user("Hi"), reply("Hello", thinking="First"), response, reply("Later", thinking="Hm")]
    assert trained(stock("qwen3"), wrapped) == [
        "<think>\nFirst\n</think>\n\nHello<|im_end|>",
        "<think>\nHm\n</think>\n\nLater<|im_end|>",
    ]
    builtin = stock("llama3_1", {"builtin_tools": ["forecast"]})
    assert trained(builtin, CALLING) == ['<|python_tag|>forecast.call(city="Oslo")<|eom_id|>']


def test_a_template_may_leave_out_empty_messages():
    template = load(chatml(loop="messages if m.content"))
    messages = [system(""), user("Hi"), reply(""), user("Hi?"), reply("Hello")]
    assert trained(template, messages) == ["Hello<|im_end|>"]


@pytest.mark.parametrize("arguments", ['{"by": 1e-12, "to": "é"}', {"by": 1e-12, "to": "é"}])
@pytest.mark.parametrize(
    "printed", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_arguments_are_encoded_once(arguments, printed):
    messages = [user("Hi"), reply(None, tool_calls=[call(arguments)])]
    assert trained(load(with_calls(printed)), messages) == ['forecast {"by": 1e-12, "to": "é"}<|im_end|>']


def test_arguments_that_are_not_json_are_refused_where_an_object_is_needed():
    with pytest.raises(BadRecord, match='call to "forecast" should be JSON'):
        render(stock("qwen2_5"), [user("Hi"), reply(None, tool_calls=[call("{city")])])


def test_missing_ids_tie_each_result_to_its_call():
    calls = [{"name": "first"}, {"name": "second"}]
    results = [{"role": "tool", "content": "A"}, {"role": "tool", "content": "B"}]
    text = render(stock("gemma4_v5"), [user("Hi"), reply(None, tool_calls=calls), *results, reply("Done")]).text
    assert 'response:first{value:<|"|>A' in text
    assert 'response:second{value:<|"|>B' in text


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5"])
def test_reasoning_reaches_the_template_under_any_name(name, key):
    text, ((start, end),), notes = render(stock(name), [user("Hi"), reply("Hello", **{key: "Pondering"})])
    assert "Pondering" in text[start:end]
    assert not notes


def test_the_developer_is_the_system_unless_the_template_knows_the_role():
    messages = [{"role": "developer", "content": "Be brief"}, *TWO_TURNS]
    assert render(load(chatml()), messages).text.startswith("<|im_start|>system\nBe brief")
    knowing = load(chatml(loop="messages if m.role in ['developer', 'user', 'assistant']"))
    assert render(knowing, messages).text.startswith("<|im_start|>developer\nBe brief")


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (chatml(loop="messages if m.role != 'system'"), [system("user"), *TWO_TURNS], 'system message "user"'),
        (chatml(loop="messages[-2:]"), TWO_TURNS, 'user message "Hi"'),
        (chatml(), CALLING, "drops tool calls"),
        (with_calls("c.function.arguments", "[:1]"), [user("Hi"), reply("", tool_calls=[call(), call("{}")])], "some"),
        (chatml("{{ m.content[:20] }}"), [user("Hi " * 9), reply("Hello")], "cannot be traced"),
        (chatml("{{ m.content.split('</think>')[-1] }}"), [user("a</think>b"), reply("Hello")], "user message"),
        (chatml("{{ raise_exception('Too long') if loop.index > 3 else m.content }}"), TWO_TURNS, "Too long"),
    ],
)
@pytest.mark.parametrize("train_on", ["replies", "everything"])
def test_a_loss_is_an_error(source, messages, cause, train_on):
    with pytest.raises(BadRecord, match=cause):
        render(load(source), messages, train_on=train_on)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen3", [user("Hi"), reply("<think>Hm</think>Hello"), user("Bye"), reply("Later")]),
        ("smollm2", [user("Hi"), reply("Hello", reasoning="Hm"), user("Bye"), reply("Later")]),
        ("gptoss", [user("Hi"), reply("Hm", tool_calls=[call()]), result("Cold"), reply("Cold")]),
    ],
)
def test_the_reasoning_of_a_trained_reply_is_never_lost_unasked(name, messages):
    with pytest.raises(BadRecord, match=r"drops the reasoning.*Hm.*--ignore reasoning"):
        render(stock(name), messages)
    assert len(trained(stock(name), messages, train_on="last_reply")) == 1
    assert len(trained(stock(name, needs_reasoning=False), messages)) == 2
    assert render(stock(name, as_written=True), messages).notes == (LOST_REASONING,)


def test_an_end_token_that_the_tags_leave_out_is_trained():
    tagged = "{% generation %}{{ m.content }}{% endgeneration %}"
    source = chatml("{% if m.role == 'user' %}{{ m.content }}{% else %}" + tagged + "{% endif %}")
    assert trained(load(source), TWO_TURNS) == ["Hello<|im_end|>", "Later<|im_end|>"]
    assert render(load(source, as_written=True), TWO_TURNS).notes == (NO_END,)


def test_an_empty_reply_is_not_trained():
    messages = [user("Hi"), reply(" "), user("Hi?"), reply("Hello"), user("Bye"), reply("")]
    assert trained(load(chatml()), messages) == ["Hello<|im_end|>"]
    assert render(load(chatml()), messages).notes == (EMPTY_REPLY,)
    assert trained(load(chatml()), messages, train_on="last_reply") == []


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseek_r1_distill_training"])
def test_a_lone_call_that_ends_a_chat_is_closed_as_several_are(name):
    several = "".join(trained(stock(name), [user("Hi"), reply(None, tool_calls=[call(), call()])]))
    assert "".join(trained(stock(name), CALLING)).rpartition("```")[2] == several.rpartition("```")[2]
    assert several.endswith("sentence\uff5c>")


def test_the_date_is_fixed_and_can_be_set():
    assert "Current date: 2024-07-26" in render(stock("gptoss"), TWO_TURNS).text
    assert "Today Date: 01 Mar 2025" in render(stock("llama3_2", {"date": "2025-03-01"}), TWO_TURNS).text
    with pytest.raises(UsageError, match="not a date"):
        stock("gptoss", {"date": "soon"})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages | random }}", "random"),
        ("No messages here", "leaves out"),
        ("{{ persona.name }}" + chatml(), "persona"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "opens the next turn"),
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<EOS>", "opens the next turn"),
        ("{% for m in messages %}{{ m.content }}{{ eos_token if m.role != 'user' }}{% endfor %}", "nothing between"),
    ],
)
def test_a_template_that_cannot_work_is_refused(source, cause):
    with pytest.raises(UsageError, match=cause):
        load(source)


@pytest.mark.parametrize(
    "access",
    [
        "messages[0].__class__.__name__",
        "messages[0].update(role='x')",
        "messages.append(1)",
        "messages[0].get.__self__.clear()",
        "'{0.__class__.__name__}'.format(messages)",
        "namespace().__class__.__name__",
        "namespace(a=1)._Namespace__attrs.a",
    ],
)
def test_the_sandbox_stays_closed(access):
    with pytest.raises(UsageError, match="unsafe"):
        load("{{ " + access + " }}" + chatml())


def test_markers_stand_in_for_an_end_token():
    template = stock("glm4moe", response_marker="<|assistant|>", instruction_marker="<|user|>")
    messages = [user("Say <|assistant|>"), reply("No <|user|>"), user("Bye"), reply("Later")]
    assert trained(template, messages) == ["\n<think></think>\nNo <|user|><|user|>", "\n<think></think>\nLater<|user|>"]
    endless = load(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        response_marker="assistant:",
        instruction_marker="user:",
    )
    assert trained(endless, TWO_TURNS) == [" Hello", " Later\n<EOS>"]
    with pytest.raises(BadRecord, match="runs on into the next message"):
        render(endless, [*TWO_TURNS, system("Be brief"), *TWO_TURNS])
    with pytest.raises(BadRecord, match="marker is not before"):
        render(stock("glm4moe", response_marker="### Answer"), TWO_TURNS)


def test_training_on_everything_needs_no_end_token():
    template = stock("glm4moe", train_on="everything")
    assert trained(template, TWO_TURNS, train_on="everything") == [render(template, TWO_TURNS, None, "everything").text]


def test_a_chat_of_thousands_of_turns():
    messages = [message for n in range(3000) for message in (user(f"Q{n}"), reply(f"A{n}"))]
    assert trained(load(chatml()), messages) == [f"A{n}<|im_end|>" for n in range(3000)]


@pytest.mark.parametrize(
    ("text", "instruction", "train_on", "expected"),
    [
        ("Q: a\nA: b", None, "replies", [" b"]),
        ("Q: a\nA: b\n\nQ: c\nA: d", "Q:", "replies", [" b", " d"]),
        ("Q: a\nA: b\nQ: c\nA: d\nQ: e", "Q:", "last_reply", [" d"]),
        ("Q: a\nA: b\nQ: c\nA: d", None, "last_reply", [" d"]),
        ("Q: a\nA: b</s>\nTool: c</s>\nA: d</s>\n", None, "replies", [" b</s>", " d</s>"]),
        ("Q: a\nA: b</s>Q: c\nA: d</s>", "</s>Q:", "replies", [" b</s>", " d</s>"]),
        ("Q: a\nA: b\nQ: c</s>A: d", "Q:", "replies", [" b", " d"]),
        ("Q: a", "Q:", "replies", []),
        ("Q: a\nA:", "Q:", "replies", []),
        ("Q: a\nA: b\nQ: c\nA: ", "Q:", "replies", [" b"]),
        ("Q: a", "Q:", "everything", ["Q: a"]),
    ],
)
def test_markers_in_rendered_text(text, instruction, train_on, expected):
    assert [text[start:end] for start, end in marked_spans(text, "A:", instruction, ["</s>"], train_on)] == expected


def test_several_rendered_replies_need_an_end():
    with pytest.raises(BadRecord, match="instruction-marker"):
        marked_spans("Q: a\nA: b\nQ: c\nA: d", "A:", None, ["</s>"], "replies")
