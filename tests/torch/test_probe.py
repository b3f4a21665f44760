"""Batches under flash attention, and the probe: what it proves, and that it leaves no trace."""

import copy

import pytest
import torch
import transformers.modeling_flash_attention_utils as flash
from torch.nn.functional import scaled_dot_product_attention

import prebake
from prebake.torch import Collator, Loader
from tests.torch.tiny_models import loss_alone, tiny


@pytest.fixture
def with_flash(monkeypatch):
    """Sends a model down transformers' own path for flash attention, with the two kernels done by sdpa."""

    def rows(q, k, v, causal=False, softmax_scale=None, dropout_p=0.0):
        if only_16_bits and q.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        heads_first = (part.transpose(1, 2) for part in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale).transpose(1, 2)

    def segments(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None):
        sizes = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and max(sizes) <= max_seqlen_q
        pieces = zip(*(part[None].split(sizes, 1) for part in (q, k, v)), strict=True)
        return torch.cat([rows(*piece, causal, softmax_scale)[0] for piece in pieces])

    def switch(model, strict=False):
        only_16_bits[:] = [True] * strict
        model.config._attn_implementation_internal = "flash_attention_2"
        return model

    only_16_bits = []
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (rows, segments, None, None, None))
    monkeypatch.setattr(flash, "_loaded_implementation", None, raising=False)
    return switch


class Wrapped(torch.nn.Module):
    """A wrapper with a config of its own, which may change the call or its result."""

    def __init__(self, model, call=lambda model, batch: model(**batch)):
        super().__init__()
        self.config, self.inner, self.call = {"zero_optimization": {}}, model, call

    def forward(self, **batch):
        return self.call(self.inner, batch)


@pytest.mark.parametrize("given", [None, "model", "wrapped"])
def test_several_packed_rows_are_exact_under_flash_attention(data, with_flash, given):
    model, rows = tiny("llama").eval(), data.rows()
    expected = loss_alone(model, data)
    with_flash(model)
    known = {"model": model, "wrapped": Wrapped(model)}.get(given)
    for batch in (*Loader(rows, len(rows), model=known), Collator(rows, model=known)(list(rows))):
        assert batch["input_ids"].shape == ((1, batch.tokens) if given else (len(rows), 48))
        assert model(**batch).loss.item() == expected


def test_a_wrapper_hides_no_positions(data):
    model, rows = tiny("qwen2_5_vl").eval(), data.rows()
    [batch] = Loader(rows, len(rows), model=Wrapped(model))
    assert model(**batch).loss.item() == loss_alone(model, data)


def test_a_model_that_runs_only_under_autocast_is_probed_under_it(data, with_flash):
    assert len(Loader(data.rows(), 2, model=with_flash(tiny("llama"), strict=True)))


def only_in_one_row(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "position_ids" or len(value) == 1})


def without_logits(model, batch):
    return {"loss": model(**batch).loss, "logits": torch.empty(0)}


@pytest.mark.parametrize("call", [only_in_one_row, without_logits])
def test_models_like_those_of_unsloth_get_batches_that_are_exact(data, call):
    model, rows = tiny("llama").eval(), data.rows()
    [batch] = Loader(rows, len(rows), model=Wrapped(model, call))
    assert call(model, batch)["loss"].item() == loss_alone(model, data)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny("llama").eval()

    def forward(self, input_ids, position_ids, use_cache, labels=None):
        return self.inner(input_ids, position_ids=position_ids, use_cache=use_cache, labels=labels)


def test_a_model_that_takes_no_boundaries_gets_none_under_any_wrapper(data):
    model, rows = Plain(), data.rows()
    for wrapped, probe in ((model, False), (torch.compile(model, backend="eager"), False), (Wrapped(model), True)):
        [batch] = Loader(rows, len(rows), model=wrapped, probe=probe)
        assert model(**batch).loss.item() == loss_alone(model.inner, data)


def stretching(model, batch):
    return model(**batch | {"input_ids": batch["input_ids"].roll(1, 1)})


def scaled_by_length(model, batch):
    return model(**batch).logits * batch["input_ids"].shape[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, batch: model(**batch, attention_mask=torch.ones_like(batch["input_ids"])), "does not keep"),
        (lambda model, batch: without_logits(model, batch | {"use_cache": True}), "does not keep"),
        (stretching, "does not keep"),
        (scaled_by_length, "than alone"),
        (lambda model, batch: model(**batch).logits * 0, "nothing shows"),
        (lambda model, batch: model(**batch).logits * torch.nan, "nothing shows"),
        (lambda model, batch: model.lm_head(model.model.embed_tokens(batch["input_ids"])), "nothing shows"),
        (lambda model, batch: {}, "neither logits nor a loss"),
        (lambda model, batch: model(batch, wrong=1), "probe=False"),
    ],
)
def test_no_model_passes_without_proof(data, call, words, dtype):
    model = Wrapped(tiny("llama").to(dtype), call)
    with pytest.raises(prebake.UsageError, match=words):
        Loader(data.rows(), 2, model=model)
    assert len(Loader(data.rows(), 2, model=model, probe=False))


def test_the_probe_leaves_no_trace(data):
    def counting(model, batch):
        model.calls += 1 + torch.rand(())
        return model(**batch)

    inner, graphs = tiny("llama").train(), []
    inner.lm_head.eval()
    inner.register_buffer("calls", torch.zeros(()))
    model = torch.compile(Wrapped(inner, counting), backend=lambda graph, inputs: graphs.append(graph) or graph)
    before, random = copy.deepcopy(inner.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        batch = next(iter(Loader(data.rows(), 2, model=model)))
        assert not graphs and inner.training and not inner.lm_head.training and random.equal(torch.get_rng_state())
        torch.testing.assert_close(inner.state_dict(), before)
        inner(**batch).loss.backward()
    assert all(parameter.grad is not None for parameter in inner.parameters())


@pytest.mark.slow
def test_boundaries_make_no_new_graphs(data):
    graphs = []
    model = torch.compile(tiny("llama"), backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts = []
    for batch in Loader(data.rows(), 1):
        model(**batch)
        counts.append(len(graphs))
    assert len(counts) > 2 and set(counts) == {counts[0]}


def test_padding_is_kept_out_of_a_routers_loss(data):
    model = tiny("mixtral", output_router_logits=True).eval()
    losses = []
    for rows in (data.rows(), data.rows(seq_len=512), data.rows(packing="none")):
        [batch] = Loader(rows, len(rows), model=model)
        losses.append(model(**batch).aux_loss.item())
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-5)


def test_a_router_beside_layers_that_leak_takes_unpacked_rows_one_at_a_time(data):
    model = tiny("granitemoehybrid", num_local_experts=2, num_experts_per_tok=1, output_router_logits=True)
    rows = data.rows(packing="none")
    with pytest.raises(prebake.UsageError, match="micro_batch_size=1"):
        Loader(rows, 2, model=model)
    batch = next(iter(Loader(rows, 2, 1, model=model)))
    assert batch["input_ids"].tolist() == [rows[0]["input_ids"].tolist()] and model(**batch).loss.isfinite()
