"""A vision model's real processor, from transformers: the text that an image becomes, and the tensors."""

import functools
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake.errors import UsageError, require, suggestion
from prebake.images.pictures import UnusableImage
from prebake.order.arrays import Ints
from prebake.tokenizer.processor_config import GIVEN, IMAGE_PROCESSOR
from prebake.tokenizer.spec import TokenizerSpec

_TILED = ("Idefics3Processor", "SmolVLMProcessor")
_PATCHED = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_FIXED = ("LlavaProcessor", "Gemma3Processor")
_TESTED = (*_TILED, *_PATCHED, *_FIXED)
_NO_SETTINGS = {"kwargs", "chat_template", "tokenizer", "image_processor", "video_processor"}
# With these a grey image stays in one channel of bytes. As floats in colour, its tiles would take 200 MB.
_LEAN = dict.fromkeys(("do_convert_rgb", "do_rescale", "do_normalize", "do_pad"), False)
_SMALL = 64  # pixels on each side of the image that stands in where there is none


class Processed(NamedTuple):
    """One image as the model takes it."""

    ids: Ints  # from its first special token to its last
    by_token: dict[str, Ints]  # fields with a value for each of those ids, such as token_type_ids
    tensors: dict[str, NDArray[Any]]  # such as pixel_values


class Processor:
    """Threads may share one."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self._real, self._arguments = _load(spec)
        self._added = np.array([token.id for token in spec.added if not token.content.isspace()])
        self.family: str = json.loads(spec.processor)["processor_class"]
        self.placeholder = str(self._real.image_token)  # what a chat template writes for an image
        # Gemma 3 has a second token for the places of an image's features. No text may spell either.
        self.tokens = {self.placeholder, str(getattr(self._real.tokenizer, "image_token", self.placeholder))}
        if not self.tokens <= {token.content for token in spec.added}:
            raise UsageError(
                f"The tokenizer {spec.name} lacks its processor's image token, {self.placeholder}.\n"
                "Name it in add_special_tokens, or give the processor object as the tokenizer."
            )
        self._texts: dict[Hashable, str] = {}

    @property
    def is_tested(self) -> bool:
        """Whether it is of a family whose packed rows are known to be exact."""
        return self.family in _TESTED

    @property
    def has_grids(self) -> bool:
        """Whether its model gives an image's tokens a time, a height and a width as their position."""
        return self.family in _PATCHED

    @property
    def brackets(self) -> tuple[str, str]:
        """What the model's own template writes before and after the placeholder."""
        return ("<|vision_start|>", "<|vision_end|>") if self.family in _PATCHED else ("", "")

    @property
    def merge_size(self) -> int:
        return int(self._real.image_processor.merge_size)

    def text_for(self, width: int, height: int) -> str:
        """The text that takes the place of the placeholder for an image of this size."""
        images = self._real.image_processor
        try:
            if self.family in _PATCHED and images.do_resize:  # nearly every size has a count of its own
                grid = np.array([[1, 1, images.get_number_of_image_patches(height, width, {})]])
                return str(self._real.replace_image_token({"image_grid_thw": grid}, 0))
            if (grid_key := self._grid(width, height)) not in self._texts:
                blank = _blank(width, height)
                output = self._call(blank.convert("L"), **_LEAN) if self.family in _TILED else self._call(blank)
                [[replaced]] = output["text_replacement_offsets"]
                self._texts[grid_key] = replaced["replacement"]
        except ValueError:  # Qwen's refuses an image that is 200 times as long as it is wide
            raise UnusableImage("has a shape that the processor refuses", "Crop it, or pad it") from None
        except TypeError as error:
            raise UsageError(
                f"The {self.family} fails with its settings: {error}.\n"
                "Check processor_args. Each value needs the form that it has in the model's preprocessor_config.json."
            ) from error
        return self._texts[grid_key]

    def core(self, ids: NDArray[Any]) -> slice:
        """The part of an image's ids that is the same wherever it stands. Plain text around it may join a neighbour."""
        special = np.flatnonzero(np.isin(ids, self._added))
        return slice(int(special[0]), int(special[-1]) + 1)

    def process(self, image: Any, **arguments: Any) -> Processed:
        """Run the processor on a decoded image."""
        output = dict(self._call(image, **arguments))
        ids = output.pop("input_ids")
        core, by_token = self.core(ids[0]), [name for name in output if name.endswith("token_type_ids")]
        left_out = ("attention_mask", "text_replacement_offsets", *by_token)
        tensors = {name: np.asarray(value) for name, value in output.items() if name not in left_out}
        return Processed(ids[0, core], {name: output[name][0, core] for name in by_token}, tensors)

    @functools.lru_cache(maxsize=8)  # noqa: B019  (a process keeps its processors anyway)
    def smallest(self, grey: int = 128) -> Processed:
        """A blank image that takes few tokens."""
        untiled = {"do_image_splitting": False} if self.family in _TILED else {}
        return self.process(_blank(_SMALL, _SMALL, grey), **untiled)

    def differences(self, other: Any) -> list[str]:
        """The settings in which another processor treats images otherwise."""
        ours, theirs = (json.loads(one.image_processor.to_json_string()) for one in (self._real, other))
        shared = sorted(ours.keys() & theirs.keys() - {"image_processor_type"})
        return [name for name in shared if ours[name] != theirs[name]]

    def _grid(self, width: int, height: int) -> Hashable:
        """Equal for sizes that give the same text. Where no rule is known, every size is tried on the processor."""
        images = self._real.image_processor
        if self.family in _TILED and images.do_resize and images.size.longest_edge:
            return tuple(images.get_number_of_image_patches(height, width, {}))
        cropped = self.family == "LlavaProcessor" and images.do_center_crop
        if self.family in _FIXED and (cropped or (images.do_resize and images.size.height)):
            return (width, height) if self._arguments.get("do_pan_and_scan") else ()
        return width, height

    def _call(self, image: Any, **arguments: Any) -> Any:
        return self._real(
            text=[self.placeholder],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="np",
            return_text_replacement_offsets=True,
            **{"do_convert_rgb": True, **self._arguments, **arguments},
        )


_processors: dict[tuple[str, bytes], Processor] = {}


def shared_processor(spec: TokenizerSpec) -> Processor:
    """This process's one processor for a tokenizer. Loading takes seconds, most of them to import transformers."""
    if (key := (spec.key, spec.processor)) not in _processors:
        _processors[key] = Processor(spec)
    return _processors[key]


def hide_torch(spec: TokenizerSpec) -> None:
    """Keep transformers from importing torch, where counting an image's tokens is known to need none.

    That would take seconds and 400 MB. Call it only in a process that runs no code of the user's.
    """
    if spec.processor and json.loads(spec.processor)["processor_class"] in _TESTED:
        for name in ("torch", "torchvision", "torchaudio", "torchcodec"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _blank(width: int, height: int, grey: int = 128) -> Any:
    return require("PIL.Image", "vision").new("RGB", (width, height), (grey,) * 3)


def _load(spec: TokenizerSpec) -> tuple[Any, dict[str, Any]]:
    """The processor, and the arguments of each call. Only classes of transformers itself are used, so no code runs."""
    require("PIL", "vision")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that a CPU machine lacks torch
    transformers = require("transformers", "vision")
    if not hasattr(transformers.ProcessorMixin, "replace_image_token"):
        version = transformers.__version__
        raise UsageError(f"Images need transformers 5.27 or newer, and this is {version}.\nUpgrade it.")
    settings = json.loads(spec.processor)
    name, given, image_settings = settings["processor_class"], settings.get(GIVEN, ()), settings["image_processor"]
    unsupported = f"The processor of {spec.name}, {name}, is not supported"
    try:
        real = getattr(transformers, name, None)
        if not isinstance(real, type) or not issubclass(real, transformers.ProcessorMixin):
            raise UsageError(f"{unsupported}: transformers has no such class.\nUpgrade it, or use another model.")
        with tempfile.TemporaryDirectory() as folder:
            for file, data in {**spec.files, IMAGE_PROCESSOR: json.dumps(image_settings).encode()}.items():
                Path(folder, file).write_bytes(data)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            images = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        processor = _without_video(real, images, tokenizer, settings)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"{unsupported} here: {cause}\nInstall what it needs, or correct processor_args.") from error
    if real.replace_image_token is transformers.ProcessorMixin.replace_image_token:  # type: ignore[attr-defined]
        raise UsageError(f"{unsupported}: it does not say which tokens an image becomes.\nUse another model.")
    known = {*images.valid_kwargs.__annotations__, *inspect.signature(real).parameters} - _NO_SETTINGS
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f'processor_args: {name} has no setting "{unknown[0]}". {suggestion(unknown[0], known)}')
    # A processor has defaults of its own for some settings, which would override the image processor's.
    return processor, {key: image_settings[key] for key in given if key in getattr(real, "images_kwargs", ())}


def _without_video(real: Any, images: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """An instance of a processor's class that lacks its parts for video and audio, which would need torchvision."""
    parts = dict.fromkeys(real.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    taken = {name: value for name, value in settings.items() if name in inspect.signature(real).parameters}
    lenient = type(real.__name__, (real,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**taken | parts)
