"""Jinja's sandbox, with limits on how long a template works on one record and on how much it writes.

The sandbox alone keeps a template from running code, but not from looping for days or filling the memory. So each
template is compiled with a check in its loops and macros, and around the values that it stores and prints.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from time import monotonic, thread_time
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from prebake.errors import BadRecord, UsageError
from prebake.recipe.values import format_limit

SECONDS = 5.0  # of CPU time for one record
SECONDS_PER_MESSAGE = 0.01  # more for a chat, since many templates compare each message with all the others
DEFAULT_SIZE = 128 * 2**20  # where no source says what max_record_size is
_LEAST_ROOM = 2**20  # characters; the made-up chats that probe a template must fit under any max_record_size
_REWRITES = 8  # how often each character may be printed, since a macro's text is printed again by its caller
_MOST_BITS = 2**16  # of a product or a power
_GROWING = ("center", "indent", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice", "tojson", "replace", "join")


class _Budget:
    """The time and the size that the current rendering may still use."""

    __slots__ = ("cpu_deadline", "max_size", "next_check", "printable", "room", "seconds")

    def __init__(self, max_size: int, seconds: float) -> None:
        self.max_size, self.seconds = max_size, seconds
        self.room = max(2 * max_size, _LEAST_ROOM)  # for one value; a chat is also rendered with marks in it
        self.printable = _REWRITES * self.room
        self.next_check = monotonic() + 0.1
        self.cpu_deadline: float | None = None

    def check_time(self) -> None:
        """Fail once the CPU time is used up, so that a busy machine fails nothing. It is slow, so is called rarely."""
        if self.cpu_deadline is None:
            self.cpu_deadline = thread_time() + self.seconds
        elif thread_time() > self.cpu_deadline:
            # Not a bad record: which records were skipped would depend on the machine.
            raise UsageError(
                f"A template has worked on one record for more than {self.seconds:.0f} seconds, which is the limit.\n"
                "Look for a loop or a macro in it that does not end, or divide the record."
            )
        self.next_check = monotonic() + 0.1

    def check_size(self, size: int) -> None:
        if size > self.room:
            raise _too_much_text(self.max_size)


class _Current(threading.local):
    budget = _Budget(DEFAULT_SIZE, SECONDS)  # each thread sets its own before it renders


_current = _Current()


def _too_much_text(max_size: int) -> BadRecord:
    cause = f"the template makes more than {format_limit(max_size)} of this record"
    return BadRecord(cause, "Correct the template, or raise --max-record-size")


def check_rendered(text: str, max_size: int) -> str:
    """Return a template's text, unless it is larger than a record may be."""
    if 4 * len(text) > max_size and len(text.encode(errors="surrogatepass")) > max_size:
        raise _too_much_text(max_size)
    return text


def render_within_budget(template: Template, variables: dict[str, Any], max_size: int, messages: int = 0) -> str:
    """Render a template of a `BudgetedSandbox`. `variables` must include the environment's globals."""
    _current.budget = _Budget(max_size, SECONDS + SECONDS_PER_MESSAGE * messages)
    # Template.render would copy the globals twice, and rewrite the traceback of each error.
    return _concat(template.root_render_func(Context(template.environment, variables, None, template.blocks)))


def _concat(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    _current.budget.check_size(sum(map(len, pieces)))
    return "".join(pieces)


@pass_context  # or else Jinja would call it only once, when it compiles the template
def _tick(_: Context, value: None) -> None:
    if monotonic() > _current.budget.next_check:
        _current.budget.check_time()


def _stored(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _current.budget.check_size(len(value))
    return value


def _printed(value: Any) -> Any:
    if isinstance(value, str):
        budget = _current.budget
        budget.printable -= len(value)
        if budget.printable < 0:
            raise _too_much_text(budget.max_size)
    return value


def _check_growth(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuse a filter or a method of this name before it makes a huge text out of small arguments."""
    arguments = list(arguments)
    texts = [argument for argument in arguments if isinstance(argument, str)]
    size = max((argument for argument in arguments if isinstance(argument, int)), default=0)
    if name == "replace" and isinstance(subject, str) and len(texts) > 1:
        size = subject.count(texts[0]) * len(texts[1])
    elif name == "indent" and isinstance(subject, str):
        size = (subject.count("\n") + 1) * max([size, *map(len, texts)])
    elif name == "join":
        lists = [value for value in (subject, *arguments) if isinstance(value, list | tuple | range)]
        glue = subject if isinstance(subject, str) else "".join(texts[:1])
        size = sum(len(glue) + (len(item) if isinstance(item, str) else 1) for items in lists for item in items)
    _current.budget.check_size(size)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters its context before their value

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if len(args) > first + 1 or kwargs:
            _check_growth(name, args[first], (*args[first + 1 :], *kwargs.values()))
        return function(*args, **kwargs)

    return checked


def _through(name: str, value: nodes.Node) -> nodes.Node:
    is_built = not isinstance(value, nodes.Const | nodes.TemplateData | nodes.Name | nodes.Getattr | nodes.Sub)
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno) if is_built else value


def _walks_the_chat(node: nodes.Node) -> bool:
    if not isinstance(node, nodes.For) or node.recursive:
        return False
    walked = node.iter.node if isinstance(node.iter, nodes.Getitem) else node.iter
    return isinstance(walked, nodes.Name) and walked.name == "messages"


class _AddChecks(NodeTransformer):
    def generic_visit(self, node: nodes.Node, repeated: bool = False) -> nodes.Node:
        repeats = isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block)
        node = super().generic_visit(node, repeated or repeats)
        # The outermost loop over the messages ends by itself, and is where a check would cost the most.
        if repeats and (repeated or not _walks_the_chat(node)):
            tick = nodes.Filter(nodes.Const(None), "_tick", [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(tick).set_lineno(node.lineno))  # type: ignore[attr-defined]
        elif isinstance(node, nodes.Assign):
            node.node = _through("_stored", node.node)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_printed", child) for child in node.nodes]  # type: ignore[misc]
        return node


class BudgetedSandbox(SandboxedEnvironment):
    """Its templates must come from `compile_checked`, and be rendered by `render_within_budget`."""

    intercepted_binops = frozenset(("*", "**"))
    concat = staticmethod(_concat)

    def __init__(self, filters: Mapping[str, Callable[..., Any]] = {}, **options: Any) -> None:
        super().__init__(**options)
        self.filters.update(filters, _tick=_tick, _stored=_stored, _printed=_printed)
        self.filters.update({n: _checked_filter(n, self.filters[n]) for n in _GROWING if n in self.filters})
        del self.filters["random"], self.globals["lipsum"]  # the same record must always give the same text

    def compile_checked(self, source: str) -> Template:
        _current.budget = _Budget(0, SECONDS)  # Jinja works out constant expressions now, unless that fails
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(obj, "__name__", "")) in _GROWING:
            _check_growth(name, getattr(obj, "__self__", None), (*args, *kwargs.values()))
        return super().call(context, obj, *map(_stored, args), **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = (left.bit_length() - 1) * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise OverflowError("a number is too large")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(times, int):
                _current.budget.check_size(len(items) * times)
        return super().call_binop(context, operator, left, right)
