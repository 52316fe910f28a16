import functools
import json
import math
import operator
import pkgutil
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jostle
from jostle.experiments import cli, loading
from jostle.models.networks.catalogue import FAMILIES
from jostle.models.store import StoredModel
from support import ROOT

SCRIPT = """import argparse, jostle
from {} import NAME
argparse.ArgumentParser().parse_args()
def build(): return jostle.Classifier(None, name=NAME)
"""


@pytest.mark.parametrize("neighbour", ["their_net", "their_package/net"])
def test_each_script_gets_its_own_neighbours_and_none_of_our_arguments(neighbour, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*loading.sys.path])
    monkeypatch.setattr("sys.argv", ["jostle", "evaluate"])
    for name in ("first", "second"):
        (tmp_path / name / neighbour).parent.mkdir(parents=True)
        (tmp_path / name / f"{neighbour}.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "load.py").write_text(SCRIPT.format(neighbour.replace("/", ".")))
        assert loading.model_from(f"{tmp_path / name}/load.py:build").name == name


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with a model and data, and a function that evaluates a model into runs/a."""
    shutil.copytree(ROOT / "tests/stored/model_v1", tmp_path / "project/models/net")
    monkeypatch.chdir(tmp_path / "project")
    x = np.random.default_rng(0).random((4, 4, 8, 1), np.float32)
    np.savez("data.npz", x=x, y=np.argmax(jostle.load_model("models/net")(x), axis=1))
    monkeypatch.setattr("jostle.engine.report.plots.encode", lambda *_: b"plot")
    flags = ["--data=data.npz", "--eps=0.1", "--attack=fgsm", "--out=runs/a"]
    return lambda model: cli.main(["evaluate", f"--model={model}", *flags])


@pytest.mark.parametrize("command", [["verify", "runs/a"], ["report", "runs/a", "--png=found"]])
@pytest.mark.parametrize("absolute", [False, True])
def test_code_runs_only_where_the_command_line_names_it(command, absolute, project, capsys):
    Path("net.py").write_text(
        "import jostle, pathlib\npathlib.Path('ran').touch()\n"
        "def build(): return jostle.load_model('models/net')"
    )
    spec = f"{Path('net.py').absolute() if absolute else 'net.py'}:build"
    assert project(spec) == 0
    Path("ran").unlink()
    assert cli.main(command) == 2
    assert f"give --model={spec}" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert cli.main([*command, f"--model={spec}"]) == 0


def test_a_model_folder_is_found_from_elsewhere_or_asked_for(project, tmp_path, monkeypatch, capsys):
    assert project("models/net") == 0
    assert jostle.load_result("runs/a").settings["model"]["source"] == "models/net"
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    # Another model, at the path that was typed.
    shutil.copytree(ROOT / "experiments/demo_files/undefended", "models/net")
    assert cli.main(["verify", "moved/runs/a"]) == 0
    Path("moved/models/net").rename("renamed")
    for complaint in ("are not those that this run evaluated", "models/net, is not found"):
        capsys.readouterr()
        assert cli.main(["verify", "moved/runs/a"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert complaint in line
        assert line.endswith("give --model")
        shutil.rmtree("models", ignore_errors=True)
    assert cli.main(["verify", "moved/runs/a", "--model=renamed"]) == 0


def test_a_path_from_the_home_folder_is_kept_as_typed(project, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert project("~/models/net") == cli.main(["verify", "runs/a"]) == 0
    assert jostle.load_result("runs/a").settings["model"]["source"] == "~/models/net"


CONFIGS = {
    "convnet": {"stages": [[2, 3, 1, 0, 1]], "widths": [3]},
    "cifar_resnet": {"blocks": 1, "width": 2, "classes": 3},
    "residual": {
        "stem": [2],
        "stages": [[1, 2, 0]],
        "classes": 3,
        "stem_stride": 1,
        "groups": 1,
        "norm_eps": 1e-5,
    },
    "vit": {"patch": 2, "width": 4, "hidden": 4, "depth": 1, "heads": 2, "classes": 3, "norm_eps": 1e-6},
}


def saved_network(family, folder):
    """Saves a small network, and returns its manifest."""
    config = {"input_shape": [4, 4, 1], **CONFIGS[family]}
    module = nnx.eval_shape(lambda: pkgutil.resolve_name(FAMILIES[family])(**config, rngs=nnx.Rngs(0)))
    weights = {
        ".".join(map(str, path)): np.ones(leaf.shape, np.float32)
        for path, leaf in nnx.to_flat_state(nnx.state(module))
    }
    StoredModel(family, config, weights).save(folder)
    assert jostle.load_model(folder).input_shape == (4, 4, 1)
    return json.loads((folder / "model.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_an_impossible_number_in_a_model_gets_one_line(family, tmp_path):
    manifest = saved_network(family, tmp_path)
    for path, value in jax.tree.leaves_with_path(manifest["config"]):
        *outer, last = (getattr(step, "key", getattr(step, "idx", None)) for step in path)
        holder = functools.reduce(operator.getitem, outer, manifest["config"])
        for wrong in [-1, math.nan, math.inf, *[0] * bool(value), *[1.5, 10**12] * isinstance(value, int)]:
            holder[last] = wrong
            (tmp_path / "model.json").write_text(json.dumps(manifest))
            with pytest.raises(jostle.InputError, match=f"damaged: .*{[*outer, last][0]}.* must be"):
                jostle.load_model(tmp_path)
        holder[last] = value


@pytest.mark.parametrize("change", [{"heads": 3}, {"depth": 10**6}, {"patch": 5}])
def test_sizes_that_do_not_go_together_get_one_line(change, tmp_path):
    manifest = saved_network("vit", tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(manifest | {"config": manifest["config"] | change}))
    with pytest.raises(jostle.InputError, match="damaged"):
        jostle.load_model(tmp_path)
