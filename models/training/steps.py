"""The compiled steps of training. Each batch is split over the devices, and everything else is replicated."""

import dataclasses
import functools
import json
import pkgutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jostle.engine.api.perturb import perturb
from jostle.engine.core.random import kernel_key
from jostle.engine.threats import Ball
from jostle.models.networks.catalogue import FAMILIES
from jostle.models.store import StoredModel
from jostle.models.training import methods
from jostle.models.training.augment import augment
from jostle.models.training.recipe import VALIDATION_STEPS, Recipe
from jostle.models.training.tangents import Tangents

# PyTorch's default. With Flax's 0.99, the running statistics that the attack uses lag far behind the weights.
_NORM_MOMENTUM = 0.9
Arrays = dict[str, Array]


class State(NamedTuple):
    """The state of a training run.

    Attributes:
        params: The trained weights, by their dotted paths.
        statistics: The running statistics of BatchNorm, likewise.
        optimiser: The optimiser's state.
        update: The number of updates so far.
        loss: The sum of the losses of the current epoch's updates.
    """

    params: Arrays
    statistics: Arrays
    optimiser: optax.OptState
    update: Array
    loss: Array

    @property
    def weights(self) -> Arrays:
        return self.params | self.statistics


class Steps:
    """The compiled functions `start`, `update` and `validate` of one network and recipe.

    Runs that differ only in their seed or their data share them, and so compile once.
    """

    def __init__(self, blank: StoredModel, recipe: Recipe, updates: int, devices: int, alone: bool) -> None:
        self._blank, self._recipe, self._updates = blank, recipe, updates
        self._optimiser = recipe.build_optimiser(updates)
        self._module = nnx.eval_shape(lambda: self._build(jax.random.key(0)))
        self._module.set_attributes(nnx.BatchNorm, momentum=_NORM_MOMENTUM, raise_if_not_found=False)
        mesh = Mesh(np.array(jax.local_devices()[:devices]), ("batch",))
        replicated, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
        options: dict[str, Any] = {"out_shardings": replicated}
        if jax.default_backend() == "cpu":
            # If each core trains a network of its own, XLA's threads only slow things down.
            own = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_multi_thread_eigen": alone}
            options["compiler_options"] = own
        self.replicate = functools.partial(jax.device_put, device=replicated)
        self.start = jax.jit(self._start, **options)
        # The second and third arguments of both are the inputs and labels.
        shardings = (replicated, split, split, replicated, replicated)
        self.update = jax.jit(self._update, in_shardings=(*shardings, replicated), **options)
        self.validate = jax.jit(self._validate, in_shardings=shardings, **options)

    def _build(self, key: Array) -> nnx.Module:
        network = pkgutil.resolve_name(FAMILIES[self._blank.family])
        module: nnx.Module = network(**self._blank.config, rngs=nnx.Rngs(key))
        return module

    def _start(self, key_data: Array) -> State:
        module = self._build(kernel_key(key_data))
        params, statistics = map(by_path, nnx.state(module, nnx.Param, ...))
        return State(params, statistics, self._optimiser.init(params), jnp.int32(0), jnp.float32(0))

    def _network(self, weights: Arrays, training: bool) -> tuple[Any, methods.Network]:
        graph, state = nnx.split(self._module)
        state = nnx.map_state(lambda path, blank: blank.replace(weights[_dotted(path)]), state)
        module: Any = nnx.merge(graph, state, copy=True)
        module.train() if training else module.eval()
        return module, lambda x: module(self._blank.normalise(x))

    def _update(
        self, state: State, x: Array, y: Array, threat: Ball, tangents: Tangents | None, key_data: Array
    ) -> State:
        recipe, key = self._recipe, jax.random.fold_in(kernel_key(key_data), state.update)
        augment_key, attack_key = jax.random.split(key)
        eps = recipe.eps * jnp.minimum((state.update + 1) / max(recipe.ramp * self._updates, 1), 1)
        _, frozen = self._network(state.weights, training=False)
        x = augment(recipe.augment, augment_key, x)
        batch = methods.prepare(recipe, frozen, x, y, threat, eps, attack_key, tangents)

        def objective(params: Arrays) -> tuple[Array, Arrays]:
            module, network = self._network(params | state.statistics, training=True)
            loss = methods.loss(recipe, network, batch, y)
            return loss, by_path(nnx.state(module, nnx.Not(nnx.Param)))

        (loss, statistics), gradient = jax.value_and_grad(objective, has_aux=True)(state.params)
        change, optimiser = self._optimiser.update(gradient, state.optimiser, state.params)
        params = optax.apply_updates(state.params, change)
        return State(params, statistics, optimiser, state.update + 1, state.loss + loss)

    def _validate(self, weights: Arrays, x: Array, y: Array, threat: Ball, key_data: Array) -> Array:
        """Returns, with shape (examples, 2), whether each is correct when clean, and also under PGD."""
        _, network = self._network(weights, training=False)
        clean = jnp.argmax(network(x), axis=1) == y
        if self._recipe.method == "standard":
            return jnp.stack([clean, clean], axis=1)
        x_adv = perturb(network, x, y, threat, self._recipe.eps, kernel_key(key_data), steps=VALIDATION_STEPS)
        return jnp.stack([clean, clean & (jnp.argmax(network(x_adv), axis=1) == y)], axis=1)


def steps_for(blank: StoredModel, recipe: Recipe, updates: int, devices: int, alone: bool) -> Steps:
    """Returns the compiled steps for the network `blank`, a stored model without weights."""
    design = json.dumps([blank.family, blank.config, blank.mean, blank.std])
    return _cached(design, dataclasses.replace(recipe, seed=0), updates, devices, alone)


@functools.lru_cache(8)
def _cached(design: str, recipe: Recipe, updates: int, devices: int, alone: bool) -> Steps:
    family, config, mean, std = json.loads(design)
    return Steps(StoredModel(family, config, {}, tuple(mean), tuple(std)), recipe, updates, devices, alone)


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))


def by_path(state: Any) -> Arrays:
    """Returns the arrays of an NNX state by their dotted paths."""
    return {_dotted(path): leaf[...] for path, leaf in nnx.to_flat_state(state)}
