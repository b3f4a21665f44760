"""The batches that a model needs in order to keep packed documents apart, and the probe that shows that it does."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from prebake.errors import UsageError
from prebake.recipe.schema import RowSettings
from prebake.rows.order import RowOrder, judged_kind
from prebake.rows.warnings import show_once
from prebake.tokenizer.models import has_position_grids, is_recurrent
from prebake.torch.batch import Batch, BatchFormat
from prebake.torch.images import ImageFields

UNPACKED = 'Read the rows with packing="none", or with packing="concat" and attend_across=True.'
_NO_PROBE = "To go on without this check, pass probe=False."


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
    config = _config(model)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    recurrent = is_recurrent(settings)
    return BatchFormat(
        None if uses_flash_attention(model) or recurrent else width,
        recurrent,
        has_position_grids(settings),
        images=images,
    )


def uses_flash_attention(model: Any) -> bool:
    return "flash" in (getattr(_text_config(model), "_attn_implementation", None) or "")


def check_documents_apart(order: RowOrder, model: Any, batches: BatchFormat, device: Any = None) -> None:
    """Refuse a model that lets a packed document see the one before it. Only running it tells."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module  # their own forward would wait for the other ranks
    device = device or next(model.parameters()).device
    # A row of three documents, then with another first one, then with another last one.
    length = max(2, min(8, order.settings.seq_len // 3))
    vocabulary = min(order.tokenizer.vocab_size, _vocab_size(model) or order.tokenizer.vocab_size, 4096)
    texts = np.linspace(vocabulary // 4, vocabulary - 1, 4 * length, dtype=np.int64).reshape(4, length)
    a, b, c, other = batches.images.probing(texts) if batches.images else ({"input_ids": ids} for ids in texts)

    def logits(*documents: Mapping[str, Any], own_positions: bool = False) -> Any:
        batch = _probing_batch(documents, batches)
        if own_positions:
            del batch["position_ids"]
        return _logits(model, batch.to(device), len(documents), length)

    with _undisturbed(model):
        rows = [logits(*row) for row in ((a, b, c), (other, b, c), (a, b, other))]
        alone = logits(b, own_positions=True) if batches.images and not batches.images.processor.is_tested else None
    if rows[0] is None:
        logging.getLogger("prebake").warning("The model gives no logits, so it is unchecked whether documents leak.")
        return

    own, leak, _ = (rows[1] - rows[0]).abs().reshape(3, -1).mean(dim=1).tolist()
    # A later document has no true effect, so that measures rounding, which in a mixture of experts is not nil.
    noise = (rows[2] - rows[0]).abs().reshape(3, -1).mean(dim=1)[1].item()
    if leak > 8 * noise + 1e-3 * own:
        raise _leaks(model)
    # Another shape rounds otherwise, so this finds only gross faults, such as positions that an image should change.
    if alone is not None and (rows[0][1] - alone[0]).abs().mean() > own / 4:
        raise _leaks(model, " After an image, a chat gives other results in a packed row than alone.")


def warn_of_model(order: RowOrder, model: Any) -> None:
    """Warn of a model that has too few embeddings or positions for these rows."""
    warnings = []
    if (size := _vocab_size(model)) and size < order.tokenizer.vocab_size:
        warnings.append(
            f"The model has {size:,} embeddings, but the tokenizer of the data, {order.tokenizer.name}, has "
            f"{order.tokenizer.vocab_size:,} ids. Prepare with the model's tokenizer, or resize the embeddings."
        )
    longest = getattr(_text_config(model), "max_position_embeddings", None)
    if isinstance(longest, int) and 0 < longest < order.settings.seq_len:
        warnings.append(
            f"The model has {longest:,} positions, but seq_len is {order.settings.seq_len:,}. Lower seq_len."
        )
    for warning in warnings:
        logging.getLogger("prebake").warning(warning)


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """Evaluation mode, outside any compiled graph: a second length would make the graph dynamic for the whole run."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), getattr(torch.compiler, "set_stance", nullcontext)("force_eager"):  # since torch 2.6
            yield
    finally:
        for module, training in modes:
            module.training = training


def _probing_batch(documents: tuple[Mapping[str, Any], ...], batches: BatchFormat) -> Batch:
    """One row of documents that are equally long."""
    ids, length = np.concatenate([one["input_ids"] for one in documents]), len(documents[0]["input_ids"])
    row = {"input_ids": ids, "labels": ids, "position_ids": np.arange(len(ids)) % length}
    placed = ((number, image) for number, one in enumerate(documents) for image in one.get("images", ()))
    images = [image._replace(start=number * length + image.start) for number, image in placed]
    return replace(batches, width=batches.width and len(ids)).collate([{**row, "images": images}], 0)


def _logits(model: Any, batch: Batch, documents: int, last: int) -> Any:
    """For each document of a batch, the logits of its last so many tokens. None if the model gives none."""
    try:
        output = model(**batch)
    except (TypeError, ValueError, RuntimeError) as error:
        if any(word in str(error) for word in ("position_ids", "seq_idx", "packed sequences")):
            raise _leaks(model, f' It says: "{error}"') from error
        raise UsageError(
            f"{type(model).__name__} failed on a small batch, which was to show that it keeps packed documents apart: "
            f"{error}\nIt must be on its device, and take model(**batch). {_NO_PROBE}"
        ) from error
    if not torch.is_tensor(output):
        output = output.get("logits") if isinstance(output, Mapping) else next(iter(output[1:]), None)
    if output is None or output.ndim < 2:
        return None
    output = output[..., -batch["input_ids"].numel() :, :]  # without a tuned prompt
    return output.reshape(documents, -1, output.shape[-1])[:, -last:].float()


def _leaks(model: Any, detail: str = "") -> UsageError:
    return UsageError(
        f"{type(model).__name__} does not keep packed documents apart: each would see those before it in its row."
        f"{detail}\n{UNPACKED}"
    )


def _config(model: Any) -> Any:
    """The config of a model, also through wrappers such as DistributedDataParallel."""
    return next((module.config for module in model.modules() if hasattr(module, "config")), None)


def _text_config(model: Any) -> Any:
    config = _config(model)
    return getattr(config, "get_text_config", lambda: config)()


def _vocab_size(model: Any) -> int | None:
    return getattr(_text_config(model), "vocab_size", None)
