"""Models that need more than restarting positions, and the probe that tells."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import prebake
from prebake.torch import Collator, Loader
from tests.support import write_jsonl
from tests.torch.tiny_models import HYBRIDS, loss_alone, tiny

pytestmark = pytest.mark.usefixtures("threaded_workers")


def test_a_vision_language_model_is_exact_only_with_its_own_positions(data):
    model, rows = tiny("qwen2_5_vl").eval(), data.rows()
    [plain], [fitted] = Loader(rows, len(rows)), Loader(rows, len(rows), model=model)
    assert model(**fitted).loss.item() == loss_alone(model, data) != model(**plain).loss.item()
    assert model(**Collator(rows, model=model)(list(rows))).loss.item() == loss_alone(model, data)


@pytest.mark.slow
def test_the_trainer_sends_those_positions_too(data, tmp_path):
    model, rows = tiny("qwen2_5_vl"), data.rows()
    expected = loss_alone(model.eval(), data)
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=len(rows), max_steps=1, use_cpu=True)
    assert transformers.Trainer(model, **prebake.hf.trainer_kwargs(data, args)).train().training_loss == expected


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_gets_its_fields_and_is_refused_without_its_kernels(data, family):
    model, rows = tiny(family), data.rows()
    with pytest.raises(prebake.UsageError, match=r'(?s)packed documents apart.*packing="none"'):
        Loader(rows, len(rows), model=model)
    [batch] = Loader(rows, len(rows), model=model, probe=False)
    documents = batch["input_ids"][0].split([size for row in rows for size in row["seq_lengths"]])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = collate([{"input_ids": ids.tolist()} for ids in documents])
    for key in expected.keys() - {"labels"}:
        torch.testing.assert_close(batch[key], expected[key])

    unpacked = data.rows(packing="none")
    [batch] = Loader(unpacked, len(unpacked), model=model)
    assert model.eval()(**batch).loss.item() == loss_alone(model, data)


def test_a_granite_4_without_recurrent_layers_takes_plain_batches(data):
    model, rows = tiny("granitemoehybrid", layer_types=["attention"] * 2).eval(), data.rows()
    [batch] = Loader(rows, len(rows), model=model)
    assert "seq_idx" not in batch and model(**batch).loss.item() == loss_alone(model, data)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"packing": "concat", "attend_across": True}, {"packing": "concat", "stride": 9}]
)
def test_shifted_labels_are_those_that_transformers_computes(data, flatten, settings):
    rows = data.rows(**settings)
    [plain], [shifted] = (Loader(rows, len(rows), flatten=flatten, shift_labels=shift) for shift in (False, True))
    logits = torch.randn(*plain["labels"].shape, 400, generator=torch.Generator().manual_seed(0))
    expected = transformers.loss.loss_utils.ForCausalLMLoss(logits, plain["labels"], 400)
    torch.testing.assert_close(torch.nn.functional.cross_entropy(logits.mT, shifted["labels"]), expected)
    assert (shifted["labels"] != -100).sum() == shifted.trained_tokens == plain.trained_tokens
    assert Collator(rows, flatten=flatten, shift_labels=True)(list(rows))["labels"].equal(shifted["labels"])


@pytest.mark.parametrize("family", [*HYBRIDS, "qwen2_5_vl", "bloom", "llama"])
def test_without_the_model_its_config_beside_the_tokenizer_refuses_packed_rows(tmp_path, family):
    Tokenizer(WordLevel({"a": 0, "</s>": 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    tiny(family).config.save_pretrained(tmp_path)
    notes = write_jsonl(tmp_path / "notes.jsonl", ["a"] * 4)
    data = prebake.prepare(notes, tmp_path / "out", tokenizer=str(tmp_path), end_token="</s>", workers=1)
    assert len(Loader(data.rows(packing="none"), 1)) and len(Loader(data.rows(), 1, probe=False))
    for make in (lambda rows: Loader(rows, 1), Collator):
        with nullcontext() if family == "llama" else pytest.raises(prebake.UsageError, match="Pass model="):
            make(prebake.open(tmp_path / "out").rows())
