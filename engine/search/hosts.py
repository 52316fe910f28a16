"""The processes that `jax.distributed` has joined, and the messages between them.

Every host plans the same work, runs its share on its own devices, and receives the other outcomes.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jostle.engine.core import sharding
from jostle.engine.core.errors import InputError, first_line

_LEAST_BYTES = 2**12
RESUME = "if the run has an output folder, the same command resumes it"


class HostError(ConnectionError):
    """Another host has stopped, so this one cannot go on."""


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process is number `index` of `count`. All of them must make the same calls, in the same order."""

    count: int = 1
    index: int = 0

    @classmethod
    def joined(cls) -> "Hosts":
        if jax.process_count() == 1:
            return cls()
        # A TPU pod may number its hosts differently from their CPUs, whose order the messages follow.
        devices = _messengers()
        return cls(len(devices), devices.index(_own(devices)))

    def exchange(self, message: bytes = b"") -> list[bytes]:
        """Returns the message of every host."""
        return self._exchange(message, failed=False) if self.count > 1 else [message]

    def gather(self, value: Any) -> list[Any]:
        """Returns the JSON value of every host."""
        return [json.loads(message) for message in self.exchange(json.dumps(value).encode())]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises an error, sends its cause to the other hosts, which raise `HostError`."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not isinstance(error, HostError):
                with contextlib.suppress(HostError):
                    cause = str(error) if isinstance(error, InputError | OSError) else first_line(error)
                    self._exchange(cause.encode(errors="replace"), failed=True)
            raise

    def _exchange(self, message: bytes, failed: bool) -> list[bytes]:
        # Sizes travel as bytes too, so that they need no 64-bit type on the device.
        header = np.array([len(message), failed], "<i8").tobytes()
        sizes, failures = np.ascontiguousarray(_all_gather(header, len(header))).view("<i8").T
        if not sizes.any() and not failures.any():
            return [b""] * self.count
        # Sizes are rounded up to powers of two, so that few programs are compiled.
        rows = _all_gather(message, max(1 << int(sizes.max()).bit_length(), _LEAST_BYTES))
        messages = [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
        if failures.any():
            culprit = int(failures.argmax())
            raise HostError(f"host {culprit} stopped: {messages[culprit].decode()}")
        return messages


def _all_gather(message: bytes, size: int) -> np.ndarray:
    devices = _messengers()
    row = np.frombuffer(message.ljust(size, b"\0"), np.uint8)[None]
    try:
        own = [jax.device_put(row, _own(devices))]
        rows: Any = jax.make_array_from_single_device_arrays(
            (len(devices), size), sharding.split(devices), own
        )
        rows = _replicate(devices)(rows)
        return np.asarray(rows.addressable_data(0))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        raise HostError(f"lost contact with another host; {RESUME}") from error


@functools.cache
def _messengers() -> tuple[Any, ...]:
    """Returns one device of each host, in order: its CPU if possible, to keep accelerators free."""
    by_host = {device.process_index: device for device in jax.devices()}
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        cpus = {device.process_index: device for device in jax.devices("cpu")}
        by_host = cpus if len(cpus) == len(by_host) else by_host
    return tuple(by_host[host] for host in sorted(by_host))


def _own(devices: tuple[Any, ...]) -> Any:
    return next(device for device in devices if device.process_index == device.client.process_index())


@functools.cache
def _replicate(devices: tuple[Any, ...]) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=sharding.replicated(devices))
