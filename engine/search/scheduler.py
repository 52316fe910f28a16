"""Cuts an attack's rounds into blocks. Their runs are recalled from the journal, or made on some host."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from jostle.engine.attacks.base import Rounds, Summary
from jostle.engine.attacks.outcomes import NO_OUTCOMES, Outcomes
from jostle.engine.attacks.work import ItemTable, Restarts, Round
from jostle.engine.core import tables
from jostle.engine.core.errors import InputError
from jostle.engine.optimise.precision import FULL
from jostle.engine.search import cutting
from jostle.engine.search.block import Block, Ledger
from jostle.engine.search.entries import Packed, pack
from jostle.engine.search.finishing import NearMisses
from jostle.engine.search.hosts import HostError, Hosts
from jostle.engine.search.journal import Journal, Series
from jostle.engine.search.layout import Layout
from jostle.engine.search.options import SearchOptions
from jostle.engine.search.runner import PassCounts, Runner
from jostle.engine.search.saved_breaks import distrust_what_fails, improvements
from jostle.engine.search.state import SearchState
from jostle.engine.threats import Ball, Threat
from jostle.engine.verify.verifier import Verifier

Tick = Callable[[], None]
Commit = Callable[[Outcomes, int], None]
"""Takes a block's next outcomes, and the position before which all of its runs are now done."""
# Several hosts split a block into waves, and exchange outcomes after each. The first wave has this many runs
# per lane, and waves double for as long as they take less than this many seconds.
_WAVE_RUNS, _WAVE_SECONDS = 32, 2.0
# The first is smaller if an input from each of its runs would make a larger message than this.
_WAVE_BYTES = 2**29


class Scheduler:
    """Runs rounds of work on one model, and commits their outcomes to the `SearchState`.

    `earlier` is what the processes that wrote the `journal` spent. `tick` is called a few times a second.

    Attributes:
        runner: Makes the runs of this host.
    """

    def __init__(
        self,
        threat: Threat,
        state: SearchState,
        verifier: Verifier,
        layout: Layout,
        options: SearchOptions,
        hosts: Hosts,
        tick: Tick,
        journal: Journal | None = None,
        earlier: PassCounts | None = None,
    ) -> None:
        self.runner = Runner(threat, state, verifier, layout, options, self._passes, journal is not None)
        self._state, self._verifier, self._eot, self._tick = state, verifier, options.eot, tick
        self._hosts, self._journal = hosts, journal
        self._earlier, self._others = earlier or PassCounts(), PassCounts()
        # Near misses are finished by PGD, so only a ball can be searched at a reduced precision.
        self._precision = options.precision if isinstance(threat, Ball) else FULL
        finishes = self._precision != FULL and not state.stochastic
        self._near_misses = NearMisses(state, self._precision) if finishes else None
        own = [layout.lanes, layout.capacity, bool(journal and journal.has_past)]
        lanes, capacities, pasts = zip(*hosts.gather(own), strict=True)
        self._lanes, self._replaying = np.array(lanes), any(pasts)
        self._capacity = min(capacities)

    @property
    def spent(self) -> PassCounts:
        """The cost of this process and the earlier ones, plus what the other hosts last reported."""
        parts = (self.runner.spent, self._earlier, self._others, PassCounts(forwards=self._verifier.forwards))
        return PassCounts(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))

    def begin(self) -> None:
        """Verifies the journal's breaks again. If it cannot recall runs, its breaks are added at once."""
        journal = self._journal
        if journal and journal.has_past:
            distrust_what_fails(journal, self._verifier)
        self._add(journal.leftovers() if journal and not journal.code else ())

    def run(self, rounds: Rounds) -> Summary:
        """Runs all the rounds of an attack, and returns its summary."""
        rounds = iter(rounds)
        while True:
            try:
                work = next(rounds)
            except StopIteration as end:
                return end.value or Summary()
            # Kernels that use no gradient, or that look for the boundary, depend on small differences between
            # scores, so they always get full precision.
            tolerates_rounding = work.kernel.uses_gradient and not work.kernel.leaves_ball
            self._run_round(work, self._precision if tolerates_rounding else FULL)
            if self._near_misses:
                self._run_round(self._near_misses.round()._replace(source=work.source), FULL)

    def finish(self, saved: Iterable[Outcomes] = ()) -> None:
        """Adds the breaks of the journal, and other `saved` ones, that this evaluation did not find itself.

        They come last, so that they do not change the course of the search.
        """
        journal = self._journal
        self._add(itertools.chain(journal.leftovers() if journal and journal.code else (), saved))
        self._synchronise(done=True)

    def _add(self, saved: Iterable[Outcomes]) -> None:
        chunks = improvements(saved, self._state, self._verifier)
        while (received := self._exchange(next(chunks, NO_OUTCOMES))).size:
            self._state.adopt(received._replace(passes=np.minimum(received.passes, self._passes())))

    def _run_round(self, work: Round, precision: str) -> None:
        gradients = self._state.gradients
        source = work.source or (gradients.default if work.kernel.uses_gradient else gradients.own)
        work = work._replace(source=source, draws=source.draws(min(work.draws or self._eot, self._eot)))
        if isinstance(work.items, Restarts):
            self._run_restarts(work, precision, work.items)
        elif isinstance(work.items, ItemTable):
            self._run_table(work, precision, work.items)
        else:
            items = iter(work.items)
            while some := list(itertools.islice(items, self._capacity)):
                self._run_table(work, precision, ItemTable.of(some))

    def _run_table(self, work: Round, precision: str, table: ItemTable) -> None:
        journal = self._journal

        def commit(
            rows: np.ndarray, addresses: Any, recalled: np.ndarray, outcomes: Outcomes, _: int
        ) -> None:
            outcomes, kept = self._commit(outcomes, precision)
            if journal:
                record = (addresses[outcomes.position], outcomes, kept | bool(table.listener))
                journal.record(*tables.take(record, ~np.isin(outcomes.position, recalled)))
            if table.listener and outcomes.size:
                table.listener(outcomes._replace(position=rows[outcomes.position]))

        for rows, block in cutting.from_table(table, self._state, self._capacity):
            ledger = self._ledger(block, precision)
            addresses, recalled = journal.addresses(work, block) if journal else np.zeros(0), NO_OUTCOMES
            if self._replaying:
                recalled = self._exchange(journal.recall(addresses, ledger.block) if journal else NO_OUTCOMES)
                self._preload(ledger, recalled)
            self._run_block(
                work, precision, ledger, functools.partial(commit, rows, addresses, recalled.position)
            )

    def _run_restarts(self, work: Round, precision: str, restarts: Restarts) -> None:
        restarts = restarts.only(self._state.are_unbroken(restarts.examples, restarts.eps))
        series = Series(self._journal, work, restarts) if self._journal else None
        done = np.zeros(len(restarts.examples), np.int64)
        if self._replaying:
            recalled = series.recall(self._capacity) if series else iter(())
            while (outcomes := self._exchange(next(recalled, NO_OUTCOMES))).size:
                self._commit(outcomes, precision)
            done[:] = np.frombuffer(
                b"".join(self._hosts.exchange(series.done().tobytes() if series else b"")), np.int64
            )

        def commit(pairs: np.ndarray, before: int, outcomes: Outcomes, end: int) -> None:
            outcomes, kept = self._commit(outcomes, precision)
            if series:
                series.record(pairs, before, end, outcomes, kept)

        for pairs, before, block in cutting.from_restarts(restarts, done, self._state, self._capacity):
            self._run_block(
                work, precision, self._ledger(block, precision), functools.partial(commit, pairs, before)
            )

    def _ledger(self, block: Block, precision: str) -> Ledger:
        """Opens a block. At a reduced precision, it also asks for the best iterates of near misses."""
        if np.any(block.eps > self._state.eps[-1]):
            raise InputError(
                f"the attack asks for eps {block.eps.max()!s}, which is above those of the evaluation"
            )
        if self._near_misses and precision != FULL:
            near = self._near_misses.keep_above(block.examples, block.eps)
            np.minimum(block.keep_above, near, out=block.keep_above)
        return Ledger(block, self._state.are_unbroken(block.examples, block.eps))

    def _commit(self, outcomes: Outcomes, precision: str) -> tuple[Outcomes, np.ndarray]:
        outcomes, kept = self._state.commit(outcomes)
        if self._near_misses and precision != FULL:
            self._near_misses.note(outcomes)
        return outcomes, kept

    def _run_block(self, work: Round, precision: str, ledger: Ledger, commit: Commit, start: int = 0) -> None:
        """Makes a block's runs from a position on, and commits them in order as they end.

        If a reduced precision gives NaN or dead gradients, runs are made again in float32. Where each pair
        has one run, those are the runs that failed. Otherwise they are the rest of the block, since only the
        totals of its runs are known.
        """
        block, committed, spoiled = ledger.block, start, False
        # Runs that were recalled from the journal have been through this test before.
        settled = ledger.known()
        make = self._waves if self._hosts.count > 1 else self.runner.run
        # Closing the generator stops its workers.
        with contextlib.closing(make(work, precision, ledger, range(start, block.size))) as progress:
            for end in progress:
                if end > committed and not spoiled:
                    outcomes = ledger.take(end)
                    if spoiled := precision != FULL and bool(self._maybe_spoiled(outcomes, settled).any()):
                        ledger.add(outcomes, self._state.cancels(outcomes))
                    else:
                        commit(outcomes, committed := end)
                        ledger.cancel(~self._state.are_unbroken(block.examples, block.eps))
                if spoiled and block.count > 1:
                    break
                self._tick()
        if spoiled:
            rest, again = ledger.take(block.size), self._ledger(block, FULL)
            sound = rest.found if block.count > 1 else ~self._maybe_spoiled(rest, settled)
            self._preload(again, tables.take(rest, sound))
            self._run_block(work, FULL, again, commit, committed)

    def _preload(self, ledger: Ledger, outcomes: Outcomes) -> None:
        """Gives a new ledger the outcomes of runs that have already been made."""
        ledger.add(outcomes, self._state.cancels(outcomes))
        ledger.skip_known()

    def _maybe_spoiled(self, outcomes: Outcomes, settled: np.ndarray) -> np.ndarray:
        """Whether each run saw NaN, or its example only zero gradients, and the example stays unbroken."""
        signal = self._state.searched_radius()
        np.maximum.at(signal, outcomes.example[outcomes.had_signal], outcomes.eps[outcomes.had_signal])
        failed = (
            (outcomes.inconclusive_from < np.inf)
            | (outcomes.bad_gradients > 0)
            | (signal[outcomes.example] < outcomes.eps)
        )
        broken = np.isin(outcomes.example, outcomes.example[outcomes.broke])
        return np.asarray(failed & ~broken & ~np.isin(outcomes.position, settled))

    def _waves(self, work: Round, precision: str, ledger: Ledger, positions: range) -> Generator[int]:
        """Deals each wave to the hosts in proportion to their lanes. Yields the position that is done."""
        block, own, start, lanes = ledger.block, self._hosts.index, positions.start, int(self._lanes.sum())
        fitting = _WAVE_BYTES // (4 * math.prod(self._state.data.inputs.shape))
        runs = max(min(_WAVE_RUNS * lanes, fitting), 2 * lanes)
        while start < block.size:
            # A host's breaks must cancel nothing in the ledger until every host knows of them.
            wanted, started, local = ledger.wanted(start), time.perf_counter(), ledger.fork()
            first, last = wanted.before(start), min(wanted.before(start) + runs, wanted.before(block.size))
            shares = first + (last - first) * np.cumsum([0, *self._lanes]) // self._lanes.sum()
            ends = [min(wanted.position(index), block.size) for index in shares.tolist()]
            plan = hash((block.examples.sum().item(), *ends))
            with contextlib.closing(
                self.runner.run(work, precision, local, range(*ends[own : own + 2]))
            ) as progress:
                for _ in progress:
                    # This way a lost host is noticed at once, however long the wave takes.
                    self._synchronise(False, plan)
                    yield start
            while not self._synchronise(True, plan):
                yield start
            received = self._exchange(local.take(block.size))
            ledger.add(received, self._state.cancels(received))
            if (
                max(self._hosts.gather(time.perf_counter() - started)) < _WAVE_SECONDS
                and not received.found.any()
            ):
                runs *= 2
            yield (start := ends[-1])

    def _synchronise(self, done: bool, plan: int = 0) -> bool:
        """Exchanges costs between hosts, checks their `plan`, and returns whether all are `done`."""
        spent = self.runner.spent
        counts = [spent.forwards + self._verifier.forwards, spent.backwards, spent.idle, spent.rejected]
        reports = self._hosts.gather([done, plan, counts])
        if any(theirs != plan for _, theirs, _ in reports):
            raise HostError("the hosts planned different work; they must run the same code on the same model")
        others = [spent for host, (_, _, spent) in enumerate(reports) if host != self._hosts.index]
        self._others = PassCounts(*map(sum, zip(*others, strict=True)))
        return all(finished for finished, _, _ in reports)

    def _passes(self) -> int:
        parts = (self.runner.spent, self._earlier, self._others)
        return self._verifier.forwards + sum(spent.forwards + spent.backwards for spent in parts)

    def _exchange(self, outcomes: Outcomes) -> Outcomes:
        """Returns the outcomes of all the hosts."""
        if self._hosts.count == 1:
            return outcomes
        messages = self._hosts.exchange(pack(outcomes.position, outcomes) if outcomes.size else b"")
        return tables.join([NO_OUTCOMES, *(Packed.from_bytes(each).load() for each in messages if each)])
