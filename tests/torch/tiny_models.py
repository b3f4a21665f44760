"""Tiny random models, and their loss on documents that are run alone."""

import pytest
import torch
import transformers

SIZES = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
HYBRIDS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "num_local_experts": 0,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tiny(family, **settings):
    torch.manual_seed(0)
    if family != "qwen2_5_vl":
        config = transformers.AutoConfig.for_model(family, **SIZES | HYBRIDS.get(family, {}) | settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    text = {**SIZES, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def loss_alone(model, data):
    losses = []
    for document in data.documents():
        tokens = torch.from_numpy(document.input_ids)
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses += each[document.loss_mask[1:]].tolist()
    return pytest.approx(sum(losses) / len(losses), rel=1e-5)
