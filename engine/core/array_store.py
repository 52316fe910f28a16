"""Keeps clean or adversarial inputs by key, and moves them from memory to disk as they accumulate."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors

from jostle.engine.core.data import CHUNK_BYTES, cached_parts
from jostle.engine.core.files import write_atomically
from jostle.engine.core.formats import encode_arrays, require
from jostle.engine.core.temp_array import TempArray

Key = tuple[int, int]
"""An example's position, and a slot: 0, or the index of an epsilon where each has an input of its own."""


class ArrayStore:
    """Holds one input per key, with at most `CHUNK_BYTES` of them in memory.

    The rest go to shards in the store's folder, or to a `TempArray` if it has none. A shard is a safetensors
    file with the arrays `keys` and `inputs`. Shards are never changed, and where several hold the same key,
    the last one counts.

    Attributes:
        shards: The files so far, in order.
        shape: The shape of one input, if the store was opened from shards.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.shards: list[Path] = []
        self.shape: tuple[int, ...] | None = None
        self._folder = folder
        self._overflow: TempArray | None = None
        # The inputs in memory, and the row of each. The array is used again after it has filled up.
        self._buffer = np.empty(0)
        self._memory: dict[Key, int] = {}
        self._on_disk: dict[Key, tuple[Path | TempArray, int]] = {}

    @classmethod
    def open(cls, folder: Path, shards: int) -> "ArrayStore":
        """Opens that many saved shards. Only their keys are read."""
        store = cls()
        store.shards = [folder / shard_name(number) for number in range(shards)]
        for path in store.shards:
            with safetensors.safe_open(path, "np") as shard:
                keys = [(example, slot) for example, slot in shard.get_tensor("keys").tolist()]
                rows, *shape = shard.get_slice("inputs").get_shape()
            store.shape = store.shape or tuple(shape)
            fits = (rows, *shape) == (len(keys), *store.shape)
            require(fits, f"the inputs in {folder.name}/{path.name} do not fit their keys")
            store._index(path, keys)
        return store

    def __contains__(self, key: Key) -> bool:
        return key in self._memory or key in self._on_disk

    def __iter__(self) -> Iterator[Key]:
        return iter(sorted(self._memory.keys() | self._on_disk.keys()))

    def put(self, key: Key, x: np.ndarray) -> None:
        """Stores a copy of an input, replacing any earlier one with this key."""
        if not len(self._buffer):
            self._buffer = np.empty((-(-CHUNK_BYTES // x.nbytes), *x.shape), x.dtype)
        self._buffer[self._memory.setdefault(key, len(self._memory))] = x
        if len(self._memory) == len(self._buffer):
            self._write()

    def take(self, keys: list[Key]) -> list[np.ndarray]:
        """Returns the input of each key, opening each shard once."""
        found = {key: self._buffer[self._memory[key]].copy() for key in keys if key in self._memory}
        stored = {key: self._on_disk[key] for key in keys if key not in found}
        for file in {file for file, _ in stored.values()}:
            rows = {key: row for key, (holder, row) in stored.items() if holder == file}
            found.update(zip(rows, _read(file, list(rows.values())), strict=True))
        return [found[key] for key in keys]

    def flush(self) -> None:
        """Moves the inputs that are in memory to disk."""
        if self._memory:
            self._write()
        self._buffer = np.empty(0)

    def _write(self) -> None:
        keys, inputs = list(self._memory), self._buffer[: len(self._memory)]
        if self._folder is None:
            self._overflow = self._overflow or TempArray(inputs.shape[1:], inputs.dtype)
            self._overflow.append(inputs)
            self._index(self._overflow, keys, len(self._overflow) - len(keys))
            # Later inputs will end up in the file too, and get there sooner if they stay in the cache.
            if len(self._buffer) > (rows := cached_parts(self._buffer)[0].stop):
                self._buffer = np.empty_like(self._buffer[:rows])
        else:
            self._folder.mkdir(exist_ok=True)
            path = self._folder / shard_name(len(self.shards))
            write_atomically(path, encode_arrays({"keys": np.array(keys, np.int64), "inputs": inputs}))
            self.shards.append(path)
            self._index(path, keys)
        self._memory.clear()

    def _index(self, file: Path | TempArray, keys: list[Key], first_row: int = 0) -> None:
        self._on_disk.update({key: (file, row) for row, key in enumerate(keys, first_row)})


class StoredArray:
    """Presents a store with one input per example as an array, which an array of indices can read."""

    def __init__(self, store: ArrayStore, examples: int) -> None:
        self._store = store
        first = store.take([(0, 0)])[0]
        self.shape, self.dtype = (examples, *first.shape), first.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.stack(self._store.take([(example, 0) for example in index.tolist()]))


def shard_name(number: int) -> str:
    """Returns the file name of a shard. They are numbered from 0."""
    return f"{number:05d}.safetensors"


def _read(file: Path | TempArray, rows: list[int]) -> Iterable[np.ndarray]:
    if isinstance(file, TempArray):
        return file[np.array(rows)]
    with safetensors.safe_open(file, "np") as shard:
        inputs = shard.get_slice("inputs")
        return [inputs[row : row + 1][0] for row in rows]
