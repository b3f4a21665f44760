"""Jinja's sandbox, set up so that a template renders as it does under transformers."""

import functools
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from prebake.errors import UsageError
from prebake.records.budget import DEFAULT_SIZE, BudgetedSandbox, render_within_budget
from prebake.records.values import remembered

DEFAULT_DATE = "2024-07-26"  # the one that Llama 3's templates fall back on

# The variables that a generation block prints before and after its body.
TAG_OPEN, TAG_CLOSE = "_generation_open", "_generation_close"

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"})
_READING_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "lower", "upper"}),
}


class Sandbox(BudgetedSandbox, ImmutableSandboxedEnvironment):
    """Answers the commonest accesses, all of which the sandbox allows, without its slow general checks."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, self)
            if value is not self and not callable(value):
                return value
        elif attribute in (_LOOP_ATTRIBUTES if kind is LoopContext else _READING_METHODS.get(kind, ())):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and obj.__name__ in _READING_METHODS.get(type(obj.__self__), ()):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


class GenerationTags(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (nodes.Output([nodes.Name(name, "load")]) for name in (TAG_OPEN, TAG_CLOSE))
        return nodes.Scope([before, *body, after]).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return remembered(_dumps, value, bool(ensure_ascii), indent, separators and tuple(separators), bool(sort_keys))


def _dumps(value: Any, *options: Any) -> str:
    return _encoder(*options).encode(value)


@functools.lru_cache(maxsize=8)
def _encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _clock(date: Any) -> Callable[[str], str]:
    try:
        return datetime.fromisoformat(str(date)).strftime
    except ValueError:
        raise UsageError(f'The date in template_args, "{date}", is not a date.\nWrite it as {DEFAULT_DATE}.') from None


@functools.cache
def _environment() -> Sandbox:
    extensions = [GenerationTags, loopcontrols]
    environment = Sandbox({"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.globals.update({"raise_exception": _raise_exception, TAG_OPEN: "", TAG_CLOSE: ""})
    return environment


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    try:
        return _environment().compile_checked(source)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}\n"
            "Correct it, or name another with --chat-template."
        ) from None
    except (SyntaxError, RecursionError) as error:
        raise UsageError(f"The chat template cannot be compiled: {error}.\nCorrect it.") from None


@functools.lru_cache(maxsize=8)
def variables_of(source: str) -> frozenset[str]:
    """The variables that a valid chat template takes from outside, besides its functions."""
    return frozenset(meta.find_undeclared_variables(_environment().parse(source)))


class CompiledTemplate:
    """A chat template with its variables bound. `max_size` is the source's max_record_size."""

    def __init__(self, source: str, variables: Mapping[str, Any], max_size: int = DEFAULT_SIZE) -> None:
        self._template = _compile(source)
        self.has_tags = _has_tags(source)
        self._variables = {**_environment().globals, "tools": None, "documents": None, **variables}
        self._source = source
        self._max_size = max_size
        if "strftime_now" in source:
            self._variables["strftime_now"] = _clock(variables.get("date", DEFAULT_DATE))

    def mentions(self, word: str) -> bool:
        """Whether the template holds `word` as a string of its own."""
        return f"'{word}'" in self._source or f'"{word}"' in self._source

    def render(self, variables: dict[str, Any], tags: tuple[str, str] | None = None) -> str:
        """The text, with `tags` around each generation block. Raises whatever the template does."""
        variables = self._variables | variables
        if tags:
            variables[TAG_OPEN], variables[TAG_CLOSE] = tags
        return render_within_budget(self._template, variables, self._max_size, len(variables["messages"]))


@functools.lru_cache(maxsize=8)
def _has_tags(source: str) -> bool:
    names = _environment().parse(source).find_all(nodes.Name) if "endgeneration" in source else ()
    return any(name.name == TAG_OPEN for name in names)
