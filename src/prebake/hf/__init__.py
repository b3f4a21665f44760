"""Rows for the Trainer of transformers and the SFTTrainer of TRL."""

from prebake.errors import require

for _module in ("torch", "transformers", "accelerate", "datasets"):
    require(_module, "hf")

from prebake.hf.kwargs import trainer_kwargs  # noqa: E402

__all__ = ["trainer_kwargs"]
