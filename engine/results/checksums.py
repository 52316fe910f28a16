"""Checksums of the files that hold a result's arrays and a run's progress."""

import hashlib
from pathlib import Path

from jostle.engine.results.fields import require


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_unchanged(path: Path, recorded: str) -> None:
    name = f"{path.parent.name}/{path.name}"
    require(path.is_file(), f"{name} is missing")
    require(checksum(path) == recorded, f"{name} does not match its checksum")
