"""Tiny vision models of each family, their real processors, and chats for them."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers as t
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.images.drawing import draw, saved
from tests.support import sentences

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("smolvlm", "smolvlm2", "llava", "gemma3", "qwen2.5", "qwen3")

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_TEXT |= {"initializer_range": 0.3}  # large weights make a wrong position or a leak plain to see
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_TILES = ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3))]
_QWEN = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def _tokenizer(special, end, start="<s>", adds_start=False, **more):
    backend = Tokenizer(models.BPE())
    # Newlines are not split off, so that those around an image join their neighbours, as in the real vocabularies.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*" ".join(sentences(20)).split(), *["\n\n", "\n\n\n", "\n\n\n\n"] * 99], trainer)
    backend.add_special_tokens(list(dict.fromkeys(["<pad>", start, end, *special])))
    if adds_start:
        pair = (start, backend.token_to_id(start))
        backend.post_processor = processors.TemplateProcessing(single=f"{start} $A", special_tokens=[pair])
    return t.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=end, pad_token="<pad>", **more
    )


def _lacking_video(real):
    """A processor's class that takes None for its video processor, which needs torchvision."""
    return type(real.__name__, (real,), {"check_argument_for_proper_class": lambda *_: None})


def _template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def processor(family):
    if family.startswith("smolvlm"):
        tokenizer = _tokenizer(["<image>", "<video>", *_TILES], "<end_of_utterance>", "<|im_start|>")
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        rest = {"image_seq_len": 4, "chat_template": _template("smolvlm")}
        if family == "smolvlm":
            return t.Idefics3Processor(t.Idefics3ImageProcessorPil(**sizes), tokenizer, **rest)
        return _lacking_video(t.SmolVLMProcessor)(t.SmolVLMImageProcessorPil(**sizes), tokenizer, None, **rest)
    if family.startswith("llava"):
        tokenizer = _tokenizer(["<image>"], "</s>", adds_start=True)
        sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        rest = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        rest["chat_template"] = _template("llava_next")
        if family == "llava":
            return t.LlavaProcessor(t.CLIPImageProcessorPil(**sizes), tokenizer, **rest)
        images = t.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]])
        return t.LlavaNextProcessor(images, tokenizer, **rest)
    if family == "gemma3":
        special = ["<start_of_turn>", *_GEMMA.values()]
        tokenizer = _tokenizer(special, "<end_of_turn>", "<bos>", adds_start=True, extra_special_tokens=_GEMMA)
        images = t.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return t.Gemma3Processor(images, tokenizer, _template("gemma3"), image_seq_length=4)
    real, name = (t.Qwen3VLProcessor, "qwen3_vl") if family == "qwen3" else (t.Qwen2_5_VLProcessor, "qwen2_5_vl")
    images = t.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=32 * 32, max_pixels=80 * 80)
    return _lacking_video(real)(images, _tokenizer(_QWEN, "<|im_end|>"), None, chat_template=_template(name))


def save_processor(family, folder):
    """The files of a model on the hub, in the older layout that most have."""
    real = processor(family)
    real.tokenizer.save_pretrained(folder)
    real.image_processor.save_pretrained(folder)
    names = ("image_seq_len", "image_seq_length", "patch_size", "vision_feature_select_strategy")
    settings = {name: getattr(real, name) for name in (*names, "num_additional_image_tokens") if hasattr(real, name)}
    (folder / "processor_config.json").write_text(json.dumps(settings | {"processor_class": type(real).__name__}))
    (folder / "chat_template.jinja").write_text(real.chat_template)
    return str(folder)


def model(family, **options):
    real = processor(family)
    ids, tower = real.tokenizer.convert_tokens_to_ids, _TOWER | {"image_size": 32}
    text = _TEXT | {"vocab_size": len(real.tokenizer), "head_dim": 16, "pad_token_id": ids("<pad>")}
    text |= {"bos_token_id": real.tokenizer.bos_token_id, "eos_token_id": real.tokenizer.eos_token_id}
    if family.startswith("smolvlm"):
        config = (t.Idefics3Config if family == "smolvlm" else t.SmolVLMConfig)(
            text_config=text, vision_config=tower, scale_factor=2, image_token_id=ids("<image>"), pad_token_id=None
        )
    elif family.startswith("llava"):
        more = {"image_grid_pinpoints": real.image_processor.image_grid_pinpoints} if family == "llava-next" else {}
        config = (t.LlavaNextConfig if more else t.LlavaConfig)(
            text_config=text, vision_config=tower, image_token_index=ids("<image>"), **more
        )
    elif family == "gemma3":
        text |= {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
        tokens = {f"{name}_index": ids(token) for name, token in _GEMMA.items()}
        config = t.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4, **tokens)
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        tower = {
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": 8,
            "out_hidden_size": 32,
        }
        tower |= {"deepstack_visual_indexes": [0]} if family == "qwen3" else {"window_size": 32}
        tokens = {"image_token_id": ids("<|image_pad|>"), "video_token_id": ids("<|video_pad|>")}
        config = (t.Qwen3VLConfig if family == "qwen3" else t.Qwen2_5_VLConfig)(
            text_config=text, vision_config=tower, **tokens
        )
    torch.manual_seed(0)
    made = t.AutoModelForImageTextToText.from_config(config, **options)
    with torch.no_grad():  # some projectors start at zero, which would hide the images
        for name, weight in made.named_parameters():
            if "projector" in name or "connector" in name or "merger" in name:
                weight.normal_(0, 0.3)
    return made


def image_chats(folder, count, seed=0):
    """Chats in TRL's layout with none, one or two images, whose files are written into `folder`."""
    rng, records, texts = random.Random(seed), [], iter(sentences(4 * count, seed, longest=6))
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        messages, paths = [], []
        for turn in range(1 + number % 2):
            parts = [{"type": "text", "text": next(texts)}]
            for _ in range((number + turn) % 3):
                parts.insert(rng.randint(0, len(parts)), {"type": "image"})
                paths.append(f"pictures/{seed}-{number}-{len(paths)}.jpg")
                image = draw(rng.randint(20, 150), rng.randint(20, 150), rng.random())
                (folder / paths[-1]).write_bytes(saved(image, orientation=rng.choice([None, 3, 6])))
            reply = [{"type": "text", "text": next(texts)}]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
        records.append({"messages": messages, "images": paths})
    return records


def through_processor(real, record, folder, **options):
    """What transformers itself gives a model for one chat. It opens the files, and turns them upright."""
    paths = (str(folder / path) for path in record["images"])

    def with_path(part):
        return part | {"path": next(paths)} if part["type"] == "image" else part

    chat = [message | {"content": list(map(with_path, message["content"]))} for message in record["messages"]]
    # SmolVLM 2's own method adds only settings for videos, which it asks its video processor for.
    return t.ProcessorMixin.apply_chat_template(
        real, chat, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def trained_text(real, document):
    return real.tokenizer.decode(document.input_ids[np.array(document.loss_mask)])
