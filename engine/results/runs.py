"""What an evaluation may do with its output folder: return the run there, resume it, extend it or start."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jostle.engine.attacks.base import CUSTOM
from jostle.engine.errors import InputError
from jostle.engine.files import locked
from jostle.engine.results import store
from jostle.engine.results.places import MANIFEST, Place
from jostle.engine.results.progress import Keeper, State, read_state
from jostle.engine.results.result import Result
from jostle.engine.results.shelf import Shelf

Settings = dict[str, Any]
_REPORT = "report.html"
# A model's name and source, and the words of the command, have no bearing on the result.
_LABELS = re.compile(r"(model|surrogate|baseline)\.(name|source)|command")
_EFFORT = ("restarts", "budget")
_ADVICE = "choose another folder, or overwrite it"


@dataclasses.dataclass(frozen=True)
class Claim:
    """A folder that this process alone writes to. `keeper` is None if the run could not be resumed."""

    place: Place
    arrays: Path
    keeper: Keeper | None

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.arrays / "adversarial")

    def commit(self, result: Result) -> None:
        from jostle.engine.report import pages  # Matplotlib takes a second to import.

        store.commit(result, self.arrays)
        try:
            pages.refresh(result, self.place.folder)
        finally:
            if self.keeper is not None:
                self.keeper.finish()
            self.place.publish()


def differences(old: Settings, new: Settings) -> list[str]:
    """Names the settings that differ."""
    before, after = dict(_flatten(as_json(old))), dict(_flatten(as_json(new)))
    # Version 1 of the results has no digest of the gradient.
    before |= {name: after[name] for name in after.keys() - before.keys() if name.endswith(".gradient")}
    changed = [
        name for name in after | before if before.get(name) != after.get(name) and not _LABELS.fullmatch(name)
    ]
    # Where a whole group of settings is new or gone, its name says enough.
    return [name for name in changed if name.partition(".")[0] not in changed or "." not in name]


def finished_run(place: Place, settings: Settings) -> Result | None:
    """Returns the result in `place` if it has these settings."""
    if not (place.folder / MANIFEST).exists():
        return None
    result = store.load_result(place.folder)
    if differences(result.settings, settings):
        return None
    if obstacle := _incomparable(settings):
        raise InputError(f"{place.name} holds a run {obstacle}, which cannot be compared; {_ADVICE}")
    if not (place.folder / _REPORT).exists():
        from jostle.engine.report import pages

        # The run was stopped while it drew its report.
        with contextlib.suppress(OSError):
            pages.refresh(result, place.folder)
            place.publish(_REPORT)
    return result


@contextlib.contextmanager
def claim(
    place: Place, settings: Settings, overwrite: bool, built_in: bool, started: float
) -> Iterator[Claim]:
    """Takes a folder for a run, and refuses one that holds a run which this one does not continue.

    Progress is kept only if the attack is `built_in`, and the settings say all there is to say of the run.
    """
    with locked(place.folder, place.name):
        resumable = built_in and not _incomparable(settings)
        earlier = _earlier_progress(place, settings, overwrite, resumable)
        keeper = Keeper(place, settings, earlier, started) if resumable else None
        with store.arrays_folder(place.folder) as arrays:
            yield Claim(place, arrays, keeper)


def _earlier_progress(place: Place, settings: Settings, overwrite: bool, resumable: bool) -> State | None:
    try:
        earlier = read_state(place)
    except InputError:
        if not overwrite:
            raise
        earlier = None
    if earlier and overwrite and (earlier.finished or differences(earlier.settings, settings)):
        earlier = None
    if not overwrite and (place.folder / MANIFEST).exists():
        saved = store.load_result(place.folder).settings
        _require_extension(place, "a run", saved, settings)
        if (changed := differences(saved, settings)) and (earlier is None or not resumable):
            raise InputError(
                f"{place.name} holds a run that differs in {', '.join(changed)}, "
                f"with no saved progress to extend; {_ADVICE}"
            )
    if earlier is not None:
        _require_extension(place, "an unfinished run", earlier.settings, settings)
    return earlier


def _require_extension(place: Place, what: str, old: Settings, new: Settings) -> None:
    """Refuses anything but the same run, or one with more restarts, budget or epsilons."""
    new = as_json(new)
    radii = new["eps"] if set(old["eps"]) <= set(new["eps"]) else old["eps"]
    if changed := differences(old | {"eps": radii, "attack": _raised(old["attack"], new["attack"])}, new):
        raise InputError(f"{place.name} holds {what} that differs in {', '.join(changed)}; {_ADVICE}")


def _raised(old: Any, new: Any) -> Any:
    """Returns the attack `old`, with the effort of `new` wherever that is greater."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_raised, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old
    return {
        name: max(value, new.get(name) or value) if name in _EFFORT else _raised(value, new.get(name))
        for name, value in old.items()
    }


def _incomparable(settings: Settings) -> str | None:
    """Says what the settings cannot see into, so that an earlier run may have had something else there."""
    if CUSTOM in json.dumps(settings["attack"]):
        return "with a custom loss or step rule"
    models = filter(None, (settings[role] for role in ("model", "surrogate", "baseline")))
    return "of a model with host code" if any(model["host_code"] for model in models) else None


def as_json(settings: Settings) -> Settings:
    """Returns settings as a saved file gives them back, so that they can be compared with saved ones."""
    plain: Settings = json.loads(json.dumps(settings))
    return plain


def _flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
