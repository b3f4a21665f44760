"""The test of a `where` setting, which is spelled as in pandas' `query`. It is parsed, and never run as code."""

import ast
import copy
import operator
import re
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from prebake.errors import UsageError, suggestion

OWN_COLUMNS = ("tokens", "trained_tokens")  # every document has these
COLUMN_TYPES: dict[type, str] = {bool: "boolean", int: "number", float: "number", str: "string"}

_PARTS = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[&|]|\s|.""", re.DOTALL)
_ORDERING = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_COMPARING = {ast.Eq: operator.eq, ast.NotEq: operator.ne, **_ORDERING}
_CALCULATING = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_IS_MISSING = {"isna": True, "isnull": True, "notna": False, "notnull": False}
_ALLOWED = "A test has comparisons, in, and, or, not, and column.isna()"
_UNKNOWN = 0.5  # between false and true, so that `and` is the least of its sides and `or` the greatest


class Values(NamedTuple):
    """A value for each document, or one for all. `type` is None for a column in which all are missing."""

    type: str | None
    values: Any
    missing: Any = False


class Where:
    """A test that meets a missing value is neither true nor false, as in SQL, unless its other parts decide it."""

    def __init__(self, text: str) -> None:
        self._text, self._quoted, self._places = text, dict[str, str](), list[int]()
        python = ""
        for match in _PARTS.finditer(text):
            part = {"&": " and ", "|": " or "}.get(match[0], " " if match[0].isspace() else match[0])
            if len(part) > 1 and part[0] == "`":
                self._quoted[f"_quoted_{match.start()}"], part = part[1:-1], f" _quoted_{match.start()} "
            python += part
            self._places += [match.start()] * len(part.encode(errors="replace"))
        self._places = [0, *self._places, len(text)]
        try:
            self._tree = ast.parse(f"({python})", mode="eval").body
            self.names: dict[str, ast.expr] = {}
            self.columns: Mapping[str, Values] | None = None
            self.truth_of(self._tree)
        except UsageError:
            raise
        except SyntaxError as error:
            at = len(f"({python})"[: (error.offset or 1) - 1].encode(errors="replace"))
            raise self._error(at, "it cannot be read", f"{_ALLOWED}; equality is ==") from None
        except (ValueError, RecursionError, MemoryError, OverflowError):
            raise self._error(0, "it cannot be read", _ALLOWED) from None

    def check_names(self, source: str, kept: Collection[str]) -> None:
        for name, node in self.names.items():
            if name not in (known := [*OWN_COLUMNS, *kept]):
                way_out = (
                    f"{suggestion(name, known)} Text needs quotes. To keep the column, prepare again with keep: "
                    f"[{', '.join([*kept, name])}], which tokenizes nothing. If only some sources have it, give where "
                    "as a test for each source's name"
                )
                raise self._error(node.col_offset, f'source "{source}" keeps no column "{name}"', way_out)

    def __call__(self, columns: Mapping[str, Values]) -> tuple[Any, Any]:
        """For each document whether the test holds, and whether a missing value has left it undecided."""
        reader = copy.copy(self)
        reader.columns = columns
        with np.errstate(all="ignore"):
            truth = reader.truth_of(self._tree)
        return truth == 1, truth == _UNKNOWN

    def truth_of(self, node: ast.expr) -> Any:
        found = self._typed(node, "boolean")
        return np.where(found.missing, _UNKNOWN, found.values)

    def _typed(self, node: ast.expr, wanted: str | None) -> Values:
        if (found := self._value(node)).type not in (None, wanted) and wanted:
            way_out = "Compare numbers with numbers, text with text in quotes, and booleans with True or False"
            raise self._error(node.col_offset, f"a {found.type} stands where a {wanted} belongs", way_out)
        return found

    def _value(self, node: ast.expr) -> Values:
        match node:
            case ast.Constant(value) if type(value) in COLUMN_TYPES:
                return Values(COLUMN_TYPES[type(value)], value if isinstance(value, str) else np.float64(value))  # type: ignore[arg-type]
            case ast.Name() | ast.Attribute():
                self.names.setdefault(name := self._name(node), node)
                return Values(None, np.float64(0), True) if self.columns is None else self.columns[name]
            case ast.BoolOp(op, sides):
                join = np.minimum if isinstance(op, ast.And) else np.maximum
                return _boolean(reduce(join, map(self.truth_of, sides)))
            case ast.UnaryOp(ast.Not() | ast.Invert(), side):
                return _boolean(1 - self.truth_of(side))
            case ast.UnaryOp(ast.USub(), side):
                return Values("number", -(number := self._typed(side, "number")).values, number.missing)
            case ast.BinOp(left, op, right) if type(op) in _CALCULATING:
                first, second = self._typed(left, "number"), self._typed(right, "number")
                result = _CALCULATING[type(op)](first.values, second.values)
                return Values("number", result, first.missing | second.missing | np.isnan(result))
            case ast.Compare(left, ops, rights):
                return _boolean(reduce(np.minimum, map(self._compared, [left, *rights], ops, rights)))
            case ast.Call(ast.Attribute(column, method), [], []) if method in _IS_MISSING:
                return Values("boolean", np.equal(self._value(column).missing, _IS_MISSING[method]))
            case ast.Call(ast.Attribute(column, "isin"), [listed], []):
                return _boolean(self._compared(column, ast.In(), listed))
        raise self._error(node.col_offset, "this is not understood", _ALLOWED)

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        first = self._value(left)
        if isinstance(right, ast.List | ast.Tuple | ast.Set) and type(op) in (ast.In, ast.NotIn, ast.Eq, ast.NotEq):
            items = [self._typed(item, first.type) for item in right.elts]
            if any(np.ndim(item.values) or item.type is None for item in items):
                raise self._error(right.col_offset, "a list may hold no column", "Put quotes around text")
            is_listed = np.frompyfunc({item.values for item in items}.__contains__, 1, 1)
            holds = np.equal(is_listed(first.values), isinstance(op, ast.In | ast.Eq))
            return np.where(first.missing, _UNKNOWN, holds).astype(float)
        if type(op) not in _COMPARING:
            raise self._error(right.col_offset, "this is not understood", f"{_ALLOWED}; in takes a list")
        second = self._typed(right, first.type)
        holds = _COMPARING[type(op)](first.values, second.values) if first.type and second.type else False
        return np.where(first.missing | second.missing, _UNKNOWN, holds)

    def _name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._name(node.value)}.{node.attr}"
        if not isinstance(node, ast.Name):
            raise self._error(node.col_offset, "this is not understood", _ALLOWED)
        return self._quoted.get(node.id, node.id)

    def _error(self, offset: int, cause: str, way_out: str) -> UsageError:
        at = self._places[min(offset, len(self._places) - 1)]
        return UsageError(f'where "{self._text}", at character {at + 1}: {cause}.\n{way_out}.')


def _boolean(truth: Any) -> Values:
    return Values("boolean", truth, truth == _UNKNOWN)
