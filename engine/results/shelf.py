"""Inputs by key, in memory or on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jostle.engine.data import CHUNK_BYTES
from jostle.engine.files import write_atomically
from jostle.engine.results.fields import require
from jostle.engine.spool import Spool

Key = tuple[int, int]


class Shelf:
    """Holds one array per key. Past a bounded amount they go to shards in its folder, or else to a `Spool`.

    A shard is a safetensors file of `keys` and `inputs`. Shards are never changed, and where a key
    stands in several, the last one counts.

    Attributes:
        shape: Of each array in the shards that it was opened from, if any.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.shards: list[Path] = []
        self.shape: tuple[int, ...] | None = None
        self._folder = folder
        self._spool: Spool | None = None
        self._memory: dict[Key, np.ndarray] = {}
        self._places: dict[Key, tuple[Path | Spool, int]] = {}

    @classmethod
    def open(cls, folder: Path, shards: int) -> "Shelf":
        """Indexes saved shards, without reading their inputs."""
        shelf = cls()
        for path in (folder / shard_name(number) for number in range(shards)):
            with safetensors.safe_open(path, "np") as shard:
                keys = [(example, slot) for example, slot in shard.get_tensor("keys").tolist()]
                rows, *shape = shard.get_slice("inputs").get_shape()
            shelf.shape = shelf.shape or tuple(shape)
            fits = (rows, *shape) == (len(keys), *shelf.shape)
            require(fits, f"the inputs in {folder.name}/{path.name} do not fit their keys")
            shelf.shards.append(path)
            shelf._index(path, keys)
        return shelf

    def __contains__(self, key: Key) -> bool:
        return key in self._memory or key in self._places

    def __iter__(self) -> Iterator[Key]:
        return iter(sorted(self._memory.keys() | self._places.keys()))

    def put(self, key: Key, x: np.ndarray) -> None:
        self._memory[key] = x
        if len(self._memory) * x.nbytes >= CHUNK_BYTES:
            self.flush()

    def take(self, keys: list[Key]) -> list[np.ndarray]:
        """Returns the array of each key, opening each shard once."""
        found = {key: self._memory[key] for key in keys if key in self._memory}
        stored = [key for key in keys if key not in found]
        for place in {self._places[key][0] for key in stored}:
            rows = {key: self._places[key][1] for key in stored if self._places[key][0] == place}
            found.update(zip(rows, _read(place, list(rows.values())), strict=True))
        return [found[key] for key in keys]

    def flush(self) -> None:
        """Moves what is in memory to the disk."""
        if not self._memory:
            return
        keys, inputs = list(self._memory), np.stack(list(self._memory.values()))
        if self._folder is None:
            self._spool = self._spool or Spool(inputs.shape[1:], inputs.dtype)
            self._spool.append(inputs)
            self._index(self._spool, keys, len(self._spool) - len(keys))
        else:
            self._folder.mkdir(exist_ok=True)
            path = self._folder / shard_name(len(self.shards))
            write_atomically(
                path, safetensors.numpy.save({"keys": np.array(keys, np.int64), "inputs": inputs})
            )
            self.shards.append(path)
            self._index(path, keys)
        self._memory.clear()

    def _index(self, place: Path | Spool, keys: list[Key], first_row: int = 0) -> None:
        self._places.update({key: (place, row) for row, key in enumerate(keys, first_row)})


class ShelvedArray:
    """A shelf with one input per example, seen as an array that indices can read."""

    def __init__(self, shelf: Shelf, examples: int) -> None:
        self._shelf = shelf
        first = shelf.take([(0, 0)])[0]
        self.shape, self.dtype = (examples, *first.shape), first.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.stack(self._shelf.take([(example, 0) for example in index.tolist()]))


def shard_name(number: int) -> str:
    return f"{number:05d}.safetensors"


def _read(place: Path | Spool, rows: list[int]) -> Iterable[np.ndarray]:
    if isinstance(place, Spool):
        return place[np.array(rows)]
    with safetensors.safe_open(place, "np") as shard:
        inputs = shard.get_slice("inputs")
        return [inputs[row : row + 1][0] for row in rows]
