import jax
import numpy as np
import pytest
from flax import nnx

import jostle
from jostle.engine.attacks.base import RestartAttack
from jostle.engine.attacks.kernel import MAX_KNOBS
from jostle.engine.attacks.noisy_pgd import NoisyPGDKernel
from jostle.engine.attacks.patch_pgd import PatchPGDKernel
from jostle.engine.attacks.rays import RaySKernel
from jostle.engine.attacks.registry import ATTACKS
from jostle.engine.core import jaxprs
from jostle.engine.gradients.soft_gates import measure_units
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.optimise.freeze import freeze
from jostle.engine.search.lanes import Controls, Stepper
from jostle.engine.search.layout import Layout
from jostle.engine.search.oracle import Oracle
from jostle.engine.search.pool import Counts, Pool, Queue
from jostle.engine.search.tasks import TaskTable
from jostle.models.networks.convnet import ConvNet

SHAPE, LANES = (8, 8, 3), 4
MODEL = jostle.Classifier.from_flax(ConvNet(SHAPE, [(4, 3, 1, 1, 2)], [6, 5], rngs=nnx.Rngs(0)))
WITH_A_KERNEL = {
    type(build().kernel(jostle.L2())): name
    for name, build in ATTACKS.items()
    if isinstance(build(), RestartAttack) and isinstance(jostle.L2(), build().threats)
}.values()
KERNELS = {"noisy": NoisyPGDKernel(), "rays": RaySKernel(), "patch-pgd": PatchPGDKernel()}


@pytest.mark.parametrize(
    ("name", "threat", "precision"),
    [(name, threat, "float32") for name in WITH_A_KERNEL for threat in (jostle.Linf(), jostle.L2())]
    + [(name, jostle.Linf(), "bfloat16") for name in ("pgd", "soft-pgd")]
    + [("pgd", jostle.Linf(), "float32"), ("smoothed", jostle.Linf(), "float32")]
    + [("noisy", jostle.L2(), "float32"), ("rays", jostle.Linf(), "float32")]
    + [(name, jostle.L0(), "float32") for name in ("sigma-zero", "sparse-pgd", "sparse-search")]
    + [(name, jostle.Patch(), "float32") for name in ("patch-pgd", "patch-search")]
    + [
        ("grid", each, "float32")
        for each in (jostle.Spatial(), jostle.UniversalPatch(content=np.ones((2, 2, 3))))
    ]
    + [(name, jostle.L1(), "float32") for name in ("apgd", "fab", "square")],
)
def test_kernels_lower_for_accelerators(name, threat, precision):
    frozen = freeze(MODEL.trace(LANES, SHAPE), platform="tpu", bfloat16=precision == "bfloat16")
    smoothed = name == "smoothed"
    oracle = Oracle(
        GradientSource(name, MODEL, MODEL if smoothed else None, smoothed / 2),
        frozen,
        frozen if smoothed else None,
    )
    kernel = KERNELS.get(name) or ATTACKS["pgd" if smoothed else name]().kernel(threat)
    layout = Layout(tuple(jax.devices()[:1]), 1, LANES, LANES)
    pool, threat = Pool(Stepper(kernel, oracle, 5, branches=False), layout), threat.bind(SHAPE)
    ints, floats = np.zeros(LANES, np.int32), np.zeros(LANES, np.float32)
    pairs, keys = np.zeros((LANES, 2), np.int32), np.zeros((LANES, 2), np.uint32)
    table = TaskTable(*[ints] * len(TaskTable._fields))._replace(
        **dict.fromkeys(("pairs", "runs", "period"), np.int32(1)),
        **dict.fromkeys(("eps", "scale", "keep_above"), floats),
        key=keys,
        name=keys,
        rivals=pairs,
        restart=pairs,
        knobs=np.zeros((LANES, MAX_KNOBS), np.float32),
    )
    inputs = np.zeros((LANES, *SHAPE), np.float32)
    controls = Controls(np.int32(1), np.float32(0), np.True_, np.False_, np.int32(1), np.float32(1))
    if kernel.has_soft_gates:
        controls = controls._replace(units=measure_units(MODEL, np.zeros((1, 2, *SHAPE), np.float32), 1, {}))
    queue = Queue(ints, ints, ints > 0, np.zeros(len(Counts._fields), np.int32))
    state = jax.eval_shape(pool.empty, threat, inputs, table)
    arguments = (oracle.weights, threat, controls, inputs, table, state, queue)
    exported = jax.export.export(pool.advance, platforms=["tpu", "cuda"])(*arguments)
    text = exported.mlir_module()
    assert exported.platforms == ("tpu", "cuda")
    assert "f64" not in text
    assert "python_" not in text
    assert ("bf16" in text) == (precision == "bfloat16")
    if name in ("pgd", "soft-pgd"):
        # An accelerator waits for the host at each of these. The two loops refill the lanes and step them.
        program = pool.advance.trace(*arguments).jaxpr.jaxpr
        names = [equation.primitive.name for equation in jaxprs.equations(program)]
        assert (names.count("while"), names.count("cond")) == (2, 0)
