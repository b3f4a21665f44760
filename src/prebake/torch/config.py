"""What a loaded model says of itself."""

from typing import Any


def config_of(model: Any) -> Any:
    """The config of a model, also through wrappers such as DistributedDataParallel."""
    return next((module.config for module in model.modules() if hasattr(module, "config")), None)


def text_config_of(model: Any) -> Any:
    config = config_of(model)
    return getattr(config, "get_text_config", lambda: config)()


def vocab_size_of(model: Any) -> int | None:
    return getattr(text_config_of(model), "vocab_size", None)
