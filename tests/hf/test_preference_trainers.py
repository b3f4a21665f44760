"""DPOTrainer, KTOTrainer and RewardTrainer give the same loss on prebake's rows as on their own preparation."""

import json

import datasets
import peft
import pytest
import trl

import prebake
from tests.forks import output_of
from tests.hf.preference_scenarios import (
    TRAINERS,
    TWO_STEPS,
    build,
    config,
    losses,
    model,
    ours,
    records,
    shared_step,
    tokenizer,
    two_epochs,
    weights,
    write,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_builders")]


def prepared(path, listed, **settings):
    return prebake.prepare(
        [write(path.with_suffix(".jsonl"), listed)], path, tokenizer=tokenizer(), workers=1, **settings
    )


@pytest.mark.parametrize("chats", [True, False], ids=["chats", "texts"])
@pytest.mark.parametrize(("name", "precompute"), [("dpo", 0), ("dpo", 1), ("kto", 0), ("kto", 1), ("reward", 0)])
def test_the_loss_equals_that_of_trls_own_preparation(tmp_path, monkeypatch, name, precompute, chats):
    train, held_out = records(name, 12, chats), records(name, 5, chats)
    rows = prepared(tmp_path / "train", train).rows()
    validation = prepared(tmp_path / "held-out", held_out).rows(shuffle=False)
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "eval_strategy": "steps"}
    settings |= {"precompute_ref_log_probs": True} if precompute else {}
    got = losses(ours(name, rows, tmp_path / "ours", validation, **settings))

    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)  # KTOTrainer would choose its own order
    in_order = datasets.Dataset.from_list([train[rows.origins(index)[0].line - 1] for index in range(len(rows))])
    args = config(name, tmp_path / "theirs", train_sampling_strategy="sequential", **settings)
    theirs = build(
        TRAINERS[name][0], name, args=args, train_dataset=in_order, eval_dataset=datasets.Dataset.from_list(held_out)
    )
    assert len(set(got)) == 4
    assert got == pytest.approx(losses(theirs), rel=1e-5)


def step_of_trl(folder, **settings):
    pairs, sizes = datasets.Dataset.from_list(records("dpo", 13)), ("train", "eval")
    args = config("dpo", folder, **{f"per_device_{each}_batch_size": 13 for each in sizes}, **TWO_STEPS, **settings)
    trainer = build(trl.DPOTrainer, "dpo", args=args, train_dataset=pairs, eval_dataset=pairs)
    return losses(trainer) + weights(trainer)


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("settings", [{}, {"loss_type": ["ipo", "hinge"], "loss_weights": [0.01, 1], "ld_alpha": 0.5}])
def test_shared_prefixes_give_the_losses_and_weights_of_trls_own(tmp_path, precompute, settings):
    prepared(tmp_path / "dpo", records("dpo", 13))
    layout = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} if settings else {}
    got = shared_step(tmp_path, precompute_ref_log_probs=precompute, **layout, **settings)
    assert got == pytest.approx(step_of_trl(tmp_path, **settings), abs=1e-4)


def test_a_reward_model_refuses_shared_prefixes(tmp_path):
    data = prepared(tmp_path / "data", records("dpo", 4), share_prefixes=True)
    with pytest.raises(prebake.UsageError, match="share_prefixes=False"):
        ours("reward", data, tmp_path)


def test_two_ranks_equal_one_and_resume_exactly(tmp_path):
    for name in TRAINERS:
        prepared(tmp_path / name, records(name, 13))
    output_of("-m", "tests.hf.preference_scenarios", tmp_path, ranks=2, ACCELERATE_TORCH_DEVICE="cpu")

    on_two = json.loads((tmp_path / "losses.json").read_text())
    for name in ("dpo", "reward"):  # KTO pairs each example with a neighbour in its rank's batch
        on_one = two_epochs(name, tmp_path, "one", per_device_train_batch_size=4)
        assert on_two[name] == pytest.approx(on_one, rel=1e-3)
    assert on_two["shared"] == [pytest.approx(step_of_trl(tmp_path), abs=1e-4)] * 2
    precomputed, live = (two_epochs("kto", tmp_path, flag, precompute_ref_log_probs=flag) for flag in (True, False))
    assert precomputed == pytest.approx(live, rel=1e-4)


def test_a_stream_trains_with_precomputed_references(tmp_path):
    path = write(tmp_path / "pairs.jsonl", records("dpo", 40))
    rows = prebake.stream([path], tmp_path / "cache", tokenizer=tokenizer(), workers=1, num_rows=16)
    runs = [
        losses(ours("dpo", rows, tmp_path / "run", max_steps=8, precompute_ref_log_probs=on)) for on in (True, False)
    ]
    assert len(runs[0]) == 8
    assert runs[0] == pytest.approx(runs[1], rel=1e-4)


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_the_evaluation_loss_is_the_mean_over_examples(tmp_path, name):
    data = prepared(tmp_path / "data", records(name, 7))
    settings = [{"per_device_eval_batch_size": size, "dataloader_drop_last": size == 4} for size in (1, 3, 4, 8)]
    found = [ours(name, data, tmp_path, data.rows(), **each).evaluate()["eval_loss"] for each in settings]
    assert found == pytest.approx(found[:1] * 4, rel=1e-5)


@pytest.mark.parametrize("name", ["dpo", "kto", "reward"])
def test_evaluate_takes_rows_and_tells_raw_data_to_be_prepared(tmp_path, name):
    data, test = prepared(tmp_path / "data", records(name, 7)), prepared(tmp_path / "test", records(name, 4)).rows()
    trainer = ours(name, data, tmp_path, test)
    with pytest.raises(prebake.UsageError, match="is not prepared"):
        trainer.evaluate(datasets.Dataset.from_list(records(name, 4)))
    assert trainer.evaluate(test)["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])


def test_a_changed_run_ends_with_a_whole_step(tmp_path):
    data = prepared(tmp_path / "data", records("dpo", 12))
    ours("dpo", data, tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    trainer = ours("dpo", data, tmp_path, allow_changes=True, gradient_accumulation_steps=2)
    assert trainer.train(str(tmp_path / "checkpoint-1")).global_step == 4


def test_only_the_rows_of_the_run_get_reference_scores(tmp_path):
    rows = prepared(tmp_path / "data", records("dpo", 12)).rows(num_rows=4)
    settings = {"precompute_ref_log_probs": True, "num_train_epochs": trl.DPOConfig.num_train_epochs}
    assert len(ours("dpo", rows, tmp_path, **settings).data_collator._references) == 4


def test_the_wrong_trainer_is_refused(tmp_path):
    data = prepared(tmp_path / "pairs", records("dpo", 4))
    for args, words in (
        (config("kto", tmp_path), "DPOConfig or a RewardConfig"),
        (trl.SFTConfig(tmp_path, use_cpu=True, bf16=False), "--completion"),
    ):
        with pytest.raises(prebake.UsageError, match=words):
            prebake.hf.trainer_kwargs(data, args)
    with pytest.raises(prebake.UsageError, match=r"prebake\.hf\.adapt"):
        build(trl.DPOTrainer, "dpo", **prebake.hf.trainer_kwargs(data, config("dpo", tmp_path)))


@pytest.mark.parametrize("precompute", [False, True])
def test_lora_needs_no_reference_model(tmp_path, precompute):
    train = records("dpo", 6)
    rows, settings = prepared(tmp_path / "train", train).rows(shuffle=False), {"precompute_ref_log_probs": precompute}
    kwargs = prebake.hf.trainer_kwargs(rows, config("dpo", tmp_path / "ours", **settings))
    args = config("dpo", tmp_path / "theirs", train_sampling_strategy="sequential", **settings)
    runs = [
        losses(trainer(model("dpo"), processing_class=tokenizer(), peft_config=peft.LoraConfig(), **given))
        for trainer, given in (
            (prebake.hf.adapt(trl.DPOTrainer), kwargs),
            (trl.DPOTrainer, {"args": args, "train_dataset": datasets.Dataset.from_list(train)}),
        )
    ]
    assert len(set(runs[0])) == 3
    assert runs[0] == pytest.approx(runs[1], rel=1e-5)


@pytest.mark.parametrize("precompute", [False, True])
def test_lora_is_its_own_reference_with_shared_prefixes(tmp_path, precompute):
    data, runs = prepared(tmp_path / "data", records("dpo", 6)), []
    for rows in (data.rows(), data.rows(share_prefixes=True, seq_len=200)):
        settings = {"per_device_train_batch_size": len(rows), "precompute_ref_log_probs": precompute}
        kwargs = prebake.hf.trainer_kwargs(rows, config("dpo", tmp_path, num_train_epochs=3, **settings))
        adapted = prebake.hf.adapt(trl.DPOTrainer)
        runs.append(
            losses(adapted(model("dpo"), processing_class=tokenizer(), peft_config=peft.LoraConfig(), **kwargs))
        )
    assert len(set(runs[0])) == 3
    assert runs[0] == pytest.approx(runs[1], abs=1e-4)
