"""Read YAML. Refuse aliases that would expand to gigabytes, and the slips in a recipe that YAML itself lets pass."""

from collections import Counter
from typing import Any

import yaml

from prebake import files
from prebake.errors import UsageError
from prebake.recipe.schema import MARKER_KEYS, TEXT_KEYS

MAX_VALUES = 1_000_000
MAX_CHARACTERS = 50_000_000


class TooManyAliases(yaml.YAMLError):
    """Its message is a cause, without a place or a full stop."""


def load_yaml(text: str | bytes, loader_class: Any = yaml.SafeLoader) -> Any:
    """As `yaml.load`, but raises `TooManyAliases` before any alias or merge key is expanded."""
    loader = loader_class(text)
    try:
        if (root := loader.get_single_node()) is None:
            return None
        values, characters = _expanded_size(root, {})
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise TooManyAliases(
                f"with its aliases (*name) written out, it has more than {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters"
            )
        return loader.construct_document(root)
    finally:
        loader.dispose()


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, tuple[int, int] | None]) -> tuple[int, int]:
    """The values and characters that a node stands for. Each node is measured once, however often it is repeated."""
    if isinstance(node, yaml.ScalarNode):
        return 1, len(node.value)
    if node not in known:
        known[node] = None
        children = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        sizes = [_expanded_size(child, known) for child in children]
        known[node] = 1 + sum(values for values, _ in sizes), sum(characters for _, characters in sizes)
    if (size := known[node]) is None:
        raise TooManyAliases(f"the value at line {node.start_mark.line + 1} holds an alias of itself")
    return size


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
