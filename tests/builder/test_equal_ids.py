"""Records that differ and yet give the same ids. A stream must not train one while it holds out the other."""

import pytest
from tokenizers import Tokenizer

import prebake
from prebake.builder import holding_out
from tests.support import GPT2, SMOL, ids_of, write_jsonl
from tests.tokenizer import revealing

pytestmark = pytest.mark.usefixtures("threaded_workers")

COUNT = 60
OWN_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
USUAL_SYSTEM = "You are a helpful assistant."
WITH_USUAL = (
    "{% if messages[0].role != 'system' %}[system] " + USUAL_SYSTEM + "{{ eos_token }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
)


@pytest.fixture
def large(monkeypatch):
    """Makes any input count as too large to be read first."""
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    monkeypatch.setattr(holding_out, "_MOST", 100)


def made_up(family, **more):
    return {"tokenizer": (family, more), "end_token": "<end>"}


def texts(*forms):
    return [[form.format(number) for number in range(COUNT)] for form in forms]


def chats(system=None):
    opening = [{"role": "system", "content": system}] if system else []
    turns = ([("user", f"Is {number} odd?"), ("assistant", "Maybe.")] for number in range(COUNT))
    return [{"messages": opening + [{"role": role, "content": said} for role, said in turn]} for turn in turns]


def completions(prompt, completion):
    return [{"prompt": prompt.format(number), "completion": completion.format(number)} for number in range(COUNT)]


def recipe_of(tmp_path, settings, *sources):
    """Each source is its records, or those and its own settings."""
    if isinstance(settings["tokenizer"], tuple):
        family, more = settings["tokenizer"]
        Tokenizer.from_str(revealing.tokenizer_json(family, **more)).save(str(tmp_path / "tokenizer.json"))
        settings = {**settings, "tokenizer": str(tmp_path / "tokenizer.json")}
    sources = [source if isinstance(source, tuple) else (source, {}) for source in sources]
    listed = [
        {"paths": [write_jsonl(tmp_path / f"{number}.jsonl", records)], **own}
        for number, (records, own) in enumerate(sources)
    ]
    return {"packing": "none", "validation": 0.3, "sources": listed, **settings}


def check_agree(tmp_path, recipe):
    """Every record has one twin. No twin of a held-out record is trained, and all others are."""
    data = prebake.prepare(recipe, tmp_path / "out", workers=1)
    held_out = {tuple(ids) for ids in ids_of(data.documents(split="validation"))}
    trained = sorted(map(tuple, ids_of(data.documents())))
    assert 5 < len(held_out) < 45 and held_out.isdisjoint(trained)
    assert trained[::2] == trained[1::2] and len(trained) == 2 * (COUNT - len(held_out))
    for rows in (prebake.follow(tmp_path / "out"), prebake.stream(recipe, tmp_path / "cache", workers=1)):
        assert sorted(tuple(row["input_ids"].tolist()) for row in rows) == trained


AS_MESSAGES = [{"prompt": chat["messages"][:1], "completion": chat["messages"][1:]} for chat in chats()]
TOLD_BY_THE_HASH = {
    "an accent": (made_up("qwen2"), *texts("Le caf\u00e9 {}.", "Le cafe\u0301 {}.")),
    "a marked space": (made_up("llama2"), *texts("Tide {} is out.", "Tide {}▁is out.")),
    "a lacking character": ({"tokenizer": SMOL}, *texts("Tide {} is out.", "Tide {} is out.\x04")),
    "a surrogate": ({"tokenizer": GPT2}, *texts("Tide {} \ud83d.", "Tide {} \ufffd.")),
    "the end token": ({"tokenizer": GPT2}, *texts("Tide {}.", "Tide {}.<|endoftext|>")),
    "the leading token": ({"tokenizer": "roberta-base"}, *texts("Tide {}.", "<s>Tide {}.</s>")),
    "swallowed space": (
        made_up("gpt2", added=[revealing.token("[sic]", lstrip=True)]),
        *texts("Tide {}[sic].", "Tide {} \n[sic]."),
    ),
    "the template's system prompt": ({"tokenizer": SMOL}, chats(), chats(OWN_SYSTEM)),
    "the usual system prompt": ({"tokenizer": SMOL, "chat_template": WITH_USUAL}, chats(), chats(USUAL_SYSTEM)),
    "instructions": (
        {"tokenizer": SMOL},
        chats(),
        [{"instruction": f"Is {number} odd?", "output": "Maybe."} for number in range(COUNT)],
    ),
    "lists of messages": ({"tokenizer": SMOL}, chats(), AS_MESSAGES),
}

RENDERED = f"<|im_start|>system\n{OWN_SYSTEM}<|im_end|>\n<|im_start|>user\nIs {{}} odd?<|im_end|>\n"
READ_FIRST = {
    "uncased": ({"tokenizer": "bert-base-uncased"}, *texts("Tide {} is out.", "TIDE {} is out.")),
    "compatible characters": ({"tokenizer": "t5-small"}, *texts("The fish {}.", "The ﬁsh  {}.")),
    "unknown characters": (
        made_up("mistral", byte_fallback=False),
        *([f"{'1' * number} {sign}" for number in range(COUNT)] for sign in "灯海"),
    ),
    "lacking bytes": (made_up("gpt2", lacking=["Ã", "Ä"]), *texts("Tide {} \u00e9", "Tide {} \u0129")),
    "dropped whitespace": (
        made_up("gpt2", stages=(revealing.in_turn({"type": "WhitespaceSplit"}, revealing.byte_level()), None)),
        *texts("Tide {} is out.", "Tide {}\tis out."),
    ),
    "a rendered chat": (
        {"tokenizer": SMOL},
        chats(),
        (
            texts(RENDERED + "<|im_start|>assistant\nMaybe.<|im_end|>\n")[0],
            {"response_marker": "<|im_start|>assistant\n"},
        ),
    ),
    "a rendered instruction": (
        {"tokenizer": GPT2},
        [{"instruction": f"Is {number} odd?", "output": "Maybe."} for number in range(COUNT)],
        completions("### Instruction:\nIs {} odd?\n\n### Response:\n", "Maybe."),
    ),
    "a trained prompt": (
        {"tokenizer": GPT2},
        *texts("Is {} odd? Maybe."),
        (completions("Is {} odd?", " Maybe."), {"train_on": "everything"}),
    ),
    "a text that equals an example": (
        {"tokenizer": GPT2},
        *texts("Is {} odd? Maybe."),
        completions("Is {} odd?", " Maybe."),
    ),
    "a text that equals a chat": (
        {"tokenizer": SMOL},
        chats(),
        *texts(RENDERED + "<|im_start|>assistant\nMaybe.<|im_end|>\n"),
    ),
    "a text that is divided in two places": (
        {"tokenizer": GPT2},
        completions("Is {} odd?", " Maybe. Or not.") + completions("Is {} odd? Maybe.", " Or not."),
    ),
    "two markers": (
        {"tokenizer": GPT2},
        *((*texts("Is {} odd? A: Hm. B: Maybe."), {"response_marker": marker}) for marker in (" A:", " B:")),
    ),
    "two masks of ready ids": (
        {"tokenizer": GPT2},
        [
            {"input_ids": [number, 7, 8, 9, 10], "completion_mask": mask}
            for number in range(COUNT)
            for mask in ([0, 0, 1, 1, 1], [0, 0, 0, 1, 1])
        ],
    ),
}


@pytest.mark.parametrize("name", TOLD_BY_THE_HASH)
def test_what_common_tokenizers_and_templates_make_equal_shares_a_split_at_any_size(tmp_path, large, name):
    check_agree(tmp_path, recipe_of(tmp_path, *TOLD_BY_THE_HASH[name]))


@pytest.mark.parametrize("name", READ_FIRST)
def test_what_the_hash_cannot_tell_is_read_first(tmp_path, monkeypatch, name):
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    check_agree(tmp_path, recipe_of(tmp_path, *READ_FIRST[name]))


@pytest.mark.parametrize("name", READ_FIRST)
def test_or_is_refused_with_a_setting_that_works(tmp_path, large, name):
    recipe = recipe_of(tmp_path, *READ_FIRST[name])
    with pytest.raises(prebake.UsageError, match=r"copies of.*\n.*validation_by: tokens"):
        prebake.stream(recipe, tmp_path / "refused", workers=1)
    check_agree(tmp_path, {**recipe, "validation_by": "tokens"})


def test_ready_ids_without_a_mask_are_streamed_at_any_size(tmp_path, large):
    ids = [{"input_ids": [number, 7, 8]} for number in range(COUNT)]
    check_agree(tmp_path, recipe_of(tmp_path, {"tokenizer": GPT2}, ids, ids))


def as_pairs(records):
    return [{"prompt": one["prompt"], "chosen": one["completion"], "rejected": "No."} for one in records]


PLAIN = completions("Is {} odd?", " Maybe. Or not.") + completions("Is {} odd? Maybe.", " Or not.")
READY = [{"input_ids": [number, 7, 8, 9, 10]} for number in range(COUNT)]
CHANGING = {
    "completions": AS_MESSAGES + PLAIN,
    "pairs": as_pairs(AS_MESSAGES + PLAIN),
    "ready ids": READY + [{**record, "completion_mask": [0, 0, 1, 1, 1]} for record in READY],
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_late_change_of_layout_is_read_first_or_stops_a_stream(tmp_path, monkeypatch, name):
    recipe = recipe_of(tmp_path, {"tokenizer": SMOL}, CHANGING[name])
    data = prebake.prepare(recipe, tmp_path / "small", workers=1)
    held_out = {tuple(ids) for ids in ids_of(data.documents(split="validation"))}
    trained = [tuple(row["input_ids"].tolist()) for row in prebake.stream(recipe, tmp_path / "first", workers=1)]
    assert held_out and held_out.isdisjoint(trained) and len(trained) == len(list(data.documents()))

    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    prebake.prepare(recipe, tmp_path / "out", workers=1)
    for rows in (prebake.follow(tmp_path / "out"), prebake.stream(recipe, tmp_path / "cache", workers=1)):
        with pytest.raises(prebake.UsageError, match=r"plain prompts among.*\nPrepare this recipe"):
            next(iter(rows))


def test_borrowed_pairs_of_whole_texts_do_not_count_as_chats_beside_a_template(tmp_path, large):
    settings = {"tokenizer": SMOL, "chat_template": WITH_USUAL}
    whole = [{"chosen": f"Is {number} odd? Yes.", "rejected": f"Is {number} odd? No."} for number in range(COUNT)]
    prebake.prepare(recipe_of(tmp_path, settings, whole), tmp_path / "lender", workers=1)
    recipe = recipe_of(tmp_path, settings, as_pairs(AS_MESSAGES))
    recipe["sources"].append({"name": "lent", "prepared": tmp_path / "lender"})
    with pytest.raises(prebake.UsageError, match="would train on copies"):
        prebake.stream(recipe, tmp_path / "cache", workers=1)


def test_a_long_search_for_held_out_documents_is_announced(tmp_path, monkeypatch, capsys):
    recipe = recipe_of(tmp_path, *READ_FIRST["uncased"])
    prebake.prepare(recipe, tmp_path / "quick", workers=1)
    assert "held-out documents" not in capsys.readouterr().err
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    prebake.stream(recipe, tmp_path / "cache", workers=1)
    assert "to find the held-out documents" in capsys.readouterr().err


def test_pairs_under_an_uncased_tokenizer_are_not_told_to_go_by_tokens(tmp_path, large):
    """They would go by the text of their prompts all the same."""
    pairs = [{"prompt": f"Is {number} odd?", "chosen": " Yes.", "rejected": " No."} for number in range(COUNT)]
    recipe = recipe_of(tmp_path, {"tokenizer": "bert-base-uncased", "validation_by": "tokens"}, pairs)
    with pytest.raises(prebake.UsageError, match=r"bert-base-uncased, which may.*\n.*in place of a share\.$"):
        prebake.stream(recipe, tmp_path / "cache", workers=1)


def test_pairs_that_go_by_tokens_are_read_first(tmp_path, monkeypatch):
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    replies = {
        "chosen": [{"role": "assistant", "content": "Yes."}],
        "rejected": [{"role": "assistant", "content": "No."}],
    }
    plain, with_a_lacking_character = texts("Is {} odd?", "Is {}\x04 odd?")
    pairs = [{"prompt": [{"role": "user", "content": said}], **replies} for said in plain + with_a_lacking_character]
    recipe = recipe_of(tmp_path, {"tokenizer": SMOL, "validation_by": "tokens"}, pairs)
    data = prebake.prepare(recipe, tmp_path / "out", workers=1)
    lines = {document.origin.line % COUNT for document in data.documents(split="validation")}
    assert lines and len(list(prebake.stream(recipe, tmp_path / "cache", workers=1))) == 2 * (COUNT - len(lines))


@pytest.mark.parametrize("family", revealing.BYTE_LEVEL | revealing.SENTENCEPIECE)
def test_texts_are_streamed_at_any_size_under_the_usual_tokenizers(tmp_path, large, family):
    recipe = recipe_of(tmp_path, made_up(family), *texts("Tide {}.", "Is {} odd? Maybe."))
    assert COUNT < len(list(prebake.stream(recipe, tmp_path / "cache", workers=1))) < 2 * COUNT - 10


def test_the_usual_system_prompt_is_held_out_alike_under_a_template_that_adds_it(tmp_path):
    lines = []
    for name, more in (("own", {}), ("usual", {"chat_template": WITH_USUAL})):
        data = prebake.prepare(recipe_of(tmp_path, {"tokenizer": SMOL, **more}, chats(USUAL_SYSTEM)), tmp_path / name)
        lines.append([document.origin.line for document in data.documents(split="validation")])
    assert lines[0] and lines[0] == lines[1]
