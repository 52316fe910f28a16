"""A defence beside the undefended model, on the same examples, threat and attack."""

import dataclasses
import timeit

import numpy as np

from jostle.engine.attacks.base import Attack
from jostle.engine.attacks.plain import PlainPGD
from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import format_epsilon
from jostle.engine.findings import Finding, Level
from jostle.engine.job import Job
from jostle.engine.results.result import Baselines, Result
from jostle.engine.subject import Subject
from jostle.engine.threats import Ball

_FAILING, _WEAK = 0.5, 0.9
_TIMINGS = 5


def non_adaptive(job: Job) -> Attack | None:
    """What stands beside the default attack in the table. Only a ball has a textbook attack."""
    return PlainPGD() if job.attack.adapts and isinstance(job.subject.threat, Ball) else None


def with_baselines(result: Result, job: Job, undefended: Classifier) -> Result:
    """Adds the table of baselines to the `result` of `job`, and a check that the attack works at all."""
    subject, textbook = job.subject, non_adaptive(job)
    job = dataclasses.replace(job, follow_up=None)
    bare = Subject(
        undefended,
        subject.data,
        subject.threat,
        subject.seed,
        subject.batch_size,
        len(subject.layout.devices),
    )
    bare.agree_with(job.hosts)
    control = dataclasses.replace(job, subject=bare).run()
    plain = dataclasses.replace(job, attack=textbook).run() if textbook else result
    table = Baselines(
        clean_accuracy=(control.clean_accuracy, result.clean_accuracy),
        latency=(_latency(bare), _latency(subject)),
        undefended=tuple(control.verdicts.unbroken.mean(axis=0).tolist()),
        non_adaptive=tuple(plain.verdicts.unbroken.mean(axis=0).tolist())
        if textbook or not job.attack.adapts
        else None,
        adaptive=tuple(map(result.robust_accuracy, result.eps)) if job.attack.adapts else None,
        passes=control.cost.passes + (plain.cost.passes if textbook else 0),
    )
    return dataclasses.replace(result, baselines=table, findings=(*result.findings, _check(control)))


def _latency(subject: Subject) -> float:
    """Seconds per example, in the verifier's small batches."""
    verifier = subject.verifier
    index = np.arange(4 * verifier.batch) % len(subject.data)
    x, keys = subject.data.inputs.read(index), verifier.keys(index, "latency")
    return min(timeit.repeat(lambda: verifier.scores(x, keys), number=1, repeat=_TIMINGS)) / len(x)


def _check(control: Result) -> Finding:
    eps = control.eps[-1]
    if not eps or not np.any(control.verdicts.clean > 0.5):
        return Finding(
            "baseline", "not applicable", "the undefended model leaves the attack nothing to break"
        )
    success = control.success_rate(eps)
    message = (
        f"at eps {format_epsilon(eps)} the attack breaks {success:.1%} of the undefended model's examples"
    )
    if success >= _WEAK:
        return Finding("baseline", "pass", message)
    level: Level = "fail" if success < _FAILING else "warn"
    remedy = "strengthen the attack, or add a radius at which the undefended model is known to fall"
    return Finding("baseline", level, f"{message}, so its failure on the defended one shows little", remedy)
