"""The sources of gradients that an attack can use on one model: its own, BPDA, a surrogate and others."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jostle.engine.core import jaxprs
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import InputError
from jostle.engine.gradients import auto_bpda
from jostle.engine.gradients.bypass import has_nonlinear_preprocessing, without_preprocessing
from jostle.engine.gradients.masking_ops import find_masking_ops

_SMOOTHING_RADIUS, _SMOOTHING_DRAWS = 0.5, 8


@dataclasses.dataclass(frozen=True)
class GradientSource:
    """Where an attack run gets its logits and its gradients from.

    Attributes:
        name: Added to the name of each run that uses this source. It is empty for the model's own gradient.
        model: Gives the logits. It always predicts the same classes as the original model.
        gradient_model: Gives the gradient, where `model` itself does not.
        smoothing_radius: If above 0, the gradient is averaged over random points within this fraction of
            epsilon.
        heeds_refusal: Whether, on a model that can abstain, the loss also pushes for the input to be
            accepted.
        description: How findings refer to this source.
    """

    name: str
    model: Classifier
    gradient_model: Classifier | None = None
    smoothing_radius: float = 0.0
    heeds_refusal: bool = True
    description: str = "the model's own gradient"

    def draws(self, eot: int) -> int:
        """Returns how many random draws a gradient is averaged over: `eot` for a stochastic model."""
        if self.model.stochastic:
            return eot
        return _SMOOTHING_DRAWS if self._has_random_gradient else 1

    def passes(self, draws: int, gradient: bool) -> tuple[int, int]:
        """Returns the numbers of forward and backward passes that one query costs."""
        own = draws if self.model.stochastic else 1
        if not gradient or self.gradient_model is None:
            return own, own if gradient else 0
        backward = draws if self._has_random_gradient else 1
        return own + backward, backward

    @property
    def _has_random_gradient(self) -> bool:
        return bool(self.smoothing_radius or (self.gradient_model and self.gradient_model.stochastic))


@dataclasses.dataclass(frozen=True, eq=False)
class GradientSources:
    """Builds the gradient sources of one model, each when it is first needed.

    Attributes:
        original: The model as the user gave it.
        model: The same model, without any last steps (such as a softmax) that hide its logits.
        sample: A few clean inputs.
        surrogate: Another model for the same task, for transfer attacks. It gives logits.
        fallback_surrogate: Returns a model, or None, for `adaptive` to use if there is no `surrogate`.
        with_last_steps: The model with its last steps, if those can change the prediction and `model` lacks
            them.
        refusal_unit: The typical size of the model's score for rejecting an input.
    """

    original: Classifier
    model: Classifier
    sample: np.ndarray
    surrogate: Classifier | None = None
    fallback_surrogate: Callable[[], Classifier | None] = lambda: None
    with_last_steps: Classifier | None = None
    refusal_unit: float = 1.0

    @functools.cached_property
    def masking_ops(self) -> list[str]:
        """The kinds of operation in the model that are known to mask gradients."""
        return find_masking_ops(self.model.trace(2, self._shape).program.jaxpr, 1 + self.abstains)

    @functools.cached_property
    def preprocesses(self) -> bool:
        """Whether non-linear preprocessing comes before the network itself."""
        try:
            return has_nonlinear_preprocessing(self.model, self.sample)
        except InputError:
            # The model fails on a batch of one, so only its own gradient can be used anyway.
            return False

    @property
    def last_steps(self) -> GradientSource | None:
        """The gradient through the model's last steps, if those can change its prediction."""
        if self.with_last_steps is None or not self.differentiable(self.with_last_steps):
            return None
        description = "the gradient through the last steps"
        return GradientSource("the last steps", self.model, self.with_last_steps, description=description)

    @property
    def abstains(self) -> bool:
        """Whether the model can reject an input."""
        return self.original.trace(2, self._shape).outputs.refusal is not None

    @property
    def own(self) -> GradientSource:
        """The model's own gradient, taken at its logits."""
        return GradientSource("", self.model)

    @property
    def default(self) -> GradientSource:
        """The source for non-adaptive attacks: the surrogate if one was given, or else the model's own."""
        return self.own if self.surrogate is None else GradientSource("transfer", self.model, self.surrogate)

    @property
    def textbook(self) -> GradientSource:
        """The source that other libraries use: the original outputs, with rejection ignored.

        The gradient is zero if the model cannot be differentiated.
        """
        model = self.original if self.differentiable(self.original) else _with_zero_gradient(self.original)
        return GradientSource("", model, heeds_refusal=not self.abstains)

    def adaptive(self) -> Iterator[GradientSource]:
        """Yields every source that works on this model, the most promising first."""
        own = [self.own] if self.differentiable(self.model) else []
        if not self.masking_ops:
            yield from own
        with_bpda = auto_bpda.with_automatic_bpda(self.model)
        usable = self.differentiable(with_bpda)
        if usable:
            yield GradientSource("BPDA", with_bpda, description="automatic BPDA")
        if self.masking_ops:
            yield from own
        if through := self.last_steps:
            yield through
        if usable and (bypassed := without_preprocessing(self.model, self.sample)):
            yield GradientSource("bypass", bypassed, description="BPDA over the whole preprocessing")
        if other := self.surrogate or self.fallback_surrogate():
            yield GradientSource("transfer", self.model, other, description="transfer from the surrogate")
        if own or usable:
            gradient_model = with_bpda if usable and (self.masking_ops or not own) else self.model
            yield GradientSource(
                "smoothing", self.model, gradient_model, _SMOOTHING_RADIUS, description="smoothed gradients"
            )
        else:
            yield GradientSource("", _with_zero_gradient(self.model))

    def differentiable(self, model: Classifier) -> bool:
        """Whether JAX can take the gradient of `model` in reverse mode."""

        def test() -> bool:
            try:
                program, outputs = model.trace(2, self._shape).program, 1 + self.abstains
                gradient = jax.grad(lambda *given: sum(map(jnp.sum, jaxprs.run(program, given)[:outputs])))
                jax.eval_shape(gradient, *program.in_avals)
            except Exception:  # JAX has no single exception for a missing derivative.
                return False
            return True

        return model.cached(("differentiable", self._shape), test)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.sample.shape[1:]


def _with_zero_gradient(model: Classifier) -> Classifier:
    return model.cached("blind", lambda: model.with_preprocessing(jax.lax.stop_gradient))
