"""Other tools' layouts of a chat, each brought to OpenAI's chat form by one entry in a table.

Keys are in lower case here, as `values.fields` leaves them.
"""

import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from prebake.errors import BadRecord
from prebake.messages import IMAGES_NEED
from prebake.records.chat.switches import SWITCHES, is_trained
from prebake.records.values import excerpt, fields, parse_json

Keys = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
TEXT_ONLY = f"{IMAGES_NEED} Otherwise, remove it with a transform"
CACHE_CONTROL = "cache_control"  # a request to Anthropic's servers, which no model sees
_CAPITAL_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = (*REASONING_KEYS, "summary_text", "reasoning_text")
_OTHER_MEDIA = ("inlinedata", "inline_data", "filedata", "file_data", "document")  # Gemini's and Bedrock's
_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "tooluseid", "toolcallid", "id")
# What Anthropic's and OpenAI's results may hold besides text and images. As JSON it would be an id or base64.
_RESULT_BLOCKS = ("document", "search_result", "tool_reference", "browser_state", "input_file")
_CUT_OFF = ("incomplete", "in_progress", "max_tokens", "model_context_window_exceeded")
_FOR_THE_SERVER = (CACHE_CONTROL, "allowed_callers", "defer_loading", "eager_input_streaming")  # in a tool
_NO_PLACE = (
    "Chat templates have no place for it. Rewrite it as text or as a function's call, or drop it, in a transform"
)


class Part(NamedTuple):
    """A piece of a message's content. `value` is its text, a tool call, or the whole message of a tool's result."""

    kind: Literal["content", "reasoning", "call", "result"]
    value: Any
    trained: bool = True


def _first(keys: Keys, names: tuple[str, ...]) -> Any:
    return next((keys[name] for name in names if name in keys), None)


def _call(keys: Keys) -> Part:
    if "name" not in keys:  # the call is the part's value, as an object or as JSON text
        return Part("call", _first(keys, ("value", "content", "text")) or keys)
    caller = keys.get("caller")
    by_code = ["caller"] if isinstance(caller, dict) and caller.get("type") not in (None, "direct") else []
    for key in (*filter(keys.get, ("namespace", "toolset_name")), *by_code):
        raise BadRecord(f"a call with the {key} {excerpt(keys[key])} is not supported", _NO_PLACE)
    arguments = _first(keys, ("arguments", "input", "args", "parameters"))
    return Part("call", {"id": _first(keys, _ID_KEYS), "name": keys["name"], "arguments": arguments})


def _result(keys: Keys) -> Part:
    body = _first(keys, ("content", "output", "response", "result", "value", "text"))
    if "tooluseid" in keys and isinstance(body, list):  # Bedrock's blocks have no type
        body = [{"type": "text", **fields(block, "a part of the content")} for block in body]
    if isinstance(body, list) and not keys.keys().isdisjoint(("tool_use_id", "call_id")):
        read_parts([block for block in body if isinstance(block, dict) and block.get("type") in _RESULT_BLOCKS])
    if keys.get("status") == "running":
        raise BadRecord('a result with the status "running" is not supported', _NO_PLACE)
    message = {"role": "tool", "content": body, "tool_call_id": _first(keys, _ID_KEYS), "name": keys.get("name")}
    return Part(
        "result", message | {"is_error": keys.get("is_error") or keys.get("status") in ("error", "failed") or None}
    )


def _bedrock_reasoning(keys: Keys) -> Part:
    return Part("reasoning", fields(keys.get("reasoningtext", {}), "the reasoning").get("text", ""))


def _reasoning(item: Keys) -> Keys:
    """The parts of OpenAI's reasoning are paragraphs."""
    texts = (part.value for part in read_parts(item.get("content") or item.get("summary") or []))
    return {"role": "assistant", "reasoning": "\n\n".join(filter(None, texts))}


# Content parts that are more than text, by their type or by the key that holds them.
_PARTS: dict[str, Callable[[Keys], Part]] = {
    "tool_use": _call,  # Anthropic
    "tool_result": _result,
    "redacted_thinking": lambda _: Part("reasoning", ""),
    "tooluse": _call,  # Bedrock
    "toolresult": _result,
    "reasoningcontent": _bedrock_reasoning,
    "functioncall": _call,  # Gemini
    "functionresponse": _result,
    "function_call": _call,
    "function_response": _result,
    "tool_call": _call,  # LLaMA-Factory
    "tool_response": _result,
}

# Entries of a list of messages that have a type and no role (OpenAI's Responses API), as messages.
_ITEMS: dict[str, Callable[[Keys], Keys]] = {
    "function_call": lambda item: {"role": "assistant", "tool_calls": [_call(item).value]},
    "function_call_output": lambda item: fields(_result(item).value, "a message"),
    "reasoning": _reasoning,
}

# What holds tool definitions in place of OpenAI's `function`, and where they keep their parameters.
_TOOL_HOLDERS = ("functiondeclarations", "function_declarations", "toolspec")  # Gemini, Bedrock
_SCHEMA_KEYS = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")


def as_message(keys: Keys) -> Keys | None:
    """An entry of a list of messages with a role, or None for reasoning that is only there in encrypted form."""
    kind, has_role = keys.get("type"), "role" in keys or "from" in keys
    if keys.get("clear_at") == "next_user_message":
        raise BadRecord('a message that is shown for one turn only ("clear_at") is not supported', _NO_PLACE)
    if kind in ("message", "reasoning", "function_call") and keys.get("role", "assistant") == "assistant":
        _check_finished(keys)
    if keys.get("phase") == "final_answer":  # as every reply is in other layouts
        del keys["phase"]
    if kind == "message":
        return {key: value for key, value in keys.items() if key not in ("type", "id", "status")}
    if "parts" in keys and not has_role:  # Gemini gives a tool's result no role
        return keys | {"role": "user"}
    if not isinstance(kind, str) or (has_role and kind != "additional_tools"):
        return keys
    if kind not in _ITEMS:
        way_out = f'{_NO_PLACE}. If it is a message, give it a "role"'
        raise BadRecord(f"an item of type {excerpt(kind)} is not supported", way_out)
    message = _ITEMS[kind](keys) | {key: keys[key] for key in SWITCHES if key in keys}
    return None if kind == "reasoning" and not message["reasoning"] else message


def _check_finished(keys: Keys) -> None:
    """A reply that the server cut off would teach the model to stop there."""
    for key in ("status", "stop_reason"):
        if keys.get(key) in _CUT_OFF and is_trained(keys):
            raise BadRecord(
                f"this reply was cut off: its {key} is {excerpt(keys[key])}",
                'Give it "weight": 0, or to train it as it is, remove that key, in a transform',
            )


def holds_parts(body: Any) -> bool:
    """Whether a tool's result is a list of content parts rather than data."""
    kinds = ("text", "input_text", "output_text", "input_image", "input_audio", "tool_result", "tool_response")
    return isinstance(body, list) and any(
        isinstance(part, dict) and (part.get("type") in kinds or part.get("type") in MEDIA_KEYS) for part in body
    )


def read_parts(body: Any) -> list[Part]:
    """The content of a message, which may be text, one part or a list of parts."""
    if body is None or isinstance(body, str):
        return [Part("content", body or "")]
    if type(body) is int:
        return [Part("content", str(body))]
    return [_read_part(entry) for entry in (body if isinstance(body, list) else [body]) if not is_cache_point(entry)]


def is_cache_point(entry: Any) -> bool:
    """Whether this is Bedrock's request to cache what precedes it, among parts or tools."""
    return isinstance(entry, dict) and entry.get("cachePoint") is not None


def _read_part(entry: Any) -> Part:
    keys = {"text": entry} if isinstance(entry, str) else fields(entry, "a part of the content")
    holder = next((key for key in (*MEDIA_KEYS, *_OTHER_MEDIA, *_PARTS) if key in keys), "text")
    kind = str(keys.get("type") or holder).lower()
    if kind in _PARTS:
        inner = keys.get(kind)
        part = _PARTS[kind](fields(inner, "a part of the content") if isinstance(inner, dict) else keys)
    elif kind in _TEXT_TYPES or kind in _REASONING_TYPES:
        text = _first(keys, ("text", kind, "content", "value"))
        if text is None and "json" in keys:
            text = json.dumps(keys["json"], ensure_ascii=False, default=str)
        part = Part("reasoning" if kind in _REASONING_TYPES or keys.get("thought") is True else "content", text)
    else:
        is_medium = any(word in kind for word in (*MEDIA_KEYS, *_OTHER_MEDIA))
        raise BadRecord(
            f"a content part of type {excerpt(kind)} is not supported", TEXT_ONLY if is_medium else _NO_PLACE
        )
    if part.kind in ("content", "reasoning") and not isinstance(part.value, str):
        raise BadRecord(f"the content should be text or a list of text parts, not {excerpt(entry)}")
    return part if is_trained(keys) else part._replace(trained=False)


def tool_definitions(tool: Keys) -> list[Keys]:
    """The definitions that one entry of a list of tools holds, each with its schema under `parameters`."""
    if (held := _first(tool, _TOOL_HOLDERS)) is not None:
        inner = held if isinstance(held, list) else [held]
        found = [definition for entry in inner for definition in tool_definitions(fields(entry, "a tool"))]
        return [_with_json_types(definition) for definition in found]
    tool = {key: value for key, value in tool.items() if key not in _FOR_THE_SERVER}
    if "name" not in tool or "parameters" in tool or (key := next(filter(tool.get, _SCHEMA_KEYS), None)) is None:
        return [tool]
    schema = tool[key]
    schema = schema["json"] if isinstance(schema, dict) and schema.keys() == {"json"} else schema
    left_out = (key, "type") if tool.get("type") == "custom" else (key,)  # Anthropic's word for a function
    return [{**{name: value for name, value in tool.items() if name not in left_out}, "parameters": schema}]


def _with_json_types(schema: Any) -> Any:
    """Gemini writes the types of a schema in capitals, and models have learned those of JSON Schema."""
    if isinstance(schema, list):
        return list(map(_with_json_types, schema))
    if not isinstance(schema, dict):
        return schema
    lowered = {"type": schema["type"].lower()} if schema.get("type") in _CAPITAL_TYPES else {}
    return {key: _with_json_types(value) for key, value in schema.items()} | lowered


def inside(value: Any, key: str) -> Any:
    """The value of a key in a column that holds an object, or that object as JSON text. None if there is none."""
    if isinstance(value, str) and f'"{key}"' in value and value.lstrip().startswith("{"):
        value = parse_json(value, f'the column that holds "{key}"')
    return value.get(key) if isinstance(value, dict) else None
