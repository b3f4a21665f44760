"""Which chat template a source uses."""

import functools
import os
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from prebake import files
from prebake.errors import BadRecord, UsageError
from prebake.recipe.schema import Source
from prebake.records.columns import fold, follows_fms
from prebake.records.fields import is_template
from prebake.tokenizer.spec import TokenizerSpec, load_templates
from prebake.tokenizer.specials import written_by

if TYPE_CHECKING:
    from prebake.records.chat.template import ChatTemplate

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_FILE_ENDINGS = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def settle_template(source: Source) -> Source:
    """Put a template's text in place of the name of its file or model, so that an edit to it changes the settings."""
    given = source.chat_template
    if not given or is_template(given) or (re.fullmatch(r"[\w-]+", given) and not os.path.isfile(given)):
        return source
    on_hub = _HUB_NAME.fullmatch(given) and not given.endswith(_FILE_ENDINGS) and not os.path.exists(given)
    if on_hub or os.path.isdir(given):
        return msgspec.structs.replace(source, chat_template=_template_of_model(given))
    try:
        text = files.read(files.absolute(given)).decode("utf-8-sig")
        if files.unsealed(given).endswith(".json"):  # a tokenizer_config.json or chat_template.json
            text = msgspec.json.decode(text)["chat_template"]
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(f"There is no chat template file at {files.redact(given)}. Check the path.") from None
    except (ValueError, KeyError, TypeError):
        text = ""
    if not isinstance(text, str) or not is_template(text):
        raise UsageError(f"{files.redact(given)} holds no Jinja template in UTF-8. Give a file that does.")
    return msgspec.structs.replace(source, chat_template=text)


def _template_of_model(name: str) -> str:
    try:
        templates = load_templates(name)
    except UsageError as error:
        raise UsageError(f"The chat_template {name} is no file, and no model gave it.\n{error}") from None
    if not is_template(templates.get("default", "")):
        raise UsageError(f"The model {name} has no chat template. Name an instruction-tuned one, or a Jinja file.")
    return templates["default"]


def template_text(source: Source, spec: TokenizerSpec) -> str:
    """The text of all the chat templates that a source may use, to search in."""
    own = source.chat_template or ""
    return own if is_template(own) else "\n".join(spec.templates.values())


def with_added_tokens(source: Source, added: Sequence[str], spec: TokenizerSpec) -> Source:
    """The source, whose data may spell the tokens that the recipe adds, unless they are its template's."""
    if not added or source.prepared:
        return source
    written = written_by(template_text(source, spec), spec)
    tokens = dict.fromkeys((*source.parse_tokens, *(token for token in added if token not in written)))
    return msgspec.structs.replace(source, parse_tokens=tuple(tokens))


class Templates:
    """A source's chat templates, compiled on first use. Some tokenizers keep a second one for chats with tools."""

    def __init__(self, source: Source, spec: TokenizerSpec, as_written: bool = False) -> None:
        """With `as_written`, and for fms-hf-tuning's configs, what a template gives is not put right."""
        self._as_written = as_written or follows_fms(source)
        self.source = source
        self._spec = spec
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)
        self._usual = functools.cache(lambda tools: self._compiled(self._text(tools), ()))
        self.exist = bool(source.chat_template or spec.templates)

    def get(self, tools: bool = False, variables: dict[str, Any] | None = None) -> "ChatTemplate":
        """The template for a chat with or without tools. `variables` are the record's own, and must be `usable`."""
        if not variables:
            return self._usual(tools)
        # A switch such as enable_thinking can change how a reply opens, so the template is probed anew for each value.
        switches = tuple(sorted((name, repr(value), value) for name, value in variables.items() if _is_switch(value)))
        try:
            return self._compiled(self._text(tools), switches)
        except UsageError:
            self.get(tools)  # raises if the record is not to blame
            names = ", ".join(f"{name}={written}" for name, written, _ in switches)
            raise BadRecord(f"the chat template does not work with this record's {names}") from None

    def usable(self, tools: bool, variables: dict[str, Any]) -> dict[str, Any]:
        """Those of a record's variables that the template reads, and that a record may set."""
        from prebake.records.chat.environment import variables_of

        read = variables_of(self._text(tools)) - {"messages", "add_generation_prompt", *self._spec.roles}
        return {name: value for name, value in variables.items() if name in read}

    def _text(self, tools: bool) -> str:
        spec = self._spec
        choice = self.source.chat_template or ("tool_use" if tools and "tool_use" in spec.templates else "default")
        if is_template(choice):
            return choice
        if choice in spec.templates:
            return spec.templates[choice]
        if spec.templates:
            raise UsageError(
                f'The tokenizer {spec.name} has no chat template named "{choice}", and no file has that name.\n'
                f"Give --chat-template a Jinja file, or one of: {', '.join(sorted(spec.templates))}."
            )
        raise UsageError(
            f"Chats need a chat template, and the tokenizer {spec.name} has none.\n"
            "Use the tokenizer of an instruction-tuned model, or give a Jinja file with --chat-template."
        )

    def _compile(self, text: str, switches: tuple[tuple[str, str, Any], ...]) -> "ChatTemplate":
        from prebake.records.chat.template import ChatTemplate
        from prebake.records.chat.turns import lacking_tokens

        source, spec = self.source, self._spec
        added = [token.content for token in spec.added]
        template = ChatTemplate(
            text,
            {**spec.roles, **source.template_args, **{name: value for name, _, value in switches}},
            added,
            spec.stop,
            source.response_marker,
            source.instruction_marker,
            source.train_on,
            source.max_record_size,
            needs_reasoning="reasoning" not in map(fold, source.ignore),
            as_written=self._as_written,
        )
        known = [*added, *spec.stop]
        if not self._as_written and (lacking := lacking_tokens(template.dialect, template.endings, known)):
            raise UsageError(
                f"The chat template ends a reply with {template.endings[0]}, which is no token of {spec.name}, so a "
                "model would not learn to stop.\n"
                f"Use the template's own tokenizer, or pass --add-special-tokens {shlex.join(lacking)} and resize the "
                "model's embeddings."
            )
        return template


def _is_switch(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and len(value) <= 16 and value.isidentifier())
