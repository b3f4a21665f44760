"""Ids and labels, example by example, against fms-hf-tuning itself."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, processors, trainers

import prebake
from tests.fms.configs import CHAT, LABELS, examples, handler, jinja, masking, skip_over, write_config
from tests.support import SMOL, python_of, sentences

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_workers")]

SEAMS = [("", ""), (":", ""), (":\n", ""), (":\n\n", ""), (".", "\n"), (".", "\n\n"), (":", " "), ("\t", "")]
PAIRS = [
    {"input": text + before, "output": after + answer, "the tag": number}
    for number, (text, answer, (before, after)) in enumerate(
        zip(sentences(24, longest=12), sentences(24, 1, 12), SEAMS * 3, strict=True)
    )
]
CHATS = [{"messages": CHAT[:3], "id": 0}, {"messages": CHAT, "id": 1}, {"messages": CHAT[1:], "id": 2}]
TURNS = "{% for m in MESSAGES %}[{{ m.role }}]\n{{ m.content }} {{ eos_token }}{% endfor %}"
TEMPLATE = TURNS.replace("MESSAGES", "messages") + "{% if add_generation_prompt %}[assistant]\n{% endif %}"
CITING = "{% for d in documents or [] %}{{ d.text }}\n{% endfor %}{{ tools | tojson }}\n" + TEMPLATE
CITED = [{**chat, "documents": [{"text": "Tide table"}], "tools": [{"name": "clock"}]} for chat in CHATS]
TOKENIZE = handler("tokenize", "all", text_column_name="text")
LABELLED = jinja("### Text: {{ input | trim }}\n\n### Label: {{ output | trim }}")
RESPONSE = {"response_template": r"\n### Label:"}
MARKERS = {"response_template": "<|im_start|>assistant\n", "instruction_template": "<|im_start|>user\n"}
TEXT = {"dataset_text_field": "text"}


def chat_masking(**more):
    return handler("tokenize_and_apply_chat_template_with_masking", "all", **more)


def chat_text(**more):
    return handler("apply_tokenizer_chat_template", "all", formatted_text_column_name="text", **more)


NAMED = chat_text(conversation_column_name="messages")
# Records, handlers, the trainer's flags and the chat template.
CHAINS = {
    "masking": (PAIRS, [masking()], {}, None),
    "masking without an end": (PAIRS, [masking(add_eos_token=False)], {}, None),
    "masking, then a filter": (PAIRS, [masking(), skip_over(45)], {}, None),
    "masking, cut": (PAIRS, [masking(tokenizer_kwargs={"max_length": 44, "truncation": True})], {}, None),
    "columns, then masking": (
        PAIRS,
        [
            handler("rename_columns", column_mapping={"input": "q", "output": "a"}),
            handler("remove_columns", column_names=["the tag"]),
            handler("select_columns", column_names=["q", "a"]),
            skip_over(40, "q"),
            masking("q", "a"),
        ],
        {},
        None,
    ),
    "template, then masking": (PAIRS, [jinja("Q: {{ input }}\nA:", "q", None), masking("q")], {}, None),
    "plain text": (sentences(5), [], TEXT, None),
    "template": (PAIRS, [jinja("{{ input }} = {{ element['the tag'] }} {{ [none] }}\n")], TEXT, None),
    "template with special tokens": (PAIRS, [jinja("{{ input }} {{ eos_token }}")], TEXT, None),
    "leading token in the text": (PAIRS, [jinja("{{ bos_token }}{{ input }}")], TEXT, None),
    "template and marker": (PAIRS, [LABELLED], TEXT | RESPONSE, None),
    "added tokens": (PAIRS, [jinja("<|a|>{{ input }}<|b|>")], TEXT | {"add_special_tokens": ["<|b|>", "<|a|>"]}, None),
    "tokenize": (PAIRS, [LABELLED, TOKENIZE], {}, None),
    "tokenize and marker": (PAIRS, [LABELLED, TOKENIZE], RESPONSE, None),
    "tokenize, cut": (PAIRS, [handler("tokenize", text_column_name="input", max_length=9), skip_over(9)], {}, None),
    "tokenize, cut by the model": (["tide " * 9000, "ebb"], [TOKENIZE, LABELS], {}, None),
    "tokenize, label, filter": (PAIRS, [LABELLED, TOKENIZE, LABELS, skip_over(55)], {}, None),
    "ready ids": ([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}], [], {}, None),
    "ready ids, labelled": ([{"input_ids": [5, 6, 7]}], [LABELS], {}, None),
    "chat": (CHATS, [chat_masking()], {}, TEMPLATE),
    "chat, cut": (CHATS, [chat_masking(max_seq_length=60)], {}, TEMPLATE),
    "chat, then a filter": (CHATS, [chat_masking(), skip_over(60)], {}, TEMPLATE),
    "chat with tools and documents": (CITED, [chat_masking()], {}, CITING),
    "chat as text": (CITED, [NAMED], TEXT, CITING),
    "record as chat": ([{"turns": CHAT}], [chat_text()], TEXT, TURNS.replace("MESSAGES", "messages['turns']")),
}
BYTE_LEVEL_ONLY = {
    "own chat template": (CHATS, [chat_masking()], {}, None),
    "chat and markers": (CHATS, [NAMED], TEXT | MARKERS, None),
    "tokenized chat and markers": (CHATS, [NAMED, TOKENIZE], MARKERS, None),
}
JOBS = [(family, chain) for family in ("byte-level", "llama-2") for chain in CHAINS]
JOBS += [("byte-level", chain) for chain in BYTE_LEVEL_ONLY]


def llama_2_style(folder):
    """Pieces with a leading space, no pre-tokenizer, a leading token, and special tokens that are normalized."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    words = " ".join([*sentences(50), "### Text: Label:", *(turn["content"] for turn in CHAT)]).split()
    alphabet = [chr(code) for code in range(9, 127)]
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet))
    tokenizer.add_special_tokens([AddedToken(token, normalized=True) for token in ("<unk>", "<s>", "</s>")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "model_max_length": 2048}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    python, root = python_of("fms"), tmp_path_factory.mktemp("fms")
    tokenizers = {"byte-level": SMOL, "llama-2": llama_2_style(tmp_path_factory.mktemp("llama-2"))}
    listed = {}
    for number, (family, chain) in enumerate(JOBS):
        records, handlers, flags, template = (CHAINS | BYTE_LEVEL_ONLY)[chain]
        config = write_config(root / str(number), records, handlers, chat_template=template)
        listed[f"{family}: {chain}"] = {"config": str(config), "tokenizer": tokenizers[family], "flags": flags}
    (root / "jobs.json").write_text(json.dumps(listed))
    environment = {**os.environ, "HF_DATASETS_CACHE": str(root / "cache"), "HF_DATASETS_OFFLINE": "1"}
    script = Path(__file__).with_name("their_examples.py")
    done = subprocess.run([python, script, root / "jobs.json"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return listed, json.loads((root / "theirs.json").read_text())


@pytest.mark.parametrize(("family", "chain"), JOBS)
def test_examples_equal_theirs(jobs, family, chain, tmp_path):
    job, theirs = (table[f"{family}: {chain}"] for table in jobs)
    data = prebake.prepare(job["config"], tmp_path / "out", tokenizer=job["tokenizer"], workers=1, **job["flags"])
    tokenizer = Tokenizer.from_file(str(tmp_path / "out" / data._stored.manifest.tokenizer.folder / "tokenizer.json"))
    end = data._stored.manifest.tokenizer.end_id
    spelled_end = [tokenizer.token_to_id(letter) for letter in "</s>"]
    expected = []
    for ids, labels in theirs:
        if family == "llama-2" and ids[-4:] == spelled_end:  # their fault: the end token as ordinary tokens
            ids, labels = [*ids[:-4], end], [*labels[:-4], end]
        for place in range(1, len(ids)):
            if ids[place - 1] == end and tokenizer.decode([ids[place]]) == "\n" and "tokenized" not in chain:
                labels[place] = -100
                if ids[place + 1 :] == [end]:  # the trainer's second end token is no part of the reply
                    labels[-1] = -100
        if set(labels) != {-100}:
            expected.append((ids, labels))
    assert expected
    assert examples(data) == expected
