import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jostle
from jostle.engine.core import jaxprs
from jostle.engine.evaluation.devices import about_fallback
from jostle.engine.gradients.masking_ops import find_masking_ops
from jostle.engine.optimise.precision import faster_on, first_faithful, frozen_at
from jostle.engine.search.runner import Runner
from jostle.engine.search.scheduler import Scheduler
from jostle.engine.verify.verifier import Verifier
from support import assert_breaks_hold


def cancelling(error):
    """Class 1 wins above 0.7. In bfloat16 the middle layer loses `error`, since 1001 rounds to 1000."""
    middle = np.array([[0, 5], [1000 + error, 1000], [-1000, -1000], [3.5 - error, 0]], np.float32)

    def apply(w, x):
        return (x @ jnp.array([[1.0, 0, 0, 0]]) + jnp.array([0.0, 1, 1, 1])) @ w @ jnp.eye(2) + 40

    return jostle.Classifier(apply, middle)


X, ATTACK = np.array([[0.55], [0.52]]), jostle.PGD(20, 3, step_size=0.01, random_start=False)


@pytest.fixture
def _unnoticed(monkeypatch):
    """As if bfloat16 had been right on the inputs on which it is compared with the model."""
    monkeypatch.setattr(Verifier, "agrees", lambda *_: True)


def test_a_model_that_bfloat16_changes_is_searched_as_given():
    result = jostle.evaluate(
        cancelling(1), X, [0, 0], jostle.Linf(), 0.17, attack=ATTACK, precision="bfloat16"
    )
    assert result.status().tolist() == ["broken", "survived"]
    assert [finding.check for finding in result.findings] == ["rewritten_model"]


@pytest.mark.usefixtures("_unnoticed")
def test_a_candidate_that_only_bfloat16_believes_cancels_no_work():
    model = cancelling(1)
    result = jostle.evaluate(model, X, [0, 0], jostle.Linf(), 0.17, attack=ATTACK, precision="bfloat16")
    assert result.status().tolist() == ["broken", "survived"]
    assert result.cost.rejected >= 10
    assert [finding.check for finding in result.findings] == ["rejected_breaks"]
    assert result.cost.backwards - result.cost.idle // 2 >= 3 * 21 + 16
    assert_breaks_hold(result, model, X, [0, 0])


@pytest.mark.usefixtures("_unnoticed")
def test_a_break_that_bfloat16_cannot_see_is_found_at_full_precision():
    model = cancelling(-1)
    rough = frozen_at(model, 1, (1,), "cpu", "bfloat16")
    assert rough.apply(rough.weights, jnp.array([[0.72]]), np.zeros((1, 2), np.uint32)).logits.argmax() == 0
    result = jostle.evaluate(model, X, [0, 0], jostle.Linf(), 0.17, attack=ATTACK, precision="bfloat16")
    assert result.status().tolist() == ["broken", "survived"]


@pytest.mark.usefixtures("_unnoticed")
def test_a_near_miss_is_finished_once_however_many_restarts_reach_it():
    def queries_of_the_finish(restarts):
        attack = dataclasses.replace(ATTACK, restarts=restarts)
        result = jostle.evaluate(
            cancelling(-1), X, [0, 0], jostle.Linf(), 0.17, attack=attack, precision="bfloat16"
        )
        assert result.breaks_by_attack()["float32 finish"] == 1
        return result.cost.backwards - result.cost.idle // 2 - 2 * restarts * 21

    assert 0 < queries_of_the_finish(50) == queries_of_the_finish(3) <= 6


def test_a_finish_does_not_make_a_dead_gradient_count_as_survival():
    attack = dataclasses.replace(ATTACK, loss=lambda logits, aux, y: -jnp.round(logits[y]))
    with pytest.warns(jostle.EvaluationWarning, match="every gradient was zero"):
        result = jostle.evaluate(
            cancelling(0), X, [0, 0], jostle.Linf(), 0.17, attack=attack, precision="bfloat16"
        )
    assert result.status().tolist() == ["inconclusive"] * 2


@pytest.mark.usefixtures("_unnoticed")
def test_runs_that_only_bfloat16_spoils_are_made_in_float32():
    """The root's argument is 1 in float32, and negative in bfloat16."""
    exact = cancelling(1.5)

    def apply(w, x):
        rounded = exact.apply(w, 0 * x)[:, :1] - 43.5
        return jnp.concatenate([0.7 * jnp.sqrt(1 + rounded), x], axis=1) @ jnp.eye(2)

    model = jostle.Classifier(apply, exact.params)
    rough = frozen_at(model, 1, (1,), "cpu", "bfloat16")
    assert np.isnan(rough.apply(rough.weights, jnp.array([[0.5]]), np.zeros((1, 2), np.uint32)).logits).any()
    result = jostle.evaluate(model, X, [0, 0], jostle.Linf(), 0.17, attack=ATTACK, precision="bfloat16")
    assert (result.status().tolist(), result.trusted) == (["broken", "survived"], True)


def test_attention_and_checkpointed_layers_get_bfloat16():
    attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))

    def apply(w, x):
        tokens = attention(jax.checkpoint(lambda x: x @ w @ w)(x @ w))[:, :, None]
        return jax.nn.dot_product_attention(tokens, tokens, tokens).mean((1, 2)) @ w

    model = jostle.Classifier(apply, np.eye(4, dtype=np.float32))
    assert find_masking_ops(model.trace(2, (3, 4)).program.jaxpr, 1) == []
    frozen = frozen_at(model, 2, (3, 4), "gpu", "bfloat16")
    program = jax.make_jaxpr(frozen.apply)(
        frozen.weights, np.ones((2, 3, 4), "f4"), np.zeros((2, 2), np.uint32)
    )
    matmuls = [each for each in jaxprs.equations(program.jaxpr) if each.primitive.name == "dot_general"]
    assert [str(each.invars[0].aval.dtype) for each in matmuls].count("float32") == 2 < len(matmuls)


@pytest.mark.parametrize(("error", "continues"), [(0, True), (1, False)])
def test_a_run_keeps_its_precision_on_other_hardware_if_the_model_allows_it(
    error, continues, tmp_path, monkeypatch
):
    monkeypatch.setattr("jostle.engine.report.pages.refresh", lambda *_: None)
    monkeypatch.setattr("jostle.engine.evaluation.problem.faster_on", lambda _: [])
    run = functools.partial(jostle.evaluate, cancelling(error), X, [0, 0], jostle.Linf(), 0.17, out=tmp_path)
    run(attack=ATTACK, precision="bfloat16")
    more = dataclasses.replace(ATTACK, restarts=4)
    with pytest.raises(jostle.InputError, match="differs in precision"):
        run(attack=more, precision="float32" if continues else "auto")
    if continues:
        assert run(attack=more).settings["precision"] == "bfloat16"


def test_the_first_and_last_layers_keep_full_precision():
    frozen = frozen_at(cancelling(1), 1, (1,), "tpu", "bfloat16")
    program = jax.make_jaxpr(frozen.apply)(frozen.weights, X[:1], np.zeros((1, 2), np.uint32))
    matmuls = [equation for equation in program.eqns if equation.primitive.name == "dot_general"]
    assert [(str(each.invars[0].aval.dtype), each.params["precision"]) for each in matmuls] == [
        ("float32", (jax.lax.Precision.HIGHEST,) * 2),
        ("bfloat16", None),
        ("float32", (jax.lax.Precision.HIGHEST,) * 2),
    ]


@pytest.mark.parametrize(("error", "chosen"), [(0, "bfloat16"), (1, "float32")])
def test_a_model_that_rounding_changes_is_searched_in_float32(error, chosen):
    assert first_faithful(cancelling(error), X.astype(np.float32), "gpu", ["bfloat16"]) == chosen


@pytest.mark.parametrize(
    ("device", "chosen"),
    [
        ({"platform": "cpu"}, "float32"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "10.0"}, "bfloat16"),
        ({"platform": "tpu"}, "bfloat16"),
    ],
)
def test_the_default_follows_the_hardware(device, chosen, monkeypatch):
    monkeypatch.setattr(
        "jostle.engine.evaluation.problem.faster_on", lambda _: faster_on(SimpleNamespace(**device))
    )
    result = jostle.evaluate(cancelling(0), X, [0, 0], jostle.Linf(), 0, attack=ATTACK)
    assert result.settings["precision"] == chosen


def test_an_unused_gpu_is_reported(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("jostle.engine.evaluation.devices.DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if jax.default_backend() != "cpu" or jax.config.jax_platforms == "cpu":
        pytest.skip("JAX has not fallen back to the CPU")
    with pytest.warns(jostle.EvaluationWarning, match="has an NVIDIA GPU, but JAX fell back to the CPU"):
        jostle.evaluate(cancelling(0), X, [0, 0], jostle.Linf(), 0, attack=ATTACK)


@pytest.mark.parametrize(("vendor", "warnings"), [("0x1ae0", 1), ("0x8086", 0)])
def test_an_unused_tpu_of_a_newer_kind_is_reported(vendor, warnings, tmp_path, monkeypatch):
    for name in ("vfio/3", "3/devices/0000:00:04.0/vendor"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{vendor}\n")
    for name in ("DEVICE_FILES", "IOMMU_GROUPS"):
        monkeypatch.setattr(f"jostle.engine.evaluation.devices.{name}", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(
        "jostle.engine.evaluation.devices.jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=None))
    )
    assert len(list(about_fallback("cpu"))) == warnings


def with_a_spoiled_example(examples):
    """A linear model whose gradient has a NaN on the first example, in any precision."""
    random = np.random.default_rng(0)
    w, x = random.normal(size=(8, 2)).astype(np.float32), random.uniform(0.1, 0.8, (examples, 8))
    x[0] = 0.95
    model = jostle.Classifier(lambda w, x: x @ w + 0 * jnp.sqrt(jnp.maximum(0.9 - x[:, :1], 0)), w)
    slope = w[:, 1] - w[:, 0]
    return model, x, (x @ w).argmax(axis=1), 0.03 * np.abs(slope).sum() - np.abs(x @ slope)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
def test_only_the_spoiled_run_is_repeated_and_a_resumed_run_repeats_none(monkeypatch, tmp_path):
    model, x, y, best = with_a_spoiled_example(40)
    made, run = [], Runner.run

    def counted(self, work, precision, ledger, positions):
        made.append((precision, len(ledger.wanted(positions.start).live)))
        return run(self, work, precision, ledger, positions)

    monkeypatch.setattr(Runner, "run", counted)
    call = functools.partial(jostle.evaluate, model, x, y, jostle.Linf(), 0.03, precision="bfloat16")
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            call(budget=0.01, out=tmp_path)
    assert made[:2] == [("bfloat16", 40), ("float32", 1)]
    made.clear()
    np.testing.assert_array_equal(call(budget=0.01, out=tmp_path).status() == "broken", best > 0)
    assert not any(runs for _, runs in made)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
def test_runs_of_an_abandoned_block_do_not_continue_in_the_next(monkeypatch, tmp_path):
    model, x, y, best = with_a_spoiled_example(40)
    monkeypatch.setattr("jostle.engine.search.layout.LEAST_CAPACITY", 1)
    # With a folder, every trip is reported. Short ones leave lanes running when that example is noticed.
    monkeypatch.setattr("jostle.engine.search.worker._TRIP_SECONDS", (1e-3, 1e-3))
    monkeypatch.setattr("jostle.engine.search.runner._TICK_SECONDS", 1e-3)
    options = {"attack": jostle.PGD(100, 6), "batch_size": 3, "out": tmp_path}
    result = jostle.evaluate(model, x, y, jostle.Linf(), 0.03, precision="bfloat16", **options)
    assert np.all(result.verdicts.margin[:, 0] <= best + 0.05)
    np.testing.assert_array_equal(result.status() == "broken", best > 0)
    assert not result.cost.rejected
