"""Builders of chats, and a way to read a mask at a glance."""

from importlib.util import find_spec
from pathlib import Path

from prebake.records.chat.reading import read_messages
from prebake.records.chat.template import ChatTemplate

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
VARIABLES = {"bos_token": "<BOS>", "eos_token": "<EOS>"}

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": _SCHEMA}}]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments='{"city": "Oslo"}', id="abc123456", name="forecast"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, id="abc123456"):
    return {"role": "tool", "content": content, "tool_call_id": id}


def chatml(body="{{ m.content }}", loop="messages", end="<|im_end|>\n"):
    return (
        f"{{% for m in {loop} %}}<|im_start|>{{{{ m.role }}}}\n{body}{{{{ {end!r} }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def load(source, variables=None, stop=("<EOS>",), **options):
    return ChatTemplate(source, VARIABLES | (variables or {}), [], stop, **options)


def stock(name, variables=None, **options):
    return load((TRL_TEMPLATES / f"{name}.jinja").read_text(), variables, **options)


def render(template, messages, tools=None, train_on="replies"):
    return template.render(read_messages(messages, tools), train_on)


def trained(template, messages, tools=None, train_on="replies"):
    text, spans, _ = render(template, messages, tools, train_on)
    return [text[start:end] for start, end in spans]
