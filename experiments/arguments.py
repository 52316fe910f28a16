"""From the flags that every attacking command shares to the arguments of the engine."""

import shlex
from typing import Any, NamedTuple

from absl import flags

from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import parse_epsilons
from jostle.engine.errors import InputError
from jostle.experiments import loading, options
from jostle.experiments.datasets import sources
from jostle.models.defences.catalogue import DEFENCES, defend

_PASSED_ON = ("seed", "target", "eot", "draws", "batch_size", "precision")


class Arguments(NamedTuple):
    """`keywords` suit `evaluate` and the diagnostics. `undefended` is the model inside a built-in defence."""

    keywords: dict[str, Any]
    undefended: Classifier | None


def define(values: flags.FlagValues, draws: int) -> None:
    options.define_subject(values)
    options.define_search(values)
    define = options.Definer(values)
    define.choice("defence", None, DEFENCES, "A built-in defence to put around the model.")
    define.text("surrogate", None, "Another model for the same task, whose gradients to transfer.")
    define.count("target", None, "Count only this class as a break. Examples of that class are left out.")
    define.count("eot", 20, "For a stochastic model, the draws that each query averages over.")
    define.count("draws", draws, "For a stochastic model, the fresh draws that score each chosen input.")


def read(values: flags.FlagValues) -> Arguments:
    options.require(values, "model", "data", "eps")
    eps, threat = parse_epsilons(values.eps), options.threat_from(values)
    x, y, ids = sources.examples_from(values.data, values.examples)
    if values.target is not None:
        labels = y.reshape(len(y), -1)
        others = (labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]) != values.target
        if not others.any():
            raise InputError(
                f"--target={values.target} leaves nothing to attack: it is every example's label"
            )
        x, y, ids = x[others], y[others], ids[others]
    model = loading.model_from(values.model)
    keywords = {
        "model": defend(model, values.defence, eps[-1]) if values.defence else model,
        "x": x,
        "y": y,
        "threat": threat,
        "eps": eps,
        "ids": ids,
        "surrogate": loading.model_from(values.surrogate) if values.surrogate else None,
        **{name: values[name].value for name in _PASSED_ON},
    }
    return Arguments(keywords, model if values.defence else None)


def command_line(command: str, values: flags.FlagValues) -> str:
    """The command with the flags that were given, on the command line or in files, but for where to save."""
    given = [values[name] for name in values if values[name].present and name not in ("out", "overwrite")]
    return shlex.join(["jostle", command, *(flag.serialize() for flag in given)])
