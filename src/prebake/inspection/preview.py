"""The first documents of a recipe, made in this process and written nowhere."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from prebake import files
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import Plan, announce, first_units, make_plan
from prebake.builder.rejects import Rejected, explain, nothing_usable, number_in_file
from prebake.builder.unit import UnitBuilder
from prebake.errors import DataError
from prebake.inspection.show import Shown
from prebake.messages import note_warnings
from prebake.places import Origin
from prebake.recipe.held_out import reads_validation_paths
from prebake.recipe.schema import Recipe, Split
from prebake.store.companion import ID, NUMBER, SECTION


def preview(recipe: Recipe, split: Split) -> tuple[bytes, dict[str, Iterator[Shown]]]:
    """The tokenizer.json, and for each source its documents, which are made as they are asked for."""
    inputs = find_inputs(recipe)
    plan = make_plan(inputs)
    announce(inputs, plan)
    if recipe.dedupe or recipe.decontaminate:
        logging.getLogger("prebake").warning(
            "These documents are shown before dedupe and decontaminate, which may drop them. "
            "To see what they drop, prepare the recipe and run prebake show OUT --dropped."
        )
    builder = UnitBuilder(plan.settings, output="")
    sources: dict[str, Iterator[Shown]] = {}
    for number, source in enumerate(recipe.sources):
        documents = _documents(plan, builder, number, split)
        if not reads_validation_paths(recipe.sources, number):
            sources[source.name] = documents
        elif split == "validation":
            drawn = sources[source.name] if recipe.sources[number - 1].validation else ()
            sources[source.name] = (shown._replace(number=n) for n, shown in enumerate(chain(drawn, documents)))
    return inputs.tokenizer.files["tokenizer.json"], sources


def _documents(plan: Plan, builder: UnitBuilder, number: int, split: Split) -> Iterator[Shown]:
    source = plan.settings.recipe.sources[number]
    if source.prepared:
        lender = files.display(source.prepared)
        logging.getLogger("prebake").warning(f'Source "{source.name}" is left out. To see it: prebake show {lender}')
        return
    skips: Counter[str] = Counter()
    usable, shown, noted = False, 0, set[str]()
    for unit in first_units(source, plan.tasks_of(number)):
        documents, train_documents, tally, rejects, _ = builder.encode(number, unit)
        try:
            builder.check_rejects(unit, rejects)
        except Rejected as rejected:
            raise DataError(explain(rejected)) from None
        skips += tally.skips
        for warning in note_warnings(source.name, {code: n for code, n in tally.notes.items() if code not in noted}):
            logging.getLogger("prebake").warning("%s", warning)
        noted.update(tally.notes)
        usable |= bool(len(documents))
        firsts, columns = [number_in_file(place, 0, None) for place in unit.places], documents.columns
        for index in range(train_documents) if split == "train" else range(train_documents, len(documents)):
            section = columns[SECTION][index]
            place, line = unit.places[section], firsts[section] + int(columns[NUMBER][index])
            record_id = columns[ID][index] if ID in columns else None
            origin = Origin(source.name, files.redact(place.url), line, record_id, None, place.noun)
            yield Shown(
                source.name, *documents.document(index), origin, number=shown, values=documents.stored_values(index)
            )
            shown += 1
    if not usable:
        raise nothing_usable(source, skips)
