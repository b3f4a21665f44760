"""Tool definitions and tool calls, from their several spellings to OpenAI's."""

import ast
import json
import marshal
from typing import Any

from prebake.errors import BadRecord
from prebake.records.chat.layouts import is_cache_point, tool_definitions
from prebake.records.values import excerpt, fields, parse_json, share, without_nulls

_MOST_CACHED = 2**17  # bytes
_MOST_KNOWN = 64
_known: dict[tuple[bytes, bool], list[dict[str, Any]] | None] = {}  # many records offer the same tools


class AsWritten(list[Any]):
    """Tool definitions that keep their own shape, as another trainer would give them to the template."""


def read_tools(tools: Any, null_filled: bool) -> list[dict[str, Any]] | None:
    """The definitions in OpenAI's form. The result may be shared with other chats, and must not be changed."""
    try:
        written = marshal.dumps(tools, 2) if tools else b""  # equal only for equal types in the same order
    except ValueError:  # it takes no subclasses
        written = b""
    if not 0 < len(written) < _MOST_CACHED:
        return _read_tools(tools, null_filled)
    if (definitions := _known.get(key := (written, null_filled))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = definitions = _read_tools(tools, null_filled)
        share([definitions, *definitions, *(tool.get("function", tool) for tool in definitions)] if definitions else ())
    return definitions


def _read_tools(tools: Any, null_filled: bool) -> list[dict[str, Any]] | None:
    # Null is a value in its own right for these keys of a schema, unless a table has filled in others too.
    real_nulls = ("default", "const")
    null_filled = null_filled or without_nulls(tools, real_nulls) != tools
    definitions = _objects(tools, "the tools", () if null_filled else real_nulls)
    if isinstance(tools, AsWritten):
        return definitions or None
    entries = (fields(entry, "a tool") for entry in definitions if not is_cache_point(entry))
    return [_tool(tool) for entry in entries for tool in tool_definitions(entry)] or None


def read_calls(calls: Any, null_filled: bool) -> list[dict[str, Any]]:
    return [_call(call) for call in _objects(calls, "a tool call", () if null_filled else None)]


def arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as an object. Some files have encoded them twice."""
    arguments, what = function["arguments"], f"the arguments of the call to {excerpt(function['name'])}"
    for _ in range(2):
        arguments = parse_json(arguments, what) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict | None):
        raise BadRecord(f"{what} should be an object, not {excerpt(arguments)}")
    return arguments or {}


def read_written_calls(calls: Any, null_filled: bool) -> list[dict[str, Any]]:
    """The value of `function_calls`, which may also hold a call on each line as Python writes it: tide(port="Oban")."""
    if not isinstance(calls, str) or calls.lstrip().startswith(("{", "[{", "[]")):
        return read_calls(calls, null_filled)
    try:
        values = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(calls.strip()).body]
        nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
        return [_call(_written_call(node)) for node in nodes]
    except (SyntaxError, ValueError, TypeError, MemoryError):
        if calls.lstrip().startswith("["):
            return read_calls(calls, null_filled)
        raise BadRecord(
            f'the chat template does not read "function_calls", and {excerpt(calls)} cannot be made a tool call',
            'Write each call as JSON or as name(key="value"), or name a template that reads that key',
        ) from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))  # true, false or null


def _written_call(node: ast.AST) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("not a call with named arguments")
    arguments = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": json.loads(json.dumps(arguments))}


def _objects(value: Any, what: str, real_nulls: tuple[str, ...] | None) -> list[Any]:
    """One object or a list of them, any of which may be written as JSON. Nulls inside JSON text are always real."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    elif real_nulls is not None:
        value = without_nulls(value, real_nulls)
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [parse_json(item, what) if isinstance(item, str) else item for item in items]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        tool["function"] = fields(tool["function"], "a tool's function")
    elif "name" in tool and tool.get("type", "function") == "function":
        tool.pop("type", None)
        tool = {"type": "function", "function": tool}
    function = tool.get("function", {})
    if isinstance(function.get("parameters"), str) and function["parameters"].lstrip().startswith("{"):
        function["parameters"] = parse_json(function["parameters"], "a tool's parameters")
    return tool


def _call(value: Any) -> dict[str, Any]:
    call = fields(value, "a tool call")
    if "function" in call:
        function = fields(call["function"], "a tool call's function")
    else:
        function, call = call, {key: call.pop(key) for key in ("id", "type") if key in call}
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRecord(f"the tool call {excerpt(value)} has no name")
    spelling = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    arguments = function.pop(spelling, {})
    if not isinstance(arguments, dict | str):
        raise BadRecord(f"the arguments of the call to {excerpt(name)} should be an object, not {excerpt(arguments)}")
    function["arguments"] = arguments if isinstance(arguments, dict) or arguments.strip() else {}
    call.setdefault("type", "function")
    call["function"] = function
    return call
