"""The part of an attack that runs on the device: the arithmetic for one example.

A `Kernel` never calls the model. Its `init` returns a state that holds the first query, and its `step` turns
the model's `Reply` into the next state. Both are pure functions, which the search compiles and maps over a
batch with `jax.vmap`. Each slot of that batch, called a lane, carries out one `Task`.

A kernel's own fields are compiled in, so they hold only what changes the structure of the program. Numbers
reach it as data, in `Task.knobs`, so that changing them compiles nothing.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jostle.engine.core import losses
from jostle.engine.core.losses import ClassPair
from jostle.engine.gradients.soft_gates import Softness
from jostle.engine.version import is_built_in

State = TypeVar("State")
Knobs = TypeVar("Knobs", bound=NamedTuple)
AnyThreat: TypeAlias = Any
"""A threat of one of the classes in `Attack.threats`. Each attack annotates the class that it needs."""
MAX_KNOBS = 10


class Task(NamedTuple):
    """The inputs of one run of a kernel on one example. They stay the same throughout the run.

    Attributes:
        x: The clean input, with the shape of one example.
        start: Where a run without a random start begins: `Item.start`, or else the clean input.
        goal: The classes whose margin decides whether the attack has succeeded.
        loss_classes: The classes that the loss should use: `goal`, narrowed to one target class if the run
            has a `Run.rank`.
        eps: The radius, in the units of the threat.
        key: A JAX key for the random start.
        scale: What to divide this example's logits by to bring them to a typical size. Losses with a
            temperature use it.
        queries: How many times the run may query the model.
        knobs: `Run.knobs`, as a float32 vector.
    """

    x: Array
    start: Array
    goal: ClassPair
    loss_classes: ClassPair
    eps: Array
    key: Array
    scale: Array
    queries: Array
    knobs: Array

    def unpack(self, layout: type[Knobs]) -> Knobs:
        """Returns the knobs as the named tuple that the attack filled in."""
        return layout(*self.knobs[: len(layout._fields)])


class Reply(NamedTuple):
    """The model's answer to the query `state.x`, averaged over draws if the model is stochastic.

    Attributes:
        logits: The logits, with shape (classes,).
        margin: The margin of `Task.goal`, which is positive if the query is adversarial.
        loss: The value of `Kernel.loss`, or minus infinity if that was NaN.
        gradient: The gradient of the loss with respect to the query, with any NaN replaced by zero. It is all
            zeros for a kernel that uses no gradient.
        number: How many queries of this run came before this one.
        key: A JAX key for whatever this step draws.
        clearance: How large the margin must be for the input to stay adversarial under other rounding.
    """

    logits: Array
    margin: Array
    loss: Array
    gradient: Array
    number: Array
    key: Array
    clearance: Array | float = 0.0


class Query(NamedTuple):
    """The state of a kernel that remembers nothing: the next input, and its pose under a `Posed` threat."""

    x: Array
    pose: Array | None = None


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC, Generic[State]):
    """The update rule of an attack, for one example.

    Its state is a named tuple whose field `x` is the next query. A subclass with fields of its own must be a
    frozen dataclass, because equal kernels share a compiled program.

    Attributes:
        uses_gradient: Whether replies include the gradient. Without it a query costs one forward pass.
        leaves_ball: Whether queries may lie beyond epsilon. The search then keeps the nearest adversarial
            query, instead of the one with the largest margin.
        needs_signal: Whether the kernel is guided by the model's answers. If so, a run in which the gradient
            was always zero, or the loss never changed, is no evidence of robustness.
    """

    uses_gradient: ClassVar[bool] = True
    leaves_ball: ClassVar[bool] = False
    needs_signal: ClassVar[bool] = True

    @abc.abstractmethod
    def init(self, threat: AnyThreat, task: Task, classes: int) -> State:
        """Returns the state that holds the first query."""

    @abc.abstractmethod
    def step(self, threat: AnyThreat, task: Task, state: State, reply: Reply) -> State:
        """Returns the state that holds the next query."""

    def loss(self, task: Task, state: State, number: Array, logits: Array, aux: Any) -> Array:
        """Returns the scalar to maximise at query `number`, counting from 0. By default, the margin."""
        return losses.margin(logits, task.loss_classes)

    @property
    def built_in(self) -> bool:
        """Whether all of its code is jostle's. Otherwise it is compiled again for each evaluation."""
        return is_built_in(type(self))

    @property
    def heeds_refusal(self) -> bool:
        """Whether, on a model that abstains, the logits given to `loss` also reward being accepted."""
        return True

    @property
    def has_soft_gates(self) -> bool:
        """Whether its gradients are taken through soft gates, which `softness` then describes."""
        return False

    def softness(self, task: Task, number: Array) -> Softness:
        """Returns how soft the gates are at query `number`."""
        raise NotImplementedError

    def gradient_only(self, state: State) -> Array:
        """Whether this query is made only for its gradient, and must not be kept as a candidate."""
        return jnp.zeros((), bool)

    def pose(self, state: State) -> Array | None:
        """Under a `Posed` threat, returns the pose that produced the query."""
        return None

    def finished(self, state: State) -> Array:
        """Whether to stop the run before it has used all of its queries."""
        return jnp.zeros((), bool)


class DecisionKernel(Kernel[State]):
    """A kernel that sees only the model's decision, and looks for the nearest adversarial input."""

    uses_gradient = False
    leaves_ball = True

    def loss(self, task: Task, state: State, number: Array, logits: Array, aux: Any) -> Array:
        """Returns 1 if the query is adversarial, and 0 if not. A run that sees no change is inconclusive."""
        return (losses.margin(logits, task.goal) > 0).astype(logits.dtype)


def cosine(progress: Array, first: float = 1.0, last: float = 0.0) -> Array:
    """A cosine schedule, which goes from `first` to `last` as `progress` goes from 0 to 1."""
    return last + (first - last) * ((1 + jnp.cos(jnp.pi * progress)) / 2)


def tree_where(condition: Array, chosen: State, otherwise: State) -> State:
    """Applies `jnp.where` with one condition to every leaf of two pytrees with the same structure."""
    tree: State = jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return tree
