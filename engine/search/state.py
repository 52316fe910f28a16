"""What is known about each example so far.

Lanes finish in an order that depends on the hardware. `SearchState` is given their outcomes in the order in
which the runs were issued, and discards those that a sequential search would have skipped. So it ends up the
same for any number of lanes, threads or devices.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import tables
from jostle.engine.core.array_store import ArrayStore
from jostle.engine.core.data import Dataset
from jostle.engine.core.errors import InputError
from jostle.engine.core.findings import Finding
from jostle.engine.core.logits import ROUNDING, scales, sizes, unmasked
from jostle.engine.gradients.sources import GradientSources
from jostle.engine.search.block import first_break
from jostle.engine.threats import Criterion
from jostle.engine.verify.verifier import Verdict


class _Found(NamedTuple):
    """Runs that have a candidate, as arrays: columns of `Outcomes` and of the candidates' verdicts.

    Attributes:
        attack: The run's name, as an index into `SearchState.attacks`.
        clear: What `SearchState.is_clear` says.
        pose: It is None unless the threat is `Posed`.
    """

    example: np.ndarray
    eps: np.ndarray
    restart: np.ndarray
    passes: np.ndarray
    distance: np.ndarray
    attack: np.ndarray
    clear: np.ndarray
    wrong: np.ndarray
    margin: np.ndarray
    prediction: np.ndarray
    pose: np.ndarray | None


class SearchState:
    """The per-example state of an evaluation. The scheduler writes it, and attacks read it as a `SearchView`.

    `SearchView` describes the members that attacks use. Those below are for the search itself.

    Attributes:
        findings: What the search has noticed.
        scale: What to divide each example's logits by to bring them to a typical size.
        size: The magnitude of each example's logits.
        inconclusive_from: For each example, the smallest radius at which the model gave NaN.
        shape: The numbers of examples and of epsilons, which is the shape of the next seven arrays.
        queries: How many queries were made.
        margin: The best margin that a run has reached.
        prediction: The class predicted for the stored input, or else for the clean one.
        pose: Under a `Posed` threat, the pose of the stored input, along a last axis.
        broken_by: The run that made the break, as an index into `attacks`, or -1.
        broken_after: The passes that had been spent when the break came, or -1.
        broken_restart: The restart that made the break, or -1.
        attacks: The names of the runs that have been issued.
        store: The best inputs, keyed by (example, 0), or by (example, index of epsilon) if stochastic.
    """

    def __init__(
        self,
        data: Dataset,
        criterion: Criterion,
        eps: Sequence[float],
        clean_logits: np.ndarray,
        clean: Verdict,
        store: ArrayStore,
        gradients: GradientSources,
        seed: int,
    ) -> None:
        self.data = _read_only_data(data)
        self.eps, self.store, self.gradients, self.seed = tuple(eps), store, gradients, seed
        self.stochastic = stochastic = gradients.original.stochastic
        self.findings: list[Finding] = []
        self.clean_logits = _read_only(clean_logits)
        self.clean_margin = _read_only(criterion.judge(clean_logits, data.goal_classes)[1])
        values = unmasked(clean_logits)
        self.scale, self.size = scales(values), sizes(values)
        self.classes: int = clean_logits.shape[1]
        self.unmasked_classes = max(int(np.any(clean_logits != -np.inf, axis=0).sum()), 2)
        self.targeted = criterion.targeted
        # A stochastic model is attacked even where it is mostly wrong, since its chance can fall further.
        finite, wrong = clean.finite, (clean.correct == 0) & (not stochastic)
        self._distance = np.where(finite & wrong, 0.0, np.inf)
        self.distance = _read_only(self._distance)
        self.inconclusive_from = np.where(finite, np.inf, 0.0)
        self.shape = (len(data), len(eps))
        self.broken_by = np.full(self.shape, -1, np.int16)
        self.broken_after = np.full(self.shape, -1, np.int64)
        self.queries = np.zeros(self.shape, np.int64)
        self.margin = np.full(self.shape, -np.inf)
        self.prediction = np.repeat(clean.prediction[:, None], len(eps), axis=1).astype(np.int32)
        self.broken_restart = np.full(self.shape, -1, np.int64)
        self.pose: np.ndarray | None = None
        self.attacks: list[str] = []
        self.bad_gradients = 0
        # For a stochastic model, the share of wrong draws and the margin of each stored input.
        self._chosen = np.repeat(np.column_stack([clean.wrong, clean.margin])[:, None], len(eps), axis=1)
        # Work at or above this radius is cancelled. It is the distance of the nearest break whose margin is
        # more than a rounding error.
        self._ceiling = np.where(finite, self.distance, 0.0)
        self._rivals = np.zeros((len(data), 0), np.int32)
        self._tried_gradients = np.zeros(len(data), bool)
        # The largest radius at which a run had any signal. Row 0 is without gradients, and row 1 with them.
        self._signal_reach = np.zeros((2, len(data)))

    def unbroken(self, eps: float) -> np.ndarray:
        return np.flatnonzero(self._ceiling > eps)

    def is_unbroken(self, example: int, eps: float) -> bool:
        return bool(self._ceiling[example] > eps)

    def frontier(self, done_above: float = np.inf) -> np.ndarray:
        radii = np.array([0.0, *self.eps])
        unbroken = radii[np.searchsorted(self.eps, self._ceiling)]
        conclusive = radii[np.searchsorted(self.eps, np.minimum(self.inconclusive_from, self.distance))]
        return np.asarray(np.minimum(unbroken, np.maximum(conclusive, done_above)))

    def mostly_wrong(self) -> np.ndarray:
        return np.asarray(self._chosen[:, 0, 0] >= 0.5)

    def nearest_break(self, example: int) -> np.ndarray:
        return _read_only(self.store.take([(example, 0)])[0])

    def breaks_by(self, first_restart: float = 0) -> dict[str, np.ndarray]:
        attack_index = np.where(self.broken_restart >= first_restart, self.broken_by, -1)
        return {name: np.sum(attack_index == index, axis=0) for index, name in enumerate(self.attacks)}

    def queries_on_unbroken(self) -> int:
        return int(self.queries[self._ceiling[:, None] > np.array(self.eps)].sum())

    def had_gradient(self) -> bool:
        return bool(self._signal_reach[1].any())

    def searched_radius(self) -> np.ndarray:
        return np.asarray(np.where(self._tried_gradients, self._signal_reach[1], self._signal_reach[0]))

    def are_unbroken(self, examples: np.ndarray, eps: np.ndarray) -> np.ndarray:
        """Whether each pair of example and epsilon is still worth attacking."""
        return np.asarray(self._ceiling[examples] > eps)

    def rivals(self, examples: np.ndarray, count: int) -> np.ndarray:
        """Returns each example's `count` wrong classes with the highest clean logits, highest first."""
        if count >= self.classes:
            raise InputError(f"a run has the rank {count}, but there are {self.classes - 1} wrong classes")
        if count > self._rivals.shape[1]:
            self._rivals = np.full((len(self.data), count), -1, np.int32)
        if count and len(missing := examples[self._rivals[examples, 0] < 0]):
            behind, known = -self.clean_logits[missing], self._rivals.shape[1]
            # NaN sorts last, even behind a masked class.
            behind[np.arange(len(missing)), self.data.labels[missing]] = np.nan
            last = np.partition(behind, known - 1, axis=1)[:, known - 1 : known]
            # Sorting is fast where all but a few of the values are equal.
            self._rivals[missing] = np.argsort(
                np.where(behind <= last, behind, np.nan), axis=1, kind="stable"
            )[:, :known]
        return self._rivals[examples, :count]

    def register(self, names: Iterable[str]) -> None:
        """Adds to `attacks` the names of runs that are about to be made."""
        self.attacks += [name for name in dict.fromkeys(names) if name not in self.attacks]

    def is_clear(self, outcomes: Outcomes) -> np.ndarray:
        """Whether each run's candidate has a margin of more than rounding. Other breaks cancel no work."""
        lead = np.maximum(outcomes.margin, outcomes.verdicts.margin)
        return np.asarray(outcomes.found & (lead > ROUNDING * self.size[outcomes.example]))

    def cancels(self, outcomes: Outcomes) -> np.ndarray:
        """Whether each run will make its example's later runs at its epsilon and above unnecessary."""
        if self.stochastic:
            return np.asarray(outcomes.found & (outcomes.verdicts.wrong == 1))
        return np.asarray(outcomes.broke & self.is_clear(outcomes))

    def commit(self, outcomes: Outcomes) -> tuple[Outcomes, np.ndarray]:
        """Takes outcomes in order of position.

        Returns:
            Those that a sequential search would have had, and whether the candidate of each was kept.
        """
        wanted, kept = self.are_unbroken(outcomes.example, outcomes.eps), np.zeros(outcomes.size, bool)
        if len(rows := np.flatnonzero(wanted & outcomes.found)):
            kept[rows], ceilings = self._keep(tables.take(outcomes, rows), if_broken=False)
            # A ceiling between two epsilons cancels the same runs as the larger of them.
            radii = np.unique(outcomes.eps)
            lowered = np.append(radii, np.inf)[np.searchsorted(radii, ceilings)]
            breaks = (outcomes.example[rows], lowered, outcomes.position[rows])
            wanted &= outcomes.position <= first_break(outcomes.example, outcomes.eps, *breaks)
        if not wanted.all():
            outcomes, kept = tables.take((outcomes, kept), wanted)
        self._add_up(outcomes)
        return outcomes, kept

    def adopt(self, outcomes: Outcomes) -> None:
        """Keeps whichever of these candidates improve on the search's own, even on broken examples."""
        if outcomes.size:
            self._keep(outcomes, if_broken=True)

    def _add_up(self, outcomes: Outcomes) -> None:
        examples, signal, gradient = outcomes.example, outcomes.had_signal, outcomes.uses_gradient
        self._tried_gradients[examples[gradient]] = True
        reached = gradient[signal] * len(self.data) + examples[signal]
        np.maximum.at(self._signal_reach.reshape(-1), reached, outcomes.reach[signal])
        np.minimum.at(self.inconclusive_from, examples, outcomes.inconclusive_from)
        self.bad_gradients += int(outcomes.bad_gradients.sum())
        levels = np.searchsorted(self.eps, outcomes.eps)
        np.add.at(self.queries.reshape(-1), examples * len(self.eps) + levels, outcomes.queries)
        for level in range(len(self.eps)):
            np.maximum.at(self.margin[:, level], examples[levels <= level], outcomes.margin[levels <= level])

    def _found(self, outcomes: Outcomes) -> _Found:
        self.register(outcomes.name)
        numbers = {name: number for number, name in enumerate(self.attacks)}
        verdicts = outcomes.verdicts
        return _Found(
            outcomes.example,
            outcomes.eps,
            outcomes.restart,
            outcomes.passes,
            outcomes.distance,
            attack=np.array([numbers[name] for name in outcomes.name]),
            clear=self.is_clear(outcomes),
            wrong=verdicts.wrong,
            margin=verdicts.margin,
            prediction=verdicts.prediction,
            pose=outcomes.poses,
        )

    def _keep(self, outcomes: Outcomes, if_broken: bool) -> tuple[np.ndarray, np.ndarray]:
        """Stores the candidates of these runs, one after another, wherever each is the best so far.

        Args:
            outcomes: Runs that all have a candidate.
            if_broken: Whether a run counts even if its example is already broken within its epsilon.

        Returns:
            Whether each run changed the state, and its example's ceiling after it.
        """
        found = self._found(outcomes)
        compare = self._keep_likeliest if self.stochastic else self._keep_nearest
        changed, ceilings = np.zeros(outcomes.size, bool), np.zeros(outcomes.size)
        stored = np.zeros((outcomes.size, len(self.eps) if self.stochastic else 1), bool)
        # Examples do not affect each other, so each turn takes the next run of every one.
        turns = tables.occurrence(found.example)
        for turn in np.split(np.argsort(turns, kind="stable"), np.cumsum(np.bincount(turns))[:-1]):
            if len(rows := turn[if_broken | self.are_unbroken(found.example[turn], found.eps[turn])]):
                stored[rows], changed[rows] = compare(tables.take(found, rows))
            ceilings[turn] = self._ceiling[found.example[turn]]
        rows, slots = np.nonzero(stored)
        keys = zip(found.example[rows].tolist(), slots.tolist(), strict=True)
        for key, x_adv in zip(keys, outcomes.x_adv[rows], strict=True):
            self.store.put(key, x_adv)
        return changed, ceilings

    def _keep_nearest(self, found: _Found) -> tuple[np.ndarray, np.ndarray]:
        """Takes at most one break of each example, on a deterministic model.

        Returns:
            For each, the slots of the store that its input belongs in, and whether it changed the state.
        """
        distance = found.distance
        nearest, ceiling = self._distance[found.example], self._ceiling[found.example]
        # A clear break replaces one that holds only by rounding, if it serves the same epsilons.
        firmer = found.clear & (distance <= found.eps) & (found.eps < ceiling)
        serves_same = np.searchsorted(self.eps, distance) <= np.searchsorted(self.eps, nearest)
        better = (distance < nearest) | (firmer & serves_same)
        self._describe(found, better[:, None] & (distance[:, None] <= self.eps))
        self._record_breaks(tables.take(found, better), distance[better])
        cancels = found.clear & (distance < ceiling)
        self._ceiling[found.example[cancels]] = distance[cancels]
        return better[:, None], better | cancels

    def _keep_likeliest(self, found: _Found) -> tuple[np.ndarray, np.ndarray]:
        """The same on a stochastic model, where each epsilon keeps the input that fools it most often."""
        wrong, margin = np.moveaxis(self._chosen[found.example], -1, 0)
        ties = found.wrong[:, None] == wrong
        better = np.where(ties, found.margin[:, None] > margin, found.wrong[:, None] > wrong)
        better &= found.eps[:, None] <= self.eps
        rows, levels = np.nonzero(better)
        self._chosen[found.example[rows], levels] = np.column_stack([found.wrong, found.margin])[rows]
        self._describe(found, better)
        sure = tables.take(found, found.wrong == 1)
        self._record_breaks(sure, np.minimum(sure.eps, self._distance[sure.example]))
        self._ceiling[sure.example] = np.minimum(self._ceiling[sure.example], sure.eps)
        return better, better.any(axis=1) | (found.wrong == 1)

    def _describe(self, found: _Found, chosen: np.ndarray) -> None:
        """Records the prediction and the pose of each run at the epsilons that are `chosen` for it."""
        rows, levels = np.nonzero(chosen)
        self.prediction[found.example[rows], levels] = found.prediction[rows]
        if found.pose is not None:
            if self.pose is None:
                self.pose = np.full((*self.shape, found.pose.shape[1]), np.nan, np.float32)
            self.pose[found.example[rows], levels] = found.pose[rows]

    def _record_breaks(self, found: _Found, distance: np.ndarray) -> None:
        rows, levels = np.nonzero((distance[:, None] <= self.eps) & (self.broken_by[found.example] < 0))
        cells = (found.example[rows], levels)
        self.broken_by[cells], self.broken_restart[cells] = found.attack[rows], found.restart[rows]
        self.broken_after[cells] = found.passes[rows]
        self._distance[found.example] = distance


def _read_only(array: np.ndarray) -> np.ndarray:
    """Returns a view that follows changes to the array, but that an attack cannot write to."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _read_only_data(data: Dataset) -> Dataset:
    """Returns the same examples behind read-only views. Inputs that are kept on disk are read as copies."""
    array, bounds = data.inputs.array, data.inputs.bounds
    inputs = dataclasses.replace(
        data.inputs,
        array=_read_only(array) if isinstance(array, np.ndarray) else array,
        bounds=bounds and (_read_only(bounds[0]), _read_only(bounds[1])),
    )
    targets = None if data.targets is None else _read_only(data.targets)
    return Dataset(inputs, _read_only(data.labels), _read_only(data.ids), targets)
