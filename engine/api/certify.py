"""`certify`: lower bounds on robust accuracy, by bound propagation or by randomised smoothing."""

import concurrent.futures
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jostle.engine.api.attachments import attach
from jostle.engine.certificates import network
from jostle.engine.certificates.certificate import (
    METHODS,
    SMOOTHING,
    Certificate,
    file_in,
    load_certificate,
    require_room,
)
from jostle.engine.certificates.prover import Prover
from jostle.engine.certificates.smoothing import Smoother, largest_radius
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.epsilons import Radius, format_epsilon
from jostle.engine.core.errors import InputError, require_choice, require_count, require_positive
from jostle.engine.core.findings import announce
from jostle.engine.evaluation.problem import Problem, prepare
from jostle.engine.optimise.precision import FULL
from jostle.engine.results.settings import as_json, can_reuse, differences, refuse_differences
from jostle.engine.threats import Ball, Threat, belongs_to, records

Proof = Callable[[int], tuple[int, float]]
"""A function from an example's position to its predicted class and its certified radius."""
_RECORDED = ("model", "data", "threat", "eps", "versions")
_MOST_SAMPLES, _LEAST_SMOOTHING_BATCH = 10**9, 32


def certify(
    model: Classifier,
    x: Any,
    y: Any,
    threat: Threat,
    eps: Radius | Iterable[Radius],
    *,
    method: str = "crown",
    sigma: float | None = None,
    samples: int = 100_000,
    alpha: float = 0.001,
    seed: int = 0,
    ids: Any = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Certificate:
    """Proves, for as many examples as it can, that no input within a radius changes the predicted class.

    An attack gives an upper bound on robust accuracy, and this gives a lower bound. An example that is not
    certified may still be robust.

    Args:
        model: The classifier. "crown" and "ibp" need a deterministic network of linear layers, ReLUs and
            maxima, such as max pooling. "smoothing" takes any model.
        x: The inputs, as for `evaluate`.
        y: The labels, as for `evaluate`.
        threat: `Linf()`, `L2()` or `L1()`.
        eps: One radius or several, in the units of the inputs.
        method: "crown", which propagates linear bounds; "ibp", which propagates intervals and is faster and
            looser; or "smoothing". Randomised smoothing does not certify the model itself, but the classifier
            that returns the model's most likely class under Gaussian noise.
        sigma: For smoothing, which requires it, the standard deviation of the noise in the units of the
            inputs.
        samples: For smoothing, the number of noisy copies of each example.
        alpha: For smoothing, the largest allowed probability that an example's certificate is wrong.
        seed: Fixes the noise.
        ids: The examples' positions in their test set, so that an example gets the same noise in any subset.
        out: A folder or a bucket's URL in which to save `certificate-METHOD.safetensors`. The same
            certificate there is reused. If it holds an evaluation of the same model, examples and threat, the
            two are checked against each other, and its report then shows both.
        overwrite: Replace a certificate in `out` that has the same method and other settings.
        progress: A function that is called with the share of the examples that are done, from 0 to 1.

    Returns:
        The certified radius of each example.

    Raises:
        InputError: If the arguments do not fit together, or if the model has an operation that the bounds
            have no sound rule for. The message names that operation.
        ContradictionError: If the evaluation in `out` broke an example that is now certified.
    """
    require_choice("method", method, tuple(METHODS))
    # The bounds assume the built-in norms, so under a ball of the user's they could be false.
    if not belongs_to(threat, Ball) or records.is_custom(threat):
        name = getattr(threat, "name", threat)
        raise InputError(f"certificates are for jostle.Linf(), L2() and L1(), not for {name}")
    if not threat.criterion.by_prediction:
        raise InputError(f"certificates are for misclassification, not for the {threat.criterion.describe()}")
    if (sigma is None) == (method == SMOOTHING):
        raise InputError("the method smoothing needs sigma, and the other methods take none")
    problem = prepare(model, x, y, threat, eps, seed=seed, ids=ids, precision=FULL)
    described = problem.describe()
    settings: dict[str, Any] = {name: described[name] for name in _RECORDED} | {"method": method}
    if sigma is None:
        proof = _by_bounds(problem, crown=method == "crown")
    else:
        proof, settings["reach"] = _by_smoothing(problem, sigma, samples, alpha)
        settings |= {"sigma": float(sigma), "samples": int(samples), "alpha": float(alpha), "seed": int(seed)}
    announce(problem.about_accuracy())
    if out is None:
        return _prove(problem, proof, settings, progress)
    with attach(out, f"certificate-{method}") as (folder, result):
        path = file_in(folder, method)
        require_room(path)
        certificate = load_certificate(path) if path.exists() and not overwrite else None
        if certificate is not None:
            refuse_differences(differences(certificate.settings, settings), out, "a certificate")
        if certificate is None or not can_reuse(certificate.settings, settings):
            certificate = _prove(problem, proof, settings, progress)
        certificate.save(path)
    if result is not None and certificate.speaks_of(result):
        certificate.check(result)
    return certificate


def _prove(
    problem: Problem, proof: Proof, settings: dict[str, Any], progress: Callable[[float], None] | None
) -> Certificate:
    """Runs the proof of every example, in parallel threads."""
    data, found = problem.data, []
    executor = concurrent.futures.ThreadPoolExecutor(problem.layout.workers)
    try:
        for outcome in executor.map(proof, range(len(data))):
            found.append(outcome)
            if progress is not None:
                progress(len(found) / len(data))
    finally:
        executor.shutdown(cancel_futures=True)
    prediction, radius = (np.array(column) for column in zip(*found, strict=True))
    radius = np.where(prediction == data.labels, radius, -np.inf)
    return Certificate(as_json(settings), radius, prediction.astype(np.int32), data.labels, data.ids)


def _by_bounds(problem: Problem, crown: bool) -> Proof:
    """Returns the proof by CROWN or by interval bounds. It tries the radii from the largest down."""
    # A subclass may narrow the methods that guide the attacks, but the proof must cover the whole ball.
    model, data, threat = problem.model, problem.data, cast(Ball, records.without_overrides(problem.threat))
    if model.stochastic:
        raise InputError("bounds are for a deterministic model; the method smoothing takes a stochastic one")
    shape = data.inputs.shape
    prover = model.cached(("prover", shape), lambda: Prover(network.read(model, shape)))
    clean = list(problem.clean.verdicts.rows())

    def proof(example: int) -> tuple[int, float]:
        verdict, label = clean[example], int(data.labels[example])
        if not verdict.correct:
            return (verdict.prediction if verdict.prediction != label else -1), -math.inf
        x = data.inputs.read(np.array([example]))[0]
        with jax.default_matmul_precision("highest"):
            for eps in reversed(problem.eps):
                if eps and prover.margin(x, label, threat, eps, crown) > 0:
                    return label, eps
        return label, 0.0

    return proof


def _by_smoothing(problem: Problem, sigma: float, samples: int, alpha: float) -> tuple[Proof, float]:
    """Returns the proof by smoothing, and the radius that it certifies if all noisy copies agree."""
    require_positive("sigma", sigma)
    require_count("samples", samples, most=_MOST_SAMPLES)
    if not isinstance(alpha, float) or not 0 < alpha < 0.5:
        raise InputError(f"alpha must be a probability above 0 and below 0.5, such as 0.001, not {alpha!r}")
    data = problem.data
    shape, mask = data.inputs.shape, problem.threat.mask
    # The largest ball of the threat's norm that fits inside an L2 ball has a radius this many times smaller.
    features = math.prod(shape) if mask is None else np.count_nonzero(np.broadcast_to(mask, shape))
    shrinkage = features ** max(0.5 - 1 / cast(Ball, problem.threat).order, 0)
    if (reach := largest_radius(sigma, samples, alpha) / shrinkage) <= problem.eps[0]:
        raise InputError(
            f"with sigma {sigma:g} and {samples:,} samples no radius above {max(reach, 0):.3g} can be "
            f"certified, and eps is {format_epsilon(problem.eps[0])}"
        )
    batch = max(problem.layout.per_device, _LEAST_SMOOTHING_BATCH)
    smoother = problem.model.cached(("smoother", shape, batch), lambda: Smoother(problem.model, shape, batch))

    def proof(example: int) -> tuple[int, float]:
        x = data.inputs.read(np.array([example]))[0]
        chosen, radius = smoother.certify(x, sigma, samples, alpha, problem.seed, int(data.ids[example]))
        # The guarantee holds only strictly inside the radius.
        return chosen, math.nextafter(radius / shrinkage, -math.inf)

    return proof, reach
