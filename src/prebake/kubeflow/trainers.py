"""The command of the trainer's pods: a script under torchrun, or torchtune."""

import logging
import os
import re
from typing import Any

import yaml

from prebake.errors import UsageError
from prebake.kubeflow.job import MODEL, OUTPUT, SHIPPED, TOKENS, Job, literal
from prebake.kubeflow.shipping import Shipment, is_below
from prebake.recipe.yaml_file import load_yaml

_TOKENIZER_FILES = ("path", "merges_file", "special_tokens_path")
_FROM_THE_HUB = (".json", ".safetensors", ".model", ".txt")  # all that the stock model initializer downloads


def trainer_command(job: Job, shipment: Shipment, packed: bool) -> list[str]:
    """Adds the trainer's own file to `shipment`. torchrun takes the nodes from the controller's variables."""
    if job.torchtune:
        return _tune_command(job, shipment, packed, *job.torchtune)
    return ["torchrun", literal(shipment.add_file(job.script or ""))]


def _tune_command(job: Job, shipment: Shipment, packed: bool, recipe: str, config: str) -> list[str]:
    """A whole command: the controller completes a bare `tune run`, and only for the few models that it knows."""
    # Without an endpoint, tune starts every node as a job of its own.
    launch = ["--rdzv_endpoint=$(PET_MASTER_ADDR):$(PET_MASTER_PORT)"]
    if "single_device" in recipe:
        if job.nodes > 1 or job.gpus > 1:
            raise UsageError(f"{recipe} uses one device. Choose a distributed recipe, or one node with one GPU.")
        launch = []
    overrides = [
        "dataset._component_=prebake.torchtune.dataset",
        f"dataset.path={job.bucket or TOKENS}",
        f"dataset.packed={packed}",
        f"checkpointer.checkpoint_dir={MODEL}",
        f"output_dir={OUTPUT}",
    ]
    # A built-in config names files that `tune download` would have put under /tmp.
    built_in = ("path", "merges_file") if config.startswith("qwen2") else ("path",)
    settings: dict[str, str] | None = {f"tokenizer.{name}": "" for name in built_in}
    if config.endswith((".yaml", ".yml")):
        name, config = config, shipment.add_file(config)
        content = shipment.files.get(config.removeprefix(f"{SHIPPED}/"))
        settings = None if content is None else _settings_of(name, content)
    if settings is not None:  # a config in the image cannot be read here, and may name files beside it
        _warn_of_missing_tokenizer(job, settings | dict(word.partition("=")[::2] for word in (*overrides, *job.args)))
    return ["tune", "run", *launch, literal(recipe), "--config", literal(config), *overrides]


def _settings_of(name: str, content: bytes) -> dict[str, str]:
    """The strings in the first two levels of a config, under the dotted keys that override them."""
    try:
        config: Any = load_yaml(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"torchtune's config {name} is not YAML: {error}") from None
    settings: dict[str, str] = {}
    for key, value in config.items() if isinstance(config, dict) else ():
        inner = {f"{key}.{part}": text for part, text in value.items()} if isinstance(value, dict) else {key: value}
        settings |= {dotted: text for dotted, text in inner.items() if isinstance(text, str)}
    return settings


def _warn_of_missing_tokenizer(job: Job, settings: dict[str, str]) -> None:
    """torchtune loads its own tokenizer even for prepared rows, and would fail only once the GPUs are allotted."""
    for key in (f"tokenizer.{name}" for name in _TOKENIZER_FILES):
        path = re.sub(r"\$\{([\w.]+)\}", lambda match: settings.get(match[1], match[0]), settings.get(key, "null"))
        if path in ("null", "None") or "${" in path:
            continue
        if not is_below(path, MODEL):
            why = f"is {path}, which no volume provides" if path else "is left at the config's default, under /tmp"
            advice = f"Unless the trainer's image has that file, add {key}={MODEL}/FILE to --args."
        elif (job.model_uri or "").startswith("hf://") and not path.endswith(_FROM_THE_HUB):
            why = f"is {path}, and the hub's initializer downloads no {os.path.splitext(path)[1] or 'such'} file"
            advice = "Give the model through an s3:// --model-uri or a --claim."
        else:
            continue
        logging.getLogger("prebake").warning(f"torchtune's {key} {why}. {advice}")
