"""The one loop: has each item of a round recalled from the journal, run here, or run on another host."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from jostle.engine.attacks.base import Item, Round
from jostle.engine.hosts import HostError, Hosts
from jostle.engine.search.crew import Crew, Meter, Settings, Tick
from jostle.engine.search.earlier import distrust_what_fails, improvements
from jostle.engine.search.entries import Entry, Packed, pack
from jostle.engine.search.journal import NOTHING_NEW, Journal
from jostle.engine.search.layout import Layout
from jostle.engine.search.ledger import Ledger, Ticket
from jostle.engine.threats import Threat
from jostle.engine.verifier import Verifier

# Hosts share out this many runs per lane at a time, so that lanes seldom wait for the last of them...
_WAVE_RUNS, _LEAST_WAVE_RUNS = 32, 2
# ...unless that many inputs would make too large a message.
_WAVE_BYTES = 2**29


class Scheduler:
    """Runs rounds of work on one model, and writes what comes of them in the ledger.

    `earlier` is what the processes that wrote the `journal` spent.

    Attributes:
        crew: The lanes of this host.
    """

    def __init__(
        self,
        threat: Threat,
        ledger: Ledger,
        verifier: Verifier,
        layout: Layout,
        settings: Settings,
        hosts: Hosts,
        journal: Journal | None = None,
        earlier: Meter | None = None,
    ) -> None:
        self.crew = Crew(threat, ledger, verifier, layout, settings, self._passes)
        self._earlier = earlier or Meter()
        self._ledger, self._verifier, self._eot = ledger, verifier, settings.eot
        self._hosts, self._journal, self._others = hosts, journal, Meter()
        ledger.recorder = journal.record if journal else None
        lanes, pasts = zip(*hosts.gather([layout.lanes, bool(journal and journal.has_past)]), strict=True)
        fitting = _WAVE_BYTES // (4 * math.prod(ledger.data.inputs.shape))
        self._wave_size = max(min(_WAVE_RUNS * sum(lanes), fitting), _LEAST_WAVE_RUNS * sum(lanes))
        self._replaying = any(pasts)

    @property
    def spent(self) -> Meter:
        """Of this process and the earlier ones, with the passes of the other hosts as last heard."""
        parts = (self.crew.meter, self._earlier, self._others, Meter(forwards=self._verifier.forwards))
        return Meter(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))

    def run(self, work: Round, tick: Tick = lambda: None) -> None:
        """Runs a round to its end, calling `tick` a few times a second."""
        lenses = self._ledger.lenses
        lens = work.lens or (lenses.default if work.kernel.uses_gradient else lenses.own)
        work = work._replace(lens=lens, draws=lens.draws(min(work.draws or self._eot, self._eot)))
        tickets = self._tickets(work)
        if self._hosts.count == 1:
            self.crew.run(work, self._not_recalled(tickets), tick)
            return
        while wave := list(itertools.islice(tickets, self._wave_size)):
            self._run_wave(work, wave, tick)

    def begin(self) -> None:
        """Verifies the journal's breaks again. If it can recall no run, they count from the start."""
        journal = self._journal
        if journal and journal.has_past:
            distrust_what_fails(journal, self._verifier, self._ledger.stochastic)
        self._add(journal.leftovers() if journal and not journal.code else ())

    def finish(self, saved: Iterable[Entry] = ()) -> None:
        """Adds the breaks of the journal, and other `saved` ones, that this evaluation did not come to.

        They come last, so that the search is the one that it would have been without them.
        """
        journal = self._journal
        self._add(itertools.chain(journal.leftovers() if journal and journal.code else (), saved))
        self._pulse(done=True)

    def _add(self, entries: Iterable[Entry]) -> None:
        chunks = improvements(entries, self._ledger, self._verifier)
        while heard := list(itertools.chain(*self._exchange(next(chunks, [])))):
            for _, ticket, outcome, passes in heard:
                self._ledger.issue(ticket)
                self._ledger.settle(ticket, outcome, min(passes, self._passes()))

    def _pulse(self, done: bool, plan: int = 0) -> bool:
        """Learns what the other hosts have spent. Returns whether all are `done`."""
        meter = self.crew.meter
        counts = [meter.forwards + self._verifier.forwards, meter.backwards, meter.idle, meter.rejected]
        reports = self._hosts.gather([done, plan, counts])
        if any(theirs != plan for _, theirs, _ in reports):
            raise HostError("the hosts planned different work; they must run the same code on the same model")
        others = [spent for host, (_, _, spent) in enumerate(reports) if host != self._hosts.index]
        self._others = Meter(*map(sum, zip(*others, strict=True)))
        return all(finished for finished, _, _ in reports)

    def _passes(self) -> int:
        meters = (self.crew.meter, self._earlier, self._others)
        return self._verifier.forwards + sum(meter.forwards + meter.backwards for meter in meters)

    def _tickets(self, work: Round) -> Iterator[Ticket]:
        wanted = (item for item in work.items if self._ledger.is_unbroken(item.example, item.eps))
        addressed: Iterable[tuple[Item, object]] = (
            self._journal.addresses(work, wanted) if self._journal else zip(wanted, itertools.repeat(None))
        )
        for item, address in addressed:
            yield Ticket(
                item.example,
                item.eps,
                np.inf if work.kernel.leaves_ball else item.eps,
                item.run.name,
                work.kernel.uses_gradient,
                item.run.restart,
                item.listener,
                item.keep_above,
                item,
                address,
            )

    def _not_recalled(self, tickets: Iterator[Ticket]) -> Iterator[Ticket]:
        """Issues tickets as they are asked for, and settles at once those that the journal knows."""
        for ticket in tickets:
            known = self._journal.recall(ticket) if self._journal and self._replaying else None
            if known is None:
                self._ledger.issue(ticket)
                yield ticket
            elif known[0] is not NOTHING_NEW:
                self._ledger.issue(ticket)
                self._ledger.settle(ticket, *known)

    def _run_wave(self, work: Round, wave: list[Ticket], tick: Tick) -> None:
        """Deals out the tickets in turn, so that hosts have equal shares however few examples are left."""
        hosts, journal = self._hosts, self._journal
        tick()
        for ticket in wave:
            self._ledger.issue(ticket)
        if self._replaying:
            recalled = (
                (place, ticket, journal and journal.recall(ticket)) for place, ticket in enumerate(wave)
            )
            self._settle(wave, [Entry(place, ticket, *known) for place, ticket, known in recalled if known])
        open_ = [place for place, ticket in enumerate(wave) if not ticket.cancelled and not ticket.outcome]
        own = [(place, wave[place]) for place in open_[hosts.index :: hosts.count]]
        plan = hash(tuple((wave[place].example, wave[place].eps) for place in open_))

        def stay_in_touch() -> None:
            # So that the loss of a host is noticed at once, however long the wave.
            tick()
            self._pulse(False, plan)

        self.crew.run(work, (ticket for _, ticket in own), stay_in_touch)
        while not self._pulse(True, plan):
            tick()
        ended = [(place, ticket, ticket.outcome) for place, ticket in own if not ticket.cancelled]
        self._settle(wave, [Entry(place, ticket, end, self._passes()) for place, ticket, end in ended if end])

    def _settle(self, wave: list[Ticket], own: list[Entry]) -> None:
        """Tells the other hosts how some of a wave's runs ended, and takes in what they tell."""
        for place, _, outcome, passes in itertools.chain(*self._exchange(own)):
            if wave[place].outcome is None:
                self._ledger.settle(wave[place], outcome, passes)

    def _exchange(self, entries: list[Entry]) -> list[Packed]:
        return list(map(Packed.from_bytes, self._hosts.exchange(pack(entries))))
