from itertools import pairwise

from prebake.builder.order import building_order
from prebake.files import FileInfo
from prebake.order.spread import spread
from prebake.readers import FileRange, Task
from prebake.recipe.schema import Recipe, Source


def test_a_streams_tasks_come_early_and_those_of_a_file_together():
    recipe = Recipe(tokenizer="any", sources=(Source(name="web", paths=("web",)),), unit_size=100)
    listed = [FileInfo(f"{number}.parquet", 100_000, "") for number in range(40)]
    tasks = [Task((FileRange(file, start, start + 100),)) for file in listed for start in range(0, file.size, 100)]
    order = building_order(recipe, tasks)
    places = {task: place for place, task in enumerate(order)}
    assert sorted(order) == list(range(len(tasks)))
    streamed = spread(len(tasks), recipe.rows.seed, 0, 0, "tasks").tolist()
    assert all(places[task] < 2 * needed + 8 for needed, task in enumerate(streamed))
    assert sum(one // 1000 != other // 1000 for one, other in pairwise(order)) < len(tasks) / 50
