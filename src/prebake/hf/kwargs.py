"""`trainer_kwargs`: all that a Trainer needs to read prebake's rows, with its arguments corrected to suit them."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from prebake.errors import UsageError
from prebake.hf.arguments import fit_arguments, step_rows_of
from prebake.hf.callback import Feeder, First
from prebake.hf.collator import TrainerCollator
from prebake.hf.judged_batches import JudgedCollator, JudgedTrainSet
from prebake.hf.length import Length
from prebake.hf.sets import TrainSet
from prebake.hf.validation import partner_batch, validation_set
from prebake.loading.dataset import Dataset
from prebake.loading.resuming import Allowed
from prebake.loading.rows import Rows
from prebake.torch.masks import UNSHARED

# The kind of data that each of these configs of TRL trains on.
_JUDGED_CONFIGS = {"DPOConfig": "preference", "RewardConfig": "preference", "KTOConfig": "feedback"}


def trainer_kwargs(
    data: Dataset | Rows,
    args: TrainingArguments,
    *,
    validation: Rows | Mapping[str, Rows] | None = None,
    callbacks: Iterable[TrainerCallback | type[TrainerCallback]] | None = None,
    probe: bool = True,
    allow_changes: Allowed = False,
    balance: bool = True,
) -> dict[str, Any]:
    """The arguments with which a Trainer, or TRL's SFTTrainer with an SFTConfig as `args`, trains on `data`.

    Pairs and feedback take a DPOConfig, a RewardConfig or a KTOConfig, and a trainer's class from `adapt`.
    `data` is a dataset, its rows or a stream. `validation` takes the place of the rows that `data` holds out.
    As a dict of rows by name, it makes the Trainer log a loss for each, such as `eval_web_loss`.
    `callbacks` are your own, which the Trainer cannot be given a second time.
    `probe=False` leaves out the proof that the model has the data's vocabulary, and keeps packed documents apart.
    With `allow_changes`, a checkpoint resumes on other weights, sources, files, row settings or batch sizes.
    `balance` deals the rows of each step to the ranks by their cost, so that no rank keeps the others waiting.
    The result holds `args`, corrected in place, `train_dataset`, `eval_dataset`, `data_collator` and `callbacks`.

    >>> Trainer(model=model, **prebake.hf.trainer_kwargs(data, TrainingArguments("run"))).train()
    """
    if not isinstance(data, Dataset | Rows):
        raise UsageError(
            f"This takes prebake's data, not a {type(data).__name__}.\n"
            "Pass what prebake.prepare(...) makes of it, prebake.open(...), its .rows(), or prebake.stream(...)."
        )
    if not isinstance(args, TrainingArguments):
        raise UsageError(f"args must be a TrainingArguments or an SFTConfig, not a {type(args).__name__}.")
    data = data.rows() if isinstance(data, Dataset) else data
    if data.split != "train":
        raise UsageError("These are validation rows. Pass the train rows first, and these as validation=.")

    _check_kind(data, args)
    data = fit_arguments(args, data)
    train: TrainSet
    collator: TrainerCollator | JudgedCollator
    if data.judged:
        train, collator = JudgedTrainSet(_in_whole_steps(_with_length(data, args), args)), JudgedCollator(data, args)
        train.batch_size = partner_batch(data, args)
        balance = balance and not train.batch_size  # KTO's loss depends on which rows share a batch
    else:
        train, collator = TrainSet(_with_length(data, args)), TrainerCollator(data)
    feeder = Feeder(train, collator, Length(data, args), probe, allow_changes, balance)
    return {
        "args": args,
        "train_dataset": train,
        "eval_dataset": validation_set(data, validation, args),
        "data_collator": collator,
        "callbacks": First([feeder, *(callbacks or ())]),
    }


def _check_kind(data: Rows, args: TrainingArguments) -> None:
    wanted = next(filter(None, (_JUDGED_CONFIGS.get(base.__name__) for base in type(args).__mro__)), None)
    if wanted == (kind := data.judged):
        if kind and data.settings.share_prefixes and not hasattr(args, "beta"):
            raise UsageError(f"A reward model scores a row's last token, so its pairs cannot share a row.\n{UNSHARED}")
        return
    fitting = " or a ".join(name for name, its_kind in _JUDGED_CONFIGS.items() if its_kind == kind)
    way_out = f"Give these rows a {fitting}" if kind else f"Prepare {wanted} data for it"
    if kind == "preference" and not wanted:
        way_out += ", or prepare one side for fine-tuning by naming it with --completion"
    raise UsageError(f"A {type(args).__name__} does not train on data of the kind {data.kinds[0]}.\n{way_out}.")


def _in_whole_steps(data: Rows, args: TrainingArguments) -> Rows:
    """The rows with a length of whole steps, since TRL gathers a value for each example from all ranks."""
    length, step = data.length or 0, step_rows_of(args)
    if not length % step:
        return data
    whole = length - length % step if args.dataloader_drop_last and length > step else length + -length % step
    if args.process_index == 0:
        logging.getLogger("prebake").warning(
            f"An epoch takes {whole:,} rows rather than {length:,}, so that all its steps of {step:,} are full. "
            "Each epoch goes on where the one before it ended."
        )
    return data.with_settings(num_rows=whole)


def _with_length(data: Rows, args: TrainingArguments) -> Rows:
    if data.length is not None:
        return data
    if args.max_steps <= 0:
        raise UsageError(
            "A stream's length is not known until its end, and the Trainer needs one.\n"
            "Set max_steps in its arguments, or pass num_rows to prebake.stream."
        )
    return data.with_settings(num_rows=args.max_steps * step_rows_of(args))
