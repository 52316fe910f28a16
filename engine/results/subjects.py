"""Whether two saved things are about the same model and the same examples, by their settings."""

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
