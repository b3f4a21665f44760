"""The columns in which pairs and feedback are exported."""

from typing import Any

import numpy as np
import pyarrow as pa

from prebake.documents import CHOSEN_TOKENS, LABEL, MARGIN, DocumentBatch


def named_sides(chunk: DocumentBatch) -> dict[str, DocumentBatch]:
    """The sequences of a chunk by the prefix of their columns: the two sides of pairs, or else the documents."""
    if CHOSEN_TOKENS not in chunk.columns:
        return {"": chunk}
    sides = chunk.sides()
    return {name: sides.take(np.arange(n, len(sides), 2)) for n, name in enumerate(("chosen_", "rejected_"))}


def verdict_columns(chunk: DocumentBatch) -> dict[str, Any]:
    """The margin of pairs, which is 0 where there is none, or the label of feedback."""
    if MARGIN in chunk.columns:
        return {"margin": pa.array(np.nan_to_num(chunk.columns[MARGIN]), pa.float64())}
    return {"label": pa.array(chunk.columns[LABEL].astype(np.bool_))} if LABEL in chunk.columns else {}


def mismatched(chunk: DocumentBatch) -> DocumentBatch:
    """Each document's prompt with the reply of the one before it, by which KTO estimates its divergence."""
    documents = [chunk.document(number) for number in range(len(chunk))]
    edges = [start + int(mask.argmax()) for start, (_, mask) in zip(chunk.offsets.tolist(), documents, strict=False)]
    parts = DocumentBatch(chunk.tokens, np.sort(np.append(chunk.offsets, np.array(edges, np.int64))), chunk.mask)
    prompts = np.arange(0, len(parts), 2)
    joined = parts.take(np.stack((prompts, np.roll(prompts + 1, 1)), axis=1).ravel())
    return DocumentBatch(joined.tokens, joined.offsets[::2], joined.mask)
