"""Packs outcomes into arrays, for the journal on disk and for messages to other hosts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import tables
from jostle.engine.verify.verifier import Verdict

Arrays = dict[str, np.ndarray]
# The columns of `Outcomes` that the arrays `runs` and `results` begin with.
_RUNS = ("example", "eps", "reach", "name", "uses_gradient", "restart", "passes")
_RESULTS = ("queries", "margin", "had_signal", "inconclusive_from", "bad_gradients", "slope")


def pack(addresses: np.ndarray, outcomes: Outcomes, metadata: dict[str, str] | None = None) -> bytes:
    """Returns a safetensors file, which `docs/formats.md` describes. `addresses` are keys to find runs by."""
    names = {name: index for index, name in enumerate(dict.fromkeys(outcomes.name))}
    columns: dict[str, Any] = outcomes._asdict() | {"name": list(map(names.get, outcomes.name))}
    found = tables.take(outcomes, outcomes.found)
    has_input = np.column_stack([outcomes.found, outcomes.has_best_x])
    inputs = np.column_stack([outcomes.x_adv, outcomes.best_x])
    arrays: Arrays = {
        "addresses": addresses.astype(np.uint64),
        "attacks": np.frombuffer("\0".join(names).encode(), np.uint8),
        "runs": np.column_stack([*map(columns.__getitem__, _RUNS), has_input]).astype(np.float64),
        "results": np.column_stack([*map(columns.__getitem__, _RESULTS)]).astype(np.float64),
        "verdicts": found.verdict,
        "inputs": np.array(inputs[has_input].tolist(), np.float32),
    }
    if (poses := found.poses) is not None:
        arrays["poses"] = poses.astype(np.float32)
    return bytes(safetensors.numpy.save(arrays, metadata))


@dataclasses.dataclass(frozen=True)
class Packed:
    """The runs that `pack` wrote. `read(rows)` gives rows of their inputs, which may be on disk."""

    arrays: Arrays
    read: Callable[[np.ndarray], list[np.ndarray]]

    @classmethod
    def from_bytes(cls, message: bytes) -> "Packed":
        arrays = safetensors.numpy.load(message)
        return cls(arrays, lambda rows: list(arrays["inputs"][rows]))

    @property
    def candidates(self) -> np.ndarray:
        """How many candidates each run has. Before jostle 0.2, a stochastic model's runs had two."""
        return self.arrays["runs"][:, -2].astype(np.int64)

    def is_whole(self, examples: int, inputs: int) -> bool:
        """Whether the arrays fit each other, that many examples, and that many rows of inputs."""
        arrays, runs = self.arrays, self.arrays["runs"]
        found, best = runs[:, -2:].sum(axis=0).tolist()
        rows, attacks = len(runs), len(arrays["attacks"].tobytes().decode().split("\0"))
        shapes = [arrays[name].shape for name in ("addresses", "runs", "results", "verdicts")]
        return bool(
            shapes == [(rows,), (rows, 9), (rows, 6), (found, len(Verdict._fields))]
            and (inputs, len(arrays.get("poses", arrays["verdicts"]))) == (found + best, found)
            and np.all(runs >= 0)
            and np.all(runs[:, [0, 3]] < (examples, attacks))
            and all(np.isfinite(each).all() for each in (runs[:, 5:], arrays["results"][:, [0, 4]]))
            and np.isfinite(arrays["verdicts"][:, -1]).all()
        )

    def load(self, rows: np.ndarray | slice = slice(None), which: int = 0) -> Outcomes:
        """Returns some runs, each with its candidate number `which` and with its address as its position."""
        arrays, counts = self.arrays, self.arrays["runs"][:, -2:].astype(np.int64)
        (candidates, points) = counts[rows].T
        (candidates_before, points_before) = (counts.cumsum(axis=0) - counts)[rows].T
        columns = dict(zip(_RUNS, arrays["runs"][rows].T, strict=False))
        columns["name"] = tables.objects(arrays["attacks"].tobytes().decode().split("\0"))[
            columns["name"].astype(int)
        ]
        columns |= dict(zip(_RESULTS, arrays["results"][rows].T, strict=True))
        positions = arrays["addresses"][rows].astype(np.int64)
        outcomes = Outcomes.of(len(positions), position=positions, has_best_x=points > 0, **columns)
        found, first_input = candidates > which, candidates_before + points_before
        verdicts = Verdict.from_matrix(arrays["verdicts"][chosen := candidates_before[found] + which])
        poses = arrays["poses"][chosen] if "poses" in arrays else None
        outcomes.set_candidates(found, self.read(first_input[found] + which), poses, verdicts)
        outcomes.best_x[points > 0] = tables.objects(self.read((first_input + candidates)[points > 0]))
        return outcomes
