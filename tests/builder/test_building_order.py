from itertools import pairwise

from prebake.builder.plan import BuildSettings, Plan
from prebake.builder.schedule import building_order
from prebake.files import FileInfo
from prebake.order.reading import train_sizes
from prebake.order.windows import Passes, Place
from prebake.readers import FileRange, Task
from prebake.recipe.schema import Recipe, Source
from prebake.tokenizer.spec import load_tokenizer
from tests.support import GPT2

UNIT = 2**22


class OneUnitEach:
    def extents(self, tasks):
        return [UNIT] * len(tasks)


def test_a_followers_tasks_come_early_and_those_of_a_file_together():
    recipe = Recipe(tokenizer="any", sources=(Source(name="web", paths=("web",)),), unit_size=UNIT)
    listed = [FileInfo(f"{number}.parquet", 1000 * UNIT, "") for number in range(40)]
    tasks = [Task((FileRange(file, start, start + UNIT),)) for file in listed for start in range(0, file.size, UNIT)]
    plan = Plan(BuildSettings(recipe, load_tokenizer(GPT2, None), [None]), tasks)
    order = building_order(plan)
    places = {task: place for place, task in enumerate(order)}
    assert sorted(order) == list(range(len(tasks)))
    assert sum(one // 1000 != other // 1000 for one, other in pairwise(order)) < len(tasks) / 50

    sizes = train_sizes(UNIT, recipe.rows.seq_len, None, 1.0, UNIT * len(tasks), True, "best_fit")
    passes, place, needed = Passes(OneUnitEach(), plan.listing(0).sizes, sizes, (recipe.rows.seed, "web")), Place(), 0
    while not place.epoch:
        blocks, place, *_ = passes.window(place, lambda pieces: [1] * len(pieces))
        needed += sum(map(len, blocks))
        assert all(places[piece.task] < 2 * needed + 8 for block in blocks for piece in block)
