"""Files that earlier commits wrote. `tests/stored/README.md` lists them."""

import functools
import json
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import jostle
from jostle.engine.evaluation.recheck import recheck
from jostle.engine.storage import checkpoint, result_io
from jostle.engine.version import ATTACK_CODE
from jostle.experiments import cli
from jostle.experiments.commands import profile, tart
from jostle.experiments.protocol import scoring
from jostle.models.training import architectures, trainer
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
STORED, COMMITS, EPS = ROOT / "tests/stored", ("1618a50", "a931259"), [0.02, 0.05]
DATA = dict(np.load(STORED / "a931259/data.npz"))
PGD = jostle.PGD(5, 2)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    for commit in COMMITS:
        shutil.copytree(STORED / commit, tmp_path / commit)
    monkeypatch.chdir(tmp_path / "a931259")


@functools.cache
def model(noisy=False):
    plain = model() if noisy else jostle.load_model(STORED / "a931259/model")
    noise = lambda x, key: x + 0.01 * jax.random.normal(key, x.shape)  # noqa: E731
    return plain.with_preprocessing(noise, stochastic=True) if noisy else plain


def run(out, attack=PGD, **changes):
    arguments = {"model": model(), "x": DATA["x"], "y": DATA["y"], "threat": jostle.Linf(), "eps": EPS}
    return jostle.evaluate(**arguments | changes, attack=attack, out=out)


def edit(path, **changes):
    arrays = load_file(path := next(Path().glob(path)))
    save_file(arrays | {name: change(arrays[name]) for name, change in changes.items()}, path)


@pytest.mark.parametrize("commit", COMMITS)
def test_models_give_the_logits_that_they_gave(commit):
    for name, expected in (("model", DATA["logits"]), ("graph", np.load(f"../{commit}/graph/logits.npy"))):
        assert_allclose(jostle.load_model(f"../{commit}/{name}")(DATA["x"]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "folder", ["../1618a50/run", "run", "patch", "spatial", "universal_patch", "profile/model/l2"]
)
def test_results_open_verify_and_report(folder):
    assert cli.main(["verify", folder, "--model=model"]) == 0
    assert cli.main(["report", folder]) == 0
    figure = json.loads(Path(folder, "result.json").read_text())["summary"]["robust"][-1]["success_rate"]
    assert f"{figure:.2%}" in Path(folder, "report.md").read_text()


def test_a_stochastic_result_opens_and_verifies():
    result = jostle.load_result("stochastic")
    assert recheck(result, model(noisy=True)) == []
    assert result_io.summary_holds(Path("stochastic"), result)


def test_fields_that_version_1_lacks_are_filled_in():
    cost = jostle.load_result(STORED / "result_v1").cost
    assert (cost.hosts, cost.stepping_seconds) == (1, 0)


@pytest.mark.parametrize("with_auto", [False, True])
def test_the_first_release_filed_a_list_with_auto_as_non_adaptive(with_auto):
    path = Path(shutil.copytree(STORED / "result_v1", "listed"), "result.json")
    content = json.loads(path.read_text())
    members = [{"name": "Auto" if with_auto else "Square"}, content["settings"]["attack"]]
    content["settings"]["attack"] = {"name": "Ensemble", "attacks": members}
    path.write_text(json.dumps(content))
    table, figures = jostle.load_result("listed").baselines, content["baselines"]["non_adaptive"]
    assert (table.adaptive, table.non_adaptive) == ((figures, None) if with_auto else (None, figures))


@pytest.mark.usefixtures("quick_saves")
def test_a_result_with_no_digest_of_the_gradient_is_continued():
    step = jax.custom_vjp(lambda x: x)
    step.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    run("custom", model=(custom := model().with_preprocessing(step)))
    shutil.rmtree("custom/progress")
    content = json.loads(Path("custom/result.json").read_text())
    del content["settings"]["model"]["gradient"], content["settings"]["versions"]["attack_code"]
    Path("custom/result.json").write_text(json.dumps(content | {"version": 1}))
    with pytest.warns(jostle.EvaluationWarning, match="runs again"):
        assert "gradient" in run("custom", model=custom).settings["model"]


def test_certificates_and_shift_open_and_stay_in_the_report():
    result, crown = run("run"), jostle.load_certificate("run/certificate-crown.safetensors")
    assert crown.certified(0.02).any()
    assert_array_equal(crown.undecided(result, 0.02), result.robust(0.02) & ~crown.certified(0.02))
    assert jostle.load_certificate("run/certificate-smoothing.safetensors").smoothed
    assert [each.source for each in jostle.load_shift("run").measurements] == ["mirrored"]
    page = Path("run/report.html").read_text()
    assert all(words in page for words in ("CROWN", "randomised smoothing", "mirrored", ATTACK_CODE))


@pytest.mark.usefixtures("quick_saves")
@pytest.mark.parametrize(
    ("folder", "changes"),
    [
        *((f"../{commit}/run", {}) for commit in COMMITS),
        *((f"../{commit}/unfinished", {"attack": "auto"}) for commit in COMMITS),
        ("stochastic", {"attack": jostle.PGD(5, 1), "eot": 2, "draws": 10}),
        ("spatial", {"attack": "grid", "threat": jostle.Spatial(degrees=5, pixels=0.3), "eps": 1}),
    ],
)
def test_runs_are_attacked_again_in_full_and_keep_their_breaks(folder, changes, started, monkeypatch):
    changes = changes | {"model": model(noisy=True) if folder == "stochastic" else model()}
    changes |= {"batch_size": 1, "precision": "float32"}
    fresh, expected = run(None, **changes), started.copy()
    again = shutil.copytree(folder, "again")
    started.clear()
    assert np.all(run(folder, **changes).verdicts.robust_probability <= fresh.verdicts.robust_probability)
    assert started == expected
    saved = jostle.load_result(folder)
    assert saved.settings["versions"]["attack_code"] == ATTACK_CODE
    assert recheck(saved, changes["model"]) == []

    # With no search at all, whatever is broken comes from the earlier files.
    monkeypatch.setattr("jostle.engine.search.scheduler.Scheduler._run_round", lambda *_: None)
    monkeypatch.setattr(jostle.Auto, "rounds", lambda *_: iter(()))
    if finished := Path(again, "result.json").exists():
        shutil.rmtree(Path(again, "progress"))
    earlier = jostle.load_result(again).verdicts.unbroken if finished else None
    kept = run(again, **changes)
    assert "broken" in kept.status(kept.eps[-1])
    assert recheck(kept, changes["model"]) == []
    assert not finished or np.all(kept.verdicts.unbroken <= earlier)


@pytest.mark.usefixtures("quick_saves")
def test_breaks_that_do_not_hold_are_not_kept():
    edit("run/progress/runs-*", inputs=np.zeros_like)
    edit("run/arrays-*/adversarial/*", inputs=np.zeros_like)
    # These are recorded as nearer than any break that the attack finds.
    edit("run/progress/runs-*", verdicts=lambda rows: rows * [0, 1, 1, 1, 1, 1, 1])
    result = run("run", jostle.PGD(5, 3))
    assert_array_equal(result.distances, run(None, jostle.PGD(5, 3)).distances)
    assert recheck(result, model()) == []


def test_a_zeroed_segment_is_refused():
    edit("run/progress/runs-*", runs=np.zeros_like, verdicts=np.zeros_like, inputs=np.zeros_like)
    with pytest.raises(jostle.InputError, match=r"is damaged: the arrays in progress/runs-.* do not fit"):
        checkpoint.read_state(Path("run"))


@pytest.mark.parametrize(
    ("folder", "changes", "complaint"),
    [
        ("run", {"credit": np.ones_like}, "credit does not follow from status"),
        ("run", {"credit": lambda credit: credit[:5]}, r"credit has shape \(5, 2\), not \(12, 2\)"),
        ("run", {"credit": lambda credit: credit * np.nan}, "credit holds a value"),
        ("run", {"status": lambda status: np.full_like(status, 9)}, "status holds 9"),
        ("run", {"status": lambda status: status / 2}, "status holds float64"),
        ("run", {"distance": lambda distance: distance + np.inf}, "status does not follow from distance"),
        ("run", {"broken_by": lambda by: by + 5}, "an attack that did not run"),
        ("run", {"labels": lambda labels: labels[:3]}, "labels has shape"),
        ("run", {"clean": np.ones_like}, "summary does not follow"),
        ("stochastic", {"credit": lambda credit: np.maximum(credit, 0.4)}, "summary does not follow"),
    ],
)
def test_edited_arrays_are_refused_without_checksums(folder, changes, complaint):
    edit(f"{folder}/arrays-*/examples.safetensors", **changes)
    with pytest.raises(jostle.InputError, match=f"is damaged: .*{complaint}"):
        jostle.load_result(folder)


def test_a_training_folder_is_scored_and_reported_with_no_more_training(monkeypatch):
    def summary(path, module):
        return module.FORMAT.read(Path(path))

    before = summary("tart/tart.json", tart)
    assert summary("profile/profile.json", profile)["cells"]
    assert {len(summary(path, scoring)["credit"]) for path in Path().glob("tart/**/scores/*")} == {8, 2000}
    design = lambda classes: ("convnet", {"stages": [], "widths": [4, classes]})  # noqa: E731
    monkeypatch.setitem(architectures.ARCHITECTURES, "mlp", design)
    monkeypatch.setattr(trainer._Run, "advance", None)
    assert cli.main([*shlex.split(before["command"])[1:], "--out=tart"]) == 0
    assert summary("tart/tart.json", tart)["runs"] == before["runs"]
    assert "PGD" in Path("tart/tart.md").read_text()
