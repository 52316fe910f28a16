"""Detects masked gradients, tries other sources of gradients, and says whether the result can be trusted.

Every schedule of the default attack uses this. The schedules differ only in the runs that gather the
evidence.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.base import RoundsOnly
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Round
from jostle.engine.core.findings import Finding, listed
from jostle.engine.gradients.sources import GradientSource


class MaskingCheck:
    """Collects the signs that a model hides its gradients, and what was done about them.

    Attributes:
        reasons: The signs seen so far, each as a clause for the report.
        best: The source of gradients that has done best. A schedule that compares sources updates it.
        adapted: Whether there has been a reason to try the other sources.
    """

    def __init__(self, search: SearchView, compares: bool = True) -> None:
        """A schedule that never `compares` sources runs in full with each, so it omits costly smoothing."""
        self._search, self._compares = search, compares
        sources = search.gradients.adaptive()
        self._untried = (source for source in sources if compares or not source.smoothing_radius)
        self.best = next(self._untried)
        self.reasons: list[str] = []
        self.adapted = False
        self._tried = [self.best]
        self._lost_to_reverse: str | None = None
        self._lost_to_square: str | None = None

    def inspect_model(self) -> None:
        """Notes the signs that show in the traced model, and so cost no pass to find."""
        gradients = self._search.gradients
        if gradients.masking_ops:
            self.note(f"the model contains {listed(gradients.masking_ops)}")
        elif not gradients.differentiable(gradients.model):
            self.note("the model cannot be differentiated")
        elif gradients.preprocesses:
            self.note("the model's preprocessing is not linear")
        if gradients.last_steps:
            self.note("the operations after the logits can change the prediction")
        if gradients.abstains:
            self.note("the model may abstain")
        if gradients.surrogate is not None:
            self.note("a surrogate was given")

    def note(self, reason: str) -> None:
        """Adds a reason to try the other sources, unless they have already been tried."""
        if not self.adapted:
            self.reasons.append(reason)

    def check_dead_gradients(self, had_gradient: np.ndarray) -> None:
        """Notes if many survivors have had only zero gradients. The array has one entry for each."""
        dead = np.sum(~had_gradient) / max(len(had_gradient), 1)
        if dead > config.DEAD_SHARE and not self.reasons:
            self.note(f"every gradient was zero for {dead:.0%} of the unbroken examples")

    def check_reversal(self, wins: float) -> None:
        """Judges the share of a sample on which steps along `best` did better than steps against it."""
        self._lost_to_reverse = None
        if wins < config.REVERSAL_WINS:
            self._lost_to_reverse = f"gradient ascent beat gradient descent on only {wins:.0%} of a sample"
            self.note(self._lost_to_reverse)

    def check_square(self, evidence: str, *, suspicious: bool, decisive: bool) -> None:
        """Notes how Square did against the gradients. A `decisive` win makes the result untrusted.

        Each call replaces the verdict of the one before.
        """
        self._lost_to_square = evidence if decisive else None
        if suspicious:
            self.note(evidence)

    def try_sources(
        self, trial: Callable[[GradientSource], Iterator[Round]], go_on: Callable[[], bool]
    ) -> RoundsOnly:
        """Runs `trial` with the first source and, if there is a reason, with each other while `go_on()`."""
        # The list grows as it is read, so that a later call reuses the sources that this one built.
        for source in self._tried:
            yield from trial(source)
            self.adapted = bool(self.reasons)
            if not (self.adapted and go_on()):
                return
            if source is self._tried[-1] and (following := next(self._untried, None)):
                self._tried.append(following)

    def findings(self, survivors: float) -> list[Finding]:
        """Reports what was done and why, and whether the result, with this share of survivors, is trusted."""
        found = []
        if self.adapted or self.best.name:
            message = f"{listed(self.reasons)}, so the attack {self._done()}"
            found.append(Finding("adaptation", "note", message))
        evidence = self._lost_to_reverse or self._lost_to_square
        if evidence and survivors > config.NEGLIGIBLE_SURVIVORS:
            found.append(no_reliable_gradient(evidence))
        return found

    def _done(self) -> str:
        """Says which sources were tried, as the end of a sentence."""
        if len(self._tried) == 1:
            return f"used {self.best.description}"
        tried = f"tried {listed([source.description for source in self._tried])}"
        if not self._compares:
            return tried
        if not self._search.had_gradient():
            return f"{tried}; all of them were zero, so only random starts and Square could find breaks"
        successful = [name for name, breaks in self._search.breaks_by().items() if breaks.any()]
        if successful and all("Square" in name for name in successful):
            return f"{tried}; none of them broke an example, but Square did"
        return f"{tried}; {self.best.description} did best"


def no_reliable_gradient(evidence: str) -> Finding:
    """Returns the finding that makes a result untrusted."""
    return Finding(
        "masked_gradient",
        "fail",
        f"the attack found no gradient that it can rely on: {evidence}",
        "give the defence a backward pass with jostle.bpda, pass a surrogate, or raise the budget",
    )
