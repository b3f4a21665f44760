"""A stream's inputs and plan, as each of its processes comes by them."""

import os
from typing import Any

from msgspec.structs import replace

from prebake import files
from prebake.errors import DataError
from prebake.pipeline.inputs import Inputs, find_inputs, unsigned
from prebake.pipeline.plan import Plan, make_plan, settings_key
from prebake.store.folder import TOKENIZERS
from prebake.store.hashing import key_of


class Supply:
    """Pickles as the recipe alone. A copy plans again, if ever it has to start a builder."""

    def __init__(self, cache: str, inputs: Inputs, plan: Plan, workers: int | None) -> None:
        self.cache = cache
        self.workers = workers
        self.key = _key(plan)
        self.recipe = replace(inputs.recipe, tokenizer=files.join(cache, TOKENIZERS, inputs.tokenizer.key))
        self.sizes = [sum(file.size for file in listed) for listed in inputs.files]
        self.fingerprint = _fingerprint(plan)
        self._planned: tuple[Inputs, Plan] | None = inputs, plan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None}

    def planned(self) -> tuple[Inputs, Plan]:
        if self._planned is None:
            inputs = find_inputs(self.recipe)
            plan = make_plan(inputs)
            if _key(plan) != self.key:
                raise DataError(
                    "A file or a transform of this stream has changed since the stream was opened.\n"
                    "Leave a stream's inputs as they are while it runs, or start it anew."
                )
            self._planned = inputs, plan
        return self._planned

    def builder_arguments(self) -> tuple[Any, ...]:
        return *self.planned(), self.key, self.workers


def _key(plan: Plan) -> str:
    """For this machine: it holds the files' stamps."""
    return key_of(plan.job.keys, plan.job.recipe.unit_size, plan.job.recipe.on_error, unsigned(plan.work))


def _fingerprint(plan: Plan) -> str:
    """For a saved state, on any machine. Content is checked pool by pool, against the ledger."""
    job = plan.job
    pairs = zip(job.recipe.sources, job.transforms, strict=True)
    sources = [(source.name, source.limit, settings_key(source, job.tokenizer, code)) for source, code in pairs]
    pieces = [
        (work.source, os.path.basename(files.redact(piece.file.url)), piece.start, piece.stop)
        for work in plan.work
        for piece in work.task.pieces
    ]
    return key_of(sources, job.recipe.unit_size, pieces)
