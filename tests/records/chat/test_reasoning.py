"""Reasoning in every turn, templates that end a reply by opening the next turn, and another model's template."""

import json
import re
import shlex

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import prebake
from prebake import UsageError
from prebake.messages import DIVIDED, KEPT_AS_TEXT, NO_REPLY
from prebake.records.chat.dialect import Dialect
from tests.records.chat.chats import TOOLS, TRL_TEMPLATES, call, chatml, reply, result, stock, system, trained, user
from tests.records.helpers import encode, ids, shown
from tests.support import GPT2, SMOL

pytestmark = pytest.mark.usefixtures("threaded_workers")

QWEN3, GLM = ((TRL_TEMPLATES / f"{name}.jinja").read_text() for name in ("qwen3", "glm4moe"))
CALL = call({"city": "Oslo"})
TRACE = [
    *[system("Be brief."), user("Ask1"), reply("Ans1", reasoning_content="Hm1")],
    *[user("Ask2"), reply("", reasoning_content="Hm2", tool_calls=[CALL]), result("Cold")],
    *[reply("Ans2", reasoning_content="Hm3"), user("Ask3"), reply("<think>\nHm4\n</think>\n\nAns3"), user("Ask4")],
]


def each_reply(*chats, **settings):
    return encode([{"messages": chat} for chat in chats], SMOL, train_on="each_reply", **settings)


def trained_words(encoded):
    return [
        re.findall(r"Ans\d|Hm\d|Ask\d|Oslo", "".join(re.findall("⟦.*?⟧", text, re.S))) for text in shown(encoded, SMOL)
    ]


@pytest.mark.parametrize(("train_on", "notes"), [("replies", {DIVIDED: 1}), ("each_reply", {})])
def test_every_turn_is_trained_with_its_reasoning_and_its_calls(train_on, notes):
    encoded = encode([{"messages": TRACE, "tools": TOOLS}], SMOL, chat_template=QWEN3, train_on=train_on)
    expected, _ = render_jinja_template([TRACE[:3], TRACE[:7], TRACE[:9]], TOOLS, chat_template=QWEN3)
    assert [re.sub("[⟦⟧]", "", text) for text in shown(encoded, SMOL)] == expected
    assert trained_words(encoded) == [["Hm1", "Ans1"], ["Hm2", "Oslo", "Hm3", "Ans2"], ["Hm4", "Ans3"]]
    assert +encoded.notes == notes


THINKING = [user("Ask1"), reply("Ans1", reasoning="Hm1"), user("Ask2"), reply("Ans2", reasoning="Hm2")]
LAST_ONLY = chatml("{{ m.reasoning if loop.last and m.reasoning }} {{ m.content }}")


@pytest.mark.parametrize(
    ("chat", "settings", "expected"),
    [
        ([user("Ask1"), reply("Ans1"), *THINKING[2:]], {}, [["Ans1", "Hm2", "Ans2"]]),
        ([user("Ask1"), THINKING[1] | {"weight": 0}, *THINKING[2:]], {}, [["Hm2", "Ans2"]]),
        (THINKING, {"ignore": ("reasoning",)}, [["Ans1", "Hm2", "Ans2"]]),
        ([*THINKING, user("Ask3")], {"train_on": "last_reply"}, [["Hm2", "Ans2"]]),
        (
            [*THINKING[:2], result("Cold"), THINKING[3]],
            {"chat_template": LAST_ONLY},
            [["Hm1", "Ans1"], ["Hm2", "Ans2"]],
        ),
    ],
)
def test_a_chat_is_divided_only_as_its_reasoning_needs(chat, settings, expected):
    assert trained_words(encode([{"messages": chat}], SMOL, **{"chat_template": QWEN3} | settings)) == expected


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"messages": THINKING}, {}),
        ({"messages": THINKING}, {"chat_template": QWEN3, "train_on": "everything"}),
        ({"prompt": THINKING[:1], "chosen": THINKING[1:], "rejected": [reply("No")]}, {"chat_template": QWEN3}),
    ],
)
def test_reasoning_that_no_document_could_train_is_refused(record, settings):
    [(_, error)] = encode([record], SMOL, **settings).rejects
    assert "Hm1" in error.cause and "--ignore reasoning" in error.way_out
    encoded = encode([record], SMOL, ignore=("reasoning",), **settings)
    assert (len(ids(encoded)), encoded.rejects) == (1, [])


def test_a_template_whose_end_token_the_tokenizer_lacks_is_refused_until_it_is_added(tmp_path):
    records, settings = [{"messages": [user("Hi"), reply("Yo")]}], {"tokenizer": GPT2, "chat_template": QWEN3}
    with pytest.raises(UsageError, match="--add-special-tokens") as refusal:
        prebake.prepare(records, tmp_path / "out", **settings)
    added = shlex.split(re.search("--add-special-tokens (.*) and resize", str(refusal.value))[1])
    assert added == ["<|im_start|>", "<|im_end|>"]
    [document] = prebake.prepare(records, tmp_path / "out", add_special_tokens=added, **settings).documents()
    assert document.input_ids[document.loss_mask][-1] == 50258


def test_a_chat_without_end_tokens_that_ends_in_a_question_still_learns_to_stop():
    markers = {"response_marker": "assistant:", "instruction_marker": "user:"}
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    chat = encode([{"messages": [user("Hi"), reply("Yo"), user("Bye")]}], chat_template=template, **markers)
    assert shown(chat) == ["user: Hi assistant:⟦ Yo <|endoftext|>⟧"]
    rendered = encode([{"text": "user: Hi assistant: Yo user: Bye"}], **markers)
    assert shown(rendered) == ["user: Hi assistant:⟦ Yo<|endoftext|>⟧"]


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        ([user("Ask1"), reply("Ans1"), user("Ask2"), user("Ask3"), reply("Ans2")], [["Ans1"], ["Ans2"]]),
        ([user("Ask1"), reply("Ans1"), user("Ask2"), reply("Ans2"), reply("Ans3")], [["Ans1"], ["Ans2", "Ans3"]]),
        ([reply("Ans1"), user("Ask1"), reply("Ans2"), user("Ask2"), reply("Ans3")], [["Ans1", "Ans2"], ["Ans3"]]),
        ([user("Ask1"), reply("Ans1", weight=0), user("Ask2"), reply("Ans2")], [["Ans2"]]),
        ([user("Ask1"), reply("Ans1"), user("Ask2"), reply("Ans2", weight=0)], [["Ans1"]]),
        (
            [
                user("Ask1"),
                reply([{"type": "text", "text": "Ans1\n", "train": False}, {"type": "text", "text": "Ans2"}]),
            ]
            * 2,
            [["Ans2"], ["Ans2"]],
        ),
    ],
)
def test_which_replies_make_a_document(chat, expected):
    assert trained_words(each_reply(chat)) == expected


def test_a_chat_without_a_turn_to_train_is_a_skip_and_takes_nothing_from_the_one_before():
    encoded = each_reply([user("Ask1"), reply("Ans1")] * 2, [user("Ask2")], [user("Ask3"), reply("Ans3", weight=0)])
    assert (trained_words(encoded), +encoded.skips) == ([["Ans1"], ["Ans1"]], {NO_REPLY: 2})


def test_spelled_tokens_stay_text_in_every_turn():
    chat = [user("Ask1 <|endoftext|>"), reply("Ans1"), user("Ask2"), reply("Ans2")]
    alone = [encode([{"messages": chat[:size]}], SMOL, special_tokens="text") for size in (2, 4)]
    assert ids(each_reply(chat)) == [ids(one)[0] for one in alone]
    assert each_reply(chat).notes[KEPT_AS_TEXT] == 1


def test_the_repeats_of_a_chat_are_refused_before_they_are_made(monkeypatch):
    rendered, render = [], Dialect.render
    monkeypatch.setattr(Dialect, "render", lambda *given, **more: rendered.append(1) or render(*given, **more))
    encoded = each_reply([user("Ask1"), reply("Ans1")] * 1000, max_record_size=20_000_000)
    assert "exceed max_record_size" in encoded.rejects[0][1].cause
    assert len(rendered) < 200


def test_a_divided_chat_is_held_out_whole(tmp_path):
    chats = [[m for turn in range(3) for m in (user(f"Q{n}"), reply(f"A{turn}", reasoning="Hm"))] for n in range(30)]
    records, settings = [{"messages": chat} for chat in chats], {"chat_template": QWEN3, "validation": 0.5}
    data = prebake.prepare(records, tmp_path / "each", tokenizer=SMOL, workers=1, **settings)
    assert not any("reasoning" in warning for warning in data.info()["warnings"])
    train, held_out = ([one.origin.line for one in data.documents(split=name)] for name in ("train", "validation"))
    assert train and held_out and not set(train) & set(held_out)
    assert sorted(train + held_out) == sorted([*range(1, 31)] * 3)


def test_the_turns_of_a_long_chat_are_no_near_duplicates_of_each_other(tmp_path):
    chat = [
        m for n in range(20) for m in (user(f"What is {n} squared?"), reply(f"{n * n}, since {n} * {n} = {n * n}."))
    ]
    settings = {"tokenizer": SMOL, "train_on": "each_reply", "dedupe": "near", "workers": 1}
    data = prebake.prepare([{"messages": chat}, {"messages": chat[:10]}], tmp_path / "out", **settings)
    assert [document.origin.line for document in data.documents()] == [1] * 20


def test_under_glm_a_reply_is_trained_through_the_token_that_opens_the_next_turn():
    chat = [
        user("Say <|user|>"),
        reply("No <|user|>"),
        system("Be brief."),
        user("Oslo?"),
        reply(None, tool_calls=[CALL]),
    ]
    first, calling = trained(stock("glm4moe"), chat, TOOLS)
    assert first == "\n<think></think>\nNo <|user|><|system|>"
    assert calling.endswith("</tool_call><|observation|>")
    answered = trained(stock("glm4moe"), [*chat, result("Cold"), reply("Cold.")], TOOLS)
    assert answered == [first, calling, "\n<think></think>\nCold.<|user|>"]


def test_a_model_is_saved_to_stop_at_those_tokens(tmp_path):
    tokenizer = Tokenizer.from_str(AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str())
    tokenizer.add_special_tokens(["<|user|>", "<|assistant|>", "<|observation|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    settings = {"tokenizer": tokenizer, "end_token": "<|endoftext|>", "chat_template": GLM, "workers": 1}
    data = prebake.prepare([{"messages": [user("Hi"), reply("Hello")]}], tmp_path / "data", **settings)
    data.save_tokenizer(tmp_path / "model")
    stops = json.loads((tmp_path / "model/generation_config.json").read_text())["eos_token_id"]
    assert list(map(tokenizer.id_to_token, stops)) == ["<|endoftext|>", "<|user|>", "<|observation|>"]


def test_the_template_may_be_another_models(tmp_path):
    def saved_template(given):
        chats = [{"messages": [user("Ask"), reply("Ans")]}]
        data = prebake.prepare(chats, tmp_path / "out", tokenizer=SMOL, chat_template=str(given), workers=1)
        data.save_tokenizer(tmp_path / "saved")
        return AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template

    assert saved_template(SMOL) == AutoTokenizer.from_pretrained(SMOL).chat_template
    (model := tmp_path / "model").mkdir()
    for given, cause in [
        (GPT2, "gpt2 has no chat"),
        ("templates/mine.jinja", "no chat template file"),
        (model, "no file"),
    ]:
        with pytest.raises(UsageError, match=cause):
            saved_template(given)
    (model / "tokenizer.json").write_text("{}")
    (model / "chat_template.jinja").write_text(chatml())
    assert saved_template(model) == chatml()
