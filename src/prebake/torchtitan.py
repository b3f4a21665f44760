"""A data loader for torchtitan 0.3: `config.dataloader = prebake.torchtitan.DataLoader.Config(dataset_path=OUT)`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from prebake import api
from prebake.errors import UsageError, require
from prebake.loading.batches import Batches
from prebake.loading.rows import Rows, check_rows
from prebake.loading.run import Run

_Base: Any = require("torchtitan.components.dataloader", "torchtitan").BaseDataLoader
torch, tyro = require("torch", "torchtitan"), require("tyro", "torchtitan")

__all__ = ["DataLoader"]


class DataLoader(_Base):  # type: ignore[misc]
    """One data-parallel rank's batches, with positions that restart at each document and labels that are shifted.

    torchtitan does not tell a loader its global batch size. So a step of these `Batches` is one batch on every rank,
    and a step of torchtitan is several of them in a row: the same rows on any number of ranks.

    >>> config.dataloader = DataLoader.Config(rows=lambda: prebake.open("out").rows(seed=1))
    """

    @dataclass(kw_only=True, slots=True)
    class Config(_Base.Config):  # type: ignore[misc]
        rows: Annotated[Callable[[], Any] | None, tyro.conf.Suppress] = None
        """A function that returns any rows of prebake's, in place of the train rows of the dataset at dataset_path."""

        infinite: bool = True
        """Whether to go on after the last row: into the next epoch, or for validation rows from the start."""

        drop_last: bool | None = None
        """Whether the last rows wait for the next epoch if they do not fill a batch on every rank. Train rows do."""

        allow_changes: bool = False
        """Whether a checkpoint may resume on other weights, sources, records or row settings."""

        def __post_init__(self) -> None:
            # torchtitan parses and logs whatever else a config holds.
            if not (self.rows is None or callable(self.rows)):
                raise UsageError("rows must be a function that returns rows.\nWrite rows=lambda: data.rows(...).")

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        seq_len: int,
        local_batch_size: int,
        **unused: Any,
    ) -> None:
        self._config, self._rows = config, _rows_of(config, seq_len)
        _check(self._rows, tokenizer)
        sizes = local_batch_size * dp_world_size, local_batch_size
        self.batches = Batches(
            self._rows, *sizes, dp_rank, dp_world_size, drop_last=config.drop_last, shift_labels=True
        )

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Any]]:
        while True:
            for batch in self.batches:
                tensors = {key: torch.from_numpy(values) for key, values in batch.items()}
                yield {"input": tensors["input_ids"], "positions": tensors["position_ids"]}, tensors["labels"]
            if not self._config.infinite:
                return
            if self.batches.rank == 0 and self._rows.split == "train":
                logging.getLogger("prebake").warning("The train rows have ended, and go on into their next epoch.")

    def state_dict(self) -> dict[str, Any]:
        state = self.batches.state_dict()
        del state["order"]["weights"]  # a checkpoint must have every key, and would lack that of a new source
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on at the state's next row. How many rows the ranks take at once may differ, and is no change."""
        saved = Run(self._rows, state["global_batch_size"])
        run, row = saved.resumed(state, self._config.allow_changes, self.batches.rank == 0)
        run = Run(run.rows, self.batches.global_batch_size, (state["step"], row), run.again, run.given)
        self.batches.load_state_dict(run.state_dict(row))


def _rows_of(config: Any, seq_len: int) -> Rows:
    if (config.rows is None) == (config.dataset_path is None):
        raise UsageError(
            "The data loader's config needs either dataset_path or rows, and not both.\n"
            "Set dataset_path to the output of prebake prepare, or rows to lambda: prebake.open(...).rows(...)."
        )
    if config.rows is None:
        return api.open(config.dataset_path).rows(seq_len=seq_len)
    rows: Rows = config.rows()
    check_rows(rows)
    if rows.settings.seq_len == seq_len:
        return rows
    if "seq_len" in rows.named_settings:
        raise UsageError(
            f"These rows were given a seq_len of {rows.settings.seq_len:,}, but training.seq_len is {seq_len:,}.\n"
            "Leave it out of the rows, which then follow training.seq_len."
        )
    return rows.with_settings(seq_len=seq_len)


def _check(rows: Rows, tokenizer: Any) -> None:
    if rows.judged:
        raise UsageError(
            f"This is {rows.judged} data, which torchtitan would take for good examples alone.\n"
            "Train on it with TRL, or prepare one side of pairs by naming it with --completion."
        )
    if rows.tokenizer.has_images:
        raise UsageError(
            "This data has images, which this loader cannot give to torchtitan's models.\n"
            "Train on it with prebake's Loader, or with a Trainer of transformers or TRL."
        )
    if rows.settings.share_prefixes:
        raise UsageError(
            "torchtitan cannot attend to shared prefixes.\n"
            "Set rows to lambda: prebake.open(...).rows(share_prefixes=False)."
        )
    if not hasattr(tokenizer, "get_vocab"):
        name = type(tokenizer).__name__
        logging.getLogger("prebake").warning(f"{name} lists no vocabulary, so it is not checked against the data's.")
        return
    theirs = tokenizer.get_vocab()
    if other := [
        (number, token) for token, number in rows.tokenizer.vocabulary().items() if theirs.get(token) != number
    ]:
        number, token = min(other)
        raise UsageError(
            f"The tokenizer at hf_assets_path has another vocabulary than that of the data, {rows.tokenizer.name}: "
            f"{token!r} is id {number} in the data, and {theirs.get(token, 'unknown')} to it.\n"
            "Prepare the data with that tokenizer. For a new model, or for tokens that the data adds, write the data's "
            "into that folder with prebake.open(...).save_tokenizer(folder)."
        )
