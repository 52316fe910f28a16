"""How a command declares its flags, and how they are parsed, listed in `--help` and recorded in a result."""

import shlex
import textwrap
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from jostle.engine.core.errors import InputError

GROUPS = {
    "data": "Model and data",
    "threat": "Threat model",
    "method": "Method",
    "attack": "Attack",
    "network": "Network",
    "scoring": "Evaluation of the trained models",
    "output": "Output",
    "optimiser": "Optimiser",
    "tart": "TART and Reverse-TART",
    "tuning": "Parameters of the attack chosen with --attack (each attack takes only some of them)",
    "defence": "Defences, transfer attacks and stochastic models",
    "shapes": "Rotations, translations and patches",
    "shift": "Distribution shift",
    "format": "Data formats",
    "random": "Reproducibility",
    "hardware": "Hardware",
    "hosts": "Several hosts",
}
"""The titles under which `--help` lists flags, with the commonly used ones first."""
_DEFINERS: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_list,
}
_UNRECORDED = ("out", "overwrite", "distributed", "coordinator_address", "num_processes", "process_id")
_WIDTH, _INDENT = 100, " " * 6


class Flag(NamedTuple):
    """One command-line flag. In a command's list, a later flag replaces an earlier one of the same name.

    Attributes:
        group: A key of `GROUPS`.
        name: Without the dashes.
        kind: `str`, `int`, `float`, `bool`, `list` (separated by commas), or the allowed choices.
        default: None if there is none, or if it depends on other flags, as `help` then explains.
        help: Whole sentences. `--help` adds the choices and the default.
    """

    group: str
    name: str
    kind: type | Collection[str]
    default: Any
    help: str


def parse(declared: Iterable[Flag], argv: Sequence[str]) -> tuple[flags.FlagValues, list[str]]:
    """Returns the values of the flags, including those in a `--flagfile`, and the positional arguments."""
    values = flags.FlagValues()
    for _, name, kind, default, text in _latest(declared):
        if isinstance(kind, type):
            _DEFINERS[kind](name, default, text, flag_values=values)
        else:
            flags.DEFINE_enum(name, default, list(kind), text, flag_values=values, case_sensitive=False)
    try:
        # Windows editors start a file with a byte order mark, which hides its first line from absl.
        words = [word.removeprefix("\ufeff") for word in values.read_flags_from_files(argv)]
    except UnicodeDecodeError:
        raise InputError("a flag file must be saved as UTF-8") from None
    return values, values(["jostle", *(word for word in words if word and not word.startswith("#"))])[1:]


def help_page(description: str, declared: Iterable[Flag]) -> str:
    """Returns what `--help` prints: the command's description and example, and then its flags by group."""
    sections: dict[str, list[str]] = {group: [] for group in GROUPS}
    for group, name, kind, default, text in _latest(declared):
        if not isinstance(kind, type):
            text += f" One of: {', '.join(kind)}."
        if default not in (None, "", ":") and default is not False:
            text += f" Default: {'on' if default is True else default}."
        lines = textwrap.wrap(text, _WIDTH - len(_INDENT), break_on_hyphens=False)
        sections[group] += [f"  --{name}", *(_INDENT + line for line in lines)]
    listed = ["\n".join([f"{GROUPS[group]}:", *lines]) for group, lines in sections.items() if lines]
    return "\n\n".join([description, *listed, "--flagfile=FILE reads more flags from a file, one per line."])


def command_line(command: str, values: flags.FlagValues) -> str:
    """Returns the command that reproduces a run: every given flag, except where to run it and to save it."""
    given = [values[name] for name in values if values[name].present and name not in _UNRECORDED]
    return shlex.join(["jostle", command, *(flag.serialize() for flag in given)])


def require_flags(values: flags.FlagValues, *names: str) -> None:
    """Raises `InputError` if any of these flags is missing or empty."""
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise InputError(f"{' and '.join(missing)} must be given")


def values_of(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """Returns these flags as keyword arguments."""
    return {name: values[name].value for name in names}


def local_out(values: flags.FlagValues) -> Path | None:
    """Returns the folder that --out names, or None if it is missing or is a bucket's URL."""
    return Path(values.out).expanduser() if values.out and "://" not in values.out else None


def local_path(values: flags.FlagValues, name: str = "out") -> Path | None:
    """Returns the path that a flag gives, if any, for output that cannot be written to a bucket."""
    if "://" in (given := values[name].value or ""):
        raise InputError(f"--{name} must be a local path for this command, not the URL {given}")
    return Path(given).expanduser() if given else None


def required_out(values: flags.FlagValues) -> Path:
    """Returns the local folder that --out names, for a command that cannot do without one."""
    if (out := local_path(values)) is None:
        raise InputError("--out must be given")
    return out


def _latest(declared: Iterable[Flag]) -> Iterable[Flag]:
    return {flag.name: flag for flag in declared}.values()
