"""Lanes that wait for the host: their candidates are fetched and verified, and their runs become outcomes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jostle.engine.attacks.kernel import Kernel
from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import sharding, tables
from jostle.engine.core.data import cached_parts
from jostle.engine.search.block import Ledger
from jostle.engine.search.layout import Layout
from jostle.engine.search.pool import FREE, PoolState
from jostle.engine.search.state import SearchState
from jostle.engine.threats import Threat
from jostle.engine.verify.verifier import Verdict, Verifier

# A margin this large, in logits of a typical size, cannot be explained by rounding.
_CLEAR_MARGIN = 0.5


class HeldLanes:
    """The lanes of a pool that wait for the host.

    Attributes:
        slots: Their places in the pool.
        positions: The positions of their runs.
        stats: Their `LaneStats`.
    """

    def __init__(self, state: PoolState, kernel: Kernel[Any], layout: Layout) -> None:
        self._lanes, self._kernel, self._layout = state.lanes, kernel, layout
        positions, stats = jax.device_get((state.position, state.lanes.stats))
        self.slots = np.flatnonzero((positions != FREE) & ~stats.running)
        self.positions, self.stats = positions[self.slots], tables.take(stats, self.slots)

    def best(self, rows: np.ndarray) -> Any:
        """Fetches the best iterates of some of these lanes, and their poses if they have any."""
        return self._fetch(rows, self._lanes.best_x, self._lanes.best_pose)

    def last(self, rows: np.ndarray) -> Any:
        """The same for their last iterates."""
        return self._fetch(rows, self._lanes.state.x, self._kernel.pose(self._lanes.state))

    def _fetch(self, rows: np.ndarray, *arrays: Any) -> Any:
        """Returns copies of these rows of the pool's arrays.

        Unless most of the pool is wanted, a few rows of each device are fetched at a time, so that one
        program serves any number of them.
        """
        layout, size = self._layout, min(self._layout.verifier_batch, self._layout.per_device)
        if 2 * len(rows) >= layout.pool_size:
            return tables.take(jax.device_get(arrays), self.slots[rows])
        device, lane = np.divmod(self.slots[rows], layout.per_device)
        part, place = np.divmod(tables.occurrence(device), size)
        lanes = np.zeros((part.max() + 1, len(layout.devices), size), np.int32)
        lanes[part, device, place] = lane
        gather = functools.partial(_gather(layout.devices), arrays)
        parts = [gather(jax.device_put(each.ravel(), layout.split)) for each in lanes]
        return tables.take(
            tables.join(jax.device_get(parts)), np.ravel_multi_index((part, device, place), lanes.shape)
        )


@functools.cache
def _gather(devices: tuple[Any, ...]) -> Any:
    return sharding.program(tables.take, devices, 0, 2)


class Judge:
    """Decides how the runs of one kernel ended.

    Attributes:
        misled: Whether the verifier has rejected a candidate that the search took for a clear break.
    """

    def __init__(
        self,
        kernel: Kernel[Any],
        threat: Threat,
        state: SearchState,
        verifier: Verifier,
        passes: Callable[[], int],
    ) -> None:
        self._kernel, self._threat, self._state, self._verifier = kernel, threat, state, verifier
        self._passes, self.misled = passes, False

    def completed(self, outcomes: Outcomes) -> Outcomes:
        """Fills in the columns that are the same for all of the kernel's runs."""
        if self._kernel.leaves_ball:
            outcomes.reach[:] = np.inf
        outcomes.uses_gradient[:] = self._kernel.uses_gradient
        # The search's radius is epsilon rounded to float32, perhaps upwards.
        rounded = np.isclose(outcomes.inconclusive_from, outcomes.eps, rtol=2.0**-22, atol=0)
        outcomes.inconclusive_from[rounded] = outcomes.eps[rounded]
        return outcomes

    def settle(self, held: HeldLanes, ledger: Ledger) -> tuple[np.ndarray, int]:
        """Verifies the candidates of these lanes, and adds the runs that have ended to the ledger.

        Returns:
            Whether each lane is to carry on, and how many candidates were rejected.
        """
        block, stats, state = ledger.block, held.stats, self._state
        figures = {name: column for name, column in stats._asdict().items() if name in Outcomes._fields}
        outcomes = self.completed(block.describe(held.positions, **figures))
        pairs = held.positions % block.pairs
        wanted = held.positions <= ledger.limit[pairs]
        offering = np.flatnonzero(wanted & (stats.promising | state.stochastic))
        if len(offering):
            self._verify(held, offering, outcomes)
        ended = wanted & (stats.finished | outcomes.broke)
        kept = np.flatnonzero(ended & ~outcomes.broke & (outcomes.margin > block.keep_above[pairs]))
        if len(kept):
            outcomes.has_best_x[kept], outcomes.best_x[kept] = True, tables.objects(held.best(kept)[0])
        # This comes last, so that it includes the passes of the verifier.
        outcomes.passes[:] = self._passes()
        ledger.add(settled := tables.take(outcomes, ended), state.cancels(settled))
        return wanted & ~ended, int(np.count_nonzero(~outcomes.found[offering]))

    def _verify(self, held: HeldLanes, rows: np.ndarray, outcomes: Outcomes) -> None:
        """Writes into these rows of `outcomes` what the verifier finds."""
        state, examples, eps = self._state, outcomes.example[rows], outcomes.eps[rows]
        x_adv, poses, verdicts = self._judged(examples, eps, rows, held.best)

        def is_allowed(verdicts: Verdict) -> Any:
            return (
                verdicts.finite & (verdicts.distance <= outcomes.reach[rows]) & (verdicts.distance < np.inf)
            )

        allowed = all_allowed = is_allowed(verdicts)
        if state.stochastic:
            # The best iterate may only have been lucky in its draws, so the last one competes with it.
            last = self._judged(examples, eps, rows, held.last)
            rival, rival_allowed = last[2], is_allowed(last[2])
            wins = np.where(
                rival.wrong == verdicts.wrong, rival.margin > verdicts.margin, rival.wrong > verdicts.wrong
            )
            chosen = np.arange(len(rows)) + len(rows) * (rival_allowed & (wins | ~allowed))
            x_adv, poses, verdicts = tables.take(tables.join([(x_adv, poses, verdicts), last]), chosen)
            allowed, all_allowed = allowed | rival_allowed, allowed & rival_allowed
        accepted = allowed & (state.stochastic | (verdicts.wrong > 0))
        # A NaN from the true model, or a candidate outside the threat set, makes the example inconclusive.
        inconclusive_from = np.where(all_allowed, outcomes.inconclusive_from[rows], eps)
        if self._kernel.leaves_ball:
            # So does a nearest break that was only a tie, since the run's other breaks were not kept.
            inconclusive_from = np.minimum(
                inconclusive_from, np.where(allowed & ~accepted, verdicts.distance, np.inf)
            )
        outcomes.inconclusive_from[rows] = inconclusive_from
        self.misled |= bool(
            np.any(allowed & ~accepted & (held.stats.score[rows] > _CLEAR_MARGIN * state.scale[examples]))
        )
        inputs = itertools.compress(x_adv, accepted)
        outcomes.set_candidates(rows[accepted], inputs, *tables.take((poses, verdicts), accepted))

    def _judged(
        self, examples: np.ndarray, eps: np.ndarray, rows: np.ndarray, fetch: Callable[[np.ndarray], Any]
    ) -> tuple[np.ndarray, np.ndarray | None, Verdict]:
        """Fetches iterates, rounds them into the threat set, and returns them with poses and verdicts."""
        state, verifier = self._state, self._verifier
        x_adv, poses = fetch(rows)
        # A kernel that leaves the ball offers its nearest break as it is, however far away.
        if self._kernel.leaves_ball:
            return x_adv, poses, verifier.judge_candidates(examples, x_adv, poses)
        # On a stochastic model each form would cost many draws, and the last can help only if it rounds.
        only_last = state.stochastic and state.gradients.masking_ops
        for part in cached_parts(x_adv):
            forms = self._forms(examples[part], eps[part], x_adv[part])
            x_adv[part] = [*forms][-1] if only_last else next(forms)
        verdicts = verifier.judge_candidates(examples, x_adv, poses)
        if state.stochastic or verdicts.wrong.all():
            return x_adv, poses, verdicts
        failed = np.flatnonzero(verdicts.wrong == 0)
        forms = self._forms(examples[failed], eps[failed], fetch(rows[failed])[0])
        for form in itertools.islice(forms, 1, None):
            differs = (form != x_adv[failed]).reshape(len(form), -1).any(axis=1)
            untried = differs & (verdicts.wrong[failed] == 0)
            if len(again := failed[untried]):
                x_adv[again] = form[untried]
                judged = verifier.judge_candidates(examples[again], x_adv[again], tables.take(poses, again))
                for column, new in zip(verdicts, judged, strict=True):
                    column[again] = new
        return x_adv, poses, verdicts

    def _forms(self, examples: np.ndarray, eps: np.ndarray, iterates: np.ndarray) -> Iterator[np.ndarray]:
        return iter(self._threat.candidates(self._state.data.inputs.read(examples), iterates, eps))
