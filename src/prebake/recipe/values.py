"""Turn what people write into checked settings."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar, get_args

import msgspec

from prebake.errors import UsageError, suggestion
from prebake.files import censored, display_value
from prebake.recipe.habits import instead_of, settings_for
from prebake.recipe.schema import RowSettings, Settings, Stage

S = TypeVar("S", bound=Settings)

SIZE_KEYS = ("shuffle_window", "max_record_size", "unit_size")
_LIST_KEYS = ("add_special_tokens", "parse_tokens", "validation_paths", "ignore", "keep")  # one item needs no list
_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text, in quotes if it looks like something else",
    "array": "a list",
    "object": "keys with values",
}


def parse_size(size: int | float | str, name: str) -> int:
    """The bytes that a size such as 1000, "20GB" or "1.5 GiB" stands for. `name` is the setting's, for errors."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"{name} is {display_value(size)}, which is not a size. Write it like 500MB, 20GB or 8MiB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def parse_cache_limit(limit: int | str | None) -> int | None:
    return None if limit is None else parse_size(limit, "cache_limit")


def positive_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{name} cannot be {display_value(value)}. Give a whole number, 1 or more.")
    return int(value)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_limit(size: int) -> str:
    """A limit such as max_record_size, which is mostly a whole number of MiB."""
    return f"{size // 2**20} MiB" if size % 2**20 == 0 else format_size(size)


def check_keys(values: Mapping[str, Any], known: tuple[str, ...], place: str) -> None:
    for key in values:
        if key not in known:
            raise UsageError(f'{place}: unknown key "{censored(str(key))}". {_way_past(str(key), known)}')


def _way_past(key: str, known: tuple[str, ...]) -> str:
    if not (advice := instead_of(key)):
        return suggestion(key, known)
    too_late = known == RowSettings.__struct_fields__ and not set(settings_for(key)) <= set(known)
    return advice + " Give it to prepare, since it is no row setting." * too_late


def convert(values: Mapping[str, Any], schema: type[S], place: str) -> S:
    """The `values` as checked settings of this `schema`. An error begins with the `place`, such as a file's name."""
    check_keys(values, schema.__struct_fields__, place)
    plain = {key: _plain(key, value) for key, value in values.items()}
    if "stages" in plain:
        plain["stages"] = _stages(plain["stages"], place)
    for key in ("transform_args", "template_args"):  # they are hashed and stored
        try:
            msgspec.json.encode(plain.get(key), order="deterministic")
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{place}: {key} may hold only what JSON can, with text as keys ({error}).") from None
    try:
        return msgspec.convert(plain, schema, strict=False)  # lax: flags, and YAML's 1e-4, arrive as strings
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        if not path:
            raise UsageError(f"{place}: {cause}.") from None
        key = re.split(r"\W", path)[0]
        raise UsageError(
            f"{place}: {key} cannot be {display_value(values[key])}. {_advice(schema, key, str(values[key]), cause)}"
        ) from None


def _advice(schema: type[Settings], key: str, written: str, cause: str) -> str:
    """What to give for a setting instead. `cause` is msgspec's, such as "Expected `int | null`, got `str`"."""
    if key in ("validation", "train", "max_bad_records"):
        return "Give a share from 0 to 1, such as 0.05 for 5%."
    if key in ("from_row", "from_tokens"):
        return "Give a count, 1 or more, such as 90000, 500M or 9B."
    if words := choices(next(field.type for field in msgspec.structs.fields(schema) if field.name == key)):
        return instead_of(key, written) or suggestion(written, words)
    match = re.match(r"Expected `(\w+)[^`]*`(?: ([<>]=) ([\d.]+))?(?:, got|$)", cause)
    if not match or match[1] not in _TYPES:
        return f"{cause.replace('`', '')}."
    bound = f", {match[3].removesuffix('.0')} or {'more' if match[2] == '>=' else 'less'}" if match[2] else ""
    return f"Give {_TYPES[match[1]]}{bound}."


def choices(annotation: Any) -> tuple[str, ...]:
    """The words that a setting of this type may be, if it is a choice."""
    if isinstance(annotation, str):
        return (annotation,)
    return tuple(word for argument in get_args(annotation) for word in choices(argument))


def with_row_settings(defaults: RowSettings, changes: Mapping[str, Any]) -> RowSettings:
    """The `defaults` with these `changes`, checked."""
    kept = msgspec.structs.asdict(defaults)
    # What the caller asks for now wins over a default that cannot stand beside it.
    if changes.get("packing", "concat") != "concat":
        kept.update(stride=None, attend_across=False)
    if changes.get("packing", "best_fit") != "best_fit":
        kept.update(share_prefixes=False)
    if "epochs" in changes:
        kept.update(num_rows=None)
    return convert({**kept, **changes}, RowSettings, "row settings")


def check_stages(settings: RowSettings, sources: Sequence[str], place: str) -> None:
    """Refuse a stage that does not weigh exactly these sources. With `by`, the names are not known until later."""
    for number, stage in enumerate(() if settings.by else settings.stages, 1):
        if unknown := [name for name in stage.weights if name not in sources]:
            hint = suggestion(unknown[0], sources)
            raise UsageError(f'{place}, stage {number}: there is no source "{unknown[0]}". {hint}')
        if lacking := [name for name in sources if name not in stage.weights]:
            raise UsageError(
                f'{place}, stage {number}: source "{lacking[0]}" has no weight. Give one to every source; 0 leaves it '
                "out."
            )


def _stages(listed: Any, place: str) -> list[Stage]:
    listed = () if listed is None else listed
    if not isinstance(listed, list | tuple) or not all(isinstance(item, Mapping | Stage) for item in listed):
        raise UsageError(f"{place}: stages must be a list such as [{{from_row: 9000, weights: {{web: 1, math: 3}}}}].")
    if any(isinstance(item, Mapping) and "from_step" in item for item in listed):
        raise UsageError(
            f"{place}: a stage has no from_step, since a recipe does not know the batch size.\n"
            "Give from_row, which is the step times the global batch size."
        )
    return [
        item if isinstance(item, Stage) else convert(item, Stage, f"{place}, stage {number}")
        for number, item in enumerate(listed, 1)
    ]


def _count(value: Any) -> Any:
    """A number from "9B", "1.5T" or "90,000". Anything else is left for the schema to judge."""
    match = re.fullmatch(r"(\d[\d,_]*(?:\.\d+)?) *([kmbt]?)", value.strip().lower()) if isinstance(value, str) else None
    if not match or not re.fullmatch(r"\d+([,_]\d{3})*(\.\d+)?", match[1]):
        return value
    count = Fraction(re.sub("[,_]", "", match[1])) * 1000 ** " kmbt".index(match[2] or " ")
    return int(count) if count.denominator == 1 else value


def _plain(key: str, value: Any) -> Any:
    """A value in the form that the schema takes, where people may also write it in another."""
    if key in _LIST_KEYS and isinstance(value, str | None):
        return [value] if value else []
    if key in SIZE_KEYS and value is not None:
        return parse_size(value, key)
    if key == "weights" and isinstance(value, Mapping):
        return {str(name): _plain("weight", weight) for name, weight in value.items()}
    if key == "exclude" and isinstance(value, Iterable | os.PathLike | None) and not isinstance(value, str | Mapping):
        # ids may be numbers, in any collection
        return os.fspath(value) if isinstance(value, os.PathLike) else list(map(str, () if value is None else value))
    if key in ("from_row", "from_tokens"):
        value = _count(value)
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
