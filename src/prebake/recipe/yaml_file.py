"""Read a recipe's YAML file, and refuse the slips that YAML itself would let pass."""

from collections import Counter
from typing import Any

import yaml

from prebake import files
from prebake.errors import UsageError
from prebake.recipe.aliases import TooManyAliases, load_yaml
from prebake.recipe.schema import MARKER_KEYS, TEXT_KEYS


def read_yaml(path: str) -> dict[str, Any]:
    """The keys and values of the recipe in this file, as they are written."""

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            """YAML would silently keep the last of two equal keys."""
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if node not in checked and (twice := [key for key in keys if keys[key] > 1]):
                place = f"{files.display(path)}, line {node.start_mark.line + 1}"
                raise UsageError(f'{place}: the key "{files.censored(twice[0])}" is given twice. Keep one.')
            for key, value in node.value:
                if key.value in (*TEXT_KEYS, *MARKER_KEYS) and value.value == "" and not value.style:
                    place = f"{files.display(path)}, line {key.start_mark.line + 1}"
                    raise UsageError(f"{place}: {key.value} has no value. Put quotes around one that starts with #.")
            checked.add(node)  # merging other mappings into it may well repeat keys
            super().flatten_mapping(node)

    checked: set[yaml.MappingNode] = set()
    text = b""
    try:
        written = load_yaml(text := files.read(path), Loader)
    except UsageError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{files.display(path)}: no such recipe file. Check the path.") from None
    except TooManyAliases as error:
        raise UsageError(
            f"{files.display(path)} is refused: {error}.\nPut settings that all sources share at the top level."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{files.display(path)} is not valid YAML: {_yaml_fault(error, text)}") from None
    if not isinstance(written, dict):
        raise UsageError(f"{files.display(path)} is not a recipe: it needs the keys tokenizer and sources.")
    return written


def _yaml_fault(error: Exception, text: bytes) -> str:
    """The cause and the way out. YAML's own words quote the file, so they are left out where that shows a secret."""
    marks = [mark for name in ("context_mark", "problem_mark") if (mark := getattr(error, name, None))]
    lines = text.replace(b"\0", b"").decode(errors="replace").splitlines()  # UTF-16 has the zeros
    quoted = [line for mark in marks for line in lines[mark.line : mark.line + 1]] if marks else lines
    if any({"@", "?"} & set(line.partition("://")[2]) for line in quoted):
        where = f"see line {marks[-1].line + 1}, column {marks[-1].column + 1}" if marks else "a value cannot be read"
        return f"{where}. The text is not shown, as an address in it may hold a secret.\nPut each address in quotes."
    cause = str(error).replace('in "<byte string>", ', "")
    way_out = "Indent with spaces" if "'\\t'" in cause else "Put quotes around a value that holds { or : or *"
    return f"{cause}\n{way_out}."
