"""Seeing that what a Trainer saves has the data's template, added tokens and stop tokens, and that its ids agree."""

import logging
from typing import Any

from transformers import AddedToken

from prebake.records.serving import ServedTokenizer
from prebake.tokenizer.finding import MAIN
from prebake.tokenizer.library import LibraryTokenizer
from prebake.tokenizer.processor import shared_processor

_TEXTS = (
    "Hello, world!",
    "a  1",
    " leading and trailing ",
    "In 1742 it cost $3.50, or 1,234,567.",
    "It's Mr. O'Neil's; they'LL see.",
    "def f(x):\n\tif x:\r\n        return  x_1\n\n\n",
    "naïve café e\u0301 ﬁ Straße Привет 港の灯 مرحبا ٣ 👩‍🚀",
)


def hand_over(served: ServedTokenizer, model: Any, processing_class: Any, aloud: bool) -> None:
    """Give the model the data's stop tokens, and the Trainer's tokenizer its added tokens and chat template.

    Checkpoints, `save_model` and the hub then all get them. With `aloud`, each change is logged.
    """
    if generation := getattr(model, "generation_config", None):
        generation.eos_token_id = served.stop_ids_with(generation.eos_token_id)
        generation._from_model_config = False  # noqa: SLF001  (or transformers may go back to the model's config)
    changes = [served.warning]
    theirs = getattr(processing_class, "tokenizer", processing_class)
    if hasattr(theirs, "get_added_vocab"):
        changes += [_add_tokens(served, theirs), _set_template(served, [processing_class, theirs])]
    for change in filter(None, changes if aloud else ()):
        logging.getLogger("prebake").warning(change)


def _add_tokens(served: ServedTokenizer, theirs: Any) -> str:
    """Add the tokens that follow on from their vocabulary. Any other difference is for `warn_of_tokenizer`."""
    known = theirs.get_vocab()
    size = max(known.values()) + 1
    lacking = sorted((token for token in served.spec.added if token.content not in known), key=lambda token: token.id)
    if not lacking or [token.id for token in lacking] != list(range(size, size + len(lacking))):
        return ""
    flags = ("special", "normalized", "lstrip", "rstrip", "single_word")
    theirs.add_tokens(
        [AddedToken(token.content, **{flag: getattr(token, flag) for flag in flags}) for token in lacking]
    )
    names = ", ".join(repr(token.content) for token in lacking[:5]) + " and more" * (len(lacking) > 5)
    return f"The trainer's tokenizer now has {names}, as that of the data does, and is saved so."


def _set_template(served: ServedTokenizer, owners: list[Any]) -> str:
    wanted = served.templates["default"] if list(served.templates) == ["default"] else served.templates
    if not served.renders_chats or owners[0].chat_template == wanted:
        return ""
    for owner in owners:
        owner.chat_template = wanted
    return "The trainer's tokenizer now has the chat template that the data was rendered with, and is saved so."


def warn_of_tokenizer(served: ServedTokenizer, processing_class: Any) -> None:
    """Compare the two on fixed texts, and on the added tokens of both. No row is read, so a stream builds nothing."""
    theirs = getattr(processing_class, "tokenizer", processing_class)
    if not hasattr(theirs, "encode"):
        return
    has_images = served.spec.processor and hasattr(processing_class, "image_processor")
    if has_images and (names := shared_processor(served.spec).differences(processing_class)):
        logging.getLogger("prebake").warning(
            f"The trainer's processor differs from that of the data in {', '.join(names)}. Training follows the data. "
            "So that a served model sees the same images, call data.save_tokenizer on the saved model's folder."
        )
    ours = LibraryTokenizer(served.spec.files[MAIN])
    added = dict.fromkeys(
        [*(token.content for token in served.spec.added), *getattr(theirs, "get_added_vocab", dict)()]
    )
    for texts in (_TEXTS, [*added, *(f"a{token} b\n{token}c" for token in added)]):
        for text in texts:
            stored = ours.ids(text)
            if (given := list(theirs.encode(text, add_special_tokens=False))) != stored:
                logging.getLogger("prebake").warning(
                    f"The trainer's tokenizer disagrees with that of the data, {served.spec.name}: for {text!r} it "
                    f"gives {given}, and the data holds {stored}. A model that is served with it will see other ids "
                    "than it was trained on. To follow it, pass that object as the tokenizer of prebake.prepare or "
                    "stream; to follow the data, call data.save_tokenizer on the saved model's folder."
                )
                break
