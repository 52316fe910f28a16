import contextlib
import errno
import functools
import gc
import itertools
import shutil

import fsspec
import jax
import numpy as np
import pytest

import jostle
from jostle.engine.evaluation.recheck import recheck
from jostle.engine.storage import checkpoint
from jostle.experiments import cli
from support import bumpy

pytestmark = [
    pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning"),
    pytest.mark.usefixtures("quick_saves"),
]
MODEL, X, Y = bumpy()
NOISY = MODEL.with_preprocessing(lambda x, key: x + 0.01 * jax.random.normal(key, x.shape), stochastic=True)
PGD = jostle.PGD(4, 12)


def run(out=None, **changes):
    arguments = {"model": MODEL, "x": X, "y": Y, "threat": jostle.L2(), "eps": [0.06, 0.1], "attack": PGD}
    return jostle.evaluate(**{**arguments, "out": out, **changes})


def assert_same(result, expected):
    for name in ("status", "robust_probability", "distance", "margin", "inconclusive_from"):
        np.testing.assert_array_equal(getattr(result.verdicts, name), getattr(expected.verdicts, name), name)
    np.testing.assert_array_equal(result.adversarial(0.1), expected.adversarial(0.1))
    assert (result.summary(), result.findings) == (expected.summary(), expected.findings)


def stop_after(ticks):
    counter = itertools.count(1)

    def tick(_):
        if next(counter) == ticks:
            raise KeyboardInterrupt

    return tick


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"attack": "auto"},
        {"attack": [jostle.PGD(4, 60), jostle.PGD(4, 90, frontier=True)]},
        {
            "model": NOISY,
            "attack": jostle.PGD(4, 3),
            "eot": 2,
            "draws": 9,
            "x": X[:6],
            "y": Y[:6],
            "batch_size": 4,
        },
    ],
)
def test_a_run_killed_at_any_moment_resumes_to_the_same_result(changes, tmp_path, started):
    expected, copies = run(**changes), {}
    all_runs, started[:] = len(started), []

    def copy(_):
        # What is on the disk at a tick is what a kill would leave.
        if (quarter := 4 * len(started) // all_runs) not in copies:
            copies[quarter] = shutil.copytree(tmp_path / "whole", tmp_path / str(quarter))

    assert_same(run(tmp_path / "whole", progress=copy, **changes), expected)
    for folder in [*copies.values()]:
        started.clear()
        assert_same(run(folder, **changes), expected)
        assert len(list(folder.glob("arrays-*"))) == 1
    assert len(started) < all_runs


@pytest.mark.slow
def test_repeated_interrupts_lose_no_progress(tmp_path, monkeypatch, started):
    monkeypatch.setattr(checkpoint.Checkpointer, "due", False)

    def interrupt(_):
        if len(started) > 150:
            started.clear()
            raise KeyboardInterrupt

    results = []
    for _ in range(50):
        with contextlib.suppress(KeyboardInterrupt):
            results.append(run(tmp_path, attack="auto", progress=interrupt, overwrite=True, batch_size=8))
            break
        assert not (tmp_path / "result.json").exists()
    assert len(started) <= 150 < results[0].cost.backwards
    assert_same(results[0], run(attack="auto", batch_size=8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"attack": jostle.PGD(4, 40)}),
        ({}, {"eps": [0.03, 0.06, 0.1, 0.12]}),
        ({"attack": "auto", "budget": 0.1}, {"attack": "auto", "budget": 3}),
        ({"attack": [PGD, "fgsm"]}, {"attack": [jostle.PGD(4, 20), "fgsm"]}),
    ],
)
def test_an_extension_equals_a_new_run_and_repeats_no_work(first, second, tmp_path, started):
    before = run(tmp_path, batch_size=1, **first)
    made, started[:] = set(started), []
    extended = run(tmp_path, batch_size=1, **second)
    assert started
    assert not made.intersection(started)
    assert extended.cost.backwards > before.cost.backwards
    assert extended.cost.seconds > before.cost.seconds
    fresh = run(batch_size=1, **second)
    np.testing.assert_array_equal(extended.verdicts.status, fresh.verdicts.status)
    assert "eps" in second or extended.cost.backwards == fresh.cost.backwards
    assert recheck(jostle.load_result(tmp_path), MODEL) == recheck(before, MODEL) == []
    del before
    assert len(list(tmp_path.glob("arrays-*"))) == 1


def test_fmn_keeps_its_stored_settings_and_another_mode_is_another_run(tmp_path):
    result = run(tmp_path, attack=jostle.FMN(steps=5))
    assert result.settings["attack"] == {"name": "FMN", "steps": 5, "targets": 9}
    with pytest.raises(jostle.InputError, match=r"differs in attack\.minimal"):
        run(tmp_path, attack=jostle.FMN(steps=5, minimal=False))


def test_another_backward_rule_is_another_model(tmp_path):
    def with_slope(slope):
        step = jax.custom_vjp(lambda x: x)
        step.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
        return MODEL.with_preprocessing(step)

    run(tmp_path, model=with_slope(-1), eps=0)
    with pytest.raises(jostle.InputError, match=r"differs in model\.gradient;"):
        run(tmp_path, model=with_slope(1), eps=[0, 0.1])


def test_the_progress_of_code_that_may_change_is_not_kept(tmp_path):
    class Mine(jostle.PGD):
        pass

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", attack=[PGD, Mine()], progress=stop_after(2))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_extension_keeps_the_breaks_that_its_own_plan_misses(tmp_path, monkeypatch):
    monkeypatch.setattr(jostle.PGD, "radii", lambda _, state: state.eps[-1:])
    attack = PGD
    before, alone = run(tmp_path, eps=0.1, attack=attack), run(eps=[0.1, 0.3], attack=attack)
    assert alone.robust_accuracy(0.1) > before.robust_accuracy(0.1)
    assert not np.any(run(tmp_path, eps=[0.1, 0.3], attack=attack).robust(0.1) & ~before.robust(0.1))


def test_saved_progress_does_not_grow_with_restarts(tmp_path):
    def size(restarts):
        run(tmp_path / str(restarts), x=X[:1], y=Y[:1], eps=1e-4, attack=jostle.PGD(1, restarts))
        return sum(path.stat().st_size for path in tmp_path.glob(f"{restarts}/progress/*"))

    assert size(5000) < size(10) + 100


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"eps": 0.06}, "eps"),
        ({"model": MODEL.with_preprocessing(lambda x: x**2)}, "model.program"),
        ({"y": np.roll(Y, 1) * 0 + 1}, "data.fingerprint"),
        ({"threat": jostle.L2(None)}, "threat.bounds"),
    ],
)
def test_another_run_does_not_resume_an_unfinished_one(changes, named, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, progress=stop_after(1))
    with pytest.raises(jostle.InputError, match=f"an unfinished run that differs in {named};"):
        run(tmp_path, **changes)
    with pytest.raises(jostle.InputError, match="unfinished run, which the same command resumes"):
        jostle.load_result(tmp_path)


def test_damaged_or_missing_progress_is_named_and_the_result_is_kept(tmp_path):
    before, more = run(tmp_path), functools.partial(run, tmp_path, attack=jostle.PGD(4, 13))
    next(tmp_path.glob("progress/runs-*")).write_bytes(b"")
    with pytest.raises(jostle.InputError, match=r"progress saved in .* is damaged"):
        more()
    shutil.rmtree(tmp_path / "progress")
    with pytest.raises(
        jostle.InputError, match=r"no progress to extend, and that differs in attack\.restarts"
    ):
        more()
    assert_same(jostle.load_result(tmp_path), before)


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1, 2, 3])
def test_a_full_disk_damages_nothing(writes, tmp_path, monkeypatch):
    before, counter, attack = run(tmp_path, attack=jostle.PGD(4, 1)), itertools.count(), jostle.PGD(4, 200)

    def fill(_):
        if next(counter) == writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fill)
        with pytest.raises(OSError, match="No space"):
            run(tmp_path, attack=attack)
    assert_same(jostle.load_result(tmp_path), before)
    assert_same(run(tmp_path, attack=attack), run(attack=attack))


def test_a_second_writer_is_refused(tmp_path):
    def intrude(_):
        with pytest.raises(jostle.InputError, match="another process is writing"):
            run(tmp_path, overwrite=True)

    assert_same(run(tmp_path, progress=intrude), run())


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_extends_and_opens(tmp_path, started, capsys):
    url, bucket = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    with pytest.raises(KeyboardInterrupt):
        run(url, attack="auto", progress=stop_after(2))
    assert_same(run(url, attack="auto"), run(attack="auto"))
    bucket.pipe(f"{url}/notes.txt", b"mine")
    assert_same(run(url, attack="auto", budget=2), run(attack="auto", budget=2))
    assert recheck(jostle.load_result(url), MODEL) == []
    assert len(bucket.glob(f"{url}/arrays-*/examples.safetensors")) == 1
    assert cli.main(["report", url]) == 0
    assert bucket.exists(f"{url}/report.md")
    assert bucket.cat(f"{url}/notes.txt") == b"mine"


def test_of_two_writers_to_a_bucket_the_later_one_stands_whole(tmp_path):
    url, others = f"memory://{tmp_path.name}/run", []

    def intrude(_):
        others.append(others or run(url, seed=1, overwrite=True))

    with pytest.raises(jostle.InputError, match="another run has written"):
        run(url, progress=intrude)
    assert_same(jostle.load_result(url), others[0])
    assert run(url, seed=1, attack=jostle.PGD(4, 13)).cost.backwards > others[0].cost.backwards


@pytest.fixture
def change_code(monkeypatch):
    return lambda: monkeypatch.setattr("jostle.engine.evaluation.problem.ATTACK_CODE", "later")


def saved_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt_after(runs, started):
    def tick(_):
        if len(started) >= runs:
            raise KeyboardInterrupt

    return tick


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["nothing", "progress", "result.json"])
def test_other_code_repeats_every_run_and_keeps_every_break(
    missing, tmp_path, started, change_code, monkeypatch
):
    before = run(tmp_path, batch_size=1)
    if missing == "progress":
        shutil.rmtree(tmp_path / missing)
    (tmp_path / missing).unlink(missing_ok=True)
    # The later code is weaker, and its runs are among those that the earlier code made.
    change_code()
    monkeypatch.setattr(jostle.PGD, "radii", lambda _, state: state.eps[:1])
    started.clear()
    weaker, expected, started[:] = run(batch_size=1), started.copy(), []
    assert weaker.robust(0.1).sum() + np.sum(weaker.status(0.1) == "inconclusive") > before.robust(0.1).sum()
    after = run(tmp_path, batch_size=1)
    assert started == expected
    np.testing.assert_array_equal(after.status(0.1) == "broken", before.status(0.1) == "broken")
    assert after.cost.backwards == before.cost.backwards + weaker.cost.backwards
    assert recheck(jostle.load_result(tmp_path), MODEL) == []
    with pytest.warns(jostle.EvaluationWarning, match="already holds"):
        assert run(tmp_path).settings["versions"]["attack_code"] == "later"
    extended = run(tmp_path, attack=jostle.PGD(4, 13), batch_size=1)
    assert np.all(extended.distances <= after.distances)


@pytest.mark.slow
def test_a_run_after_other_code_resumes_its_own_work(tmp_path, started, change_code):
    before = run(tmp_path, attack="auto")
    change_code()
    total, started[:] = len(started), []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, attack="auto", progress=interrupt_after(total // 2, started))
    assert_same(jostle.load_result(tmp_path), before)
    started.clear()
    assert_same(run(tmp_path, attack="auto"), before)
    assert 0 < len(started) < total


def test_other_code_may_trace_the_model_differently_if_the_saved_result_verifies(tmp_path, change_code):
    before = run(tmp_path)
    change_code()
    with pytest.raises(jostle.InputError, match=r"differs in model\.program;"):
        run(tmp_path, model=MODEL.with_preprocessing(lambda x: x**2))
    after = run(tmp_path, model=MODEL.with_preprocessing(lambda x: x + 0))
    assert after.settings["model"]["program"] != before.settings["model"]["program"]
    np.testing.assert_array_equal(after.verdicts.status, before.verdicts.status)


def test_the_result_of_a_users_own_attack_is_attacked_again(tmp_path, started):
    class Mine(jostle.PGD):
        pass

    before, started[:] = run(tmp_path, attack=Mine(4, 2)), []
    assert_same(run(tmp_path, attack=Mine(4, 2)), before)
    assert started


@pytest.mark.parametrize("attack", [PGD, "auto"])
def test_a_saved_break_that_does_not_hold_is_searched_for_again(attack, tmp_path, monkeypatch):
    expected = run(tmp_path, attack=attack)
    (tmp_path / "result.json").unlink()
    read = checkpoint._read_inputs
    monkeypatch.setattr(checkpoint, "_read_inputs", lambda *where: [0 * x for x in read(*where)])
    result = run(tmp_path, attack=attack)
    np.testing.assert_array_equal(result.verdicts.status, expected.verdicts.status)
    assert recheck(result, MODEL) == []


@pytest.mark.parametrize("name", ["state", "runs-"])
def test_edited_progress_is_refused(name, tmp_path):
    run(tmp_path)
    path = next(tmp_path.glob(f"progress/{name}*"))
    content = path.read_bytes()
    path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    before = saved_files(tmp_path)
    with pytest.raises(jostle.InputError, match=f"is damaged: progress/{name}.* does not match its checksum"):
        run(tmp_path, attack=jostle.PGD(4, 13))
    assert saved_files(tmp_path) == before


@pytest.mark.slow
def test_the_breaks_of_a_model_with_host_code_outlast_an_error(tmp_path, started):
    failing_from = np.inf

    def serve(x):
        if len(started) >= failing_from:
            raise ConnectionError("HTTP 503")
        return np.asarray(x)

    def fetch(x):
        return jax.pure_callback(serve, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")

    changes = {"model": MODEL.with_preprocessing(fetch), "attack": jostle.RandomSearch(20), "batch_size": 4}
    expected, failing_from, started[:] = run(**changes), len(started), []
    with pytest.raises(Exception, match="HTTP 503"):
        run(tmp_path, **changes)
    failing_from = np.inf
    started.clear()
    resumed = run(tmp_path, **changes)
    np.testing.assert_array_equal(resumed.verdicts.status, expected.verdicts.status)
    attacked = {example for example, *_ in started}
    assert attacked >= set(np.flatnonzero(expected.robust(0.06)))
    assert set(np.flatnonzero(expected.status(0.06) == "broken")) - attacked


@pytest.mark.slow
@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_failed_overwrite_leaves_the_old_run_to_extend_and_can_itself_resume(in_bucket, tmp_path, started):
    out = f"file://{tmp_path}" if in_bucket else tmp_path
    run(out, batch_size=1)
    before, made, started[:] = saved_files(tmp_path), set(started), []
    with pytest.raises(KeyboardInterrupt):
        run(out, seed=1, batch_size=1, overwrite=True, progress=interrupt_after(50, started))
    assert saved_files(tmp_path).items() > before.items()
    started.clear()
    extended = run(out, attack=jostle.PGD(4, 13), batch_size=1)
    assert not made.intersection(started)
    assert_same(extended, run(attack=jostle.PGD(4, 13), batch_size=1))
    started.clear()
    expected, total, started[:] = run(seed=1, batch_size=1), len(started), []
    assert_same(run(out, seed=1, batch_size=1, overwrite=True), expected)
    assert len(started) < total
    named = {"state.safetensors", *checkpoint.read_state(tmp_path).checksums}
    assert {path.name for path in tmp_path.glob("progress/*")} == named


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("name", ["result.json", "progress/state.safetensors", "report.html"])
def test_a_users_file_under_a_runs_name_stops_the_run(name, in_bucket, tmp_path, started):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"run": {"format": "jostle result"}}')
    before, out = saved_files(tmp_path), f"file://{tmp_path}" if in_bucket else tmp_path
    for overwrite in (False, True):
        with pytest.raises(jostle.InputError, match=f"^{out}/{name} (was not written|does not describe)"):
            run(out, overwrite=overwrite)
    assert saved_files(tmp_path).items() >= before.items()
    assert not started


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_users_files_among_a_runs_own_stay(in_bucket, tmp_path):
    out = f"file://{tmp_path}" if in_bucket else tmp_path
    still_open = run(out)
    (arrays,) = (path.name for path in tmp_path.glob("arrays-*"))
    planted = [f"{arrays}/notes.txt", f"{arrays}/clean/00001.safetensors", "progress/log.txt"]
    planted += [f"arrays-0123abcd/{name}" for name in (".unnamed", "examples.safetensors")]
    planted += [f"progress/runs-{'0' * 16}.safetensors", "report.tex"]
    for name in planted:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    run(out, attack=jostle.PGD(4, 13))
    run(out, seed=1, overwrite=True)
    del still_open
    gc.collect()
    assert {(tmp_path / name).read_text() for name in planted} == {"mine"}
    assert not (tmp_path / arrays / "examples.safetensors").exists()


def test_a_page_put_in_a_bucket_during_the_run_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "jostle.engine.report.pages.refresh",
        lambda _, folder: (folder / "report.html").write_text("jostle's"),
    )
    with pytest.warns(jostle.EvaluationWarning, match="report.html has appeared in the meantime"):
        run(f"file://{tmp_path}", progress=lambda _: (tmp_path / "report.html").write_text("mine"))
    assert (tmp_path / "report.html").read_text() == "mine"
    assert_same(jostle.load_result(tmp_path), run())
