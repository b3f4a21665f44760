"""What a model's config says about packed rows: some models need more than positions that restart."""

from collections.abc import Mapping
from typing import Any

# Layers that carry a state along a row, and keys that only models with such layers have.
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")
_RECURRENT_KEYS = (
    *("conv_L_cache", "conv_kernel", "hybrid_override_pattern", "linear_attn_config", "linear_conv_kernel_dim"),
    "mamba_d_conv",
)


# Other models that take no notice of positions that restart, by the beginning of their type.
_WITHOUT_BOUNDARIES = ("bloom", "mpt", "inkling", "recurrent_gemma", "rwkv", "xlstm")


def needs_more_than_boundaries(config: Mapping[str, Any]) -> bool:
    """Whether packed documents would see each other in batches that were made without knowing this model."""
    ignores = str(config.get("model_type")).startswith(_WITHOUT_BOUNDARIES) or config.get("alibi") is True
    sparse = "index_topk" in _text_config(config)  # as DeepSeek-V3.2, which takes boundaries only in a single row
    return ignores or sparse or is_recurrent(config) or has_position_grids(config)


def is_recurrent(config: Mapping[str, Any]) -> bool:
    """Whether some layers are convolutions or recurrences, as in Qwen3.5, Granite 4 and LFM2."""
    text = _text_config(config)
    if isinstance(layers := text.get("layer_types") or text.get("layers_block_type"), list | tuple):
        return any(layer in _RECURRENT_LAYERS for layer in layers)
    return any(text.get(key) for key in _RECURRENT_KEYS)


def has_position_grids(config: Mapping[str, Any]) -> bool:
    """Whether positions have a time, a height and a width, as in Qwen2.5-VL."""
    ropes = (part.get(key) for part in (config, _text_config(config)) for key in ("rope_parameters", "rope_scaling"))
    named = str(config.get("model_type")).startswith(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"))  # with default sections
    return named or any(isinstance(rope, Mapping) and "mrope_section" in rope for rope in ropes)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, Mapping) else config
