"""Presents the scores of checkpoints as a table, a significance test and a plot."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy  # It loads `stats` on first use.

from jostle.engine.report.content import NOT_TRUSTED
from jostle.engine.report.document import Table
from jostle.experiments.protocol.scoring import CLEAN, WORST, Scores
from jostle.models.training.folder import CHECKPOINTS
from jostle.models.training.recipe import METHODS

Key = TypeVar("Key")
_SIGNIFICANCE = 0.05


class Entry(NamedTuple):
    """One checkpoint of one run. One that was trained elsewhere has no `seed` or `epoch`, but a `source`."""

    study: str
    method: str
    checkpoint: str
    scores: Scores
    seed: int | None = None
    epoch: int | None = None
    source: str | None = None

    def record(self) -> dict[str, Any]:
        """Returns the entry as a row for a CSV or JSON file, with accuracies in percent."""
        labels = {name: value for name, value in self._asdict().items() if name != "scores"}
        shares = self.scores.accuracy.items()
        return labels | {name: None if share is None else round(100 * share, 4) for name, share in shares}


def accuracy(entries: Sequence[Entry]) -> Table:
    """Returns a row per method and checkpoint, with the mean and standard deviation over its runs."""
    columns, rows = list(entries[0].scores.accuracy), []
    for (method, checkpoint), runs in _grouped(entries, lambda each: (each.method, each.checkpoint)).items():
        epochs = sorted({each.epoch for each in runs if each.epoch})
        span = "-".join(dict.fromkeys(map(str, epochs[:1] + epochs[-1:])))
        cells = [_cell([each.scores.accuracy[column] for each in runs]) for column in columns]
        rows.append((method, checkpoint, str(len(runs)), span, *cells))
    return Table(("method", "checkpoint", "runs", "epoch", *columns), rows)


def verdicts(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields sentences on whether TART beat Reverse-TART on clean accuracy, by a paired t-test over seeds."""
    ours, theirs = METHODS["tart"], METHODS["reverse_tart"]
    for checkpoint in CHECKPOINTS:
        clean = {
            (each.method, each.seed): each.scores.accuracy[CLEAN] or 0.0
            for each in entries
            if each.checkpoint == checkpoint
            and each.seed is not None
            and each.scores.accuracy.get(WORST) is not None
        }
        seeds = [seed for method, seed in clean if method == ours and (theirs, seed) in clean]
        gaps = 100 * np.array([clean[ours, seed] - clean[theirs, seed] for seed in seeds])
        if not len(gaps):
            continue
        opening = f"{checkpoint.capitalize()} checkpoints: on clean accuracy, {ours}"
        evidence = f"{gaps.mean():+.2f} points, ahead with {np.count_nonzero(gaps > 0)} of {len(gaps)} seeds"
        if len(gaps) < 2 or np.ptp(gaps) < 1e-9:
            yield f"{opening} against {theirs}: {evidence}; there is no spread to test it by."
            continue
        chance = scipy.stats.ttest_1samp(gaps, 0).pvalue
        direction = "beat" if gaps.mean() > 0 else "lost to"
        outcome = "did not clearly differ from" if chance >= _SIGNIFICANCE else direction
        yield f"{opening} {outcome} {theirs} ({evidence}; paired t-test p = {chance:.2g})."


def all_trusted(entries: Sequence[Entry]) -> bool:
    """Whether every attack worked on every checkpoint."""
    return all(None not in each.scores.accuracy.values() for each in entries)


def warnings(entries: Sequence[Entry]) -> list[str]:
    """Returns the distinct warnings that the attacks gave."""
    lines = (f"Warning for {each.method}: {text}" for each in entries for text in each.scores.warnings)
    return list(dict.fromkeys(lines))


def plot(entries: Sequence[Entry]) -> bytes:
    """Clean accuracy against the worst case, as a PNG with a panel per study."""
    from jostle.engine.report import plots  # Matplotlib takes a second to import.

    panels: dict[str, list[plots.Point]] = {each.study: [] for each in entries}
    for (study, method, checkpoint), runs in _grouped(entries, lambda each: each[:3]).items():
        clean, robust = ([each.scores.accuracy[column] for each in runs] for column in (CLEAN, WORST))
        if None not in robust:
            panels[study].append(plots.Point(method, checkpoint == "last", _spread(clean), _spread(robust)))
    return plots.encode(plots.trade_off(panels), "png")


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], Key]) -> dict[Key, list[Entry]]:
    groups: dict[Key, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def _spread(shares: Sequence[Any]) -> tuple[float, float]:
    return float(np.mean(shares)), float(np.std(shares, ddof=1)) if len(shares) > 1 else 0.0


def _cell(shares: Sequence[float | None]) -> str:
    if None in shares:
        return NOT_TRUSTED
    mean, deviation = _spread(shares)
    return f"{100 * mean:.2f}" + (f" ± {100 * deviation:.2f}" if len(shares) > 1 else "")
