"""Compares training methods by their clean and robust accuracy, in a protocol modelled on TART (Yi et
al., 2024).

It trains a network with each method and seed, evaluates the best and the last checkpoints, and
writes a table and a plot. Running the same command again resumes an interrupted run; with more
seeds, methods or evaluation attacks, it extends a finished one. For the hemisphere, --dimension and
--classes may list several values. Flags that show no default take one that suits the data.

Example:
    jostle tart --data=cifar10 --methods=standard,pgd,tart --seeds=3 --out=tradeoff
"""

import concurrent.futures
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from absl import flags

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import InputError, require_choice, require_count
from jostle.engine.core.files import locked
from jostle.engine.core.formats import Format
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.report import document
from jostle.engine.search.layout import cpu_workers
from jostle.experiments import display
from jostle.experiments.datasets import hemisphere
from jostle.experiments.flags.base import Flag, command_line, require_flags, required_out
from jostle.experiments.flags.training import TRAINING_FLAGS
from jostle.experiments.protocol import table
from jostle.experiments.protocol.checkpoints import describe_epoch, score
from jostle.experiments.protocol.study import Study
from jostle.models import store
from jostle.models.training.folder import CHECKPOINTS, SCORES, Epoch, require_room
from jostle.models.training.recipe import METHODS, Recipe
from jostle.models.training.trainer import Trained, train

FORMAT, STEM = Format("tart", 1), "tart"
_MOST_STUDIES, _MOST_SEEDS = 64, 100


class _Job(NamedTuple):
    """One network to train."""

    study: Study
    recipe: Recipe
    folder: Path


class _External(NamedTuple):
    """A model that was trained elsewhere, and that --checkpoints names."""

    name: str
    checkpoint: str
    source: str
    model: Classifier


FLAGS = [
    Flag("method", "methods", list, None, "The training methods, separated by commas: "
         f"{', '.join(METHODS)}. Give `none` to evaluate only --checkpoints."),
    Flag("method", "seeds", int, 3, "How many networks to train with each method."),
    Flag("scoring", "checkpoints", list, "", "Models trained elsewhere to add to the table, each as "
         "NAME=MODEL. MODEL is what `jostle evaluate` takes, or a folder that holds best and last. Models "
         "with the same name are averaged."),
    *TRAINING_FLAGS,
]  # fmt: skip


def run(values: flags.FlagValues) -> int:
    require_flags(values, "data", "out")
    require_count("--seeds", values.seeds, most=_MOST_SEEDS)
    out, command = required_out(values), command_line("tart", values)
    studies = _studies(values)
    jobs = [job for study in studies for job in _jobs(study, values.seeds, out)]
    external = [each for spec in values.checkpoints for each in _external_models(spec, studies)]
    studies[0].settings.require_use([job.recipe for job in jobs])
    distinct = {(each.name, each.checkpoint, Path(each.source).expanduser().resolve()) for each in external}
    if len(distinct) < len(external):
        raise InputError("--checkpoints lists a model twice under one name")
    if not jobs and not external:
        raise InputError("--methods=none leaves nothing to score; give --checkpoints")
    document.require_room(out, STEM, "png", "json")
    folders = [job.folder.relative_to(out).as_posix() for job in jobs] + ([SCORES] if external else [])
    OwnedFiles(out, STEM).require_room(*(f"{folder}/" for folder in folders))
    for job in jobs:
        require_room(job.folder)
    notes = {
        study.title: _notes(study, [job.recipe for job in jobs if job.study is study]) for study in studies
    }
    display.console().print(*dict.fromkeys(itertools.chain(*notes.values())), sep="\n")
    with locked(out):
        entries = []
        for job, trained in zip(jobs, _train_all(jobs, values), strict=True):
            print(f"scoring {job.folder}", flush=True)
            entries += score(job.study, job.recipe, trained, job.folder, command)
        for name, checkpoint, source, model in external:
            print(f"scoring {source}", flush=True)
            scores = studies[0].suite.score(model, out / SCORES, lambda column: None)
            entries.append(table.Entry(studies[0].title, name, checkpoint, scores, source=source))
        page = _document(entries, notes, command)
        runs = FORMAT.encode({"command": command, "notes": notes, "runs": page.records})
        files = page.write(out, STEM, runs)
    display.show_sections(page.sections[: len(studies)])
    display.show_files(files)
    return 0 if table.all_trusted(entries) else 1


def _studies(values: flags.FlagValues) -> list[Study]:
    trains = _names(values.methods or []) != ["none"]
    if not hemisphere.is_named(values.data):
        return [Study(values, trains)]
    listed = [text.split(",") if text else [None] for text in (values.dimension, values.classes)]
    if len(listed[0]) * len(listed[1]) > _MOST_STUDIES:
        raise InputError(f"--dimension and --classes make more than the limit of {_MOST_STUDIES} data sets")
    studies = (Study(values, trains, dimension=d, classes=c) for d, c in itertools.product(*listed))
    return list({study.title: study for study in studies}.values())


def _names(methods: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.strip().lower().replace("-", "_") for name in methods))


def _jobs(study: Study, seeds: int, out: Path) -> list[_Job]:
    methods = _names(study.settings["methods"])
    if methods == ["none"]:
        return []
    for method in methods or [""]:
        require_choice("each of --methods", method, tuple(METHODS))
    if made := study.settings.hemisphere:
        out /= f"d{made.dimension}-c{made.classes}"
    pairs = itertools.product(methods, range(seeds))
    return [_Job(study, study.recipe(method, seed), out / method / f"seed{seed}") for method, seed in pairs]


def _external_models(spec: str, studies: Sequence[Study]) -> list[_External]:
    name, _, source = (part.strip() for part in spec.partition("="))
    if not name or not source:
        raise InputError(f"each of --checkpoints must be NAME=MODEL, not {spec!r}")
    if len(studies) > 1:
        raise InputError("--checkpoints fit one data set, so give one --dimension and one --classes")
    if name in map(METHODS.get, _names(studies[0].settings["methods"])):
        raise InputError(f"{name} is trained by this run too; give the checkpoint another name")
    inside = {each: Path(source, each) for each in CHECKPOINTS}
    found = {
        each: str(path) for each, path in inside.items() if (path.expanduser() / store.MANIFEST).is_file()
    }
    return [
        _External(name, checkpoint, path, studies[0].model_from(path))
        for checkpoint, path in (found or {"given": source}).items()
    ]


def _notes(study: Study, recipes: Sequence[Recipe]) -> list[str]:
    lines = [f"Evaluation: {study.suite.describe()}.", *study.warnings]
    if not recipes:
        return lines
    norm, best = study.problem.threat.name, ("Best checkpoint", "Best checkpoint of standard training")
    return [
        f"Training: {study.describe_training(recipes[0])}.",
        *dict.fromkeys(
            f"Training attack of {METHODS[each.method]}: {each.describe_attack(norm)}." for each in recipes
        ),
        *dict.fromkeys(
            f"{best[each.method == 'standard']}: {each.describe_validation(norm)}." for each in recipes
        ),
        *lines,
    ]


def _train_all(jobs: Sequence[_Job], values: flags.FlagValues) -> list[Trained]:
    """Trains every job. XLA spreads a small network over CPU cores poorly, so each core gets its own."""
    one_cpu = jax.default_backend() == "cpu" and jax.local_device_count() == 1
    workers, stop = min(cpu_workers(), max(len(jobs), 1)) if one_cpu else 1, threading.Event()

    def one(job: _Job) -> Trained:
        def report(epoch: Epoch) -> None:
            if job.study.settings.hemisphere is None or epoch.number == job.recipe.epochs:
                print(f"{job.folder}: {describe_epoch(epoch, job.recipe)}\n", end="", flush=True)

        return train(
            job.study.problem,
            job.recipe,
            job.folder,
            devices=values.devices,
            overwrite=values.overwrite,
            report=report,
            stop=stop,
            alone=workers == 1,
        )

    executor = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        futures = [executor.submit(one, job) for job in jobs]
        for future in concurrent.futures.as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        stop.set()
        executor.shutdown(cancel_futures=True)


def _document(entries: Sequence[table.Entry], notes: dict[str, list[str]], command: str) -> document.Document:
    tables = []
    for title in notes:
        own = [entry for entry in entries if entry.study == title]
        lines = [*table.verdicts(own), *table.warnings(own)]
        heading = f"{title}: accuracy in percent, as mean ± standard deviation"
        tables.append(document.Section(heading, table.accuracy(own), lines))
    about = [document.Section(f"Settings of {title}", lines=lines) for title, lines in notes.items()]
    limits = [
        "The protocol is modelled on TART (Yi et al., 2024), with other constants, so it is no reproduction.",
        "The worst case counts the examples that survive every attack: an upper bound on robust accuracy.",
        command,
    ]
    caption = "Clean against worst-case robust accuracy, for each method."
    plot = document.Figure(caption, {f"{STEM}.png": table.plot(entries)})
    return document.Document(
        "Clean against robust accuracy",
        [*tables, *about, document.Section("About this run", lines=limits, figures=[plot])],
        [entry.record() for entry in entries],
    )
