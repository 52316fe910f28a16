"""Which jostle this is. Neither value needs the package to be installed."""

import hashlib
from pathlib import Path

VERSION = "0.2.0"

# This part of the engine only shows verdicts.
_REPORTS = "report"


def source_digest(engine: Path) -> str:
    """Returns a digest of the modules that decide verdicts, whatever their line endings."""
    digest = hashlib.sha256()
    for parts in sorted(path.relative_to(engine).with_suffix("").parts for path in engine.rglob("*.py")):
        # Editors and archivers leave copies under names that no module can have.
        if parts[0] != _REPORTS and all(part.isidentifier() for part in parts):
            source = engine.joinpath(*parts).with_suffix(".py").read_bytes()
            digest.update(repr((parts, source.splitlines())).encode())
    return digest.hexdigest()[:16]


ATTACK_CODE = source_digest(Path(__file__).parent)
"""Taken on import, so that it stands for the code that runs even if the files change later."""
