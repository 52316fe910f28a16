"""The runs that test a deterministic model's gradients, and that compare other sources of gradients."""

import collections

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.auto.arms import OPENING, REVERSED, TRIAL, TRUE_GRADIENT, square_arms
from jostle.engine.attacks.auto.history import History, Work
from jostle.engine.attacks.auto.masking import MaskingCheck
from jostle.engine.attacks.auto.opening import open_examples
from jostle.engine.attacks.base import RoundsOnly
from jostle.engine.attacks.view import SearchView
from jostle.engine.core.random import derive_key
from jostle.engine.gradients.sources import GradientSource


class Probes:
    """Gathers the evidence for a `MaskingCheck` on a deterministic model under a norm ball.

    Attributes:
        useful: The sources of gradients that are worth further passes.
    """

    def __init__(self, search: SearchView, history: History, masking: MaskingCheck) -> None:
        self._search, self._history, self._masking = search, history, masking
        self.useful = [masking.best]
        self._square_breaks: collections.Counter[float] = collections.Counter()

    def test_gradients(self) -> RoundsOnly:
        """Tests the gradients of the examples that the opening left, until there is a sign of masking."""
        history, masking = self._history, self._masking
        if len(opened := history.unbroken()):
            yield history.round(Work.of(TRUE_GRADIENT.through(masking.best), opened))
        had_gradient = history.had_gradient.copy()
        yield from open_examples(history, masking.best)
        survivors = history.unbroken()
        if len(survivors) or masking.best.name:
            masking.inspect_model()
        if not len(survivors):
            return
        # Gradients may fail at only one epsilon, so each epsilon with enough survivors is also tested alone.
        radii, counts = np.unique(history.radius[survivors], return_counts=True)
        alone = radii[(counts >= config.LEAST_JUDGED) & (len(radii) > 1)]
        for examples in (survivors, *(np.flatnonzero(history.radius == eps) for eps in alone[::-1])):
            masking.check_dead_gradients(had_gradient[examples])
            if masking.reasons:
                return
            if np.mean(history.gain_ratio[examples] < config.LEAST_GAIN_RATIO) > 0.5:
                masking.note(
                    f"steps gained under {config.LEAST_GAIN_RATIO:.0%} of what the gradients predicted"
                )
            else:
                yield from self._reverse(examples)

    def count_square_breaks(self) -> None:
        """Adds the breaks of the round of Square that has just ended to the evidence."""
        history, breaks = self._history, self._square_breaks
        breaks.update(history.radius[history.broken()].tolist())

        def significant(count: int, among: int) -> bool:
            return count >= max(config.SIGNIFICANT_BREAKS, config.SIGNIFICANT_SHARE * among)

        self._masking.check_square(
            f"Square broke {breaks.total()} examples that gradient attacks had missed",
            suspicious=any(
                significant(count, np.sum(history.radius == eps)) for eps, count in breaks.items()
            ),
            decisive=any(significant(count, len(history.radius)) for count in breaks.values()),
        )

    def adapt(self) -> RoundsOnly:
        """Tries every source of gradients on every survivor, and then Square."""
        history, masking, first = self._history, self._masking, self._masking.best
        yield from masking.try_sources(self._trial, lambda: len(history.unbroken()) > 0)
        yield from open_examples(history, masking.best, again=masking.best != first)
        yield from self._reverse(history.unbroken())
        self._square_breaks.clear()
        if len(survivors := history.unbroken()):
            square = square_arms()[-1]
            yield history.round(Work.of(square, survivors))
            self.count_square_breaks()
            yield from open_examples(history, masking.best)

    def _trial(self, source: GradientSource) -> RoundsOnly:
        """Runs PGD with one source on every survivor, and keeps the source if it does better than before."""
        history, masking, arm = self._history, self._masking, TRIAL.through(source)
        examples = history.unbroken()
        best_so_far = history.margin[examples]
        yield history.round(Work.of(arm, examples))
        reached = history.reached[arm.name][examples]
        to_beat = history.reached[TRIAL.through(masking.best).name][examples]
        broke = np.mean(reached == np.inf)
        if source != masking.best and (broke or np.mean(reached > best_so_far) >= config.SIGNIFICANT_SHARE):
            self.useful.append(source)
            if broke >= config.SIGNIFICANT_SHARE or np.sum(reached > to_beat) > np.sum(reached < to_beat):
                masking.best = source
        yield from open_examples(history, masking.best)

    def _reverse(self, survivors: np.ndarray) -> RoundsOnly:
        """Repeats the opening PGD on a sample, with steps against the gradient."""
        history, source = self._history, self._masking.best
        arm, opened = REVERSED.through(source), history.reached[OPENING.through(source).name]
        random = np.random.default_rng(derive_key(self._search.seed, "control"))
        examples = random.permutation(survivors)[: config.REVERSED_EXAMPLES]
        if len(examples):
            yield history.round(Work.of(arm, examples))
            wins = opened[examples] > history.reached[arm.name][examples]
            self._masking.check_reversal(float(np.mean(wins)))
            yield from open_examples(history, source)
