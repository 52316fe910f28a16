"""The flags that choose an attack and set its parameters, and the code that builds it."""

import inspect

from absl import flags

from jostle.engine.attacks.base import Attack
from jostle.engine.attacks.registry import ATTACKS
from jostle.engine.core.epsilons import parse_number
from jostle.engine.core.errors import InputError
from jostle.engine.core.losses import LOSSES
from jostle.experiments.flags.base import Flag, values_of

SEED_FLAG = Flag("random", "seed", int, 0, "The seed of every random draw, so that a run can be repeated.")
BUDGET_FLAG = Flag("attack", "budget", float, None, "Multiplies the effort of the auto attack: at 4 it "
    "searches four times as long for the next adversarial example before it stops.")  # fmt: skip
_ATTACK = Flag("attack", "attack", ATTACKS, "auto", "The attack. auto is jostle's adaptive attack, which "
    "needs no tuning; for the standard AutoAttack, choose autoattack. plain is textbook PGD, which is too "
    "weak to measure robustness.")  # fmt: skip
_PARAMETERS = [
    BUDGET_FLAG,
    Flag("tuning", "steps", int, None, "The number of gradient steps in each restart."),
    Flag("tuning", "queries", int, None, "The number of queries in each restart of a black-box attack."),
    Flag("tuning", "targets", int, None, "How many wrong classes a targeted attack tries in turn."),
    Flag("tuning", "restarts", int, None, "How many times the attack is run on each example and radius."),
    Flag("tuning", "step_size", str, None, "The size of a step, either in input units (2/255) or as a "
         "fraction of the radius (eps/10)."),
    Flag("tuning", "schedule", ["constant", "cosine"], None, "How the step size changes during a restart."),
    Flag("tuning", "loss", ["mixed", *LOSSES], None, "The loss that the attack maximises. mixed starts with "
         "the probability margin, and then targets the likeliest wrong classes in turn."),
    Flag("tuning", "step_rule", ["steepest", "sign", "normalised"], None, "The direction of a step: steepest "
         "ascent in the threat's norm, the sign of the gradient, or the normalised gradient."),
    Flag("tuning", "random_start", bool, None, "Start from a random perturbation. With --norandom_start, "
         "the attack starts from the clean input."),
    Flag("tuning", "soft_gates", float, None, "Use each activation's average slope over an interval in the "
         "backward pass. The value, such as 10, is the interval's first half-width, as a multiple of how far "
         "a perturbation typically moves the activation's input."),
    Flag("tuning", "positions", int, None, "How many of the most promising positions patch-pgd refines."),
    Flag("tuning", "frontier", bool, None, "With several radii, save time by running the restarts after the "
         "first only at the largest radius that each example has survived so far."),
]  # fmt: skip
ATTACK_FLAGS = [_ATTACK, *_PARAMETERS]
PGD_BY_DEFAULT_FLAGS = [_ATTACK._replace(default="pgd"), *_PARAMETERS]


def attack_from(values: flags.FlagValues) -> Attack:
    """Builds the attack that --attack names. Raises `InputError` for a parameter that it does not have."""
    settings = values_of(values, *(flag.name for flag in _PARAMETERS if values[flag.name].present))
    if "step_size" in settings:
        settings |= step_from(settings.pop("step_size"), "--step_size")
    build = ATTACKS[values.attack]
    for name in settings.keys() - inspect.signature(build).parameters.keys():
        flag = "step_size" if name == "step_fraction" else name
        takers = [attack for attack, other in ATTACKS.items() if name in inspect.signature(other).parameters]
        raise InputError(
            f"--attack={values.attack} has no --{flag}; it goes with --attack={' or '.join(takers)}"
        )
    return build(**settings)


def step_from(text: str, flag: str) -> dict[str, float]:
    """Parses a step such as 2/255 or eps/10 into PGD's argument `step_size` or `step_fraction`."""
    relative = text.partition("/")[0].strip() == "eps"
    number = parse_number(text.replace("eps", "1") if relative else text, f"{flag}, unless eps/N,")
    return {"step_fraction" if relative else "step_size": number}
