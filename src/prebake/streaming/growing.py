"""A source whose shards are still being built, by a stream's own builder or by the machines that a follower follows."""

import logging
from collections import Counter
from collections.abc import Mapping

from prebake import files
from prebake.builder.keeping import check_kept
from prebake.builder.rejects import check_bad_records, count_records, reject_lines, total
from prebake.errors import UsageError, printable
from prebake.loading.sources import OutlinedSource, Unit
from prebake.messages import BAD_RECORD, STATISTICS, UNFORESEEN, advice_on
from prebake.recipe.schema import Recipe
from prebake.runtime.rank import is_first_rank
from prebake.store.folder import REJECTS, Folder
from prebake.store.index import stored_sizes
from prebake.store.outline import Outline, SourceOutline


class GrowingSource(OutlinedSource):
    """Tells of what did not become rows as it comes, and lists bad records in the folder `notes`."""

    growing = True

    def __init__(
        self, folder: Folder, outline: Outline, source: SourceOutline, version: str, recipe: Recipe, notes: str
    ) -> None:
        super().__init__(folder, outline, source, version)
        self._settings = next(each for each in recipe.sources if each.name == source.name)
        self.recipe, self._notes, self._knows_held_out = recipe, notes, outline.knows_held_out
        self._counted: set[tuple[int, int]] = set()
        self._records: Counter[str] = Counter()
        self._told: set[str] = set()
        self._stored = 0  # the bytes of input of the counted units
        self._types: dict[str, str] = {}  # of its kept columns

    def tell(self, units: Mapping[tuple[int, int], Unit], counts: Counter[str], ends_pass: bool) -> None:
        for note, cause in UNFORESEEN.items():
            if not self._knows_held_out and any(u.built and note in u.built.notes for u in units.values()):
                raise UsageError(
                    f'Source "{self.base}" has {cause}. So a stream or a follower cannot tell copies of held-out '
                    "documents by the hash, and would train on them.\nPrepare this recipe and open the result, "
                    "or set validation_by to a column, or use validation_paths."
                )
        new = {number: unit.built for number, unit in units.items() if unit.built and number not in self._counted}
        built = list(new.values())
        self._counted.update(new)
        self._records += count_records(built)
        self._stored += sum(unit.progress for unit in built)
        if self._settings.keep:
            # A resumed run has not seen the whole pass. Nor are units without documents told, so a little may lack.
            seen_all = ends_pass and self._stored >= 0.99 * stored_sizes(self, "train").sum() - self.unit_size // 2
            check_kept(self._settings, (unit.built for unit in units.values() if unit.built), self._types, seen_all)
        skips = total([*(unit.skips for unit in built), *(u.shard.drops.reasons for u in built if u.shard.drops)])
        if is_first_rank():
            notes = (code for code in total(unit.notes for unit in built) if code not in STATISTICS)
            lost = [key.replace("_", " ") for key in ("cut_documents", "dropped_documents") if counts[key]]
            for reason in (*skips, *notes, *lost):
                advice = "Raise seq_len to keep them whole." if reason in lost else advice_on(reason)
                counted = f'Source "{self.base}" has records counted as "{reason}"; rows.info() keeps the counts.'
                self._warn(f"{counted} {advice}".rstrip())
            for (task, number), unit in new.items():
                if BAD_RECORD in unit.skips:
                    path = files.join(self._notes, f"{self.outline.first_task + task}-{number}-{REJECTS}")
                    files.write(path, reject_lines(self.folder, self.base, [unit], None))
                    self._warn(f"Bad records are listed in {files.display(self._notes)}.")
        check_bad_records(self._settings, self._records, self.recipe.max_bad_records, self._notes)

    def _warn(self, warning: str) -> None:
        if warning not in self._told:
            self._told.add(warning)
            logging.getLogger("prebake").warning("%s", printable(warning))
