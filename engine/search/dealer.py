"""Shares out a range of a block's positions among the workers of one host, as they ask for more."""

import threading

import numpy as np

from jostle.engine.search.block import MAX_POSITIONS, Ledger


class Dealer:
    """Hands out positions in order, and knows up to which one all the runs have been reported."""

    def __init__(self, ledger: Ledger, positions: range, workers: int) -> None:
        self.ledger, self._next, self._stop, self._workers = ledger, positions.start, positions.stop, workers
        self._lock = threading.Lock()
        # For each worker, the first position that it has been given and has not reported.
        self._unreported: dict[object, int] = {}

    @property
    def has_more(self) -> bool:
        return self._next < self._stop

    @property
    def done(self) -> int:
        """Every run before this position has been reported to the ledger, or was cancelled."""
        with self._lock:
            return min(self._next, *self._unreported.values(), self._stop)

    def pairs(self) -> np.ndarray:
        """Returns the pairs that have a wanted run among the positions that are left."""
        live, pairs = self.ledger.wanted(self._next)
        return np.compress((live - self._next) % pairs < self._stop - self._next, live)

    def deal(self, worker: object, free: list[int], least: int, most: int) -> list[range]:
        """Returns a range of positions for each of a worker's devices that has run out of work.

        Args:
            worker: Who asks.
            free: How many lanes are free on each of those devices. If there are not enough runs to fill them
                all, the devices get equal shares.
            least: How many runs are worth a trip.
            most: How many runs a device is expected to get through before it asks again. Towards the end it
                gets fewer, so that the workers finish together.
        """
        with self._lock:
            self._unreported[worker] = min(self._unreported.get(worker, MAX_POSITIONS), self._next)
            wanted, ranges = self.ledger.wanted(self._next), []
            index, end = wanted.before(self._next), wanted.before(self._stop)
            for number, lanes in enumerate(free):
                left, devices = end - index, len(free) - number
                share = min(most, max(least, left // (devices * (self._workers + 1)))) // lanes * lanes
                index += min(max(share, lanes), -(-left // devices))
                start, self._next = self._next, min(wanted.position(index), self._stop)
                ranges.append(range(start, self._next))
            return ranges

    def report(self, worker: object, unfinished: int) -> None:
        """Notes that the ledger has all of a worker's runs before the position `unfinished`."""
        with self._lock:
            self._unreported[worker] = unfinished
