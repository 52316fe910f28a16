"""Inputs by key, in memory or in shards on disk."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jostle.engine.data import CHUNK_BYTES
from jostle.engine.files import write_atomically

Key = tuple[int, int]


class Shelf:
    """Holds one array per key. Past a bounded amount they go to its folder, or to a temporary one.

    A shard is a safetensors file of `keys` and `inputs`. Shards are never changed, and where a key
    stands in several, the last one counts.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.shards: list[Path] = []
        self._folder = folder
        self._memory: dict[Key, np.ndarray] = {}
        self._places: dict[Key, tuple[Path, int]] = {}

    @classmethod
    def open(cls, shards: Iterable[Path]) -> "Shelf":
        """Indexes saved shards, without reading their inputs."""
        shelf = cls()
        for path in shards:
            with safetensors.safe_open(path, "np") as shard:
                shelf._index(path, [(example, slot) for example, slot in shard.get_tensor("keys").tolist()])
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
        for path in {self._places[key][0] for key in stored}:
            with safetensors.safe_open(path, "np") as shard:
                inputs = shard.get_slice("inputs")
                rows = {key: self._places[key][1] for key in stored if self._places[key][0] == path}
                found.update({key: inputs[row : row + 1][0] for key, row in rows.items()})
        return [found[key] for key in keys]

    def flush(self) -> None:
        """Moves what is in memory to a new shard."""
        if not self._memory:
            return
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="jostle-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{len(self.shards):05d}.safetensors"
        arrays = {
            "keys": np.array(list(self._memory), np.int64),
            "inputs": np.stack(list(self._memory.values())),
        }
        write_atomically(path, safetensors.numpy.save(arrays))
        self._index(path, list(self._memory))
        self._memory.clear()

    def _index(self, path: Path, keys: list[Key]) -> None:
        self.shards.append(path)
        self._places.update({key: (path, row) for row, key in enumerate(keys)})


class ShelvedArray:
    """A shelf with one input per example, seen as an array that indices can read."""

    def __init__(self, shelf: Shelf, examples: int) -> None:
        self._shelf = shelf
        first = shelf.take([(0, 0)])[0]
        self.shape, self.dtype = (examples, *first.shape), first.dtype

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.stack(self._shelf.take([(example, 0) for example in index.tolist()]))
