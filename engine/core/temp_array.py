"""Keeps examples in a temporary file, where they are too many for memory and cannot be read again."""

import math
import shutil
import tempfile
import threading
import weakref

import numpy as np

from jostle.engine.core.errors import MAX_COUNT, InputError

MAX_TEMP_BYTES = 2**37
_SPARE_DISK_BYTES = 2**27


class TempArray:
    """An array on disk that rows can be appended to, and that any thread can read by an array of indices.

    Rows are copied out, because the pages of a memory map would count towards the process's memory. The file
    has no name, so it disappears with this object or with the process, even one that is killed.
    """

    def __init__(self, example_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = (0, *example_shape), dtype
        self._row_bytes = math.prod(example_shape) * dtype.itemsize
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def require_room(self, examples: int) -> None:
        """Refuses that many further examples if they would exceed a limit or fill the disk."""
        total, folder = len(self) + examples, tempfile.gettempdir()
        if total > MAX_COUNT or total * self._row_bytes > MAX_TEMP_BYTES:
            raise InputError(
                f"{total:,} examples of shape {self.shape[1:]} pass the limit of {MAX_COUNT:,} examples "
                f"or {MAX_TEMP_BYTES // 2**30} GiB; take fewer"
            )
        if examples * self._row_bytes > shutil.disk_usage(folder).free - _SPARE_DISK_BYTES:
            raise InputError(
                f"{folder} has no room for {total * self._row_bytes / 2**30:.1f} GiB of examples; "
                "take fewer, or set TMPDIR to a folder on a larger disk"
            )

    def extend(self, rows: np.ndarray) -> None:
        """Appends rows of a data set, after checking that there is room for them."""
        self.require_room(len(rows))
        self.append(rows)

    def append(self, rows: np.ndarray) -> None:
        """Appends rows, without the limits that apply to data sets."""
        with self._lock:
            self._file.seek(len(self) * self._row_bytes)
            self._file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)
            self.shape = (len(self) + len(rows), *self.shape[1:])

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), self._row_bytes), np.uint8)
        with self._lock:
            for row, example in zip(rows, index, strict=True):
                self._file.seek(range(len(self))[example] * self._row_bytes)
                self._file.readinto(row.data)
        return rows.view(self.dtype).reshape(len(index), *self.shape[1:])
