"""The version of jostle, and what identifies its own code. None of it needs the package to be installed."""

import hashlib
from pathlib import Path

VERSION = "0.2.0"

# This subpackage only displays results, so a change in it does not make saved results stale.
_REPORTS = "report"


def source_digest(engine: Path) -> str:
    """Returns a digest of the engine's modules that can affect a result, ignoring their line endings."""
    digest = hashlib.sha256()
    for parts in sorted(path.relative_to(engine).with_suffix("").parts for path in engine.rglob("*.py")):
        # Editors and archivers leave copies under names that no module can have.
        if parts[0] != _REPORTS and all(part.isidentifier() for part in parts):
            source = engine.joinpath(*parts).with_suffix(".py").read_bytes()
            digest.update(repr((parts, source.splitlines())).encode())
    return digest.hexdigest()[:16]


ATTACK_CODE = source_digest(Path(__file__).parent)
"""Computed on import, so that it describes the running code even if the files are edited later."""


def is_built_in(kind: type) -> bool:
    """Whether a class is jostle's own, and not a user's."""
    return kind.__module__.startswith("jostle.")
