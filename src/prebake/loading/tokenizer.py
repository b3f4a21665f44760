"""The tokenizer that some rows were made with."""

from typing import TYPE_CHECKING

from prebake.store.folder import Folder
from prebake.store.manifest import TokenizerEntry, read_tokenizer
from prebake.tokenizer.spec import vocabulary_of

if TYPE_CHECKING:
    from prebake.records.serving import ServedTokenizer


class RowsTokenizer:
    """What an adapter needs to know of `rows.tokenizer`. Its files are read only when they are asked for."""

    def __init__(self, folder: Folder, entry: TokenizerEntry) -> None:
        self._folder, self._entry = folder, entry
        self.name, self.vocab_size, self.pad_id = entry.name, entry.vocab_size, entry.pad_id
        self.has_images, self.leaky_model, self.train_on = entry.has_images, entry.leaky_model, entry.train_on

    def json(self) -> bytes:
        """Its tokenizer.json."""
        return read_tokenizer(self._folder.url, self._entry)

    def vocabulary(self) -> dict[str, int]:
        return vocabulary_of(self.json())

    def served(self) -> "ServedTokenizer":
        """The tokenizer with the chat template and the stop tokens that a trained model must be saved with."""
        from prebake.records.serving import served_tokenizer

        return served_tokenizer(self._folder.url, self._entry)
