"""A robustness profile: the accuracy of models across threats, perturbation budgets and natural shift."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jostle.engine.report import attack_names
from jostle.engine.report.attachments import UNTESTED
from jostle.engine.report.content import NOT_TRUSTED
from jostle.engine.report.document import Document, Figure, Section, Table
from jostle.engine.results.result import Result
from jostle.engine.results.union import Union
from jostle.engine.shift.corruptions import CORRUPTIONS, SEVERITIES
from jostle.engine.shift.record import OURS, Shift
from jostle.engine.threats import THREATS

FAMILIES = ("linf", "l2", "l1", "l0", "spatial", "patch")
STEM = "profile"
# How the names of rows start in the CSV and JSON files, which programs read, and how the page words them.
_UNION, _TEST_SET, _CORRUPTION = "union of the tested", "shift: ", "our "
_WORDING = {_UNION: "all tested threats", _TEST_SET: "natural shift: ", _CORRUPTION: "corruption: "}


class Profile(NamedTuple):
    """One model's results by the names in `FAMILIES`. `untested` gives the reason for each that is absent."""

    name: str
    results: Mapping[str, Result]
    untested: Mapping[str, str]
    shift: Shift | None


def _cells(profile: Profile) -> dict[tuple[str, str], float | str]:
    """Maps each row's name and budget to an accuracy, or to the words that say why there is none."""
    results, shift = list(profile.results.values()), profile.shift
    cells: dict[tuple[str, str], float | str] = {("clean", ""): (shift or results[0]).clean_accuracy}
    for family in FAMILIES:
        title = THREATS[family].__name__
        if (result := profile.results.get(family)) is None:
            cells[title, ""] = UNTESTED
            continue
        for eps in result.eps:
            budget = result.threat.describe_eps(eps)
            cells[title, budget] = result.robust_accuracy(eps) if result.trusted else NOT_TRUSTED
    if len(results) > 1:
        several = any(len(each.eps) > 1 for each in results)
        for budget, end in [("smallest budgets", 0), ("largest budgets", -1)] if several else [("", 0)]:
            union = Union([(each, each.eps[end]) for each in results])
            cells[_UNION, budget] = union.robust_accuracy() if union.trusted else NOT_TRUSTED
    for (source, budget), accuracy in _test_sets(shift).items() or [(("a second test set", ""), UNTESTED)]:
        cells[_TEST_SET + source, budget] = accuracy
    if shift and _has_our_corruptions(shift):
        budget = f"mean of severities 1 to {len(SEVERITIES)}"
        return cells | {(_CORRUPTION + name, budget): shift.accuracy(name) for name in CORRUPTIONS}
    return cells | {(OURS, ""): UNTESTED}


def _test_sets(shift: Shift | None) -> dict[tuple[str, str], float]:
    """Returns the accuracy on each test set that the user gave, by its name and what was averaged."""
    if shift is None:
        return {}
    given = {each.source: each.severity for each in shift.measurements if each.source != OURS}
    return {
        (name, "mean of all" if severity else ""): shift.accuracy(name) for name, severity in given.items()
    }


def _has_our_corruptions(shift: Shift) -> bool:
    return any(each.source == OURS for each in shift.measurements)


def document(profiles: Sequence[Profile], command: str, with_plot: bool) -> Document:
    """Builds a table with a column for each model, in the first section, and the notes on it."""
    names, columns = [each.name for each in profiles], [_cells(each) for each in profiles]
    rows = []
    for threat, budget in dict.fromkeys(key for column in columns for key in column):
        start = next(filter(threat.startswith, _WORDING), "")
        cells = [column.get((threat, budget), UNTESTED) for column in columns]
        shown = [each if isinstance(each, str) else f"{each:.1%}" for each in cells]
        rows.append((_WORDING.get(start, "") + threat.removeprefix(start), budget, *shown))
    records: list[dict[str, Any]] = [
        {"model": name, "threat": threat, "budget": budget}
        | ({"accuracy": None, "note": cell} if isinstance(cell, str) else {"accuracy": cell, "note": ""})
        for name, column in zip(names, columns, strict=True)
        for (threat, budget), cell in column.items()
    ]
    table = Table(("threat", "perturbation budget", *names), rows)
    notes = list(dict.fromkeys(_notes(profiles)))
    caption = "Accuracy against each threat's perturbation budget, and under natural shift."
    figures = [Figure(caption, {f"{STEM}.png": _plot(profiles)})] if with_plot else []
    sections = [
        Section("Accuracy under each threat", table, notes, figures),
        *attack_names.key_to(result for each in profiles for result in each.results.values()),
        Section("To reproduce", lines=[command], style="code"),
    ]
    return Document(f"Robustness profile of {', '.join(names)}", sections, records)


def _notes(profiles: Sequence[Profile]) -> Iterator[str]:
    for profile in profiles:
        for family, reason in profile.untested.items():
            yield f"{THREATS[family].__name__} is untested: {reason}."
    for profile in profiles:
        results = list(profile.results.values())
        for result in results:
            problems = (each for each in result.findings if each.level in ("warn", "fail"))
            yield from (f"{profile.name} under {result.threat.name}: {finding}." for finding in problems)
        if results:
            attack = attack_names.with_settings(results[0].settings["attack"])
            passes = sum(each.cost.passes for each in results)
            yield f"{profile.name}: {len(results[0].data):,} examples, {attack}, {passes:,} model passes."
    yield (
        "Each accuracy under attack is an upper bound, for that threat and perturbation budget only. A row "
        f'for "{_WORDING[_UNION]}" counts the examples that survive every one of them. The corruptions are '
        "jostle's own, not those of CIFAR-10-C."
    )


def _plot(profiles: Sequence[Profile]) -> bytes:
    from jostle.engine.report import plots  # Matplotlib takes a second to import.

    curves: dict[str, dict[str, Any]] = {}
    for family in FAMILIES:
        tested = [each for each in profiles if family in each.results]
        curves[f"{THREATS[family].__name__} budget"] = {
            each.name: _curve(each.results[family]) for each in tested
        }
    by_severity = curves["severity of jostle's corruptions"] = {}
    bars = {}
    for name, _, _, shift in profiles:
        bars[name] = {source: accuracy for (source, _), accuracy in _test_sets(shift).items()}
        if shift and _has_our_corruptions(shift):
            levels, shares = [0, *SEVERITIES], [shift.accuracy(OURS, level) for level in SEVERITIES]
            by_severity[name] = levels, list(map(str, levels)), [shift.clean_accuracy, *shares]
    return plots.encode(plots.profile(curves, bars), "png")


def _curve(result: Result) -> tuple[list[float], list[str], list[float]] | None:
    """Returns budgets from 0, their labels in the threat's units, and the accuracies; None if untrusted."""
    labels = ["0", *map(result.threat.describe_eps, result.eps)]
    shares = [result.clean_accuracy, *map(result.robust_accuracy, result.eps)]
    return ([0, *result.eps], labels, shares) if result.trusted else None
