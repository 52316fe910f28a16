"""The names by which `evaluate` and the command line know the attacks."""

import functools
from collections.abc import Callable, Sequence

from jostle.engine.attacks.apgd import APGD
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.autoattack import AutoAttack
from jostle.engine.attacks.base import MAX_TARGETS, Attack
from jostle.engine.attacks.ensemble import Ensemble
from jostle.engine.attacks.fab import FAB
from jostle.engine.attacks.fgsm import FGSM
from jostle.engine.attacks.fmn import FMN
from jostle.engine.attacks.grid import Grid, WorstOf
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.multi_targeted import MultiTargeted
from jostle.engine.attacks.odi import ODI
from jostle.engine.attacks.patch_pgd import PatchPGD
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.plain_pgd import PlainPGD
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse_pgd import SparsePGD
from jostle.engine.attacks.sparse_rs import PatchSearch, SparseSearch
from jostle.engine.attacks.spsa import SPSA
from jostle.engine.attacks.square import Square
from jostle.engine.core.errors import InputError, require_choice

ATTACKS: dict[str, Callable[..., Attack]] = {
    "auto": Auto,
    "autoattack": lambda: AutoAttack("standard"),
    "autoattack-plus": lambda: AutoAttack("plus"),
    "autoattack-rand": lambda: AutoAttack("rand"),
    "pgd": PGD,
    "soft-pgd": functools.partial(PGD, soft_gates=10.0),
    "plain": PlainPGD,
    "fgsm": FGSM,
    "multitargeted": MultiTargeted,
    "odi": ODI,
    "apgd": APGD,
    "apgd-t": functools.partial(APGD, loss="dlr", targets=MAX_TARGETS),
    "fab": FAB,
    "fmn": FMN,
    "square": Square,
    "spsa": SPSA,
    "random": RandomSearch,
    "label-only": LabelOnly,
    "sigma-zero": SigmaZero,
    "sparse-pgd": SparsePGD,
    "sparse-search": SparseSearch,
    "patch-pgd": PatchPGD,
    "patch-search": PatchSearch,
    "grid": Grid,
    "worst-of": WorstOf,
}


def resolve_attack(attack: str | Attack | Sequence[str | Attack], budget: float | None = None) -> Attack:
    """Returns the attack that a name or a list stands for. A `budget` is passed on to the attack auto."""
    if isinstance(attack, list | tuple):
        attack = Ensemble(tuple(resolve_attack(member) for member in attack))
    elif not isinstance(attack, Attack):
        require_choice("attack", attack, tuple(ATTACKS))
        attack = ATTACKS[str(attack)]()
    if budget is not None and not attack.adapts:
        raise InputError(f"budget applies only to the attack auto, not to {attack.name}")
    return attack if budget is None else attack.with_budget(budget)
