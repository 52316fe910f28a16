"""How documents name an attack, and the key that explains those names.

An `attack` here is the JSON that `Attack.describe` gave, as a result's settings hold it.
"""

import tomllib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from jostle.engine.attacks.fgsm import FGSM
from jostle.engine.report.document import Section, Table
from jostle.engine.results.result import Result

ADAPTIVE = "jostle's adaptive attack"
"""The default attack. Its class is `Auto`, which a reader would take for AutoAttack."""


def members(attack: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the attacks in an ensemble, or else a list of just this attack."""
    return [each for part in attack["attacks"] for each in members(part)] if "attacks" in attack else [attack]


def name(attack: dict[str, Any]) -> str:
    """Returns the name that the field uses, which for some settings of PGD is not that of the class."""
    if "attacks" in attack:
        return " + ".join(map(name, attack["attacks"]))
    if all(attack.get(key) == value for key, value in FGSM().describe().items() if key != "loss"):
        return "FGSM"
    if attack["name"] == "Auto":
        return ADAPTIVE
    return "ODI-PGD" if attack.get("odi_steps") else str(attack["name"])


def with_settings(attack: dict[str, Any], only: Container[str] | None = None) -> str:
    """Returns the attack's `name` followed by its settings, or by `only` some of them."""
    return " + ".join(f"{name(each)} ({_arguments(each, only)})" for each in members(attack))


def call(attack: dict[str, Any], prefix: str = "") -> str:
    """Returns the Python expression that makes the attack, with `prefix` before each class name."""
    if "attacks" in attack:
        return f"[{', '.join(call(each, prefix) for each in attack['attacks'])}]"
    return f"{prefix}{attack['name']}({_arguments(attack)})"


def _arguments(attack: dict[str, Any], only: Container[str] | None = None) -> str:
    shown = [key for key in attack if key != "name" and (only is None or key in only)]
    return ", ".join(f"{key}={attack[key]!r}" for key in shown if attack[key] is not None)


def key_to(results: Iterable[Result], run_names: Iterable[str] = ()) -> list[Section]:
    """Returns a section that explains the attacks of `results`, and `run_names`, in a sentence each.

    A user's own attack has no entry, and with no entries at all there is no section.
    """
    sentences = tomllib.loads(Path(__file__).with_name("attack_key.toml").read_text("utf-8"))
    names = [name(each) for result in results for each in members(result.settings["attack"])]
    rows = []
    for shown in dict.fromkeys([*names, *run_names]):
        run, _, gradient = shown.partition(", ")
        sentence = sentences["attacks"].get(run.partition("(")[0])
        clause = sentences["gradients"].get(gradient)
        if sentence and (clause or not gradient):
            rows.append((shown, f"{sentence}; {clause}." if clause else f"{sentence}."))
    key = Section("Key to the attacks", Table(("name", "what it does"), rows), style="words")
    return [key] if rows else []
