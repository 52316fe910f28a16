"""Converts a threat and its criterion to and from what a saved result holds: JSON settings and arrays.

A user's own class is saved by name, and is found again among the classes that the running program has
defined. Opening a result never imports code, since the result may come from someone else.
"""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from jostle.engine.core.data import brief
from jostle.engine.core.errors import InputError
from jostle.engine.core.formats import check_fields, require
from jostle.engine.threats.base import Threat
from jostle.engine.threats.criteria import Criterion, Misclassification, Targeted
from jostle.engine.version import is_built_in

T = TypeVar("T")
_CUSTOM = "custom"
# The keys of a threat's settings, and the names of the arrays that a result saves beside the threat's.
_RESERVED = frozenset(
    "norm subclass targets lower upper labels ids status credit unbroken clean refused margin prediction "  # noqa: SIM905
    "distance doubt broken_by broken_after pose".split()
)
_BUILT_IN_PARAMETERS = {
    **dict.fromkeys(("stride", "angles", "translations"), range(1, 2**31)),
    **dict.fromkeys(("degrees", "pixels"), float),
}


def to_settings(threat: Threat, targets: np.ndarray | None) -> dict[str, Any]:
    """Returns JSON values that identify a threat on which `bind` was called. Arrays appear as digests."""
    own, criterion = type(threat), threat.criterion
    settings: dict[str, Any] = {"norm": _saved_as(own)}
    if not is_built_in(own):
        settings["subclass"] = own.__name__
    if not criterion.by_prediction:
        settings["criterion"] = {"name": type(criterion).__name__, "settings": _plain(criterion.parameters)}
    settings["bounds"] = threat.bounds and [brief(side) for side in threat.bounds]
    settings |= {"mask": brief(threat.mask), "targets": brief(targets), **_plain(threat.parameters)}
    if taken := _RESERVED.intersection([*threat.parameters, *threat.arrays]):
        raise InputError(
            f"a saved result has an entry {min(taken)!r} of its own; rename that field of {threat.name}"
        )
    arrays = {name: getattr(threat, name) for name in threat.arrays}
    return settings | {
        name: None if each is None else brief(np.asarray(each)) for name, each in arrays.items()
    }


def all_built_in(threat: Threat) -> bool:
    """Whether the classes of the threat and of its criterion are both jostle's own."""
    return is_built_in(type(threat)) and is_built_in(type(threat.criterion))


def is_custom(threat: Threat) -> bool:
    """Whether a user's class allows other inputs than any built-in threat does."""
    return _saved_as(type(threat)) == _CUSTOM


def without_overrides(threat: Threat) -> Threat:
    """Returns a threat that is not `is_custom` as the built-in class that its results are saved under."""
    values = {field.name: getattr(threat, field.name) for field in dataclasses.fields(threat)}
    return _nearest_built_in(type(threat))(**values)


def from_record(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Threat:
    """Rebuilds a threat from what `to_settings` and `Threat.to_arrays` returned for it.

    Raises:
        InputError: If it needs a class that the program has not defined.
    """
    custom = settings["norm"] == _CUSTOM
    kind = _find(Threat, settings["subclass" if custom else "norm"], built_in=not custom)
    known = {} if custom else _BUILT_IN_PARAMETERS
    expected = {name: known.get(name, object) for name in kind.parameter_names()}
    check_fields(settings, expected, "settings.threat")
    criterion: Criterion = Misclassification() if settings["targets"] is None else Targeted()
    if saved := settings.get("criterion"):
        arguments = {name: _with_tuples(value) for name, value in saved["settings"].items()}
        criterion = _find(Criterion, saved["name"], built_in=False)(**arguments)  # type: ignore[type-abstract]
    return kind(
        bounds=settings["bounds"] and (arrays["lower"], arrays["upper"]),
        mask=None if settings["mask"] is None else arrays["mask"],
        criterion=criterion,
        **{name: _with_tuples(settings[name]) for name in kind.parameter_names()},
        **kind.from_arrays(arrays),
    )


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Returns settings as JSON values. It refuses those that JSON cannot hold before any attack has run."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(name, each) for each in value]
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
            return value
        raise InputError(
            f"{name} is saved with the result, so it must be a finite number, text or a tuple of them; "
            "a threat may list an array in `arrays`"
        )

    return {name: plain(name, value) for name, value in values.items()}


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _nearest_built_in(own: type[Threat]) -> type[Threat]:
    return next(base for base in own.__mro__ if is_built_in(base))


def _saved_as(own: type[Threat]) -> str:
    """Names the built-in class that allows the same inputs as `own`, or returns "custom" if there is none.

    A result under a subclass that only changes how attacks search can thus be opened without that subclass.
    """

    def traits(kind: type[Threat]) -> list[Any]:
        return [kind.measure, getattr(kind, "order", None), [each.name for each in dataclasses.fields(kind)]]

    nearest = _nearest_built_in(own)
    return nearest.__name__ if traits(nearest) == traits(own) else _CUSTOM


def _find(base: type[T], name: str, built_in: bool) -> type[T]:
    """Returns the subclass with this name. Where a notebook has defined it twice, that is the later one."""
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    found = [each for each in classes if each.__name__ == name and is_built_in(each) == built_in]
    if found:
        return found[-1]
    require(not built_in, f"its threat, {name!r}, is not one of jostle's")
    raise InputError(
        f"this result was made with your class {name}; import the file that defines it first, or on the "
        "command line give a --model=file.py:function whose file imports it"
    )
