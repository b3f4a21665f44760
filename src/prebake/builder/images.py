"""Planning for a source with images: finding that it has some, and cutting it into smaller tasks if they are files."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from prebake import readers
from prebake.builder.inputs import Inputs
from prebake.errors import BadRecord, UsageError
from prebake.readers import Task
from prebake.readers.tasks import IMAGE_SCALE
from prebake.recipe.schema import Source
from prebake.records.columns import Record, way_past
from prebake.records.image_layouts import find_images
from prebake.records.parts import column_like_images
from prebake.records.recognition import transformed
from prebake.store.folder import RECORDS
from prebake.tokenizer.processor_config import not_a_vision_model, own_template

_IMAGE_FOLDER_COLUMN = "file_name"  # in the metadata.jsonl of a `datasets` image folder
_PLACES = 8  # at which a source is looked at, from its first task to its last
_MOST_TRANSFORMED = 1000  # records at each of them


def plan_images(
    inputs: Inputs, number: int, source: Source, tasks: list[Task], warn: Callable[[str], None]
) -> tuple[Source, list[Task]]:
    """The source with its column of images filled in, and its tasks. Both stay as they are if it has no image."""
    wanted = source.images or source.kind == "caption"
    if not inputs.tokenizer.processor:
        if wanted:
            raise not_a_vision_model(f'Source "{source.name}" has images', inputs.tokenizer.name)
        return source, tasks
    found = find_images(_sample(inputs, number, source, tasks), source.images)
    as_text = not wanted and (source.text or source.kind == "text")
    if not (found and found.seen) and (other := column_like_images(_sample(inputs, number, source, tasks))):
        if other == _IMAGE_FOLDER_COLUMN and not found:
            found = find_images(_sample(inputs, number, source, tasks), other)
        elif not as_text:
            raise UsageError(
                f'Source "{source.name}": "{other}" holds images, which would be left out.\n'
                f"To train on them, pass --images {shlex.quote(other)}. {way_past(other)}."
            )
    if not found:
        if wanted:
            raise UsageError(
                f'Source "{source.name}" is of the kind caption, but has no image.\nName them with --images.'
            )
        return source, tasks
    if as_text:
        warn(f'it is read as plain text. To train on its images too, as captions, pass --images "{found.column}".')
        return source, tasks
    template = source.chat_template or own_template(inputs.tokenizer.processor)
    source = replace(source, images=found.column, chat_template=template)
    from_python = f"/{RECORDS}/" in inputs.files[number][0].url  # such records have no folder of their own
    if from_python and not source.image_folder and (found.in_files or not found.seen):
        source = replace(source, image_folder=inputs.recipe.folder or os.getcwd())
    if not found.in_files:
        return source, tasks
    smaller = readers.plan_tasks(inputs.files[number], source, max(1, inputs.recipe.unit_size // IMAGE_SCALE), number)
    return source, [replace(task, scale=IMAGE_SCALE) for task in smaller]


def _sample(inputs: Inputs, number: int, source: Source, tasks: list[Task]) -> Iterator[Record]:
    code = inputs.transforms[number]
    for place in sorted({step * (len(tasks) - 1) // (_PLACES - 1) for step in range(_PLACES)}):
        for unit in islice(readers.read_units(tasks[place], source, None, inputs.recipe.unit_size), 1):
            records = (record for _, _, record in unit.records() if not isinstance(record, BadRecord))
            with suppress(BadRecord):  # the run reports it with its place
                yield from transformed(
                    source, islice(records, _MOST_TRANSFORMED) if code else records, inputs.tokenizer, code
                )
