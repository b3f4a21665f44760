"""How long a Trainer trains. The rows may say so, or its own arguments, and if both do they must agree."""

import math
from typing import Any

from prebake.errors import UsageError
from prebake.hf.arguments import chosen
from prebake.loading.rows import Rows


class Length:
    """Rows that state their length are read once through. Others are read `num_train_epochs` times."""

    def __init__(self, data: Rows, args: Any) -> None:
        settings = data.settings
        self._stated = ""
        if settings.num_rows:
            self._stated = f"num_rows={settings.num_rows}"
        elif settings.epochs and data.length is not None:
            self._stated = f"epochs={settings.epochs}"
        self.passes = 1 if settings.num_rows or not self._stated else settings.num_epochs  # in a Trainer's epoch
        self._num_rows = settings.num_rows
        self._check_epochs(args)

    def epochs(self, args: Any) -> float:
        """The Trainer's `num_train_epochs`."""
        self._check_epochs(args)
        return 1 if self._stated else float(args.num_train_epochs)

    def last_row(self, data: Rows, args: Any) -> int | None:
        """Where a run on these rows ends, which may have taken changes. None if `max_steps` alone decides."""
        if self._num_rows:
            return self._num_rows
        if args.max_steps > 0 and not self._stated:
            return None
        epochs = self.passes * self.epochs(args)
        before, after = (
            data.with_settings(epochs=count, num_rows=None).length or 0 if count else 0
            for count in (math.floor(epochs), math.ceil(epochs))
        )
        return before + math.ceil((after - before) * (epochs % 1))

    def check_steps(self, args: Any, steps: int) -> None:
        """Refuse a `max_steps` other than the `steps` at which the rows end."""
        if self._stated and 0 < args.max_steps != steps:
            raise UsageError(
                f"The rows state their length ({self._stated}), which ends at step {steps:,}, but max_steps is "
                f"{args.max_steps:,}.\nLeave out one of the two, or set max_steps={steps}."
            )

    def _check_epochs(self, args: Any) -> None:
        epochs = chosen(args, "num_train_epochs")
        if self._stated and args.max_steps <= 0 and epochs not in (None, 1, self.passes):
            raise UsageError(
                f"The rows state their length ({self._stated}), but num_train_epochs is {epochs:g}.\n"
                "Leave out one of the two, or set num_train_epochs=1."
            )
