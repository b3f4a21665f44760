import pytest
import torch
import transformers

from prebake.torch import Loader
from tests.loading.made import Made, lengths, make

SIZES = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make(tmp_path_factory.mktemp("data"), Made([3 + size for size in lengths(14, 20)], prompt=2), seq_len=48)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
@torch.no_grad()
def test_packed_loss_equals_that_of_the_documents_alone(data, kind, attention, flatten):
    extra = {} if kind == "gpt2" else {"intermediate_size": 32, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **SIZES, **extra)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    losses = []
    for document in data.documents():
        tokens = torch.from_numpy(document.input_ids)
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses += each[document.loss_mask[1:]].tolist()
    expected = pytest.approx(sum(losses) / len(losses), rel=1e-5)

    rows = data.rows()
    [whole] = Loader(rows, len(rows), flatten=flatten)
    assert model(**whole).loss.item() == expected
    # More ranks than rows: some batches are all padding, and must add nothing.
    batches = [next(iter(Loader(rows, 8, 1, rank, 8, drop_last=False, flatten=flatten))) for rank in range(8)]
    assert batches[-1].tokens == 0
    assert sum(model(**b, num_items_in_batch=b.step_trained_tokens).loss.item() for b in batches) == expected


def test_the_flat_layout_is_that_of_transformers(data):
    rows = data.rows()
    [batch] = Loader(rows, len(rows), flatten=True)
    by_first = {int(document.input_ids[0]): document for document in data.documents()}
    features = [
        {
            "input_ids": d.input_ids.tolist(),
            "labels": [t if m else -100 for t, m in zip(d.input_ids.tolist(), d.loss_mask, strict=True)],
        }
        for d in (by_first[token] for token in batch["input_ids"][0].tolist() if token in by_first)
    ]
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)
    assert set(batch) == {*expected, "use_cache"}
    for key, value in expected.items():
        torch.testing.assert_close(batch[key], value)
