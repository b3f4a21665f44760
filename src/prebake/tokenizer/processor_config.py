"""The settings of a vision model's processor, as one file. Reading them needs neither transformers nor Pillow.

The file is laid out as transformers 5 writes it, with the image processor's settings inside.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from prebake.errors import UsageError

IMAGE_PROCESSOR = "preprocessor_config.json"  # where older models keep the image processor's settings
GIVEN = "prebake_given"  # the names of the settings that came from a recipe
TEMPLATE = "chat_template"  # the processor's own, if that is not the tokenizer's


def gather_processor(read: Callable[[str], dict[str, Any]], tokenizers_template: str | None) -> bytes:
    """Join the files that may hold a processor's settings. Empty if they describe none that takes images.

    `read` gives the content of one of the model's JSON files, by its name without the ending.
    """
    own, image, tokenizer = map(read, ("processor_config", "preprocessor_config", "tokenizer_config"))
    image = dict(own.get("image_processor") or image)
    name = own.get("processor_class") or image.get("processor_class") or tokenizer.get("processor_class")
    if not name or "image_processor_type" not in image:
        return b""
    image.pop("processor_class", None)
    settings = {key: value for key, value in own.items() if key != TEMPLATE}
    # Qwen2.5-VL has shipped a tokenizer whose template knows no images, beside a chat_template.json that does.
    template = own.get(TEMPLATE) or read("chat_template").get(TEMPLATE)
    if isinstance(template, str) and template != tokenizers_template:
        settings[TEMPLATE] = template
    return _encoded(settings | {"processor_class": name, "image_processor": image})


def with_processor_args(config: bytes, args: Mapping[str, Any], tokenizer: str) -> bytes:
    """The settings with a recipe's `processor_args` in place of the model's own."""
    if not args:
        return config
    if not config:
        raise not_a_vision_model("processor_args is set", tokenizer)
    settings = json.loads(config)
    for name, value in args.items():
        holder = settings if name in settings else settings["image_processor"]
        if name.startswith("do_") and not isinstance(value, bool):  # transformers would take "false" for true
            raise UsageError(f"processor_args: {name} is {value!r}.\nGive true or false, without quotes.")
        holder[name] = value
    return _encoded(settings | {GIVEN: sorted(args)})


def own_template(config: bytes) -> str | None:
    """The chat template with which a processor renders images, unless it is the tokenizer's."""
    template: str | None = json.loads(config).get(TEMPLATE)
    return template


def not_a_vision_model(why: str, tokenizer: str) -> UsageError:
    return UsageError(
        f"{why}, but {tokenizer} has no image processor.\n"
        "Give a vision model, or its processor object, as the tokenizer, such as HuggingFaceTB/SmolVLM-256M-Instruct."
    )


def _encoded(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=1, sort_keys=True).encode()
