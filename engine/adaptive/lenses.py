"""The ways in which the search can look at one model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jostle.engine import programs
from jostle.engine.adaptive import surrogates
from jostle.engine.adaptive.bypass import bends_its_input, without_preprocessing
from jostle.engine.adaptive.suspects import find_suspects
from jostle.engine.adaptive.views import view
from jostle.engine.classifier import Classifier
from jostle.engine.errors import InputError

_BLUR, _BLUR_DRAWS = 0.5, 8


@dataclasses.dataclass(frozen=True)
class Lens:
    """Where a run gets its scores and gradients from.

    Attributes:
        name: What findings call it; empty for the model's own gradient.
        model: Gives the scores. Its predictions are the true model's.
        guide: Gives the gradient, if `model` does not.
        blur: The guide is asked at random points within this share of epsilon.
        heeds_refusal: Whether the loss also pushes for the input to be accepted.
    """

    name: str
    model: Classifier
    guide: Classifier | None = None
    blur: float = 0.0
    heeds_refusal: bool = True

    def draws(self, eot: int) -> int:
        """How many draws a gradient averages over, where a stochastic model gets `eot`."""
        if self.model.stochastic:
            return eot
        return _BLUR_DRAWS if self.blur or (self.guide and self.guide.stochastic) else 1

    def passes(self, draws: int, gradient: bool) -> tuple[int, int]:
        """The forward and backward passes of one query."""
        own = draws if self.model.stochastic else 1
        if not gradient or self.guide is None:
            return own, own * gradient
        guided = draws if self.blur or self.guide.stochastic else 1
        return own + guided, guided


@dataclasses.dataclass(frozen=True, eq=False)
class Lenses:
    """Makes the lenses of one model as they are asked for.

    Attributes:
        true: The model as it was given.
        model: The same, giving logits.
        sample: A few clean inputs.
        surrogate: Another model for the same task, giving logits.
        spare: Gives a model to take its place, if there is one, when lenses are being tried.
        whole: The model with its last steps, where `model` lacks some that can change a decision.
    """

    true: Classifier
    model: Classifier
    sample: np.ndarray
    surrogate: Classifier | None = None
    spare: Callable[[], Classifier | None] = lambda: None
    whole: Classifier | None = None

    @functools.cached_property
    def suspects(self) -> list[str]:
        """The kinds of operation in the model that are known to spoil gradients."""
        return find_suspects(self.model.trace(2, self._shape).program.jaxpr, 1 + self.abstains)

    @functools.cached_property
    def preprocesses(self) -> bool:
        """Whether something that is not linear comes before the network proper."""
        try:
            return bends_its_input(self.model, self.sample)
        except InputError:
            # The model does not run on one example, so it has no lens but its own gradient anyway.
            return False

    @property
    def last_steps(self) -> Lens | None:
        """Follows the gradient through last steps that can change a decision, if there are such."""
        usable = self.whole is not None and self.differentiable(self.whole)
        return Lens("the last steps", self.model, self.whole) if usable else None

    @property
    def abstains(self) -> bool:
        return self.true.trace(2, self._shape).outputs.refusal is not None

    @property
    def own(self) -> Lens:
        return Lens("", self.model)

    @property
    def default(self) -> Lens:
        """For attacks that do not choose: the surrogate's gradient if one was given, or the model's own."""
        return self.own if self.surrogate is None else Lens("transfer", self.model, self.surrogate)

    @property
    def textbook(self) -> Lens:
        """The outputs as they are, with no regard for refusal, and a gradient of zero if there is none."""
        model = self.true if self.differentiable(self.true) else _blind(self.true)
        return Lens("", model, heeds_refusal=not self.abstains)

    def adaptive(self) -> Iterator[Lens]:
        """Yields every lens that works on this model, the most promising first."""
        own = [self.own] if self.differentiable(self.model) else []
        if not self.suspects:
            yield from own
        softened = self.model.cached(
            "softened", lambda: view(self.model, lambda program, *given: surrogates.run(program, given))
        )
        usable = self.differentiable(softened)
        if usable:
            yield Lens("BPDA", softened)
        if self.suspects:
            yield from own
        if through := self.last_steps:
            yield through
        if usable and (bypassed := without_preprocessing(self.model, self.sample)):
            yield Lens("bypass", bypassed)
        if other := self.surrogate or self.spare():
            yield Lens("transfer", self.model, other)
        if own or usable:
            guide = softened if usable and (self.suspects or not own) else self.model
            yield Lens("smoothing", self.model, guide, _BLUR)
        else:
            yield Lens("", _blind(self.model))

    def differentiable(self, model: Classifier) -> bool:
        def test() -> bool:
            try:
                trace = model.trace(2, self._shape)
                wanted = 1 + self.abstains

                def total(*given: jax.Array) -> jax.Array:
                    return sum(map(jnp.sum, programs.run(trace.program, given)[:wanted]), jnp.zeros(()))

                jax.eval_shape(jax.grad(total), *trace.program.in_avals)
            except Exception:  # JAX has no one exception for a missing rule.
                return False
            return True

        return model.cached(("differentiable", self._shape), test)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.sample.shape[1:]


def _blind(model: Classifier) -> Classifier:
    return model.cached("blind", lambda: model.with_preprocessing(jax.lax.stop_gradient))
