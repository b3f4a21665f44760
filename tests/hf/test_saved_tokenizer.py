"""What a model is served with: the template, the added tokens and the stop tokens of its data."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Trainer, TrainingArguments

import prebake
from tests.hf.scenarios import WORDS, refused, small_tokenizer, tiny_model
from tests.support import SMOL, reference, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> {{ mood }} {{ m.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {{ mood }} {% endif %}"
)
ADDED = ["<|user|>", "<|assistant|>", "<|end|>"]
END = WORDS + 2
CHAT = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7 w8"}]


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    """A base model's tokenizer, with a template that ends a reply with a token of its own."""
    folder, tokenizer = tmp_path_factory.mktemp("borrowed"), small_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ADDED})
    chats = write_jsonl(folder / "chats.jsonl", [{"messages": CHAT}] * 8)
    settings = {"tokenizer": tokenizer, "chat_template": TEMPLATE, "template_args": {"mood": "w9"}, "seq_len": 32}
    return prebake.prepare(chats, folder / "out", workers=1, **settings)


def reply_of(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert prompt["input_ids"].tolist() == [[WORDS, 9, 5, 6, END, WORDS + 1, 9]]
    return model.generate(prompt["input_ids"], max_new_tokens=12)[0, 7:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("processing_class", [lambda: None, small_tokenizer])
def test_a_base_model_that_learned_a_borrowed_template_stops(borrowed, tmp_path, processing_class):
    model = tiny_model()
    model.resize_token_embeddings(WORDS + 3, mean_resizing=False)
    args = TrainingArguments(tmp_path, max_steps=30, learning_rate=3e-2, save_steps=30, use_cpu=True, report_to=[])
    trainer = Trainer(model, processing_class=processing_class(), **prebake.hf.trainer_kwargs(borrowed, args))
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert reply_of(tmp_path / "checkpoint-30") == reply_of(tmp_path / "final") == [7, 8, END]

    model.generation_config = GenerationConfig(eos_token_id=0)  # as after a loop of one's own
    model.save_pretrained(tmp_path / "own")
    small_tokenizer().save_pretrained(tmp_path / "own")
    borrowed.save_tokenizer(tmp_path / "own")
    assert reply_of(tmp_path / "own") == [7, 8, END]


@pytest.mark.slow
def test_saving_an_adapter_says_how_to_make_it_stop(borrowed, tmp_path, caplog):
    tiny_model(vocab_size=WORDS + 3).save_pretrained(tmp_path / "base")
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora)
    args = TrainingArguments(tmp_path, max_steps=40, learning_rate=3e-2, use_cpu=True, report_to=[])
    trainer = Trainer(model, **prebake.hf.trainer_kwargs(borrowed, args))
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    advice = re.search(r"set (model\.generation_config = .*?\))", caplog.text)[1]
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    exec(advice, {"model": model, "GenerationConfig": GenerationConfig})
    prompt = torch.tensor([[WORDS, 9, 5, 6, END, WORDS + 1, 9]])
    assert model.generate(input_ids=prompt, max_new_tokens=12)[0, 7:].tolist() == [7, 8, END]


def test_what_the_model_saved_is_kept(borrowed, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 3, "top_k": 5}')
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 99, "chat_template": "old"}')
    borrowed.rows().save_tokenizer(tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": [3, 0, END], "top_k": 5}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.model_max_length == 99
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, mood="w2").startswith("<|user|> w2 w5")


def test_the_first_sources_template_is_the_usual_one_and_the_documents_end_token_stops(tmp_path, caplog):
    chats = str(write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}]))
    other = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    sources = [{"name": "own", "paths": chats}, {"name": "other", "paths": chats, "chat_template": other}]
    data = prebake.prepare({"sources": sources}, tmp_path / "out", tokenizer=SMOL, end_token="<|endoftext|>", workers=1)
    data.save_tokenizer(tmp_path / "model")
    assert 'uses that of "own"' in caplog.text
    saved = AutoTokenizer.from_pretrained(tmp_path / "model")
    for name, document in zip(("default", "other"), data.documents(), strict=True):
        assert saved.apply_chat_template(CHAT, chat_template=name, return_dict=False) == document.input_ids.tolist()
    stop = {reference(SMOL).token_to_id(token) for token in ("<|endoftext|>", "<|im_end|>")}
    assert set(GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id) == stop


@pytest.mark.parametrize("side", ["data", "trainer"])
def test_every_added_token_of_either_side_is_compared(tmp_path, caplog, side):
    tokenizers = {"data": small_tokenizer(), "trainer": small_tokenizer()}
    for tokenizer in tokenizers.values():
        tokenizer.add_tokens([f"<{number}>" for number in range(100)])
    tokenizers["trainer"].add_tokens(["<theirs>"])
    tokenizers["data"].add_tokens(["<ours>"] * (side == "data"))
    notes = write_jsonl(tmp_path / "notes.jsonl", ["w5 w6"])
    data = prebake.prepare(notes, tmp_path / "out", tokenizer=tokenizers["data"], workers=1)
    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    with refused("'<ours>' in the data") if side == "data" else nullcontext():
        Trainer(tiny_model(), processing_class=tokenizers["trainer"], **prebake.hf.trainer_kwargs(data, args))
        assert "has '<theirs>'" in caplog.text


def test_a_stream_saves_its_template_before_anything_is_built(tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    prebake.stream(
        chats, tmp_path / "cache", tokenizer=SMOL, chat_template=TEMPLATE, add_special_tokens=ADDED
    ).save_tokenizer(tmp_path / "model")
    assert (tmp_path / "model/chat_template.jinja").read_text() == TEMPLATE
