"""A trainer's arguments beside prebake's rows: each is used, corrected or refused, and none is ignored."""

import logging
from typing import Any

from prebake.errors import UsageError
from prebake.loading.rows import Rows
from prebake.torch.images import decoding_threads

_PACKED = "the rows are packed already"
_ORDERED = "the rows are in their final order already"
_SHARDED = "each rank reads its own batches of per_device_train_batch_size rows"
_SET_BY_US = "_max_length_of_rows"  # so that the same arguments can be given again, with other rows

# For each setting, if this version has it: the value that rows need, and why.
_ARGUMENTS = {
    "train_sampling_strategy": ("sequential", _ORDERED),
    "group_by_length": (False, _ORDERED),
    "dataloader_in_order": (True, _ORDERED),
    "include_tokens_per_second": (False, "it reads every row before step 1, and prebake logs tokens_per_second"),
    "packing": (False, _PACKED),
    "eval_packing": (False, _PACKED),
    "padding_free": (False, "batches are flattened whenever the model uses flash attention"),
    "assistant_only_loss": (False, "the labels follow the recipe's train_on"),
    "remove_unused_columns": (False, ""),
}
_ACCELERATOR = {
    "split_batches": (False, _SHARDED),
    "dispatch_batches": (False, _SHARDED),
    "even_batches": (True, "every rank must take as many steps, and no train row is repeated for that"),
}


def fit_arguments(args: Any, data: Rows) -> Rows:
    """Correct `args` in place, and give the rows that they ask for."""
    wanted = dict(_ARGUMENTS)
    if data.tokenizer.has_images and not args.dataloader_num_workers:  # only workers decode while the model runs
        wanted["dataloader_num_workers"] = (min(2, decoding_threads()), "")
    if hasattr(args, "dataset_kwargs") or data.judged:  # a config of TRL
        _refuse_other_rows(args, data)
        wanted["max_length"] = wanted[_SET_BY_US] = (data.settings.seq_len, "")
        vars(args).setdefault(_SET_BY_US, None)
    if hasattr(args, "dataset_kwargs"):
        args.dataset_kwargs = {**(args.dataset_kwargs or {}), "skip_prepare_dataset": True}
    for owner, settings in ((args, wanted), (args.accelerator_config, _ACCELERATOR)):
        for name, (value, reason) in settings.items():
            if (given := getattr(owner, name, value)) == value:
                continue
            setattr(owner, name, value)
            if reason and given not in (None, getattr(type(owner), name, None)) and args.process_index == 0:
                logging.getLogger("prebake").warning(f"Changed {name} from {given!r} to {value!r}: {reason}.")
    return data if args.data_seed in (None, data.settings.seed) else data.with_settings(seed=args.data_seed)


def chosen(args: Any, name: str) -> Any:
    """The value that the user gave a setting, or None. A number that only equals the default is another object."""
    value = getattr(args, name, None)
    return None if value is getattr(type(args), name, None) else value


def step_rows_of(args: Any) -> int:
    """The rows of one step, if every rank is a replica of its own. It is a multiple of the true number otherwise."""
    return int(args.gradient_accumulation_steps * args.train_batch_size * args.world_size)


def _refuse_other_rows(args: Any, data: Rows) -> None:
    """TRL applies these settings while it prepares data, so they would have no effect."""
    length, seq_len = chosen(args, "max_length"), data.settings.seq_len
    if length not in (None, seq_len, getattr(args, _SET_BY_US, None)):
        raise UsageError(
            f"max_length is {length:,}, but the rows have a seq_len of {seq_len:,}.\n"
            f"Read them with seq_len={length}, as in data.rows(seq_len={length}), or leave max_length out."
        )
    if getattr(args, "truncation_mode", None) == "keep_end" and chosen(args, "truncation_mode"):
        raise UsageError("The rows are cut already, and not by truncation_mode.\nLeave it out, and set overlong.")
    if getattr(args, "chat_template_path", None):
        raise UsageError(
            "The chats are rendered already, so chat_template_path would have no effect on them.\n"
            "Leave it out, and prepare the data with chat_template."
        )
    replies = [train_on for kind, train_on in data.tokenizer.train_on if kind in ("completion", "alpaca", "chat")]
    only = getattr(args, "completion_only_loss", None)
    if only is False and set(replies) - {"everything"} and not getattr(args, "assistant_only_loss", False):
        raise UsageError(
            "completion_only_loss=False trains the prompts too, but in this data only the replies have labels.\n"
            'Prepare it with train_on="everything", or leave completion_only_loss out.'
        )
    if "everything" in replies and (only or getattr(args, "assistant_only_loss", False)):
        name = "completion_only_loss" if only else "assistant_only_loss"
        raise UsageError(
            f'{name}=True trains the replies alone, but this data was prepared with train_on="everything".\n'
            f"Prepare it without that, or leave {name} out."
        )
