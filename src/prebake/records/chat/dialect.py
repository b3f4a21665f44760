"""The form in which a template wants its messages, learned by trying each form on it."""

import functools
import itertools
import json
import re
from collections import deque
from typing import TYPE_CHECKING, Any

from prebake.errors import BadRecord, UsageError, printable
from prebake.records.chat.layouts import REASONING_KEYS
from prebake.records.chat.messages import Message
from prebake.records.chat.tools import arguments_of
from prebake.records.columns import IMAGE

if TYPE_CHECKING:
    from prebake.records.chat.environment import CompiledTemplate

# The words of the probing chats: no template holds them, and no change of case alters them.
QUESTION, ANSWER, AGAIN, RULE, RESULT, VALUE, NAME, PURPOSE = (f"_7041{number}_" for number in range(8))
CALL_ID = "call00000"  # Mistral's templates insist on nine letters and digits
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": PURPOSE, "parameters": _SCHEMA}}]


def say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def probing_call(arguments: Any = None, content: str = "", count: int = 1, with_id: bool = True) -> Message:
    function = {"name": NAME, "arguments": arguments or {"key": VALUE}}
    call = {"type": "function", "function": function} | ({"id": CALL_ID} if with_id else {})
    return say("assistant", content, tool_calls=[call] * count)


class _Watched(dict[str, Any]):
    """A message that adds to `asked` every key that a template looks up in it."""

    def __init__(self, message: Message, asked: set[object]) -> None:
        super().__init__(message)
        self._asked = asked

    def __contains__(self, key: object) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> "_Watched":
        return _Watched(dict(self.items()), self._asked)


class Dialect:
    """Renders chats with one template."""

    def __init__(self, template: "CompiledTemplate") -> None:
        self._template = template
        self._parts = False  # content is a list of parts
        self._no_content: str | None = ""  # the content of a reply that only calls tools
        self._roles: dict[str, str] = {}  # those that the template knows by another name
        if template.mentions("environment") and not template.mentions("tool"):
            self._roles["tool"] = "environment"
        self.reads = functools.lru_cache(maxsize=1024)(self._reads)
        self._takes_object = self._takes_string = self._needs_ids = True
        self.shows_ids = False  # if it does not, only their order ties results to their calls
        self._learn_content()
        self.has_calls = self._learn_calls()
        question, answer = say("user", QUESTION), say("assistant", ANSWER)
        self.has_tools = NAME in self.probe([question, answer], TOOLS)
        self.has_text_beside_calls = ANSWER in self.probe([question, probing_call(content=ANSWER)], TOOLS)
        # A template that prints any role it is given would invent a header that its model has never seen.
        if RULE not in self.probe([say("developer", RULE), question, answer]) or not template.mentions("developer"):
            self._roles["developer"] = "system"

    def _reads(self, role: str, key: str) -> bool:
        """Whether the template looks at this key in a message of this role, or prints all of its keys."""
        chat = [say("user", QUESTION), say("assistant", ANSWER)]
        chats = [[say(role, RULE), *chat] if role in ("system", "developer") else chat]
        if role in ("assistant", "tool"):
            chats.append(self.convert_calls([chat[0], probing_call(), say("tool", RESULT), chat[1]]))
        asked: set[object] = set()
        for messages in chats:
            watched = [_Watched(one | {key: AGAIN}, asked) if one["role"] == role else one for one in messages]
            if AGAIN in self._try(watched, None) or key in asked:
                return True
        return False

    @functools.cached_property
    def result_tag(self) -> str | None:
        """The name of the tag that the template puts around a tool's result even if the result has it already."""

        def text(result: str) -> str:
            calls = [probing_call()] if self.has_calls else [say("assistant", ANSWER)]
            return self.probe([say("user", QUESTION), *calls, say("tool", result), say("assistant", ANSWER)])

        wrapped = re.search(rf"<(\w+)>\s*{RESULT}\s*</\1>", text(RESULT))
        twice = wrapped and re.search(rf"<{wrapped[1]}>\s*<{wrapped[1]}>", text(wrapped[0]))
        return wrapped[1] if wrapped and twice else None

    @functools.cached_property
    def default_system(self) -> str:
        """The system prompt that the template writes for a chat without one."""
        chat = [say("user", QUESTION), say("assistant", ANSWER)]
        before, found, after = self.probe([say("system", RULE), *chat]).partition(RULE)
        match = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", self.probe(chat), re.DOTALL)
        return match[1].strip() if found and match else ""

    @functools.cached_property
    def has_documents(self) -> bool:
        chat = [say("user", QUESTION), say("assistant", ANSWER)]
        try:
            return self.render(chat, None, documents=[{"title": NAME, "text": VALUE}]) != self._try(chat, None)
        except BadRecord:
            return True  # it wants them in another form

    @functools.cached_property
    def _takes_images(self) -> bool:
        """Whether the template writes a placeholder for an image among the parts. If not, it gets text with marks."""

        def text(*parts: Message) -> str:
            question = {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}
            return self._try([question, say("assistant", ANSWER)], None)

        with_image = text({"type": "image"})
        return self._parts or (QUESTION in with_image and "'image'" not in with_image and with_image != text())

    def _learn_content(self) -> None:
        chat = [say("user", QUESTION), say("assistant", ANSWER)]
        problem, keeps_system = "leaves out one of them", {}
        for self._parts in (False, True):
            try:
                text = self.render(chat, None)
            except BadRecord as error:
                problem = problem if self._parts else error.cause.partition("template ")[2]
                continue
            if QUESTION in text and ANSWER in text and f"'{ANSWER}'" not in text:
                keeps_system[self._parts] = RULE in self._try([say("system", RULE), *chat], None)
        if keeps_system:
            self._parts = max(keeps_system, key=lambda parts: keeps_system[parts])
            return
        raise UsageError(
            f"Given one question and one answer, the chat template {problem.replace('this chat', 'them')}.\n"
            "Give it the variables that it needs with --template-args, or name another with --chat-template."
        )

    def _learn_calls(self) -> bool:
        def rendered(arguments: Any, with_id: bool = True) -> str:
            text = self._try([say("user", QUESTION), probing_call(arguments, with_id=with_id)], TOOLS)
            # Neither printed as Python would, nor encoded twice.
            return text if VALUE in text and "{'key'" not in text and '\\"key' not in text else ""

        as_object, as_string = {"key": VALUE}, json.dumps({"key": VALUE})
        options = []
        for self._no_content in ("", None):
            from_object, from_string = rendered(as_object), rendered(as_string)
            if text := from_object or from_string:
                options.append((text, self._no_content, bool(from_object), from_string == text))
        if not options:
            self._no_content = ""
            return False
        # The shorter text has neither an empty block nor the word None.
        text, self._no_content, self._takes_object, self._takes_string = min(options, key=lambda option: len(option[0]))
        optional = CALL_ID in text and rendered(as_object if self._takes_object else as_string, with_id=False)
        self._needs_ids, self.shows_ids = not optional, CALL_ID in text
        return True

    def probe(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """The text of a made-up chat; empty if the template rejects it."""
        return self._try(self.convert_calls(messages), tools, prompt)

    def _try(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt=prompt)
        except BadRecord:
            return ""

    def convert_calls(self, messages: list[Message]) -> list[Message]:
        """With arguments in the form that the template encodes once, and ids that tie each result to its call."""
        converted, unanswered, numbers = [], deque[Any](), itertools.count(1)
        for message in messages:
            if "tool_calls" in message:
                calls = [call | {"function": self._convert(call["function"])} for call in message["tool_calls"]]
                if self._needs_ids:
                    for call in calls:
                        call.setdefault("id", f"call{next(numbers):05}")
                unanswered = deque(calls)
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and unanswered:
                call, given = unanswered.popleft(), message.get("tool_call_id")
                if given is None and "id" in call:
                    message = message | {"tool_call_id": call["id"]}
            converted.append(message)
        return converted

    def _convert(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        if isinstance(arguments, str) and not self._takes_string:
            arguments = arguments_of(function)
        elif isinstance(arguments, dict) and not self._takes_object:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return function | {"arguments": arguments}

    def render(
        self,
        messages: list[Message],
        tools: Any,
        plain: bool = False,
        prompt: bool = False,
        tags: tuple[str, str] | None = None,
        documents: Any = None,
        own_variables: dict[str, Any] | None = None,
    ) -> str:
        if self._parts or not plain:
            messages = [self._reshape(message) for message in messages]
        variables = {"messages": messages, "add_generation_prompt": prompt}
        if own_variables:
            variables = own_variables | variables
        if tools:
            variables["tools"] = tools
        if documents:
            variables["documents"] = documents
        try:
            return self._template.render(variables, tags)
        except (BadRecord, UsageError):  # it is over its budget
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(
                f"the chat template rejects this chat ({printable(str(error)[:300]) or type(error).__name__})",
                "Reshape the chat with a transform, or name another template with --chat-template",
            ) from None

    def _reshape(self, message: Message) -> Message:
        message = message.copy()
        message["role"] = self._roles.get(message["role"], message["role"])
        if "reasoning" in message:
            message.update(dict.fromkeys(REASONING_KEYS, message["reasoning"]))
        if "tool_calls" in message and not message["content"]:
            message["content"] = self._no_content
        elif isinstance(message["content"], list):
            pass
        elif IMAGE in message["content"] and self._takes_images:
            texts = [[{"type": "text", "text": text}] * bool(text) for text in message["content"].split(IMAGE)]
            message["content"] = texts[0] + [part for text in texts[1:] for part in ({"type": "image"}, *text)]
        elif self._parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message
