"""A threat and a criterion that are each defined in one file outside the package."""

import dataclasses
import importlib
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jostle
from jostle.engine.evaluation.recheck import recheck
from jostle.engine.results.result import ExampleResults
from jostle.engine.storage.schemas import stored_name
from jostle.engine.threats import records
from support import ROOT, linear

OWN = Path(__file__).parent / "own"


@pytest.fixture
def own(monkeypatch):
    monkeypatch.syspath_prepend(OWN)
    return importlib.import_module("l4_ball").L4, importlib.import_module("confident").Confident


def exact_distances(case, lead, dual):
    """How far each example is from an input at which a wrong class leads by this much."""
    slopes = np.linalg.norm(case.w.T[case.y][:, None] - case.w.T[None], dual, axis=2)
    gaps = case.logits.max(axis=1, keepdims=True) - case.logits + lead
    return np.divide(gaps, slopes, out=np.full_like(gaps, np.inf), where=slopes > 0).min(axis=1)


def between(distances):
    """A radius in the widest gap among the middle distances."""
    middle = np.sort(distances)[20:40]
    return float(middle[np.diff(middle).argmax() :][:2].mean())


def test_they_are_evaluated_saved_reloaded_and_verified(own, tmp_path):
    (l4, confident), case = own, linear()
    distances = exact_distances(case, lead=0.3, dual=4 / 3)
    eps = between(distances)
    arguments = (case.model, case.x, case.y, l4(bounds=None), eps)
    result = jostle.evaluate(*arguments, criterion=confident(0.3), budget=0.05, out=tmp_path)
    np.testing.assert_array_equal(result.robust(), distances > eps)
    assert np.sum(exact_distances(case, lead=0, dual=4 / 3) > eps) < result.robust().sum()

    saved = jostle.load_result(tmp_path)
    assert (type(saved.threat), saved.threat.criterion) == (l4, confident(0.3))
    np.testing.assert_array_equal(saved.adversarial(), result.adversarial())
    assert recheck(saved, case.model) == []
    assert "criterion Confident(lead=0.3), L4 norm" in (tmp_path / "report.html").read_text()

    with pytest.raises(jostle.InputError, match=r"differs in threat\.criterion"):
        jostle.evaluate(*arguments, criterion=confident(0.4), budget=0.05, out=tmp_path)
    # The user's code may have been edited, so the saved figure is not simply returned.
    with pytest.warns(jostle.EvaluationWarning, match="runs again"):
        jostle.evaluate(*arguments, criterion=confident(0.3), budget=0.05, out=tmp_path)

    code = f"import jostle; jostle.load_result({str(tmp_path)!r})"
    elsewhere = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "made with your class L4; import the file that defines it" in elsewhere.stderr


MODEL_FILE = """
import sys
sys.path[:0] = {paths!r}
import confident, l4_ball
from support import linear
def build(): return linear().model
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "printed"),
    [("verify", "verified:"), ("report", "report.md"), ("compare", "criterion Confident(lead=0.1), L4 norm")],
)
def test_a_command_opens_the_run_once_the_model_file_has_imported_them(command, printed, own, tmp_path):
    (l4, confident), case = own, linear()
    arguments = (case.model, case.x, case.y, l4(), 0.05)
    result = jostle.evaluate(*arguments, criterion=confident(0.1), attack=jostle.PGD(5, 1), out=tmp_path)
    assert "broken" in result.status()
    (tmp_path / "net.py").write_text(MODEL_FILE.format(paths=[str(OWN), str(ROOT / "tests")]))
    # It takes a new process, since this one has the classes already.
    argv = [command, str(tmp_path)]
    code = (
        f"from jostle.experiments import cli; assert cli.main({argv}) == 2;"
        f"assert cli.main({[*argv, f'--model={tmp_path}/net.py:build']}) == 0"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "made with your class L4" in done.stderr
    assert printed in done.stdout


def test_each_setting_of_a_criterion_gets_its_own_program(own):
    (_, confident), case = own, linear()
    for lead in (0.1, 0.6):
        eps = between(distances := exact_distances(case, lead, dual=1))
        result = jostle.evaluate(
            case.model, case.x, case.y, jostle.Linf(None), eps, criterion=confident(lead), attack="pgd"
        )
        np.testing.assert_array_equal(result.robust(), distances > eps)


def test_the_verifier_alone_decides(own):
    class Overclaims(own[1]):
        def margin(self, logits, y):
            return super().margin(logits, y) + 100

    case = linear()
    with pytest.warns(jostle.EvaluationWarning, match="verified"):
        result = jostle.evaluate(
            case.model, case.x, case.y, jostle.Linf(), 0.01, criterion=Overclaims(50.0), attack="fgsm"
        )
    assert not np.any(result.status() == "broken")


def test_a_criterion_that_does_not_fit_the_call_is_refused(own):
    case = linear()
    arguments = (case.model, case.x, case.y, jostle.Linf(), 0.01)
    with pytest.raises(jostle.InputError, match="takes no target"):
        jostle.evaluate(*arguments, criterion=own[1](0.1), target=(case.y + 1) % 4)
    with pytest.raises(jostle.InputError, match="must be an instance"):
        jostle.evaluate(*arguments, criterion="top5")
    with pytest.raises(jostle.InputError, match="lead is saved with the result"):
        jostle.evaluate(*arguments, criterion=own[1]([0.1]))


def test_a_ball_of_the_users_is_not_certified(own):
    case = linear()
    with pytest.raises(jostle.InputError, match="not for L4"):
        jostle.certify(case.model, case.x, case.y, own[0](), 0.01)


def test_a_targeted_criterion_that_the_clean_input_meets_leaves_no_survivor():
    class NearlyTarget(jostle.Criterion):
        targeted = True

        def margin(self, logits, y):
            return logits[y] - logits.max() + 100

        def judge(self, logits, y):
            margin = logits[np.arange(len(y)), y] - logits.max(axis=1) + 100
            return margin > 0, margin

    case = linear()
    goal = {"target": (case.y + 1) % 4, "criterion": NearlyTarget()}
    with pytest.warns(jostle.EvaluationWarning, match="clean accuracy"):
        result = jostle.evaluate(case.model, case.x, case.y, jostle.Linf(), 0, **goal)
    assert not result.robust().any()


def test_every_setting_reaches_the_compiled_search(own):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted(own[1]):
        lead: float = 1.0

    @dataclasses.dataclass(frozen=True, eq=False)
    class Quiet(jostle.Linf):
        sizes: tuple = dataclasses.field(default=(1,), repr=False)

    again = jax.tree.map(lambda leaf: leaf, Quiet(sizes=(2, 3), criterion=Slotted(0.2)))
    assert (again.sizes, again.criterion.lead) == ((2, 3), 0.2)


def test_a_threat_cannot_take_the_name_of_any_saved_column():
    assert {stored_name(field.name) for field in dataclasses.fields(ExampleResults)} <= records._RESERVED


def test_what_could_not_be_saved_is_refused_before_the_attack(own):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Clashing(jostle.Linf):
        margin: float = 1.0

    case = linear()
    with pytest.raises(jostle.InputError, match="entry 'margin' of its own"):
        jostle.evaluate(case.model, case.x, case.y, Clashing(), 0.01)
    with pytest.raises(jostle.InputError, match="finite number"):
        jostle.evaluate(case.model, case.x, case.y, jostle.Linf(), 0.01, criterion=own[1](np.inf))


def test_a_reused_model_follows_a_value_that_the_criterion_reads_from_elsewhere(own):
    case, leads = linear(), [50.0]

    @dataclasses.dataclass(frozen=True)
    class Changing(jostle.Criterion):
        def margin(self, logits, y):
            return own[1](leads[0]).margin(logits, y)

        def judge(self, logits, y):
            return own[1](leads[0]).judge(logits, y)

    distances = exact_distances(case, lead=0, dual=1)
    arguments = (case.model, case.x, case.y, jostle.Linf(None), eps := between(distances))
    assert jostle.evaluate(*arguments, criterion=Changing(), attack="pgd").robust().all()
    leads[0] = 0.0
    robust = jostle.evaluate(*arguments, criterion=Changing(), attack="pgd").robust()
    np.testing.assert_array_equal(robust, distances > eps)


@dataclasses.dataclass(frozen=True, eq=False)
class Brightness(jostle.Posed):
    """Its grid has only the two extreme offsets."""

    def apply(self, x, pose):
        return x + pose[0]

    def grid_size(self, shape):
        return 2

    def grid_pose(self, shape, number, eps):
        return eps * (2 * number - 1) * np.float32([1, 0, 0])

    def random_pose(self, shape, key, eps):
        return eps * jax.random.uniform(key, minval=-1) * np.float32([1, 0, 0])

    def measure(self, x, x_adv, poses):
        offsets = (x_adv - x).reshape(len(x), -1)
        return np.where(np.abs(offsets - poses[:, :1]).max(axis=1) < 1e-6, np.abs(poses[:, 0]), np.inf)


def test_the_default_attack_finds_a_pose_between_those_of_the_grid():
    # The model is wrong where the mean brightness is from 0.59 to 0.61.
    model = jostle.Classifier(lambda _, x: (abs(x.mean(axis=(1, 2, 3)) - 0.6) - 0.01)[:, None] * np.eye(2)[0])
    x, y = np.float32([0.5, 0.7, 0.3])[:, None, None, None] * np.ones((1, 8, 8, 1)), [0, 0, 0]
    assert jostle.evaluate(model, x, y, Brightness(), 0.2, attack="grid").robust().all()
    assert jostle.evaluate(model, x, y, Brightness(), 0.2).robust().tolist() == [False, False, True]
