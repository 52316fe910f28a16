"""A journal on disk. `docs/formats.md` describes the format.

Segments are never changed, and the state file, which names them, is replaced in one step. So whenever a
process dies, what it saved last is whole.
"""

import contextlib
import dataclasses
import functools
import json
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jostle.engine.data import CHUNK_BYTES
from jostle.engine.errors import InputError, first_line
from jostle.engine.files import check_manifest, write_atomically
from jostle.engine.results.places import PROGRESS, STATE, Place
from jostle.engine.search.crew import Meter
from jostle.engine.search.entries import Packed
from jostle.engine.search.journal import Journal

FORMAT, VERSION = "jostle progress", 1
_SEGMENT = re.compile(r"runs-[0-9a-f]{16}\.safetensors")
_PARTIAL = re.compile(r"\..+\.safetensors\.[0-9a-f]{8}\.partial")
# A save comes after this share of the time so far, within these limits, and takes at most the same share.
_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 1 / 20, 0.5, 60.0


@dataclasses.dataclass(frozen=True)
class State:
    """What a journal belongs to, which segments it has, and what it cost.

    Attributes:
        finished: Whether the evaluation with these `settings` came to its end.
    """

    settings: dict[str, Any]
    finished: bool = False
    segments: tuple[str, ...] = ()
    spent: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0


def read_state(place: Place) -> State | None:
    if not (place.folder / STATE).is_file():
        return None
    with _reading(place), safetensors.safe_open(place.folder / STATE, "np") as file:
        content = json.loads(file.metadata()["state"])
        check_manifest(content, f"{place.name}/{STATE}", FORMAT, VERSION)
        return State(**{field.name: content[field.name] for field in dataclasses.fields(State)})


class Keeper:
    """Saves a journal now and then.

    Attributes:
        journal: Holds the work of `earlier`, if that is given.
        spent: What that work cost.
    """

    def __init__(self, place: Place, settings: dict[str, Any], earlier: State | None, started: float) -> None:
        self._place, self._folder, self._started = place, place.folder / PROGRESS, started
        self._state = dataclasses.replace(earlier or State({}), settings=settings, finished=False)
        self._earlier_seconds, self._due = self._state.seconds, time.perf_counter() + _LEAST_SECONDS
        self._tidy = self._failed = False
        examples = settings["data"]["examples"]
        with _reading(place):
            self.spent = Meter(**self._state.spent)
            tallies = safetensors.numpy.load_file(place.folder / STATE) if earlier else {}
            self.journal = Journal(examples, list(map(self._open, self._state.segments)), tallies)

    @property
    def seconds(self) -> float:
        """Of this process and the earlier ones."""
        return self._earlier_seconds + time.perf_counter() - self._started

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._due or self.journal.unsaved_bytes >= CHUNK_BYTES

    def save(self, spent: Meter, lock: contextlib.AbstractContextManager[Any]) -> None:
        """Writes what the journal holds, which changes only under `lock`."""
        if self._failed:
            # The lost segment may hold a break, so no later tally may count its run as done.
            return
        started, self._failed = time.perf_counter(), True
        with lock:
            segment = self.journal.take()
            tallies = {name: rows.copy() for name, rows in self.journal.tallies.items()}
        segments = self._state.segments
        self._folder.mkdir(exist_ok=True)
        if segment is not None:
            segments = (*segments, f"runs-{secrets.token_hex(8)}.safetensors")
            write_atomically(self._folder / segments[-1], segment)
        self._state = dataclasses.replace(self._state, segments=segments, spent=vars(spent))
        self._write(tallies)
        self._place.publish(PROGRESS)
        self._failed, now = False, time.perf_counter()
        usual = np.clip(_SHARE * (now - self._started), _LEAST_SECONDS, _MOST_SECONDS)
        self._due = now + max(usual, (now - started) / _SHARE)

    def finish(self) -> None:
        assert not self._failed
        self._state = dataclasses.replace(self._state, finished=True)
        self._write(self.journal.tallies)

    def _write(self, tallies: dict[str, np.ndarray]) -> None:
        content = {"format": FORMAT, "version": VERSION, **vars(self._state), "seconds": self.seconds}
        write_atomically(
            self._place.folder / STATE, safetensors.numpy.save(tallies, {"state": json.dumps(content)})
        )
        if not self._tidy:
            self._tidy, named = True, set(self._state.segments)
            for path in self._folder.iterdir():
                if _PARTIAL.fullmatch(path.name) or (
                    _SEGMENT.fullmatch(path.name) and path.name not in named
                ):
                    path.unlink()

    def _open(self, name: str) -> Packed:
        if not _SEGMENT.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a segment")
        with safetensors.safe_open(self._folder / name, "np") as file:
            arrays = {key: file.get_tensor(key) for key in set(file.keys()) - {"inputs"}}
        return Packed(arrays, functools.partial(_read_inputs, self._folder / name))


def _read_inputs(path: Path, start: int, stop: int) -> np.ndarray:
    with safetensors.safe_open(path, "np") as file:
        return np.array(file.get_slice("inputs")[start:stop])


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(
            f"the progress saved in {place.name} is damaged ({first_line(error)}); "
            f"delete its folder {PROGRESS} to do without it"
        ) from error
