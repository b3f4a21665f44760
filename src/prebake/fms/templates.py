"""Templates over a record, rendered as fms-hf-tuning renders them: a null prints as None, and a list as in Python."""

import functools
import re
from typing import TYPE_CHECKING, Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError

from prebake.errors import BadRecord, UsageError
from prebake.records.budget import DEFAULT_SIZE, BudgetedSandbox
from prebake.records.columns import Record
from prebake.records.fields import render_record, template_failure

if TYPE_CHECKING:
    from prebake.records.chat.environment import CompiledTemplate

_SPACED_NAME = re.compile(r"\{\{\s*(\w[\w.-]*(?: +\w[\w.-]*)+)\s*\}\}")


@functools.cache
def compile_jinja(template: str, old: bool, followed: bool) -> Template:
    """A handler's template. An `old` one may name a column with spaces, as in {{ the name }}.

    Jinja drops a template's last line break, unless it is `followed` by the end token.
    """
    environment = BudgetedSandbox(undefined=StrictUndefined, keep_trailing_newline=followed)

    def by_name(match: re.Match[str]) -> str:
        try:
            environment.parse(match[0])
        except TemplateSyntaxError:
            return f"{{{{ element['{match[1]}'] }}}}"
        return match[0]

    try:
        return environment.compile_checked(_SPACED_NAME.sub(by_name, template) if old else template)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"the template is not valid Jinja: {error.message}\n"
            "A column whose name has spaces is written {{ element['the name'] }}."
        ) from None


def render_jinja(template: Template, record: Record, special_tokens: dict[str, str]) -> str:
    return render_record(template, {**special_tokens, **record, "element": record}, record, "", DEFAULT_SIZE)


@functools.cache
def _compile_chat(template: str, variables: tuple[tuple[str, str], ...]) -> "CompiledTemplate":
    from prebake.records.chat.environment import CompiledTemplate

    return CompiledTemplate(template, dict(variables))


def render_record_as_chat(template: str, record: Record, special_tokens: dict[str, str]) -> str:
    """The text of a chat template that takes the whole record as its `messages`."""
    compiled = _compile_chat(template, tuple(special_tokens.items()))
    variables: dict[str, Any] = {name: record.get(name) for name in ("tools", "documents")}
    try:
        return compiled.render({**variables, "messages": record, "add_generation_prompt": False})
    except (BadRecord, UsageError):  # it is over its budget
        raise
    except Exception as error:
        raise template_failure("the template", error, record) from None
