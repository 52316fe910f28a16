"""The training loop. Each update is determined by the seed and its number, so a run resumes exactly."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jostle.engine.core.data import Dataset
from jostle.engine.core.errors import InputError, require_count
from jostle.engine.core.files import locked
from jostle.engine.core.random import derive_key
from jostle.engine.threats import Ball
from jostle.models.store import StoredModel
from jostle.models.training import folder as disk
from jostle.models.training.folder import Epoch
from jostle.models.training.recipe import METHODS, Recipe
from jostle.models.training.steps import State, steps_for
from jostle.models.training.tangents import Tangents

# A run is saved this often, unless saving would then take more than this fraction of its time.
SAVE_SECONDS, SAVE_SHARE = 10.0, 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What is to be learnt, whichever training method is used.

    Attributes:
        blank: The network and its input normalisation, without weights.
        data: The training examples, including those that will be held out for validation.
        threat: The threat model, bound to the shape of an example.
        tangents: Returns the tangent spaces. It is called only if TART has training left to do.
        description: JSON values that say where the data and the tangent spaces come from.
    """

    blank: StoredModel
    data: Dataset
    threat: Ball
    tangents: Callable[[], Tangents]
    description: dict[str, Any]

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.data.inputs.fingerprint(self.data.labels)


class Trained(NamedTuple):
    """A finished training run: the settings that identify it, and the record of each epoch."""

    settings: dict[str, Any]
    history: list[Epoch]

    @property
    def epochs(self) -> dict[str, Epoch]:
        """The epoch of each checkpoint. Of two that are equally good, the later one is the best."""
        return {"best": max(reversed(self.history), key=lambda epoch: epoch.merit), "last": self.history[-1]}


def train(
    problem: Problem,
    recipe: Recipe,
    folder: Path,
    *,
    devices: int | None = None,
    overwrite: bool = False,
    report: Callable[[Epoch], None] = lambda epoch: None,
    stop: threading.Event | None = None,
    alone: bool = True,
) -> Trained:
    """Trains a network, or resumes its training, and saves the models `best` and `last` in `folder`.

    Args:
        problem: The network, the data and the threat.
        recipe: The method and its settings.
        folder: Where the run is saved.
        devices: The number of devices to split each batch over. The default is the most that divide it
            evenly.
        overwrite: Whether to replace a different run in `folder`.
        report: Called at the end of each epoch.
        stop: Setting this event interrupts the run from another thread.
        alone: False if other threads are training on the other cores.
    """
    run = _Run(problem, recipe, _device_count(devices, recipe.batch_size), alone)
    with locked(folder):
        if saved := disk.resume(folder, run.settings, overwrite):
            run.restore(saved, folder)
        due, was_finished = time.monotonic() + SAVE_SECONDS, len(run.history) >= recipe.epochs
        try:
            while len(run.history) < recipe.epochs:
                if stop is not None and stop.is_set():
                    raise KeyboardInterrupt
                if epoch := run.advance():
                    report(epoch)
                if (now := time.monotonic()) > due:
                    disk.save(folder, run.settings, run.snapshot())
                    due = now + max(SAVE_SECONDS, (time.monotonic() - now) / SAVE_SHARE)
        except KeyboardInterrupt:
            disk.save(folder, run.settings, run.snapshot())
            raise
        if not was_finished:
            disk.save(folder, run.settings, run.snapshot())
        for name, model in run.checkpoints().items():
            model.save(folder / name, overwrite=True)
    return Trained(run.settings, run.history)


class _Progress(NamedTuple):
    """All that changes in a run. It is replaced as a whole, so an interrupt never sees half a change."""

    state: State
    best: dict[str, Any]
    history: list[Epoch]


class _Run:
    """One training run in memory, which `train` advances and saves."""

    def __init__(self, problem: Problem, recipe: Recipe, devices: int, alone: bool) -> None:
        data = problem.data
        if len(data) - recipe.validation < recipe.batch_size:
            raise InputError(
                f"{len(data):,} examples are too few for {recipe.validation:,} to validate on and a batch of "
                f"{recipe.batch_size:,}; lower --validation or --batch_size"
            )
        if recipe.augment != "none" and len(data.inputs.shape) != 3:
            raise InputError(f"augment is for images, but the examples have shape {data.inputs.shape}")
        # Every seed holds out the same examples, so that runs can be compared.
        order = np.random.RandomState(derive_key("validation")).permutation(len(data))
        self._held_out, self._examples = np.sort(order[: recipe.validation]), order[recipe.validation :]
        self._problem, self._recipe = problem, recipe
        self._per_epoch = len(self._examples) // recipe.batch_size
        self._steps = steps_for(problem.blank, recipe, recipe.epochs * self._per_epoch, devices, alone)
        self._threat, self._key = self._steps.replicate((problem.threat, derive_key(recipe.seed, "updates")))
        self._batches = functools.lru_cache(1)(self._shuffled)
        state = self._steps.start(derive_key(recipe.seed, "weights"))
        self._progress = _Progress(state, state.weights, [])
        bounds = problem.threat.bounds
        self.settings = {
            "recipe": recipe.settings,
            "network": {name: getattr(problem.blank, name) for name in ("family", "config", "mean", "std")},
            "threat": {"norm": problem.threat.name, "bounds": bounds and [str(side) for side in bounds]},
            "data": {"examples": len(data), "fingerprint": problem.fingerprint},
            "tangents": problem.description if recipe.uses_tangents else None,
        }

    @property
    def history(self) -> list[Epoch]:
        return self._progress.history

    @functools.cached_property
    def _tangents(self) -> Any:
        return self._steps.replicate(self._problem.tangents()) if self._recipe.uses_tangents else None

    def advance(self) -> Epoch | None:
        """Makes one update or, if the epoch's updates are done, validates and returns the epoch."""
        (state, best, history), data = self._progress, self._problem.data
        done_in_epoch = int(state.update) - len(history) * self._per_epoch
        if done_in_epoch < self._per_epoch:
            rows = self._batches(len(history))[done_in_epoch]
            batch = (data.inputs.read(rows), data.labels[rows])
            state = self._steps.update(state, *batch, self._threat, self._tangents, self._key)
            self._progress = _Progress(state, best, history)
            return None
        if not math.isfinite(loss := float(state.loss) / self._per_epoch):
            raise InputError(f"the loss is not finite in epoch {len(history) + 1}; lower the learning rate")
        clean, robust = self._validate(state)
        epoch = Epoch(len(history) + 1, loss, clean, None if self._recipe.method == "standard" else robust)
        if all(epoch.merit >= earlier.merit for earlier in history):
            best = state.weights
        state = state._replace(loss=self._steps.replicate(np.float32(0)))
        self._progress = _Progress(state, best, [*history, epoch])
        return epoch

    def snapshot(self) -> disk.Saved:
        state, best, history = self._progress
        return history, dict(zip(self._names, jax.tree.leaves((state, best)), strict=True))

    def restore(self, saved: disk.Saved, folder: Path) -> None:
        history, arrays = saved
        leaves, structure = jax.tree.flatten(self._progress[:2])
        wanted = {name: (leaf.shape, leaf.dtype) for name, leaf in zip(self._names, leaves, strict=True)}
        if wanted != {name: (array.shape, array.dtype) for name, array in arrays.items()}:
            raise InputError(f"{folder / disk.STATE} does not hold the arrays of this network and optimiser")
        state, best = self._steps.replicate(jax.tree.unflatten(structure, map(arrays.get, self._names)))
        self._progress = _Progress(state, best, history)

    def checkpoints(self) -> dict[str, StoredModel]:
        recipe, norm = self._recipe, self._problem.threat.name
        weights = {"best": self._progress.best, "last": self._progress.state.weights}
        how = f"{METHODS[recipe.method]} training, seed {recipe.seed}; attack: {recipe.describe_attack(norm)}"
        return {
            name: dataclasses.replace(
                self._problem.blank,
                weights=jax.device_get(weights[name]),
                origin=f"jostle train: the {name} checkpoint, epoch {epoch.number}/{recipe.epochs}, of {how}",
            )
            for name, epoch in Trained(self.settings, self.history).epochs.items()
        }

    @functools.cached_property
    def _names(self) -> list[str]:
        state, best, _ = self._progress
        paths = jax.tree.leaves_with_path(({"state": state}, {"best": best}))
        return [jax.tree_util.keystr(path[1:], simple=True, separator="/") for path, _ in paths]

    def _shuffled(self, epoch: int) -> np.ndarray:
        random = np.random.RandomState(derive_key(self._recipe.seed, "order", epoch))
        order = random.permutation(self._examples)
        return order[: self._per_epoch * self._recipe.batch_size].reshape(self._per_epoch, -1)

    def _validate(self, state: State) -> tuple[float, float]:
        data, size, count = self._problem.data, self._recipe.batch_size, len(self._held_out)
        right = []
        for number, rows in enumerate(np.resize(self._held_out, (math.ceil(count / size), size))):
            x, y, key = data.inputs.read(rows), data.labels[rows], derive_key("judge", number)
            right.append(self._steps.validate(state.weights, x, y, self._threat, key))
        clean, robust = np.concatenate(right)[:count].mean(axis=0).tolist()
        return clean, robust


def _device_count(devices: int | None, batch_size: int) -> int:
    if devices is None:
        return math.gcd(batch_size, jax.local_device_count())
    require_count("devices", devices, most=jax.local_device_count())
    if batch_size % devices:
        raise InputError(f"a batch of {batch_size} cannot be split evenly over {devices} devices")
    return devices
