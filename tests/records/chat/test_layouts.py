"""Chats as other tools write them. Each must give what the same chat gives in OpenAI's form, or a text written here."""

import copy
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebake
from prebake import messages
from tests.records.chat.chats import TOOLS, TRL_TEMPLATES, call, chatml, reply, result, system, user
from tests.records.helpers import encode, shown
from tests.support import SMOL

pytestmark = pytest.mark.usefixtures("threaded_workers")

QWEN3, OLMO = ((TRL_TEMPLATES / f"{name}.jinja").read_text() for name in ("qwen3", "olmo3_instruct"))
FORECAST = TOOLS[0]["function"]
SCHEMA, ABOUT = FORECAST["parameters"], {"name": "forecast", "description": "The weather."}
OSLO, BERGEN = {"city": "Oslo"}, {"city": "Bergen"}
ASKING = "<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n"


def prepared(record, template=QWEN3, **settings):
    return encode([record], SMOL, chat_template=template, **settings)


def document(record, template=QWEN3, **settings):
    encoded = prepared(record, template, **settings)
    assert not encoded.rejects
    return shown(encoded, SMOL)[0]


def refusal(record, template=QWEN3):
    return prepared(record, template).rejects[0][1].cause


def text(words, **more):
    return {"type": "text", "text": words, **more}


def written_call(arguments):
    return json.dumps({"name": "forecast", "arguments": arguments})


OPENAI = {
    "tools": TOOLS,
    "messages": [
        *[system("Be brief."), user("Rain?")],
        reply("Let me see.", reasoning_content="Ask.", tool_calls=[call(OSLO), call(BERGEN)]),
        *[result('{"mm": 2}'), result('{"mm": 9}'), reply("Some.")],
    ],
}
LAYOUTS = {
    "anthropic": {
        "system": [text("Be brief.")],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": [
            user("Rain?"),
            reply(
                [{"type": "thinking", "thinking": "Ask.", "signature": "x"}, text("Let me see.")]
                + [{"type": "tool_use", "id": c["city"], "name": "forecast", "input": c} for c in (OSLO, BERGEN)]
            ),
            user(
                [{"type": "tool_result", "tool_use_id": "a", "content": c} for c in ('{"mm": 2}', [text('{"mm": 9}')])]
            ),
            reply([text("Some.")]),
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FORECAST]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {
                "role": "model",
                "parts": [{"text": "Ask.", "thought": True}, {"text": "Let me see."}]
                + [{"functionCall": {"name": "forecast", "args": city}} for city in (OSLO, BERGEN)],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "forecast", "response": {"mm": n}}} for n in (2, 9)],
            },
            {"role": "model", "parts": [{"text": "Some."}]},
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "Rain?"}]),
            reply(
                [{"reasoningContent": {"reasoningText": {"text": "Ask."}}}, {"text": "Let me see."}]
                + [{"toolUse": {"toolUseId": c["city"], "name": "forecast", "input": c}} for c in (OSLO, BERGEN)]
            ),
            user(
                [
                    {"toolResult": {"toolUseId": "a", "content": [c]}}
                    for c in ({"json": {"mm": 2}}, {"text": '{"mm": 9}'})
                ]
            ),
            reply([{"text": "Some."}]),
        ],
    },
    "responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **FORECAST}],
        "input": [
            user([{"type": "input_text", "text": "Rain?"}]),
            {"type": "reasoning", "id": "r1", "summary": [{"type": "summary_text", "text": "Ask."}]},
            reply([{"type": "output_text", "text": "Let me see."}], type="message", id="m1", status="completed"),
            *[
                {"type": "function_call", "call_id": "a", "name": "forecast", "arguments": json.dumps(c)}
                for c in (OSLO, BERGEN)
            ],
            *[{"type": "function_call_output", "call_id": "a", "output": json.dumps({"mm": n})} for n in (2, 9)],
            {"type": "reasoning", "summary": [], "encrypted_content": "x"},
            reply("Some."),
        ],
    },
    "llama-factory": {
        "tools": json.dumps(TOOLS),
        "messages": [
            system([{"type": "text", "value": "Be brief."}]) | {"loss_weight": 0.0},
            user([{"type": "text", "value": "Rain?"}]) | {"loss_weight": 0.0},
            reply(
                [{"type": "reasoning", "value": "Ask."}, {"type": "text", "value": "Let me see."}]
                + [{"type": "tool_call", "value": written_call(city)} for city in (OSLO, BERGEN)],
                loss_weight=1.0,
            ),
            *[{"role": "tool", "content": [{"type": "text", "value": json.dumps({"mm": n})}]} for n in (2, 9)],
            reply([{"type": "text", "value": "Some."}]),
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *[system("Be brief."), user("Rain?"), reply("Let me see.", reasoning="Ask.")],
            *[{"role": "tool_call", "content": written_call(city)} for city in (OSLO, BERGEN)],
            *[{"role": "tool_response", "content": json.dumps({"mm": n})} for n in (2, 9)],
            reply("Some."),
        ],
    },
    "dolci": {
        "messages": [
            *[system("Be brief.") | {"functions": json.dumps(TOOLS)}, user("Rain?")],
            reply("Let me see.", thinking="Ask.", function_calls='forecast(city="Oslo")\nforecast(city="Bergen")'),
            *[{"role": "environment", "content": json.dumps({"mm": n})} for n in (2, 9)],
            reply("Some."),
        ]
    },
    "hermes": {
        "messages": [
            *[system("Be brief.") | {"tools": TOOLS}, *OPENAI["messages"][1:3]],
            result('<tool_response>\n{"mm": 2}\n</tool_response>\n<tool_response>\n{"mm": 9}\n</tool_response>\n'),
            reply("Some."),
        ]
    },
}


CACHED, CACHE_POINT = {"cache_control": {"type": "ephemeral"}}, {"cachePoint": {"type": "default"}}
FOR_THE_SERVER = {
    "type": "custom",
    "defer_loading": False,
    "eager_input_streaming": True,
    "allowed_callers": ["direct"],
}
DIRECT = {"caller": {"type": "direct"}}


def changed(name, path, change):
    """A layout in which `change` has replaced the value at the end of a path."""
    record = holder = copy.deepcopy(LAYOUTS[name])
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = change(holder[path[-1]])
    return record


def in_capitals(tools):
    return json.loads(re.sub(r'"type": "\w+"', lambda found: f'"type"{found[0][6:].upper()}', json.dumps(tools)))


def swapped(results):
    return [one | {"tool_use_id": city} for one, city in zip(results, ("Oslo", "Bergen"), strict=True)][::-1]


LAYOUTS |= {
    "anthropic with cached tools": changed("anthropic", ["tools", 0], lambda tool: tool | CACHED),
    "anthropic with a cached message": changed("anthropic", ["messages", 0], lambda message: message | CACHED),
    "anthropic with results in another order": changed("anthropic", ["messages", 2, "content"], swapped),
    "anthropic with a custom tool": changed("anthropic", ["tools", 0], lambda tool: tool | FOR_THE_SERVER),
    "anthropic with a direct call": changed("anthropic", ["messages", 1, "content", 2], lambda use: use | DIRECT),
    "responses with a final answer": changed("responses", ["input", -1], lambda one: one | {"phase": "final_answer"}),
    "bedrock with cached tools": changed("bedrock", ["toolConfig", "tools"], lambda tools: [*tools, CACHE_POINT]),
    "bedrock with a cached system prompt": changed("bedrock", ["system"], lambda parts: [*parts, CACHE_POINT]),
    "gemini with results without a role": changed("gemini", ["contents", 2], lambda turn: {"parts": turn["parts"]}),
    "gemini with types in capitals": changed("gemini", ["tools"], in_capitals),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_document_of_the_same_chat_in_openais_form(name):
    expected = document(OPENAI)
    assert expected.count("⟦") == 2
    assert document(LAYOUTS[name]) == expected
    assert not prepared(LAYOUTS[name]).notes


def test_parts_that_a_table_has_filled_with_nulls_read_alike():
    def record(arguments):
        calling = {"role": "model", "parts": [{"functionCall": {"name": "forecast", "args": arguments}}]}
        return {"contents": [{"role": "user", "parts": [{"text": "Rain?"}]}, calling]}

    stored = pa.Table.from_pylist([record(OSLO), record({"days": 2})]).to_pylist()
    assert document(stored[0]) == document(record(OSLO))


def test_the_output_of_a_response_is_its_completion():
    items = LAYOUTS["responses"]["input"]
    found = document({"input": items[:1], "output": items[1:5]})
    assert found == document({"messages": OPENAI["messages"][1:3]})


def test_instructions_beside_an_input_that_is_a_string_are_the_system_prompt():
    found = document({"instructions": "Be brief.", "input": "Sum?", "output": [reply("4")]})
    assert found == document({"messages": [system("Be brief."), user("Sum?"), reply("4")]})


def test_reasoning_may_stand_before_the_json_of_a_call():
    calling = {"from": "function_call", "value": f"<think>\nAsk.\n</think>\n\n{written_call(OSLO)}"}
    expected = document({"messages": [user("Rain?"), reply("", reasoning="Ask.", tool_calls=[call(OSLO)])]})
    assert document({"messages": [user("Rain?"), calling]}) == expected


def test_broken_arguments_make_a_bad_record_unless_their_reply_is_switched_off():
    calls = [{"function": {"name": "forecast", "arguments": '{"city": "Os'}}]
    assert "should be JSON" in refusal({"messages": [user("Rain?"), reply("", tool_calls=calls)]})
    chat = [user("Rain?"), reply("", tool_calls=calls, weight=0), result("Error"), reply("Sorry.")]
    assert '{"city": "Os}' in document({"messages": chat})


def test_a_template_that_reads_a_key_gets_it_as_written():
    chat = [system("Hi.") | {"functions": "[1]"}, user("Rain?"), reply(None, function_calls="look(up)")]
    found = document({"messages": [*chat, {"role": "environment", "content": "2"}, reply("Yes")]}, OLMO)
    assert " <functions>[1]</functions>" in found
    assert "⟦<function_calls>look(up)</function_calls><|im_end|>⟧\n<|im_start|>environment\n2" in found
    assert "cannot be made a tool call" in refusal({"messages": [user("Rain?"), chat[2]]})


def test_two_texts_in_a_row_stay_two_replies():
    assert document({"messages": [user("Sum?"), reply("4"), reply("5")]}, chatml()).count("⟦") == 2


OFF = [{"weight": 0}, {"loss": False}, {"loss_scale": 0.0}, {"train": False}, {"training": "false"}]
OFF += [{"loss_weight": 0}, {"loss_mask": 0}, {"trainable": False}, {"masked": True}, {"weight": 1, "Train": False}]
CORRECTED = ASKING + "5<|im_end|>\n" + ASKING + "⟦4<|im_end|>⟧\n"


@pytest.mark.parametrize("switch", OFF)
def test_every_way_of_switching_a_reply_off(switch):
    for wrong in (reply("5", **switch), reply([text("5", **switch)])):
        assert document({"messages": [user("Sum?"), wrong, user("Sum?"), reply("4")]}, chatml()) == CORRECTED


def test_a_reply_that_is_switched_off_stays_so_when_everything_is_trained():
    found = document({"messages": [user("Sum?"), reply("5", weight=0)]}, chatml(), train_on="everything")
    assert found == f"⟦{ASKING}⟧5<|im_end|>⟦\n⟧"


@pytest.mark.parametrize("key", ["loss_scale", "loss_weight", "train"])
def test_a_fraction_is_refused(key):
    assert f"the {key} is" in refusal({"messages": [user("Sum?"), reply("4", **{key: 0.5})]})


@pytest.mark.parametrize("metadata", [{"train_turns": [False, False, False, True]}, '{"train_turns": [0, 0, 0, 1]}'])
def test_flags_beside_the_messages(metadata):
    chat = [user("Sum?"), reply("5"), user("Sum?"), reply("4")]
    assert document({"messages": chat, "metadata": metadata}, chatml()) == CORRECTED
    assert "there are 2 messages" in refusal({"messages": chat[:2], "metadata": metadata})


def ranges(*spans):
    return [{"begin_offset": first, "end_offset": last, "train": train} for first, last, train in spans]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply([text("Five.", train=False), text(" Four.")]), "Five.⟦ Four.<|im_end|>⟧"),
        (reply([text("Four"), text(" or five", train=False), text(" now")]), "⟦Four⟧ or five⟦ now<|im_end|>⟧"),
        (reply([text("Four"), text(" end", train=False)]), "⟦Four⟧ end⟦<|im_end|>⟧"),
        (reply("Five. Four.", train_detail=ranges((0, 4, False), (5, 10, True))), "Five.⟦ Four.<|im_end|>⟧"),
        (reply("Five. Four.", train_detail=ranges((5, 10, True))), "Five.⟦ Four.<|im_end|>⟧"),
    ],
)
@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_a_part_or_a_range_is_left_out_of_a_reply(answer, expected, body):
    assert document({"messages": [user("Sum?"), answer]}, chatml(body)) == f"{ASKING}{expected}\n"


def test_a_part_with_think_tags_is_traced_through_a_template_that_cuts_at_them():
    answer = reply([text("<think>Guess</think>\n\n", train=False), text("Four")])
    assert document({"messages": [user("Sum?"), answer]}) == ASKING + "<think>\nGuess\n</think>\n\n⟦Four<|im_end|>⟧\n"


def test_text_that_is_switched_off_before_a_call_is_one_reply_with_it():
    chat = [user("Sum?"), reply("Hm", loss=False), {"role": "tool_call", "content": written_call(OSLO)}, user("So?")]
    assert document({"messages": chat}).startswith(f"{ASKING}Hm⟦\n<tool_call>")
    parts = [text("Hm"), {"type": "tool_call", "value": written_call(OSLO), "train": False}]
    assert "a tool call is not to be trained" in refusal({"messages": [user("Sum?"), reply(parts)]})


@pytest.mark.parametrize(
    "beside",
    [
        {"chat_template_kwargs": {"enable_thinking": False, "other": None}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": "False"},
    ],
)
def test_a_records_own_variables_decide_its_text_and_its_mask(beside):
    chat = {"messages": [user("Sum?"), reply("4")]}
    encoded = encode([chat, chat | beside, chat], SMOL, chat_template=QWEN3, template_args={"enable_thinking": True})
    thinking, quick = "⟦<think>\n\n</think>\n\n4<|im_end|>⟧\n", "<think>\n\n</think>\n\n⟦4<|im_end|>⟧\n"
    assert shown(encoded, SMOL) == [ASKING + ending for ending in (thinking, quick, thinking)]


def test_variables_of_any_size_reach_the_template_but_replace_none_of_its_tokens():
    variables = {"rules": ["Use digits."], "eos_token": "X", "messages": []}
    record = {"messages": [user("Sum?"), reply("4")], "chat_template_kwargs": variables}
    found = document(record, "{{ (rules or [])|join }}{{ eos_token }}" + chatml())
    assert found == f"Use digits.<|im_end|>{ASKING}⟦4<|im_end|>⟧\n"


@pytest.mark.parametrize(
    ("question", "answer", "beside", "note"),
    [
        ({"name": "Ann"}, {}, {}, messages.UNREAD_KEY.format('"name"')),
        ({}, {"Skip_Me": True}, {}, messages.UNREAD_KEY.format('"skip_me"')),
        ({}, {}, {"chat_template_kwargs": {"mood": "calm"}}, messages.UNREAD_VARIABLE.format('"mood"')),
        ({}, {"tool_calls": [call(OSLO)]}, {}, messages.UNDEFINED_TOOL),
    ],
)
def test_what_is_not_used_is_counted_and_has_advice(question, answer, beside, note):
    assert prepared({"messages": [user("Sum?") | question, reply("4") | answer], **beside}).notes == {note: 1}
    assert messages.advice_on(note)


def test_what_the_template_reads_is_not_noted():
    template = "{{ documents | tojson if documents }}" + chatml(
        "{{ m.name }}{{ m.content }}{{ '!' if m.get('mood') == 1 }}"
    )
    record = {"messages": [user("Sum?") | {"name": "Ann"}, reply("4", mood=2)], "documents": [{"text": "Four."}]}
    assert not prepared(record, template).notes


def test_a_file_of_many_keys_makes_few_notes():
    records = [{"messages": [user("Sum?"), reply("4", **{f"key{n}": 1})]} for n in range(100)]
    notes = encode(records, SMOL).notes
    assert (len(notes), notes.total()) == (41, 100)


def test_a_table_gives_the_columns_beside_a_chat_and_an_edit_of_them_is_noticed(tmp_path):
    def trained(flags):
        record = {"messages": [user("Sum?"), reply("5"), user("Sum?"), reply("4")], "metadata": {"train_turns": flags}}
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "chats.parquet")
        data = prebake.prepare(tmp_path / "chats.parquet", tmp_path / "out", tokenizer=SMOL, workers=1)
        return int(data.documents()[0].loss_mask.sum())

    assert (trained([0, 0, 0, 1]), trained([0, 1, 0, 1])) == (2, 4)


# The types in the typed parameters of the makers' own libraries, anthropic 2.25 and openai 3.76, that are not read.
ANTHROPIC_BLOCKS = [
    "document",
    "search_result",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "container_upload",
    "advisor_tool_result",
    "mcp_tool_use",
    "mcp_tool_result",
    "compaction",
    "tool_addition",
    "tool_removal",
    "mcp_tool_listing",
    "fallback",
]
ANTHROPIC_RESULTS = ["image", "search_result", "document", "tool_reference", "browser_state"]
RESPONSES_PARTS = ["input_image", "input_file", "input_audio"]
RESPONSES_ITEMS = [
    "file_search_call",
    "computer_call",
    "computer_call_output",
    "web_search_call",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
    "configuration_update",
    "reasoning_deadline",
    "current_time_reminder",
    "clock_call",
    "clock_call_output",
    "compaction",
    "image_generation_call",
    "code_interpreter_call",
    "local_shell_call",
    "local_shell_call_output",
    "shell_call",
    "shell_call_output",
    "apply_patch_call",
    "apply_patch_call_output",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "custom_tool_call",
    "custom_tool_call_output",
    "compaction_trigger",
    "item_reference",
    "program",
    "program_output",
    "video_metadata_call",
    "video_read_call",
    "video_metadata_call_output",
    "video_read_call_output",
]


def test_each_type_that_is_not_read_is_refused_by_name():
    def one(kind):
        role = {"role": "developer"} if kind == "additional_tools" else {}
        return {"type": kind, "id": "x", "name": "forecast", "content": "Text.", "output": "Text.", **role}

    places = [
        (ANTHROPIC_BLOCKS, "anthropic", ["messages", 1, "content"], True),
        (ANTHROPIC_RESULTS, "anthropic", ["messages", 2, "content", 0, "content"], False),
        (RESPONSES_PARTS[1:], "responses", ["input", 0, "content"], True),
        (RESPONSES_PARTS, "responses", ["input", 5, "output"], False),
        (RESPONSES_ITEMS, "responses", ["input"], True),
    ]
    for kinds, layout, path, beside_others in places:
        for kind in kinds:
            record = changed(layout, path, lambda old: [*old * beside_others, one(kind)])  # noqa: B023
            assert f'of type "{kind}" is not supported' in refusal(record)


@pytest.mark.parametrize(
    ("layout", "path", "keys", "named"),
    [
        ("anthropic", ["messages", 1, "content", 2], {"toolset_name": "browser"}, "toolset_name"),
        ("anthropic", ["messages", 1, "content", 2], {"caller": {"type": "code_execution_20250825"}}, "caller"),
        ("anthropic", ["messages", 2, "content", 0], {"status": "running"}, "running"),
        ("anthropic", ["messages", 3], {"type": "message", "stop_reason": "max_tokens"}, "cut off"),
        ("anthropic", ["messages", 0], {"role": "system", "clear_at": "next_user_message"}, "clear_at"),
        ("responses", ["input", 3], {"namespace": "weather"}, "namespace"),
        ("responses", ["input", 3], {"status": "in_progress"}, "cut off"),
        ("responses", ["input", 2], {"status": "incomplete"}, "cut off"),
    ],
)
def test_a_key_that_changes_what_an_entry_means_is_refused(layout, path, keys, named):
    assert named in refusal(changed(layout, path, lambda entry: entry | keys))


def test_a_reply_that_was_cut_off_may_be_switched_off():
    cut = reply("So", type="message", status="incomplete", weight=0)
    assert document({"input": [user("Sum?"), cut, user("Go on."), reply("Four.")]}).count("⟦") == 1


def test_a_failed_result_is_an_error():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ ' Error.' if m.is_error }}<|im_end|>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "No.", "status": "failed"}
    assert "No. Error." in document(
        {"messages": [user("Rain?"), reply("Wait."), user([failed]), reply("Sorry.")]}, template
    )


def test_reasoning_in_several_parts_or_items_is_one_text_of_paragraphs():
    def item(*texts):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": one} for one in texts]}

    expected = document({"messages": [user("Sum?"), reply("Four.", reasoning="One.\n\nTwo.\n\nThree.")]})
    assert document({"input": [user("Sum?"), item("One.", "Two."), item("Three."), reply("Four.")]}) == expected
