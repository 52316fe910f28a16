"""Notices an accelerator that JAX is not using."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from jostle.engine.core.findings import Finding

DEVICE_FILES, IOMMU_GROUPS = Path("/dev"), Path("/sys/kernel/iommu_groups")
_GOOGLE = "0x1ae0"


def _has_file(pattern: str) -> bool:
    return any(DEVICE_FILES.glob(pattern))


def _has_tpu() -> bool:
    """TPUs from v5e on have no driver of their own. They appear like any device that a program may drive."""
    groups = (IOMMU_GROUPS / file.name for file in DEVICE_FILES.glob("vfio/[0-9]*"))
    vendors = (file.read_text().strip() for group in groups for file in group.glob("devices/*/vendor"))
    return _has_file("accel[0-9]*") or _GOOGLE in vendors


# For each kind of accelerator, the test of whether this machine has one, and what to install for it.
_ACCELERATORS: dict[str, tuple[Callable[[], bool], str]] = {
    "an NVIDIA GPU": (lambda: _has_file("nvidia[0-9]*"), 'jostle with its extra "cuda12" or "cuda13"'),
    "an AMD GPU": (lambda: _has_file("kfd"), "JAX for ROCm"),
    "a TPU": (_has_tpu, 'jostle with its extra "tpu"'),
}


def about_fallback(platform: str) -> Iterator[Finding]:
    """Reports a run on the CPU of a machine with an accelerator, unless the user chose that."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if platform != "cpu" or hidden or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        return
    for kind, (is_present, package) in _ACCELERATORS.items():
        if is_present():
            message = f"this machine has {kind}, but JAX fell back to the CPU"
            yield Finding("device", "warn", message, f"install {package}, or set JAX_PLATFORMS=cpu")
