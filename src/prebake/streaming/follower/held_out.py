"""A follower's validation rows: the same held-out documents as a stream's, read from the build's shards."""

from prebake import files
from prebake.builder.receipts import BuiltUnit
from prebake.builder.skips import total
from prebake.errors import DataError
from prebake.loading.order import RowOrder
from prebake.loading.prepared import PreparedOrder, validation_settings
from prebake.recipe.schema import Recipe
from prebake.store.manifest import SourceEntry
from prebake.store.origins import write_origins
from prebake.streaming.follower.build import FollowedBuild
from prebake.streaming.follower.folder import FollowedFolder
from prebake.streaming.follower.walk import FollowedReceipts
from prebake.streaming.reader.held_out import holding_out, sample_tasks


def followed_held_out(build: FollowedBuild, folder: FollowedFolder, recipe: Recipe, num_rows: int | None) -> RowOrder:
    """The order of the validation rows. It waits for the tasks that a stream would sample, which are built early."""
    receipts = FollowedReceipts(build)

    def sample(number: int) -> list[BuiltUnit]:
        own = [index for index, task in enumerate(build.outline.tasks) if task.source == number]
        picked, units = sample_tasks(recipe.sources[number], len(own), lambda index: receipts.extent(own[index]))
        found = [receipts.units(own[index], 0, units) for index in picked]
        receipts.check(found, folder)
        return [unit for some in found for unit in some.units]

    def entry(number: int) -> SourceEntry:
        units = build.wait_for(lambda: sample(number))
        filled = [unit for unit in units if unit.shard.validation.documents]
        kind, fine_tuning = build.outline.kinds[number]
        return SourceEntry(
            name=recipe.sources[number].name,
            kind=kind,
            fine_tuning=fine_tuning,
            weight=recipe.sources[number].weight,
            skips=total(unit.skips for unit in units),
            notes=total(unit.notes for unit in units),
            records=sum(unit.records for unit in units),
            shards=[unit.shard for unit in filled],
            layouts={},
            origins=write_origins(folder.own, (unit.places for unit in filled)),
        )

    sources, settings = list(map(entry, holding_out(recipe))), validation_settings(recipe.rows, num_rows)
    tokenizer = build.outline.tokenizer.used_by(build.outline.recipe)
    order = PreparedOrder(folder, tokenizer, sources, None, "validation", settings)
    if not any(layout.rows for layout in order.layouts):
        raise DataError(
            f"{files.display(folder.url)} has no validation rows.\n"
            "Prepare it with a larger share held out, such as --validation 0.01."
        )
    return order
