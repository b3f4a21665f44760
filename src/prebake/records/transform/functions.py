"""A transform that is given as a function: what it consists of, and a copy of it for the workers.

Two runs must agree on whether a function has changed, and pickles do not: they hold file names, line numbers and the
order of sets. So the function is walked instead. The user's own code counts by its bytecode and all that it refers to,
and what belongs to an installed library by its name.
"""

import dis
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from prebake import identity
from prebake.errors import UsageError
from prebake.recipe.schema import PickledFunction
from prebake.records.transform.code import file_of, is_library_file, local_sources

_CACHED = type(functools.cache(len))
# What Python and its libraries note on a class or a module for themselves.
_BOOKKEEPING = frozenset(
    "__builtins__ __cached__ __dict__ __doc__ __file__ __firstlineno__ __loader__ __module__ __name__ __package__ "  # noqa: SIM905
    "__path__ __slotnames__ __spec__ __warningregistry__ __weakref__ _abc_impl".split()
)


def pickle_function(function: Callable[..., Any]) -> PickledFunction:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    walk = _Walk()
    try:
        key = walk.key(function)
        # Workers get the user's modules as they are in memory now, since the files may have been edited or be absent.
        with ExitStack() as registered:
            for module in walk.modules:
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    registered.callback(cloudpickle.unregister_pickle_by_value, module)
            _Pickler(file := io.BytesIO()).dump(function)
        return PickledFunction(name, key, file.getvalue(), tuple(sorted(walk.files)))
    except UsageError:
        raise
    except Exception as error:
        culprit = f' It uses "{walk.names[-1]}".' if walk.names else ""
        raise UsageError(
            f"The transform {name} cannot be sent to the workers: {error}.{culprit}\n"
            "Make open files, connections and locks inside the function, and let it capture only plain values."
        ) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also copies a function of the user's under `functools.cache`, which pickle would look for by its name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED) and _Walk().is_own(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Walk:
    """Goes through a function and all that it refers to, making their key and noting the user's modules."""

    def __init__(self) -> None:
        self.modules: set[ModuleType] = set()  # the user's own, which workers must not import
        self.files: set[str] = set()  # that hold the code
        self.names: list[str] = []  # of the variables that are being walked, for an error to name
        self._open: dict[int, int] = {}  # the values that are being walked, which a value may refer back to
        self._done: dict[int, tuple[str, Any]] = {}  # each key with its value, which keeps that value's id in use

    def key(self, value: Any) -> str:
        """A name for this value, which is the same in every process."""
        if type(value) in (type(None), bool, int, float, complex, str):
            return ascii(value) if type(value) is not int else hex(value)
        if type(value) in (bytes, bytearray):
            return identity.content_key([value])[0]
        if id(value) in self._done:
            return self._done[id(value)][0]
        depth = len(self._open)
        if id(value) in self._open:
            return f"up {depth - self._open[id(value)]}"
        self._open[id(value)] = depth
        key = identity.key_of(type(value).__name__, self._parts(value))
        del self._open[id(value)]
        self._done[id(value)] = key, value
        return key

    def _parts(self, value: Any) -> list[str]:
        kind = type(value)
        if kind in (list, tuple):
            return list(map(self.key, value))
        if kind in (set, frozenset):
            return sorted(map(self.key, value))
        if kind is dict:
            return [self.key(part) for pair in value.items() for part in pair]
        if kind is CodeType:
            return list(map(self.key, _code_parts(value)))
        if isinstance(value, ModuleType):
            return self._variables(vars(value)) if self.is_own(value.__name__) else [value.__name__]
        if isinstance(value, type):
            if not self.is_own(value.__module__):
                return [value.__module__, value.__qualname__]
            return [value.__name__, self.key(value.__bases__), *self._variables(vars(value))]
        if isinstance(value, FunctionType):
            return self._function(value)
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a compiled function, or one that is wrapped as by functools.cache
            return [str(getattr(value, "__module__", "")), reduced, self.key(getattr(value, "__wrapped__", None))]
        return [self.key(list(part) if isinstance(part, Iterator) else part) for part in reduced]

    def _function(self, function: FunctionType) -> list[str]:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        captured = {name: cell.cell_contents for name, cell in cells}
        if not self.is_own(module):
            # A library's function is known by its name, but one that it has just made may hold the user's values.
            made_on_call = "<locals>" in code.co_qualname and not _is_library_name(function)
            return [str(module), function.__qualname__, *(self._variables(captured) if made_on_call else ())]
        self.files.add(file_of(code, function.__globals__))
        steps = list(_instructions(code))
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        imported = sorted(set(_imported(steps, function.__globals__.get("__package__") or "")))
        return [
            *map(self.key, (code, function.__defaults__, function.__kwdefaults__, vars(function))),
            *self._variables(captured),
            *self._variables({name: function.__globals__[name] for name in used & function.__globals__.keys()}),
            *(self.key(local_sources(name)) for name in imported),
        ]

    def _variables(self, variables: Any) -> list[str]:
        parts = []
        for name in sorted(variables.keys() - _BOOKKEEPING):
            self.names.append(name)
            parts += [name, self.key(variables[name])]
            self.names.pop()
        return parts

    def is_own(self, name: str | None) -> bool:
        """Whether this module is the user's own, and not an installed library."""
        module = sys.modules.get(name or "")
        if name == "__main__" or module is None:  # a script, a notebook's cell, or code that was run by `exec`
            return True
        folders = vars(module).get("__path__", ())  # a folder without __init__.py is a package too
        path = vars(module).get("__file__") or next((f"{folder}/__init__.py" for folder in folders), "")
        if not path.endswith(".py") or module.__name__.partition(".")[0] == "prebake" or is_library_file(path):
            return False
        self.modules.add(module)
        return True


def _is_library_name(function: FunctionType) -> bool:
    """Whether a library offers this very function under its name, as it does one that it has decorated."""
    module = sys.modules.get(function.__module__)
    offered = getattr(module, function.__qualname__, None) is function
    return offered and is_library_file(getattr(module, "__file__", None) or os.curdir)


def _code_parts(code: CodeType) -> tuple[Any, ...]:
    """What code does, without where it was written."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, code.co_varnames, signature


def _imported(steps: list[dis.Instruction], package: str) -> Iterator[str]:
    """Every module that the import statements among these steps could mean, as `a.b` for `from a import b`."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            start = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
            if module := ".".join(filter(None, [start, step.argval])):
                yield from (module, *(f"{module}.{name}" for name in names.argval or ()))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of some code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
