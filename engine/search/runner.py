"""Makes a block's runs on this host, on one thread per worker, and recovers when memory runs out."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np

from jostle.engine.attacks.kernel import Kernel
from jostle.engine.attacks.work import Round
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import InputError
from jostle.engine.core.findings import Finding
from jostle.engine.gradients import soft_gates
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.optimise import compiling
from jostle.engine.optimise.freeze import Frozen, as_given
from jostle.engine.optimise.precision import PRECISIONS, frozen_at
from jostle.engine.search.block import Ledger
from jostle.engine.search.dealer import Dealer
from jostle.engine.search.held import Judge
from jostle.engine.search.lanes import MASKED, Controls, Stepper
from jostle.engine.search.layout import Layout
from jostle.engine.search.options import SearchOptions
from jostle.engine.search.oracle import Oracle
from jostle.engine.search.pool import Pool
from jostle.engine.search.pool_sizes import PoolSizes, Timings
from jostle.engine.search.state import SearchState
from jostle.engine.search.tasks import ResidentInputs, task_table
from jostle.engine.search.worker import Arguments, Stopwatch, Worker
from jostle.engine.threats import Threat, records
from jostle.engine.verify.verifier import Verifier

_TICK_SECONDS = 0.2
_FEW_CLASSES = 100
# Rewriting a model may change its logits by this share of their range, for rounding.
_REWRITE_TOLERANCE = 1e-3


@dataclasses.dataclass
class PassCounts:
    """What the search of one host has spent. The fields mean the same as those of `Cost`."""

    forwards: int = 0
    backwards: int = 0
    idle: int = 0
    rejected: int = 0
    compile_seconds: float = 0.0
    stepping_seconds: float = 0.0


class _OutOfMemory(Exception):
    """The lanes did not fit in memory. A smaller pool makes the runs that had not been reported again."""


@contextlib.contextmanager
def _on_lanes() -> Iterator[None]:
    """Turns the errors by which JAX and Python report a lack of memory into `_OutOfMemory`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise _OutOfMemory from error
        raise


class Runner:
    """Makes runs on this host's devices.

    Attributes:
        spent: The cost so far.
        layout: The number of lanes and their devices. The lanes are halved whenever memory runs out.
        queries: How many queries the lanes have made, in finished runs and in unfinished ones.
    """

    def __init__(
        self,
        threat: Threat,
        state: SearchState,
        verifier: Verifier,
        layout: Layout,
        options: SearchOptions,
        passes: Callable[[], int],
        reports_often: bool,
    ) -> None:
        """`passes` gives the evaluation's total so far. `Worker.begin` explains `reports_often`."""
        self.spent, self.layout, self.queries = PassCounts(), layout, 0
        self._threat, self._state, self._verifier, self._options = threat, state, verifier, options
        self._passes, self._reports_often, self._capacity = passes, reports_often, layout.capacity
        # Looking for masked classes at every step is costly only where there are many classes.
        self._masks = state.classes <= _FEW_CLASSES or bool(np.any(state.clean_logits < MASKED))
        self._inputs: ResidentInputs | None = None
        self._workers: dict[tuple[Kernel[Any], GradientSource, str, Layout], list[Worker]] = {}
        self._measured: dict[Classifier, list[soft_gates.Units | None]] = {}
        self._sizes = PoolSizes(layout)
        # An accelerator serves its workers in turn, so it is busy whenever any of them is on a trip.
        self._stepping = Stopwatch(layout.workers if layout.platform == "cpu" else 1)
        self._lock, self._stop = threading.Lock(), threading.Event()

    def run(self, work: Round, precision: str, ledger: Ledger, positions: range) -> Generator[int]:
        """Makes the wanted runs at these positions of a block, and adds their outcomes to its ledger.

        `work` must have `source` and `draws`. A few times a second, it yields the position before which all
        the outcomes are there.
        """
        start = positions.start
        while start < positions.stop:
            wanted = ledger.wanted(start)
            if not (runs := wanted.before(positions.stop) - wanted.before(start)):
                break
            layout = self._sizes.choose(self._timings(work, precision), ledger.block, runs, work.draws or 1)
            dealer = Dealer(ledger, range(start, positions.stop), layout.workers)
            with contextlib.suppress(_OutOfMemory):
                yield from self._drive_all(work, precision, layout, dealer)
                break
            # Outside the handler, so that its traceback no longer keeps the old pool alive.
            self._shrink(work)
            start = dealer.done
            ledger.skip_known()
        yield positions.stop

    def _timings(self, work: Round, precision: str) -> Timings:
        state = self._state
        program = (work.kernel, work.source, precision, self._threat.name, state.data.inputs.shape)
        return state.gradients.original.cached(("timings", *program), Timings)

    def _shrink(self, work: Round) -> None:
        """Halves the lanes, and lets go of everything that was made for the old number."""
        if (smaller := self.layout.halved()) is None:
            raise InputError("the device runs out of memory on a single example of this model")
        sources = filter(None, [work.source, *(source for _, source, _, _ in self._workers)])
        models = [model for source in sources for model in (source.model, source.gradient_model)]
        for model in filter(None, [self._state.gradients.original, *models]):
            model.forget("frozen", "agrees", "pool", "timings", "weights")
        self._workers.clear()
        message = (
            f"memory ran out at a batch size of {self.layout.lanes:,}, so it was cut to {smaller.lanes:,}"
        )
        self._state.findings.append(Finding("memory", "note", message))
        self.layout, self._sizes, self._inputs = smaller, PoolSizes(smaller), None

    def _drive_all(self, work: Round, precision: str, layout: Layout, dealer: Dealer) -> Iterator[int]:
        assert work.source is not None
        assert work.draws is not None
        judge = Judge(work.kernel, self._threat, self._state, self._verifier, self._passes)
        with _on_lanes():
            workers = self._prepare(work, precision, layout, dealer, judge)
        timings, draws = self._timings(work, precision), work.draws
        cost = work.source.passes(draws, work.kernel.uses_gradient)
        if layout in timings.step_seconds:
            for worker in workers:
                worker.step_seconds = draws * timings.step_seconds[layout]
        self._stop.clear()
        with concurrent.futures.ThreadPoolExecutor(len(workers)) as executor:
            try:
                pending = futures = {
                    executor.submit(self._drive, worker, cost, timings, draws) for worker in workers
                }
                while pending:
                    yield dealer.done
                    done, pending = concurrent.futures.wait(pending, _TICK_SECONDS, "FIRST_EXCEPTION")
                    if any(future.exception() for future in done):
                        break
            finally:
                self._stop.set()
        if judge.misled:
            self._note(REJECTED_BREAKS)
        # Raise any other failure before a lack of memory, since a smaller pool would not mend it.
        for future in sorted(futures, key=lambda future: isinstance(future.exception(), _OutOfMemory)):
            future.result()

    def _prepare(
        self, work: Round, precision: str, layout: Layout, dealer: Dealer, judge: Judge
    ) -> list[Worker]:
        """Sends a block to the devices, and returns workers that are ready for it, with compiled programs."""
        source = work.source
        state = self._state
        owner = self._state.gradients.original
        block = dealer.ledger.block
        assert source is not None
        started = time.perf_counter()
        other = source.gradient_model
        gradient_model = None if other is None else self._frozen(other, layout, precision)
        oracle = Oracle(source, self._frozen(source.model, layout, precision), gradient_model)
        stepper = Stepper(work.kernel, oracle, state.classes, layout.platform == "cpu", self._masks)
        weights = owner.cached(
            ("weights", layout.devices, oracle), lambda: jax.device_put(oracle.weights, layout.replicated)
        )
        units = self._units(other or source.model) if work.kernel.has_soft_gates else None
        self.spent.compile_seconds += time.perf_counter() - started

        self._inputs = self._inputs or ResidentInputs(state.data.inputs, layout, self._capacity)
        rows = self._inputs.place(block, dealer.pairs())
        table = task_table(block, rows, self._threat, state, layout.capacity)
        controls = self._controls(work, precision, layout.per_device)._replace(units=units)
        threat, controls, table = jax.device_put((self._threat, controls, table), layout.replicated)
        arguments = Arguments(weights, threat, controls, self._inputs.array, table)

        if is_new := (key := (work.kernel, source, precision, layout)) not in self._workers:
            pool = self._pool(stepper, layout)
            self._workers[key] = [Worker(pool, layout, self._stepping) for _ in range(layout.workers)]
        workers = self._workers[key]
        for worker in workers:
            worker.begin(arguments, dealer, judge, self._reports_often)
        if is_new:
            started = time.perf_counter()
            workers[0].compile()
            seconds = time.perf_counter() - started
            self.spent.compile_seconds += seconds
            self._timings(work, precision).note_compilation(seconds)
        return workers

    def _pool(self, stepper: Stepper, layout: Layout) -> Pool:
        """Later evaluations share it, unless it holds a user's code, which may read values that change."""
        build = functools.partial(Pool, stepper, layout)
        if stepper.kernel.built_in and records.all_built_in(self._threat):
            return self._state.gradients.original.cached(("pool", layout, stepper), build)
        return build()

    def _controls(self, work: Round, precision: str, lanes: int) -> Controls:
        # A return to the host costs as much as a few steps on an accelerator, so there lanes wait longer.
        return Controls(
            draws=np.int32(work.draws or 1),
            clearance=np.float32(PRECISIONS[precision].clearance),
            pause=np.bool_(self._options.early_exit and not self._state.stochastic),
            offer_all=np.bool_(self._state.stochastic),
            patience=np.int32(max(lanes // 4, 1) if self.layout.platform == "cpu" else 2 * lanes),
            refusal_unit=np.float32(self._state.gradients.refusal_unit),
        )

    def _units(self, model: Classifier) -> list[soft_gates.Units | None]:
        """Returns what soft gates need to know of a model. It is measured once, at the middle epsilon."""
        if model not in self._measured:
            radii = [eps for eps in self._state.eps if eps > 0]
            eps, options = radii[len(radii) // 2], compiling.options(self.layout.platform, once=True)
            pairs = soft_gates.nearby_pairs(self._threat, self._state.data.inputs, eps)
            units = soft_gates.measure_units(model, pairs, eps, options)
            self._measured[model] = jax.device_put(units, self.layout.replicated)
            self.spent.forwards += 2 * len(pairs) if units else 0
        return self._measured[model]

    def _frozen(self, model: Classifier, layout: Layout, precision: str) -> Frozen:
        """Returns the model rewritten for speed if that gives the model's own logits, or else as it is."""
        batch, shape = layout.per_device, self._state.data.inputs.shape
        frozen = frozen_at(model, batch, shape, layout.platform, precision)
        tolerance = _REWRITE_TOLERANCE + 4 * PRECISIONS[precision].near_miss

        def agrees() -> bool:
            return self._verifier.agrees(model, frozen.forward, batch, tolerance)

        # Host code that draws its own random numbers cannot be compared, as it never repeats an answer.
        if (model.stochastic and model.calls_back(shape)) or model.cached(("agrees", frozen), agrees):
            return frozen
        self._note(REWRITE_DIFFERS)
        return model.cached(("frozen", batch, shape), lambda: as_given(model.trace(batch, shape)))

    def _drive(self, worker: Worker, cost: tuple[int, int], timings: Timings, draws: int) -> None:
        """Sends one pool on trips until the work runs out. `cost` is a query's passes each way."""
        with _on_lanes():
            while not self._stop.is_set() and (effort := worker.trip()):
                with self._lock:
                    self.spent.forwards += effort.lane_steps * cost[0]
                    self.spent.backwards += effort.lane_steps * cost[1]
                    self.spent.idle += (effort.lane_steps - effort.queries) * sum(cost)
                    self.spent.rejected += effort.rejected
                    self.spent.stepping_seconds = self._stepping.seconds
                    self.queries += effort.queries
                    if effort.lane_steps:
                        timings.note_step(worker.layout, worker.step_seconds / draws)

    def _note(self, finding: Finding) -> None:
        if finding not in self._state.findings:
            self._state.findings.append(finding)


REWRITE_DIFFERS = Finding(
    "rewritten_model",
    "note",
    "jostle's speed optimisations changed the model's logits, so the model was attacked without them, "
    "and without soft gates",
)
REJECTED_BREAKS = Finding(
    "rejected_breaks",
    "warn",
    "some inputs fooled the model by a clear margin during the attack but not when they were verified, "
    "so the attack may have followed wrong outputs and missed adversarial examples",
    "check that the model gives an input the same output in any batch, and use precision float32",
)
