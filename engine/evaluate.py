"""Evaluation from end to end: check, attack, verify, conclude and save."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from jostle.engine import preflight
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.base import Attack, require_choice
from jostle.engine.attacks.catalogue import resolve_attack
from jostle.engine.attacks.ensemble import Ensemble
from jostle.engine.baselines import non_adaptive, with_baselines
from jostle.engine.certificates.certificate import ContradictionError, contradictions
from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import Radius, parse_epsilons, refuse_radius_per_feature
from jostle.engine.errors import EvaluationWarning, InputError, require_count
from jostle.engine.findings import Finding
from jostle.engine.host_code import own_errors
from jostle.engine.hosts import HostError, Hosts
from jostle.engine.job import Job, Progress, describe_model
from jostle.engine.results import runs, threats
from jostle.engine.results.places import Place, locate
from jostle.engine.results.result import Result
from jostle.engine.results.subjects import same_code
from jostle.engine.subject import Subject
from jostle.engine.threats import Threat
from jostle.engine.tuning.precision import AUTO, PRECISIONS

MAX_LANES = 2**20


def evaluate(
    model: Classifier,
    x: Any,
    y: Any,
    threat: Threat,
    eps: Radius | Iterable[Radius] | None = None,
    *,
    attack: str | Attack | Sequence[str | Attack] = "auto",
    budget: float | None = None,
    seed: int = 0,
    target: Any = None,
    surrogate: Classifier | None = None,
    baseline: Classifier | None = None,
    eot: int = 20,
    draws: int = 200,
    batch_size: int | None = None,
    devices: int | None = None,
    precision: str = AUTO,
    early_exit: bool = True,
    distributed: bool = True,
    ids: Any = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    command: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Measures the clean and robust accuracy of a model.

    Args:
        model: The classifier.
        x: One example per row: uint8, which is scaled to [0, 1], or floats within the threat's bounds.
            Images are NHWC. A memory map is read as needed. Or an iterable of (x, y) batches, such as a
            DataLoader, with `y` None.
        y: Labels, as class numbers or one-hot rows.
        threat: Such as `Linf()`, `L2(bounds=None)`, `L0()`, `Patch()` or `Spatial()`.
        eps: One radius or several: in input units for a norm, and otherwise as the threat says.
        attack: An attack, its name, or a list of them to run in turn.
        budget: For the default attack, alone or in a list, a multiple of its usual effort.
        seed: Fixes every random draw.
        target: A class, or one per example. Only reaching it then counts as a break.
        surrogate: Another model for the same task. The default attack tries its gradients too; any other
            attack uses them in place of the model's.
        baseline: The model without its defence, to compare with. The default attack also tries its
            gradients, if it has to adapt.
        eot: For a stochastic model, the draws that each query averages over.
        draws: For a stochastic model, the fresh draws that score each chosen input.
        batch_size: The number of lanes on this host. It changes the speed, not the verdicts.
        devices: How many of this host's devices to spread them over. By default, all.
        precision: Of the search: "float32", "tensorfloat32" or "bfloat16", with near misses run again in
            float32. "auto" takes the fastest that suits the device and the model. The verifier uses float32.
        early_exit: Stop a run at its first break. Turn it off to measure throughput.
        distributed: Share the work among the hosts that `jax.distributed` has joined, all of which must
            make this call. Turn it off to use this host's devices alone.
        ids: The examples' numbers in their test set, so that a subset gets the same random draws.
        out: A folder or a bucket's URL, in which the first host saves progress, the result and its report.
            The same run there is resumed, or returned if it is finished. It is extended if this one only
            adds restarts, budget or epsilons. Any other run is refused. A result that other attack code
            made is attacked again, and keeps the breaks that still hold.
        overwrite: Replace the run in `out`.
        command: What the report should give as the way to reproduce the run.
        progress: Called a few times a second.

    Raises:
        InputError: If the arguments, the data and the model do not fit together.
        ContradictionError: If an example that is certified in `out` is broken. The result is saved first.
    """
    started, hosts = time.perf_counter(), Hosts.joined() if distributed else Hosts()
    with hosts.together(), own_errors():
        hosts.exchange()
        job = prepare(
            model,
            x,
            y,
            threat,
            eps,
            _with_budget(resolve_attack(attack), budget),
            seed=seed,
            target=target,
            surrogate=surrogate,
            eot=eot,
            draws=draws,
            batch_size=batch_size,
            devices=devices,
            precision=precision,
            ids=ids,
        )
        job, subject = dataclasses.replace(job, early_exit=bool(early_exit), hosts=hosts), job.subject
        if baseline is not None:
            require_classifier("baseline", baseline)
            subject.require_same_task("baseline", baseline)
            subject.spare = baseline
            job = dataclasses.replace(job, follow_up=non_adaptive(job))
        described = baseline and describe_model(baseline, subject.data.inputs.shape)
        settings = job.describe() | {"baseline": described, "command": command}
        _require_agreement(hosts, settings)
        subject.agree_with(hosts)
        if out is not None and threats.kind_of(threat) is None:
            raise InputError(
                f"a result under {type(threat).__name__} could not be opened again, as that is no "
                "subclass of a built-in threat with the same norm; leave out `out`"
            )
        place = None if out is None or hosts.index else locate(out)
        if place is not None:
            place.fetch(progress=True)
        # The other hosts have no folder to read, so with them a finished run is replayed from its journal.
        saved = runs.finished_run(place, settings, job.attack.built_in) if place and not overwrite else None
        if saved and hosts.count == 1:
            warnings.warn(
                f"{out} already holds this run, so nothing was run again", EvaluationWarning, stacklevel=2
            )
            _require_consistency(saved, place)
            return saved
        claiming = (
            runs.claim(place, settings, model, overwrite, job.attack.built_in, started) if place else None
        )
        with claiming or contextlib.nullcontext() as claim:
            announced, keeper = announce(subject.first_findings()), claim.keeper if claim else None
            shelf, breaks = (claim.shelf, claim.breaks) if claim else (None, ())
            result = job.run(settings, shelf, progress, keeper, breaks)
            seconds = keeper.seconds if keeper else time.perf_counter() - started
            result = dataclasses.replace(result, cost=dataclasses.replace(result.cost, seconds=seconds))
            if baseline is not None:
                result = with_baselines(result, job, baseline)
            if claim is not None:
                claim.commit(result)
        # No host returns before the result is saved.
        hosts.exchange()
    announce(result.findings[announced:])
    _require_consistency(result, place)
    return result


def prepare(
    model: Classifier,
    x: Any,
    y: Any,
    threat: Threat,
    eps: Radius | Iterable[Radius] | None,
    attack: Attack,
    *,
    seed: int = 0,
    target: Any = None,
    surrogate: Classifier | None = None,
    eot: int = 20,
    draws: int = 200,
    batch_size: int | None = None,
    devices: int | None = None,
    precision: str = AUTO,
    ids: Any = None,
) -> Job:
    """Checks the arguments, which are those of `evaluate`, against each other."""
    require_classifier("model", model)
    if surrogate is not None:
        require_classifier("surrogate", surrogate)
    radii = radii_under(threat, eps)
    attack.require_threat(threat)
    require_count("seed", seed, least=0, most=2**64 - 1)
    require_count("eot", eot)
    require_count("draws", draws, most=10**5)
    require_choice("precision", precision, (AUTO, *PRECISIONS))
    if batch_size is not None:
        require_count("batch_size", batch_size, most=MAX_LANES)
    if devices is not None:
        require_count("devices", devices, most=jax.local_device_count())
    data, threat = preflight.prepare_data(model, x, y, threat, radii, target, ids)
    refuse_radius_per_feature(eps, data.inputs.shape)
    subject = Subject(model, data, threat, int(seed), batch_size, devices, surrogate)
    precision = subject.fastest_precision() if precision == AUTO else precision
    return Job(subject, radii, attack, int(eot), int(draws), precision)


def radii_under(threat: Any, eps: Radius | Iterable[Radius] | None) -> tuple[float, ...]:
    if not isinstance(threat, Threat):
        raise InputError(f"threat must be a threat model such as jostle.Linf(), not {threat!r}")
    if (eps := threat.default_eps if eps is None else eps) is None:
        raise InputError(f"eps must be given under {threat.name}")
    return parse_epsilons(eps)


def require_classifier(role: str, model: Any) -> None:
    """Refuses anything but a `Classifier`, and says how to make one of it."""
    if isinstance(model, Classifier):
        return
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "torch" in libraries and callable(model):
        advice = "pass jostle.from_torch(module, input_shape=(H, W, C))"
    elif "flax" in libraries:
        advice = "pass jostle.Classifier.from_flax(module)"
    elif isinstance(model, str | Path):
        advice = "pass jostle.load_model(folder)"
    else:
        advice = (
            "for JAX code that returns logits pass jostle.Classifier(apply, params), and for NumPy or any "
            "other code that returns labels, jostle.Classifier.from_labels(predict, classes)"
        )
    raise InputError(f"{role} must be a jostle.Classifier, not {type(model).__name__}; {advice}")


def _with_budget(attack: Attack, budget: float | None) -> Attack:
    def adjusted(each: Attack) -> Attack:
        if isinstance(each, Ensemble):
            return Ensemble(tuple(map(adjusted, each.attacks)))
        return (
            dataclasses.replace(each, budget=budget)
            if isinstance(each, Auto) and budget is not None
            else each
        )

    if budget is not None and not attack.adapts:
        raise InputError(f"budget goes with the attack auto, not with {attack.name}")
    return attack if budget is None else adjusted(attack)


def _require_consistency(result: Result, place: Place | None) -> None:
    if place is not None and (lines := contradictions(result, place.folder)):
        raise ContradictionError(lines[0])


def _require_agreement(hosts: Hosts, settings: dict[str, Any]) -> None:
    first, *others = hosts.gather(settings)
    for host, theirs in enumerate(others, 1):
        if changed := runs.differences(first, theirs) + ["versions"] * (not same_code(first, theirs)):
            raise HostError(
                f"hosts 0 and {host} differ in {', '.join(changed)}; give all of them the same evaluation, "
                "or let each run its own with distributed=False"
            )


def announce(findings: Sequence[Finding]) -> int:
    for finding in findings:
        if finding.level in ("warn", "fail"):
            warnings.warn(str(finding), EvaluationWarning, stacklevel=3)
    return len(findings)
