"""The settings of a vision model's processor, as one file. Reading them needs neither transformers nor Pillow.

The file is laid out as transformers 5 writes it, with the image processor's settings inside.
"""

import json
from collections.abc import Mapping
from typing import Any

from prebake.errors import UsageError

IMAGE_PROCESSOR = "preprocessor_config.json"  # where older models keep the image processor's settings
GIVEN = "prebake_given"  # the names of the settings that came from a recipe


def gather_processor(own: dict[str, Any], image: dict[str, Any], tokenizer: dict[str, Any]) -> bytes:
    """Join the three files that may hold a processor's settings. Empty if they describe none that takes images."""
    image = dict(own.get("image_processor") or image)
    name = own.get("processor_class") or image.get("processor_class") or tokenizer.get("processor_class")
    if not name or "image_processor_type" not in image:
        return b""
    image.pop("processor_class", None)
    settings = {key: value for key, value in own.items() if key != "chat_template"}
    return _encoded(settings | {"processor_class": name, "image_processor": image})


def with_processor_args(config: bytes, args: Mapping[str, Any], tokenizer: str) -> bytes:
    """The settings with a recipe's `processor_args` in place of the model's own."""
    if not args:
        return config
    if not config:
        raise not_a_vision_model("processor_args is set", tokenizer)
    settings = json.loads(config)
    for name, value in args.items():
        (settings if name in settings else settings["image_processor"])[name] = value
    return _encoded(settings | {GIVEN: sorted(args)})


def not_a_vision_model(why: str, tokenizer: str) -> UsageError:
    return UsageError(
        f"{why}, but {tokenizer} has no image processor.\n"
        "Give a vision model, or its processor object, as the tokenizer, such as HuggingFaceTB/SmolVLM-256M-Instruct."
    )


def _encoded(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=1, sort_keys=True).encode()
