"""Which jostle this is. Neither value needs the package to be installed."""

import hashlib
from pathlib import Path

VERSION = "0.2.0"

# These parts of the engine only read results, or make files of their own.
_NO_BEARING_ON_VERDICTS = {"certificates", "report", "shift"}


def source_digest(engine: Path) -> str:
    """Returns a digest of the modules that decide verdicts, whatever their line endings."""
    digest = hashlib.sha256()
    for parts in sorted(path.relative_to(engine).with_suffix("").parts for path in engine.rglob("*.py")):
        # Editors and archivers leave copies under names that no module can have.
        if parts[0] not in _NO_BEARING_ON_VERDICTS and all(part.isidentifier() for part in parts):
            source = engine.joinpath(*parts).with_suffix(".py").read_bytes()
            digest.update(repr((parts, source.splitlines())).encode())
    return digest.hexdigest()[:16]


ATTACK_CODE = source_digest(Path(__file__).parent)
"""Taken on import, so that it stands for the code that runs even if the files change later."""
