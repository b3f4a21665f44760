"""What the tests do with real trainers. It needs no pytest, so that it also runs on the older transformers.

python -m tests.hf.scenarios FOLDER one|two
"""

import itertools
import json
import logging
import math
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainerCallback

import prebake
from tests.ranks import exit_together
from tests.threaded import builders_on_threads, workers_on_threads

WORDS = 200
SEQ_LEN = 32
KINDS = {"Trainer": (Trainer, transformers.TrainingArguments), "SFTTrainer": (trl.SFTTrainer, trl.SFTConfig)}


def small_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["</s>", "<unk>", *(f"w{n}" for n in range(2, WORDS))])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>", pad_token="</s>")


def recipe(folder, count=60, **keys):
    """Prompts and completions, and for each its ids and labels."""
    rng = random.Random(count)
    pairs = [[[rng.randrange(2, WORDS) for _ in range(rng.randint(3, 7))] for _ in range(2)] for _ in range(count)]
    path = folder / f"pairs-{count}.jsonl"
    if not path.exists():
        texts = (["".join(f" w{number}" for number in half) for half in pair] for pair in pairs)
        path.write_text("".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in texts))
    documents = [([*a, *b, 0], [-100] * len(a) + [*b, 0]) for a, b in pairs]
    return {"tokenizer": small_tokenizer(), "seq_len": SEQ_LEN, "sources": [{"paths": [str(path)]}], **keys}, documents


def prepared(folder, count=60, **keys):
    return prebake.prepare(recipe(folder, count, **keys)[0], folder / f"data-{count}-{len(keys)}", workers=1)


def streamed(folder, cache, **keys):
    written, _ = recipe(folder, 300, unit_size=2000, shuffle_window=4000, **keys)
    return prebake.stream(written, folder / cache, workers=1)


def tiny_model(family="llama", attention="sdpa", **settings):
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "ffn_dim": 32, "word_embed_proj_dim": 16, "num_key_value_heads": 2, **settings}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def make_trainer(kind, data, folder, model=None, validation=None, allow_changes=False, balance=True, **settings):
    """`trainer.seen` collects the rows that the model is trained on, without their padding."""
    trainer_class, arguments = KINDS[kind]
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False}
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    args = arguments(str(folder / "run"), **{**quiet, **usual, "learning_rate": 1e-2, **settings})
    kwargs = prebake.hf.trainer_kwargs(data, args, validation=validation, allow_changes=allow_changes, balance=balance)
    trainer = trainer_class(model=model or tiny_model(), processing_class=small_tokenizer(), **kwargs)
    trainer.seen = []

    def note(module, inputs):
        if module.training:
            trainer.seen += filter(None, map(trimmed, inputs[0].tolist()))

    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    return trainer


def trimmed(ids):
    """Without the last end token, which is also the padding."""
    return list(itertools.dropwhile(lambda token: token == 0, ids[::-1]))[::-1]


def ids_of(rows):
    return [trimmed(row["input_ids"].tolist()) for row in rows]


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry and "train_loss" not in entry]


def loss_alone(model, documents):
    """The mean over trained tokens, with each document in a forward pass of its own."""
    total = 0
    for ids, labels in documents:
        logits = model.eval()(input_ids=torch.tensor([ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
    return total / sum(label != -100 for _, labels in documents for label in labels)


def same_weights(one, other, tolerance=0.0):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.allclose(a, b, rtol=0, atol=tolerance) for a, b in pairs)


@contextmanager
def refused(words):
    try:
        yield
    except prebake.UsageError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"not refused: {words}")


@contextmanager
def warnings_logged():
    messages = []
    with mock.patch.object(logging.getLogger("prebake"), "warning", messages.append):
        yield messages


def one_step_equals_documents_alone(folder, kind, rows=None, attention="sdpa", ranks=1):
    """All the data is one step, whose last batches are short or empty."""
    documents = recipe(folder)[1]
    rows = rows or prepared(folder).rows()
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "per_device_train_batch_size": 6}
    steps = math.ceil(len(rows) / 6 / ranks)
    trainer = make_trainer(
        kind, rows, folder, tiny_model("llama", attention), gradient_accumulation_steps=steps, **settings
    )
    trainer.train()

    reference = tiny_model()
    loss = loss_alone(reference, documents)
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    assert math.isclose(*logged(trainer, "loss"), loss.item(), abs_tol=1e-3)
    assert same_weights(trainer.model, reference, 1e-5)


def every_layout_trains_like_documents_alone(folder, kind):
    one_step_equals_documents_alone(folder, kind)
    one_step_equals_documents_alone(folder, kind, attention="eager")
    one_step_equals_documents_alone(folder, kind, prepared(folder).rows(packing="none"))
    # The others take the flat layout of flash attention too.
    with mock.patch("prebake.torch.models.uses_flash_attention", return_value=True):
        one_step_equals_documents_alone(folder, kind)


def shared_prefixes_train_like_documents_alone(folder, kind, ranks=1):
    """Also with a sliding window in some layers, which takes a mask for each kind, and with a DataLoader's worker."""
    rng = random.Random(0)
    stems = [[rng.randrange(2, WORDS) for _ in range(14)] for _ in range(3)]
    prompts = [[*rng.choice(stems)[: rng.randint(9, 14)], rng.randrange(2, WORDS)] for _ in range(30)]
    replies = [[*(rng.randrange(2, WORDS) for _ in range(rng.randint(1, 6))), 0] for _ in prompts]
    documents = [(a + b, [-100] * len(a) + b) for a, b in zip(prompts, replies, strict=True)]
    records = [{"input_ids": ids, "labels": labels} for ids, labels in documents]
    data = prebake.prepare(records, folder / "shared", tokenizer=small_tokenizer(), seq_len=SEQ_LEN, workers=1)
    rows = data.rows(share_prefixes=True)
    assert 2 < len(rows) < len(data.rows())
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    settings |= {"gradient_accumulation_steps": math.ceil(len(rows) / 2 / ranks)}
    mixed = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    for workers, (family, config) in enumerate({"llama": {}, "qwen2": mixed}.items()):
        model, reference = (tiny_model(family, **config) for _ in range(2))
        trainer = make_trainer(kind, rows, folder, model, rows, dataloader_num_workers=workers, **settings)
        loss = loss_alone(reference, documents)
        assert math.isclose(trainer.evaluate()["eval_loss"], loss.item(), abs_tol=1e-4)
        trainer.train()  # after an evaluation, which must not keep the ranks from averaging their gradients
        loss.backward()
        torch.optim.SGD(reference.parameters(), lr=1.0).step()
        assert same_weights(model, reference, 1e-5)
    with refused("output_router_logits=False"):
        make_trainer(kind, rows, folder, tiny_model("mixtral", output_router_logits=True))


def epochs_follow_the_order_and_are_shuffled_anew(folder, kind):
    data = prepared(folder)
    trainer = make_trainer(kind, data, folder, num_train_epochs=2, per_device_train_batch_size=4)
    trainer.train()
    count = len(data.rows())
    assert trainer.seen == ids_of(data.rows(epochs=2))
    assert trainer.seen[:count] != trainer.seen[count:]
    assert logged(trainer, "tokens_seen")[-1] == 2 * sum(len(ids) for ids, _ in recipe(folder)[1])
    assert all(0 < share < 1 for share in logged(trainer, "data_wait"))
    assert all(speed > 0 for speed in logged(trainer, "tokens_per_second"))


def resuming_is_exact(folder, kind):
    data = prepared(folder).rows(seq_len=SEQ_LEN + 2)  # a length that is not stored must be worked out
    count = len(data)
    steps = -(-count // 8)
    assert count % 8  # so the last step of an epoch is short
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 4, "save_strategy": "steps", "save_steps": 1}
    whole = make_trainer(kind, data, folder, **settings)
    whole.train()
    for step, position in ((1, 8), (steps, count), (steps + 1, count + 8)):
        resumed = make_trainer(kind, data, folder / "resumed", restore_callback_states_from_checkpoint=True, **settings)
        with mock.patch.object(prebake.Rows, "_read", autospec=True, side_effect=prebake.Rows._read) as read:
            resumed.train(str(folder / f"run/checkpoint-{step}"))
        assert [p for call in read.call_args_list for p in call.args[1]] == list(range(position, 2 * count))
        assert resumed.seen == whole.seen[position:]
        assert same_weights(resumed.model, whole.model)
        assert logged(resumed, "tokens_seen") == logged(whole, "tokens_seen")


def a_changed_run_reads_each_document_once(folder, kind):
    data, saving = prepared(folder), {"save_strategy": "steps", "save_steps": 1}
    first = make_trainer(kind, data, folder, max_steps=3, **saving)
    first.train()
    longer, larger = data.rows(seq_len=48), {"gradient_accumulation_steps": 2, **saving}
    with refused("allow_changes=True"):
        make_trainer(kind, longer, folder, max_steps=4, **larger).train(str(folder / "run/checkpoint-3"))
    second = make_trainer(kind, longer, folder, allow_changes=True, max_steps=4, **larger)
    second.train(str(folder / "run/checkpoint-3"))
    third = make_trainer(kind, longer, folder, **larger)
    third.train(str(folder / "run/checkpoint-4"))
    at_once = make_trainer(kind, longer, folder / "at-once", allow_changes=True, **larger)
    at_once.train(str(folder / "run/checkpoint-3"))
    assert at_once.seen == second.seen + third.seen

    rows = first.seen + second.seen + third.seen
    read = [(*ids, 0) for row in rows for ends, ids in itertools.groupby(row, lambda token: token == 0) if not ends]
    documents = sorted(tuple(ids) for ids, _ in recipe(folder)[1])
    assert sorted(read) == documents


def a_stream_resumes_on_an_empty_cache(folder, kind):
    settings = {"max_steps": 20, "per_device_train_batch_size": 5, "save_strategy": "steps", "save_steps": 18}
    settings |= {"dataloader_num_workers": 2 if kind == "Trainer" else 0}
    whole = make_trainer(kind, streamed(folder, "first"), folder, **settings)
    assert not list(folder.glob("first/**/*.safetensors"))
    whole.train()
    expected = streamed(folder, "first")[:100]
    assert whole.seen == ids_of(expected)
    assert logged(whole, "tokens_seen")[-1] == sum(len(row["input_ids"]) for row in expected)

    resumed = make_trainer(kind, streamed(folder, "second"), folder, **settings)
    resumed.train(str(folder / "run/checkpoint-18"))
    assert resumed.seen == whole.seen[90:]
    assert same_weights(resumed.model, whole.model)
    passed = streamed(folder, "first")._order.locate(np.arange(50))
    shards = {shard.path for layout, *_ in passed for shard in layout.shards}
    assert len(shards) > 1 and not any((folder / "second" / path).exists() for path in shards)


def evaluation_covers_the_held_out_documents(folder, kind):
    data = prepared(folder, validation=0.3)
    held_out = [document.input_ids.tolist() for document in data.documents(split="validation")]
    expected = loss_alone(tiny_model(), [document for document in recipe(folder)[1] if document[0] in held_out]).item()
    for given, size in ((data, 64), (data.rows(seed=5), 1), (data, 3), (data.rows(packing="none"), 5)):
        metrics = make_trainer(kind, given, folder, per_device_eval_batch_size=size, dataloader_drop_last=size == 5)
        assert math.isclose(metrics.evaluate()["eval_loss"], expected, abs_tol=1e-4)

    short = data.rows(seq_len=4, packing="concat", overlong="split")  # many of these rows hold a prompt alone
    trainer = make_trainer(kind, short, folder, per_device_eval_batch_size=1, logging_nan_inf_filter=False)
    assert math.isfinite(trainer.evaluate()["eval_loss"])


def a_model_that_leaks_is_refused(folder, kind):
    data = prepared(folder)
    for family in ("bloom", "opt") if transformers.__version__ < "5" else ("bloom",):
        with refused('packing="none"'):
            make_trainer(kind, data, folder, tiny_model(family, "eager")).train()
        trainer = make_trainer(kind, data.rows(packing="none"), folder, tiny_model(family, "eager"), max_steps=2)
        trainer.train()
        assert trainer.seen == ids_of(data.rows(packing="none")[:4])


def settings_that_would_break_rows_are_corrected(folder, kind):
    settings = {"accelerator_config": {"split_batches": True, "dispatch_batches": True, "even_batches": False}}
    if transformers.__version__ < "5":
        settings |= {"group_by_length": True, "include_tokens_per_second": True}
    else:
        settings |= {"train_sampling_strategy": "group_by_length", "dataloader_in_order": False}
    if kind == "SFTTrainer":
        settings |= {"packing": True, "padding_free": True, "assistant_only_loss": True}
    data = prepared(folder)
    with warnings_logged() as messages:
        make_trainer(kind, data, folder)
        assert messages == []
        trainer = make_trainer(kind, data, folder, **settings)
    assert {message.split()[1] for message in messages} == {*settings.pop("accelerator_config"), *settings}
    trainer.train()
    assert trainer.seen == ids_of(data.rows())


def a_length_that_the_rows_state_rules(folder, kind):
    data, unstated = prepared(folder, validation=0.3), {"num_train_epochs": KINDS[kind][1].num_train_epochs}
    by_epochs = ((data.rows(epochs=epochs), {"num_train_epochs": epochs}) for epochs in (1, 2))
    by_recipe = prepared(folder, validation=0.3, epochs=1).rows(), {"num_train_epochs": 1}
    for rows, agreeing in ((data.rows(num_rows=7), {"max_steps": 4}), *by_epochs, by_recipe):
        for settings in (unstated, agreeing):
            trainer = make_trainer(kind, rows, folder, eval_strategy="epoch", **settings)
            assert trainer.train().global_step == rows.info(2)["trainer_steps"]
            assert trainer.seen == ids_of(rows)
            assert len(logged(trainer, "eval_loss")) == rows.info()["settings"]["epochs"]
        for name, value in (("num_train_epochs", 3), ("num_train_epochs", 3.0), ("max_steps", 3)):
            with refused(name):
                make_trainer(kind, rows, folder, **{name: value}).train()


def data_seed_shuffles_the_rows(folder, kind):
    trainer = make_trainer(kind, prepared(folder), folder, data_seed=7)
    trainer.train()
    assert trainer.seen == ids_of(prepared(folder).rows(seed=7)) != ids_of(prepared(folder).rows())
    trainer = make_trainer(kind, streamed(folder, "cache"), folder, data_seed=7, max_steps=3)
    trainer.train()
    assert trainer.seen == ids_of(streamed(folder, "other", seed=7)[:6])


def padding_changes_no_loss_and_no_count(folder, kind):
    """A mixture of experts takes the same step on rows of any length, also with batches that are all padding."""
    documents, models = recipe(folder, 4)[1], []
    settings = {"optim": "sgd", "per_device_train_batch_size": 4, "include_num_input_tokens_seen": True}
    for seq_len, accumulation in ((32, 2), (256, 2), (256, 1)):
        models.append(tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0))
        rows = prepared(folder, 4).rows(seq_len=seq_len)
        trainer = make_trainer(
            kind, rows, folder, models[-1], rows, gradient_accumulation_steps=accumulation, **settings
        )
        expected = loss_alone(models[-1], documents).item()
        assert math.isclose(trainer.evaluate()["eval_loss"], expected, abs_tol=1e-4)
        trainer.train()
        counts = [*logged(trainer, "num_tokens"), trainer.state.num_input_tokens_seen]
        assert set(counts) == {sum(len(ids) for ids, _ in documents)}
    assert same_weights(models[0], models[1], 1e-5)
    assert kind == "SFTTrainer" or same_weights(models[1], models[2], 1e-5)  # TRL divides by the accumulation


def reporters_get_the_figures(folder, kind):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    reported = []
    with mock.patch("transformers.trainer.get_reporting_integration_callbacks", return_value=[Reporter]):
        make_trainer(kind, prepared(folder), folder, max_steps=1).train()
    assert {"tokens_seen", "tokens_per_second", "data_wait"} < reported[0].keys()


def two_ranks(folder, kind):
    def of_all_ranks(value):
        torch.distributed.all_gather_object(values := [None, None], value)
        return values

    rows, size = prepared(folder, 70, validation=0.1).rows(num_rows=13), 3  # a last step of one row
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    settings |= {"accelerator_config": {"split_batches": True}, "save_strategy": "steps", "save_steps": 1}
    whole = make_trainer(kind, rows, folder, **settings)
    whole.train()
    for rank, seen in enumerate(of_all_ranks(whole.seen)):
        batches = prebake.Batches(rows, 4 * size, size, rank, 2, drop_last=False)
        assert seen == [ids for batch in batches for row in batch["input_ids"].tolist() if (ids := trimmed(row))]
    unbalanced = make_trainer(kind, rows, folder, balance=False, **settings)
    unbalanced.train()
    for rank, seen in enumerate(of_all_ranks(unbalanced.seen)):
        assert seen == [ids for position, ids in enumerate(ids_of(rows)) if position // size % 2 == rank]
    assert unbalanced.seen != whole.seen
    assert logged(whole, "tokens_seen")[-1] == sum(len(row["input_ids"]) for row in rows)
    assert all(map(math.isfinite, logged(whole, "loss") + logged(whole, "eval_loss")))
    assert all(parameter.isfinite().all() for parameter in whole.model.parameters())

    one_step_equals_documents_alone(folder, kind, ranks=2)
    shared_prefixes_train_like_documents_alone(folder, kind, ranks=2)
    evaluation_covers_the_held_out_documents(folder, kind)

    settings = {"max_steps": 12, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 10}
    whole = make_trainer(kind, streamed(folder, f"{kind}-first"), folder, **settings)
    whole.train()
    torch.distributed.barrier()
    resumed = make_trainer(kind, streamed(folder, f"{kind}-second"), folder / "resumed", **settings)
    resumed.train(str(folder / "run/checkpoint-10"))
    assert resumed.seen == whole.seen[40:]
    assert same_weights(resumed.model, whole.model, 1e-6)
    expected = ids_of(streamed(folder, f"{kind}-first")[:96])
    assert sorted(itertools.chain(*of_all_ranks(whole.seen))) == sorted(expected)


ON_ONE_RANK = [
    shared_prefixes_train_like_documents_alone,
    every_layout_trains_like_documents_alone,
    epochs_follow_the_order_and_are_shuffled_anew,
    resuming_is_exact,
    a_changed_run_reads_each_document_once,
    a_stream_resumes_on_an_empty_cache,
    evaluation_covers_the_held_out_documents,
    a_model_that_leaks_is_refused,
    settings_that_would_break_rows_are_corrected,
    a_length_that_the_rows_state_rules,
    data_seed_shuffles_the_rows,
    padding_changes_no_loss_and_no_count,
    reporters_get_the_figures,
]

if __name__ == "__main__":
    root = Path(sys.argv[1])
    # On several CPU ranks transformers 4 loads its optimizer onto "cpu:0", a name that torch.load does not know.
    torch.serialization.register_package(99, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    for kind in KINDS:
        if sys.argv[2] == "two":
            two_ranks(root, kind)
            continue
        for scenario in ON_ONE_RANK:
            (folder := root / kind / scenario.__name__).mkdir(parents=True)
            with workers_on_threads(), builders_on_threads():
                scenario(folder, kind)
    if sys.argv[2] == "two":
        exit_together()
