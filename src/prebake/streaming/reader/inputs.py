"""The inputs and the plan of a stream, which a reader needs in order to start a builder."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.inputs import Inputs, find_inputs
from prebake.builder.plan import Plan, make_plan
from prebake.errors import DataError, MissingFile
from prebake.records.recognition import is_fine_tuning
from prebake.store.folder import TOKENIZERS, Folder
from prebake.streaming.protocol.pools import PoolName, Stream
from prebake.streaming.reader.client import BuilderClient
from prebake.streaming.reader.listing import list_without


class BuilderSupply:
    """The `PoolSupply` of a stream with a builder of its own.

    It pickles as the recipe alone. A copy plans again, if ever it has to start a builder.
    """

    def __init__(
        self,
        cache: str,
        inputs: Inputs,
        plan: Plan,
        workers: int | None,
        limit: int | None,
        left_out: frozenset[str],
    ) -> None:
        self.cache = cache
        self.workers, self._limit = workers, limit
        self._left_out = left_out
        self.key = _key(plan)
        self.recipe = replace(
            inputs.recipe, tokenizer=files.join(cache, TOKENIZERS, plan.settings.tokenizer.key_with_processor)
        )
        self._image_changes = inputs.image_changes
        self.kinds: list[tuple[str, bool]] = [
            (source.kind or "text", is_fine_tuning(source)) for source in plan.settings.recipe.sources
        ]
        self.sizes = [sum(file.size for file in listed) for listed in inputs.files]
        self.fingerprint = plan.stream_fingerprint
        self.source_fingerprints = plan.stream_fingerprints([n] for n in range(len(self.sizes)))
        self._planned: tuple[Inputs, Plan] | None = inputs, plan

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None}

    def planned(self) -> tuple[Inputs, Plan]:
        if self._planned is None:
            inputs = find_inputs(self.recipe, list_without(self.recipe, self.cache, self._left_out))
            inputs = dataclasses.replace(inputs, image_changes=self._image_changes)
            plan = make_plan(inputs)
            if _key(plan) != self.key:
                raise DataError(
                    "A file or a transform of this stream has changed since the stream was opened.\n"
                    "Leave a stream's inputs as they are while it runs, or start it anew."
                )
            self._planned = inputs, plan
        return self._planned

    def fingerprint_of(self, sources: Sequence[int]) -> str:
        return self.planned()[1].stream_fingerprints([sources])[0]

    def folder(self) -> Folder:
        return Folder(self.cache)

    def client(self, stream: Stream) -> BuilderClient:
        return BuilderClient(self.cache, stream, self._limit, self._builder_arguments)

    def can_rebuild(self, error: MissingFile, stream: Stream, pools: Iterable[PoolName]) -> bool:
        return True

    def _builder_arguments(self) -> tuple[Any, ...]:
        return *self.planned(), self.key, self.workers


def _key(plan: Plan) -> str:
    return identity.stream_inputs_key(plan.settings.receipt_keys, plan.settings.recipe, plan.tasks)
