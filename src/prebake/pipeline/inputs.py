"""Everything that a recipe points at, looked up without reading a record."""

from dataclasses import dataclass

from msgspec.structs import replace

from prebake import encoding, sources
from prebake.files import FileInfo
from prebake.recipe.schema import Recipe
from prebake.store.hashing import key_of

# Part of every key. Raise it when the same input and settings must give other shards than before.
BUILD_VERSION = 1


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with the tokenizer's name, and the text of each chat template
    tokenizer: encoding.TokenizerSpec
    transforms: list[encoding.TransformCode | None]
    files: list[list[FileInfo]]
    stamp: str  # equal stamps mean that nothing has changed


def find_inputs(recipe: Recipe) -> Inputs:
    listed = [sources.list_files(source) for source in recipe.sources]
    transforms = [encoding.collect_transform(source, recipe.folder) for source in recipe.sources]
    tokenizer = encoding.load_tokenizer(recipe.tokenizer, recipe.end_token)
    settled = tuple(map(encoding.settle_template, recipe.sources))
    recipe = replace(recipe, tokenizer=tokenizer.name, sources=settled)
    stamp = key_of(
        BUILD_VERSION, replace(recipe, folder=""), tokenizer.key, [code and code.key for code in transforms], listed
    )
    return Inputs(recipe, tokenizer, transforms, listed, stamp)
