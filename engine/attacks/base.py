"""The part of an attack that runs on the host: its settings, and the work that it asks for.

An `Attack` is the frozen configuration that users write. It yields rounds of work, which `work.py` describes.
A break is an adversarial example that the verifier has accepted. An example that has one is broken, and gets
no more runs at that epsilon.
"""

import abc
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from jostle.engine.attacks.kernel import AnyThreat, Kernel
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Restarts, Round, Run
from jostle.engine.core.errors import MAX_COUNT, InputError, require_count
from jostle.engine.core.findings import Finding
from jostle.engine.results.settings import CUSTOM
from jostle.engine.threats import Ball, Threat
from jostle.engine.version import is_built_in

MAX_TARGETS = 9
"""How many wrong classes are targeted one at a time, as in AutoAttack."""


class Summary(NamedTuple):
    """What an attack reports once its rounds are done. `Attack.rounds` may return one.

    Attributes:
        findings: What it noticed about the model, and how it responded.
        expected_further_breaks: For each epsilon, how many more examples it expects to break if it were given
            the same amount of work again.
    """

    findings: Sequence[Finding] = ()
    expected_further_breaks: np.ndarray | None = None


Rounds: TypeAlias = Generator[Round, None, Summary | None]
RoundsOnly: TypeAlias = Generator[Round, None, None]
"""A generator of rounds that returns no summary."""


@dataclasses.dataclass(frozen=True)
class Attack(abc.ABC):
    """The settings of an attack, and its plan of work.

    Subclass this, as a frozen dataclass, to plan later runs from the outcomes of earlier ones. Subclass
    `RestartAttack` to give every example the same runs.

    Attributes:
        threats: The classes of threat that the attack can run under.
    """

    threats: ClassVar[tuple[type[Threat], ...]] = (Ball,)

    @property
    def name(self) -> str:
        """The name under which results and reports list the attack."""
        return type(self).__name__

    @property
    def built_in(self) -> bool:
        """Whether its code is jostle's. A user's attack may have been edited, so it is never resumed."""
        return is_built_in(type(self))

    @property
    def adapts(self) -> bool:
        """Whether it detects masked gradients, and then tries other sources of gradients."""
        return False

    @abc.abstractmethod
    def rounds(self, search: SearchView, threat: AnyThreat) -> Rounds:
        """Yields the work, and may return a `Summary`. After each `yield`, `search` includes that round."""

    @abc.abstractmethod
    def expected_queries(self, search: SearchView, threat: AnyThreat) -> float:
        """Estimates, for the progress bar, the total queries of the examples that are still unbroken."""

    def check(self, search: SearchView, threat: AnyThreat) -> None:  # noqa: B027
        """Raises `InputError`, before any work is done, if the attack does not suit the model or threat."""

    def supports(self, threat: Threat) -> bool:
        """Whether the threat belongs to one of the classes in `threats`."""
        return isinstance(threat, self.threats)

    def require_threat(self, threat: Threat) -> None:
        """Raises `InputError` if the attack cannot run under this threat."""
        if not self.supports(threat):
            raise InputError(f"the attack {self.name} does not run under {threat.name}; use the attack auto")

    def with_budget(self, budget: float) -> "Attack":
        """Returns a copy with this `budget`, or the attack itself if it has no such setting."""
        return self

    def describe(self) -> dict[str, Any]:
        """Returns the settings as JSON values."""
        fields = {field.name: _describe(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {"name": self.name, **fields}


@dataclasses.dataclass(frozen=True)
class RestartAttack(Attack):
    """An attack that gives every unbroken example the same runs of one kernel, at every epsilon.

    A subclass has a `restarts` attribute and supplies `kernel`. It may list its own `runs`. Otherwise each
    restart makes one run for each of `run_ranks`, described by `run_name`, `run_queries` and `run_knobs`. By
    default these follow from the subclass's `steps` or `queries`, and its `targets` if it has any.
    """

    if TYPE_CHECKING:

        @property
        def restarts(self) -> int: ...

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("queries", 1), ("samples", 1), ("targets", 0)):
            if hasattr(self, name):
                require_count(name, getattr(self, name), least=least, most=MAX_COUNT // 4)
        require_count("restarts", self.restarts, most=2**40)

    @abc.abstractmethod
    def kernel(self, threat: AnyThreat) -> Kernel[Any]:
        """Returns the update rule to use under this threat."""

    def runs(self, search: SearchView, threat: AnyThreat) -> Iterator[Run]:
        """Yields the runs lazily, in the order to try them."""
        for restart in range(self.restarts):
            for rank in self.run_ranks(search, restart):
                yield Run(self.run_name, restart, self.run_queries, self.run_knobs(restart), rank)

    @property
    def run_name(self) -> str:
        """The `Run.name` of its runs."""
        return self.name

    @property
    def run_queries(self) -> int:
        """The `Run.queries` of its runs: one for the start and one for each of `steps`, or else `queries`."""
        settings: Any = self
        return int(settings.steps + 1 if hasattr(self, "steps") else settings.queries)

    def run_knobs(self, restart: int) -> Sequence[float]:
        """Returns the `Run.knobs` of a restart's runs."""
        return ()

    def run_ranks(self, search: SearchView, restart: int) -> Sequence[int]:
        """Returns the `Run.rank` of each of a restart's runs."""
        return target_ranks(search, getattr(self, "targets", 0))

    def queries_per_example(self, search: SearchView, threat: AnyThreat) -> int:
        """Returns the queries of all the runs, assuming that every restart costs as much as the first."""
        first = itertools.takewhile(lambda run: run.restart == 0, self.runs(search, threat))
        return self.restarts * sum(run.queries for run in first)

    def period(self, search: SearchView) -> int | None:
        """Returns after how many restarts the runs repeat, apart from their number, or None if unknown.

        The runs of the restarts before that number may differ from all later ones. With a period, restarts
        are counted on the device, which matters if they are very many and very cheap.
        """
        return 1 if self.built_in else None

    def work(self, search: SearchView, threat: AnyThreat, examples: np.ndarray, eps: np.ndarray) -> Restarts:
        """Returns all of the attack's runs on these pairs of example and epsilon."""
        runs, series = self.runs(search, threat), repr(self.describe() | {"restarts": None})
        return Restarts(examples, eps, runs, series, range(self.restarts), self.period(search))

    def radii(self, search: SearchView) -> Sequence[float]:
        """Returns the epsilons to run at."""
        return [eps for eps in search.eps if eps > 0]

    def round(self, search: SearchView, threat: AnyThreat) -> Round:
        """Returns all of the attack's work as one round."""
        radii, examples = np.array(self.radii(search), float), np.arange(len(search.data))
        pairs = (np.tile(examples, len(radii)), radii.repeat(len(examples)))
        return Round(self.kernel(threat), self.work(search, threat, *pairs))

    def rounds(self, search: SearchView, threat: AnyThreat) -> Rounds:
        yield self.round(search, threat)
        if self.restarts == 1:
            return None
        # Assume that doubling the restarts breaks the same share of the survivors as the last doubling did.
        found = search.breaks_by(first_restart=self.restarts / 2).get(self.name, 0)
        left = np.array([len(search.unbroken(eps)) for eps in search.eps])
        return Summary(expected_further_breaks=left * found / np.maximum(left + found, 1))

    def expected_queries(self, search: SearchView, threat: AnyThreat) -> float:
        unbroken = sum(len(search.unbroken(eps)) for eps in self.radii(search))
        return unbroken * self.queries_per_example(search, threat)


@dataclasses.dataclass(frozen=True)
class DistanceAttack(RestartAttack):
    """An attack that looks for each example's nearest break, so that one run serves every epsilon.

    Its kernel sets `leaves_ball`. It refuses a stochastic model.

    Attributes:
        minimal: Keep going on an example that is already broken at every epsilon, so that `Result.distances`
            and `Result.curve` hold the smallest distances that the attack can find.
    """

    minimal: bool = dataclasses.field(default=True, kw_only=True)

    @property
    def run_name(self) -> str:
        return f"{self.name} within eps" if self._minimal_turned_off else self.name

    def check(self, search: SearchView, threat: AnyThreat) -> None:
        if search.stochastic:
            cause = "looks for the decision boundary, which a stochastic model does not have"
            raise InputError(f"{self.name} {cause}; use the attack auto")

    def radii(self, search: SearchView) -> Sequence[float]:
        return [0.0] if self.minimal else super().radii(search)[:1]

    def describe(self) -> dict[str, Any]:
        # Saved results list `minimal` only where it was turned off, and must match to be resumed.
        settings = super().describe()
        if not self._minimal_turned_off:
            del settings["minimal"]
        return settings

    @property
    def _minimal_turned_off(self) -> bool:
        """Whether `minimal` is off in an attack that has it on by default."""
        return type(self).minimal and not self.minimal


def target_count(search: SearchView, most: int = MAX_TARGETS) -> int:
    """Returns how many wrong classes to target in turn, which is none if the user has set a target."""
    return 0 if search.targeted else min(search.unmasked_classes - 1, most)


def target_ranks(search: SearchView, most: int) -> Sequence[int]:
    """Returns the `Run.rank` of each wrong class to target in turn, or `[0]` if there are none."""
    return range(1, target_count(search, most) + 1) or [0]


def _describe(value: Any) -> Any:
    if isinstance(value, Attack):
        return value.describe()
    if type(value) is tuple:
        return [_describe(member) for member in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    return f"{CUSTOM} {getattr(value, '__qualname__', type(value).__name__)}"
