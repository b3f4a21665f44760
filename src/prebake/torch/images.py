"""The fields of a batch that come from its images, as the model's own processor makes them."""

import functools
import os
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from prebake.documents import IGNORE
from prebake.errors import DataError, UsageError
from prebake.images import Image
from prebake.loading.rows import Rows
from prebake.order.arrays import Ints
from prebake.runtime.processes import usable_cores
from prebake.tokenizer.processor import Processed, Processor, shared_processor

Fields = TypeVar("Fields", bound=MutableMapping[str, Any])

_MOST_THREADS = 8  # each image in flight may take 100 MB


class Placed(NamedTuple):
    """An image of a batch, at its offset among all the batch's tokens. One that is only a filler is processed."""

    start: int
    image: Image | Processed


def decoding_threads() -> int:
    """This rank's share of the machine's cores."""
    return max(1, min(_MOST_THREADS, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)))


class ImageFields:
    """Completes batches whose key "images" holds a list of `Placed`. It pickles without its processor."""

    def __init__(self, data: Rows) -> None:
        self._spec = data.tokenizer.served().spec

    @property
    def processor(self) -> Processor:
        return shared_processor(self._spec)

    def filled(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """Rows with at least one image. If they have none, the shortest ends in a blank one, which has no label.

        A rank whose vision tower got no gradient would leave the other ranks waiting for it.
        """
        if any(row.get("images") for row in rows):
            return rows
        shortest = min(rows, key=lambda row: len(row["input_ids"]))
        blank, length = self.processor.smallest(), len(shortest["input_ids"])
        ids = np.append(self._spec.pad_id, blank.ids)  # no image's tokens may touch those of the text before it
        more = {"input_ids": ids, "labels": np.full(len(ids), IGNORE), "position_ids": np.arange(len(ids))}
        longer = {key: np.append(shortest[key], more[key]) for key in more} | {"images": [Placed(length + 1, blank)]}
        place = next(number for number, row in enumerate(rows) if row is shortest)
        return [*rows[:place], longer, *rows[place + 1 :]]

    def probing(self, texts: Sequence[Ints]) -> Iterator[dict[str, Any]]:
        """For each of these ids, a document that ends in them. Each has its own small image, at another place."""
        for number, text in enumerate(texts):
            image = self.processor.smallest(32 + 48 * number)
            text = np.where(np.isin(text, self._image_ids), self._spec.pad_id, text)
            ids = np.concatenate([text[:1].repeat(1 + number), image.ids, text[:1].repeat(len(texts) - number), text])
            yield {"input_ids": ids, "text_length": len(text), "images": [Placed(1 + number, image)]}

    def complete(self, batch: Fields) -> Fields:
        [batch] = self.completed(iter([batch]), 0)
        return batch

    def completed(self, batches: Iterator[Fields], ahead: int) -> Iterator[Fields]:
        """The same batches with their fields. Images are decoded in threads, up to `ahead` batches early."""
        threads = decoding_threads()
        pool, started = ThreadPoolExecutor(threads, "prebake-images"), deque[tuple[Fields, list[Future[Processed]]]]()
        self.processor.smallest()  # loads it, and sets its tokenizer up, before threads share it
        try:
            while True:
                try:
                    batch = next(batches)
                except Exception as error:  # it arrives after the batches before it
                    while started:
                        yield self._finished(*started.popleft())
                    if isinstance(error, StopIteration):
                        return
                    raise
                started.append((batch, [pool.submit(self._process, image) for _, image in batch["images"]]))
                while len(started) > ahead or sum(len(some) for _, some in list(started)[1:]) >= threads:
                    yield self._finished(*started.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _process(self, image: Image | Processed) -> Processed:
        if isinstance(image, Processed):
            return image
        try:
            decoded = image.open()
        except OSError as error:
            raise DataError(
                f"An image of {image.width}×{image.height} pixels has a sound header but cannot be decoded ({error}).\n"
                "Find it with prebake show --step, and pass over that step with loader.skip(1). Replace the image "
                "before the next run."
            ) from None
        processed = self.processor.process(decoded)
        if len(processed.ids) != image.stop - image.start:
            raise UsageError(
                f"An image was prepared as {image.stop - image.start:,} tokens, and the processor now gives it "
                f"{len(processed.ids):,}.\nInstall the transformers that prepared the data, or prepare a new folder."
            )
        return processed

    def _finished(self, batch: Fields, futures: list[Future[Processed]]) -> Fields:
        starts = [start for start, _ in batch.pop("images")]
        images = [future.result() for future in futures]
        ids = batch["input_ids"].numpy()
        self._refuse_strays(ids, images)
        for name in images[0].by_token:
            values = np.zeros(ids.size, np.int64)
            for start, image in zip(starts, images, strict=True):
                values[start : start + len(image.ids)] = image.by_token[name]
            batch[name] = torch.from_numpy(values.reshape(ids.shape))
        # SmolVLM takes tiles as [chats, tiles, ...] and fills its image tokens in order, so one "chat" holds them all.
        axis = int("pixel_attention_mask" in images[0].tensors and images[0].tensors["pixel_values"].ndim == 5)
        for name in images[0].tensors:
            batch[name] = torch.from_numpy(_joined([image.tensors[name] for image in images], axis))
        if batch["position_ids"].ndim == 3 and "image_grid_thw" in batch:
            _place_on_grids(batch["position_ids"].numpy().reshape(4, -1), starts, images, self.processor.merge_size)
        if self.processor.family == "Gemma3Processor":
            _count_along_rows(batch["position_ids"].numpy())
        return batch

    def _refuse_strays(self, ids: Ints, images: list[Processed]) -> None:
        if np.isin(ids, self._image_ids).sum() != sum(np.isin(one.ids, self._image_ids).sum() for one in images):
            raise DataError(
                f"A source without images spells {self.processor.placeholder}, which the model takes for an image.\n"
                "Give that source special_tokens: text, and prepare again."
            )

    @functools.cached_property
    def _image_ids(self) -> list[int]:
        return [token.id for token in self._spec.added if token.content in self.processor.tokens]


def _joined(arrays: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    """Arrays along one axis. On the others they are padded with zeros, as processors do for images of several sizes."""
    shape = np.max([array.shape for array in arrays], axis=0)
    gaps = [[(0, 0 if n == axis else most - a.shape[n]) for n, most in enumerate(shape)] for a in arrays]
    return np.concatenate([np.pad(a, gap) if np.any(gap) else a for a, gap in zip(arrays, gaps, strict=True)], axis)


def _count_along_rows(positions: Ints) -> None:
    """Give each token its place in the row as its position, but keep a break in the count after every document.

    In its sliding layers, Gemma 3 looks up a token's type by its position. Positions that restart would give later
    documents the images of the first. Rotary attention depends on distances alone, so the loss stays the same. The
    break is made at a document's last token, which predicts nothing.
    """
    rows, last = np.nonzero(positions[:, 1:] == 0)
    positions[:] = np.arange(positions.shape[1])
    positions[rows, last] = np.where(last > 0, last - 1, positions.shape[1] - 1)


def _place_on_grids(positions: Ints, starts: list[int], images: list[Processed], merge_size: int) -> None:
    """Give each image's tokens their time, height and width. The text after it goes on from the largest of those."""
    sequence_starts = np.append(np.flatnonzero(positions[0] == 0), positions.shape[1])
    for start, image in zip(starts, images, strict=True):
        frames, height, width = image.tensors["image_grid_thw"][0].tolist()
        grid = np.indices((frames, height // merge_size, width // merge_size)).reshape(3, -1)
        stop, end = start + grid.shape[1], sequence_starts[np.searchsorted(sequence_starts, start, "right")]
        positions[1:, start:stop] = positions[1, start] + grid
        positions[1:, stop:end] -= grid.shape[1] - grid.max() - 1
