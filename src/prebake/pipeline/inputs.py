"""Everything that a recipe points at, looked up without reading a record."""

import re
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from prebake import encoding, sources
from prebake.files import FileInfo
from prebake.recipe.schema import Recipe
from prebake.store.hashing import canonical, key_of

# Part of every key. Raise it when the same input and settings must give other shards than before.
BUILD_VERSION = 1

# What S3, Google Cloud, CloudFront and Azure sign with. Other parameters may say which file is meant.
_SIGNING = re.compile(
    r"(?<=[?&])(x-(amz|goog)-[\w-]+|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy|sig|se|st)=[^&]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with the tokenizer's name, and the text of each chat template
    tokenizer: encoding.TokenizerSpec
    transforms: list[encoding.TransformCode | None]
    files: list[list[FileInfo]]
    stamp: str  # equal stamps mean that nothing has changed


def unsigned(value: Any) -> str:
    """JSON that stays the same when the addresses in it are signed anew."""
    return re.sub(r'"https?://[^"?]*\?[^"]*', lambda url: _SIGNING.sub("", url[0]), canonical(value).decode())


def find_inputs(recipe: Recipe) -> Inputs:
    listed = [sources.list_files(source) for source in recipe.sources]
    transforms = [encoding.collect_transform(source, recipe.folder) for source in recipe.sources]
    tokenizer = encoding.load_tokenizer(recipe.tokenizer, recipe.end_token)
    settled = tuple(map(encoding.settle_template, recipe.sources))
    recipe = replace(recipe, tokenizer=tokenizer.name, sources=settled)
    codes = [code and code.key for code in transforms]
    stamp = key_of(BUILD_VERSION, unsigned(replace(recipe, folder="")), tokenizer.key, codes, unsigned(listed))
    return Inputs(recipe, tokenizer, transforms, listed, stamp)
