"""Estimates the chance that an arm breaks an example, from what the arm has achieved on other examples."""

from collections.abc import Sequence

import numpy as np

from jostle.engine.attacks.auto import config


class GainModel:
    """A weighted record of one arm's gains: how far its runs have raised the examples' best margins.

    Each observed gain stands for an exponential distribution whose mean is a few times that gain. So a gap
    somewhat wider than any closed so far is unlikely but not ruled out.
    """

    def __init__(self) -> None:
        self._gains, self._weights = np.zeros(0), np.zeros(0)

    def observe(self, gains: Sequence[float]) -> None:
        """Adds a round's gains, in any order."""
        if gains:
            kept = self._weights * config.GAIN_MEMORY > config.FORGOTTEN_WEIGHT
            self._gains = np.concatenate([self._gains[kept], np.sort(gains)])
            self._weights = np.concatenate([self._weights[kept] * config.GAIN_MEMORY, np.ones(len(gains))])

    def chance(self, gaps: np.ndarray, prior_gain: float) -> np.ndarray:
        """Returns the chance of closing each gap in one run. The prior adds one gain of `prior_gain`."""
        gains, weights = np.append(self._gains, prior_gain), np.append(self._weights, 1)
        grid = np.unique(np.quantile(gaps, np.linspace(0, 1, config.GAP_GRID) ** 2))
        rose = gains > 0
        survival = np.exp(-grid[:, None] / (config.GAIN_REACH * gains[rose]))
        on_grid = survival @ weights[rose] / (self._weights.sum() + config.PRIOR_RUNS)
        chances: np.ndarray = np.exp(np.interp(gaps, grid, np.log(on_grid + 1e-300)))
        return chances


class Exploration:
    """How often an arm has broken randomly chosen examples, which their margins had ruled out."""

    def __init__(self) -> None:
        self._runs = self._breaks = 0

    def observe(self, broke: np.ndarray) -> None:
        self._runs += len(broke)
        self._breaks += int(broke.sum())

    @property
    def rate(self) -> float:
        """A lower limit on every example's chance of a break. The first break is put down to luck."""
        return max(self._breaks - 1, 0) / max(self._runs, 1)

    @property
    def margins_mislead(self) -> bool:
        """Whether the margins fail to predict where this arm succeeds."""
        return self._breaks >= config.MISLEADING_BREAKS and self.rate >= config.MISLEADING_RATE


class Calibration:
    """Compares the recent breaks of one family of arms with the number that its estimates predicted."""

    def __init__(self) -> None:
        self.rounds, self._expected, self._found = 0, 0.0, 0.0

    def observe(self, expected: float, found: int) -> None:
        self.rounds += 1
        self._expected = self._expected * config.CALIBRATION_MEMORY + expected
        self._found = self._found * config.CALIBRATION_MEMORY + found

    @property
    def factor(self) -> float:
        """What to multiply the family's estimated chances by."""
        return (self._found + config.CALIBRATION_PRIOR) / (self._expected + config.CALIBRATION_PRIOR)
