import dataclasses
import functools
import itertools
import json
import operator
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jostle
from jostle.engine.evaluation.recheck import recheck
from jostle.engine.results.intervals import clopper_pearson
from support import ROOT, affine, linear

CASE = linear()


def run(out, **changes):
    arguments = {"model": CASE.model, "x": CASE.x, "y": CASE.y, "threat": jostle.Linf(), "eps": [0.01, 0.03]}
    return jostle.evaluate(**{**arguments, "attack": jostle.PGD(5, 2), "out": out, **changes})


def with_threat(content, **changes):
    content["settings"]["threat"] |= changes
    return content


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "progress" not in path.parts and path.name != ".lock"
    }


@pytest.mark.parametrize(
    ("hits", "total", "interval"),
    [
        (50, 100, (0.3983, 0.6017)),
        (500, 1000, (0.4685, 0.5315)),
        (0, 1000, (0, 0.003682)),
        (1000, 1000, (0.996318, 1)),
    ],
)
def test_intervals(hits, total, interval):
    assert clopper_pearson(hits / total, total) == pytest.approx(interval, abs=5e-5)


def test_a_result_comes_back_whole_from_many_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("jostle.engine.core.array_store.CHUNK_BYTES", 300)
    changes = {
        "threat": jostle.L2((np.zeros(12), None), mask=np.arange(12) > 0),
        "eps": [0.1, 0.3],
        "target": (CASE.y + 1) % 4,
    }
    in_memory, saved = run(None, **changes), run(tmp_path, **changes)
    loaded = jostle.load_result(tmp_path)
    assert len(loaded.store.shards) > 2
    assert (loaded.cost, loaded.summary()) == (saved.cost, in_memory.summary())
    for eps in loaded.eps:
        np.testing.assert_array_equal(loaded.adversarial(eps), in_memory.adversarial(eps))
        np.testing.assert_array_equal(loaded.adversarial(eps, slice(5, 9)), in_memory.adversarial(eps)[5:9])
    assert recheck(loaded, CASE.model) == []


def test_version_1_still_opens():
    result = jostle.load_result(ROOT / "tests/stored/result_v1")
    case = linear(examples=8)
    assert result.robust(0.03).tolist() == case.robust(jostle.Linf(), 0.03).tolist()
    assert "broken" in result.status(0.03)
    assert recheck(result, case.model) == []


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"eps": 0.02}, "eps"),
        ({"model": jostle.Classifier(affine, (CASE.w * 2, CASE.params[1]))}, "model.weights"),
        ({"model": CASE.wrapped(lambda z: 2 * z)}, "model.program"),
        ({"x": CASE.x[::-1], "y": CASE.y[::-1]}, "data.fingerprint"),
        ({"threat": jostle.L2()}, "threat.norm"),
        ({"attack": jostle.PGD(5, 1)}, "attack.restarts"),
        ({"attack": jostle.PGD(6, 3)}, "attack.steps"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_different_run_is_refused_by_name(tmp_path, changes, named):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jostle.InputError, match=f"differs in {named};"):
        run(tmp_path, **changes)
    assert contents(tmp_path) == before


def test_the_same_run_is_returned_unless_it_cannot_be_compared(tmp_path):
    first = run(tmp_path / "a")
    with pytest.warns(jostle.EvaluationWarning, match="already holds"):
        assert run(tmp_path / "a").cost == first.cost
    run(tmp_path / "b", attack=jostle.PGD(1, 1, loss=lambda z, aux, y: -z[y]))
    with pytest.raises(jostle.InputError, match="custom loss"):
        run(tmp_path / "b", attack=jostle.PGD(1, 1, loss=lambda z, aux, y: z[y]))


def test_a_report_that_was_cut_short_is_never_stale_and_is_drawn_again(tmp_path, monkeypatch):
    run(tmp_path, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr("jostle.engine.report.markup.render", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, overwrite=True)
    assert not (tmp_path / "report.html").exists()
    with pytest.warns(jostle.EvaluationWarning, match="already holds"):
        run(tmp_path)
    assert "<html" in (tmp_path / "report.html").read_text()


def test_overwriting_replaces_the_run_and_nothing_else(tmp_path):
    run(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, eps=0.02, overwrite=True)
    assert jostle.load_result(tmp_path).eps == (0.02,)
    assert len(list(tmp_path.glob("arrays-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failed_overwrite_keeps_the_old_run(tmp_path, monkeypatch):
    run(tmp_path)
    before = contents(tmp_path)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("jostle.engine.storage.result_io.RESULT", Mock(write=full_disk))
    with pytest.raises(OSError, match="No space"):
        run(tmp_path, eps=0.02, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: {**content, "version": 99}, "version 99"),
        (lambda content: {**content, "arrays": {**content["arrays"], "folder": "../elsewhere"}}, "damaged"),
        (lambda content: {**content, "settings": None}, "damaged"),
        (lambda content: {**content, "arrays": {**content["arrays"], "sha256": None}}, "damaged"),
        (lambda content: with_threat(content, bounds=[]), "bounds is not a pair"),
        (lambda content: with_threat(content, norm="Patch", stride=0), "stride cannot be 0"),
        (lambda content: with_threat(content, norm="Lp"), "'Lp', is not one of jostle's"),
        (lambda content: [content], "does not describe"),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, damage, complaint):
    run(tmp_path)
    manifest = tmp_path / "result.json"
    manifest.write_text(json.dumps(damage(json.loads(manifest.read_text()))))
    with pytest.raises(jostle.InputError, match=complaint):
        jostle.load_result(tmp_path)


def fields_of(content, path=()):
    for name, value in content.items():
        yield (*path, name)
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict):
            yield from fields_of(inner, (*path, name, *[0] * (inner is not value)))


@pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
def test_every_missing_or_mistyped_field_is_named(tmp_path):
    run(tmp_path, baseline=CASE.model, attack=jostle.PGD(1, 1))
    manifest = tmp_path / "result.json"
    whole = manifest.read_text()
    # Earlier versions lack these. The summary's figures are for `verify`, and attacks have their own fields.
    optional = {"attack_code", "gradient", "inner_weights"}
    paths = [
        path for path in fields_of(json.loads(whole)) if path[-1] not in {*optional, "format", "version"}
    ]
    paths = [path for path in paths if path[0] != "summary" or len(path) == 1]
    paths = [path for path in paths if path[:2] != ("settings", "attack") or path[-1] in ("attack", "name")]
    assert len(paths) > 60
    for path, damage in itertools.product(paths, ("is missing", "cannot be")):
        content = json.loads(whole)
        parent = functools.reduce(operator.getitem, path[:-1], content)
        del parent[path[-1]]
        if damage == "cannot be":
            parent[path[-1]] = [None]
        manifest.write_text(json.dumps(content))
        with pytest.raises(jostle.InputError, match=rf"is damaged: \S*{path[-1]}(\[0\])? {damage}.*$"):
            jostle.load_result(tmp_path)


@pytest.mark.parametrize("name", ["examples", "clean/00000", "adversarial/00000"])
def test_an_edited_array_is_refused(name, tmp_path):
    run(tmp_path)
    path = next(tmp_path.glob(f"arrays-*/{name}.safetensors"))
    arrays = load_file(path)
    arrays["margin" if name == "examples" else "inputs"][0, 0] = 0.125
    save_file(arrays, path)
    for reopen in (jostle.load_result, run):
        with pytest.raises(jostle.InputError, match=f"{name}.safetensors does not match its checksum"):
            reopen(tmp_path)


@pytest.mark.parametrize(
    ("kind", "eps", "attack"),
    [
        (jostle.Linf, 0.03, jostle.PGD(5, 1)),
        (jostle.L0, 1, jostle.SparsePGD(5)),
        (jostle.Patch, 1, jostle.PatchPGD(5)),
        (jostle.Spatial, 0.3, "grid"),
        (jostle.UniversalPatch, 2, "grid"),
    ],
)
def test_a_subclass_of_a_threat_is_saved_as_its_kind(kind, eps, attack, tmp_path):
    case, given = linear(shape=(6, 6, 1), examples=8), {"content": np.ones((2, 2, 1))}
    threat = type("Mine", (kind,), {})(**given if kind is jostle.UniversalPatch else {})
    saved = jostle.evaluate(case.model, case.x, case.y, threat, eps, attack=attack, out=tmp_path)
    loaded = jostle.load_result(tmp_path)
    assert (type(loaded.threat), loaded.settings["threat"]["subclass"]) == (kind, "Mine")
    assert loaded.summary() == saved.summary()
    assert "broken" in loaded.status()
    assert recheck(loaded, case.model) == []


def test_a_subclass_with_another_norm_is_not_saved_as_its_base(tmp_path):
    own = type("L3", (jostle.L2,), {"order": 3})
    assert run(tmp_path, threat=own()).settings["threat"]["norm"] == "custom"
    assert type(jostle.load_result(tmp_path).threat) is own


def test_a_saved_universal_patch_remembers_its_training_images(tmp_path):
    case = linear(shape=(6, 6, 1), examples=8)
    patch = jostle.train_patch(case.model, case.x[:4], case.y[:4], 2, steps=2)
    jostle.evaluate(case.model, case.x[4:], case.y[4:], patch, attack="grid", out=tmp_path)
    with pytest.raises(jostle.InputError, match="trained on 4 of these"):
        jostle.evaluate(case.model, case.x, case.y, jostle.load_result(tmp_path).threat)


def test_a_truncated_shard_is_refused(tmp_path):
    run(tmp_path)
    shard = next(tmp_path.glob("*/adversarial/*"))
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(jostle.InputError, match="damaged"):
        jostle.load_result(tmp_path)


@pytest.mark.parametrize(
    ("forge", "complaint"),
    [(lambda x, x_adv: x, "does not fool"), (lambda x, x_adv: x + 2 * (x_adv - x), "outside the threat set")],
)
def test_recheck_catches_a_false_break(forge, complaint):
    result = run(None, eps=0.03)
    example = int(np.flatnonzero(result.status() == "broken")[0])
    result.store.put((example, 0), forge(CASE.x[example], result.adversarial()[example]))
    (problem,) = recheck(result, CASE.model)
    assert complaint in problem


def test_recheck_catches_inflated_accuracy_and_another_model():
    result = run(None, eps=0.03)
    inflated = dataclasses.replace(
        result, verdicts=dataclasses.replace(result.verdicts, robust_probability=np.ones((60, 1)))
    )
    assert "counted as robust" in recheck(inflated, CASE.model)[0]
    with pytest.raises(jostle.InputError, match="weights"):
        recheck(result, linear(seed=1).model)
