"""The `Classifier`: the model under attack, as a pure function of a batch of inputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from jostle.engine.core import jax_compat, jaxprs
from jostle.engine.core.data import as_labels
from jostle.engine.core.errors import InputError, first_line, require_count
from jostle.engine.core.fingerprints import fingerprints_of
from jostle.engine.core.outputs import Outputs, as_outputs, as_refusal

T = TypeVar("T")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
# A model that computes more values than this for one example cannot store them all for a backward pass.
_MOST_VALUES = 2**28


class Resizing(NamedTuple):
    """How an image file is brought to a model's input shape: it is resized, and then centre-cropped.

    Attributes:
        crop_share: The fraction of the resized image's shorter side that the crop keeps, such as 224/256.
        interpolation: One of `INTERPOLATIONS`.
    """

    crop_share: float = 1.0
    interpolation: str = "bilinear"


@dataclasses.dataclass(frozen=True)
class Trace:
    """A model traced at one batch size.

    Attributes:
        program: Maps `(x, key data per example)` to the leaves of `Outputs`. The weights are its constants.
        outputs: The shapes and types of those outputs.
    """

    program: ClosedJaxpr
    outputs: Outputs

    @functools.cached_property
    def flat(self) -> ClosedJaxpr:
        """The program with no nested `jit`, and with no `jax.checkpoint` unless it is too large for that."""
        batch = self.outputs.logits.shape[0]
        is_small = sum(jaxprs.result_sizes(self.program.jaxpr)) < _MOST_VALUES * batch
        return jaxprs.flatten(self.program, jaxprs.without_checkpoints if is_small else jaxprs.bind)

    def unflatten(self, leaves: Sequence[Any]) -> Outputs:
        """Arranges the results of `program` as `Outputs`."""
        outputs: Outputs = jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)
        return outputs


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """A model to evaluate: a JAX function from a batch of inputs to logits, with its weights.

    Each evaluation reads the weights as they are when it starts. Compiled programs are kept on the classifier
    for as long as the weights do not change, so reuse the same object to avoid compiling again.

    Attributes:
        apply: `apply(params, x)`, or `apply(params, x, key)` if the model is stochastic. `x` is a float32
            batch, with images as NHWC. It returns logits of shape (examples, classes), or `(logits, aux)`
            where a custom loss reads `aux`, or a mapping or object with an entry `logits`. A single logit per
            example means two classes.
        params: The first argument of `apply`, usually the weights.
        stochastic: Whether `apply` takes a JAX key and draws random numbers from it.
        reject: For a model that may abstain: `reject(logits, aux)` gives one score per example, which is
            above 0, or true, where the model rejects the input. An adversarial example must then be both
            misclassified and accepted.
        labels_only: Whether the logits show only which class was predicted. `from_labels` sets it.
        input_shape: The shape of one example, if it is known.
        clean_accuracy: The accuracy that the model is known to reach, from 0 to 1. If the measured accuracy
            is very different, that is reported before the attack starts.
        resizing: How image files should be resized and cropped to `input_shape`, if that is known.
        name: The name of the model in results and reports.
        source: The folder, hub name or Python function from which the command line can load the model again.
        defence: The name of the built-in defence that was applied to the model from `source`, if any.
        refresh: For a model converted from a Flax or PyTorch module: a function that converts the module
            again if it has changed since, and otherwise returns None.
    """

    apply: Callable[..., Any]
    params: Any = dataclasses.field(default=None, repr=False)
    _: dataclasses.KW_ONLY
    stochastic: bool = False
    reject: Callable[[Array, Any], Any] | None = None
    labels_only: bool = False
    input_shape: tuple[int, ...] | None = None
    clean_accuracy: float | None = None
    resizing: Resizing | None = None
    name: str = "model"
    source: str | None = None
    defence: str | None = None
    refresh: "Callable[[], Classifier | None] | None" = dataclasses.field(default=None, repr=False)
    _cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_flax(cls, module: Any, variables: Any = None, **options: Any) -> "Classifier":
        """Wraps a Flax NNX module, or a Linen module with its variables, in inference mode.

        Args:
            module: The Flax module. It is not modified.
            variables: For Linen, what `module.init` returned. A bound module does not need them.
            **options: Any of the attributes `reject`, `input_shape`, `clean_accuracy` and `name`.
        """
        from jostle.engine.core import flax_modules  # Flax takes a second to import.

        apply, params = flax_modules.as_function(module, variables)
        refresh = flax_modules.refresher(module, lambda changed: cls.from_flax(changed, **options))
        return cls(apply, params, **{"name": type(module).__name__, "refresh": refresh, **options})

    @classmethod
    def from_labels(
        cls, predict: Callable[[Any], Any], classes: int, *, on_host: bool = True, **options: Any
    ) -> "Classifier":
        """Wraps a model that gives only predicted classes. The default attack is then `LabelOnly`.

        Args:
            predict: Takes a float32 batch, and returns a class number for each example.
            classes: The number of classes.
            on_host: Whether to call `predict` on NumPy arrays, so that it may be any Python code. Set it to
                False for a JAX function, which is then compiled.
            **options: Any of the attributes `input_shape`, `clean_accuracy` and `name`.
        """
        require_count("classes", classes, least=2)

        def checked(x: Any) -> np.ndarray:
            return as_labels("predictions", predict(np.asarray(x)), len(x), classes)

        def apply(_: None, x: Array) -> Array:
            shape = jax.ShapeDtypeStruct((len(x),), jnp.int32)
            labels = jax.pure_callback(checked, shape, x, vmap_method="sequential") if on_host else predict(x)
            chosen = jnp.reshape(labels, (len(x), 1)) == jnp.arange(classes)
            # A prediction that is not a class number gives NaN logits, so the example is inconclusive.
            return jnp.where(chosen.any(axis=1, keepdims=True), jnp.where(chosen, 1.0, -1.0), jnp.nan)

        return cls(apply, labels_only=True, **options)

    def __call__(self, x: Any, key: Array | None = None) -> Array:
        """Returns logits of shape (examples, classes), computed at the highest matmul precision.

        Args:
            x: A batch of floats, or of uint8 values, which are divided by 255.
            key: A JAX key, which only a stochastic model needs.
        """
        self._follow_source()
        if self.stochastic and key is None:
            raise InputError("a stochastic model needs a key")
        x = jnp.asarray(x / np.float32(255) if x.dtype == np.uint8 else x, jnp.float32)
        keys = None if key is None else jax.random.split(key, len(x))
        with jax.default_matmul_precision("highest"):
            logits: Array = self._forward(x, keys).logits
            return logits

    def with_preprocessing(self, function: Callable[..., Any], *, stochastic: bool = False) -> "Classifier":
        """Returns a classifier that applies `function` to its input and then runs this model.

        Args:
            function: `function(x)` on a batch, or `function(x, key)` if it is stochastic.
            stochastic: Whether `function` takes a JAX key.
        """

        def apply(params: Any, x: Array, *key: Array) -> Any:
            if not stochastic:
                return self.apply(params, function(x), *key)
            own, passed_on = jax.random.split(key[0])
            x = function(x, own)
            return self.apply(params, x, passed_on) if self.stochastic else self.apply(params, x)

        return self._wrapped(apply, stochastic)

    def with_outputs(self, function: Callable[[Outputs, Array], Outputs]) -> "Classifier":
        """Returns a classifier whose `Outputs` are `function(outputs, x)`, given this model's outputs."""

        def apply(params: Any, x: Array, *key: Array) -> Outputs:
            return function(self._outputs(params, x, *key), x)

        return dataclasses.replace(self._wrapped(apply), reject=None)

    def current(self) -> "Classifier":
        """Drops the compiled programs if the weights or the code have changed, and returns this classifier.

        A change is noticed in `params`, in anything that `apply` closes over, and in a converted module.
        """
        self._follow_source()
        present = dataclasses.replace(self)
        shapes = {key[2] for key in self._cache if isinstance(key, tuple) and key[0] == "trace"}
        with contextlib.suppress(InputError):
            if all(self._cache.get(("fingerprints", each)) == present.fingerprints(each) for each in shapes):
                return self
        self._cache.clear()
        self._cache.update(present._cache)
        return self

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Returns the value that is cached under `key`, and calls `build` to make it the first time."""
        if key not in self._cache:
            self._cache[key] = build()
        value: T = self._cache[key]
        return value

    def forget(self, *kinds: str) -> None:
        """Frees the cached values whose keys are tuples that start with one of `kinds`."""
        for key in [key for key in self._cache if isinstance(key, tuple) and key[0] in kinds]:
            del self._cache[key]

    def trace(self, batch: int, shape: tuple[int, ...], precision: str = "highest") -> Trace:
        """Returns the model traced on `batch` examples of `shape`, at this matmul precision."""

        def forward(x: Array, key_data: Array) -> Outputs:
            return self._forward(x, jax.random.wrap_key_data(key_data, impl="threefry2x32"))

        def build() -> Trace:
            x = jax.ShapeDtypeStruct((batch, *shape), jnp.float32)
            key_data = jax.ShapeDtypeStruct((batch, 2), jnp.uint32)
            try:
                with jax.default_matmul_precision(precision):
                    return Trace(*jax.make_jaxpr(forward, return_shape=True)(x, key_data))
            except InputError:
                raise
            except Exception as error:  # The model is the user's code, which can raise anything.
                raise InputError(
                    f"the model fails on examples of shape {shape} (images are NHWC), in a batch of {batch}: "
                    f"{first_line(error)}"
                ) from error

        return self.cached(("trace", batch, shape, precision), build)

    def calls_back(self, shape: tuple[int, ...]) -> bool:
        """Whether the model runs Python code on the host. The fingerprints do not cover such code."""
        found = jaxprs.equations(self.trace(2, shape).program.jaxpr)
        return any("callback" in equation.primitive.name for equation in found)

    def fingerprints(self, shape: tuple[int, ...]) -> dict[str, str]:
        """Returns digests of the weights and of the code, as traced on examples of `shape`."""
        return self.cached(("fingerprints", shape), lambda: fingerprints_of(self.trace(2, shape).program))

    def _follow_source(self) -> None:
        """Converts the Flax or PyTorch module again if it has changed."""
        # This may be called while another function is being traced.
        with jax_compat.outside_any_trace():
            changed = self.refresh and self.refresh()
        if changed:
            for name in ("apply", "params", "stochastic", "refresh"):
                object.__setattr__(self, name, getattr(changed, name))
            self._cache.clear()

    def _wrapped(self, apply: Callable[..., Any], stochastic: bool = False) -> "Classifier":
        """Returns a classifier whose `apply` calls this one's, and which is refreshed when this one is."""
        params = self.params

        def refresh() -> Classifier | None:
            self._follow_source()
            return None if self.params is params else self._wrapped(apply, stochastic)

        wrapped = dataclasses.replace(self, apply=apply, refresh=self.refresh and refresh)
        is_stochastic = self.stochastic or stochastic
        # The known accuracy and the source describe the model inside, not the wrapped one.
        return dataclasses.replace(wrapped, stochastic=is_stochastic, clean_accuracy=None, source=None)

    def _forward(self, x: Array, keys: Array | None) -> Outputs:
        if not self.stochastic:
            return self._outputs(self.params, x)
        # The model runs on one example at a time, so that its random numbers depend on the example's own key
        # and not on its position in the batch.
        outputs = jax.vmap(lambda one, key: self._outputs(self.params, one[None], key))(x, keys)
        squeezed: Outputs = jax.tree.map(lambda leaf: leaf[:, 0], outputs)
        return squeezed

    def _outputs(self, params: Any, x: Array, *key: Array) -> Outputs:
        outputs = as_outputs(self.apply(params, x, *key), len(x))
        if self.reject is None:
            return outputs
        return outputs._replace(refusal=as_refusal(self.reject(outputs.logits, outputs.aux), len(x)))
