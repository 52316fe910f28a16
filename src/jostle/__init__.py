"""Fast, verified adversarial robustness evaluation in JAX."""

from jostle.engine.adaptive.bpda import bpda
from jostle.engine.attacks.apgd import APGD
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.autoattack import AutoAttack
from jostle.engine.attacks.fab import FAB
from jostle.engine.attacks.fmn import FMN
from jostle.engine.attacks.pgd import FGSM, ODI, PGD, MultiTargeted
from jostle.engine.attacks.plain import PlainPGD
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.spsa import SPSA
from jostle.engine.attacks.square import Square
from jostle.engine.classifier import Classifier
from jostle.engine.diagnostics.convergence import check_convergence
from jostle.engine.diagnostics.diagnose import Diagnosis, diagnose
from jostle.engine.diagnostics.monotonicity import check_monotonicity
from jostle.engine.errors import EvaluationWarning, InputError
from jostle.engine.evaluate import evaluate
from jostle.engine.findings import Finding
from jostle.engine.job import Progress
from jostle.engine.perturb import perturb
from jostle.engine.results.result import Cost, Result, Status
from jostle.engine.results.store import load_result
from jostle.engine.threats import L1, L2, Linf, Threat
from jostle.experiments.datasets.hemisphere import Hemisphere
from jostle.models.defences.catalogue import defend
from jostle.models.store import load_model, save_model
from jostle.models.torch_import.importing import from_torch

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "L1",
    "L2",
    "ODI",
    "PGD",
    "SPSA",
    "Auto",
    "AutoAttack",
    "Classifier",
    "Cost",
    "Diagnosis",
    "EvaluationWarning",
    "Finding",
    "Hemisphere",
    "InputError",
    "Linf",
    "MultiTargeted",
    "PlainPGD",
    "Progress",
    "RandomSearch",
    "Result",
    "Square",
    "Status",
    "Threat",
    "bpda",
    "check_convergence",
    "check_monotonicity",
    "defend",
    "diagnose",
    "evaluate",
    "from_torch",
    "load_model",
    "load_result",
    "perturb",
    "save_model",
]
