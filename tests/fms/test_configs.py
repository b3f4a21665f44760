"""What a data config means, in both dialects, and what is said of a wrong one."""

import base64
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer

import prebake
from prebake.api import load_recipe
from tests.fms.configs import CHAT, LABELS, examples, handler, jinja, masking, skip_over, write_config
from tests.forks import output_of
from tests.services.hub import DATASET
from tests.support import GPT2, GPT2_END, ROOT, gpt2_ids, ids_of, reference, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:\n{% endif %}"
PAIR = {"input": "Mood:", "output": "calm", "the note": "late"}
TOKENIZE = handler("tokenize", text_column_name="text")


def old(name, **arguments):
    return handler(name, dataset_text_field="t", **arguments)


def recipe_of(*datasets, processor=None, **settings):
    listed = [{"data_paths": ["d.jsonl"], **dataset} for dataset in datasets]
    return load_recipe({"dataprocessor": processor, "datasets": listed}, {"tokenizer": GPT2, **settings})


@pytest.fixture
def encode(tmp_path):
    """Records through a config's handlers: the marked texts, and all that was counted."""

    def run(records, handlers, dataset=None, processor=None, **settings):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        listed = {"data_paths": [str(write_jsonl(folder / "d.jsonl", records))], "data_handlers": handlers}
        config = {"dataprocessor": processor, "datasets": [listed | (dataset or {})]}
        data = prebake.prepare(config, folder / "out", **{"tokenizer": GPT2, "workers": 1, **settings})
        [source], texts = data.info()["sources"].values(), []
        for document in data.documents():
            pieces = [reference(GPT2).decode([token], False) for token in document.input_ids.tolist()]
            if not document.loss_mask.all():
                pieces = [f"⟦{p}⟧" if on else p for p, on in zip(pieces, document.loss_mask, strict=True)]
            texts.append("".join(pieces).replace("⟧⟦", ""))
        return texts, Counter(source["skips"]) + Counter(source["notes"])

    return run


@pytest.mark.parametrize(
    ("handlers", "expected"),
    [
        ([masking()], f"Mood:⟦ calm{END}⟧"),
        ([masking(add_eos_token=False)], "Mood:⟦ calm⟧"),
        (
            [handler("tokenize_and_apply_input_masking", input_field_name="input", output_field_name="output")],
            f"Mood:⟦ calm{END}⟧",
        ),
        ([jinja("{{ element['the note'] }} {{ output }}\n")], f"late calm{END}"),
        ([jinja("{{ output }}"), TOKENIZE], "calm"),
        ([jinja("{{ output }}"), handler("rename_columns", column_mapping={"text": "t"})], f"calm{END}"),
        ([old("apply_custom_jinja_template", template="{{the note}} {{ input | upper }}\n")], f"late MOOD:\n{END}"),
        ([old("apply_custom_jinja_template", template="{{output}}"), old("tokenize")], f"calm{END}"),
        ([old("apply_custom_jinja_template", template="{{output}}", add_eos_token=False), old("tokenize")], "calm"),
        (
            [old("apply_custom_data_formatting_template", template="{{the note}} {% x"), old("tokenize")],
            "late {% x" + END,
        ),
        ([handler("add_tokenizer_eos_token", dataset_text_field="output")], f"calm{END}"),
        ([handler("duplicate_columns", old_column="output", new_column="t"), old("tokenize")], "calm"),
    ],
)
def test_handlers_of_both_dialects(encode, handlers, expected):
    assert encode([PAIR], handlers) == ([expected], {})


def test_an_input_that_ends_in_a_space_does_not_mask_the_answer(encode):
    record = {"input": "Mood: ", "output": "calm"}
    assert encode([record], [masking()])[0] == [f"Mood:⟦ calm{END}⟧"]
    assert encode([record], [masking(add_eos_token=False)])[0] == ["Mood:⟦ calm⟧"]


def test_columns_are_renamed_and_retained_before_the_handlers(encode):
    keys = {"rename_columns": {"input": "output", "output": "input"}, "retain_columns": ["input", "output"]}
    assert encode([PAIR], [jinja("{{ input }} {{ element | length }}")], keys)[0] == [f"calm 2{END}"]


def test_the_old_filter_is_strict_and_skips_are_counted(encode):
    records = [{"text": "ab"}, {"text": "abc"}, {"text": "abcd"}]
    assert encode(records, [skip_over(3, "text")]) == ([f"ab{END}", f"abc{END}"], {"text longer than 3": 1})
    assert encode(records, [handler("skip_large_text", column_name="text", max_length=3)])[0] == [f"ab{END}"]


@pytest.mark.parametrize(("first", "short"), [("text", "a"), ("input_ids", [64])])
def test_a_filter_may_drop_all_of_the_first_records(encode, first, short):
    records = [{first: "a b c" if first == "text" else [1, 2, 3]}] * 200 + [{first: short}]
    steps = [TOKENIZE] if first == "text" else []
    assert encode(records, [*steps, LABELS, skip_over(2)]) == (["a"], {"input_ids longer than 2": 200})


def test_only_the_new_tokenize_truncates_and_cuts_are_counted(encode):
    record = {"text": " a" * 1030, "t": " a" * 1030}
    assert encode([record], [TOKENIZE]) == ([" a" * 1024], {"cut to 1,024 tokens": 1})
    assert encode([record], [old("tokenize")]) == ([" a" * 1030], {})
    assert encode([record], [handler("tokenize", text_column_name="t", truncation=False)])[1] == {}


def test_a_cut_that_leaves_nothing_to_train_is_a_skip(encode):
    steps = [handler("tokenize_and_apply_chat_template_with_masking", max_seq_length=13)]
    texts, counts = encode([{"messages": CHAT}, {"messages": CHAT[1:]}], steps, chat_template=TEMPLATE)
    assert texts == [f"user:\nHigh tide?{END}assistant:\n⟦At noon⟧"]
    assert counts == {"nothing to train in the first 13 tokens": 1, "cut to 13 tokens": 1}


@pytest.mark.parametrize("steps", [[], [TOKENIZE]])
def test_text_without_its_marker_is_a_skip(encode, steps):
    records = [{"text": f"Tide?\n### Label: high{END}"}, {"text": "Tide?"}]
    texts, counts = encode(records, steps, dataset_text_field="text", response_template=r"\n### Label:")
    assert (texts, counts) == ([f"Tide?\n### Label:⟦ high{END}⟧"], {"no response marker": 1})


def test_a_template_comes_as_text_as_a_file_or_in_base64(encode, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    forms = {"": TEMPLATE, "_path": str(tmp_path / "t.jinja"), "_base64": base64.b64encode(TEMPLATE.encode()).decode()}
    for form, value in forms.items():
        steps, processor = [old("apply_tokenizer_chat_template")], {f"chat_template{form}": value}
        texts, _ = encode([{"id": 1, "chat": CHAT[1:3]}], steps, processor=processor)
        assert texts == [f"user:\nHigh tide?{END}assistant:\nAt noon.{END}"]


def test_the_reported_config_streams_and_prepares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = sentences(20)
    write_jsonl(tmp_path / "corpus/a.jsonl", [{"contents": text, "license": "x"} for text in texts])
    step = handler("apply_dataset_formatting", ["license", "url"], dataset_text_field="contents")
    processor = {"type": "default", "streaming": True, "seed": 66, "sampling_stopping_strategy": "all_exhausted"}
    dataset = {"name": "web", "sampling": 1.0, "data_paths": ["corpus"], "data_handlers": [step]}
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/c.json").write_text(json.dumps({"dataprocessor": processor, "datasets": [dataset]}))
    assert ids_of(prebake.prepare("configs/c.json", "out", tokenizer=GPT2).documents()) == gpt2_ids(texts)
    rows = prebake.stream("configs/c.json", "cache", tokenizer=GPT2, workers=1)
    assert sorted(row["input_ids"].tolist() for row in rows) == sorted(gpt2_ids(texts))


def test_sampling_is_a_share_of_examples_and_split_holds_out(tmp_path):
    datasets = []
    for name, longest, share, split in (
        ("a", 3, 0.7, {"train": 0.5, "validation": 0.2}),
        ("b", 60, 0.2, None),
        ("c", 20, 0.1, {"train": 1}),
        ("d", 9, None, {"validation": 1.0}),
    ):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {text}" for text in sentences(400, longest=longest)])
        datasets.append({"name": name, "data_paths": [str(path)], "sampling": share, "split": split})
    config = {"dataprocessor": {"sampling_stopping_strategy": "first_exhausted"}, "datasets": datasets}
    data = prebake.prepare(config, tmp_path / "out", tokenizer=GPT2, workers=1)
    seen = Counter(reference(GPT2).decode(row["input_ids"][:1].tolist()) for row in data.rows())
    assert {name: round(count / seen.total(), 2) for name, count in seen.items()} == {"a": 0.7, "b": 0.2, "c": 0.1}
    assert seen["a"] == len(data.documents("a")) == pytest.approx(200, abs=30)
    held_out = Counter(document.source for document in data.documents(split="validation"))
    assert held_out == {"a": pytest.approx(80, abs=25), "d": 400}


def test_the_trainers_flags_on_the_command_line(tmp_path, capsys):
    config = write_config(tmp_path, [{"t": "Q<|reply|> A<|x|>"}], [], sampling_seed=7)
    flags = ["--dataset_text_field", "t", "--response-template", "<|reply|>", "--max_seq_length", "64"]
    flags += ["--add_special_tokens", "<|x|>", "<|reply|>", END, "--packing", "True"]
    assert status_of("prepare", config, "--tokenizer", GPT2, "-o", tmp_path / "out", *flags) == 0
    data = prebake.open(tmp_path / "out")
    assert examples(data) == [([48, 50258, 317, 50257, GPT2_END], [-100, -100, 317, 50257, GPT2_END])]
    assert data.info()["settings"].items() >= {"seq_len": 64, "packing": "best_fit", "seed": 7}.items()
    stored = Tokenizer.from_file(str(next(tmp_path.glob("out/tokenizers/*/tokenizer.json"))))
    assert stored.encode("<|reply|>").ids == [50258]
    assert status_of("verify", tmp_path / "out", "--retokenize") == 0, capsys.readouterr().err


def test_defaults_are_the_trainers():
    rows = recipe_of({}).rows
    assert (rows.seq_len, rows.packing, rows.seed, rows.epoch_end) == (1024, "none", 42, "all")


def test_a_text_file_is_an_example_a_line(tmp_path):
    (tmp_path / "d.txt").write_text("ebb\nflow\n")
    data = prebake.prepare({"datasets": [{"data_paths": [str(tmp_path / "d.txt")]}]}, tmp_path / "out", tokenizer=GPT2)
    assert ids_of(data.documents()) == gpt2_ids(["ebb", "flow"])


def test_a_folders_test_split_is_never_trained_on(tmp_path, caplog):
    for name in ("train", "test", "dev"):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    train, test = recipe_of({"name": "d", "data_paths": [str(tmp_path)]}).sources
    assert (train.paths, train.validation) == ((str(tmp_path / "train.jsonl"),), 0)
    assert (test.paths, test.validation) == ((str(tmp_path / "test.jsonl"),), 1)
    assert "dev.jsonl" in caplog.text
    (named,) = recipe_of({"data_paths": [str(tmp_path)], "dataset_split_name": "validation"}).sources
    assert named.paths == (str(tmp_path / "dev.jsonl"),)


def test_a_hub_dataset_by_its_splits(hub):
    hub.commit({"data/train_sft-00000-of-00001.jsonl": "{}", "data/test-00000-of-00001.jsonl": "{}"})
    (named,) = recipe_of({"data_paths": [DATASET], "dataset_split_name": "train_sft"}).sources
    assert (named.dataset, named.split) == (DATASET, "train_sft")
    assert [(s.split, s.validation) for s in recipe_of({"data_paths": [DATASET]}).sources] == [(None, 0), ("test", 1)]
    hub.commit({"train.jsonl": "{}"})
    assert len(recipe_of({"data_paths": [DATASET]}).sources) == 1


@pytest.mark.parametrize(
    ("datasets", "processor", "words"),
    [
        ([{}], {"type": "odm", "odm": {}}, "odm .* is not supported"),
        ([{}], {"sede": 1}, 'Did you mean "seed"'),
        ([{}], {"chat_template": "{{ a }}", "chat_template_path": "b"}, "only one of"),
        ([{}], {"chat_template_base64": "/w=="}, "base64"),
        ([{}], ["default"], "must be a mapping"),
        ([], None, "datasets must be a list"),
        ([{"data_paths": []}], None, "data_paths"),
        ([{"sampling": 0.5}, {"name": "b"}], None, '"b" has no sampling'),
        ([{"split": {"train": 0.9, "validation": 0.2}}], None, "at most 1"),
        ([{"split": {"test": 0.2}}], None, 'unknown key "test"'),
        ([{"dataset_split_name": "train[:10%]"}], None, "--limit"),
        ([{"data_handlers": [handler("tokenise")]}], None, 'Did you mean "tokenize"'),
        ([{"data_handlers": [handler("prepare_multimodal_data_processor")]}], None, "processor is for images"),
        ([{"data_handlers": [handler("tokenize", column="a")]}], None, "needs the argument text_column_name"),
        ([{"data_handlers": [skip_over("many")]}], None, "max_allowed_length cannot be 'many'"),
        ([{"data_handlers": [jinja("{{ the note }}")]}], None, "not valid Jinja"),
        ([{"data_handlers": [masking(), handler("remove_columns", column_names=["labels"])]}], None, "the labels"),
    ],
)
def test_mistakes_are_named(datasets, processor, words):
    with pytest.raises(prebake.UsageError, match=words):
        recipe_of(*datasets, processor=processor)


def test_an_argument_without_effect_is_warned_of(caplog):
    recipe_of({"data_handlers": [masking(add_eos_tokens=False)]})
    assert 'Did you mean "add_eos_token"' in caplog.text


@pytest.mark.parametrize(
    ("step", "words"),
    [(masking(), 'line 2: no "output" column'), (jinja("{{ input.__class__.__mro__ }}"), "line 1: .* unsafe")],
)
def test_a_bad_record_is_placed(tmp_path, step, words):
    with pytest.raises(prebake.DataError, match=words):
        prebake.prepare(write_config(tmp_path, [PAIR, {"input": "a"}], [step]), tmp_path / "out", tokenizer=GPT2)


def test_their_sample_configs(public_data, tmp_path):
    records = [
        {"input": text, "output": text, "messages": [{"role": role, "content": text} for role in ("user", "assistant")]}
        for text in sentences(600)
    ]
    ready = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]
    special = {"duplicate_columns": [{"input_ids": [1, 2, 3]}], "pretokenized_data": ready}
    for path in sorted((public_data / "fms").glob("*.yaml")):
        text = path.read_text()
        for n in range(text.count("FILE_PATH")):  # each file has records of its own, as some are held out
            data_file = write_jsonl(tmp_path / f"{path.stem}-{n}.jsonl", special.get(path.stem, records[n::10]))
            text = text.replace("FILE_PATH", str(data_file), 1)
        config = yaml.safe_load(text)
        settings = {"tokenizer": GPT2, "chat_template": TEMPLATE, "workers": 1}
        if "odm" in path.stem:
            with pytest.raises(prebake.UsageError, match="odm"):
                prebake.prepare(config, tmp_path / path.stem, **settings)
            continue
        data = prebake.prepare(config, tmp_path / path.stem, **settings)
        assert len(data.rows()) > 0
        assert bool(len(data.documents(split="validation"))) == ("split" in path.stem)


@pytest.mark.slow
def test_the_example_trains_from_a_stream(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert output_of("examples/fms_stream.py", cwd=tmp_path).count("'loss'") == 4
