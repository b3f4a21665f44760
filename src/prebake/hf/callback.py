"""The callback that ties rows to a Trainer: their order, their place in checkpoints, and their figures."""

import logging
import os
import time
from typing import Any

from transformers import TrainerCallback

from prebake.errors import UsageError
from prebake.hf.sampler import Positions
from prebake.hf.sets import TrainSet
from prebake.hf.tokenizer import hand_over, warn_of_tokenizer
from prebake.rows.rows import Rows
from prebake.rows.state import Run, resume
from prebake.rows.warnings import show_new_warnings
from prebake.torch.batch import BatchFormat
from prebake.torch.models import packed_format, warn_of_model
from prebake.torch.probe import UNPACKED, check_documents_apart

_KEY = "prebake"  # among the callbacks' states in trainer_state.json
_ONE_PROCESS_EACH = "Start one process for each GPU, with torchrun or accelerate launch."


class First(list[TrainerCallback]):
    """Callbacks that go before the Trainer's own, to which it adds them, so that its reporters see what they log."""

    def __radd__(self, others: list[TrainerCallback]) -> list[TrainerCallback]:
        return [*self, *others]


class Feeder(TrainerCallback):
    """Gives the Trainer prebake's sampler, keeps its place in each checkpoint, and logs tokens and data wait."""

    def __init__(self, train: TrainSet, collator: Any, probe: bool, allow_changes: bool) -> None:
        self._train, self._collator, self._probe = train, collator, probe
        self._allow_changes = allow_changes
        self._checked = False
        self._position = self._skipped = 0
        self._tokens_seen = self._tokens = 0
        self._mark = self._waited = self._worked = 0.0

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        order = self._train.order
        self._train.fed = not order.sequential  # a stream is not read until the sampler is ours
        self._fit_batches(kwargs["model"])
        hand_over(self._collator.tokenizer, kwargs["model"], kwargs["processing_class"], state.is_world_process_zero)
        if state.is_world_process_zero:
            show_new_warnings(order)
            warn_of_model(order, kwargs["model"])
            warn_of_tokenizer(self._collator.tokenizer, kwargs["processing_class"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        train, loader = self._train, kwargs["train_dataloader"]
        if getattr(loader, "dataset", None) is not train or not hasattr(loader, "set_sampler"):
            raise UsageError(
                "The Trainer does not read prebake's rows through its usual DataLoader, so their order cannot be kept."
                "\nPass it all that trainer_kwargs returns, or feed a loop of your own with prebake.torch.Loader."
            )
        self._step_rows = loader.total_batch_size * args.gradient_accumulation_steps
        self._resume(args, state)
        self._check(args, kwargs["model"])
        hand_over(self._collator.tokenizer, kwargs["model"], None, False)  # model_init makes a new model for each run
        # The sampler counts ahead of the reading, so on a stream each must hold its own pool.
        counted = self._run.order.resized(len(train.rows))
        self._positions = Positions(
            counted, len(train), loader.total_batch_size, self._step_rows, args.dataloader_drop_last
        )
        loader.set_sampler(self._positions)
        train.fed = True

        steps_in_epoch = max(1, -(-len(loader) // args.gradient_accumulation_steps))
        self._skipped = 0 if args.ignore_data_skip else state.global_step % steps_in_epoch * self._step_rows
        self._save(state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._positions.begin_epoch(self._position, self._skipped)
        self._skipped = 0
        self._lap()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._waited += self._lap()  # the Trainer fetches all of a step's batches before it begins

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._position = min(self._position + self._step_rows, self._positions.stop)
        tokens = self._positions.take_tokens(self._position)
        self._tokens += tokens
        self._tokens_seen += tokens
        self._save(state)  # on every step, since anything may ask for a checkpoint later
        self._worked += self._lap()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._checked:
            self._check(args, kwargs["model"])

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and (seconds := self._waited + self._worked):
            figures = {
                "tokens_seen": self._tokens_seen,
                "tokens_per_second": round(self._tokens / seconds, 1),
                "data_wait": round(self._waited / seconds, 4),
            }
            kwargs["logs"].update(figures)
            state.log_history[-1].update(figures)
            self._tokens, self._waited, self._worked = 0, 0.0, 0.0
        self._lap()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._lap()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and os.path.isdir(folder):  # an adapter is saved without the model's generation config
            self._collator.tokenizer.save_stop_ids(folder)
        self._lap()

    def _lap(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before

    def _fit_batches(self, model: Any) -> None:
        if self._collator.packed:
            self._collator.format = packed_format(
                model, self._train.order.settings.seq_len, self._collator.format.images
            )

    def _check(self, args: Any, model: Any) -> None:
        self._fit_batches(model)
        if self._train.order.tokenizer.has_images and args.n_gpu > 1:
            raise UsageError(f"DataParallel cannot divide a batch's images among GPUs.\n{_ONE_PROCESS_EACH}")
        if self._collator.packed:
            _check_parallelism(self._collator.format, args)
            if self._probe:
                check_documents_apart(self._train.order, model, self._collator.format, args.device)
        self._checked = True

    def _resume(self, args: Any, state: Any) -> None:
        """Find the place to go on from, and make the rows long enough for all epochs after it."""
        resuming = state.global_step and not args.ignore_data_skip
        saved = state.stateful_callbacks.get(_KEY) if resuming else {"position": 0, "tokens_seen": 0}
        anew = "To keep the model and the optimizer but start at the first row, set ignore_data_skip=True."
        if not isinstance(saved, dict) or not all(isinstance(saved.get(k), int) for k in ("position", "tokens_seen")):
            raise UsageError(f"Cannot resume: this checkpoint does not hold a place in prebake's rows.\n{anew}")
        self._position, self._tokens_seen = saved["position"], saved["tokens_seen"]
        self._tokens, self._waited, self._worked = 0, 0.0, 0.0
        order = self._train.order.resized(self._position + len(self._train) * max(1, state.num_train_epochs))
        self._run = Run(order, self._step_rows)
        if resuming:
            try:
                self._run, _, report = resume(order, saved, self._step_rows, self._allow_changes)
            except UsageError as error:
                raise UsageError(f"{error} {anew}") from None
            if report and state.is_world_process_zero:
                logging.getLogger("prebake").warning(f"{report}\n{self._steps_ahead(state)}")
        self._train.rows = Rows(self._run.order)

    def _steps_ahead(self, state: Any) -> str:
        """Tell where the Trainer will stop, which it has worked out as if the run had always been as it is now."""
        told = f"The Trainer goes on to step {state.max_steps:,}."
        end = self._run.order.resized(self._train.order.settings.num_rows).length or 0
        last = state.global_step + -(-(end - self._position) // self._step_rows)
        if last > state.global_step and last != state.max_steps:
            return f"{told} To end with the last of these rows, set max_steps={last}."
        return told

    def _save(self, state: Any) -> None:
        saved = self._run.state(self._position)
        state.stateful_callbacks[_KEY] = {**saved, "position": self._position, "tokens_seen": self._tokens_seen}


def _check_parallelism(batches: BatchFormat, args: Any) -> None:
    """Refuse the ways of dividing a batch that packed rows do not survive."""
    if (not batches.width or batches.position_grids) and args.n_gpu > 1:
        raise UsageError(
            f"This model takes packed rows in a shape that DataParallel cannot divide among GPUs.\n{_ONE_PROCESS_EACH}"
        )
    parallelism = getattr(args, "parallelism_config", None)
    if max(getattr(parallelism, "cp_size", 1), getattr(parallelism, "sp_size", 1)) > 1:
        raise UsageError(f"Context and sequence parallelism cut rows without regard to their documents.\n{UNPACKED}")
