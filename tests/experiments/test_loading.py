import pytest

from jostle.experiments import loading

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
