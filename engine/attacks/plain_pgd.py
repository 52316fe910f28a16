"""Textbook PGD, which adapts to nothing, and so gives the figure that a careless evaluation would report."""

import dataclasses
from collections.abc import Sequence

from jostle.engine.attacks.base import RestartAttack
from jostle.engine.attacks.pgd import Knobs, PGDKernel
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Round
from jostle.engine.core.errors import require_positive
from jostle.engine.core.losses import TEXTBOOK
from jostle.engine.threats import Ball


@dataclasses.dataclass(frozen=True)
class PlainPGD(RestartAttack):
    """Textbook cross-entropy PGD on the model's outputs exactly as they are.

    It takes one draw per step on a stochastic model, and ignores whether the model abstains. The diagnostics
    use it as a baseline. Do not use it to measure robustness.

    Attributes:
        steps: Gradient steps per restart.
        restarts: Runs per example and epsilon.
        step_fraction: The step as a fraction of epsilon.
        random_start: Start at a random point of the threat set instead of the clean input.
        reverse: Step against the gradient, as a control experiment.
    """

    steps: int = 40
    restarts: int = 1
    _: dataclasses.KW_ONLY
    step_fraction: float = 0.1
    random_start: bool = True
    reverse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("step_fraction", self.step_fraction)

    def kernel(self, threat: Ball) -> PGDKernel:
        return PGDKernel(losses=(TEXTBOOK,)) if self.built_in else PGDKernel()

    def run_knobs(self, restart: int) -> Sequence[float]:
        fraction = -self.step_fraction if self.reverse else self.step_fraction
        return Knobs(TEXTBOOK, step_fraction=fraction, cosine=False, random_start=self.random_start)

    def round(self, search: SearchView, threat: Ball) -> Round:
        return super().round(search, threat)._replace(source=search.gradients.textbook, draws=1)
