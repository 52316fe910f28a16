"""Options for XLA's compiler on a GPU, where tuning kernels is most of the time that it takes."""

from typing import Any

_GPU = {"xla_gpu_enable_triton_gemm": False}
_GPU_ONCE = {"xla_gpu_autotune_level": 0}


def options(platform: str, once: bool = False) -> dict[str, Any]:
    """Returns the options for a program that runs the model, either many times or only `once`."""
    return _GPU | (_GPU_ONCE if once else {}) if platform == "gpu" else {}
