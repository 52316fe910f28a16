"""Examples and labels as users hold them, read by index as float32."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jostle.engine.core.errors import InputError, first_line

CHUNK_BYTES = 2**24
# NumPy's temporary arrays stay in the cache, and are not mapped anew, if they have at most this many values.
_CACHED_VALUES = 2**16
# Resizing and colour conversion leave pixels a few roundings outside [0, 1].
_BOUNDS_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A view of the user's array in the layout and units of the model.

    Attributes:
        array: Anything with a shape and a dtype that NumPy indices can read, such as a memory map.
        shape: The shape of one example as the model takes it.
        channels_first: Whether `array` is NCHW.
        bounds: The box that inputs are clipped to.
        as_uint8: Whether `array` holds pixels from 0 to 255 in a wider integer type.
    """

    array: Any
    shape: tuple[int, ...]
    channels_first: bool = False
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    as_uint8: bool = False

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def raw(self, index: np.ndarray) -> np.ndarray:
        """Returns examples in the model's layout: uint8 as they are, anything else as float32."""
        x = np.asarray(self.array[index])
        if self.channels_first:
            x = np.moveaxis(x, 1, -1)
        dtype = np.uint8 if self.as_uint8 or x.dtype == np.uint8 else np.float32
        return np.ascontiguousarray(x, dtype).reshape(-1, *self.shape)

    def read(self, index: np.ndarray) -> np.ndarray:
        """Returns examples as the model is given them."""
        x = _as_float(self.raw(index))
        if self.bounds is None:
            return x
        # Indexing a NumPy array by an array has made a copy already. Another kind may lend its own memory.
        is_copy = type(self.array) is np.ndarray and isinstance(index, np.ndarray)
        return np.asarray(x.clip(*self.bounds, out=x if is_copy else None))

    @property
    def chunk_rows(self) -> int:
        """How many examples to read at a time."""
        return max(CHUNK_BYTES // (4 * int(np.prod(self.shape))), 1)

    def chunks(self, rows: int | None = None) -> Iterator[np.ndarray]:
        """Yields the indices of all the examples, `rows` or a bounded number of bytes at a time."""
        rows = rows or self.chunk_rows
        for start in range(0, len(self), rows):
            yield np.arange(start, min(start + rows, len(self)))

    def holds_wide_pixels(self) -> bool:
        """Whether these are 8-bit images meant for [0, 1] that are stored in a wider integer type.

        The values must span most of 0 to 255. Counts in a table, and images with a few grey levels, may be on
        any scale, so they never qualify.
        """
        if not self._in_unit_box or len(self.shape) < 2 or self.array.dtype.kind not in "iu":
            return False
        ends = [(x.min(), x.max()) for x in map(self.raw, self.chunks())]
        return bool(np.min(ends) >= 0 and 127 < np.max(ends) <= 255)

    @property
    def _in_unit_box(self) -> bool:
        return self.bounds is not None and bool(np.all(self.bounds[0] >= 0) and np.all(self.bounds[1] <= 1))

    def _looks_like_pixels(self) -> bool:
        """Whether uint8 data can be pixels. An image may be dark, but flat rows must exceed 127."""
        largest = max(int(self.raw(index).max()) for index in self.chunks())
        return largest == 0 or (largest > 1 if len(self.shape) > 1 else largest > 127 and self._in_unit_box)

    def check(self) -> None:
        """Refuses inputs that are not finite or lie outside the bounds."""
        lower, upper = self.bounds or (-np.inf, np.inf)
        if self.array.dtype == np.uint8 and np.min(upper) == 255:
            raise InputError("uint8 inputs are scaled to [0, 1]; to work from 0 to 255, pass floats")
        if self.array.dtype == np.uint8 and not self._looks_like_pixels():
            raise InputError(
                "uint8 inputs are pixels, and are divided by 255, but these look like counts or flags; "
                "pass them as floats, in the units that the model takes"
            )
        slack = [_BOUNDS_TOLERANCE * np.maximum(np.abs(side), 1) for side in (lower, upper)]
        for index in self.chunks():
            x = _as_float(self.raw(index))
            finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
            if not finite.all():
                raise InputError(f"example {index[np.argmin(finite)]} holds NaN or infinity")
            if np.any(x < lower - slack[0]) or np.any(x > upper + slack[1]):
                pixels = x.min() >= 0 and 127 < x.max() <= 255
                if len(self.shape) == 1:
                    advice = "divide pixels by 255; for other features, " if pixels else ""
                    advice += "give the features' own bounds, or none; or scale them, and"
                elif pixels:
                    advice = "divide pixels by 255 or pass them as uint8, and"
                else:
                    advice = "pass inputs as uint8 or within the bounds, and"
                raise InputError(
                    f"the data ranges from {x.min():.4g} to {x.max():.4g}, outside the bounds "
                    f"({np.min(lower):g}, {np.max(upper):g}); {advice} put mean and std normalisation "
                    "inside the model"
                )

    def digests(self) -> Iterator[bytes]:
        """Yields a hash of each example."""
        for index in self.chunks():
            yield from (hashlib.blake2b(x.tobytes(), digest_size=16).digest() for x in self.read(index))

    def fingerprint(self, labels: np.ndarray) -> str:
        """Returns a digest of the examples and labels, in order."""
        digest = hashlib.sha256(repr(self.shape).encode() + labels.astype("<i8").tobytes())
        for index in self.chunks():
            digest.update(np.ascontiguousarray(self.read(index)).data)
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The examples under attack.

    Attributes:
        inputs: The clean inputs.
        labels: The right class of each example.
        ids: The number of each example in its test set, which seeds its random draws.
        targets: The class that a targeted attack must reach, or None.
    """

    inputs: Inputs
    labels: np.ndarray
    ids: np.ndarray
    targets: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def goal_classes(self) -> np.ndarray:
        """The class that the criterion is given for each example: its target, or else its label."""
        return self.labels if self.targets is None else self.targets


def cached_parts(x: np.ndarray) -> list[slice]:
    """Splits the rows of an array into parts that are small enough for the processor's cache."""
    rows = max(_CACHED_VALUES // x[0].size, 1)
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


def to_numpy(values: Any, name: str) -> np.ndarray:
    """Brings an array of any framework, or a list of its rows, to the host."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [to_numpy(row, name) for row in values]
    if hasattr(values, "detach"):
        # A torch tensor may track gradients, sit on a GPU, or have a float type that NumPy lacks.
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be an array with one row per example ({first_line(error)})") from None


def as_array(x: Any) -> Any:
    """Returns inputs that NumPy indices can read, without loading an array that lives on disk."""
    if not isinstance(getattr(x, "dtype", None), np.dtype) or hasattr(x, "devices"):
        if isinstance(x, Iterator) or hasattr(x, "batch_size"):
            raise InputError("x is an iterable of batches, which bring their own labels; pass None as y")
        x = to_numpy(x, "x")
    if not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise InputError(f"x must hold real numbers, not {x.dtype}")
    if len(x.shape) == 0 or 0 in x.shape:
        raise InputError(f"x must hold at least one example, but has shape {tuple(x.shape)}")
    return x


def as_labels(name: str, labels: Any, examples: int, classes: int) -> np.ndarray:
    """Reads class numbers given as integers, whole floats, a column or one-hot rows."""
    y = to_numpy(labels, name)
    if y.dtype.kind not in "biuf":
        raise InputError(f"{name} must be class numbers, not {y.dtype}")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2:
        if y.shape[1] != classes or not (np.isin(y, (0, 1)).all() and np.all(y.sum(axis=1) == 1)):
            raise InputError(f"{name} of shape {y.shape} are not one-hot rows over {classes} classes")
        y = y.argmax(axis=1)
    if y.shape != (examples,):
        raise InputError(f"there are {examples} examples, but the {name} have shape {np.shape(labels)}")
    y = y.astype(np.float64)
    if not np.all(y == np.round(y)):
        raise InputError(f"{name} must be whole numbers, but hold {y[y != np.round(y)][0]:g}")
    if y.min() < 0 or y.max() >= classes:
        raise InputError(
            f"{name} run from {y.min():g} to {y.max():g}, but the model's classes are 0 to {classes - 1}"
        )
    return y.astype(np.int32)


def _as_float(x: np.ndarray) -> np.ndarray:
    return x / np.float32(255) if x.dtype == np.uint8 else x


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether an example of this shape can be shown as a greyscale or colour image."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def brief(array: np.ndarray | None) -> float | str | None:
    """Returns a JSON value that stands for an array: the number itself if there is one, or else a digest."""
    if array is None:
        return None
    if array.ndim == 0:
        return float(array) if np.isfinite(array) else str(array)
    return f"shape {array.shape}, sha256 {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
