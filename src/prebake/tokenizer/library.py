"""The one place that calls the `tokenizers` library, whose API changed at 1.0. Both generations work alike here."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

Flat = tuple[NDArray[np.uint32], NDArray[np.int64]]  # all ids, and each text's count of them

GIVES_OFFSETS = not hasattr(tokenizers, "CompiledTokenizer")  # only before 1.0

if not GIVES_OFFSETS and os.environ.get("RAYON_NUM_THREADS") == "1":
    tokenizers.set_max_threads(1)  # 1.0 no longer reads the variable that holds a worker to one core


class LibraryTokenizer:
    """A tokenizer.json, loaded by the library. It never adds leading or end tokens, cuts or pads.

    >>> LibraryTokenizer(Path("gpt2/tokenizer.json").read_bytes()).ids("Hello")
    [15496]
    """

    def __init__(self, tokenizer_json: bytes | str) -> None:
        text = tokenizer_json if isinstance(tokenizer_json, str) else tokenizer_json.decode()
        loaded = tokenizers.Tokenizer.from_str(text)
        if GIVES_OFFSETS:
            loaded.no_truncation()
            loaded.no_padding()
            self._tokenizer, self._encode_batch = loaded, loaded.encode_batch_fast
        else:
            loaded.truncation = loaded.padding = None
            self._tokenizer = loaded.compile()
            self._encode_batch = self._tokenizer.encode_batch

    def ids(self, text: str) -> list[int]:
        ids: list[int] = self._encode_batch([text], add_special_tokens=False)[0].ids
        return ids

    def encode(self, texts: Sequence[str]) -> Flat:
        encodings = self._encode_batch(list(texts), add_special_tokens=False)
        counts = np.fromiter(map(len, encodings), np.int64, len(encodings))
        if GIVES_OFFSETS:
            ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
            return np.fromiter(ids, np.uint32, int(counts.sum())), counts
        parts = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings if len(encoding)]
        return np.concatenate([counts[:0], *parts]).astype(np.uint32), counts

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token stands for. Call it only where `GIVES_OFFSETS`."""
        offsets: list[tuple[int, int]] = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return offsets

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, with the special tokens among them."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def added_tokens(self) -> dict[int, str]:
        """The text of every added token, in the order of their ids."""
        tokenizer = self._tokenizer
        added = tokenizer.get_added_tokens_decoder() if GIVES_OFFSETS else tokenizer.added_tokens
        return {number: added[number].content for number in sorted(added)}


def normalizer(stage: Any) -> Callable[[str], str]:
    """The `normalizer` stage of a tokenizer.json as a function.

    1.0 runs a stage only inside a tokenizer, so this makes one whose tokens are the bytes of the normalized text.
    """
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    tokenizer = LibraryTokenizer(json.dumps({"version": "1.0", "model": model, "normalizer": stage}))
    return lambda text: bytes(tokenizer.ids(text)).decode()
