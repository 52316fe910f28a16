"""Loads the model that --model names, or the one that a saved run was made with."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import InputError, first_line
from jostle.engine.evaluation.recheck import verifier_for
from jostle.engine.results.result import Result
from jostle.engine.storage import result_io
from jostle.engine.storage.location import Location
from jostle.models import pytorch
from jostle.models.defences.catalogue import defend
from jostle.models.loading import HUB_PREFIX, load_model
from jostle.models.store import MANIFEST, StoredModel, as_stored

_entered: set[Path] = set()


def python_source(spec: str) -> tuple[Path, str] | None:
    """Splits `file.py:function`. Returns None for anything else."""
    file, _, function = spec.rpartition(":")
    return (Path(file).expanduser(), function) if file.endswith(".py") else None


def model_from(spec: str, example_shape: Callable[[], tuple[int, ...]] | None = None) -> Classifier:
    """Loads a converted folder or `hf:NAME`, or calls `file.py:function`.

    Args:
        spec: The function returns a `Classifier`, an NNX module or a PyTorch module.
        example_shape: Gives the shape of one example as the data has it. Only a PyTorch module needs it.
    """
    if source := python_source(spec):
        path, function = source[0].resolve(), source[1]
        model = _call(path, function)
        if pytorch.is_torch_module(model):
            model = _imported(spec, model, example_shape)
        elif not isinstance(model, Classifier):
            if not any(base.__module__.startswith("flax.") for base in type(model).__mro__):
                raise InputError(
                    f"{spec} returned a {type(model).__name__}, not a jostle.Classifier, a Flax module or a "
                    "PyTorch module"
                )
            model = Classifier.from_flax(model)
        name = f"{path.stem}:{function}" if model.name == Classifier.name else model.name
        return dataclasses.replace(model, name=name, source=spec)
    if spec.endswith(".py"):
        raise InputError(f"name the function that builds the model, as {spec}:function")
    if Path(spec).is_file():
        raise InputError(
            f"{spec} is a file; a checkpoint needs `jostle convert` first, which writes a model folder"
        )
    return load_model(spec)


def stored_from_python(spec: str, input_shape: Sequence[int] | None) -> StoredModel:
    """Calls `file.py:function` for a PyTorch module, or for what `from_torch` made of one, to save it."""
    if not (source := python_source(spec)):
        raise InputError(f"name the function that builds the module, as file.py:function, not {spec}")
    model = _call(source[0].resolve(), source[1])
    if isinstance(model, Classifier):
        if input_shape is not None and model.input_shape not in (None, tuple(input_shape)):
            raise InputError(f"{spec} takes examples of shape {model.input_shape}, not {tuple(input_shape)}")
        return as_stored(model)
    if not pytorch.is_torch_module(model):
        raise InputError(f"{spec} returned a {type(model).__name__}, not a PyTorch module")
    if input_shape is None:
        raise InputError("a PyTorch module needs the shape of one example: give --input_shape=H,W,C")
    return pytorch.translate(model, input_shape)[0]


def _imported(spec: str, module: Any, example_shape: Callable[[], tuple[int, ...]] | None) -> Classifier:
    from jostle.models.torch_import.layouts import fitting_shape  # It imports PyTorch.

    if example_shape is None:
        raise InputError(
            f"{spec} returned a PyTorch module, and there is no data to tell its input shape; "
            "return jostle.from_torch(module, input_shape=(H, W, C))"
        )
    return pytorch.from_torch(module, fitting_shape(module, example_shape()))


def open_run(name: str, spec: str | None) -> tuple[Location, Result, Classifier | None]:
    """Opens a saved run, and loads the model that `--model` names, if any.

    The model is loaded first. Its Python file may define or import the threat or criterion class of the run,
    without which the result cannot be opened.
    """
    location = result_io.find_result(name)
    shape = tuple(result_io.read_settings(location)["data"]["shape"])
    given = model_from(spec, lambda: shape) if spec else None
    return location, result_io.load(location), given


def import_classes(spec: str) -> None:
    """Runs the file of `file.py` or `file.py:function`, so that results which need its classes can open."""
    path, _ = python_source(spec) or (Path(spec).expanduser(), "")
    if path.suffix != ".py":
        raise InputError(f"--model must name the Python file that defines or imports your class, not {spec}")
    with _imported_file(path.resolve(), path.name):
        pass


def model_of_run(result: Result, folder: Path, given: Classifier | None) -> Classifier:
    """Returns the model of the run in `folder`, with the built-in defence that it had.

    That is `given`, if the user named one, and otherwise the model that the run records. A run may come from
    someone else, so Python code that it names is never run.
    """
    if given is not None:
        return _as_evaluated(given, result)
    source = result.settings["model"]["source"]
    if not isinstance(source, str):
        raise InputError("this run was made from Python and does not say where its model is; give --model")
    if python_source(source):
        raise InputError(
            f"this run's model is Python code; if you trust it, give --model={shlex.quote(source)}"
        )
    if source.startswith(HUB_PREFIX):
        return _as_evaluated(load_model(source), result)
    problems = []
    for candidate in dict.fromkeys(_model_folders(source, folder)):
        try:
            verifier_for(result, model := _as_evaluated(load_model(candidate), result))
            return model
        except InputError as error:
            problems.append(str(error))
    problem = problems[0] if problems else f"this run's model, {source}, is not found from here"
    raise InputError(f"{problem}; give --model")


def _as_evaluated(model: Classifier, result: Result) -> Classifier:
    defence = result.settings["model"]["defence"]
    return defend(model, defence, result.eps[-1]) if defence and model.defence != defence else model


def _model_folders(source: str, run: Path) -> Iterator[Path]:
    """Yields the model folders that a recorded path may mean: from here, near the run, or in the demo."""
    typed, run = Path(os.path.expanduser(source)), run.absolute()  # noqa: PTH111 (Path raises for an unknown user)
    for start in (Path(), run, *run.parents, Path(__file__).parent):
        for candidate in (start / typed, start / typed.name):
            with contextlib.suppress(OSError):
                if (candidate / MANIFEST).is_file():
                    yield candidate.resolve()


def _call(path: Path, function: str) -> Any:
    with _imported_file(path, f"{path.name}:{function}") as module:
        if not callable(getattr(module, function, None)):
            raise InputError(f"{path.name} has no function {function!r}")
        return getattr(module, function)()


@contextlib.contextmanager
def _imported_file(path: Path, name: str) -> Iterator[ModuleType]:
    """Runs a user's file. An error in it, or in the block, becomes one line that says that `name` failed."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"jostle_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _enter(path.parent)
    try:
        # A training script may parse its arguments on import.
        with mock.patch.object(sys, "argv", [str(path)]):
            spec.loader.exec_module(module)
            yield module
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        raise InputError(f"{name} failed with {first_line(error)}") from error


def _enter(folder: Path) -> None:
    """Puts a user's folder on the import path, so that its file can import its neighbours.

    Modules of the same names that were imported from an earlier user's folder are forgotten first.
    """

    @functools.cache
    def holds(candidate: Path, name: str) -> bool:
        return (candidate / f"{name}.py").is_file() or any((candidate / name).glob("*.py"))

    earlier = _entered - {folder}
    for name, module in list(sys.modules.items()) if earlier else ():
        top, known = name.partition(".")[0], getattr(module, "__dict__", {})
        if top == "jostle" or not holds(folder, top):
            continue
        homes = [known["__file__"]] if known.get("__file__") else list(known.get("__path__") or ())
        theirs = any(
            Path(home).is_relative_to(candidate / part)
            for home in homes
            for candidate in earlier
            for part in (top, f"{top}.py")
        )
        if theirs:
            del sys.modules[name]
    _entered.add(folder)
    sys.path.insert(0, str(folder))
