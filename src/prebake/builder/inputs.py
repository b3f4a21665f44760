"""Everything that a recipe points at, looked up without reading a record."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from prebake import identity, readers
from prebake.builder.borrowing import settle_loan
from prebake.builder.holding_out import with_rules
from prebake.builder.hub_listings import list_once
from prebake.builder.watching import Changes, find_changes
from prebake.errors import StorageError, UsageError
from prebake.files import FileInfo
from prebake.readers.listing import list_on_hub
from prebake.readers.non_data import some_names
from prebake.readers.splits import SPLIT_WORDS, splits_of
from prebake.recipe.held_out import held_out_source, reads_validation_paths
from prebake.recipe.schema import Recipe
from prebake.records.templates import settle_template, with_added_tokens
from prebake.records.transform.code import TransformCode, collect_transform
from prebake.store.manifest import read_manifest, read_tokenizer
from prebake.tokenizer.finding import TokenizerFiles
from prebake.tokenizer.processor_config import with_processor_args
from prebake.tokenizer.spec import TokenizerSpec, load_tokenizer, with_special_tokens


@dataclass(frozen=True)
class Inputs:
    """A recipe with what it points at. Each list has an entry for every source, unless it says otherwise."""

    recipe: Recipe  # with the tokenizer's name and the text of each chat template; added tokens are in `tokenizer`
    tokenizer: TokenizerSpec
    transforms: list[TransformCode | None]
    files: list[list[FileInfo]]
    stamp: str  # equal stamps mean that nothing has changed
    test_files: list[list[FileInfo]]  # of each test set
    changes: Changes  # to watched files
    split_files: tuple[str, ...] = ()  # sentences on what is held out or left out without being asked


def find_inputs(recipe: Recipe, listed: list[list[FileInfo]] | None = None, *, output: str | None = None) -> Inputs:
    """Look up all that a recipe names. `listed` holds the files of each source, if the caller has chosen them.

    `output` is the folder to be built in. What it holds already spares requests to the hub, and stands in offline.
    """
    recipe, listed, told = _with_named_splits(recipe, listed or list_inputs(recipe, output))
    listed = _without_validation_files(recipe, listed)
    recipe, kept_rules = with_rules(recipe, output)
    told += tuple(kept_rules)
    transforms = [
        collect_transform(source, recipe.folder, recipe.functions.get(source.name)) for source in recipe.sources
    ]
    tokenizer = _find_tokenizer(recipe, output)
    tokenizer = replace(
        tokenizer, processor=with_processor_args(tokenizer.processor, recipe.processor_args, tokenizer.name)
    )
    settled = tuple(settle_loan(settle_template(source), tokenizer, output) for source in recipe.sources)
    settled = tuple(with_added_tokens(source, recipe.add_special_tokens, tokenizer) for source in settled)
    recipe = replace(recipe, tokenizer=tokenizer.name, add_special_tokens=(), sources=settled)
    codes = [code.key if code else None for code in transforms]
    test_files = list_inputs(replace(recipe, sources=recipe.decontaminate), output)
    stamp = identity.inputs_stamp(recipe, tokenizer.key, codes, [*listed, *test_files])
    changes = find_changes(output) if output and (tokenizer.processor or any(transforms)) else Changes()
    stamp = identity.key_of(stamp, *filter(None, changes)) if any(changes) else stamp
    return Inputs(recipe, tokenizer, transforms, listed, stamp, test_files, changes, told)


def list_inputs(recipe: Recipe, output: str | None, *, renew: bool = True) -> list[list[FileInfo]]:
    """The files of each source. Without `renew`, those on the hub stay at the commit that `output` has seen last."""
    on_hub = partial(list_once, output, renew=renew) if output else list_on_hub
    return [readers.list_files(source, on_hub) for source in recipe.sources]


def _with_named_splits(
    recipe: Recipe, listed: list[list[FileInfo]]
) -> tuple[Recipe, list[list[FileInfo]], tuple[str, ...]]:
    """Hold out the files of a folder that are named for validation, and leave out those named for testing.

    A recipe that this has returned comes through unchanged, as when a manifest's recipe is read again.
    """
    chosen, told = [], []
    for number, (source, found) in enumerate(zip(recipe.sources, listed, strict=True)):
        wanted = source.split or "train"
        splits = splits_of(source, found) if wanted in SPLIT_WORDS and not source.dataset else {}
        held_out = [file for file in found if splits.get(file) == "validation"]
        if reads_validation_paths(recipe.sources, number):
            chosen.append((source, (source.paths == recipe.sources[number - 1].paths and held_out) or found))
            continue
        own = [file for file in found if splits.get(file, wanted) == wanted] or found
        chosen.append((source, own))
        others = set(found) - set(own)
        if others and held_out and wanted == "train" and not reads_validation_paths(recipe.sources, number + 1):
            chosen.append((held_out_source(source, source.paths), held_out))
            others -= set(held_out)
            told.append(f'Source "{source.name}": held out for validation, by name: {some_names(held_out)}')
        elif wanted == "train" and (saved := _saved_validation(recipe, number)):
            chosen.append((held_out_source(source, source.paths), saved))
            told.append(f'Source "{source.name}": its saved split for validation is held out')
        if others:
            told.append(f'Source "{source.name}": not trained on, by name: {some_names(sorted(others))}')
    return replace(recipe, sources=tuple(source for source, _ in chosen)), [found for _, found in chosen], tuple(told)


def _saved_validation(recipe: Recipe, number: int) -> list[FileInfo]:
    """The validation split of a saved DatasetDict, unless the recipe has its own use for that folder or other files."""
    source = recipe.sources[number]
    if len(source.paths) != 1 or sum(s.paths == source.paths or s.name == source.name for s in recipe.sources) > 1:
        return []
    with suppress(UsageError):  # it lacks that split
        if os.path.isfile(os.path.join(source.paths[0], "dataset_dict.json")):
            return readers.list_files(held_out_source(source, source.paths))
    return []


def _without_validation_files(recipe: Recipe, listed: list[list[FileInfo]]) -> list[list[FileInfo]]:
    """A file of `validation_paths` is not trained on, even if its source's folder or glob holds it too."""
    kept = list(listed)
    for number, source in enumerate(recipe.sources):
        if reads_validation_paths(recipe.sources, number):
            held_out = {os.path.realpath(file.url) for file in listed[number]}
            kept[number - 1] = [file for file in listed[number - 1] if os.path.realpath(file.url) not in held_out]
            if not kept[number - 1]:
                raise UsageError(f'All files of source "{source.name}" are in its validation_paths.\nCheck its paths.')
    return kept


def _load_tokenizer(recipe: Recipe) -> TokenizerSpec:
    tokenizer, end, added = recipe.tokenizer, recipe.end_token, recipe.add_special_tokens
    if added:
        tokenizer = with_special_tokens(load_tokenizer(tokenizer, None if end in added else end), added)
    return load_tokenizer(tokenizer, end)


def _find_tokenizer(recipe: Recipe, output: str | None) -> TokenizerSpec:
    """The recipe's tokenizer. If it cannot be fetched, the output's copy of the one with that name stands in."""
    try:
        return _load_tokenizer(recipe)
    except StorageError as error:
        with suppress(StorageError):
            if output and (stored := read_manifest(output).tokenizer).name == recipe.tokenizer:
                copy = TokenizerFiles(
                    stored.name, {name: read_tokenizer(output, stored, name) for name in stored.files}
                )
                logging.getLogger("prebake").warning(f"{str(error).splitlines()[0]} The dataset's own copy is used.")
                spec = load_tokenizer(copy, recipe.end_token)
                lacking = set(recipe.add_special_tokens) - {token.content for token in spec.added}
                return _load_tokenizer(replace(recipe, tokenizer=copy)) if lacking else spec
        raise
