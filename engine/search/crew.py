"""The lanes of one host: hands them tickets, has their candidates verified, retires and refills them."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jostle.engine import findings
from jostle.engine.adaptive.lenses import Lens
from jostle.engine.attacks.base import Kernel, Round
from jostle.engine.classifier import Classifier
from jostle.engine.errors import InputError
from jostle.engine.findings import Finding
from jostle.engine.search.harvest import harvest
from jostle.engine.search.layout import Layout
from jostle.engine.search.ledger import Ledger, Outcome, Ticket
from jostle.engine.search.oracle import Oracle
from jostle.engine.search.pool import Controls, Pool
from jostle.engine.search.stream import Stream
from jostle.engine.threats import Threat
from jostle.engine.tuning.freeze import Frozen, as_given
from jostle.engine.tuning.precision import FULL, PRECISIONS, frozen_at
from jostle.engine.verifier import Verifier

_TICK_SECONDS = 0.2
_SMALL_MODEL_LANES = 32
# Rewriting a model may change its logits by this share of their range, for rounding.
_REWRITE_TOLERANCE = 1e-3
# A near miss holds up its example's later outcomes, so it waits for at most this many runs per lane.
_NEAR_MISS_WAIT = 64
Tick = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How the search runs.

    Attributes:
        eot: Draws per query.
        precision: One of `PRECISIONS`.
        refusal_unit: The typical size of the model's score for refusing an input.
        early_exit: Whether a lane stops at a break. Off only to measure throughput.
    """

    eot: int = 1
    precision: str = FULL
    refusal_unit: float = 1.0
    early_exit: bool = True


@dataclasses.dataclass
class Meter:
    """What the search of one host has spent, with the meanings of `Cost`."""

    forwards: int = 0
    backwards: int = 0
    idle: int = 0
    rejected: int = 0
    compile_seconds: float = 0.0
    stepping_seconds: float = 0.0


class _OutOfMemory(Exception):
    """The lanes did not fit. Nothing else was harmed, so a smaller pool can take over their tickets."""


@contextlib.contextmanager
def _on_lanes() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise _OutOfMemory from error
        raise


class Crew:
    """Runs tickets on this host's devices, and settles them in the ledger.

    Attributes:
        layout: The lanes, which are halved whenever memory runs out.
        lock: Is held while the ledger or the meter changes.
        queries: How many the lanes have made, in finished runs and in unfinished ones.
    """

    def __init__(
        self,
        threat: Threat,
        ledger: Ledger,
        verifier: Verifier,
        layout: Layout,
        settings: Settings,
        passes: Callable[[], int],
    ) -> None:
        self.meter, self.layout, self.lock = Meter(), layout, threading.Lock()
        self._threat, self._ledger, self._verifier, self._settings = threat, ledger, verifier, settings
        self._passes, self.queries = passes, 0
        self._streams: dict[tuple[Kernel[Any], Lens, str, Layout], list[Stream]] = {}
        self._near_misses: list[Ticket] = []
        self._stop = threading.Event()

    def run(self, work: Round, tickets: Iterator[Ticket], tick: Tick) -> None:
        """Settles all of `tickets`, calling `tick` a few times a second. `work` has a lens and draws.

        Rounding hides the small differences of score by which some kernels steer, so they get full
        precision. The others have their near misses run again at full precision.
        """
        rough = work.kernel.uses_gradient and not work.kernel.leaves_ball
        precision = self._settings.precision if rough else FULL
        while first := next((ticket for ticket in tickets if not ticket.cancelled), None):
            self._complete(work, precision, self._until_due(itertools.chain([first], tickets)), tick)
            again, self._near_misses = self._near_misses, []
            if again:
                self._complete(work, FULL, iter(again), tick)

    def _until_due(self, tickets: Iterator[Ticket]) -> Iterator[Ticket]:
        waited = 0
        while waited < _NEAR_MISS_WAIT * self.layout.lanes and (ticket := next(tickets, None)):
            waited += bool(self._near_misses)
            yield ticket

    def _complete(self, work: Round, precision: str, tickets: Iterator[Ticket], tick: Tick) -> None:
        while True:
            first = list(itertools.islice(tickets, self.layout.lanes))
            layout, tickets = self.layout.fitted(len(first)), itertools.chain(first, tickets)
            with contextlib.suppress(_OutOfMemory):
                return self._drive_all(work, precision, layout, tickets, tick)
            # Outside the handler, so that its traceback no longer keeps the old pool alive.
            tickets = itertools.chain(self._shrink(work), tickets)

    def _shrink(self, work: Round) -> list[Ticket]:
        """Halves the lanes, and returns the tickets that they held."""
        if (smaller := self.layout.halved()) is None:
            raise InputError("the device runs out of memory on a single example of this model")
        streams = itertools.chain.from_iterable(self._streams.values())
        held = [ticket for stream in streams for ticket in stream.tickets if ticket]
        lenses = filter(None, [work.lens, *(lens for _, lens, _, _ in self._streams)])
        models = [self._ledger.lenses.true, *(model for lens in lenses for model in (lens.model, lens.guide))]
        for model in filter(None, models):
            model.forget("frozen", "agrees", "pool", "weights")
        self._streams.clear()
        self._ledger.findings.append(findings.out_of_memory(self.layout.lanes, smaller.lanes))
        self.layout = smaller
        return held

    def _drive_all(
        self, work: Round, precision: str, layout: Layout, tickets: Iterator[Ticket], tick: Tick
    ) -> None:
        assert work.lens is not None
        assert work.draws is not None
        controls = self._controls(work, precision, layout.per_device)
        with _on_lanes():
            streams = self._prepare(work.kernel, work.lens, precision, layout, controls)
        price = work.lens.passes(work.draws, work.kernel.uses_gradient)
        self._stop.clear()
        with concurrent.futures.ThreadPoolExecutor(len(streams)) as executor:
            try:
                futures = [
                    executor.submit(self._drive, each, tickets, controls, price, precision)
                    for each in streams
                ]
                pending = set(futures)
                while pending:
                    tick()
                    done, pending = concurrent.futures.wait(pending, _TICK_SECONDS, "FIRST_EXCEPTION")
                    if any(future.exception() for future in done):
                        break
            finally:
                self._stop.set()
        # Any other failure goes first, since it may have cut the tickets short.
        for future in sorted(futures, key=lambda future: isinstance(future.exception(), _OutOfMemory)):
            future.result()
        tick()

    def _controls(self, work: Round, precision: str, lanes: int) -> Controls:
        settings = self._settings
        # A trip to the host is worth a few steps of an accelerator's pool, or of a small model's. In a long
        # series the wait is paid once, since lanes that restart together go on to finish together.
        patient = self.layout.platform != "cpu" or (work.series is not None and lanes >= _SMALL_MODEL_LANES)
        return Controls(
            draws=np.int32(work.draws or 1),
            clearance=np.float32(PRECISIONS[precision].clearance),
            pause=np.bool_(settings.early_exit and not self._ledger.stochastic),
            patience=np.int32(2 * lanes if patient else max(lanes // 4, 1)),
            refusal_unit=np.float32(settings.refusal_unit),
        )

    def _prepare(
        self, kernel: Kernel[Any], lens: Lens, precision: str, layout: Layout, controls: Controls
    ) -> list[Stream]:
        """Returns the streams of a kernel, lens and precision, with their programs compiled."""
        if (key := (kernel, lens, precision, layout)) in self._streams:
            return self._streams[key]
        started = time.perf_counter()
        ledger = self._ledger
        owner: Classifier = ledger.lenses.true
        guide = self._frozen(lens.guide, layout, precision) if lens.guide else None
        oracle = Oracle(lens, self._frozen(lens.model, layout, precision), guide)
        pool = owner.cached(
            ("pool", layout, kernel, oracle), lambda: Pool(kernel, oracle, ledger.classes, layout)
        )
        weights = owner.cached(("weights", layout.devices, oracle), lambda: pool.replicate(oracle.weights))
        spare, *streams = (
            Stream(pool, layout.pool_size, weights, self._threat, ledger) for _ in range(layout.streams + 1)
        )
        # With no work these calls only compile, side by side, what each stream would otherwise compile.
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            refilled = executor.submit(spare.start, [])
            streams[0].advance(controls)
            refilled.result()
        self.meter.compile_seconds += time.perf_counter() - started
        return self._streams.setdefault(key, streams)

    def _frozen(self, model: Classifier, layout: Layout, precision: str) -> Frozen:
        """Returns the model rewritten for speed if that gives the model's own logits, or else as it is."""
        shape = self._ledger.data.inputs.shape
        frozen = frozen_at(model, layout.per_device, shape, layout.platform, precision)
        tolerance = _REWRITE_TOLERANCE + 4 * PRECISIONS[precision].near_miss

        def agrees() -> bool:
            return self._verifier.agrees(model, frozen.forward, layout.per_device, tolerance)

        # Host code that draws its own random numbers never answers the same twice.
        if (model.stochastic and model.calls_back(shape)) or model.cached(("agrees", frozen), agrees):
            return frozen
        self._note(findings.REWRITE_DIFFERS)
        return model.cached(
            ("frozen", layout.per_device, shape), lambda: as_given(model.trace(layout.per_device, shape))
        )

    def _drive(
        self,
        stream: Stream,
        tickets: Iterator[Ticket],
        controls: Controls,
        price: tuple[int, int],
        precision: str,
    ) -> None:
        """Keeps one pool full until the tickets run out. A query costs `price` passes of each kind."""
        made = np.zeros(len(stream.tickets), np.int64)
        while not self._stop.is_set():
            with self.lock:
                slots = stream.take(tickets)
            if not any(stream.tickets):
                return
            with _on_lanes():
                if slots:
                    stream.start(slots)
                record, lane_steps, seconds = stream.advance(controls)
                outcomes = harvest(stream, record, self._verifier, self._ledger.stochastic)
            made[slots], held = 0, [slot for slot, ticket in enumerate(stream.tickets) if ticket]
            queries, made = int(np.sum((np.asarray(record.queries) - made)[held])), np.array(record.queries)
            with self.lock:
                self.meter.forwards += lane_steps * price[0]
                self.meter.backwards += lane_steps * price[1]
                self.meter.idle += (lane_steps - queries) * sum(price)
                self.queries += queries
                self.meter.rejected += int(stream.rejected.sum())
                if stream.misled:
                    self._note(findings.REJECTED_BREAKS)
                self.meter.stepping_seconds += seconds / self.layout.streams
                for slot, outcome in outcomes.items():
                    self._settle(stream.held(slot), outcome, precision)
                    stream.tickets[slot] = None

    def _note(self, finding: Finding) -> None:
        if finding not in self._ledger.findings:
            self._ledger.findings.append(finding)

    def _settle(self, ticket: Ticket, outcome: Outcome, precision: str) -> None:
        ledger = self._ledger
        if precision != FULL and not ledger.stochastic and not outcome.candidates:
            reach = PRECISIONS[precision].near_miss * ledger.size[ticket.example]
            troubled = outcome.doubt < np.inf or outcome.bad_gradients or not outcome.informed
            if outcome.margin > -reach or troubled:
                self._near_misses.append(ticket)
                return
        ledger.settle(ticket, outcome, self._passes())
