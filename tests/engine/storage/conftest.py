import numpy as np
import pytest

from jostle.engine.search.worker import Worker
from jostle.engine.storage import checkpoint


@pytest.fixture
def quick_saves(monkeypatch):
    """Progress is saved at every tick, trips are short, and no report is drawn."""
    monkeypatch.setattr(checkpoint.Checkpointer, "due", True)
    monkeypatch.setattr("jostle.engine.search.runner._TICK_SECONDS", 0.01)
    monkeypatch.setattr("jostle.engine.search.worker._TRIP_SECONDS", (0.002, 0.002))
    monkeypatch.setattr("jostle.engine.report.pages.refresh", lambda *_: None)


@pytest.fixture
def started(monkeypatch):
    """Lists the runs that lanes start."""
    runs, advance = [], Worker._advance

    def watched(worker, max_steps):
        ledger, before = worker._dealer.ledger, worker._ranges
        numberings = [ledger.wanted(dealt.start) for dealt in before]
        trip = advance(worker, max_steps)
        for wanted, old, new in zip(numberings, before, worker._ranges, strict=True):
            numbers = range(wanted.before(old.start), wanted.before(min(new.start, old.stop)))
            positions = np.array([*map(wanted.position, numbers)], int)
            block, made = ledger.block, ledger.block.describe(positions)
            rows = block.first[positions % block.pairs] + positions // block.pairs
            ranks = block.runs.rank.take(rows, mode="wrap")
            runs.extend(zip(made.example, made.eps, made.name, made.restart, ranks, strict=True))
        return trip

    monkeypatch.setattr(Worker, "_advance", watched)
    return runs
