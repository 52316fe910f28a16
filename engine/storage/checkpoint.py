"""Saves the progress of a search, so that it can be resumed or extended. See `docs/formats.md`.

The search keeps a `Journal` of its finished attack runs. Each save writes the new entries as a segment file,
which never changes afterwards, and then atomically replaces the state file, which lists the segments and
holds the per-example tallies. So whenever the process dies, its last save is whole.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import secrets
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from jostle.engine.core.data import CHUNK_BYTES
from jostle.engine.core.errors import InputError
from jostle.engine.core.files import checksum, write_atomically
from jostle.engine.core.formats import NO_CHECKSUMS, require, verify_checksums
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.results.settings import Settings, is_repeatable, same_code
from jostle.engine.search.entries import Arrays, Packed, pack
from jostle.engine.search.journal import Journal
from jostle.engine.search.runner import PassCounts
from jostle.engine.storage.location import PROGRESS, REPLACEMENT, STATE, Location
from jostle.engine.storage.schemas import PROGRESS_SEGMENT, PROGRESS_STATE, SEGMENT_FILE

_PARTIAL = re.compile(r"\.(state|replacement|runs-[0-9a-f]{16})\.safetensors\.[0-9a-f]{8}\.partial")
# The interval between saves is this share of the time so far, within these limits. It is lengthened if saving
# would otherwise take more than the same share of the time.
_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 1 / 20, 0.5, 60.0


@dataclasses.dataclass(frozen=True)
class State:
    """Saved progress, as read from a state file.

    Attributes:
        settings: Those of the evaluation that saved it.
        finished: Whether that evaluation ran to its end.
        spent: The passes that it has cost so far.
        seconds: The wall time that it has cost so far.
        checksums: The SHA-256 of each segment, by file name and in order.
        segments: The journal's entries.
        tallies: The journal's per-example totals.
    """

    settings: Settings
    finished: bool = False
    spent: PassCounts = dataclasses.field(default_factory=PassCounts)
    seconds: float = 0.0
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    segments: tuple[Packed, ...] = ()
    tallies: Arrays = dataclasses.field(default_factory=dict)


def read_state(folder: Path, name: str = STATE) -> State | None:
    """Returns the checked progress in a run folder's state file, `STATE` or `REPLACEMENT`, if that exists."""
    if not (folder / name).is_file():
        return None
    advice = f"delete {name} to do without it"
    with PROGRESS_STATE.open(folder / name, f"the progress saved in {folder}", advice) as content:
        tallies, recorded = safetensors.numpy.load_file(folder / name), content["sha256"]
        intact = recorded is NO_CHECKSUMS or recorded["tallies"] == _tallies_checksum(tallies)
        require(intact, f"{name} does not match its checksum")
        checksums = verify_checksums(folder / PROGRESS, content["segments"], recorded)
        settings, spent = content["settings"], PassCounts(**content["spent"])
        segments = tuple(_open_segment(folder / PROGRESS / each, settings["data"]) for each in checksums)
        return State(settings, content["finished"], spent, content["seconds"], checksums, segments, tallies)


class Checkpointer:
    """Saves the journal of a running search from time to time.

    If the run involves a user's code, which may be edited before it is resumed, only its breaks are saved.
    Attack runs that found nothing are then made again.

    Attributes:
        journal: Starts with the work of `earlier`. The search adds to it.
        spent: The passes spent up to the last save, which at first are those of `earlier`.
    """

    def __init__(self, location: Location, name: str, settings: Settings, earlier: State, started: float):
        """Continues `earlier` in the state file `name`. `started` is a reading of `time.perf_counter`."""
        self._location, self._name, self._settings, self._started = location, name, settings, started
        self._folder, self._checksums = location.folder / PROGRESS, dict(earlier.checksums)
        self._earlier_seconds, self._due = earlier.seconds, time.perf_counter() + _LEAST_SECONDS
        self._failed, self.spent = False, earlier.spent
        code = json.dumps(settings["versions"], sort_keys=True) if is_repeatable(settings) else None
        tallies = earlier.tallies if same_code(earlier.settings, settings) else {}
        self.journal = Journal(settings["data"]["examples"], code, earlier.segments, tallies)

    @property
    def seconds(self) -> float:
        """The wall time of this process and of the earlier ones that worked on the run."""
        return self._earlier_seconds + time.perf_counter() - self._started

    @property
    def due(self) -> bool:
        """Whether enough time has passed, or enough has been found, to save again."""
        return time.perf_counter() >= self._due or self.journal.unsaved_bytes >= CHUNK_BYTES

    def save(self, spent: PassCounts) -> None:
        """Writes the journal's new entries and its tallies."""
        if self._failed:
            # The segment that was lost may hold a break, so no later tally may count its run as done.
            return
        started, self._failed = time.perf_counter(), True
        addresses, outcomes = self.journal.take()
        self._folder.mkdir(exist_ok=True)
        if outcomes.size:
            path = self._folder / f"runs-{secrets.token_hex(8)}.safetensors"
            write_atomically(path, pack(addresses, outcomes, PROGRESS_SEGMENT.metadata({})))
            self._checksums[path.name] = checksum(path)
        self.spent = spent
        self._write_state(self._name, self.journal.tallies, finished=False)
        self._location.publish(PROGRESS)
        self._failed, now = False, time.perf_counter()
        usual = np.clip(_SHARE * (now - self._started), _LEAST_SECONDS, _MOST_SECONDS)
        self._due = now + max(usual, (now - started) / _SHARE)

    def finish(self) -> None:
        """Saves the state as finished, in `STATE`, and removes the segments that no state file lists."""
        assert not self._failed
        folder = self._location.folder
        replaced = _segments_listed(folder / STATE)
        self._write_state(STATE, self.journal.tallies, finished=True)
        if self._name != STATE:
            (folder / self._name).unlink()
        needed = self._checksums.keys() | _segments_listed(folder / REPLACEMENT)
        for path in self._folder.iterdir():
            if SEGMENT_FILE.fullmatch(path.name) and path.name not in needed:
                if path.name in replaced or OwnedFiles(self._folder, PROGRESS).owns(path.name):
                    path.unlink()
            elif _PARTIAL.fullmatch(path.name):
                path.unlink()

    def _write_state(self, name: str, tallies: Arrays, finished: bool) -> None:
        content = {
            "settings": self._settings,
            "finished": finished,
            "segments": list(self._checksums),
            "spent": vars(self.spent),
            "seconds": self.seconds,
            "sha256": {"tallies": _tallies_checksum(tallies), **self._checksums},
        }
        PROGRESS_STATE.write(self._location.folder / name, content, tallies)


def _segments_listed(state_file: Path) -> set[str]:
    with contextlib.suppress(InputError):
        return set(PROGRESS_STATE.read(state_file)["segments"])
    return set()


def _tallies_checksum(tallies: Arrays) -> str:
    digest = hashlib.sha256()
    for name, rows in sorted(tallies.items()):
        digest.update(f"{name} {rows.dtype} {rows.shape}".encode() + rows.tobytes())
    return digest.hexdigest()


def _open_segment(path: Path, data: Settings) -> Packed:
    """Reads and checks a segment's small arrays. Its inputs are read on demand."""
    with safetensors.safe_open(path, "np") as file:
        arrays = {key: file.get_tensor(key) for key in set(file.keys()) - {"inputs"}}
        inputs, *shape = file.get_slice("inputs").get_shape()
    segment = Packed(arrays, functools.partial(_read_inputs, path))
    whole = segment.is_whole(data["examples"], inputs) and (not inputs or shape == data["shape"])
    require(whole, f"the arrays in {PROGRESS}/{path.name} do not fit together")
    return segment


def _read_inputs(path: Path, rows: np.ndarray) -> list[np.ndarray]:
    with safetensors.safe_open(path, "np") as file:
        inputs = file.get_slice("inputs")
        return [inputs[row : row + 1][0] for row in rows.tolist()]
