"""The kinds of run that the default attack chooses among: the arms of its bandit.

Arms with the same kernel, source of gradients and length form a family. A round holds runs of one family, so
that they share a compiled program and finish together.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jostle.engine.attacks import noisy_pgd, pgd, square
from jostle.engine.attacks.apgd_l1 import ShrinkingL1APGDKernel
from jostle.engine.attacks.auto import config
from jostle.engine.attacks.kernel import Kernel
from jostle.engine.core.losses import LOSSES
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.threats import Ball

_CROSS_ENTROPY, _MARGIN, _PROBABILITY = map(LOSSES.index, ("cross_entropy", "margin", "probability_margin"))
_PGD = pgd.PGDKernel(losses=(_CROSS_ENTROPY, _MARGIN, _PROBABILITY), soft=True)
_NOISY = noisy_pgd.NoisyPGDKernel()
# Multiples of these numbers, modulo 1, fill a cube of four dimensions evenly (Roberts, 2018).
_STRIDES = 1.1673039783 ** -np.arange(1, 5)
Family = tuple[Kernel[Any], GradientSource | None, int]
"""What the arms of one round share: the kernel, the source of gradients and the number of queries."""


@dataclasses.dataclass(frozen=True)
class Arm:
    """One kind of run.

    Attributes:
        name: The name that results give for its breaks. It also seeds its random draws.
        kernel: Its update rule.
        queries: The length of a run.
        knobs: The settings that successive runs on an example cycle through.
        ranks: The target classes that they cycle through: 1 for the wrong class with the best margin so far,
            2 for the next and so on, or 0 for an untargeted run.
        warm: Whether it starts from the example's best input so far.
        from_break: Whether it starts from the example's break at a larger epsilon.
        brief: Whether it is too short to count as a long run in `History.had_long_run`.
        min_share: Its family gets at least this share of the passes at an epsilon, whatever the estimates
            say.
        source: Where its gradients come from, or None if it uses none.
    """

    name: str
    kernel: Kernel[Any]
    queries: int
    knobs: Sequence[Sequence[float]]
    ranks: Sequence[int] = (0,)
    warm: bool = False
    from_break: bool = False
    brief: bool = False
    min_share: float = 0.0
    source: GradientSource | None = None

    @property
    def family(self) -> Family:
        return self.kernel, self.source, self.queries

    @property
    def passes(self) -> int:
        """The model passes of one run that does not stop early."""
        return self.queries * (sum(self.source.passes(self.source.draws(1), True)) if self.source else 1)

    def through(self, source: GradientSource) -> "Arm":
        """Returns the same arm with its gradients from `source`, and with that source in its name."""
        name = f"{self.name}, {source.name}" if source.name else self.name
        return dataclasses.replace(self, name=name, source=source)


_TO_MARGIN = pgd.Knobs(_MARGIN, first_width=config.OPENING_WIDTHS[0], last_width=config.OPENING_WIDTHS[1])
_TO_PROBABILITY = _TO_MARGIN._replace(loss=_PROBABILITY)
OPENING = Arm("opening PGD", _PGD, config.OPENING_QUERIES, [_TO_PROBABILITY], brief=True)
# The probe ranks the wrong classes, with two steps towards each.
PROBE = Arm("rival probe", _PGD, config.PROBE_QUERIES, [_TO_MARGIN._replace(random_start=False)], brief=True)
# Two steps can rank last a class that ten steps reach, so the examples with small gaps get those for each.
FOLLOW_UP = Arm("targeted PGD", _PGD, config.OPENING_QUERIES, [_TO_MARGIN], brief=True)
_GENTLE = [noisy_pgd.Knobs(config.FROM_BREAK_NOISE, config.FROM_BREAK_STEP, random_start=False)]
FROM_BREAK = Arm("PGD from a break", _NOISY, config.FROM_BREAK_QUERIES, _GENTLE, from_break=True, brief=True)
# This tests whether the true gradient is zero, which soft gates would hide.
TRUE_GRADIENT = Arm("true gradient probe", _PGD, config.PROBE_QUERIES, [pgd.Knobs(_PROBABILITY)], brief=True)
# The next two test the gradients: against their own reverse, and against other sources of gradients.
_BACKWARDS = [_TO_PROBABILITY._replace(step_fraction=-_TO_PROBABILITY.step_fraction)]
REVERSED = Arm("reversed PGD", _PGD, config.OPENING_QUERIES, _BACKWARDS, brief=True)
TRIAL = Arm("trial PGD", _PGD, config.SHORT_QUERIES, [_TO_PROBABILITY])


def gradient_arms(threat: Ball, source: GradientSource) -> list[Arm]:
    """Returns the arms that compete for passes after the opening, with gradients from one source."""
    odi = _TO_MARGIN._replace(odi_steps=config.ODI_STEPS)
    untargeted = [_TO_MARGIN._replace(loss=_CROSS_ENTROPY, tempered=True), odi._replace(loss=_PROBABILITY)]
    noisy = config.LINF_NOISY if threat.separable else config.OTHER_NOISY

    def arm(name: str, runs: config.SoftRuns, warm: bool = False, min_share: float = 0.0) -> Arm:
        knobs = _spread(runs, config.L1_STEP_SHARE if threat.sparse else 1, random_start=not warm)
        if runs.noises:
            fresh = Arm(name, _NOISY, config.NOISY_QUERIES, knobs, config.NOISY_RANKS, min_share=min_share)
        else:
            fresh = Arm(name, _PGD, config.SHORT_QUERIES, knobs, config.SHORT_RANKS, min_share=min_share)
        return dataclasses.replace(fresh, ranks=(0,), warm=True) if warm else fresh

    arms = [
        arm("soft PGD", config.SOFT, min_share=config.SOFT_SHARE),
        arm("wide soft PGD", config.WIDE),
        arm("warm soft PGD", config.WARM_SOFT, warm=True),
        arm("warm wide soft PGD", config.WARM_WIDE, warm=True),
        arm("warm PGD", config.WARM_FINE, warm=True),
        Arm("ODI", _PGD, config.SHORT_QUERIES, [odi], config.SHORT_RANKS),
        Arm("untargeted PGD", _PGD, config.SHORT_QUERIES, untargeted),
        arm("noisy PGD", noisy, min_share=config.NOISY_SHARE),
        arm("warm noisy PGD", config.WARM_NOISY, warm=True),
    ]
    if threat.sparse:
        kernel = ShrinkingL1APGDKernel((_MARGIN,))
        arms.append(Arm("APGD", kernel, config.L1_APGD_QUERIES, [[_MARGIN]], config.L1_APGD_RANKS))
    return [each.through(source) for each in arms]


@functools.cache
def _spread(runs: config.SoftRuns, step_share: float, random_start: bool) -> list[Sequence[float]]:
    """Returns settings that cover the ranges evenly on a log scale, starting in the middle of each."""
    low, high = np.transpose([runs.widths, runs.tapers, runs.steps, runs.noises or (1, 1)])
    places = (0.5 + np.outer(np.arange(config.SOFT_SETTINGS), _STRIDES)) % 1
    settings: list[Sequence[float]] = []
    for width, taper, step, noise in (low * (high / low) ** places).tolist():
        shared = {"step_fraction": step * step_share, "random_start": random_start}
        shared |= {"first_width": width, "last_width": width / taper, "jitter": runs.jitter}
        settings.append(noisy_pgd.Knobs(noise, **shared) if runs.noises else pgd.Knobs(_MARGIN, **shared))
    return settings


def square_arms() -> list[Arm]:
    """Returns the arms that need no gradient: Square from a warm start, and from a random one."""
    kernel, queries = square.SquareKernel(), config.SQUARE_QUERIES
    refine = [square.Knobs(area, pace, random_start=False) for area, pace in config.SQUARE_WINDOWS]
    return [
        Arm("warm Square", kernel, queries, refine, warm=True, min_share=config.SQUARE_SHARE),
        Arm("Square", kernel, queries, [square.Knobs(pace=config.FRESH_SQUARE_PACE)]),
    ]
