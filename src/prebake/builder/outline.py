"""What a build tells its followers before it starts: enough to read its receipts as a stream, without the raw data."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from prebake import files, identity
from prebake.builder.parts import Part
from prebake.builder.plan import Plan
from prebake.builder.publish import recorded_recipe, store_tokenizer, tokenizer_entry
from prebake.builder.receipts import Receipts
from prebake.records.recognition import is_fine_tuning
from prebake.store.folder import WORK, Folder
from prebake.store.manifest import TokenizerEntry
from prebake.store.unfinished import Started, mark_started, read_started

OUTLINE = f"{WORK}/outline.json"
_TURN_SECONDS = 2.0


class TaskOutline(NamedTuple):
    source: int
    size: int
    receipt: str  # its name


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    recipe: dict[str, Any]  # as in a manifest
    tokenizer: TokenizerEntry
    fingerprint: str  # that of a stream of the same recipe
    source_fingerprints: list[str]  # those of streams of each source alone
    kinds: list[tuple[str, bool]]  # of each source, with whether it is for fine-tuning
    tasks: list[TaskOutline]


def publish_outline(output: str, plan: Plan, part: Part) -> None:
    """Write the tokenizer, the outline and the mark of a started run, unless another part has."""
    settings, receipts = plan.settings, Receipts(Folder(output), plan.settings)
    outline = Outline(
        recipe=recorded_recipe(settings),
        tokenizer=tokenizer_entry(settings.tokenizer),
        fingerprint=plan.stream_fingerprint,
        source_fingerprints=plan.stream_fingerprints([n] for n in range(len(settings.recipe.sources))),
        kinds=[(source.kind or "text", is_fine_tuning(source)) for source in settings.recipe.sources],
        tasks=[TaskOutline(task.source, task.size, receipts.name(task)) for task in plan.tasks],
    )
    data = identity.canonical(outline)
    started = Started(plan.key, part.of, part.first_id, part.id_step, identity.checksum_of(data))
    # A bucket may allow one write a second to a name. So the lower parts go first, and the others find it done.
    turn = time.monotonic() + (_TURN_SECONDS * part.number.bit_length() if files.is_remote(output) else 0)
    while read_started(output) != started or not files.exists(files.join(output, OUTLINE)):
        if time.monotonic() >= turn:
            store_tokenizer(output, settings.tokenizer)
            files.write(files.join(output, OUTLINE), [data])
            mark_started(output, started)
            return
        time.sleep(0.5)


def read_outline(output: str, started: Started) -> Outline | None:
    """The outline of this run, or None if it is missing, damaged or being replaced."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        data = files.read(files.join(output, OUTLINE))
        if identity.checksum_of(data) == started.outline:
            return msgspec.json.decode(data, type=Outline)
    return None
