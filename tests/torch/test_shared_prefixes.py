"""A model gets from rows that share prefixes what it gets from each document alone, or it is refused."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import prebake
from prebake.torch import Collator, Loader
from tests.loading.test_prefixes import tree_of_documents
from tests.torch import sharing
from tests.torch.sharing import FAMILIES, KINDS, check_like_documents_alone
from tests.torch.tiny_models import tiny

pytestmark = pytest.mark.usefixtures("threaded_workers")


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {kind: sharing.prepared(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.mark.parametrize(
    ("family", "kind"), [*(("llama", kind) for kind in KINDS[1:]), *((f, "chats") for f in FAMILIES)]
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_loss_and_gradients_equal_those_of_documents_alone(datasets, family, kind, attention):
    check_like_documents_alone(tiny(family, attn_implementation=attention, **FAMILIES[family]), datasets[kind])


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("flatten", [True, False])
def test_the_sides_of_pairs_are_summed_alike_in_every_layout(datasets, shared, flatten):
    model, data = tiny("qwen2", **FAMILIES["qwen2"]), datasets["pairs"]
    if shared:
        check_like_documents_alone(model, data, flatten=flatten, pad_to_multiple=48)
    rows = data.rows(share_prefixes=shared)
    [batch] = Loader(rows, len(rows), model=model, flatten=flatten, pad_to_multiple=48)
    torch.testing.assert_close(sharing.loss_of(model, batch), sharing.loss_alone(model, data))
    [arrays] = prebake.Batches(rows, len(rows), flatten=flatten)
    trained = arrays["labels"] != -100
    found = [arrays["labels"][trained & (arrays.sides == side)].tolist() for side in range(20)]
    pairs = {round(pair.margin, 3): pair for pair in data.documents()}
    sides = [getattr(pairs[round(m, 3)], side) for side in ("chosen", "rejected") for m in arrays.margin.tolist()]
    assert found == [side.input_ids[side.loss_mask].tolist() for side in sides]
    assert arrays.lengths.tolist() == batch.lengths.tolist() == [len(side.input_ids) for side in sides]


def test_a_pair_may_be_longer_than_a_row(datasets):
    data = datasets["pairs"]
    seq_len = max(len(side.input_ids) for pair in data.documents() for side in (pair.chosen, pair.rejected))
    batches = list(prebake.Batches(data.rows(seq_len=seq_len), 2, drop_last=False))
    assert 2 * seq_len in {batch["ends"].shape[1] for batch in batches}
    assert sum(len(batch.margin) for batch in batches) == 10


def ancestry(positions, window=None):
    seen, path = np.zeros((len(positions), len(positions)), bool), []
    for place, position in enumerate(positions):
        path[position:] = [place]
        seen[place, path[-window:] if window else path] = True
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_every_form_of_mask_shows_a_token_its_ancestors(tmp_path, seed):
    stem = (7,) * 150 * seed  # long enough for whole blocks to be seen
    labelled = [(ids, np.where(mask, ids, -100).tolist()) for ids, mask in tree_of_documents(seed, 80)]
    records = [{"input_ids": [*stem, *ids], "labels": [-100] * len(stem) + labels} for ids, labels in labelled]
    data = prebake.prepare(records, tmp_path, tokenizer=sharing.TOKENIZER, seq_len=700, workers=1)
    rows, window = data.rows(share_prefixes=True), (None, 300)[seed % 2]
    [arrays] = prebake.Batches(rows, len(rows))
    places, positions = np.arange(700), arrays["position_ids"].tolist()
    by_ends = (places <= places[:, None]) & (places[:, None] < arrays["ends"][:, None])
    assert (by_ends == np.stack(list(map(ancestry, positions)))).all()

    expected = torch.from_numpy(np.stack([ancestry(row, window) for row in positions]))
    models = (tiny("mistral", sliding_window=window, attn_implementation=name) for name in ("sdpa", "flex_attention"))
    collators = (Collator(rows, model=model, probe=False) for model in models)
    dense, blocks = (collate(rows[:]).to("cpu")["attention_mask"] for collate in collators)
    assert dense[:, 0].eq(0).equal(expected)
    exact = create_block_mask(lambda b, h, q, k: expected[b, q, k], len(rows), 1, 700, 700, "cpu")
    assert blocks.shape == exact.shape
    assert (blocks.to_dense() >= exact.to_dense()).all() and (window or blocks.to_dense().equal(exact.to_dense()))
    assert blocks.full_kv_num_blocks.equal(exact.full_kv_num_blocks)
    at = torch.arange(700)
    assert blocks.mask_mod(torch.arange(len(rows))[:, None, None], 0, at[:, None], at).equal(expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_the_loss_of_documents_alone(datasets):
    """On a CPU it has no backward pass."""
    model, rows = tiny("qwen2", attn_implementation="flex_attention", **FAMILIES["qwen2"]), datasets["chats"].rows()
    [batch] = Loader(rows, len(rows), model=model)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = sharing.loss_alone(tiny("qwen2", **FAMILIES["qwen2"]), datasets["chats"])
        torch.testing.assert_close(sharing.loss_of(model, batch), expected)


def test_a_batch_travels_without_its_mask_and_does_not_run_without(datasets):
    model, rows = tiny("llama"), datasets["chats"].rows()
    sent = pickle.dumps(pickle.loads(pickle.dumps(Collator(rows, model=model)))(rows[:2]))
    assert len(sent) < 2 * 200 * 200
    assert pickle.loads(sent).to("meta")["attention_mask"].shape == (2, 1, 200, 200)
    with pytest.raises(prebake.UsageError, match=r"batch\.to\(model\.device\)"):
        model(**pickle.loads(sent))


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("lfm2", {}, "recurrent"),
        ("llama4_text", {"attention_chunk_size": 64, "intermediate_size_mlp": 32, "head_dim": 16}, "chunk"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "local"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits=False"),
        ("bloom", {}, "failed on a small batch"),
        ("mpt", {}, "cannot attend"),
        ("llama", {"sliding_window": 100}, "other results than alone"),  # it takes no notice of that key
    ],
)
def test_a_model_that_cannot_is_refused(datasets, family, settings, words):
    with pytest.raises(prebake.UsageError, match=f"(?s){words}.*share_prefixes=False"):
        Loader(datasets["chats"].rows(), 1, model=tiny(family, **settings))


def test_flash_attention_and_no_model_are_refused_even_without_the_probe(datasets):
    rows, model = datasets["chats"].rows(), tiny("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    for given, words in ((model, "flex_attention"), (None, "Pass model=")):
        with pytest.raises(prebake.UsageError, match=words):
            Collator(rows, model=given, probe=False)


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("multiple", [7, 256])
def test_pad_to_multiple_adds_only_padding(data, flatten, multiple):
    rows, model = data.rows(), tiny("gpt2", n_positions=48).eval()
    options = {"flatten": flatten, "pad_to_multiple": multiple}
    [plain], [padded] = Loader(rows, len(rows), flatten=flatten), Loader(rows, len(rows), model=model, **options)
    width = plain["labels"].shape[1]
    assert padded["labels"].shape == (len(plain["labels"]), -(-width // multiple) * multiple)
    assert padded["cu_seq_lens_q"][:-1].tolist() == padded["position_ids"].flatten().eq(0).nonzero()[:, 0].tolist()
    torch.testing.assert_close(model(**padded).loss, model(**plain).loss)
    for other in (Collator(rows, **options)(rows[:]), next(iter(prebake.Batches(rows, len(rows), **options)))):
        assert all(other[key].tolist() == padded[key].tolist() for key in ("input_ids", "labels", "position_ids"))
        assert other.tokens == plain.tokens
