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
# Runs are also compared at equal passes if their attacks differ, or one spent this many times another's.
_UNEQUAL = 1.1
_EFFORT = ("budget", "version", "steps", "queries", "restarts")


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
    ranks, early_ranks = (
        [1 + sum(other > own for other in each) for own in each] for each in (shares, early)
    )
    records, rows = [], []
    for place, (entrant, result) in enumerate(zip(entrants, results, strict=True)):
        (lower, upper), rank, early_rank = result.interval(eps), ranks[place], early_ranks[place]
        chances = {
            other: _paired_test(result, results[other], eps) for other in range(place + 1, len(results))
        }
        behind = {
            other: chance
            for other, chance in chances.items()
            if chance < _SIGNIFICANCE and ranks[other] > rank
        }
        figures: dict[str, Any] = {
            "eps": eps,
            "robust accuracy": shares[place],
            "interval from": lower,
            "interval to": upper,
        }
        figures |= {"equal passes": equal, "accuracy at equal passes": early[place]} if unequal else {}
        figures |= {
            "p against the next": chances.get(place + 1),
            "clearly ahead of": "; ".join(entrants[other].name for other in behind),
        }
        records.append({"rank": rank} | _record(entrant) | figures)
        rows.append(
            (
                f"{rank}. {entrant.name}",
                f"{result.clean_accuracy:.2%}",
                f"{shares[place]:.2%}",
                f"{lower:.1%} to {upper:.1%}",
                _lead(behind, ranks, entrants) if chances else "",
                _attack(result),
                f"{passes[place]:,}",
                *[f"{early[place]:.2%} ({early_rank}.)"] * unequal,
                ", ".join([*entrant.failed, *(f"{name} (warning)" for name in entrant.warned)])
                or ("none" if entrant.diagnosed else "none; not diagnosed"),
            )
        )
    columns = ["run", "clean", "robust", "95% interval", "clearly ahead of", "attack", "passes"]
    columns += [*[f"at {equal:,} passes"] * unequal, "failed checks"]
    settings = results[0].settings
    threat = content.threat_model(settings | {"model": {"stochastic": False, "abstains": False}})
    heading = f"eps {format_epsilon(eps)} on {len(results[0].data):,} examples ({threat})"
    return Section(heading, Table(columns, rows), list(_notes(entrants, unequal, len(attacks) == 1))), records


def _lead(behind: dict[int, float], ranks: Sequence[int], entrants: Sequence[Entrant]) -> str:
    """Words the runs that one is clearly ahead of. `behind` gives the p against each, by its place."""
    if not behind:
        return "none"
    words = []
    for clear, stretch in itertools.groupby(range(len(ranks)), behind.__contains__):
        if clear:
            # A rank alone would also stand for the runs that share it.
            places = list(stretch)
            whole = [
                ranks[i]
                for i in places
                if all(j in places for j, rank in enumerate(ranks) if rank == ranks[i])
            ]
            words += [" to ".join(dict.fromkeys(map(str, (whole[0], whole[-1]))))] if whole else []
            words += [entrants[i].name for i in places if ranks[i] not in whole]
    return f"{', '.join(words)} (p {'up to' if len(behind) > 1 else '='} {max(behind.values()):.2g})"


def _notes(entrants: Sequence[Entrant], unequal: bool, one_attack: bool) -> Iterator[str]:
    yield (
        "Robust accuracies are upper bounds. Each run is compared with every one below it, by a two-sided "
        "exact sign test on the examples where they differ, and is clearly ahead where p is under "
        f"{_SIGNIFICANCE}. Otherwise these examples leave the order open, and the two may still differ."
    )
    if unequal:
        cause = (
            "All runs had the same attack and budget, which takes fewer passes where examples fall sooner."
            if one_attack
            else "The attacks or their budgets differ."
        )
        yield (
            f"{cause} Each run is also shown as it stood after the passes of the cheapest that left "
            "survivors. An attack that was planned for so few might have done better."
        )
    if random := [each.name for each in entrants if each.result.stochastic]:
        yield f"Scored on one query of a stochastic model, which retries would lower: {listed(random)}."


def _attack(result: Result) -> str:
    """Its name and the settings that say how much it does."""
    calls = (
        content.attack_call(
            {"name": content.attack_name(each)} | {name: each[name] for name in _EFFORT if name in each}
        )
        for each in content.members(result.settings["attack"])
    )
    call, access = " + ".join(calls), content.access(result)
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
