"""Files from other projects, end to end, against transformers' rendering and the ids of `tokenizers`."""

import csv
import gzip
import json
import re

import pyarrow.parquet as pq
import pytest
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import prebake
from tests.records.chat.chats import TRL_TEMPLATES
from tests.support import SMOL, reference

pytestmark = pytest.mark.usefixtures("threaded_workers")

QWEN = (TRL_TEMPLATES / "qwen2_5.jinja").read_text()
END = "<|im_end|>"
ROLES = {"system": "system", "human": "user", "gpt": "assistant", "observation": "tool"}


def masked(tokenizer, text, spans):
    encoded = tokenizer.encode(text, add_special_tokens=False)
    return encoded.ids, [any(start < to and since < stop for since, to in spans) for start, stop in encoded.offsets]


def ended(text, untrained=0):
    numbers, mask = masked(reference(SMOL), text, [(untrained, len(text))])
    return [*numbers, reference(SMOL).token_to_id(END)], [*mask, True]


def chat(messages, tools=None):
    [text], _ = render_jinja_template([messages], tools=tools, chat_template=QWEN)
    replies = re.finditer(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", text, re.DOTALL)
    return masked(reference(SMOL), text, [reply.span(1) for reply in replies])


def openai(record):
    for message in record["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return chat(record["messages"], record.get("tools"))


def sharegpt(record):
    def message(turn):
        if turn["from"] == "function_call":
            return {"role": "assistant", "tool_calls": [{"function": json.loads(turn["value"])}]}
        return {"role": ROLES[turn["from"]], "content": turn["value"]}

    tools = [{"type": "function", "function": tool} for tool in json.loads(record.get("tools", "[]"))]
    return chat([message(turn) for turn in record["conversations"]], tools or None)


def alpaca(record):
    request = "\n\n".join(filter(None, (record["instruction"], record["input"])))
    return chat([{"role": "user", "content": request}, {"role": "assistant", "content": record["output"]}])


def lines(content):
    return [json.loads(line) for line in content.splitlines() if line.strip()]


def expected_documents(path):
    content = path.read_bytes()
    match path.name:
        case "000.json.gz":
            return [ended(record["text"]) for record in lines(gzip.decompress(content))]
        case "test.jsonl.zst":
            return [ended("this is a test")]
        case "wiki_demo.txt":
            return [ended(path.read_text())]
        case "Symptom2Disease.csv":
            return [ended(row["text"]) for row in csv.DictReader(path.read_text().splitlines(keepends=True))]
        case "gsm8k_test.jsonl":
            return [alpaca({"instruction": r["question"], "input": "", "output": r["answer"]}) for r in lines(content)]
        case "chat_dataset_tokenized_sequence.parquet":
            return [(r["input_ids"], [label != -100 for label in r["labels"]]) for r in pq.read_table(path).to_pylist()]
        case "identity.json":
            return [alpaca(record) for record in json.loads(content)]
        case "chat_tiny.json" | "glaive_toolcall_en_demo.json":
            return [sharegpt(record) for record in json.loads(content)]
    return [openai(record) for record in lines(content)]


@pytest.mark.slow
def test_every_file_gets_the_references_ids_and_masks(public_data, tmp_path):
    paths = [path for path in sorted((public_data / "files").iterdir()) if path.name != "dpo_chat.jsonl"]
    recipe = {"sources": [{"name": path.name, "paths": [path]} for path in paths]}
    data = prebake.prepare(recipe, tmp_path / "out", workers=1, tokenizer=SMOL, chat_template=QWEN)
    for path in paths:
        documents = [(d.input_ids.tolist(), d.loss_mask.tolist()) for d in data.documents(path.name)]
        for number, (document, expected) in enumerate(zip(documents, expected_documents(path), strict=True)):
            assert document == expected, (path.name, number)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("stock_toolcall_training.jsonl", "line 1: .*drops tool calls"),
    ],
)
def test_what_cannot_be_trained_whole_is_refused(public_data, tmp_path, name, cause):
    with pytest.raises(prebake.DataError, match=cause):
        prebake.prepare(public_data / "files" / name, tmp_path / "out", workers=1, tokenizer=SMOL)


@pytest.mark.parametrize("before_end", [" ", ""], ids=["llama2", "mistral"])
def test_inst_templates_give_llama_one_begin_token_and_train_the_replies(public_data, tmp_path, before_end):
    folder = public_data / "tokenizers/llama2"
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}" + before_end + "{{ eos_token }}{% endif %}{% endfor %}"
    )
    records = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}] * 2}]
    settings, oracle = (
        {"tokenizer": str(folder), "chat_template": template},
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    if not before_end:  # this copy of the tokenizer finds its end token only after a space
        with pytest.raises(prebake.DataError, match="--add-special-tokens '</s>'"):
            prebake.prepare(records, tmp_path / "out", **settings)
        settings["add_special_tokens"] = ["</s>"]
        oracle.add_special_tokens([AddedToken("</s>", normalized=False)])
    [document] = prebake.prepare(records, tmp_path / "out", **settings).documents()
    text, found = "<s>" + f" [INST] Hi [/INST] Hello{before_end}</s>" * 2, document.input_ids.tolist()
    spans = [reply.span() for reply in re.finditer("Hello ?</s>", text)]
    assert (found, document.loss_mask.tolist()) == masked(oracle, text, spans)
    assert (found.count(1), found.count(2)) == (1, 2)


def test_openais_pairs_train_the_reply_on_each_side(public_data, tmp_path):
    path = public_data / "files/dpo_chat.jsonl"
    pairs = prebake.prepare([path], tmp_path / "out", tokenizer=SMOL, workers=1).documents()
    for record, pair in zip(map(json.loads, path.read_text().splitlines()), pairs, strict=True):
        prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in record["input"]["messages"])
        for side, [reply] in (
            (pair.chosen, record["preferred_output"]),
            (pair.rejected, record["non_preferred_output"]),
        ):
            assert str(side) == f"{prompt}<|im_start|>assistant\n⟦{reply['content']}<|im_end|>⟧\n"
