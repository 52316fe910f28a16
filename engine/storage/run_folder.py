"""Decides what an evaluation does with its output folder, and saves its result there.

What the folder holds decides. The same run, finished by the same code, is returned. If it is unfinished, it
is resumed. If it has fewer restarts, a smaller budget or fewer epsilons, it is extended. If other attack code
made it, the attack runs again, and the saved breaks (verified adversarial examples) that still hold are kept.
Any other run is refused, unless it is to be overwritten.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core.array_store import ArrayStore
from jostle.engine.core.errors import EvaluationWarning, InputError
from jostle.engine.core.files import locked, require_lockable
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.results import settings as rules
from jostle.engine.results.result import Result
from jostle.engine.search.runner import PassCounts
from jostle.engine.storage import array_folder, breaks, result_io
from jostle.engine.storage.checkpoint import Checkpointer, State, read_state
from jostle.engine.storage.location import MANIFEST, PROGRESS, REPLACEMENT, STATE, locate
from jostle.engine.storage.schemas import PROGRESS_STATE
from jostle.engine.storage.termination import unwinding_on_sigterm


class RunFolder:
    """The output folder of one evaluation. Ask for its `finished_result`, or else run inside `writing`.

    Attributes:
        location: The folder or bucket.
        path: The local folder to work in.
        checkpointer: Saves the progress. None outside `writing`, or if this run saves none.
        breaks: Those of the saved result that this run continues. The search must verify them again.
    """

    def __init__(self, out: str | Path, settings: rules.Settings, built_in: bool) -> None:
        """`built_in` says whether the attack's class is jostle's own. Otherwise no progress is saved."""
        self.location = locate(out, progress=True)
        self.path, self._settings, self._built_in = self.location.folder, settings, built_in
        self.checkpointer: Checkpointer | None = None
        self.breaks: Iterable[Outcomes] = ()
        self._saved = False

    def saved_precision(self) -> str:
        """Returns the precision of the run that the folder holds, if it holds one that can be read."""
        with contextlib.suppress(InputError):
            if self.location.has_result:
                return str(result_io.read_settings(self.location)["precision"])
            return str(PROGRESS_STATE.read(self.path / STATE)["settings"]["precision"])
        return ""

    def finished_result(self) -> Result | None:
        """Returns the saved result if it has this run's settings, and today's code made it."""
        if not self.location.has_result:
            return None
        saved = result_io.read_settings(self.location)
        if rules.differences(saved, self._settings):
            return None
        self._require_comparable()
        return result_io.load(self.location) if self._is_current(saved) else None

    @contextlib.contextmanager
    def writing(self, verifies: Callable[[Result], bool], overwrite: bool, started: float) -> Iterator[None]:
        """Locks the folder for this run, and loads whatever earlier work the run continues.

        If the block calls `save`, everything in the folder is published when the block ends.

        Args:
            verifies: Whether a saved result holds for this run's model. It is asked only if the two differ
                in nothing but the traced program, which a new version of JAX can change.
            overwrite: Replace another run. Its result and progress stay until this run has finished.
            started: When the evaluation began, by `time.perf_counter`.

        Raises:
            InputError: If the folder holds a run that this one does not continue, or is in use.
        """
        with unwinding_on_sigterm(), self.location.named_in_errors(), locked(self.path):
            require_room(self.path)
            saved = self._result_to_continue(verifies) if self.location.has_result and not overwrite else None
            name, earlier = self._progress_to_overwrite() if overwrite else self._progress_to_continue(saved)
            if name and self._built_in and not rules.has_custom_parts(self._settings):
                earlier = earlier or self._empty_progress(saved)
                self.checkpointer = Checkpointer(self.location, name, self._settings, earlier, started)
            self.breaks = breaks.outcomes(saved) if saved else ()
            with array_folder.new(self.path) as self._arrays:
                try:
                    yield
                finally:
                    if self._saved:
                        if self.checkpointer is not None:
                            self.checkpointer.finish()
                        self.location.publish()

    def new_store(self) -> ArrayStore:
        """Returns the store in which the run keeps its adversarial inputs."""
        return ArrayStore(self._arrays / "adversarial")

    def save(self, result: Result) -> None:
        """Saves the result, which must use `new_store`, and replaces any earlier one."""
        require_room(self.path)
        result_io.save(result, self._arrays)
        self._saved = True

    def _result_to_continue(self, verifies: Callable[[Result], bool]) -> Result:
        """Returns the saved result. This run must be the same one, or an extension of it."""
        saved, _ = result_io.read(self.path)
        changed = rules.differences_beyond_extension(saved.settings, self._settings)
        if changed and not (self._continues(saved.settings) and verifies(saved)):
            rules.refuse_differences(changed, self.location.name, "a run")
        self._require_comparable()
        if not self._is_current(saved.settings):
            message = (
                f"the attack code may have changed since the result in {self.location.name} was made, so the "
                "attack runs again; the adversarial examples found then are verified and kept"
            )
            warnings.warn(message, EvaluationWarning, stacklevel=5)
        return saved

    def _progress_to_continue(self, saved: Result | None) -> tuple[str | None, State | None]:
        """Returns the state file to save progress in, if any, and the progress that this run continues."""
        earlier = read_state(self.path)
        if earlier and self._continues(earlier.settings):
            return STATE, earlier
        # An overwrite may have been stopped just after it saved its result.
        if saved and (later := self._undamaged_state(REPLACEMENT)) and self._continues(later.settings):
            return REPLACEMENT, later
        if saved and not self._is_current(saved.settings):
            # Everything is run again in any case. If another run's progress is here, it is left alone.
            return None if earlier else STATE, None
        if earlier:
            changed = rules.differences_beyond_extension(earlier.settings, self._settings)
            rules.refuse_differences(changed, self.location.name, "an unfinished run")
        if saved:
            changed = rules.differences(saved.settings, self._settings)
            rules.refuse_differences(changed, self.location.name, "a run with no progress to extend, and")
        return STATE, None

    def _progress_to_overwrite(self) -> tuple[str, State | None]:
        """The same when overwriting: this run still resumes if unfinished, and another run's files stay."""
        for name in (STATE, REPLACEMENT):
            earlier = self._undamaged_state(name)
            if earlier and not earlier.finished and not rules.differences(earlier.settings, self._settings):
                return name, earlier
        occupied = self.location.has_result or (self.path / STATE).exists()
        return REPLACEMENT if occupied else STATE, None

    def _undamaged_state(self, name: str) -> State | None:
        with contextlib.suppress(InputError):
            return read_state(self.path, name)
        return None

    def _empty_progress(self, saved: Result | None) -> State:
        """Returns progress with no attack runs. If the breaks of `saved` are kept, their cost counts too."""
        if saved is None:
            return State(self._settings)
        spent = {field.name: getattr(saved.cost, field.name) for field in dataclasses.fields(PassCounts)}
        return State(self._settings, spent=PassCounts(**spent), seconds=saved.cost.seconds)

    def _is_current(self, old: rules.Settings) -> bool:
        """Whether today's code is known to have made a run. A user's own class may have been edited."""
        return self._built_in and rules.can_reuse(old, self._settings)

    def _continues(self, old: rules.Settings) -> bool:
        """Whether this run is that one or extends it, apart from how another version traced the model."""
        changed = rules.differences_beyond_extension(old, self._settings)
        return rules.only_traced_anew(changed, old, self._settings)

    def _require_comparable(self) -> None:
        """Refuses to continue a result if equal settings would not show that it is the same run."""
        custom = rules.has_custom_parts(self._settings)
        if custom or rules.has_host_code(self._settings):
            cause = "with a custom loss or step rule" if custom else "of a model that calls Python"
            holds = f"{self.location.name} holds a run {cause}"
            raise InputError(f"{holds}, so jostle cannot tell if it is this one; {rules.OVERWRITE_ADVICE}")


def require_room(folder: Path) -> None:
    """Refuses a folder in which a user's file has a name that a run needs."""
    require_lockable(folder)
    OwnedFiles(folder, "result").require_room(MANIFEST)
    OwnedFiles(folder, PROGRESS).require_room(STATE, REPLACEMENT)
