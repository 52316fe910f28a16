"""Trains one patch for all examples (Brown et al., 2017), in expectation over where it is put."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine import losses, programs
from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.classifier import Classifier
from jostle.engine.errors import InputError, require_count
from jostle.engine.evaluate import prepare
from jostle.engine.keys import derive_key
from jostle.engine.search.generator import kernel_key
from jostle.engine.threats import Patch, UniversalPatch

_BATCH, _LEARNING_RATE = 32, 0.1


def train_patch(
    model: Classifier,
    x: Any,
    y: Any,
    side: int,
    *,
    target: int | None = None,
    stride: int | None = None,
    bounds: tuple[Any, Any] | None = (0.0, 1.0),
    steps: int = 500,
    seed: int = 0,
) -> UniversalPatch:
    """Returns a threat to evaluate on other examples than these.

    Each step pastes the patch at random positions of the grid into 32 random examples, and raises the mean
    log-probability of a wrong class, or of `target`.

    Args:
        model: The classifier.
        x: Images, as for `evaluate`.
        y: Labels.
        side: Of the patch, in pixels.
        target: The class that the patch should bring about. Leave its own examples out.
        stride: Of the grid of positions, as for `Patch`.
        bounds: The range of a pixel.
        steps: Of Adam.
        seed: Fixes every random draw.
    """
    import optax

    require_count("side", side)
    require_count("steps", steps)
    subject = prepare(
        model, x, y, Patch(bounds, stride=stride), side, Auto(), seed=seed, target=target
    ).subject
    data, shape, room = subject.data, subject.data.inputs.shape, subject.threat
    assert isinstance(room, Patch)
    assert room.bounds is not None
    lens = next(subject.lenses.adaptive())
    if not subject.lenses.differentiable(guide := lens.guide or lens.model) or model.labels_only:
        raise InputError("a universal patch is trained on gradients, which this model does not have")
    program, temperature = guide.trace(_BATCH, shape).program, np.nanstd(subject.clean.logits) / 2 or 1.0
    lower, upper = (np.broadcast_to(each, shape)[:side, :side] for each in room.bounds)
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps))

    def threat_with(shares: Any) -> UniversalPatch:
        return UniversalPatch(room.bounds, content=lower + shares * (upper - lower), stride=room.stride)

    def objective(shares: Array, weights: list[Any], x: Array, aim: losses.Aim, key_data: Array) -> Array:
        threat, keys = threat_with(shares), jax.random.split(kernel_key(key_data), (2, _BATCH))
        poses = jax.vmap(lambda key: threat.random_pose(shape, key, jnp.float32(side)))(keys[0])
        pasted = jax.vmap(threat.apply)(x, poses)
        logits = programs.run(program.replace(consts=weights), [pasted, jax.random.key_data(keys[1])])[0]
        return jnp.mean(jax.nn.softplus(-jax.vmap(losses.cross_entropy)(logits / temperature, aim)))

    @jax.jit
    def update(shares: Array, state: optax.OptState, *given: Any) -> tuple[Array, optax.OptState]:
        change, state = optimiser.update(jnp.nan_to_num(jax.grad(objective)(shares, *given)), state)
        return jnp.clip(shares + change, 0, 1), state

    random, weights = np.random.RandomState(derive_key(seed, "patch")), jax.device_put(list(program.consts))
    shares = jnp.asarray(random.uniform(0.25, 0.75, lower.shape), jnp.float32)
    state, anyone = optimiser.init(shares), np.full(_BATCH, -1, np.int32)
    for step in range(steps):
        rows = np.sort(random.randint(len(data), size=_BATCH))
        aim: Any = (anyone, data.labels[rows]) if data.targets is None else (data.targets[rows], anyone)
        given = (weights, data.inputs.read(rows), losses.Aim(*aim), derive_key(seed, "patch", step))
        shares, state = update(shares, state, *given)
    content = np.clip(threat_with(np.asarray(shares)).content, lower, upper)
    return dataclasses.replace(threat_with(0), content=content, seen=frozenset(data.inputs.digests()))
