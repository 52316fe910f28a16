"""A threat as a saved result holds it. A user's subclass is saved as the built-in kind that it extends."""

from typing import Any

import numpy as np

from jostle.engine.results import fields
from jostle.engine.threats import THREATS, Threat, UniversalPatch

_KINDS = {kind.__name__: kind for kind in THREATS.values()}


def kind_of(threat: Threat) -> type[Threat] | None:
    """The nearest built-in class, unless the threat measures distance in another norm than that does."""
    kind = next((base for base in type(threat).__mro__ if base in _KINDS.values()), None)
    return kind if getattr(kind, "order", None) == getattr(threat, "order", None) else None


def names(threat: Threat) -> dict[str, str]:
    """What the settings call the threat."""
    own, kind = type(threat), kind_of(threat)
    return {"norm": (kind or own).__name__, **({} if kind is own else {"subclass": own.__name__})}


def columns(threat: Threat) -> dict[str, Any]:
    """The threat's arrays, or None for those that it lacks."""
    lower, upper = threat.bounds or (None, None)
    found = {"lower": lower, "upper": upper, "mask": threat.mask}
    if isinstance(threat, UniversalPatch):
        seen = np.array([np.frombuffer(digest, np.uint8) for digest in sorted(threat.seen)], np.uint8)
        found |= {"content": threat.content, "seen": seen}
    return found


def restore(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Threat:
    """Returns the threat that has these settings, and whose `columns` are among `arrays`."""
    fields.require(settings["norm"] in _KINDS, f"its threat, {settings['norm']!r}, is not one of jostle's")
    kind = _KINDS[settings["norm"]]
    expected = {name: fields.THREAT_SETTINGS.get(name, object) for name in kind.settings}
    fields.check(settings, expected, "settings.threat")
    given = {name: settings[name] for name in kind.settings}
    if kind is UniversalPatch:
        given |= {"content": arrays["content"], "seen": frozenset(map(bytes, arrays.get("seen", ())))}
    bounds = settings["bounds"] and (arrays["lower"], arrays["upper"])
    return kind(bounds, None if settings["mask"] is None else arrays["mask"], **given)
