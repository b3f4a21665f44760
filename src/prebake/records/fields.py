"""A setting such as `text` or `prompt`: the name of a column, or a Jinja template over the record."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinMethodType
from typing import Any

from prebake.errors import BadRecord, UsageError
from prebake.records.columns import Record, as_text, fold, quoted_names, required, spellings
from prebake.records.values import map_strings

Inspect = Callable[[str], str]  # sees, and may replace, each string of the user's data


def is_template(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


class Field:
    """Reads the value of the setting called `name` from each record.

    A template sees the `variables` besides the columns, and may write up to `max_size` bytes.
    """

    def __init__(self, setting: str, name: str, variables: Mapping[str, Any], max_size: int) -> None:
        self._max_size = max_size
        self._setting = setting
        self._name = name
        self._variables = variables
        self._template: Any = None
        if is_template(setting):
            self._compile()

    def _compile(self) -> None:
        from jinja2 import TemplateSyntaxError, meta

        try:
            self._template = _environment().compile_checked(self._setting)
            self._used = meta.find_undeclared_variables(_environment().parse(self._setting))
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The template given as {self._name} is not valid Jinja: {error.message}\n"
                "A column whose name has spaces is written {{ record['the name'] }}."
            ) from None

    def column(self, record: Record) -> Any:
        """The value as the record holds it; None for a template."""
        return None if self._template else required(record, self._setting, self._name)

    def text(self, record: Record, inspect: Inspect) -> str:
        if self._template is None or self._setting in record:
            return inspect(as_text(required(record, self._setting, self._name), self._setting))
        return render_record(self._template, self._context(record, inspect), record, self._name, self._max_size)

    def _context(self, record: Record, inspect: Inspect) -> dict[str, Any]:
        context = dict(self._variables)
        for name in self._used:
            key = name if name in record else spellings(record).get(fold(name))
            if key is not None:
                context[name] = _null()(name=name) if record[key] is None else map_strings(record[key], inspect)
            elif name == "record":
                context[name] = map_strings(record, inspect)
        return context


def render_record(template: Any, variables: dict[str, Any], record: Record, name: str, max_size: int) -> str:
    """The text of a template over a record. `name` is that of the setting which holds the template, if there is one."""
    from prebake.records import budget

    try:
        text = budget.render_within_budget(template, template.environment.globals | variables, max_size)
    except (BadRecord, UsageError):
        raise
    except Exception as error:  # a template can raise whatever Python can
        raise template_failure(f"the {name} template" if name else "the template", error, record) from None
    return budget.check_rendered(text, max_size)


def template_failure(template: str, error: Exception, record: Record) -> BadRecord:
    """The bad record for an error that a template over a record raised."""
    cause = f"{template} failed: {error}; this record has {quoted_names(record)}"
    return BadRecord(cause, "Correct the template or the record")


def _null_printed(name: str) -> BadRecord:
    return BadRecord(f"the template prints {name}, which is null", "Give it a default, as in {{ column or '' }}")


@functools.cache
def _null() -> Any:
    from jinja2 import Undefined

    class Null(Undefined):
        """A null column: false in a test, and an error wherever it would have become the word "None"."""

        def __str__(self) -> str:
            raise _null_printed(f'"{self._undefined_name}"')

    return Null


def _printed(value: Any) -> Any:
    if value is None:
        raise _null_printed("a value")
    if isinstance(value, list | tuple | dict | Iterator):
        raise BadRecord("the template prints a list or an object", "Pass it through `| join` or `| tojson`")
    if isinstance(value, BuiltinMethodType):
        raise BadRecord(f'the template prints the method "{value.__name__}"', "Call it, with ()")
    return as_text(value, "a value") if isinstance(value, bool | bytes) else value


@functools.cache
def _environment() -> Any:
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    from prebake.records.budget import BudgetedSandbox

    class KeysFirst(BudgetedSandbox, ImmutableSandboxedEnvironment):
        """`order.items` is the data's "items", if it has them, and not the method of every dict."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

    def tojson(value: Any, indent: int | None = None) -> str:
        """Plain JSON. Jinja's own filter would escape it for HTML and sort the keys."""
        return json.dumps(None if isinstance(value, _null()) else value, ensure_ascii=False, indent=indent)

    options = {"undefined": StrictUndefined, "keep_trailing_newline": True, "finalize": _printed}
    environment = KeysFirst({"tojson": tojson}, **options)
    environment.tests["none"] = lambda value: value is None or isinstance(value, _null())
    return environment
