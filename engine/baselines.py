"""A defence beside the undefended model, on the same examples, threat and attack."""

import contextlib
import dataclasses
import timeit

import numpy as np

from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.base import Attack
from jostle.engine.attacks.plain import PlainPGD
from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import format_epsilon
from jostle.engine.errors import InputError
from jostle.engine.findings import Finding, Level
from jostle.engine.job import Job
from jostle.engine.results.result import Baselines, Result
from jostle.engine.subject import Subject
from jostle.engine.threats import Ball

_FAILING, _WEAK = 0.5, 0.9
_TIMINGS = 5


def non_adaptive(job: Job) -> Attack | None:
    """What stands beside the default attack in the table. Only a ball and scores have a textbook attack."""
    subject = job.subject
    suited = isinstance(subject.threat, Ball) and not subject.model.labels_only
    return PlainPGD() if job.attack.adapts and suited else None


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
    # Where a named attack leaves much of the undefended model, either it is weak or that model is robust.
    strongest = control if job.attack.adapts else None
    if strongest is None and control.success_rate(control.eps[-1]) < _WEAK:
        with contextlib.suppress(InputError):
            strongest = dataclasses.replace(job, subject=bare, attack=Auto()).run()
    table = Baselines(
        clean_accuracy=(control.clean_accuracy, result.clean_accuracy),
        latency=(_latency(bare), _latency(subject)),
        undefended=tuple(control.verdicts.unbroken.mean(axis=0).tolist()),
        non_adaptive=tuple(plain.verdicts.unbroken.mean(axis=0).tolist())
        if textbook or not job.attack.adapts
        else None,
        adaptive=tuple(map(result.robust_accuracy, result.eps)) if job.attack.adapts else None,
        passes=sum(each.cost.passes for each in {control, strongest or control, plain} - {result}),
    )
    return dataclasses.replace(
        result, baselines=table, findings=(*result.findings, _check(control, strongest))
    )


def _latency(subject: Subject) -> float:
    """Seconds per example, in the verifier's small batches."""
    verifier = subject.verifier
    index = np.arange(4 * verifier.batch) % len(subject.data)
    x, keys = subject.data.inputs.read(index), verifier.keys(index, "latency")
    return min(timeit.repeat(lambda: verifier.scores(x, keys), number=1, repeat=_TIMINGS)) / len(x)


def _check(control: Result, strongest: Result | None) -> Finding:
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
    if strongest is None or not strongest.trusted:
        return Finding("baseline", "warn", f"{message}, so its failure on the defended one shows little")
    possible = strongest.success_rate(eps)
    if success >= _WEAK * possible:
        message += ", so that model is robust itself at this radius, and does not test the attack"
        return Finding("baseline", "note", message)
    level: Level = "fail" if success < _FAILING * possible else "warn"
    message += f", where auto breaks {possible:.1%}, so its failure on the defended one shows little"
    return Finding("baseline", level, message, "strengthen the attack")
