"""Why a line is not JSON. Shards store the answer, and the standard library's changes between releases of Python."""

import re

_SPACE = re.compile(r"[ \t\n\r]*")
_SCALAR = re.compile(r"true|false|null|NaN|-?Infinity|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_OPEN_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}(?!\Z))*+')
_EXPECTING = {
    "value": "expecting value",
    "key": "expecting property name enclosed in double quotes",
    ":": "expecting ':' delimiter",
    ",": "expecting ',' delimiter",
}


def first_fault(text: str) -> tuple[str, int]:
    """The cause and the position of the first mistake in invalid JSON. One that is cut short is faulty at its end."""
    closers: list[str] = []
    wanted, position, just_opened = "value", 0, False
    while True:
        position = _end_of(_SPACE, text, position)
        mark = text[position : position + 1]
        may_close, just_opened = just_opened or wanted == ",", False
        if wanted == "," and not closers:
            return "extra data", position
        if may_close and mark == closers[-1]:
            closers.pop()
            wanted, position = ",", position + 1
        elif mark == wanted:
            wanted, position = "key" if mark == "," and closers[-1] == "}" else "value", position + 1
        elif mark == '"' and wanted in ("key", "value"):
            position = _end_of(_OPEN_STRING, text, position)
            if not text.startswith('"', position):
                return _fault_in_string(text, position)
            wanted, position = ":" if wanted == "key" else ",", position + 1
        elif wanted == "value" and mark in ("{", "["):
            closers.append("}" if mark == "{" else "]")
            wanted, position, just_opened = "key" if mark == "{" else "value", position + 1, True
        elif wanted == "value" and (scalar := _SCALAR.match(text, position)):
            wanted, position = ",", scalar.end()
        else:
            return _EXPECTING[wanted], position


def _fault_in_string(text: str, position: int) -> tuple[str, int]:
    if text[position : position + 2] in ("", "\\"):
        return "unterminated string", len(text)
    if text.startswith("\\u", position):
        return "invalid \\uXXXX escape", position + 1
    return "invalid \\escape" if text[position] == "\\" else "invalid control character", position


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
