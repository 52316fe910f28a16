"""Adds a certificate or a measurement of shift to a run's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jostle.engine.files import Outputs, locked
from jostle.engine.results import store
from jostle.engine.results.places import MANIFEST, locate
from jostle.engine.results.result import Result


@contextlib.contextmanager
def annex(out: str | Path, prefix: str) -> Iterator[tuple[Path, Result | None]]:
    """Gives the folder in which to write files that start with `prefix`, and the result there, if any.

    That result's report is drawn again afterwards.
    """
    place = locate(out)
    place.fetch()
    with place.under_its_name(), locked(place.folder, place.name):
        result = store.load_result(place.folder) if (place.folder / MANIFEST).exists() else None
        yield place.folder, result
        # The pages that a command drew from the earlier files.
        Outputs(place.folder, prefix).remove(*(f"{prefix}.{suffix}" for suffix in ("html", "md", "csv")))
        place.publish(prefix)
        if result is not None:
            from jostle.engine.report import pages  # It imports the modules that call this one.

            pages.refresh(result, place.folder)
            place.publish("report")
