"""Joins the processes of an evaluation on several hosts."""

import os

import jax

from jostle.engine.core.errors import InputError, first_line
from jostle.engine.search.hosts import Hosts

_LOOPBACK = ("127.", "localhost:", "[::1]:")


def join_hosts(
    coordinator_address: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> int:
    """Connects this process to the other hosts, and waits for them. Call it first, before JAX is used.

    `evaluate` then shares its work among the hosts. On a TPU pod, and under Slurm or `mpirun`, no argument is
    needed. Elsewhere give all three.

    Args:
        coordinator_address: HOST:PORT of the first host, which listens there.
        num_processes: The number of hosts.
        process_id: The number of this one, counting from 0.

    Returns:
        The number of this host. Only host 0 reads and writes an output folder.

    Raises:
        InputError: If the hosts cannot be joined.
    """
    address = coordinator_address
    if address is not None and not address.rpartition(":")[2].isdecimal():
        raise InputError(f"the coordinator's address must be HOST:PORT, not {address!r}")
    # JAX's preemption service would swallow the SIGTERM on which jostle saves its progress.
    jax.config.update("jax_enable_preemption_service", False)
    # Hosts compile on their own, so none may wait for the others to tune its kernels.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    by_hand = None not in (address, num_processes, process_id)
    try:
        jax.distributed.initialize(
            address,
            num_processes,
            process_id,
            local_device_ids=_own_gpus(),
            cluster_detection_method="deactivate" if by_hand else None,
            coordinator_bind_address=address if address and address.startswith(_LOOPBACK) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other hosts: {first_line(error)}") from None
    hosts = Hosts.joined()
    # The first message must follow within 30 s on every host, and loading a model may take longer on some.
    hosts.exchange()
    return hosts.index


def _own_gpus() -> list[int] | None:
    """Returns the GPUs that Slurm has given to this task alone, if it has.

    JAX would take the GPU with the task's number on its node, which such a task cannot see.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or ("SLURM_LOCALID" in os.environ and len(visible) == 1)
    return list(range(len(visible))) if is_bound and visible != [""] else None
