"""The first documents of a recipe, made in this process and written nowhere."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from prebake.errors import DataError
from prebake.pipeline.build import Builder
from prebake.pipeline.output import nothing_usable
from prebake.pipeline.plan import Plan, first_units
from prebake.pipeline.rejects import Rejected, explain
from prebake.recipe.schema import Split


def preview(
    plan: Plan, builder: Builder, number: int, split: Split
) -> Iterator[tuple[NDArray[np.uint32], NDArray[np.bool_]]]:
    """A source's ids and loss masks."""
    source = plan.job.recipe.sources[number]
    skips: Counter[str] = Counter()
    usable = False
    for unit in first_units(source, [work.task for work in plan.work if work.source == number]):
        documents = builder.encode(number, unit)
        if documents.rejects and plan.job.recipe.on_error == "stop":
            raise DataError(explain(Rejected(unit.origins[documents.rejects[0].origin], documents.rejects[0])))
        skips += documents.skips
        usable |= len(documents.offsets) > 1
        mask = np.ones(len(documents.tokens), np.bool_) if documents.mask is None else documents.mask
        boundary = documents.train_documents
        for start, stop in pairwise(
            documents.offsets[: boundary + 1] if split == "train" else documents.offsets[boundary:]
        ):
            yield documents.tokens[start:stop], mask[start:stop]
    if not usable:
        raise nothing_usable(source, skips)
