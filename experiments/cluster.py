"""Joins the processes of a run on several hosts, and ends them cleanly when one is lost."""

import ctypes
import os
import signal
import sys
import time

import jax
from absl import flags

from jostle.engine.api.join_hosts import join_hosts
from jostle.engine.core.errors import InputError
from jostle.engine.search.hosts import RESUME, Hosts

_BY_HAND = ("coordinator_address", "num_processes", "process_id")
# The first host waits this long before it leaves, so that the others can say why they stop.
_GRACE_SECONDS = 1


def join(values: flags.FlagValues) -> Hosts:
    """Connects to the other hosts, if the flags name any, and waits for them. Call it before using JAX."""
    given = [values[name].value for name in _BY_HAND]
    if not values.distributed and given == [None] * 3:
        return Hosts.joined()
    if not values.distributed and None in given:
        raise InputError(f"give --{', --'.join(_BY_HAND)} together")
    ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)
    join_hosts(*given)
    return Hosts.joined()


def leave(status: int) -> int:
    """Returns a failed command's exit status. With several hosts it exits at once, or JAX would hang."""
    if not jax.distributed.is_initialized():
        return status
    sys.stdout.flush()
    time.sleep(_GRACE_SECONDS * (Hosts.joined().index == 0))
    os._exit(status)


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _on_abort(_: int) -> None:
    """Handles the abort that JAX raises from C++ when the first host is lost, which Python never sees."""
    print(f"jostle: JAX stopped this process, as it does when a host is lost; {RESUME}", file=sys.stderr)
    os._exit(2)
