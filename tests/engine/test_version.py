import shutil
from pathlib import Path

from jostle.engine import version


def test_the_digest_follows_the_attack_code_and_nothing_else(tmp_path):
    engine = shutil.copytree(Path(version.__file__).parent, tmp_path / "engine")
    for path in engine.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    for name in ("report/pages.py", "attacks/._pgd.py", "attacks/pgd copy.py"):
        (engine / name).write_text("changed = True")
    assert version.source_digest(engine) == version.ATTACK_CODE
    with (engine / "attacks/pgd.py").open("a") as file:
        file.write("changed = True")
    assert version.source_digest(engine) != version.ATTACK_CODE
