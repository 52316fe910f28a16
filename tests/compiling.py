"""Most tests run tiny models, whose programs take far longer to optimise than to run.

So a test compiles with the optimiser off, until it reads a published checkpoint or calls `optimise`.
From then on it compiles as users do.
"""

import functools
import os

import jax
from jax._src import compiler

_HASTE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_options = {}


@functools.cache
def _available():
    """The options that this XLA has; each release drops some."""
    if jax.default_backend() != "cpu":
        return {}
    return {name: value for name, value in _HASTE.items() if _is_known(name, value)}


def _is_known(name, value):
    try:
        jax.jit(abs, compiler_options={name: value}).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def hurry(monkeypatch):
    _options.update(_available())
    original = compiler.get_compile_options

    def with_haste(*arguments, env_options_overrides=None, **keywords):
        overrides = {**(env_options_overrides or {}), **_options}
        return original(*arguments, env_options_overrides=overrides, **keywords)

    monkeypatch.setattr(compiler, "get_compile_options", with_haste)
    # For the processes that the test starts.
    monkeypatch.setenv(
        "XLA_FLAGS", " ".join(f"--{name}={str(value).lower()}" for name, value in _options.items())
    )


def optimise():
    _options.clear()
    os.environ.pop("XLA_FLAGS", None)
