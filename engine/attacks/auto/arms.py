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
# Multiples of these numbers, modulo 1, fill a cube evenly (the R3 sequence of Roberts, 2018).
_STRIDES = 1.2207440846 ** -np.arange(1, 4)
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
FOLLOW_UP = Arm(
    "targeted PGD", _PGD, config.OPENING_QUERIES, [_TO_MARGIN], config.FOLLOW_UP_RANKS, brief=True
)
_GENTLE = [noisy_pgd.Knobs(config.FROM_BREAK_NOISE, config.FROM_BREAK_STEP, random_start=False)]
FROM_BREAK = Arm("PGD from a break", _NOISY, config.FROM_BREAK_QUERIES, _GENTLE, from_break=True, brief=True)
# The next two test the gradients: against their own reverse, and against other sources of gradients.
_BACKWARDS = [_TO_PROBABILITY._replace(step_fraction=-_TO_PROBABILITY.step_fraction)]
REVERSED = Arm("reversed PGD", _PGD, config.OPENING_QUERIES, _BACKWARDS, brief=True)
TRIAL = Arm("trial PGD", _PGD, config.SHORT_QUERIES, [_TO_PROBABILITY])


def gradient_arms(threat: Ball, source: GradientSource, has_activations: bool) -> list[Arm]:
    """Returns the arms that compete for passes after the opening, with gradients from one source."""
    shares = (config.MAIN_SHARE, config.SECOND_SHARE)
    soft_share, noisy_share = shares if has_activations else shares[::-1]
    odi = _TO_MARGIN._replace(odi_steps=config.ODI_STEPS)
    untargeted = [_TO_MARGIN._replace(loss=_CROSS_ENTROPY, tempered=True), odi._replace(loss=_PROBABILITY)]
    noisy = config.LINF_NOISY_RUNS if threat.separable else config.OTHER_NOISY_RUNS
    fresh_noisy = [noisy_pgd.Knobs(*each) for each in noisy]
    warm_noisy = [noisy_pgd.Knobs(*each)._replace(random_start=False) for each in config.WARM_NOISY_RUNS]

    def soft(name: str, runs: config.SoftRuns, warm: bool = False, min_share: float = 0.0) -> Arm:
        knobs = _spread(runs, config.L1_STEP_SHARE if threat.sparse else 1, random_start=not warm)
        ranks = (0,) if warm else config.SHORT_RANKS
        return Arm(name, _PGD, config.SHORT_QUERIES, knobs, ranks, warm, min_share=min_share)

    arms = [
        soft("soft PGD", config.SOFT, min_share=soft_share),
        soft("wide soft PGD", config.WIDE),
        soft("warm soft PGD", config.WARM_SOFT, warm=True),
        soft("warm wide soft PGD", config.WARM_WIDE, warm=True),
        soft("warm PGD", config.WARM_FINE, warm=True),
        Arm("ODI", _PGD, config.SHORT_QUERIES, [odi], config.SHORT_RANKS),
        Arm("untargeted PGD", _PGD, config.SHORT_QUERIES, untargeted),
        Arm(
            "noisy PGD", _NOISY, config.NOISY_QUERIES, fresh_noisy, config.NOISY_RANKS, min_share=noisy_share
        ),
        Arm("warm noisy PGD", _NOISY, config.NOISY_QUERIES, warm_noisy, warm=True),
    ]
    if threat.sparse:
        kernel = ShrinkingL1APGDKernel((_MARGIN,))
        arms.append(Arm("APGD", kernel, config.L1_APGD_QUERIES, [[_MARGIN]], config.L1_APGD_RANKS))
    return [arm.through(source) for arm in arms]


@functools.cache
def _spread(runs: config.SoftRuns, step_share: float, random_start: bool) -> list[pgd.Knobs]:
    """Returns settings that cover the ranges evenly on a log scale, starting in the middle of each."""
    low, high = np.transpose([runs.widths, runs.tapers, runs.steps])
    places = (0.5 + np.outer(np.arange(config.SOFT_SETTINGS), _STRIDES)) % 1
    start = pgd.Knobs(_MARGIN, random_start=random_start, jitter=runs.jitter)
    return [
        start._replace(step_fraction=step * step_share, first_width=width, last_width=width / taper)
        for width, taper, step in (low * (high / low) ** places).tolist()
    ]


def square_arms() -> list[Arm]:
    """Returns the arms that need no gradient: Square from a warm start, and from a random one."""
    kernel, queries = square.SquareKernel(), config.SQUARE_QUERIES
    refine = [square.Knobs(area, pace, random_start=False) for area, pace in config.SQUARE_WINDOWS]
    return [
        Arm("warm Square", kernel, queries, refine, warm=True, min_share=config.SQUARE_SHARE),
        Arm("Square", kernel, queries, [square.Knobs(pace=config.FRESH_SQUARE_PACE)]),
    ]
