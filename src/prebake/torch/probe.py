"""A few small forward passes, which show whether a model keeps packed documents apart."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from prebake.errors import UsageError
from prebake.rows.order import RowOrder
from prebake.torch.batch import Batch, BatchFormat
from prebake.torch.config import vocab_size_of

UNPACKED = 'Read the rows with packing="none", or with packing="concat" and attend_across=True.'
_NO_PROBE = "To go on without this check, pass probe=False."


def check_documents_apart(order: RowOrder, model: Any, batches: BatchFormat, device: Any = None) -> None:
    """Refuse a model that lets a packed document see the one before it. Only running it tells."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module  # their own forward would wait for the other ranks
    device = device or next(model.parameters()).device
    # A row of three documents, then with another first one, then with another last one.
    length = max(2, min(8, order.settings.seq_len // 3))
    vocabulary = min(order.tokenizer.vocab_size, vocab_size_of(model) or order.tokenizer.vocab_size, 4096)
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
