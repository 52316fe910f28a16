import importlib.util
import json
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import compiling
import jostle
from jostle.engine.search.layout import choose_layout
from jostle.experiments import cli
from jostle.experiments.benchmarks import accelerator, published
from jostle.experiments.commands import demo
from support import ROOT, asset, images_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["mnist_trades_smallcnn.pt", "cifar_cnn_a_adv.model", "cifar_resnet20_standard.th"]
)
def test_the_peers_attack_the_published_model(name, tmp_path):
    torch = pytest.importorskip("torch")
    from jostle.experiments.benchmarks.torch_peers import Twin

    asset()
    published.stored(name).save(tmp_path)
    x = torch.from_numpy(images_for(name)[0][:10]).permute(0, 3, 1, 2) / 255
    with np.load(asset("reference", "torch_logits_first100.npz")) as expected:
        np.testing.assert_allclose(Twin(tmp_path)(x), expected[name][:10], atol=1e-4)


def test_throughput_reports_equal_work_for_every_contender(tmp_path, monkeypatch):
    for name in ("torchattacks", "foolbox", "adv_lib"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    from jostle.experiments.benchmarks import contest, ours, torch_peers

    def in_this_process(match, contender, **settings):
        script = ours if contender == contest.OURS else torch_peers
        return script.main({**match.job, **settings, "contender": contender, "seconds": 0.01})

    for stubbed in ("visdom", "torchvision"):
        monkeypatch.setitem(sys.modules, stubbed, MagicMock(__spec__=None))
    # Only the figures of time need a process each.
    monkeypatch.setattr(contest.Contest, "measure", in_this_process)
    monkeypatch.setattr("jostle.experiments.commands.throughput._PEER_BATCH_SIZES", [32])
    monkeypatch.setattr("jostle.experiments.commands.throughput._TUNED_FACTORS", [0.5])
    monkeypatch.setattr("jostle.engine.search.layout._sizes", lambda: tmp_path)
    model = demo.FILES / demo.DEFENDED
    problem = [f"--model={model}", f"--data={demo.FILES / demo.DIGITS}", "--examples=:50"]
    effort = ["--eps=0.1,0.4", "--steps=20", "--restarts=2", "--sweep", "--tune"]
    files = [f"--out={tmp_path / 'figures.json'}", f"--profile={tmp_path / 'trace'}"]
    assert cli.main(["throughput", *problem, *effort, *files, "--peers=torchattacks,foolbox,adv-lib"]) == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert list(figures["rates"]) == ["jostle", "torchattacks", "foolbox", "adv-lib"]
    for sweep in figures["sweep"].values():
        np.testing.assert_allclose(figures["sweep"]["jostle"]["survivors"], sweep["survivors"], atol=4)
    fastest = max(figures["variants"], key=lambda each: each["gradients_per_second"])
    assert choose_layout(jostle.load_model(model), (28, 28, 1), None).lanes == fastest["batch_size"]
    # Two convolutions and two dense layers, forwards and backwards.
    products = 14 * 14 * 16 * 16 + 7 * 7 * 32 * 256 + 1568 * 100 + 100 * 10
    assert fastest["flops_per_second"] / fastest["gradients_per_second"] == pytest.approx(4 * products)
    assert (tmp_path / "figures.png").read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))


def test_a_component_beside_its_twin(capsys):
    compiling.optimise()
    pytest.importorskip("pyautoattack")
    problem = [
        f"--model={demo.FILES / demo.DEFENDED}",
        f"--data={demo.FILES / demo.DIGITS}",
        "--examples=:100",
    ]
    assert (
        cli.run_script(
            "jostle.experiments.benchmarks.beside_autoattack", [*problem, "--eps=0.3", "--attacks=apgd"]
        )
        == 0
    )
    ours, theirs = (int(line.split()[2]) for line in capsys.readouterr().out.strip().splitlines()[-2:])
    assert 50 < ours <= theirs + 2 < 100


@pytest.mark.long
@pytest.mark.parametrize(("case", "survivors"), [("resnet2b", 64), ("cifar10_pgd", 155)])
def test_the_default_attack_beside_a_recorded_autoattack(case, survivors, capsys):
    asset()
    pytest.importorskip("torch")
    assert cli.run_script("jostle.experiments.benchmarks.reference_cases", [f"--only={case}"]) == 0
    _, theirs, ours, saving = capsys.readouterr().out.strip().splitlines()[-1].split()
    assert 0.9 * survivors < int(ours) <= int(theirs) == survivors
    # Breaks keep coming on resnet2b, so auto goes on for about as many passes as AutoAttack takes.
    assert case == "resnet2b" or float(saving.rstrip("x")) > 4


@pytest.mark.long
def test_the_shipped_models_can_be_made_again(tmp_path):
    compiling.optimise()
    digits = demo.FILES / demo.DIGITS
    argv = [f"--train={digits}", f"--test={digits}", f"--out={tmp_path}"]
    assert cli.run_script("jostle.experiments.make_models", argv) == 0
    made = sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*.*"))
    assert len(made) == 9
    assert all((ROOT / path).exists() for path in made)
    with np.load(tmp_path / "experiments/demo_files" / demo.DIGITS) as data:
        for name in (demo.UNDEFENDED, demo.DEFENDED):
            model = jostle.load_model(tmp_path / "experiments/demo_files" / name)
            assert np.mean(np.argmax(model(data["x"]), axis=1) == data["y"]) > 0.3


@pytest.mark.slow
def test_the_accelerator_script_goes_on_past_a_part_that_fails(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("JOSTLE_ASSETS", str(tmp_path))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    assert cli.run_script(accelerator.__name__, ["--tiny", f"--out={tmp_path}/out"]) == 1
    parts = json.loads((tmp_path / "out/figures.json").read_bytes())["parts"]
    assert "cifar10_test.npz" in parts.pop("auto on cifar10_pgd")["error"]
    assert "passed" in parts.pop("tests")["outcome"]
    assert [
        each["gradients_per_second"] / each["runs_per_second"] for each in parts.values()
    ] == pytest.approx([40] * 2)
    assert list(tmp_path.glob("out/trace/net_a/**/*.xplane.pb"))
