"""What a pass has read of a source. A run that changes records this, and goes on with what is left."""

import zlib
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake.order.arrays import Ints
from prebake.order.spans import NO_SPANS, united

WHOLE: Ints = np.array([[0, 2**40]])  # the span of a unit that is read to its end


@dataclass
class Progress:
    """Which tasks are `finished`, and which tokens have been read of the units of some others."""

    finished: NDArray[np.bool_]
    spans: dict[int, dict[int, Ints]] = field(default_factory=dict)  # by task, and by unit within it

    @classmethod
    def none(cls, tasks: int) -> "Progress":
        return cls(np.zeros(tasks, np.bool_))

    def __bool__(self) -> bool:
        return bool(self.spans or self.finished.any())

    def of(self, task: int, unit: int) -> Ints:
        return self.spans.get(task, {}).get(unit, NO_SPANS)

    def add(self, task: int, unit: int, spans: Ints) -> None:
        if len(spans):
            self.spans.setdefault(task, {})[unit] = united(self.of(task, unit), spans)

    def first_unread(self, task: int) -> int:
        return next(unit for unit in count() if not np.array_equal(self.of(task, unit), WHOLE))

    def encode(self) -> bytes:
        units = [(task, unit, spans) for task, own in self.spans.items() for unit, spans in own.items()]
        steps = np.concatenate([NO_SPANS[:, 0], *(np.diff(spans.ravel(), prepend=0) for *_, spans in units)])
        heads = [(task, unit, len(spans)) for task, unit, spans in units]
        return msgspec.msgpack.encode((len(self.finished), squeezed(self.finished), heads, squeezed(steps)))

    @classmethod
    def decode(cls, data: bytes) -> "Progress":
        tasks, finished, heads, steps = msgspec.msgpack.decode(data)
        progress, steps, done = cls(np.unpackbits(expanded(finished, np.uint8), count=tasks) > 0), expanded(steps), 0
        for task, unit, spans in heads:
            progress.spans.setdefault(task, {})[unit] = steps[done : (done := done + 2 * spans)].cumsum().reshape(-1, 2)
        return progress


def squeezed(numbers: NDArray[np.generic]) -> bytes:
    """Numbers in few bytes. Their high bytes, which are mostly alike, are put side by side."""
    numbers = np.packbits(numbers > 0) if numbers.dtype == np.bool_ else numbers  # type: ignore[operator]
    return zlib.compress(np.ascontiguousarray(numbers).view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes(), 4)


def expanded(data: bytes, dtype: type = np.int64) -> NDArray[Any]:
    planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(np.dtype(dtype).itemsize, -1)
    return planes.T.copy().view(dtype).ravel()
