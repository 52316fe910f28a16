"""What `diagnose`, `convergence` and `monotonicity` share: their flags, their output and their files."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar

from absl import flags

from jostle.engine.attacks.base import Attack
from jostle.engine.core.errors import InputError
from jostle.engine.core.formats import Format
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.diagnostics.diagnose import Diagnosis
from jostle.engine.diagnostics.trials import DRAWS
from jostle.engine.report import attack_names, content
from jostle.experiments import display
from jostle.experiments.flags.base import Flag, command_line, local_path
from jostle.experiments.flags.evaluation import DRAWS_FLAG, EVALUATION_FLAGS, read_evaluation

Found = TypeVar("Found", bound=Diagnosis)
_FIELDS = {"settings": dict, "findings": [dict]}
FORMATS = {name: Format(name, 1, _FIELDS) for name in ("diagnose", "convergence", "monotonicity")}
_BAR = 30


def flags_for(files: str) -> list[Flag]:
    """Returns the flags of a check that saves these files."""
    return [
        *EVALUATION_FLAGS,
        DRAWS_FLAG._replace(default=DRAWS),
        Flag("output", "out", str, None, f"A folder to save {files} in."),
        Flag("output", "overwrite", bool, False, "Replace the files of an earlier check in --out."),
    ]


def run(
    name: str,
    values: flags.FlagValues,
    check: Callable[..., Found],
    attack: Attack | None = None,
    plotted: bool = False,
) -> Found:
    """Runs a check, prints what it ran on, and saves `name`.json, and `name`.png if `plotted`.

    With no `attack`, the check runs attacks of its own, and by default transfers from the undefended model.
    """
    outputs = OwnedFiles(out, name) if (out := local_path(values)) else None
    record, plots = f"{name}.json", [f"{name}.png"] if plotted else []
    if outputs is not None:
        outputs.require_room(record, *plots)
        if (path := outputs.folder / record).exists() and not values.overwrite:
            raise InputError(f"{path} exists already; choose another folder, or give --overwrite")
    keywords, undefended = read_evaluation(values)
    keywords |= {"attack": attack} if attack else {"surrogate": keywords["surrogate"] or undefended}
    with display.console(stderr=True).status("checking the model") as status:
        found = check(**keywords, progress=status.update)
    settings = found.settings
    output = display.console()
    output.print(f"{settings['model']['name']}, {settings['data']['examples']:,} examples")
    output.print(f"threat: {content.threat_model(keywords['threat'], settings)}; eps {values.eps}\n")
    if outputs is not None:
        saved = {"passed": found.passed, "command": command_line(name, values), **dataclasses.asdict(found)}
        outputs.write({record: FORMATS[name].encode(saved), **{file: _plot(name, found) for file in plots}})
    return found


def _plot(name: str, found: Diagnosis) -> bytes:
    from jostle.engine.report import plots  # Matplotlib takes a second to import.

    return plots.encode(getattr(plots, name)(found), "png")


def show_accuracies(found: Diagnosis, heading: str, accuracies: Iterable[tuple[str, float]]) -> None:
    """Prints the attack, and a table of labelled robust accuracies with a bar for each."""
    print(f"attack: {attack_names.with_settings(found.settings['attack'])}")
    rows = [(name, f"{left:.2%}", ("#" * round(_BAR * left)).ljust(_BAR, ".")) for name, left in accuracies]
    display.show_rows((heading, "robust accuracy", ""), rows)


def conclude(found: Diagnosis, passed: str, failed: str) -> int:
    """Prints the findings and a verdict, and returns the exit status."""
    output = display.console()
    for finding in found.findings:
        output.print(f"{finding.level.replace('not applicable', 'n/a'):<5}{finding.check}: {finding.message}")
        if finding.remedy:
            output.print(f"{'':<5}remedy: {finding.remedy}")
    output.print(f"\n{passed if found.passed else failed} ({found.passes:,} forward and backward passes)")
    return 0 if found.passed else 1
