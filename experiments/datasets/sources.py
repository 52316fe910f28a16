"""Data as the command line names it."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jostle.engine.errors import InputError, first_line

MAX_DATA_BYTES = 2**34


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    ids: np.ndarray


def examples_from(path: str | Path, selection: str = ":") -> Examples:
    """Reads the examples `START:STOP` of an npz file."""
    bounds = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", selection)
    if bounds is None:
        raise InputError(f"--examples must be START:STOP, such as 0:1000, not {selection!r}")
    x, y = _read_npz(Path(path).expanduser())
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise InputError(
            f"x and y in {path} must have one row per example, but have shapes {x.shape} and {y.shape}"
        )
    start, stop = int(bounds[1] or 0), int(bounds[2] or len(x))
    if not start < stop <= len(x):
        raise InputError(f"--examples={selection} does not pick from the {len(x)} examples in {path}")
    return Examples(x[start:stop], y[start:stop], np.arange(start, stop))


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip is not None
            if not {"x", "y"} <= set(archive.files):
                raise InputError(
                    f"{path} needs arrays named x and y, but has {', '.join(archive.files[:6]) or 'none'}"
                )
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_DATA_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_DATA_BYTES // 2**30} GiB")
            return np.asarray(archive["x"]), np.asarray(archive["y"])
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path} is not a readable npz file: {first_line(error)}") from None
