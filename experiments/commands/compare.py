"""Prints a leaderboard of the saved runs whose folders are given as arguments.

Only runs with the same threat model, radius and examples are ranked, and the reason for leaving out
any other is printed. If `jostle diagnose`, `convergence` or `monotonicity` saved a check in a run's
folder, its outcome is shown beside that run.

Example:
    jostle compare runs/standard runs/trades --eps=8/255 --out=leaderboard
"""

from collections.abc import Iterator
from pathlib import Path

from absl import flags

from jostle.engine.certificates.certificate import contradictions
from jostle.engine.core.epsilons import parse_number
from jostle.engine.core.errors import InputError
from jostle.engine.core.findings import Finding
from jostle.engine.report.leaderboard import LeaderboardEntry, leaderboard
from jostle.engine.results.result import Result
from jostle.engine.results.settings import same_model
from jostle.engine.storage import result_io
from jostle.experiments import checking, display, loading
from jostle.experiments.flags.base import Flag, local_path

FLAGS = [
    Flag("threat", "eps", str, None, "The radius to rank at. By default, the largest that the runs share."),
    Flag("threat", "model", str, None, "For runs made with your own threat or criterion classes, a Python "
         "file that defines or imports them, as file.py or file.py:function. No function is called."),
    Flag("output", "out", str, None, "A folder for leaderboard.html, .md and .csv. They replace an earlier "
         "leaderboard there."),
]  # fmt: skip


def run(values: flags.FlagValues, *names: str) -> int:
    if not names:
        raise InputError("give the run folders to compare")
    out = local_path(values)
    eps = None if values.eps is None else parse_number(values.eps, "--eps")
    if values.model:
        loading.import_classes(values.model)
    distinct = {name if "://" in name else Path(name).expanduser().resolve(): name for name in names}
    board = leaderboard([_entry(name.rstrip("/")) for name in distinct.values()], eps)
    display.show_sections(board.sections)
    if out:
        display.show_files(board.write(out, "leaderboard"))
    return 0


def _entry(name: str) -> LeaderboardEntry:
    location = result_io.find_result(name)
    folder, result = location.folder, result_io.load(location)
    saved = list(_saved_findings(result, folder))
    findings = [*result.findings, *saved]
    findings += [Finding("certificate", "fail", line) for line in contradictions(result, folder)]
    failed, warned = ({each.check for each in findings if each.level == level} for level in ("fail", "warn"))
    return LeaderboardEntry(name, result, sorted(failed), sorted(warned - failed), bool(saved))


def _saved_findings(result: Result, folder: Path) -> Iterator[Finding]:
    """Yields the findings of the checks in a run folder that share its model, its threat and a radius."""
    for check, file_format in checking.FORMATS.items():
        if (path := folder / f"{check}.json").exists():
            with file_format.open(path) as saved:
                checked = saved["settings"]
                shares_radius = set(checked["eps"]) & set(result.eps)
                same_threat = checked["threat"] == result.settings["threat"]
                if shares_radius and same_threat and same_model(checked, result.settings):
                    yield from (Finding(**finding) for finding in saved["findings"])
