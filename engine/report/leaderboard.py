"""Ranks saved runs, but only those that measure the same thing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.diagnostics import paired
from jostle.engine.epsilons import format_epsilon
from jostle.engine.findings import listed
from jostle.engine.report import content
from jostle.engine.report.content import Table
from jostle.engine.report.sheets import Section, Sheet
from jostle.engine.results.result import Result
from jostle.engine.results.runs import as_json
from jostle.engine.results.subjects import same_examples

_SIGNIFICANCE = 0.05
# Budgets differ if the attacks do, or if one run spent this many times another's passes.
_UNEQUAL = 1.1


class Entrant(NamedTuple):
    """A saved run, with the names of the checks that it failed and of those that warned.

    It is `diagnosed` if any checks beyond its own were run.
    """

    name: str
    result: Result
    failed: Sequence[str] = ()
    warned: Sequence[str] = ()
    diagnosed: bool = False


class _Group(NamedTuple):
    entrants: list[Entrant]
    eps: list[float]


def leaderboard(entrants: Sequence[Entrant], eps: float | None = None) -> Sheet:
    """Ranks each group of comparable runs at `eps`, or else at the largest epsilon that all of it has."""
    groups: list[_Group] = []
    unranked: list[tuple[Entrant, str]] = []
    for entrant in entrants:
        radii = list(entrant.result.eps) if eps is None else _shared([eps], entrant.result)
        if not entrant.result.trusted:
            unranked.append((entrant, "its attack is known to be failing, so its figure may be far too high"))
        elif not radii:
            unranked.append((entrant, f"it was run at eps {_radii(entrant.result.eps)} only"))
        elif group := next((each for each in groups if not _differences(entrant, each)), None):
            group.entrants.append(entrant)
            group.eps[:] = _shared(group.eps, entrant.result)
        else:
            groups.append(_Group([entrant], radii))
    groups.sort(key=lambda group: -len(group.entrants))
    sections, records = [], []
    for group in groups:
        if len(group.entrants) > 1 or len(groups) == 1:
            section, rows = _ranking(group.entrants, group.eps[-1])
            sections.append(section)
            records += rows
        else:
            other = groups[group is groups[0]]
            reasons = listed(
                _differences(group.entrants[0], other) or ["shares no epsilon with all of its like"]
            )
            unranked.append((group.entrants[0], f"beside {other.entrants[0].name}, it {reasons}"))
    if unranked:
        sections.append(Section("Not ranked", lines=[f"{each.name}: {reason}." for each, reason in unranked]))
        records += [_record(each) | {"not ranked because": reason} for each, reason in unranked]
    if sum(len(group.entrants) > 1 for group in groups) > 1:
        sections.append(
            Section(lines=["The tables differ in threat, epsilon or examples, so they do not compare."])
        )
    return Sheet("Leaderboard", sections, records)


def _shared(radii: Sequence[float], result: Result) -> list[float]:
    return [eps for eps in radii if any(math.isclose(eps, own, rel_tol=1e-6) for own in result.eps)]


def _radii(radii: Sequence[float]) -> str:
    return ", ".join(map(format_epsilon, radii))


def _differences(entrant: Entrant, group: _Group) -> list[str]:
    ours, theirs, found = entrant.result.settings, group.entrants[0].result.settings, []
    own, other = (as_json(each["threat"]) for each in (ours, theirs))
    if own["norm"] != other["norm"]:
        found.append(f"has the threat {own['norm']}, not {other['norm']}")
    elif changed := [name for name in own if own[name] != other.get(name)]:
        found.append(f"differs in the threat's {listed(changed)}")
    elif not _shared(group.eps, entrant.result):
        found.append(f"was run at eps {_radii(entrant.result.eps)}, not {_radii(group.eps)}")
    if not same_examples(ours, theirs):
        counts = (each["data"]["examples"] for each in (ours, theirs))
        found.append("has other examples ({:,} against {:,})".format(*counts))
    return found


def _ranking(entrants: Sequence[Entrant], eps: float) -> tuple[Section, list[dict[str, Any]]]:
    entrants = sorted(entrants, key=lambda each: -each.result.robust_accuracy(eps))
    results = [each.result for each in entrants]
    shares, passes = [each.robust_accuracy(eps) for each in results], [each.cost.passes for each in results]
    attacks = {content.attack_call(each.settings["attack"]) for each in results}
    unequal = len(attacks) > 1 or max(passes) > _UNEQUAL * min(passes)
    # A run that left no survivor would stand the same after any number of passes.
    equal = min((spent for spent, share in zip(passes, shares, strict=True) if share), default=max(passes))
    early = [_accuracy_after(each, eps, equal) for each in results]
    chances = [*itertools.starmap(lambda a, b: _paired_test(a, b, eps), itertools.pairwise(results)), None]
    records, rows = [], []
    for place, (entrant, result) in enumerate(zip(entrants, results, strict=True)):
        (lower, upper), chance = result.interval(eps), chances[place]
        rank, early_rank = (1 + sum(other > each[place] for other in each) for each in (shares, early))
        figures = {"eps": eps, "robust accuracy": shares[place], "interval from": lower, "interval to": upper}
        figures |= {"equal passes": equal, "accuracy at equal passes": early[place]} if unequal else {}
        records.append({"rank": rank} | _record(entrant) | figures | {"p against the next": chance})
        verdict = (
            "" if chance is None else f"{'ahead' if chance < _SIGNIFICANCE else 'level'}, p = {chance:.2g}"
        )
        rows.append(
            (
                f"{rank}. {entrant.name}",
                f"{result.clean_accuracy:.2%}",
                f"{shares[place]:.2%}",
                f"{lower:.1%} to {upper:.1%}",
                verdict,
                _attack(result),
                f"{passes[place]:,}",
                *[f"{early[place]:.2%} ({early_rank}.)"] * unequal,
                ", ".join([*entrant.failed, *(f"{name} (warning)" for name in entrant.warned)])
                or ("none" if entrant.diagnosed else "none; not diagnosed"),
            )
        )
    columns = ["run", "clean", "robust", "95% interval", "against the next", "attack", "passes"]
    columns += [*[f"at {equal:,} passes"] * unequal, "failed checks"]
    settings = results[0].settings
    threat = content.threat_model(settings | {"model": {"stochastic": False, "abstains": False}})
    heading = f"eps {format_epsilon(eps)} on {len(results[0].data):,} examples ({threat})"
    return Section(heading, Table(columns, rows), list(_notes(entrants, unequal))), records


def _notes(entrants: Sequence[Entrant], unequal: bool) -> Iterator[str]:
    yield (
        "Robust accuracies are upper bounds. Neighbours are compared by a two-sided exact sign test on the "
        f"examples where they differ, and are level unless p is under {_SIGNIFICANCE}."
    )
    if unequal:
        yield (
            "The budgets differ, so each run is also shown as it stood after the passes of the cheapest that "
            "left survivors. An attack that was planned for so few might have done better."
        )
    if random := [each.name for each in entrants if each.result.stochastic]:
        yield f"Scored on one query of a stochastic model, which retries would lower: {listed(random)}."


def _attack(result: Result) -> str:
    """Its name and the settings that say how much it does."""
    attack = result.settings["attack"]
    effort = ("name", "attacks", "budget", "version", "steps", "queries", "restarts")
    call, access = (
        content.attack_call({name: attack[name] for name in effort if name in attack}),
        content.access(result),
    )
    return call if access == "white-box" else f"{call}, {access}"


def _record(entrant: Entrant) -> dict[str, Any]:
    result, settings = entrant.result, entrant.result.settings
    return {
        "run": entrant.name,
        "model": settings["model"]["name"],
        "threat": content.threat_model(settings),
        "examples": len(result.data),
        "clean accuracy": result.clean_accuracy,
        "attack": content.attack_call(settings["attack"]),
        "passes": result.cost.passes,
        "failed checks": " ".join(entrant.failed),
        "diagnosed": entrant.diagnosed,
        "warnings": " ".join(entrant.warned),
    }


def _accuracy_after(result: Result, eps: float, passes: int) -> float:
    """The final accuracy, plus what the breaks that came later took away."""
    spent, left = result.accuracy_by_passes(eps)
    return result.robust_accuracy(eps) + float(
        left[np.searchsorted(spent, passes, side="right") - 1] - left[-1]
    )


def _paired_test(first: Result, second: Result, eps: float) -> float:
    ours, theirs = (each.verdicts.credit[:, each.level(eps)] for each in (first, second))
    return min(2 * paired.compare(theirs, ours).p_value, 1.0)
