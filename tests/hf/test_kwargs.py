import json
import pickle
import subprocess
import sys

import pytest
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import SFTTrainer

import prebake
from tests.hf.scenarios import (
    ids_of,
    logged,
    make_trainer,
    prepared,
    refused,
    small_tokenizer,
    streamed,
    tiny_model,
    warnings_logged,
)
from tests.support import SMOL, reference, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("data"))


@pytest.fixture
def args(tmp_path):
    return TrainingArguments(str(tmp_path / "run"), use_cpu=True, report_to=[])


@pytest.fixture
def checkpoint(tmp_path, data):
    make_trainer("Trainer", data, tmp_path, max_steps=2, save_strategy="steps", save_steps=1).train()
    return tmp_path / "run/checkpoint-2"


def test_the_train_set_shows_the_rows_and_pickles(data, args):
    train = prebake.hf.trainer_kwargs(data, args)["train_dataset"]
    assert ids_of(train) == ids_of(pickle.loads(pickle.dumps(train))) == ids_of(data.rows())
    assert ids_of([train[-1]]) == ids_of([data.rows()[-1]])
    for change in (train.shuffle, lambda: train.select([0]), lambda: train.filter(bool), lambda: train[:2]):
        with refused("rows are final"):
            change()


def test_wrong_calls_are_refused_with_a_way_out(tmp_path, data, args):
    with refused("prebake.open"):
        prebake.hf.trainer_kwargs("out", args)
    with refused("TrainingArguments"):
        prebake.hf.trainer_kwargs(data, {})
    with refused("max_steps"):
        prebake.hf.trainer_kwargs(streamed(tmp_path, "cache"), args)
    with refused("seq_len=32"):
        prebake.hf.trainer_kwargs(data, args, validation=data.rows(seq_len=64))
    with refused("holds nothing out"):
        make_trainer("Trainer", data, tmp_path, eval_strategy="epoch")
    with refused("SFTConfig"):
        SFTTrainer(tiny_model(), processing_class=small_tokenizer(), **prebake.hf.trainer_kwargs(data, args))


def test_epochs_that_multiply_are_warned_of(data, args, caplog):
    prebake.hf.trainer_kwargs(data.rows(epochs=2), args)
    assert "makes 6 passes" in caplog.text


def test_leaving_out_the_callback_is_refused(data, args):
    with refused("add_callback"):
        Trainer(tiny_model(), **{**prebake.hf.trainer_kwargs(data, args), "callbacks": []}).train()


def test_resuming_with_other_data_or_settings_is_refused(tmp_path, data, checkpoint):
    for words, other, settings in [
        ("seed was 0 and is now 1", data.rows(seed=1), {}),
        ("the data is not the same", prepared(tmp_path, 70), {}),
        ("global_batch_size was 2 and is now 4", data, {"gradient_accumulation_steps": 2}),
    ]:
        with refused(words):
            make_trainer("Trainer", other, tmp_path, **settings).train(str(checkpoint))

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["prebake"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with refused("ignore_data_skip"):
        make_trainer("Trainer", data, tmp_path).train(str(checkpoint))


def test_ignore_data_skip_starts_new_data_whose_checkpoints_resume(tmp_path, data, checkpoint):
    rows, settings = data.rows(seed=1), {"max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    whole = make_trainer("Trainer", rows, tmp_path, ignore_data_skip=True, **settings)
    whole.train(str(checkpoint))
    assert whole.seen[:10] == ids_of(rows[:10])
    resumed = make_trainer("Trainer", rows, tmp_path / "resumed", **settings)
    resumed.train(str(tmp_path / "run/checkpoint-5"))
    assert resumed.seen == whole.seen[6:12]


def test_dropping_the_last_batch_drops_only_that(tmp_path, data):
    trainer = make_trainer(
        "Trainer", data.rows(num_rows=7), tmp_path, dataloader_drop_last=True, gradient_accumulation_steps=2
    )
    trainer.train()
    assert trainer.seen == ids_of(data.rows()[:6])


def test_a_stream_builds_its_validation_rows_when_they_are_needed(tmp_path):
    trainer = make_trainer("SFTTrainer", streamed(tmp_path, "cache", validation=0.1), tmp_path, max_steps=1)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    trainer.evaluate()
    assert 0 < logged(trainer, "eval_loss")[0] < 10


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "mistral", "granite", "mixtral"])
def test_models_that_keep_documents_apart_are_taken(tmp_path, data, family):
    trainer = make_trainer("Trainer", data, tmp_path, tiny_model(family).bfloat16(), max_steps=1)
    assert trainer.train().global_step == 1


def test_a_recurrent_model_is_refused_when_evaluating_too(tmp_path, data):
    trainer = make_trainer("Trainer", data, tmp_path, tiny_model("mamba", "eager"), validation=data.rows())
    with refused("does not keep packed documents apart"):
        trainer.evaluate()


def test_a_tokenizer_that_disagrees_is_shown_with_an_example(tmp_path, args):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    notes = write_jsonl(tmp_path / "notes.jsonl", ["a note"])

    def warnings_for(prepared_with, name):
        data = prebake.prepare([notes], tmp_path / name, tokenizer=prepared_with, workers=1)
        with warnings_logged() as messages:
            Trainer(tiny_model(), processing_class=tokenizer, **prebake.hf.trainer_kwargs(data, args))
        assert "200 embeddings" in messages[0]
        return messages[1:]

    (warning,) = warnings_for(SMOL, "by-name")
    assert all(
        str(part) in warning for part in ("'a  1'", tokenizer.encode("a  1"), reference(SMOL).encode("a  1").ids)
    )
    assert warnings_for(tokenizer, "by-object") == []


def test_a_missing_library_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import prebake; prebake.hf"
    assert "pip install '.[hf]'" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
