"""The tokenizer as a trained model must be served with it: with the template and the stop tokens of its data."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from prebake import files
from prebake.errors import UsageError
from prebake.images import PROCESSOR
from prebake.records.fields import is_template
from prebake.store.manifest import TemplateUse, TokenizerEntry, read_tokenizer
from prebake.tokenizer.finding import MAIN, NAMED_TEMPLATES, TokenizerFiles
from prebake.tokenizer.processor_config import GIVEN, IMAGE_PROCESSOR, TEMPLATE
from prebake.tokenizer.spec import TokenizerSpec, load_tokenizer

_NOT_IN_NAMES = re.compile(r"[^\w-]")
_KEPT = ("model_max_length", "padding_side", "processor_class")  # of a tokenizer_config.json that is replaced


class ServedTokenizer(NamedTuple):
    """What must be saved with a model that was trained on a dataset."""

    spec: TokenizerSpec
    templates: dict[str, str]  # by name; the usual one is "default"
    stop_ids: list[int]
    renders_chats: bool
    warning: str

    def save_pretrained(self, folder: str) -> None:
        """Write the files that transformers and vLLM read. A Trainer calls a method of this name."""
        folder = files.absolute(folder)
        before = _read_settings(folder, "tokenizer_config.json")
        config = json.loads(self.spec.files["tokenizer_config.json"]) | {k: before[k] for k in _KEPT if k in before}
        config.pop("chat_template", None)
        files.write(files.join(folder, MAIN), [self.spec.files[MAIN]])
        _write_settings(folder, "tokenizer_config.json", config)
        for name, text in self.templates.items():
            path = (
                "chat_template.jinja"
                if name == "default"
                else f"{NAMED_TEMPLATES}/{_NOT_IN_NAMES.sub('_', name)}.jinja"
            )
            files.write(files.join(folder, path), [text.encode()])
        if self.spec.processor:
            settings = {k: v for k, v in json.loads(self.spec.processor).items() if k not in (GIVEN, TEMPLATE)}
            _write_settings(folder, PROCESSOR, _read_settings(folder, PROCESSOR) | settings)
            _write_settings(folder, IMAGE_PROCESSOR, settings["image_processor"])
        self.save_stop_ids(folder)

    def save_stop_ids(self, folder: str) -> None:
        """Add the stop tokens to a folder's generation_config.json, and keep what else a model has put there."""
        generation = _read_settings(folder, "generation_config.json")
        own = generation.get("eos_token_id", _read_settings(folder, "config.json").get("eos_token_id"))
        generation.pop("_from_model_config", None)  # with it, transformers may go back to config.json
        _write_settings(folder, "generation_config.json", generation | {"eos_token_id": self.stop_ids_with(own)})

    def stop_ids_with(self, own: int | list[int] | None) -> list[int]:
        """A model's own `eos_token_id`, and then the ids that it lacks."""
        return list(dict.fromkeys([*([own] if isinstance(own, int) else own or ()), *self.stop_ids]))


def stored_spec(root: str, entry: TokenizerEntry) -> TokenizerSpec:
    """The copy of its tokenizer that the dataset at `root` keeps."""
    return load_tokenizer(TokenizerFiles(entry.name, {name: read_tokenizer(root, entry, name) for name in entry.files}))


def served_tokenizer(root: str, entry: TokenizerEntry) -> ServedTokenizer:
    """The tokenizer of the dataset at `root`. Of several templates, the first source's becomes the usual one."""
    spec = stored_spec(root, entry)
    templates, stop_ids, used = dict(spec.templates), {spec.end_id: None}, dict[str, str]()
    for use in entry.template_uses:
        if not (chosen := _templates_of(use, spec)) or chosen["default"] in used:
            continue
        templates = templates | {use.source: chosen["default"]} if used else chosen
        used[chosen["default"]] = use.source
        stop_ids |= dict.fromkeys(_ends_of_replies(chosen["default"], use, spec))
    stop_ids |= dict.fromkeys(json.loads(spec.files["generation_config.json"])["eos_token_id"])
    names = [f'"{name}"' for name in used.values()]
    warning = ""
    if len(names) > 1:
        warning = (
            f"The sources {', '.join(names)} use different chat templates, or different template_args. The saved "
            f"tokenizer uses that of {names[0]}, and keeps the others under the names of their sources."
        )
    return ServedTokenizer(spec, templates, list(stop_ids), bool(used), warning)


def save_tokenizer(root: str, entry: TokenizerEntry, folder: str) -> None:
    served = served_tokenizer(root, entry)
    served.save_pretrained(folder)
    if served.warning:
        logging.getLogger("prebake").warning(served.warning)


def _templates_of(use: TemplateUse, spec: TokenizerSpec) -> dict[str, str]:
    """The templates that a source's chats went through, with its `template_args` as their defaults."""
    chosen, given = spec.templates, use.chat_template
    if given:
        chosen = {"default": given if is_template(given) else spec.templates.get(given, "")}
    if not chosen.get("default"):
        return {}
    return {name: _with_defaults(text, use.template_args, spec) for name, text in chosen.items()}


def _with_defaults(template: str, variables: dict[str, Any], spec: TokenizerSpec) -> str:
    read, lines = set(re.findall(r"\w+", template)), []
    for name, value in variables.items():
        if name.isidentifier() and name in read and name != "date":  # a served model is told the true date
            given = "" if name in spec.roles else f"{name} if {name} is defined else "
            lines.append(f"{{%- set {name} = {given}{value!r} -%}}\n")
    return "".join(lines) + "{{- '' }}" * bool(lines) + template


def _ends_of_replies(template: str, use: TemplateUse, spec: TokenizerSpec) -> Iterator[int]:
    """The tokens that end a reply under this template, where they are no stop tokens already."""
    from prebake.records.chat.dialect import Dialect
    from prebake.records.chat.environment import CompiledTemplate
    from prebake.records.chat.turns import learn_turns

    dialect = Dialect(CompiledTemplate(template, {**spec.roles, **use.template_args}))
    turns = learn_turns(dialect, [token.content for token in spec.added], spec.stop)
    longest_first = sorted(spec.added, key=lambda token: -len(token.content))
    # Only the last reply's ending counts: gpt-oss ends earlier ones with a token that also ends its reasoning.
    endings = turns.endings[:1] or [turns.openers[role] for role in ("user", "tool") if role in turns.openers]
    for ending in (*endings, *turns.call_endings):
        last = next((token for token in longest_first if ending.endswith(token.content)), None)
        if last and (last.special or ending in endings):  # after a plain </tool_call> another call may come
            yield last.id


def _read_settings(folder: str, name: str) -> dict[str, Any]:
    url = files.join(folder, name)
    try:
        return dict(json.loads(files.read(url)))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{files.display(url)} is not a JSON object: {error}.\nCorrect it, or remove it.") from None


def _write_settings(folder: str, name: str, settings: dict[str, Any]) -> None:
    files.write(files.join(folder, name), [json.dumps(settings, indent=2, sort_keys=True).encode(), b"\n"])
