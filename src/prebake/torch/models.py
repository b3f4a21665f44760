"""The batches that a model needs in order to keep packed documents apart."""

import logging
from dataclasses import replace
from typing import Any

import torch

from prebake.errors import UsageError
from prebake.recipe.schema import RowSettings
from prebake.rows.order import RowOrder, judged_kind
from prebake.rows.warnings import show_once
from prebake.tokenizer.models import has_position_grids, is_recurrent
from prebake.torch.batch import BatchFormat
from prebake.torch.config import config_of, text_config_of, vocab_size_of
from prebake.torch.images import ImageFields
from prebake.torch.probe import UNPACKED, check_documents_apart


def is_packed(settings: RowSettings) -> bool:
    """Whether a row holds several documents that must not see each other."""
    return settings.packing != "none" and not settings.attend_across


def choose_format(
    order: RowOrder, flatten: bool, shift_labels: bool, model: Any, probe: bool, first_rank: bool
) -> BatchFormat:
    """The format of a Loader's or a Collator's batches. It is checked on the model, if there is one."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be the loaded model, not a {type(model).__name__}.")
    chosen = BatchFormat(None if flatten else order.settings.seq_len, images=image_fields(order))
    if chosen.images:  # even one chat to a row needs the right positions for its images
        grids = chosen.images.processor.has_grids if model is None else packed_format(model, None).position_grids
        chosen = replace(chosen, position_grids=grids)
    if model is not None and first_rank:
        warn_of_model(order, model)
    packed = flatten or (is_packed(order.settings) and not judged_kind(order))
    if model is None and first_rank and chosen.images and not chosen.images.processor.is_tested:
        family = chosen.images.processor.family
        show_once(order.folder.url, [f"Batches for a {family} are untested. Pass model=, to have them checked."])
    elif (
        model is None and packed and first_rank and not chosen.position_grids and (kind := order.tokenizer.leaky_model)
    ):
        warning = (
            f"The tokenizer {order.tokenizer.name} belongs to a model of type {kind!r}, in which the packed documents "
            f"of plain batches see each other. Pass model=, to add the fields that it needs. Or else: {UNPACKED}"
        )
        show_once(order.folder.url, [warning])
    if model is not None and packed:
        chosen = packed_format(model, chosen.width, chosen.images)
        if probe:
            check_documents_apart(order, model, chosen)
    return replace(chosen, shift_labels=shift_labels, judged=judged_kind(order))


def image_fields(order: RowOrder) -> ImageFields | None:
    return ImageFields(order.folder.url, order.tokenizer) if order.tokenizer.has_images else None


def packed_format(model: Any, width: int | None, images: ImageFields | None = None) -> BatchFormat:
    """The format in which this model takes packed rows. Flash attention and recurrent kernels take one flat row."""
    config = config_of(model)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    recurrent = is_recurrent(settings)
    return BatchFormat(
        None if uses_flash_attention(model) or recurrent else width,
        recurrent,
        has_position_grids(settings),
        images=images,
    )


def uses_flash_attention(model: Any) -> bool:
    return "flash" in (getattr(text_config_of(model), "_attn_implementation", None) or "")


def warn_of_model(order: RowOrder, model: Any) -> None:
    """Warn of a model that has too few embeddings or positions for these rows."""
    warnings = []
    if (size := vocab_size_of(model)) and size < order.tokenizer.vocab_size:
        warnings.append(
            f"The model has {size:,} embeddings, but the tokenizer of the data, {order.tokenizer.name}, has "
            f"{order.tokenizer.vocab_size:,} ids. Prepare with the model's tokenizer, or resize the embeddings."
        )
    longest = getattr(text_config_of(model), "max_position_embeddings", None)
    if isinstance(longest, int) and 0 < longest < order.settings.seq_len:
        warnings.append(
            f"The model has {longest:,} positions, but seq_len is {order.settings.seq_len:,}. Lower seq_len."
        )
    for warning in warnings:
        logging.getLogger("prebake").warning(warning)
