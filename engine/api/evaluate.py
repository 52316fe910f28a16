"""`evaluate`, the main entry point: prepare, open the output folder, attack, save and draw the report."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from jostle.engine.api import baselines
from jostle.engine.attacks.base import Attack
from jostle.engine.attacks.registry import resolve_attack
from jostle.engine.certificates.certificate import ContradictionError, contradictions
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.epsilons import Radius
from jostle.engine.core.errors import EvaluationWarning
from jostle.engine.core.findings import announce
from jostle.engine.core.jax_compat import own_errors
from jostle.engine.evaluation import ingest
from jostle.engine.evaluation.problem import describe_model, prepare
from jostle.engine.evaluation.recheck import recheck
from jostle.engine.evaluation.run import Progress, run
from jostle.engine.optimise.precision import AUTO
from jostle.engine.report import pages
from jostle.engine.results.result import Result
from jostle.engine.results.settings import differences, same_code
from jostle.engine.search.hosts import HostError, Hosts
from jostle.engine.storage.run_folder import RunFolder
from jostle.engine.threats import Criterion, Threat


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
    criterion: Criterion | None = None,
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
    """Attacks a classifier, and returns its clean and robust accuracy with the adversarial examples found.

    An example counts as robust at a radius only if it is classified correctly and survives the attack. Every
    adversarial example (a "break") is checked by a verifier that shares no code with the attacks. An example
    on which the attack had nothing to go on, as under masked gradients, is "inconclusive" and does not count
    as robust. Look at `Result.trusted` and `Result.findings` before you report a figure.

    Args:
        model: The classifier, from `Classifier`, `Classifier.from_flax`, `from_torch` or `load_model`.
        x: The inputs, with shape (examples, ...): floats within the threat's bounds, or uint8, which is
            scaled to [0, 1]. Images are NHWC. A memory map is read as needed. `x` may instead be an iterable
            of (x, y) batches, such as a DataLoader, with `y` None.
        y: The labels, as class numbers with shape (examples,) or as one-hot rows.
        threat: What the attacker may change, such as `Linf()`, `L2(bounds=None)`, `L0()`, `Patch()` or
            `Spatial()`.
        eps: One radius or several, as numbers or as text such as "8/255". For a norm it is in the units of
            the inputs; other threats define their own units, and some have a default.
        attack: An attack, its name, or a list of them. Each one in a list attacks the examples that
            survived those before it. The default, "auto", is jostle's adaptive attack, not AutoAttack.
        budget: Multiplies the effort of the default attack, whether that runs alone or in a list.
        seed: Fixes every random draw.
        target: For a targeted attack, the target class, or one per example. Only reaching it then counts as
            a break.
        criterion: What counts as a break, if that is neither misclassification nor reaching `target`.
        surrogate: Another model for the same task. The default attack tries its gradients as well as the
            model's. Any other attack uses them instead of the model's, which makes it a transfer attack.
        baseline: The model without its defence. It is attacked too, for the table `Result.baselines`. The
            default attack also tries its gradients if those of `model` seem to be masked.
        eot: For a stochastic model, how many random draws each query of the attack averages over
            (expectation over transformation).
        draws: For a stochastic model, how many fresh draws score each final input.
        batch_size: How many attack runs this host computes at once. It changes the speed, not the verdicts.
            By default it is chosen from the model and the device.
        devices: How many of this host's devices to use. By default, all.
        precision: The numeric precision of the attack: "float32", "tensorfloat32" or "bfloat16". "auto"
            takes the fastest that suits the device and the model. Near misses at a reduced precision are
            finished in float32, and breaks are always verified in float32.
        early_exit: Stop each attack run at its first break. Turn it off only to measure throughput.
        distributed: Share the work among the hosts that `jax.distributed` has joined, all of which must
            make this call. Turn it off to use this host's devices alone.
        ids: The examples' positions in their test set. They seed the random draws, so that an example gets
            the same draws in any subset. By default 0, 1, 2 and so on.
        out: A folder or a bucket's URL, in which the first host saves progress, the result and `report.html`.
            If it holds the same run, that is resumed, or returned if it is finished. It is extended if this
            call only adds restarts, budget or epsilons. If other attack code made it, such as an earlier
            release, the attack runs again and keeps the breaks that still hold. Any other run is refused.
        overwrite: Replace a different run in `out`, instead of refusing it.
        command: The command that the report gives as the way to reproduce the run.
        progress: A function that is called with a `Progress` a few times a second.

    Returns:
        The status of every example at every radius, with the adversarial examples, findings and cost.

    Raises:
        InputError: If the arguments, the data and the model do not fit together, or `out` holds another run.
        ContradictionError: If the attack broke an example that a certificate in `out` says is robust. The
            result is saved first.

    Examples:
        This model takes its two features as the logits. At a radius of 0.1 the first example can be pushed
        over the boundary, and the second cannot.

        >>> import numpy as np
        >>> import jostle
        >>> model = jostle.Classifier(lambda params, x: x)
        >>> x, y = np.array([[0.6, 0.5], [0.9, 0.1]]), np.array([0, 0])
        >>> result = jostle.evaluate(model, x, y, jostle.Linf(), eps=0.1, attack="pgd")
        >>> result.clean_accuracy, result.robust_accuracy()
        (1.0, 0.5)
        >>> result.status().tolist()
        ['broken', 'survived']
    """
    started, hosts = time.perf_counter(), Hosts.joined() if distributed else Hosts()
    with hosts.together(), own_errors():
        # Prepare. The checks that need no model come first, since they cost nothing.
        hosts.exchange()
        attack = resolve_attack(attack, budget)
        ingest.radii_under(threat, eps)
        attack.require_threat(threat)
        task = {"target": target, "criterion": criterion, "surrogate": surrogate, "baseline": baseline}
        search: dict[str, Any] = {"seed": seed, "eot": eot, "draws": draws, "early_exit": early_exit}
        search |= {"batch_size": batch_size, "devices": devices, "precision": precision}
        problem = prepare(model, x, y, threat, eps, ids=ids, **task, **search)
        described = baseline and describe_model(baseline, problem.data.inputs.shape)
        settings = problem.describe(attack) | {"baseline": described, "command": command}
        _require_agreement(hosts, settings)
        problem.share_among(hosts)

        # Open the folder. Only the first host has one, so several hosts replay even a finished run.
        folder = RunFolder(out, settings, attack.built_in) if out is not None and hosts.index == 0 else None
        problem.continue_at(hosts.gather(folder.saved_precision() if folder and not overwrite else "")[0])
        settings["precision"] = problem.options.precision
        finished = _finished_result(folder) if folder and not overwrite else None
        if finished and hosts.count == 1:
            warnings.warn(f"{out} already holds this run; returning it", EvaluationWarning, stacklevel=2)
            _require_no_contradiction(finished, folder)
            return finished
        with _writing(folder, model, overwrite, started) if folder else contextlib.nullcontext():
            # Run.
            announce(early_findings := problem.first_findings())
            result = run(problem, baselines.with_non_adaptive(problem, attack), settings, progress, folder)
            result = baselines.with_table(_timed(result, folder, started), problem, attack)

            # Save, and draw the report.
            if folder is not None:
                folder.save(result)
                pages.refresh(result, folder.path)
        # No host returns before the result is saved.
        hosts.exchange()
    announce(result.findings[len(early_findings) :])
    _require_no_contradiction(result, folder)
    return result


def _finished_result(folder: RunFolder) -> Result | None:
    """Returns this very run if the folder holds it, and draws its report if it was stopped before that."""
    result = folder.finished_result()
    if result is not None and not (folder.path / pages.HTML).exists():
        with contextlib.suppress(OSError):
            pages.refresh(result, folder.path)
            folder.location.publish("report")
    return result


def _writing(
    folder: RunFolder, model: Classifier, overwrite: bool, started: float
) -> contextlib.AbstractContextManager[None]:
    """Returns `folder.writing`, after checking that the report will have room too."""
    with folder.location.named_in_errors():
        pages.require_room(folder.path)
    return folder.writing(lambda saved: not recheck(saved, model), overwrite, started)


def _timed(result: Result, folder: RunFolder | None, started: float) -> Result:
    """Makes the result's wall time include the preparation, and the earlier processes of a resumed run."""
    seconds = folder.checkpointer.seconds if folder and folder.checkpointer else time.perf_counter() - started
    return dataclasses.replace(result, cost=dataclasses.replace(result.cost, seconds=seconds))


def _require_no_contradiction(result: Result, folder: RunFolder | None) -> None:
    """Raises if the result breaks an example that a certificate in its folder says is robust."""
    if folder is not None and (lines := contradictions(result, folder.path)):
        raise ContradictionError(lines[0])


def _require_agreement(hosts: Hosts, settings: dict[str, Any]) -> None:
    """Refuses to go on unless every host was given the same evaluation, and runs the same code."""
    first, *others = hosts.gather(settings)
    for host, theirs in enumerate(others, 1):
        if changed := differences(first, theirs) + ([] if same_code(first, theirs) else ["versions"]):
            raise HostError(
                f"hosts 0 and {host} differ in {', '.join(changed)}; give all of them the same evaluation, "
                "or let each run its own with distributed=False"
            )
