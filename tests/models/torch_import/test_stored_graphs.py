import json
import shutil
import subprocess
import sys

import pytest

import jostle
from support import ROOT

STORED = ROOT / "tests/stored/graph_v1"
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["flax"] = None
import jax, jostle, numpy as np
model, expected = jostle.load_model(sys.argv[1]), json.load(open(sys.argv[1] + "/expected.json"))
both = jax.jit(lambda x: (model(x), jax.grad(lambda x: model(x).sum())(x)))
for found, name in zip(both(np.float32(expected["x"])), ("logits", "gradient")):
    np.testing.assert_allclose(found, expected[name], atol=1e-5)
"""


def test_the_first_version_gives_pytorchs_answers_without_pytorch():
    assert subprocess.run([sys.executable, "-c", WITHOUT_TORCH, STORED], check=False).returncode == 0


def node(op, *args):
    return {"name": "new", "op": op, "args": list(args), "options": {}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"graph_version": 3}, "version 3; this jostle reads up to 2"),
        ({"graph_version": 2, "layout": "HWCN"}, "has the layout 'HWCN'"),
        ({"graph_version": 2, "layout": "NDHW"}, "has the layout 'NDHW' for examples of shape"),
        ({"nodes": [node("os.system", "true")]}, "unknown operations or types: .'os.system'"),
        ({"nodes": [node("relu", {"ref": "lost"})]}, "relu at new fails: KeyError"),
        ({"nodes": [node("view", {"ref": "x"}, [5, 7])]}, "view at new fails"),
        ({"nodes": [node("full", [2**20, 2**20], 1.0)]}, "the limits are"),
        ({"nodes": [node("reflection_pad2d", {"ref": "x"}, [10**9] * 4)]}, "wider than its input"),
        ({"nodes": [node("relu", {"ref": "x"})] * 20_001}, "1 to 20,000 operations"),
        ({"nodes": [node("cotangent", {"ref": "x"})]}, "damaged"),
        ({"nodes": [{"op": "relu"}]}, "damaged"),
        ({"nodes": "relu"}, "damaged"),
        ({"input_shape": [2**20, 2**20, 2]}, "more than the limit"),
    ],
)
def test_damage_takes_one_line(change, cause, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    content = json.loads((STORED / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({**content, "config": content["config"] | change}))
    with pytest.raises(jostle.InputError, match=cause) as refusal:
        jostle.load_model(tmp_path)
    assert "\n" not in str(refusal.value)
