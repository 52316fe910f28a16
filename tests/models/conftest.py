import importlib.metadata
import sys
from unittest import mock

import pytest

import jostle
from jostle.experiments import cli

_ABSENT = (
    "gdown geotorch torchdiffeq timm timm.data timm.layers timm.layers.activations timm.models "
    "timm.models._builder timm.models._features_fx timm.models._manipulate timm.models._registry "
    "timm.models.helpers timm.models.layers timm.models.registry timm.models.vision_transformer "
    "torchvision torchvision.models.alexnet torchvision.ops.misc"
)


@pytest.fixture(scope="module")
def zoo():
    """The zoo benchmark, with robustbench imported beside mocks of what its five main families do not use."""
    torch = pytest.importorskip("torch")
    # The copy that torchattacks ships has no metadata, and lacks the later entries.
    if not any(importlib.metadata.distributions(name="robustbench")):
        pytest.skip("needs robustbench; see BUILD-notes.md")
    from jostle.experiments.benchmarks import zoo

    with pytest.MonkeyPatch.context() as patch:
        for name in _ABSENT.split():
            patch.setitem(sys.modules, name, mock.MagicMock())
        sys.modules["torchvision"].models.ResNet = torch.nn.Module
        sys.modules["timm"].is_model.return_value = False
        zoo.builders()
        importlib.import_module("robustbench.utils")
    # On these small networks, PyTorch's spinning threads cost more than the work.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield zoo
    torch.set_num_threads(threads)


@pytest.fixture
def refusal(capsys, tmp_path):
    """Runs `jostle convert`, which must give one line and status 2 and write nothing. Returns the line."""

    def run(*argv):
        capsys.readouterr()
        assert cli.main(["convert", *map(str, argv), f"--out={tmp_path / 'refused'}"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert not (tmp_path / "refused").exists()
        return line

    return run


@pytest.fixture
def converted(tmp_path):
    """Runs `jostle convert`, and loads what it wrote."""

    def run(*argv):
        assert cli.main(["convert", *map(str, argv), f"--out={tmp_path / 'out'}", "--overwrite"]) == 0
        return jostle.load_model(tmp_path / "out")

    return run
