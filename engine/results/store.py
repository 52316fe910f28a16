"""Results on disk. `docs/formats.md` describes the format.

Arrays go into a subfolder of their own, and `result.json`, which names them, is put in place last. So a
run folder holds a whole result or none, and replacing a result touches no other file.
"""

import atexit
import contextlib
import dataclasses
import json
import re
import secrets
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jostle.engine.data import Dataset, Inputs
from jostle.engine.errors import InputError, first_line
from jostle.engine.files import read_manifest, write_atomically, write_manifest
from jostle.engine.findings import Finding
from jostle.engine.results.places import MANIFEST, STATE, Place, locate
from jostle.engine.results.result import Baselines, Cost, Result, Verdicts
from jostle.engine.results.shelf import Shelf, ShelvedArray
from jostle.engine.threats import THREATS

FORMAT, VERSION = "jostle result", 3
_ARRAYS = re.compile(r"arrays-[0-9a-f]{8}")
# Marks arrays that no manifest names: those of an unfinished result, or of one that has been replaced.
_UNNAMED = ".unnamed"
_readers: "weakref.WeakKeyDictionary[Result, Path]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def arrays_folder(folder: Path) -> Iterator[Path]:
    """Makes the subfolder for a new result's arrays, in a folder that no other process is writing to.

    It is removed if the result is never completed: here, or else by the next process to come.
    """
    arrays = folder / f"arrays-{secrets.token_hex(4)}"
    # Arrays that an unreadable manifest may name are kept.
    if (in_use := _arrays_in_use(folder)) or not (folder / MANIFEST).exists():
        for other in folder.iterdir():
            if _ARRAYS.fullmatch(other.name) and other != in_use and (other / _UNNAMED).exists():
                _discard(other)
    arrays.mkdir()
    try:
        (arrays / _UNNAMED).touch()
        yield arrays
    finally:
        if _arrays_in_use(folder) != arrays:
            shutil.rmtree(arrays, ignore_errors=True)


def commit(result: Result, arrays: Path) -> None:
    """Completes a result whose adversarial shelf is kept in `arrays`."""
    folder, data, threat = arrays.parent, result.data, result.threat
    result.shelf.flush()
    clean = Shelf(arrays / "clean")
    for index in data.inputs.chunks():
        for example, x in zip(index.tolist(), data.inputs.raw(index), strict=True):
            clean.put((example, 0), x)
    clean.flush()
    lower, upper = threat.bounds or (None, None)
    columns = {"labels": data.labels, "ids": data.ids, "targets": data.targets, **vars(result.verdicts)}
    columns |= {"lower": lower, "upper": upper, "mask": threat.mask, "content": vars(threat).get("content")}
    present = {name: np.array(column, order="C") for name, column in columns.items() if column is not None}
    write_atomically(arrays / "examples.safetensors", safetensors.numpy.save(present))

    replaced = _arrays_in_use(folder)
    content = {
        "summary": result.summary(),
        "settings": result.settings,
        "attacks": result.attacks,
        "outlook": result.outlook,
        "findings": [dataclasses.asdict(finding) for finding in result.findings],
        "baselines": result.baselines and dataclasses.asdict(result.baselines),
        "cost": dataclasses.asdict(result.cost),
        "arrays": {
            "folder": arrays.name,
            "clean": len(clean.shards),
            "adversarial": len(result.shelf.shards),
        },
    }
    write_manifest(folder / MANIFEST, FORMAT, VERSION, content)
    (arrays / _UNNAMED).unlink()
    _readers[result] = arrays
    if replaced is not None and replaced.is_dir():
        (replaced / _UNNAMED).touch()
        _discard(replaced)


def _discard(arrays: Path) -> None:
    """Removes a folder as soon as no result in this process reads its inputs from there."""
    reader = next((result for result, folder in _readers.items() if folder == arrays), None)
    if reader is None:
        shutil.rmtree(arrays, ignore_errors=True)
    else:
        weakref.finalize(reader, _discard, arrays).atexit = False
        atexit.register(shutil.rmtree, arrays, ignore_errors=True)


def find_result(where: str | Path) -> Place:
    """Returns the place of a saved result, with its files at hand."""
    place = locate(where)
    place.fetch()
    if not (place.folder / MANIFEST).is_file():
        unfinished = "; it holds an unfinished run, which the same command resumes"
        raise InputError(
            f"{place.name} is not a {FORMAT} folder: it has no {MANIFEST}"
            + unfinished * (place.folder / STATE).is_file()
        )
    return place


def load_result(folder: str | Path) -> Result:
    """Opens a result in a folder or a bucket. Its inputs stay on disk until they are asked for."""
    folder = find_result(folder).folder
    content = read_manifest(folder / MANIFEST, FORMAT, VERSION)
    try:
        result = _assemble(content, arrays := _arrays_named(folder, content))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"the run in {folder} is damaged: {first_line(error)}") from error
    _readers[result] = arrays
    return result


def summary_holds(folder: Path, result: Result) -> bool:
    """Whether the figures written in a run's JSON are those that its verdicts give."""

    def rounded(summary: Any) -> Any:
        return json.loads(json.dumps(summary), parse_float=lambda text: round(float(text), 9))

    return bool(
        rounded(read_manifest(folder / MANIFEST, FORMAT, VERSION).get("summary")) == rounded(result.summary())
    )


def _assemble(content: dict[str, Any], arrays: Path) -> Result:
    def shelf(name: str) -> Shelf:
        numbers = range(content["arrays"][name])
        return Shelf.open(arrays / name / f"{number:05d}.safetensors" for number in numbers)

    settings, columns = content["settings"], safetensors.numpy.load_file(arrays / "examples.safetensors")
    bounds = (columns["lower"], columns["upper"]) if "lower" in columns else None
    clean = ShelvedArray(shelf("clean"), len(columns["labels"]))
    inputs = Inputs(clean, clean.shape[1:], bounds=bounds)
    verdicts = Verdicts(
        **{field.name: columns[field.name] for field in dataclasses.fields(Verdicts) if field.name in columns}
    )
    if verdicts.status.shape != (len(inputs), len(settings["eps"])):
        raise ValueError("the verdicts do not fit the examples and epsilons")
    kind = {each.__name__: each for each in THREATS.values()}[settings["threat"]["norm"]]
    given = {name: settings["threat"][name] for name in kind.settings}
    given |= {name: columns[name] for name in columns.keys() & {"content"}}
    return Result(
        eps=tuple(settings["eps"]),
        threat=kind(bounds, columns.get("mask"), **given),
        settings=settings,
        attacks=tuple(content["attacks"]),
        outlook=content["outlook"] and tuple(content["outlook"]),
        findings=tuple(Finding(**finding) for finding in content["findings"]),
        cost=Cost(**content["cost"]),
        verdicts=verdicts,
        data=Dataset(inputs, columns["labels"], columns["ids"], columns.get("targets")),
        shelf=shelf("adversarial"),
        baselines=content["baselines"] and Baselines(**content["baselines"]),
    )


def _arrays_named(folder: Path, content: dict[str, Any]) -> Path:
    name: str = content["arrays"]["folder"]
    if not _ARRAYS.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of an arrays folder")
    return folder / name


def _arrays_in_use(folder: Path) -> Path | None:
    try:
        return _arrays_named(folder, read_manifest(folder / MANIFEST, FORMAT, VERSION))
    except (KeyError, TypeError, ValueError):
        return None
