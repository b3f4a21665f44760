"""Warnings about a source that works, but probably not as its author meant."""

import re
from collections.abc import Collection, Iterator

from prebake.recipe.schema import MARKER_KEYS, TEXT_KEYS, Source
from prebake.records.columns import SYSTEM, Record, fold, is_blank, quoted_names
from prebake.records.fields import is_template
from prebake.tokenizer.spec import TokenizerSpec

_PARTS_OF_PROMPTS = frozenset(
    {"system", "system_prompt", "instruction", "prompt", "input", "context", "passage", "history", "choices", "options"}
)


def setting_warnings(
    given: Source, found: Source, records: list[Record], spec: TokenizerSpec, chats: bool
) -> list[str]:
    """The warnings about a source as it was `given` and as it was `found`. `chats` says if it uses a chat template."""
    warnings = list(_unread_escapes(given))
    if chats:
        warnings += _unread_arguments(given, spec)
        if found.images and found.kind in ("completion", "caption"):
            warnings += _unused_beside_images(given, found, records)
    elif found.kind == "completion":
        warnings += _unused_by_completions(given, found, records)
    if not chats and found.kind != "tokens":
        warnings += _start_token_in_dispute(spec)
    return warnings


def _unread_escapes(source: Source) -> Iterator[str]:
    for name in (*TEXT_KEYS, *MARKER_KEYS):
        literal = re.sub(r"\{\{.*?\}\}|\{%.*?%\}", "", getattr(source, name) or "")
        if "\\n" in literal and "\n" not in literal:
            yield (
                f"{name} holds a backslash and an n, which stay as they are. "
                """For a line break write $'...\\n' in bash, or "...\\n" in YAML."""
            )


def _unread_arguments(source: Source, spec: TokenizerSpec) -> Iterator[str]:
    own = source.chat_template or ""
    words = set(re.findall(r"\w+", own if is_template(own) else " ".join(spec.templates.values())))
    if "strftime_now" in words:
        words.add("date")
    if unread := [name for name in source.template_args if name not in words]:
        yield f"the chat template does not read {quoted_names(unread)} of template_args. Check the spelling."


def _start_token_in_dispute(spec: TokenizerSpec) -> Iterator[str]:
    if spec.add_bos_token and not spec.leading and "bos_token" in spec.roles:
        yield (
            "documents get no start token, as tokenizer.json says, but tokenizer_config.json has add_bos_token: true. "
            "If the model expects one, begin the text or the prompt with a template's {{ bos_token }}; "
            "if not, correct the config."
        )
    elif spec.add_bos_token is False and spec.leading:
        yield (
            "documents get a start token, as tokenizer.json says, but tokenizer_config.json has add_bos_token: false. "
            "If the model expects none, set post_processor to null in tokenizer.json; otherwise correct the config."
        )


def _unused(names: Collection[str], found: Source, records: list[Record]) -> list[str]:
    """The columns of these names that some record fills, and that the source does not read."""
    filled = {key: None for record in records for key, value in record.items() if not is_blank(value)}
    return [key for key in filled if fold(key) in names and key not in (found.prompt, found.completion, found.text)]


def _unused_beside_images(given: Source, found: Source, records: list[Record]) -> Iterator[str]:
    unused = _unused((_PARTS_OF_PROMPTS | {"question", "query", "hint"}) - {*SYSTEM}, found, records)
    if unused and not (given.prompt or given.text):
        confirming = f"--prompt {found.prompt}" if found.prompt else f"--text {found.text} --images {found.images}"
        yield (
            f"the question about the image leaves out {quoted_names(unused)}. To include more, give --prompt a "
            f"template, and name the reply with --completion; to confirm it, pass {confirming}."
        )


def _unused_by_completions(given: Source, found: Source, records: list[Record]) -> Iterator[str]:
    unused = _unused(_PARTS_OF_PROMPTS, found, records)
    if unused and not given.prompt:
        yield (
            f'the prompt is "{found.prompt}" alone, without {quoted_names(unused)}. '
            f"To include more, give --prompt a template; to confirm it, pass --prompt {found.prompt}."
        )
    if given.chat_template and not given.kind:
        yield (
            "prompts and completions are joined as written, without the chat_template. "
            "To make chats of them pass --kind alpaca; to confirm it, --kind completion."
        )
