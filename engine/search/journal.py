"""The record of the runs that an evaluation has finished, so that none is made twice.

Attacks plan from outcomes alone. So a resumed or extended evaluation plans again from the start, is given the
recorded outcome of every run that it has made before, and ends as if it had never stopped. A run's address
includes a digest of the code that made it, so only the breaks are reused from runs of other code.
"""

import secrets
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from jostle.engine.attacks.outcomes import NO_OUTCOMES, Outcomes
from jostle.engine.attacks.work import Restarts, Round
from jostle.engine.core import tables
from jostle.engine.core.random import digest, digest_rows
from jostle.engine.search.block import Block
from jostle.engine.search.entries import Arrays, Packed

# A row of a tally holds the number of runs, and then these columns of `Outcomes`, added up in these ways.
_TOTALS = {
    "queries": np.add,
    "margin": np.maximum,
    "had_signal": np.maximum,
    "inconclusive_from": np.minimum,
    "bad_gradients": np.add,
}
_NO_RUNS = np.array([0, 0, -np.inf, 0, np.inf, 0])
_ENTRY_BYTES = 2**7
# Saved candidates are read this many at a time.
_CHUNK = 256


class Journal:
    """Holds what earlier processes recorded, and collects what this one finishes.

    Attributes:
        code: Identifies the code that makes the runs. It is None if that is unknown, as for a user's attack.
            No run is then recalled, and only those that found something are recorded.
        earlier_tallies: The tallies that were saved. `Series` describes them.
        tallies: The same, with the runs of this process.
        unsaved_bytes: Roughly the size of what `take` would return.
        has_news: Whether this process has recorded a run.
    """

    def __init__(self, examples: int, code: str | None, segments: Sequence[Packed], tallies: Arrays) -> None:
        self.examples, self.code, self._segments = examples, code, segments
        self._salt = code or secrets.token_hex()
        self.earlier_tallies, self.tallies = tallies, {name: rows.copy() for name, rows in tallies.items()}
        # The saved runs, in order of address: where each lies, and whether it has been recalled. If a run was
        # saved twice, the later one counts.
        saved = [segment.arrays["addresses"] for segment in segments]
        self._starts = np.cumsum([0, *map(len, saved)])
        self._addresses, last = np.unique(
            np.concatenate([np.zeros(0, np.uint64), *saved])[::-1], return_index=True
        )
        self._rows, self._recalled = self._starts[-1] - 1 - last, np.zeros(len(last), bool)
        self._forgotten = np.zeros(examples, bool)
        self._unsaved: list[tuple[np.ndarray, Outcomes]] = []
        self.unsaved_bytes, self.has_news = 0, False

    @property
    def has_past(self) -> bool:
        return bool(self.code and (len(self._addresses) or self.earlier_tallies))

    def identify(self, work: Round, series: str | None = None) -> int:
        """Returns a digest of what the runs of a round share, and that decides how they end."""
        assert work.source is not None
        return digest(
            self._salt, work.kernel, work.source.name, work.source.heeds_refusal, work.draws, series
        )

    def addresses(self, work: Round, block: Block) -> np.ndarray:
        """Returns the address of each run of a block that has one per pair."""
        starts = np.zeros(block.pairs, np.int64)
        if block.starts:
            given = block.starts(np.arange(block.pairs))
            starts[:] = [-1 if x is None else zlib.crc32(np.ascontiguousarray(x).data) for x in given]
        runs, shared = block.runs, np.uint64(self.identify(work))
        settings = (runs.name, runs.restart, runs.queries, runs.rank, *runs.knobs.T)
        return digest_rows(block.examples, block.eps, *settings, starts, shared)

    def recall(self, addresses: np.ndarray, block: Block) -> Outcomes:
        """Returns the runs of such a block that have been made before, with their positions in it."""
        pairs, _, known = self.find(addresses, np.ones(block.pairs, int), block.examples)
        lacks_best_x = ~known.broke & ~known.has_best_x & (known.margin > block.keep_above[pairs])
        return tables.take(known._replace(position=pairs), ~lacks_best_x)

    def find(
        self, first: np.ndarray, counts: np.ndarray, examples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Outcomes]:
        """Recalls the saved runs in ranges of addresses, each of which is about one of `examples`.

        Returns:
            For each run, its range and its place in that; and the runs.
        """
        counts = np.where(self._forgotten[examples], 0, counts).astype(np.uint64)
        low, high = np.searchsorted(self._addresses, [first, first + counts])
        ranges = np.repeat(np.arange(len(first)), high - low)
        found = low[ranges] + tables.occurrence(ranges)
        self._recalled[found] = True
        return ranges, (self._addresses[found] - first[ranges]).astype(np.int64), self._load(found)

    def forget(self, examples: np.ndarray) -> None:
        """Discards these examples' recorded runs, so that all of them are made again."""
        self._forgotten[examples] = True
        for rows in (*self.tallies.values(), *self.earlier_tallies.values()):
            rows[examples] = _NO_RUNS

    def leftovers(self) -> Iterator[Outcomes]:
        """Yields the earlier runs that found something, and have not been recalled."""
        saved = np.concatenate([np.zeros(0, int), *(segment.candidates for segment in self._segments)])
        counts = saved[self._rows]
        for which in range(counts.max(initial=0)):
            left = np.flatnonzero(~self._recalled & (counts > which))
            left = left[np.argsort(self._rows[left])]
            for start in range(0, len(left), _CHUNK):
                yield self._load(left[start : start + _CHUNK], which)

    def record(self, addresses: np.ndarray, outcomes: Outcomes, kept: np.ndarray) -> None:
        """Records committed runs. Only the candidates that are `kept` are stored."""
        outcomes = outcomes._replace(distance=np.where(kept, outcomes.distance, np.inf))
        if not self.code:
            addresses, outcomes = tables.take((addresses, outcomes), outcomes.found)
        if outcomes.size:
            self._unsaved.append((addresses, outcomes))
            inputs = [*outcomes.x_adv[outcomes.found], *outcomes.best_x[outcomes.has_best_x]]
            self.unsaved_bytes += _ENTRY_BYTES * outcomes.size + sum(x.nbytes for x in inputs)
            self.has_news = True

    def take(self) -> tuple[np.ndarray, Outcomes]:
        """Returns the runs recorded since the last call, after their addresses."""
        unsaved, self._unsaved, self.unsaved_bytes = self._unsaved, [], 0
        return tables.join([(np.zeros(0, np.uint64), NO_OUTCOMES), *unsaved])

    def _load(self, found: np.ndarray, which: int = 0) -> Outcomes:
        """Reads some of the saved runs, given by their places in the order of addresses."""
        rows = self._rows[found]
        segments = np.searchsorted(self._starts, rows, "right") - 1
        parts = [
            self._segments[i].load(rows[segments == i] - self._starts[i], which) for i in np.unique(segments)
        ]
        return tables.take(
            tables.join([NO_OUTCOMES, *parts]), np.argsort(np.argsort(segments, kind="stable"))
        )


class Series:
    """The journal's record of one round of `Restarts`.

    Runs that have no input to show are only added up, in a tally per epsilon with a row per example. So the
    journal does not grow with the number of restarts. The others have addresses: that of a pair's first run,
    plus their number.
    """

    def __init__(self, journal: Journal, work: Round, restarts: Restarts) -> None:
        self._journal, self._examples, self._eps = journal, restarts.examples, restarts.eps
        self._uses_gradient, self._leaves_ball = work.kernel.uses_gradient, work.kernel.leaves_ball
        shared = journal.identify(work, restarts.series)
        self._names = {eps: f"{shared:016x} {eps!r}" for eps in np.unique(restarts.eps).tolist()}
        # Halved, so that adding a run's number cannot overflow.
        self._first = digest_rows(self._examples, self._eps, np.uint64(shared)) // np.uint64(2)
        self._earlier = np.tile(_NO_RUNS, (len(self._examples), 1))
        for eps, name in self._names.items():
            if name in journal.earlier_tallies:
                self._earlier[self._eps == eps] = journal.earlier_tallies[name][
                    self._examples[self._eps == eps]
                ]

    def done(self) -> np.ndarray:
        """Returns how many runs each pair has had."""
        return self._earlier[:, 0].astype(np.int64)

    def recall(self, most: int) -> Iterator[Outcomes]:
        """Yields the earlier outcomes in order, for about `most` pairs at a time."""
        begun = np.flatnonzero(self.done())
        groups = self._examples[begun] // max(most // max(len(self._names), 1), 1)
        for group in np.unique(groups):
            pairs = begun[groups == group]
            ranges, numbers, known = self._journal.find(
                self._first[pairs], self.done()[pairs], self._examples[pairs]
            )
            about = {
                "example": self._examples[pairs],
                "eps": self._eps[pairs],
                "name": "",
                "uses_gradient": self._uses_gradient,
            }
            about |= {"reach": np.inf} if self._leaves_ball else {}
            totals = Outcomes.of(
                len(pairs), **about, **dict(zip(_TOTALS, self._earlier[pairs, 1:].T, strict=True))
            )
            outcomes = tables.join([totals, tables.take(known, np.lexsort((ranges, numbers)))])
            yield outcomes._replace(position=np.arange(outcomes.size))

    def record(self, pairs: np.ndarray, before: int, end: int, outcomes: Outcomes, kept: np.ndarray) -> None:
        """Records a block up to the position `end`. Its `pairs` had already had `before` runs."""
        journal, (numbers, rows) = self._journal, np.divmod(outcomes.position, len(pairs))
        listed = kept | outcomes.has_best_x
        addresses = self._first[pairs[rows]] + (before + numbers).astype(np.uint64)
        # These come first: an interrupt must not leave a run counted as done and its break unrecorded.
        journal.record(*tables.take((addresses, outcomes, kept), listed))
        done = before + (end - np.arange(len(pairs)) + len(pairs) - 1) // len(pairs)
        for eps, name in self._names.items() if journal.code else ():
            if name not in journal.tallies:
                journal.tallies[name] = np.tile(_NO_RUNS, (journal.examples, 1))
            tally = journal.tallies[name]
            part, here = tables.take(outcomes, ~listed & (outcomes.eps == eps)), self._eps[pairs] == eps
            for column, (field, combine) in enumerate(_TOTALS.items(), 1):
                combine.at(tally[:, column], part.example, getattr(part, field).astype(float))
            np.maximum.at(tally[:, 0], self._examples[pairs[here]], done[here].astype(float))
            journal.has_news = True
