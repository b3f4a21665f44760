import json
import pickle
import subprocess
import sys

import datasets
import pytest
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTTrainer

import prebake
from tests.hf.scenarios import (
    KINDS,
    ids_of,
    logged,
    loss_alone,
    make_trainer,
    prepared,
    recipe,
    refused,
    small_tokenizer,
    streamed,
    tiny_model,
    warnings_logged,
)
from tests.support import SMOL, reference, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_builders")]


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


def test_settings_of_trl_that_would_have_no_effect_are_refused(tmp_path, data):
    for words, settings in [
        ("seq_len=16", {"max_length": 16}),
        ("seq_len=1024", {"max_length": 1024}),
        ("train_on", {"completion_only_loss": False}),
        ("chat_template", {"chat_template_path": SMOL}),
    ]:
        with refused(words):
            make_trainer("SFTTrainer", data, tmp_path, **settings)
    everything = prepared(tmp_path, train_on="everything")
    with refused("train_on"):
        make_trainer("SFTTrainer", everything, tmp_path, completion_only_loss=True)
    args = make_trainer("SFTTrainer", everything, tmp_path, completion_only_loss=False, max_length=32).args
    with refused("transform"):
        kwargs = prebake.hf.trainer_kwargs(everything.rows(seq_len=64), args)
        SFTTrainer(tiny_model(), processing_class=small_tokenizer(), formatting_func=str, **kwargs)


def test_one_line_says_what_a_row_and_an_epoch_hold(tmp_path, data, capsys):
    make_trainer("Trainer", data, tmp_path, max_steps=1).train()
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("prebake:")]
    assert f"{60 / len(data.rows()):.1f} examples" in line and f"{-(-len(data.rows()) // 2)} steps" in line
    make_trainer("Trainer", streamed(tmp_path, "cache"), tmp_path, max_steps=1).train()
    assert "An epoch has about " in capsys.readouterr().err


def test_leaving_out_the_callback_or_the_collator_is_refused(data, args):
    trainer = Trainer(tiny_model(), **prebake.hf.trainer_kwargs(data, args, validation=data.rows()) | {"callbacks": []})
    for run in (trainer.train, trainer.evaluate):
        with refused("callbacks="):
            run()
    kwargs = prebake.hf.trainer_kwargs(data, args)
    for other in (None, DataCollatorForLanguageModeling(small_tokenizer(), mlm=False)):
        with refused("data_collator"):
            Trainer(tiny_model(), **kwargs | {"data_collator": other})
    trainer = Trainer(tiny_model(), **kwargs | {"data_collator": lambda rows: kwargs["data_collator"](rows)})
    trainer.remove_callback(*kwargs["callbacks"])
    with refused("callbacks="):
        trainer.train()


def test_every_model_is_checked_that_gets_the_same_arguments(data, args):
    kwargs = prebake.hf.trainer_kwargs(data, args, validation=data.rows())
    Trainer(tiny_model(), **kwargs).evaluate()
    with refused("does not keep packed documents apart"):
        Trainer(tiny_model("bloom", "eager"), **kwargs).evaluate()

    models, args.max_steps = [tiny_model("bloom", "eager"), tiny_model(), tiny_model(), tiny_model()], 2
    trainer = Trainer(model_init=lambda: models.pop(), **prebake.hf.trainer_kwargs(data, args))
    assert trainer.train().training_loss == trainer.train().training_loss
    with refused("does not keep packed documents apart"):
        trainer.train()


def test_a_subclass_may_have_its_own_loss_and_its_own_evaluation_loader(data, args):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            return (output.loss, output) if return_outputs else output.loss

        def get_eval_dataloader(self, eval_dataset=None):
            return DataLoader(self.eval_dataset, 3, collate_fn=self.data_collator)

    args.dataloader_drop_last = True
    losses = [
        each(tiny_model(), **prebake.hf.trainer_kwargs(data, args, validation=data.rows())).evaluate()["eval_loss"]
        for each in (Trainer, Own)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_batch_size_that_is_found_by_trying_reads_every_row_once(tmp_path, data):
    def limit(model, args, batch):
        if model.training and len(batch["input_ids"]) > 3:
            raise RuntimeError("CUDA out of memory.")

    rows = data.rows(num_rows=13)
    trainer = make_trainer("Trainer", rows, tmp_path, auto_find_batch_size=True, per_device_train_batch_size=4)
    trainer.model.register_forward_pre_hook(limit, with_kwargs=True)
    trainer.train()
    assert trainer.seen == ids_of(rows)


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


def test_a_model_of_another_vocabulary_is_refused(tmp_path, data, args):
    other = small_tokenizer().train_new_from_iterator([f"v{number}" for number in range(300)], 200)
    with refused("another vocabulary"):
        Trainer(tiny_model(), processing_class=other, **prebake.hf.trainer_kwargs(data, args))
    with refused("resize_token_embeddings(200)"):
        Trainer(tiny_model(vocab_size=150), **prebake.hf.trainer_kwargs(data, args)).train()

    for part in (tiny_model(), other):
        part.save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with refused("another vocabulary"):
        Trainer(model, **prebake.hf.trainer_kwargs(data, args)).train()
    with refused("another vocabulary"):
        prebake.torch.Loader(data.rows(), 2, model=model)
    assert len(prebake.torch.Loader(data.rows(), 2, model=model, probe=False))


def test_a_model_may_lack_the_embedding_of_a_token_that_it_came_with(tmp_path, data):
    for part in (tiny_model(vocab_size=199), small_tokenizer()):
        part.save_pretrained(tmp_path)
    assert len(prebake.torch.Loader(data.rows(), 2, model=AutoModelForCausalLM.from_pretrained(tmp_path)))


def test_the_saved_tokenizer_gives_the_trained_ids_without_a_warning(tmp_path, args):
    tokenizer, text = AutoTokenizer.from_pretrained(SMOL), "a  1<pad>"
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    expected = [*reference(SMOL).encode("a  1").ids, tokenizer.pad_token_id]
    assert tokenizer.encode(text) != expected
    data = prebake.prepare(
        write_jsonl(tmp_path / "notes.jsonl", ["a note"]), tmp_path / "out", tokenizer=SMOL, workers=1
    )
    with warnings_logged() as messages:
        model = tiny_model(vocab_size=len(tokenizer))
        Trainer(model, processing_class=tokenizer, **prebake.hf.trainer_kwargs(data, args)).save_model(
            tmp_path / "model"
        )
    saved = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert (messages, saved.encode(text), saved.pad_token) == ([], expected, "<pad>")
    assert saved.chat_template == tokenizer.chat_template


def test_a_missing_library_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import prebake; prebake.hf"
    assert "pip install '.[hf]'" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize("kind", KINDS)
def test_own_callbacks_run_after_the_trainers_as_usual(tmp_path, data, kind):
    class Own(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_log &= state.global_step != 1  # which the Trainer's own callback has just asked for
            control.should_training_stop = state.global_step == 3

    trainer_class, arguments = KINDS[kind]
    args = arguments(str(tmp_path), use_cpu=True, bf16=False, logging_steps=1, per_device_train_batch_size=1)
    kwargs = prebake.hf.trainer_kwargs(data, args, callbacks=[Own()])
    trainer = trainer_class(tiny_model(), processing_class=small_tokenizer(), **kwargs)
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if "tokens_seen" in entry] == [2, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_raw_data_to_evaluate_on_is_told_to_be_prepared_and_then_works(tmp_path, data, kind):
    written, documents = recipe(tmp_path, 9)
    records = [json.loads(line) for line in (tmp_path / "pairs-9.jsonl").read_text().splitlines()]
    raw = datasets.Dataset.from_list(records)
    with refused("is not prepared"):
        make_trainer(kind, data, tmp_path, validation=raw)
    trainer = make_trainer(kind, data, tmp_path)
    for given in (raw, {"test": raw}, records, raw.to_iterable_dataset()):
        with refused("tokenizer=..., seq_len=32).rows()"):
            trainer.evaluate(given)
    with refused("is not prepared"):
        trainer.predict(raw)

    test = prebake.prepare(raw, tmp_path / "test", tokenizer=written["tokenizer"], seq_len=32, workers=1)
    with refused("data.rows("):
        trainer.evaluate(test)
    expected = pytest.approx(loss_alone(trainer.model, documents).item(), abs=1e-4)
    assert trainer.evaluate(test.rows())["eval_loss"] == expected
    assert trainer.evaluate({"test": test.rows()})["eval_test_loss"] == expected
    assert trainer.evaluate(list(test.rows()))["eval_loss"] == expected  # one batch holds them all
