"""Ids and losses against transformers' own processors and models."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor

import prebake
from prebake.tokenizer.processor import shared_processor
from prebake.tokenizer.spec import load_tokenizer
from tests.images import families
from tests.images.drawing import draw
from tests.images.families import FAMILIES, SMOLVLM, image_chats, through_processor, trained_text
from tests.support import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_workers")]


@pytest.fixture(scope="module", params=[*FAMILIES, "llava-next"])
def prepared(request, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp("chats")
    records = image_chats(folder, 12)
    tokenizer = families.save_processor(family, folder / "model")
    chats = write_jsonl(folder / "chats.jsonl", records)
    data = prebake.prepare(chats, folder / "out", tokenizer=tokenizer, workers=1, seq_len=640)
    return family, data, [through_processor(families.processor(family), record, folder) for record in records], records


def summed_loss(model, inputs, labels):
    logits = model(**{key: value for key, value in inputs.items() if key != "labels"}).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def loss_alone(model, data, references):
    labels = (torch.from_numpy(np.where(d.loss_mask, d.input_ids, -100))[None] for d in data.documents())
    return sum(summed_loss(model, inputs, one) for inputs, one in zip(references, labels, strict=True))


def test_the_ids_are_the_processors_and_only_replies_are_trained(prepared):
    family, data, references, records = prepared
    real = families.processor(family)
    for document, reference, record in zip(data.documents(), references, records, strict=True):
        assert document.input_ids.tolist() == reference["input_ids"][0].tolist()
        replies = [m["content"][0]["text"] for m in record["messages"] if m["role"] == "assistant"]
        ends = trained_text(real, document).split(real.tokenizer.eos_token)
        assert [text.strip() for text in ends] == [*replies, ""]
        assert len(document.images) == len(record["images"])


@pytest.mark.parametrize(
    "row_settings, options", [({}, {}), ({}, {"flatten": True, "prefetch": 0}), ({"packing": "none"}, {})]
)
@torch.no_grad()
def test_the_loss_on_rows_is_that_of_the_chats_alone(prepared, row_settings, options):
    family, data, references, _ = prepared
    model, rows = families.model(family).eval(), data.rows(**row_settings)
    assert (len(rows) < len(references)) == (not row_settings)
    loader = prebake.torch.Loader(rows, 2, drop_last=False, model=model, **options)
    packed = sum(summed_loss(model, batch, batch["labels"]) for batch in loader)
    assert packed.item() == pytest.approx(loss_alone(model, data, references).item(), rel=2e-6)


@torch.no_grad()
def test_a_collator_needs_no_model_and_survives_pickling(prepared):
    family, data, references, _ = prepared
    model, rows = families.model(family).eval(), data.rows()
    batch = pickle.loads(pickle.dumps(prebake.torch.Collator(rows)))(rows[:])
    expected = loss_alone(model, data, references).item()
    assert summed_loss(model, batch, batch["labels"]).item() == pytest.approx(expected, rel=2e-6)
    assert batch.tokens == data.info()["tokens"]


def test_a_batch_without_an_image_reaches_every_weight_that_one_with_an_image_does(prepared):
    family, data, *_ = prepared
    rows, reached = data.rows(packing="none", shuffle=False, seq_len=len(data.documents()[0]), overlong="cut"), []
    assert not rows[0]["images"]  # and the row is full, so the blank image has to go beyond its end
    for some, row in ((rows, rows[0]), (data.rows(), next(row for row in data.rows() if row["images"]))):
        model = families.model(family)
        model(**prebake.torch.Collator(some, model=model)([row])).loss.backward()
        reached.append({name for name, weight in model.named_parameters() if weight.grad is not None})
    assert reached[0] == reached[1]
    assert any("vis" in name for name in reached[0])


def test_a_model_that_leaks_is_refused(prepared):
    family, data, *_ = prepared
    model = families.model(family)
    model.register_forward_pre_hook(lambda _, args, given: (args, given | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(prebake.UsageError, match="packed documents apart"):
        prebake.torch.Loader(data.rows(), 2, model=model)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_for_any_size_is_what_the_processor_writes_for_such_an_image(family):
    real = families.processor(family)
    ours = shared_processor(load_tokenizer(real))

    @settings(max_examples=60)
    @given(st.integers(4, 400), st.integers(4, 400))
    def check(width, height):
        output = real(text=real.image_token, images=[draw(width, height)], return_text_replacement_offsets=True)
        assert ours.text_for(width, height) == output["text_replacement_offsets"][0][0]["replacement"]

    check()


@pytest.mark.parametrize(
    "family, given_args, call",
    [
        ("qwen2.5", {"max_pixels": 2000}, {"size": {"shortest_edge": 1024, "longest_edge": 2000}}),
        ("smolvlm", {"do_image_splitting": False}, None),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}, None),
    ],
)
@torch.no_grad()
def test_the_recipe_gives_the_processors_settings(family, given_args, call, tmp_path):
    records, real = image_chats(tmp_path, 6), families.processor(family)
    chats, tokenizer = write_jsonl(tmp_path / "chats.jsonl", records), families.save_processor(family, tmp_path / "m")
    before = prebake.prepare(chats, tmp_path / "out", tokenizer=tokenizer, workers=1).info()["image_tokens"]
    data = prebake.prepare(chats, tmp_path / "out", tokenizer=tokenizer, workers=1, processor_args=given_args)
    assert data.info()["image_tokens"] != before
    references = [through_processor(real, one, tmp_path, processor_kwargs=dict(call or given_args)) for one in records]
    assert [d.input_ids.tolist() for d in data.documents()] == [r["input_ids"][0].tolist() for r in references]
    model = families.model(family).eval()
    [batch] = prebake.torch.Loader(data.rows(), 8, drop_last=False, model=model)
    expected = loss_alone(model, data, references).item()
    assert summed_loss(model, batch, batch["labels"]).item() == pytest.approx(expected, rel=2e-6)


def test_the_real_smolvlm_by_its_name(tmp_path):
    records, real = image_chats(tmp_path, 4), AutoProcessor.from_pretrained(SMOLVLM)
    chats = write_jsonl(tmp_path / "chats.jsonl", records)
    smaller = {"size": {"longest_edge": 1024}}
    data = prebake.prepare(chats, tmp_path / "out", tokenizer=SMOLVLM, workers=1, processor_args=smaller)
    references = [through_processor(real, one, tmp_path, processor_kwargs=dict(smaller)) for one in records]
    assert [d.input_ids.tolist() for d in data.documents()] == [r["input_ids"][0].tolist() for r in references]
    rows = data.rows(packing="none", shuffle=False)
    assert torch.equal(prebake.torch.Collator(rows)([rows[2]])["pixel_values"], references[2]["pixel_values"])

    data.save_tokenizer(tmp_path / "served")
    served = through_processor(AutoProcessor.from_pretrained(tmp_path / "served"), records[2], tmp_path)
    assert served["input_ids"].tolist() == references[2]["input_ids"].tolist()


def test_a_processor_object_decides_where_it_departs_from_its_tokenizer_file(prepare, tmp_path):
    records, real = image_chats(tmp_path, 2)[1:], AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    records[0]["messages"][1]["content"][0]["text"] = "a  1"
    theirs = through_processor(real, records[0], tmp_path)["input_ids"][0].tolist()
    assert prepare(records, tokenizer=real).documents()[0].input_ids.tolist() == theirs

    data = prepare(records, tokenizer=SMOLVLM, processor_args={"do_image_splitting": False})
    data.save_tokenizer(tmp_path / "served")
    served = through_processor(AutoProcessor.from_pretrained(tmp_path / "served"), records[0], tmp_path)
    assert data.documents()[0].input_ids.tolist() == served["input_ids"][0].tolist()
