"""The functions that programs start from."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from prebake import files
from prebake.builder.objects import as_recipe, build_with_objects
from prebake.recipe.load import RecipeLike, read_recipe
from prebake.recipe.schema import Recipe, Split
from prebake.recipe.values import parse_cache_limit

if TYPE_CHECKING:
    from prebake.loading.dataset import Dataset
    from prebake.loading.rows import Rows

Path = str | os.PathLike[str]


def prepare(
    recipe: RecipeLike, out: Path, *, workers: int | None = None, executor: str = "local", **settings: Any
) -> "Dataset":
    """Tokenize what is not yet in the folder or bucket `out`, and open it. Safe to call from every rank at once.

    `recipe` is a YAML file, a dict, input paths, or records: a Hugging Face dataset, a table or dicts.
    `settings` are top-level recipe keys, and override the recipe. `workers` is the number of cores to use, by default
    all, and `executor` is "local" or "ray".

    >>> data = prebake.prepare("data/*.jsonl", "out", tokenizer="openai-community/gpt2", validation=0.01)
    """
    from prebake.builder.processes import head_start

    with head_start(out, executor):
        return _prepare(recipe, out, workers, executor, settings)


def _prepare(recipe: RecipeLike, out: Path, workers: int | None, executor: str, settings: dict[str, Any]) -> "Dataset":
    from prebake.builder import prepare as pipeline
    from prebake.builder.prepare import summarize
    from prebake.builder.progress import say
    from prebake.files import unstored
    from prebake.loading.dataset import dataset_of
    from prebake.loading.warnings import show_warnings
    from prebake.runtime.rank import is_first_rank

    output = files.absolute(out)
    loaded = load_recipe(recipe, settings, output)
    try:
        outcome = pipeline.prepare(loaded, output, workers=workers, executor=executor)
    finally:
        for path in (path for source in loaded.sources for path in source.paths):
            unstored.release(path)
    if not outcome.unchanged:
        say(summarize(outcome, output))
    assert outcome.manifest
    data = dataset_of(output, outcome.manifest)
    if is_first_rank():
        show_warnings(output, data.info()["warnings"], outcome.shown)
    return data


def open(
    path: Path, *, cache: Path | None = None, cache_limit: int | str | None = None, version: str | None = None
) -> "Dataset":
    """Open a prepared dataset in a folder, or at an s3://, gs:// or http(s):// address. Never writes there.

    What is downloaded is kept in `cache`, which the ranks of a machine share, up to `cache_limit` bytes.
    `version` is what `Dataset.version` gave before a later `prepare` changed the dataset.

    >>> data = prebake.open("s3://corpus/tokens", cache="/scratch/tokens", cache_limit="200GB")
    """
    from prebake.loading.dataset import Dataset

    return Dataset(path, cache, cache_limit, version)


def stream(
    recipe: RecipeLike,
    cache: Path,
    *,
    split: Split = "train",
    cache_limit: int | str | None = None,
    workers: int | None = None,
    **settings: Any,
) -> "Rows":
    """Rows that a background builder tokenizes into the folder `cache`, just ahead of their readers.

    `cache_limit` bounds that folder, and `workers` the builder's cores. `recipe` and `settings` are as for
    `prepare`, and `split` is "train" or "validation". The rows have a length only if `num_rows` gives them one.

    >>> rows = prebake.stream("recipe.yaml", "cache", num_rows=10**6, cache_limit="50GB")
    """
    from prebake.loading.rows import Rows
    from prebake.streaming.start import start_stream

    folder, limit = files.absolute(cache), parse_cache_limit(cache_limit)
    # As with a prepared dataset, the recipe's own num_rows is about training.
    settings = {"num_rows": None, **settings} if split == "validation" else settings
    return Rows(start_stream(load_recipe(recipe, settings, folder), folder, split, limit, workers))


def follow(
    out: Path,
    *,
    split: Split = "train",
    cache: Path | None = None,
    cache_limit: int | str | None = None,
    timeout: float = 600.0,
    **row_settings: Any,
) -> "Rows":
    """Rows of a dataset that other machines are still preparing in `out`: a folder, a bucket or a web address.

    They equal those of a stream of the same recipe. Nothing is tokenized here, and nothing is written to `out`.
    A build that has not begun, or gives no sign of life, is waited for up to `timeout` seconds. `cache` and
    `cache_limit` are as for `open`, and `row_settings` override the recipe's.

    >>> rows = prebake.follow("s3://corpus/tokens", num_rows=10**6)
    """
    from prebake.loading.rows import Rows
    from prebake.streaming.follow import start_following

    settings = {"num_rows": None, **row_settings} if split == "validation" else row_settings
    folder = None if cache is None else files.absolute(cache)
    order = start_following(files.absolute(out), split, folder, parse_cache_limit(cache_limit), timeout, settings)
    return Rows(order, settings)


def load_recipe(
    recipe: RecipeLike, settings: Mapping[str, Any], output: str | None = None, *, from_python: bool = True
) -> Recipe:
    """The checked recipe, from any of the forms that `prepare` takes, or from a data config of fms-hf-tuning.

    The hub's listings are kept in the folder `output`. With `from_python`, records in memory are written there too.
    """
    written, folder, place = read_recipe(as_recipe(recipe))
    if "sources" not in written and ("datasets" in written or "dataprocessor" in written):
        from prebake.fms.translate import translate

        return translate(written, place, settings, output)
    return build_with_objects(written, folder, place, settings, output if from_python else None)
