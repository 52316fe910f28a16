"""MultiTargeted (Gowal et al., 2019).

For each likely wrong class t, a run of PGD maximises

    logits[t] - logits[label]

On a linear model each such problem is linear, so the attack is exact once every class has been tried. Here
the step is that of `PGD`: steepest ascent, on a cosine schedule from 2 epsilon.
"""

import dataclasses
from collections.abc import Sequence

from jostle.engine.attacks.base import MAX_TARGETS, RestartAttack
from jostle.engine.attacks.pgd import Knobs, PGDKernel
from jostle.engine.core.losses import LOSSES
from jostle.engine.threats import Ball


@dataclasses.dataclass(frozen=True)
class MultiTargeted(RestartAttack):
    """PGD on the margin of each likely wrong class in turn (Gowal et al., 2019).

    Attributes:
        steps: Gradient steps per run. The step decays from 2 epsilon on a cosine schedule.
        restarts: Runs per target class.
        targets: How many wrong classes to target, in the order of their clean logits.
    """

    steps: int = 20
    restarts: int = 1
    targets: int = MAX_TARGETS

    def kernel(self, threat: Ball) -> PGDKernel:
        return PGDKernel(losses=(LOSSES.index("margin"),)) if self.built_in else PGDKernel()

    def run_knobs(self, restart: int) -> Sequence[float]:
        return Knobs(LOSSES.index("margin"))
