import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import compiling
import jostle
from jostle.experiments import cli
from jostle.experiments.commands import demo
from support import ROOT, asset

MODEL, DATA = f"--model={demo.FILES / demo.DEFENDED}", f"--data={demo.FILES / demo.DIGITS}"
SMALL = ["evaluate", MODEL, DATA, "--examples=20:40", "--attack=pgd", "--steps=5", "--restarts=1"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_demo_unmasks_the_fake_defence_and_saves_the_real_one(tmp_path, capsys):
    compiling.optimise()
    assert cli.main(["demo", "--examples=0:40", "--out=run"]) == 0
    real, fake = jostle.load_result("run"), jostle.load_result("run/fake_defence")
    assert min(real.clean_accuracy, fake.clean_accuracy) > 0.9
    assert real.baselines.undefended[-1] == fake.robust_accuracy(0.3) == 0
    assert fake.baselines.non_adaptive[-1] > 0.9
    assert real.robust_accuracy(0.3) > 0.6
    assert f"with robust accuracy {real.robust_accuracy(0.3):.1%}" in capsys.readouterr().out
    assert cli.main(["verify", "run"]) == cli.main(["verify", "run/fake_defence"]) == 0
    assert str(demo.FILES) not in (tmp_path / "run/result.json").read_text()
    assert cli.main(["report", "run/fake_defence", "--out=pages", "--npz=found.npz", "--png=found"]) == 0
    assert "automatic BPDA" in (tmp_path / "pages/report.md").read_text()
    np.testing.assert_array_equal(np.load("found.npz")["x"], fake.adversarial(0.3))
    assert len(list(tmp_path.glob("found/*/*.png"))) > 30


@pytest.mark.slow
def test_the_checks_exit_1_on_failure_and_save_their_plots(tmp_path, capsys):
    problem = [MODEL, DATA, "--examples=0:60", "--eps=0.3", "--out=checks"]
    assert cli.main(["convergence", *problem, "--steps=2", "--restarts=1"]) == 1
    assert "NOT CONVERGED: add --steps=8" in capsys.readouterr().out
    assert cli.main(["convergence", *problem]) == 2
    assert cli.main(["monotonicity", *problem, "--restarts=2"]) == 0
    assert json.loads((tmp_path / "checks/monotonicity.json").read_text())["accuracy"][-1] == 0
    assert {path.name for path in tmp_path.glob("checks/*.png")} == {"convergence.png", "monotonicity.png"}
    problem[0] = f"--model={demo.FILES / demo.UNDEFENDED}"
    assert cli.main(["diagnose", *problem, "--defence=logit_scale"]) == 1
    assert "fail saturation" in capsys.readouterr().out


def test_the_recorded_command_runs_again(tmp_path):
    assert cli.main([*SMALL, "--eps=0.1, 2/255", "--norandom_start", "--out=first"]) == 0
    first = jostle.load_result("first")
    assert cli.main([*shlex.split(first.settings["command"])[1:], "--out=second"]) == 0
    assert jostle.load_result("second").settings == first.settings


@pytest.mark.slow
def test_convert_evaluate_and_verify(tmp_path, capsys):
    pytest.importorskip("torch")
    normalisation = ["--mean=125.3/255,123.0/255,113.9/255", "--std=63/255,62.1/255,66.7/255"]
    checkpoint, data = asset("checkpoints", "cifar_cnn_a_adv.model"), asset("data", "cifar10_test.npz")
    assert cli.main(["convert", str(checkpoint), "--arch=net_a", *normalisation, "--out=model"]) == 0
    assert "all 8 keys" in capsys.readouterr().out
    evaluate = [
        "evaluate",
        "--model=model",
        f"--data={data}",
        "--examples=0:20",
        "--eps=1/255,2/255",
        "--out=run",
    ]
    assert cli.main([*evaluate, "--attack=pgd", "--steps=20", "--restarts=2", "--step_size=eps/4"]) == 0
    result = jostle.load_result("run")
    assert np.flatnonzero(result.status("2/255") == "broken").tolist() == [0, 4, 5, 9, 10, 19]
    assert result.settings["attack"]["step_fraction"] == 0.25
    assert cli.main(["verify", "run"]) == 0

    manifest = json.loads((tmp_path / "run/result.json").read_text())
    manifest["summary"]["robust"][0]["robust_accuracy"] = 1.0
    (tmp_path / "run/result.json").write_text(json.dumps(manifest))
    assert cli.main(["verify", "run"]) == 1


@pytest.mark.slow
def test_a_model_from_a_python_file(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setenv("JOSTLE_ASSETS", str(asset()))
    model = f"--model={ROOT / 'examples/small_resnets.py'}:resnet4b"
    data = f"--data={asset('data', 'cifar10_test.npz')}"
    assert (
        cli.main(["evaluate", model, data, "--examples=:8", "--eps=8/255", "--attack=fgsm", "--out=run"]) == 0
    )
    assert "Attack: FGSM (white-box)" in capsys.readouterr().out
    assert cli.main(["verify", "run", model]) == 0


def test_an_untrusted_result_says_so_and_exits_1(tmp_path, capsys):
    (tmp_path / "flat.py").write_text(
        "import jostle\ndef build():\n"
        "    return jostle.Classifier(lambda _, x: 0 * x[:, 0] - 1, name='[red]:cat:')"
    )
    np.savez("data.npz", x=np.zeros((3, 2)), y=np.zeros(3))
    assert (
        cli.main(["evaluate", "--model=flat.py:build", "--data=data.npz", "--eps=0.1", "--attack=fgsm"]) == 1
    )
    output = capsys.readouterr().out
    assert "NOT TRUSTED" in output
    assert "[red]:cat:" in output


@pytest.mark.parametrize(
    ("body", "complaint"),
    [("x.reshape(2, 2)", "in a batch of"), ("jax.pure_callback(lambda x: 1 / 0, x, x)", "ZeroDivisionError")],
)
def test_a_model_that_fails_later_gets_one_line(body, complaint, tmp_path, capsys):
    source = f"import jax, jostle\ndef build():\n    return jostle.Classifier(lambda _, x: {body})"
    (tmp_path / "late.py").write_text(source)
    np.savez("data.npz", x=np.zeros((3, 2)), y=np.zeros(3))
    assert cli.main(["evaluate", "--model=late.py:build", "--data=data.npz", "--eps=0.1"]) == 2
    assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_a_flag_file_from_windows(tmp_path):
    (tmp_path / "flags.txt").write_bytes(
        "\ufeff# radii\r\n--eps=0.1, 0.2 \r\n\r\n--target=1\r\n--out=run\r\n".encode()
    )
    assert cli.main([*SMALL, "--flagfile=flags.txt"]) == 0
    result = jostle.load_result("run")
    assert result.eps == (0.1, 0.2)
    assert 1 not in result.data.labels
    assert result.data.ids.min() >= 20


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["attack"], "no command"),
        (["evaluate"], "--model and --data and --eps must be given"),
        ([*SMALL, "--eps=8"], "8/255"),
        ([*SMALL, "--eps=0.1", "0.2"], "unexpected argument '0.2'"),
        ([*SMALL, "--eps=0.1", "--step=3"], "Unknown command line flag"),
        ([*SMALL, "--eps=0.1", "--attack=fgsm"], "--attack=fgsm has no"),
        ([*SMALL, "--eps=0.1", "--step_size=big"], "--step_size"),
        ([*SMALL, "--eps=0.1", "--examples=0:2000"], "1000 examples"),
        ([*SMALL, "--eps=0.1", "--examples=5"], "START:STOP"),
        ([*SMALL, "--eps=0.1", "--bounds=1"], "LOWER,UPPER"),
        ([*SMALL, "--eps=0.1", "--data=missing.npz"], "no file"),
        ([*SMALL, "--eps=0.1", "--data=text.py"], "not a readable npz"),
        ([*SMALL, "--eps=0.1", "--data=objects.npz"], "not a readable npz"),
        ([*SMALL, "--eps=0.1", "--data=other.npz"], "has images"),
        ([*SMALL, "--eps=0.1", "--model=."], "no model.json"),
        ([*SMALL, "--eps=0.1", "--model=other.npz"], "jostle convert"),
        ([*SMALL, "--eps=0.1", "--model=text.py:build"], "SyntaxError"),
        ([*SMALL, "--eps=0.1", "--out=text.py"], "cannot write"),
        ([*SMALL, "--flagfile=missing"], "flagfile"),
        (["convert", "text.py", "--arch=net_a", "--mean=0.5", "--out=model"], "together"),
        (["convert", "text.py", "--out=memory://bucket/model"], "--out must be a local path"),
        (["train", "--data=hemisphere", "--out=memory://bucket/model"], "--out must be a local path"),
        (["tart", "--data=hemisphere", "--out=memory://bucket/run"], "--out must be a local path"),
        (["demo", "--out=memory://bucket/run"], "--out must be a local path"),
        (["diagnose", "--out=memory://bucket/run"], "--out must be a local path"),
        (["profile", "--model=a", "--data=b", "--out=memory://bucket/run"], "--out must be a local path"),
        (["throughput", "--model=a", "--out=memory://bucket/speed.json"], "--out must be a local path"),
        (["compare", "run", "--out=memory://bucket/board"], "--out must be a local path"),
        (["report", "run", "--npz=memory://bucket/found.npz"], "--npz must be a local path"),
        (["compare", "run", "--model=other.npz"], "the Python file"),
        (["compare", "run", "--model=text.py"], "text.py failed with SyntaxError"),
        (["verify", "."], "no result.json"),
        (["verify"], "run folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(argv, complaint, tmp_path, capsys):
    (tmp_path / "text.py").write_text("plain text")
    np.savez("other.npz", images=np.zeros(3))
    np.savez("objects.npz", x=np.array([{}]), y=np.zeros(1))
    assert cli.main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_shows_only_the_flags_of_its_command(command, capsys):
    assert cli.main([command, "--help"]) == 0
    output = capsys.readouterr().out
    assert f"jostle {command}" in output
    assert ("  --arch\n" in output) == (command == "convert")
    assert "logtostderr" not in output


@pytest.mark.slow
@pytest.mark.parametrize(("argv", "status"), [(["evaluate", "--help"], 0), (["verify"], 2)])
def test_a_reader_that_has_gone_changes_nothing(argv, status):
    reader, writer = os.pipe()
    os.close(reader)
    script = "import sys; from jostle.experiments import cli; sys.exit(cli.main())"
    errors = writer if status else subprocess.PIPE
    done = subprocess.run([sys.executable, "-c", script, *argv], stdout=writer, stderr=errors)
    os.close(writer)
    assert (done.returncode, done.stderr or None) == (status, None)


def test_files_are_still_written_once_the_reader_has_gone(tmp_path, monkeypatch):
    assert cli.main([*SMALL, "--eps=0.1", "--out=run"]) == 0
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", closed)
        assert cli.main(["compare", "run", "--out=board"]) == 0
    assert (tmp_path / "board/leaderboard.csv").exists()


def test_a_failed_write_names_its_file(monkeypatch, capsys):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    assert cli.main([*SMALL, "--eps=0.1", "--out=run"]) == 0
    monkeypatch.setattr("os.fsync", full_disk)
    capsys.readouterr()
    assert cli.main(["report", "run", "--npz=found.npz"]) == 2
    assert capsys.readouterr().err == "jostle: found.npz: No space left on device\n"
