"""Measures a model's robustness broadly: under Linf, L2, L1, L0, rotations and translations, and
patches, each at several sizes; under the union of these; and under distribution shift.

Images in [0, 1] have default sizes for every threat. For other data, give your own, such as
--l2=0.5. Whatever was not run is marked as untested. Running the same command again resumes an
interrupted profile. Exits with status 1 if an attack is known to be failing.

Example:
    jostle profile --model=standard,trades --data=cifar10 --examples=0:200 --out=profile
"""

import math
import re
from pathlib import Path

from absl import flags

from jostle.engine.api.evaluate import evaluate
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import as_array, is_image
from jostle.engine.core.epsilons import parse_epsilons
from jostle.engine.core.errors import InputError, require_choice
from jostle.engine.core.files import require_lockable
from jostle.engine.core.formats import Format
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.evaluation import ingest
from jostle.engine.report import document, profiles
from jostle.engine.report.profiles import FAMILIES, STEM, Profile
from jostle.engine.results.result import Result
from jostle.engine.shift import record
from jostle.engine.threats import Threat
from jostle.experiments import display, room
from jostle.experiments.datasets.sources import Examples
from jostle.experiments.flags.attack import BUDGET_FLAG, SEED_FLAG
from jostle.experiments.flags.base import Flag, command_line, local_path, require_flags, values_of
from jostle.experiments.flags.data import EXAMPLE_FLAGS, has_images, model_and_examples
from jostle.experiments.flags.hardware import HARDWARE_FLAGS
from jostle.experiments.flags.shift_sets import SHIFT_FLAGS, plan_shift
from jostle.experiments.flags.threat import (
    BOUNDS_FLAG,
    SHAPE_FLAGS,
    bounds_from,
    require_threat_uses_flags,
    threat_from,
)

FORMAT = Format("profile", 1)
_DIGIT_SIDE, _CIFAR_FEATURES = 32, 3072
Plan = dict[str, tuple[Threat, tuple[float, ...]]]


FLAGS = [
    Flag("data", "model", list, None, "The models, separated by commas. Each is a folder written by "
         "`jostle convert` or `jostle train`, hf:NAME, or file.py:function."),
    *EXAMPLE_FLAGS,
    BOUNDS_FLAG,
    Flag("threat", "threats", list, ",".join(FAMILIES), "The threat models to test, or `none`."),
    *(Flag("threat", norm, str, None, f"The {norm} radii, separated by commas.") for norm in FAMILIES[:3]),
    Flag("threat", "l0", str, None, "The numbers of pixels that may change, separated by commas."),
    Flag("threat", "spatial", str, None, "The multiples of --degrees and --pixels to test, such as 0.5,1."),
    Flag("threat", "patch", str, None, "The side lengths of the patches in pixels, separated by commas."),
    *SHAPE_FLAGS,
    *SHIFT_FLAGS,
    SEED_FLAG,
    *HARDWARE_FLAGS,
    BUDGET_FLAG,
    Flag("output", "out", str, None, "A folder to save the table, the plot and every evaluation in."),
    Flag("output", "overwrite", bool, False, "Replace evaluations in --out that have other settings."),
]  # fmt: skip


def run(values: flags.FlagValues) -> int:
    require_flags(values, "model", "data")
    out = local_path(values)
    if not all(map(str.strip, values.model)):
        raise InputError("--model has an empty entry")
    problems = [model_and_examples(values, spec=spec.strip()) for spec in values.model]
    plans = [_plan(values, *problem) for problem in problems]
    shifts = [plan_shift(values, *problem, has_images(values, *problem)) for problem in problems]
    names, command = [model.name for model, _ in problems], command_line("profile", values)
    if len(set(map(_folder_name, names))) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names, 1)]
    if out:
        document.require_room(out, STEM, "png", "json")
        for name, (plan, _), measure in zip(names, plans, shifts, strict=True):
            _require_room(out, _folder_name(name), plan, measure is not None)
    found = []
    for name, problem, (plan, untested), measure in zip(names, problems, plans, shifts, strict=True):
        if not plan and measure is None:
            raise InputError(
                "there is nothing to test; for data other than images give radii, such as --l2=0.5"
            )
        folder = out and out / _folder_name(name)
        measured = measure and measure(out=folder, overwrite=values.overwrite)
        results = {
            family: _attack(values, problem, *plan[family], folder and folder / family, command)
            for family in plan
        }
        found.append(Profile(name, results, untested, measured))
    page = profiles.document(found, command, with_plot=out is not None)
    display.show_sections(page.sections[:1])
    if out:
        cells = FORMAT.encode({"command": command, "cells": page.records})
        display.show_files(page.write(out, STEM, cells))
    return int(not all(result.trusted for profile in found for result in profile.results.values()))


def _require_room(out: Path, model: str, plan: Plan, shifted: bool) -> None:
    """Raises `InputError` if saving in a model's subfolder would overwrite one of the user's own files."""
    folders = [f"{model}/{family}/" for family in plan]
    OwnedFiles(out, STEM).require_room(f"{model}/", *folders)
    for folder in folders:
        room.for_evaluation(out / folder)
    if shifted:
        require_lockable(out / model)
        record.require_room(out / model)


def _attack(
    values: flags.FlagValues,
    problem: tuple[Classifier, Examples],
    threat: Threat,
    eps: tuple[float, ...],
    out: Path | None,
    command: str,
) -> Result:
    model, (x, y, ids) = problem
    display.console(stderr=True).print(f"{model.name} under {threat.name}")
    keywords = values_of(values, "seed", "batch_size", "devices", "precision", "budget", "overwrite")
    keywords |= {"ids": ids, "out": out, "command": command}
    with display.progress_bar(eps, announce=False) as progress:
        return evaluate(model, x, y, threat, eps, progress=progress, **keywords)


def _plan(values: flags.FlagValues, model: Classifier, examples: Examples) -> tuple[Plan, dict[str, str]]:
    """Returns the threat and budgets of each family to test, and why the others are not tested."""
    wanted = [name.strip().lower() for name in values.threats]
    for name in wanted:
        require_choice("each of --threats", name, (*FAMILIES, "none"))
    require_threat_uses_flags(values, wanted)
    shape = ingest.fit(model, as_array(examples.x)).shape
    defaults = _default_budgets(shape) if is_image(shape) and bounds_from(values) == (0, 1) else {}
    plan, untested = {}, {}
    for family in FAMILIES:
        given = values[family].value
        if family not in wanted:
            if given:
                raise InputError(f"--{family} is given, but {family} is not in --threats")
            untested[family] = "it is not in --threats"
        elif not given and family not in defaults:
            untested[family] = f"only images in [0, 1] have default budgets, and --{family} gives none"
        else:
            threat, eps = threat_from(values, family), parse_epsilons(given or defaults[family])
            plan[family] = threat, eps
            ingest.prepare_data(model, examples.x, examples.y, threat, eps, None, None)
    return plan, untested


def _default_budgets(shape: tuple[int, ...]) -> dict[str, list[float]]:
    """Returns radii up to the usual ones for MNIST or CIFAR. Those for L2 and L1 grow with the image."""
    side, scale = min(shape[:2]), math.sqrt(math.prod(shape) / _CIFAR_FEATURES)
    budgets: dict[str, list[float]] = {
        "linf": [2 / 255, 4 / 255, 8 / 255],
        "l2": [float(f"{radius * scale:.2g}") for radius in (0.25, 0.5, 1)],
        "l1": [float(f"{radius * scale:.2g}") for radius in (3, 6, 12)],
    }
    if side <= _DIGIT_SIDE and shape[2:] != (3,):
        budgets = {"linf": [0.1, 0.2, 0.3], "l2": [0.5, 1, 2], "l1": [2.5, 5, 10]}
    return budgets | {
        "l0": [min(count, math.prod(shape[:2])) for count in (2, 5, 10)],
        "patch": [math.ceil(side * share) for share in (0.09, 0.15)],
        **({"spatial": [0.5, 1]} if side > 3 else {}),
    }


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name).lower()
