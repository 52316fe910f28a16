"""Small trainers for the models that ship with jostle."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jostle.engine.threats import Linf

Objective = Callable[[Any, Array, Array, Array, Array], Array]
"""The loss of a network on a batch `x, y` in [0, 1], given a key and the share of training that is done."""
_BATCH = 100
_LEARNING_RATE = 3e-3
_ATTACK_STEPS = 7
# A small network that meets the full radius from the start collapses to a constant answer.
_RAMP_SHARE = 0.3


def classifying(eps: float = 0.0, encode: Callable[[Array], Array] = lambda x: x) -> Objective:
    """Cross-entropy on encoded inputs, against Linf PGD (Madry et al., 2018) if `eps` is above 0."""
    threat = Linf()

    def objective(network: Any, x: Array, y: Array, key: Array, done: Array) -> Array:
        def loss(x: Array) -> Array:
            return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(network(encode(x)), y))

        if not eps:
            return loss(x)
        radius = eps * jnp.minimum(done / _RAMP_SHARE, 1)
        x_adv = threat.sample(key, x, radius)
        for _ in range(_ATTACK_STEPS):
            direction = threat.steepest(jax.lax.stop_gradient(jax.grad(loss)(x_adv)))
            x_adv = threat.project(x, x_adv + 2 * radius / _ATTACK_STEPS * direction, radius)
        return loss(x_adv)

    return objective


def denoising(sigma: float) -> Objective:
    """For a network that gives a logit per pixel: recover the image from Gaussian noise of up to `sigma`."""

    def objective(network: Any, x: Array, y: Array, key: Array, done: Array) -> Array:
        size_key, noise_key = jax.random.split(key)
        noise = (
            sigma * jax.random.uniform(size_key, (len(x), 1, 1, 1)) * jax.random.normal(noise_key, x.shape)
        )
        logits = network(jnp.clip(x + noise, 0, 1))
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits.reshape(x.shape), x))

    return objective


def train(
    module: nnx.Module,
    objective: Objective,
    x: np.ndarray,
    y: np.ndarray,
    *,
    epochs: int,
    seed: int = 0,
    report: Callable[[int, float], None] = lambda epoch, loss: None,
) -> dict[str, np.ndarray]:
    """Trains a copy of `module` on uint8 images, and returns the weights by their dotted paths."""
    graph, params = nnx.split(module)
    batch = min(_BATCH, len(x))
    steps = epochs * (len(x) // batch)
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps))

    @jax.jit
    def update(params: Any, state: Any, x: Array, y: Array, step: Array) -> tuple[Any, Any, Array]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        value, gradient = jax.value_and_grad(
            lambda params: objective(nnx.merge(graph, params), x / 255, y, key, step / steps)
        )(params)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    state, shuffler, step = optimiser.init(params), np.random.default_rng(seed), 0
    for epoch in range(epochs):
        losses = []
        for rows in shuffler.permutation(len(x))[: len(x) // batch * batch].reshape(-1, batch):
            params, state, value = update(params, state, x[rows], y[rows], step)
            losses.append(float(value))
            step += 1
        report(epoch, float(np.mean(losses)))
    return {".".join(map(str, path)): np.asarray(leaf[...]) for path, leaf in nnx.to_flat_state(params)}
