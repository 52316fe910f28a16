"""What an evaluation may do with its output folder: return the run there, resume it, extend it or start."""

import contextlib
import dataclasses
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jostle.engine.attacks.base import CUSTOM
from jostle.engine.classifier import Classifier
from jostle.engine.errors import EvaluationWarning, InputError
from jostle.engine.files import Outputs, locked
from jostle.engine.results import arrays, breaks, store
from jostle.engine.results.places import MANIFEST, PROGRESS, REPLACEMENT, STATE, Place
from jostle.engine.results.progress import Keeper, State, read_state
from jostle.engine.results.recheck import recheck
from jostle.engine.results.result import Result
from jostle.engine.results.shelf import Shelf
from jostle.engine.results.subjects import same_code
from jostle.engine.results.termination import unwinding_on_sigterm
from jostle.engine.search.crew import Meter
from jostle.engine.search.entries import Entry

Settings = dict[str, Any]
_REPORT = "report"
# A model's name and source, and the words of the command, have no bearing on the result. The versions say
# what made it, and not what it is of.
_LABELS = re.compile(r"(model|surrogate|baseline)\.(name|source)|command|versions\.\w+")
# Other versions of jostle or JAX may trace the same model into another program.
_TRACED = re.compile(r"(model|surrogate|baseline)\.(program|gradient)")
_EFFORT = ("restarts", "budget")
_ADVICE = "choose another folder, or overwrite it"


@dataclasses.dataclass(frozen=True)
class Claim:
    """A folder that this process alone writes to.

    Attributes:
        keeper: None if the run saves no progress.
        breaks: Those of the result that this run continues, not yet verified.
    """

    place: Place
    arrays: Path
    keeper: Keeper | None
    breaks: Iterable[Entry]

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.arrays / "adversarial")

    def commit(self, result: Result) -> None:
        from jostle.engine.report import pages  # It imports this module.

        require_room(self.place.folder)
        store.commit(result, self.arrays)
        try:
            pages.refresh(result, self.place.folder)
        finally:
            if self.keeper is not None:
                self.keeper.finish()
            self.place.publish()


def differences(old: Settings, new: Settings) -> list[str]:
    """Names the settings that differ, other than the versions."""
    before, after = dict(_flatten(as_json(old))), dict(_flatten(as_json(new)))
    # Version 1 of the results has no digest of the gradient.
    before |= {name: after[name] for name in after.keys() - before.keys() if name.endswith(".gradient")}
    changed = [
        name for name in after | before if before.get(name) != after.get(name) and not _LABELS.fullmatch(name)
    ]
    # Where a whole group of settings is new or gone, its name says enough.
    return [name for name in changed if name.partition(".")[0] not in changed or "." not in name]


def finished_run(place: Place, settings: Settings, built_in: bool) -> Result | None:
    """Returns the result in `place` if it has these settings, and this code made it."""
    if not (place.folder / MANIFEST).exists():
        return None
    with place.under_its_name():
        saved = store.read_content(place.folder)["settings"]
        if differences(saved, settings):
            return None
        _require_comparable(place, settings)
        if not _is_current(saved, settings, built_in):
            return None
        result = arrays.keep_for(*store.read(place.folder))
    if not (place.folder / f"{_REPORT}.html").exists():
        from jostle.engine.report import pages

        # The run was stopped while it drew its report.
        with contextlib.suppress(OSError):
            pages.refresh(result, place.folder)
            place.publish(_REPORT)
    return result


@contextlib.contextmanager
def claim(
    place: Place, settings: Settings, model: Classifier, overwrite: bool, built_in: bool, started: float
) -> Iterator[Claim]:
    """Takes a folder for a run, and refuses one that holds a run which this one does not continue.

    Progress is kept only if the attack is `built_in`, with no loss or step rule of the user's.
    """
    from jostle.engine.report import pages

    with unwinding_on_sigterm(), place.under_its_name(), locked(place.folder, place.name):
        require_room(place.folder)
        pages.require_room(place.folder)
        saved = None if overwrite else _continued_result(place, settings, model, built_in)
        name, earlier = (
            _progress_to_overwrite(place, settings)
            if overwrite
            else _progress(place, settings, saved, built_in)
        )
        keeper = None
        if name and built_in and not _has_custom_parts(settings):
            repeatable = not _incomparable(settings) and "subclass" not in settings["threat"]
            keeper = Keeper(
                place, name, settings, earlier or _nothing_but_cost(settings, saved), repeatable, started
            )
        with store.arrays_folder(place.folder) as subfolder:
            yield Claim(place, subfolder, keeper, breaks.entries(saved) if saved else ())


def require_room(folder: Path) -> None:
    """Refuses a folder in which a file of the user's has the name of one of a run's."""
    Outputs(folder, "result").require_room(MANIFEST)
    Outputs(folder, PROGRESS).require_room(STATE, REPLACEMENT)


def _continued_result(place: Place, settings: Settings, model: Classifier, built_in: bool) -> Result | None:
    """Returns the result in `place`, if there is one. This run must be the same, or extend it."""
    if not (place.folder / MANIFEST).exists():
        return None
    saved, _ = store.read(place.folder)
    changed = _beyond_extension(saved.settings, settings)
    if changed and not (_only_traced_anew(changed, saved.settings, settings) and not recheck(saved, model)):
        raise InputError(f"{place.name} holds a run that differs in {', '.join(changed)}; {_ADVICE}")
    _require_comparable(place, settings)
    if not _is_current(saved.settings, settings, built_in):
        warnings.warn(
            f"the attack code may have changed since the result in {place.name} was made, so the attack "
            "runs again; the breaks found then are verified and kept",
            EvaluationWarning,
            stacklevel=5,
        )
    return saved


def _progress(
    place: Place, settings: Settings, saved: Result | None, built_in: bool
) -> tuple[str | None, State | None]:
    """Returns the state file in which to save progress, if any, and the progress that this run continues."""
    earlier = read_state(place.folder)
    if earlier and _continues(earlier, settings):
        return STATE, earlier
    # An overwrite may have been stopped just after it saved its result.
    if saved and (later := _readable_state(place, REPLACEMENT)) and _continues(later, settings):
        return REPLACEMENT, later
    if saved and not _is_current(saved.settings, settings, built_in):
        # Everything is run again in any case, and another run's progress stays.
        return None if earlier else STATE, None
    if earlier:
        changed = ", ".join(_beyond_extension(earlier.settings, settings))
        raise InputError(f"{place.name} holds an unfinished run that differs in {changed}; {_ADVICE}")
    if saved and (extended := differences(saved.settings, settings)):
        raise InputError(
            f"{place.name} holds a run that differs in {', '.join(extended)}, "
            f"with no saved progress to extend; {_ADVICE}"
        )
    return STATE, None


def _progress_to_overwrite(place: Place, settings: Settings) -> tuple[str, State | None]:
    """Likewise. The same unfinished run resumes, and any other keeps its progress until this one is whole."""
    for name in (STATE, REPLACEMENT):
        earlier = _readable_state(place, name)
        if earlier and not earlier.finished and not differences(earlier.settings, settings):
            return name, earlier
    return REPLACEMENT if any((place.folder / name).exists() for name in (STATE, MANIFEST)) else STATE, None


def _readable_state(place: Place, name: str) -> State | None:
    with contextlib.suppress(InputError):
        return read_state(place.folder, name)
    return None


def _nothing_but_cost(settings: Settings, saved: Result | None) -> State:
    """The start of a run with no progress to continue. The breaks of `saved` come with what they cost."""
    if saved is None:
        return State(settings)
    spent = Meter(**{field.name: getattr(saved.cost, field.name) for field in dataclasses.fields(Meter)})
    return State(settings, spent=spent, seconds=saved.cost.seconds)


def _is_current(old: Settings, new: Settings, built_in: bool) -> bool:
    """Whether the code that made a run is known to be today's. A user's own class may have been edited."""
    return same_code(old, new) and built_in and "subclass" not in new["threat"]


def _continues(earlier: State, settings: Settings) -> bool:
    return _only_traced_anew(_beyond_extension(earlier.settings, settings), earlier.settings, settings)


def _only_traced_anew(changed: list[str], old: Settings, new: Settings) -> bool:
    """Whether a change of version can account for all that has `changed`."""
    return all(_TRACED.fullmatch(name) and not same_code(old, new) for name in changed)


def _beyond_extension(old: Settings, new: Settings) -> list[str]:
    """Names the settings that differ by more than added restarts, budget or epsilons."""
    new = as_json(new)
    radii = new["eps"] if set(old["eps"]) <= set(new["eps"]) else old["eps"]
    return differences(old | {"eps": radii, "attack": _raised(old["attack"], new["attack"])}, new)


def _raised(old: Any, new: Any) -> Any:
    """Returns the attack `old`, with the effort of `new` wherever that is greater."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_raised, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old
    raised = {name: _raised(value, new.get(name)) for name, value in old.items()}
    for name in _EFFORT:
        if all(isinstance(each.get(name), int | float) for each in (old, new)):
            raised[name] = max(old[name], new[name])
    return raised


def _incomparable(settings: Settings) -> str | None:
    """Says what the settings cannot see into, so that an earlier run may have had something else there."""
    if _has_custom_parts(settings):
        return "with a custom loss or step rule"
    models = filter(None, (settings[role] for role in ("model", "surrogate", "baseline")))
    return "of a model with host code" if any(model["host_code"] for model in models) else None


def _has_custom_parts(settings: Settings) -> bool:
    return CUSTOM in json.dumps(settings["attack"])


def _require_comparable(place: Place, settings: Settings) -> None:
    if obstacle := _incomparable(settings):
        raise InputError(f"{place.name} holds a run {obstacle}, which cannot be compared; {_ADVICE}")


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
