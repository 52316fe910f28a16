"""Attacks by name."""

import functools
from collections.abc import Callable, Sequence

from jostle.engine.attacks.apgd import APGD
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.autoattack import AutoAttack
from jostle.engine.attacks.base import MAX_RIVALS, Attack, require_choice
from jostle.engine.attacks.ensemble import Ensemble
from jostle.engine.attacks.fab import FAB
from jostle.engine.attacks.fmn import FMN
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.patch import PatchPGD, PatchSearch
from jostle.engine.attacks.pgd import FGSM, ODI, PGD, MultiTargeted
from jostle.engine.attacks.plain import PlainPGD
from jostle.engine.attacks.poses import Grid, WorstOf
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse import SparsePGD, SparseSearch
from jostle.engine.attacks.spsa import SPSA
from jostle.engine.attacks.square import Square

ATTACKS: dict[str, Callable[..., Attack]] = {
    "auto": Auto,
    "autoattack": lambda: AutoAttack("standard"),
    "autoattack-plus": lambda: AutoAttack("plus"),
    "autoattack-rand": lambda: AutoAttack("rand"),
    "pgd": PGD,
    "plain": PlainPGD,
    "fgsm": FGSM,
    "multitargeted": MultiTargeted,
    "odi": ODI,
    "apgd": APGD,
    "apgd-t": functools.partial(APGD, loss="dlr", targets=MAX_RIVALS),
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


def resolve_attack(attack: str | Attack | Sequence[str | Attack]) -> Attack:
    """Returns the attack that a name or a list stands for."""
    if isinstance(attack, Attack):
        return attack
    if isinstance(attack, list | tuple):
        return Ensemble(tuple(resolve_attack(member) for member in attack))
    require_choice("attack", attack, tuple(ATTACKS))
    return ATTACKS[str(attack)]()
