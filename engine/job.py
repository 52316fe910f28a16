"""One attack on one subject: search, verify and conclude."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jaxlib.version
import numpy as np

from jostle.engine import findings
from jostle.engine.attacks.base import Attack
from jostle.engine.classifier import Classifier
from jostle.engine.hosts import Hosts
from jostle.engine.results import threats
from jostle.engine.results.progress import Keeper
from jostle.engine.results.result import Cost, Result, describe_hardware
from jostle.engine.results.shelf import Shelf
from jostle.engine.results.verdicts import conclude
from jostle.engine.search.crew import Settings
from jostle.engine.search.entries import Entry
from jostle.engine.search.ledger import Ledger
from jostle.engine.search.scheduler import Scheduler
from jostle.engine.subject import Subject
from jostle.engine.threats import UniversalPatch
from jostle.engine.version import ATTACK_CODE, VERSION


class Progress(NamedTuple):
    """Roughly what share of the work is done, the share of examples unbroken at each epsilon, and where."""

    done: float
    unbroken: tuple[float, ...]
    hardware: str = ""


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that decides the verdicts, checked. `eot` and `draws` apply to a stochastic model.

    `follow_up` runs on what the attack leaves, so that no other figure in the result can be lower.
    """

    subject: Subject
    eps: tuple[float, ...]
    attack: Attack
    eot: int
    draws: int
    precision: str = "float32"
    early_exit: bool = True
    follow_up: Attack | None = None
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    def describe(self) -> dict[str, Any]:
        subject = self.subject
        data, threat, stochastic = subject.data, subject.threat, subject.model.stochastic
        shape = data.inputs.shape
        model = describe_model(subject.model, shape) | {"undeclared_randomness": subject.undeclared}
        if model["host_code"] and not stochastic:
            # No fingerprint sees into that code, but its answers tell most models apart.
            model["answers"] = _brief(np.array([verdict.prediction for verdict in subject.clean.verdicts]))
        return {
            "model": model,
            "surrogate": subject.surrogate and describe_model(subject.surrogate, shape),
            "data": {
                "examples": len(data),
                "shape": shape,
                "ids": _brief(data.ids),
                "fingerprint": data.inputs.fingerprint(data.labels),
            },
            "threat": {
                **threats.names(threat),
                "bounds": threat.bounds and [_brief(side) for side in threat.bounds],
                "mask": _brief(threat.mask),
                "targets": _brief(data.targets),
                **threat.parameters,
                **({"content": _brief(threat.content)} if isinstance(threat, UniversalPatch) else {}),
            },
            "eps": self.eps,
            "attack": self.attack.describe(),
            "seed": subject.seed,
            "eot": self.eot if stochastic else 1,
            "draws": self.draws if stochastic else 1,
            "precision": self.precision,
            "early_exit": self.early_exit,
            "versions": {
                "jostle": VERSION,
                "attack_code": ATTACK_CODE,
                "jax": jax.__version__,
                "jaxlib": jaxlib.version.__version__,
            },
        }

    def run(
        self,
        settings: dict[str, Any] | None = None,
        shelf: Shelf | None = None,
        progress: Callable[[Progress], None] | None = None,
        keeper: Keeper | None = None,
        breaks: Iterable[Entry] = (),
    ) -> Result:
        """Runs the attack. `settings` is what `describe` gave, where the caller already has it.

        Those of the earlier `breaks` that the verifier accepts count too.
        """
        started, settings = time.perf_counter(), settings or self.describe()
        subject, attack = self.subject, self.attack
        data, threat, clean, verifier = subject.data, subject.threat, subject.clean, subject.verifier
        shelf = Shelf() if shelf is None else shelf
        ledger = Ledger(data, self.eps, clean.logits, clean.verdicts, shelf, subject.lenses, subject.seed)
        attack.check(ledger, threat)
        search = Settings(settings["eot"], self.precision, subject.refusal_unit, self.early_exit)
        journal, earlier = (keeper.journal, keeper.spent) if keeper else (None, None)
        scheduler = Scheduler(threat, ledger, verifier, subject.layout, search, self.hosts, journal, earlier)
        self._search(scheduler, ledger, progress, keeper, breaks)
        subject.layout = scheduler.crew.layout
        verdicts, concluded = conclude(ledger, clean.verdicts, verifier, settings["draws"])
        unaided = not attack.adapts and subject.surrogate is None
        if unaided and scheduler.spent.backwards and verdicts.unbroken.any():
            concluded += findings.about_suspects(subject.lenses.suspects)
        seconds = time.perf_counter() - started
        cost = Cost(**vars(scheduler.spent), **self._hardware(), seconds=seconds)
        # The subject's next job pays only for its own passes.
        verifier.forwards = 0
        noticed = (*subject.first_findings(), *ledger.findings, *concluded)
        outlook = None if ledger.outlook is None or ledger.stochastic else tuple(ledger.outlook.tolist())
        attacks = tuple(ledger.attacks)
        return Result(self.eps, threat, settings, attacks, outlook, noticed, cost, verdicts, data, shelf)

    def _search(
        self,
        scheduler: Scheduler,
        ledger: Ledger,
        progress: Callable[[Progress], None] | None,
        keeper: Keeper | None,
        breaks: Iterable[Entry],
    ) -> None:
        attack, threat = self.attack, self.subject.threat
        hardware = f"{describe_hardware(**self._hardware())}, in {self.precision}"

        def tick() -> None:
            if keeper is not None and keeper.due:
                keeper.save(scheduler.spent, scheduler.crew.lock)
            if progress is not None:
                total = attack.expected_queries(ledger, threat) + ledger.queries_on_broken()
                unbroken = tuple(len(ledger.unbroken(eps)) / len(ledger.data) for eps in self.eps)
                queries = max(int(ledger.queries.sum()), scheduler.crew.queries)
                progress(Progress(min(queries / max(total, 1), 0.99), unbroken, hardware))

        try:
            scheduler.begin()
            for each in filter(None, (attack, self.follow_up)):
                for work in each.rounds(ledger, threat):
                    scheduler.run(work, tick)
            scheduler.finish(breaks)
        except BaseException:
            if keeper is not None and keeper.journal.has_news:
                with contextlib.suppress(OSError):
                    keeper.save(scheduler.spent, scheduler.crew.lock)
            raise
        if keeper is not None:
            keeper.save(scheduler.spent, scheduler.crew.lock)

    def _hardware(self) -> dict[str, Any]:
        layout = self.subject.layout
        devices, lanes = map(sum, zip(*self.hosts.gather([len(layout.devices), layout.lanes]), strict=True))
        kind = layout.devices[0].device_kind
        return {"devices": devices, "device_kind": kind, "lanes": lanes, "hosts": self.hosts.count}


def describe_model(model: Classifier, shape: tuple[int, ...]) -> dict[str, Any]:
    return {
        "name": str(model.name),
        "source": model.source,
        "defence": model.defence,
        "stochastic": bool(model.stochastic),
        "host_code": model.calls_back(shape),
        "abstains": model.trace(2, shape).outputs.refusal is not None,
        **({"labels_only": True} if model.labels_only else {}),
        **model.fingerprints(shape),
    }


def _brief(array: np.ndarray | None) -> float | str | None:
    """Returns a JSON value that stands for an array: the number itself if there is one, or else a digest."""
    if array is None:
        return None
    if array.ndim == 0:
        return float(array) if np.isfinite(array) else str(array)
    return f"shape {array.shape}, sha256 {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
