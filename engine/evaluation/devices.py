"""Notices an accelerator that JAX is not using."""

import os
from collections.abc import Iterator
from pathlib import Path

import jax

from jostle.engine.core.findings import Finding

DEVICE_FILES, IOMMU_GROUPS = Path("/dev"), Path("/sys/kernel/iommu_groups")
_GOOGLE = "0x1ae0"
# For each kind of accelerator, the files that its driver makes and what to install for it.
_ACCELERATORS = {
    "an NVIDIA GPU": ("nvidia[0-9]*", 'jostle with its extra "cuda12" or "cuda13"'),
    "an AMD GPU": ("kfd", "JAX for ROCm"),
    "a TPU": ("accel[0-9]*", 'jostle with its extra "tpu"'),
}


def about_fallback(platform: str) -> Iterator[Finding]:
    """Reports a run on the CPU of a machine with an accelerator, unless the user chose that."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if platform != "cpu" or hidden or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        return
    for kind, (pattern, package) in _ACCELERATORS.items():
        if any(DEVICE_FILES.glob(pattern)) or (kind == "a TPU" and _has_newer_tpu()):
            message = f"this machine has {kind}, but JAX fell back to the CPU"
            yield Finding("device", "warn", message, f"install {package}, or set JAX_PLATFORMS=cpu")


def _has_newer_tpu() -> bool:
    """TPUs from v5e on have no driver of their own. They appear like any device that a program may drive."""
    groups = (IOMMU_GROUPS / file.name for file in DEVICE_FILES.glob("vfio/[0-9]*"))
    return any(
        file.read_text().strip() == _GOOGLE for group in groups for file in group.glob("devices/*/vendor")
    )
