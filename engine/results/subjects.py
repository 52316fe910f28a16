"""Whether two saved things share their model, their examples or their code, by their settings."""

from typing import Any

Settings = dict[str, Any]


def same_model(first: Settings, second: Settings) -> bool:
    ours, theirs = first["model"], second["model"]
    # The digest of the program may change with JAX's version.
    comparable = first["versions"]["jax"] == second["versions"]["jax"]
    names = ["weights", "inner_weights", "defence", "stochastic", "abstains", *["program"] * comparable]
    if ours["host_code"] or theirs["host_code"]:
        names += ["name", "source", *["answers"] * same_examples(first, second)]
    return all(ours.get(name) == theirs.get(name) for name in names)


def same_examples(first: Settings, second: Settings) -> bool:
    return bool(first["data"]["fingerprint"] == second["data"]["fingerprint"])


def same_subject(first: Settings, second: Settings) -> bool:
    return same_model(first, second) and same_examples(first, second)


def same_code(first: Settings, second: Settings) -> bool:
    """Whether the same attack code made both, on the same JAX. Version 0.1.0 recorded no attack code."""
    return bool(first["versions"] == second["versions"])
