"""Checks a saved result again, from its stored inputs and the model alone."""

from collections.abc import Iterator

import numpy as np

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.epsilons import format_epsilon
from jostle.engine.core.errors import InputError
from jostle.engine.core.logits import ROUNDING, sizes, unmasked
from jostle.engine.evaluation.clean_pass import build_verifier
from jostle.engine.gradients.reinterpret import with_fresh_draws
from jostle.engine.results.result import Result, Status
from jostle.engine.search.layout import choose_layout
from jostle.engine.verify.verifier import Verifier

# On other hardware a near tie can fall the other way in a few of a stochastic model's draws.
_CHANCE_TOLERANCE = 0.02


def verifier_for(result: Result, model: Classifier) -> Verifier:
    """Returns the verifier of a saved run, and refuses a model other than the run's."""
    data, settings, shape = result.data, result.settings, result.data.inputs.shape
    model = model.current()
    if settings["model"]["undeclared_randomness"]:
        model = with_fresh_draws(model)
    fits = model.input_shape is None or tuple(model.input_shape) == shape
    names = settings["model"].keys() & {"weights", "inner_weights"}
    if not fits or any(model.fingerprints(shape).get(name) != settings["model"][name] for name in names):
        raise InputError(f"the weights of {model.name} are not those that this run evaluated")
    return build_verifier(model, result.threat, data, settings["seed"], choose_layout(model, shape, None))


def recheck(result: Result, model: Classifier) -> list[str]:
    """Returns one line for each kind of fault in `result`, or an empty list if everything holds."""
    data, settings, verifier = result.data, result.settings, verifier_for(result, model)
    failures: dict[str, list[int]] = {}
    for index, checks in verifier.map(lambda index: (index, list(_checks(result, verifier, index)))):
        for fault, holds in checks:
            failures.setdefault(fault, []).extend(data.ids[index[~holds]].tolist())
    lines = [f"{fault}: {len(ids)} examples, such as {ids[0]}" for fault, ids in failures.items() if ids]
    if data.inputs.fingerprint(data.labels) != settings["data"]["fingerprint"]:
        lines.append("the stored clean inputs or labels do not match the data's fingerprint")
    return lines


def _checks(result: Result, verifier: Verifier, index: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each possible fault, with whether each of these examples is free of it."""
    draws, verdicts = result.settings["draws"], result.verdicts
    tolerance = _CHANCE_TOLERANCE if result.stochastic else 0
    if result.settings["model"]["undeclared_randomness"]:
        # Host code does not repeat its draws, so allow five standard deviations between two scorings.
        tolerance = 5 * (0.5 / draws) ** 0.5
    x = result.data.inputs.read(index)
    scores = verifier.scores(x, verifier.keys(index, "score"), draws)
    clean, rounding = verifier.verdicts(index, x, scores), ROUNDING * sizes(unmasked(scores.logits[:, 0]))
    # A break's margin may be so small that other hardware rounds it the other way, which is allowed.
    can_tie = (clean.margin < -rounding) & (not result.stochastic)
    correct = clean.correct
    yield "the clean prediction is not the recorded one", np.abs(correct - verdicts.clean[index]) <= tolerance
    for level, eps in enumerate(result.eps):
        poses = None if verdicts.pose is None else verdicts.pose[index, level]
        judged = verifier.judge(index, result.adversarial(eps, index), "score", draws, poses)
        distance, _, wrong, _, margin, refused, _ = judged
        tied = can_tie & (np.abs(margin) <= rounding) & (refused == 0)
        status, recorded = result.status(eps)[index], verdicts.robust_probability[index, level]
        at = f"at eps {format_epsilon(eps)}"
        yield f"{at}, the stored input is outside the threat set", distance <= eps
        fools = (wrong >= 0.5 - tolerance) | tied
        yield f"{at}, the break does not fool the model", (status != Status.BROKEN) | fools
        agrees_with_status = result.stochastic | (recorded == (status == Status.SURVIVED))
        justified = (recorded <= 1 - wrong + tolerance) & agrees_with_status
        yield f"{at}, more is counted as robust than the stored input allows", justified
