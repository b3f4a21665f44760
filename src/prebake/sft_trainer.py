"""The trainer of fms-hf-tuning on prebake's rows. It takes the place of `tuning.sft_trainer` on the command line:

    accelerate launch -m prebake.sft_trainer --model_name_or_path MODEL --data_config_path data.yaml --output_dir run

Their `main` runs as it is. Only the function that processes the data and the making of the trainer are replaced.
"""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from prebake import api
from prebake.errors import DataError, UsageError
from prebake.export.run import export
from prebake.fms.flags import config_of_flags
from prebake.loading.dataset import Dataset

_FOLDER = "_prebake"  # a Trainer that pushes its output to the hub leaves out names that start with an underscore


def main() -> None:
    """Run fms-hf-tuning's command on the arguments of this process."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--prebake_dir")
    parser.add_argument("--prebake_settings", type=json_object, default={})
    options, _ = parser.parse_known_args()  # their parser, in turn, passes over these two
    try:
        from tuning import sft_trainer as theirs
    except ModuleNotFoundError as error:
        raise SystemExit(f"This needs {error.name}, which is not installed.\nRun: pip install fms-hf-tuning") from None

    with patch.multiple(
        theirs,
        process_dataargs=_Data(options.prebake_dir, options.prebake_settings, theirs.load_and_validate_data_config),
        SFTTrainer=_on_rows(theirs.SFTTrainer),
        SumLossSFTTrainer=_on_rows(_without_use_cache(theirs.SumLossSFTTrainer)),
        train=_as_user_error()(theirs.train),
    ):
        theirs.main()


def json_object(text: str) -> dict[str, Any]:
    """The value of a flag. argparse puts this function's name into its message."""
    return {**json.loads(text)}


class _Data:
    """Stands in for their `process_dataargs`. It gives prebake's data as the train set, for `_on_rows`."""

    def __init__(self, folder: str | None, settings: dict[str, Any], load_config: Any) -> None:
        self._folder, self._settings, self._load_config = folder, settings, load_config

    def __call__(self, flags: Any, tokenizer: Any, args: Any, *_: Any, **plugins: Any) -> tuple[Any, ...]:
        _refuse_unsupported(flags, plugins)
        config, text, streaming = self._config(flags, tokenizer)
        settings = {
            "tokenizer": tokenizer,  # with the tokens and the chat template that their trainer has given it
            "max_seq_length": args.max_seq_length,
            "packing": args.packing,
            "dataset_text_field": text,
            "response_template": _escaped(flags.response_template),
            "instruction_template": _escaped(flags.instruction_template),
            **self._settings,
        }
        args.packing = False  # TRL would pack the rows again
        folder = self._folder or os.path.join(args.output_dir, _FOLDER)
        if flags.do_dataprocessing_only or not streaming:
            settings.pop("cache_limit", None)
            data = api.prepare(config, folder, **settings)
            if flags.do_dataprocessing_only and args.process_index == 0:
                _dump(data, args.output_dir)
            return data, None, text, None, None, {}
        return api.stream(config, folder, **settings), None, text, None, None, {}

    def _config(self, flags: Any, tokenizer: Any) -> tuple[Any, str | None, bool]:
        """The data config, the column of text, and whether to stream."""
        if not flags.data_config_path:
            return *config_of_flags(flags), False
        if flags.training_data_path or flags.validation_data_path:
            raise UsageError("--data_config_path names the data. Leave out --training_data_path and its like.")
        processor = self._load_config(flags.data_config_path).dataprocessor
        if processor.chat_template is not None:
            tokenizer.chat_template = processor.chat_template  # so that it is saved with the model
        return flags.data_config_path, flags.dataset_text_field, bool(processor.streaming)


def _refuse_unsupported(flags: Any, plugins: dict[str, Any]) -> None:
    if plugins.get("is_padding_free") or plugins.get("is_multipack"):
        raise UsageError(
            "--padding_free and --multipack would replace prebake's collator and order.\n"
            "Pass --packing true instead: it keeps the labels, and under flash attention a batch has no padding."
        )
    if flags.dataset_image_field:
        raise UsageError("Images in a data config are not supported.\nTrain on them with tuning.sft_trainer itself.")


def _escaped(marker: str | None) -> str | None:
    """Their parser has resolved the escapes in a marker already, and prebake must not do so a second time."""
    return marker and marker.replace("\\", "\\\\")


def _dump(data: Dataset, output: str) -> None:
    """Write the Parquet folders that --do_dataprocessing_only promises."""
    print(export(data, "parquet", os.path.join(output, "train_dataset"), row_settings={"packing": "none"}))
    if data.info()["validation"]["documents"]:
        print(export(data, "parquet", os.path.join(output, "validation_dataset"), split="validation"))


def _on_rows(trainer_class: Any) -> Any:
    """Something to call in place of a trainer's class, with prebake's data as the `train_dataset`."""
    from prebake.hf import trainer_kwargs

    def make(*, train_dataset: Any, args: Any, callbacks: list[Any], **others: Any) -> Any:
        kwargs = trainer_kwargs(train_dataset, args)
        ours = kwargs["callbacks"]
        trainer = trainer_class(**{**others, **kwargs, "callbacks": [*ours, *callbacks]})
        # Ours go first, so that every reporter sees the figures that they log.
        trainer.callback_handler.callbacks.sort(key=lambda callback: callback not in ours)
        return trainer

    return make


def _without_use_cache(trainer_class: Any) -> Any:
    """Their trainer for a summed loss passes use_cache=False itself, and fails on a batch that holds it too."""

    class SumLossSFTTrainer(trainer_class):  # type: ignore[misc]
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = {key: value for key, value in inputs.items() if key != "use_cache"}
            return super().compute_loss(model, inputs, *args, **kwargs)

    return SumLossSFTTrainer


@contextmanager
def _as_user_error() -> Iterator[None]:
    """Their exit status tells an operator not to retry only after a ValueError, and a bad record stays bad."""
    try:
        yield
    except DataError as error:
        raise ValueError(str(error)) from error


if __name__ == "__main__":
    main()
    import torch.distributed

    if torch.distributed.is_initialized():  # gloo may abort a process that ends with its group alive
        torch.distributed.destroy_process_group()
