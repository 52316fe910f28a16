"""Writing files whole or not at all, and reading the versioned JSON that describes a folder."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jostle.engine.errors import InputError, first_line

MAX_JSON_BYTES = 2**24
_LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, name: object = None) -> Iterator[None]:
    """Holds a lock that ends with the process, and removes a new folder in which nothing was saved."""
    name, created, lock = name or folder, not folder.exists(), filelock.FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another process is writing to {name}") from None
    except OSError as error:
        raise InputError(f"cannot write to {name}: {error.strerror}") from None
    try:
        yield
    finally:
        if created and all(path.name == _LOCK for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces `path` in one step, once the content is on the disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_failed_download(path: Path, wanted: str) -> None:
    """Names what a failed download leaves in place of a file."""
    with path.open("rb") as file:
        start = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the {wanted}; fetch it with `git lfs pull`")
    if start.startswith(b"<") and (b"<html" in start or b"<!doctype" in start):
        raise InputError(f"{path} is an HTML page, not the {wanted}; download it again")


def write_manifest(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Writes JSON that states its format and version."""
    text = json.dumps({"format": kind, "version": version, **content}, indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_manifest` wrote, at `version` or an earlier one."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a {kind} folder: it has no {path.name}")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    return check_manifest(content, str(path), kind, version)


def check_manifest(content: Any, path: str, kind: str, version: int) -> dict[str, Any]:
    """Refuses JSON of another format, or of a later version."""
    if (
        not isinstance(content, dict)
        or content.get("format") != kind
        or type(content.get("version")) is not int
    ):
        raise InputError(f"{path} does not describe a {kind}")
    if content["version"] > version:
        raise InputError(f"{path} has format version {content['version']}; this jostle reads up to {version}")
    return content
