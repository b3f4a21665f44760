"""Pairs and feedback for TRL's DPOTrainer, KTOTrainer and RewardTrainer."""

import math
import os
from typing import Any, TypeVar

import datasets
import torch

from prebake.errors import UsageError
from prebake.hf.judged_batches import JudgedCollator, JudgedTrainSet, JudgedValidationSet, Partnered, key_of_row
from prebake.hf.sampler import in_even_rounds
from prebake.identity import key_of

T = TypeVar("T")
_READ_AT_ONCE = 1024  # rows


def adapt(trainer_class: type[T]) -> type[T]:
    """A subclass of TRL's DPOTrainer, KTOTrainer or RewardTrainer that takes prebake's rows as they are.

    `trainer_class` may also be your own subclass of one. The trainers have no setting that turns their tokenizing off.

    >>> trainer = prebake.hf.adapt(DPOTrainer)(model, **prebake.hf.trainer_kwargs(data, DPOConfig("run")))
    """
    if not isinstance(trainer_class, type) or not hasattr(trainer_class, "_prepare_dataset"):
        raise UsageError(f"This takes the class DPOTrainer, KTOTrainer or RewardTrainer, not {trainer_class!r}.")
    return type(trainer_class.__name__, (_OnRows, trainer_class), {})


class _OnRows:
    """Overrides the two private methods by which those trainers work on a table of examples, and their mean loss."""

    args: Any
    accelerator: Any
    compute_metrics: Any
    feeder: Any
    data_collator: Any
    processing_class: Any
    _losses: list[torch.Tensor] | None = None  # of each batch, during an evaluation

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(kwargs.get("data_collator"), JudgedCollator) or not kwargs.get("callbacks"):
            raise UsageError("Pass this trainer all that trainer_kwargs returns for a dataset of pairs or of feedback.")
        super().__init__(*args, **kwargs)
        # A reward model scores the last token that is not its own tokenizer's padding.
        self.data_collator.pad_id = getattr(self.processing_class, "tokenizer", self.processing_class).pad_token_id

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is the mean over examples. The Trainer's also counts those that it repeats to fill its batches."""
        rows = getattr(dataloader, "dataset", None)
        # KTO's loss depends on who shares a batch, and predictions are gathered as if all batches were full.
        own = isinstance(rows, JudgedValidationSet) and not rows.batch_size and hasattr(dataloader, "set_sampler")
        if not own or self.compute_metrics or kwargs.get("description") == "Prediction":
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]
        replicas = dataloader.total_batch_size // self.args.eval_batch_size
        positions, weights = in_even_rounds(len(dataloader.dataset), self.args.eval_batch_size, replicas)
        dataloader.set_sampler(positions)
        self._losses = losses = list[torch.Tensor]()
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._losses = None
        # The ranks of one replica follow each other, and have the same losses.
        gathered = self.accelerator.gather(torch.stack(losses)).cpu().double().view(replicas, -1, len(weights))[:, 0]
        total = (gathered * torch.tensor(weights).T).sum().item()
        output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = total / len(dataloader.dataset)
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        if self._losses is not None:
            self._losses.append(result[0].detach().float().mean())
        return result

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        if not isinstance(dataset, Partnered):
            raise UsageError("This trainer reads prebake's rows alone. Give others to trainer_kwargs, as validation=.")
        return dataset

    def _precompute_ref_logps(self, dataset: Partnered, name: str, batch_size: int) -> Partnered:
        """Have TRL score each distinct example that the run will read, and let the collator look the scores up."""
        args, collator = self.args, self.data_collator
        rows = dataset
        if isinstance(dataset, JudgedTrainSet):
            rows = dataset.of_whole_run(_rows_of_run(args, self.feeder.length.epochs(args), len(dataset)))
        positions: dict[bytes, int] = {}
        for start in range(0, len(rows), _READ_AT_ONCE):
            some = range(start, min(start + _READ_AT_ONCE, len(rows)))
            for position, row in zip(some, rows.__getitems__(some), strict=True):
                positions.setdefault(key_of_row(row), position)

        fingerprint = key_of(b"".join(positions).hex(), getattr(args, "ld_alpha", None))
        table = _Positions(list(positions.values()), fingerprint, os.path.join(args.output_dir, "_prebake"))
        self.data_collator = lambda items: collator.collate(rows.__getitems__([item["position"] for item in items]))
        try:
            scored = super()._precompute_ref_logps(table, name, batch_size)  # type: ignore[misc]
        finally:
            self.data_collator = collator
        collator.add_references(positions, scored.remove_columns("position").to_dict())
        return dataset


class _Positions(datasets.Dataset):  # type: ignore[misc]
    """A table of positions. TRL keeps its scores beside a dataset's files, so this one names a folder of the run."""

    def __init__(self, positions: list[int], fingerprint: str, folder: str) -> None:
        super().__init__(datasets.table.InMemoryTable.from_pydict({"position": positions}), fingerprint=fingerprint)
        self._folder = folder
        os.makedirs(folder, exist_ok=True)

    def _get_cache_file_path(self, fingerprint: str) -> str:
        return os.path.join(self._folder, f"reference-{fingerprint}.arrow")


def _rows_of_run(args: Any, epochs: float, epoch_rows: int) -> int:
    if args.max_steps > 0:
        ahead = 2 + args.dataloader_num_workers * (args.dataloader_prefetch_factor or 2)  # batches made but never used
        return int(
            (args.max_steps + ahead) * args.gradient_accumulation_steps * args.train_batch_size * args.world_size
        )
    return int(math.ceil(epochs) * epoch_rows)
