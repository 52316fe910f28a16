"""Fast, verified adversarial robustness evaluation in JAX.

Wrap a model in `Classifier`, or import one with `from_torch` or `load_model`. Choose a threat such as
`Linf()`, and call `evaluate`, which returns a `Result`. `diagnose` checks for masked gradients, and `certify`
proves a lower bound on robust accuracy.
"""

from jostle.engine.api.certify import certify
from jostle.engine.api.evaluate import evaluate
from jostle.engine.api.join_hosts import join_hosts
from jostle.engine.api.perturb import perturb
from jostle.engine.api.shift import measure_shift
from jostle.engine.api.union import evaluate_union
from jostle.engine.api.universal_patch import train_patch
from jostle.engine.attacks.apgd import APGD
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.autoattack import AutoAttack
from jostle.engine.attacks.fab import FAB
from jostle.engine.attacks.fgsm import FGSM
from jostle.engine.attacks.fmn import FMN
from jostle.engine.attacks.grid import Grid, WorstOf
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.multi_targeted import MultiTargeted
from jostle.engine.attacks.odi import ODI
from jostle.engine.attacks.patch_pgd import PatchPGD
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.plain_pgd import PlainPGD
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse_pgd import SparsePGD
from jostle.engine.attacks.sparse_rs import PatchSearch, SparseSearch
from jostle.engine.attacks.spsa import SPSA
from jostle.engine.attacks.square import Square
from jostle.engine.certificates.certificate import Certificate, ContradictionError, load_certificate
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import EvaluationWarning, InputError
from jostle.engine.core.findings import Finding
from jostle.engine.diagnostics.convergence import check_convergence
from jostle.engine.diagnostics.diagnose import Diagnosis, diagnose
from jostle.engine.diagnostics.monotonicity import check_monotonicity
from jostle.engine.evaluation.run import Progress
from jostle.engine.gradients.bpda import bpda
from jostle.engine.results.result import Cost, Result, Status
from jostle.engine.results.union import Union
from jostle.engine.shift.record import Shift, load_shift
from jostle.engine.storage.result_io import load_result
from jostle.engine.threats import (
    L0,
    L1,
    L2,
    Ball,
    Criterion,
    Linf,
    Patch,
    Posed,
    Spatial,
    Threat,
    UniversalPatch,
)
from jostle.engine.version import VERSION
from jostle.experiments.datasets.hemisphere import Hemisphere
from jostle.models.defences.catalogue import defend
from jostle.models.loading import load_model
from jostle.models.pytorch import from_torch
from jostle.models.store import save_model

__version__ = VERSION

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "L0",
    "L1",
    "L2",
    "ODI",
    "PGD",
    "SPSA",
    "Auto",
    "AutoAttack",
    "Ball",
    "Certificate",
    "Classifier",
    "ContradictionError",
    "Cost",
    "Criterion",
    "Diagnosis",
    "EvaluationWarning",
    "Finding",
    "Grid",
    "Hemisphere",
    "InputError",
    "LabelOnly",
    "Linf",
    "MultiTargeted",
    "Patch",
    "PatchPGD",
    "PatchSearch",
    "PlainPGD",
    "Posed",
    "Progress",
    "RandomSearch",
    "Result",
    "Shift",
    "SigmaZero",
    "SparsePGD",
    "SparseSearch",
    "Spatial",
    "Square",
    "Status",
    "Threat",
    "Union",
    "UniversalPatch",
    "WorstOf",
    "bpda",
    "certify",
    "check_convergence",
    "check_monotonicity",
    "defend",
    "diagnose",
    "evaluate",
    "evaluate_union",
    "from_torch",
    "join_hosts",
    "load_certificate",
    "load_model",
    "load_result",
    "load_shift",
    "measure_shift",
    "perturb",
    "save_model",
    "train_patch",
]
