"""Measures the speed of PGD with the cross-entropy loss in jostle and in other libraries:
torchattacks, Foolbox, adv-lib and a torch.compile loop, where they are installed.

Each library runs in a process of its own. The first figure is input gradients per second, with no
early stopping and at each library's best batch size. --sweep also times a whole evaluation, with
all radii and restarts and including compilation. Without --data, random inputs are used.

Example:
    jostle throughput --model=resnet20 --data=cifar10 --examples=0:200 --sweep --out=speed.json
"""

import itertools
from pathlib import Path
from typing import Any

from absl import flags

from jostle.engine.core.epsilons import parse_epsilons
from jostle.engine.core.errors import InputError, require_choice, require_count
from jostle.engine.core.files import require_new, write_new
from jostle.engine.core.formats import Format
from jostle.engine.optimise.precision import PRECISIONS
from jostle.engine.search.layout import remember_size
from jostle.experiments.benchmarks import contest, scoreboard
from jostle.experiments.benchmarks.contest import COMPILED, OURS, Contest
from jostle.experiments.benchmarks.scoreboard import Reports
from jostle.experiments.flags.attack import SEED_FLAG
from jostle.experiments.flags.base import Flag, local_path, require_flags, values_of
from jostle.experiments.flags.evaluation import PROBLEM_FLAGS
from jostle.experiments.flags.hardware import HARDWARE_FLAGS

_PEERS = {
    "torchattacks": ("linf", "l2"),
    "foolbox": ("linf", "l2"),
    "adv-lib": ("linf",),
    COMPILED: ("linf",),
}
_PEER_BATCH_SIZES = [4 << doubling for doubling in range(11)]
# A whole evaluation is timed as a loop over every radius and restart, and again with these ways to skip work.
_THRIFTY = {OURS: "jostle --frontier", "torchattacks": "torchattacks MultiAttack"}
_TUNED_FACTORS = (0.5, 2, 4)
_TIMINGS = 5
_FORMAT = Format("throughput", 1)


FLAGS = [
    *PROBLEM_FLAGS,
    SEED_FLAG,
    *HARDWARE_FLAGS,
    Flag("threat", "eps", str, "8/255", "The radii in input units. The gradient rate uses the largest."),
    Flag("attack", "steps", int, 40, "The number of PGD steps, each a tenth of the radius."),
    Flag("method", "seconds", int, 2, "Roughly how many seconds each timing lasts."),
    Flag("hardware", "batch_sizes", list, None, "Also time jostle at these batch sizes, in every "
         "combination with --precisions and --device_counts."),
    Flag("hardware", "precisions", list, None, "Also time jostle in these numeric precisions."),
    Flag("hardware", "device_counts", list, None, "Also time jostle on these numbers of devices, which on a "
         "CPU are virtual."),
    Flag("method", "tune", bool, False, "Find the fastest batch size, and make it this model's default."),
    Flag("method", "sweep", bool, False, "Also time a whole evaluation. This needs --data."),
    Flag("attack", "restarts", int, 16, "The number of restarts in the evaluation that --sweep times."),
    Flag("method", "peers", list, None, f"The libraries to compare with: {', '.join(_PEERS)}. By default, "
         "all that can run."),
    Flag("output", "profile", str, None, "A folder for a profiler trace, which XProf or Perfetto opens."),
    Flag("output", "out", str, None, "A new JSON file for the figures. A plot is written beside it."),
]  # fmt: skip


def run(values: flags.FlagValues) -> int:
    require_flags(values, "model", *(["data"] if values.sweep else []))
    for name in ("steps", "seconds", "restarts"):
        require_count(f"--{name}", values[name].value)
    # Each library's process opens the model itself, so the path is expanded for it.
    typed = values.model
    values["model"].value = str(Path(typed).expanduser())
    files = _new_files(local_path(values))
    eps, variants = parse_epsilons(values.eps), _variants(values)
    job = values_of(values, "steps", "seconds", "precision", "devices")
    job |= {"step_fraction": 0.1, "lanes": values.batch_size, "thrifty": False, "profile": None}
    job["timings"] = _TIMINGS
    with contest.prepared(values, eps) as match:
        peers, rate = _peers(values, match), job | {"measure": "rate", "eps": eps[-1:], "restarts": 1}
        ours = match.measure(OURS, **rate | {"profile": values.profile})
        print(f"{typed} ({ours['machine']})")
        if values.tune and not values.batch_sizes:
            variants += [{"lanes": max(int(ours["batch_size"] * factor), 1)} for factor in _TUNED_FACTORS]
        tried = [ours, *(match.measure(OURS, **rate | variant) for variant in variants)]
        scoreboard.show_ours(tried, values.steps)
        if values.tune:
            _remember_fastest(tried)
        rates = _peer_rates(match, peers, rate | {"precision": ours["precision"]}, {OURS: ours})
        scoreboard.show_rates(rates)
        task = job | {"eps": eps, "norm": values.norm}
        figures = {"machine": ours["machine"], "model": typed, "job": task, "rates": rates, "variants": tried}
        if values.sweep:
            figures["sweep"] = _sweeps(match, rates, job | {"measure": "sweep", "restarts": values.restarts})
            scoreboard.show_sweep(figures["sweep"])
    if files:
        write_new(files[0], _FORMAT.encode(figures))
        write_new(files[1], scoreboard.plot(rates, tried))
    return 0


def _new_files(path: Path | None) -> list[Path]:
    if path is None:
        return []
    files = [path, path.with_name(f"{path.name.removesuffix('.json')}.png")]
    require_new(*files)
    return files


def _variants(values: flags.FlagValues) -> list[dict[str, Any]]:
    """Every combination of the settings that are swept."""
    axes: dict[str, list[Any]] = {}
    for setting, flag in (("lanes", "batch_sizes"), ("devices", "device_counts")):
        for word in values[flag].value or []:
            require_count(f"each of --{flag}", int(word) if word.isdecimal() else word)
            axes.setdefault(setting, []).append(int(word))
    for word in values.precisions or []:
        require_choice("each of --precisions", word, tuple(PRECISIONS))
        axes.setdefault("precision", []).append(word)
    return [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values()) if chosen]


def _remember_fastest(tried: list[dict[str, Any]]) -> None:
    alike = [
        each for each in tried if all(each[name] == tried[0][name] for name in ("size_key", "precision"))
    ]
    best = max(alike, key=lambda each: each["gradients_per_second"])
    path = remember_size(best["size_key"], best["batch_size"])
    print(f"this model's batch size on this hardware is now {best['batch_size']}; delete {path} to undo\n")


def _peers(values: flags.FlagValues, match: Contest) -> list[str]:
    peers = []
    for name in _PEERS if values.peers is None else values.peers:
        require_choice("each of --peers", name, tuple(_PEERS))
        obstacle = match.obstacle(name) if values.norm in _PEERS[name] else f"has no PGD under {values.norm}"
        if obstacle is None:
            peers.append(name)
        elif values.peers is None:
            print(f"skipping {name}, which {obstacle}")
        else:
            raise InputError(f"{name} {obstacle}")
    return sorted(peers, key=list(_PEERS).index)


def _peer_rates(match: Contest, peers: list[str], job: dict[str, Any], rates: Reports) -> Reports:
    """Times the other libraries. The first tries every batch size, and the rest only those near its best."""
    sizes = _PEER_BATCH_SIZES
    for name in peers:
        earlier = [report for peer, report in rates.items() if peer != OURS]
        if earlier:
            best = max(earlier, key=lambda report: report["gradients_per_second"])["batch_size"]
            # torch.compile compiles again for every size, so it tries only one.
            sizes = [best] if name == COMPILED else [best // 2, best, 2 * best]
        elif name == COMPILED:
            sizes = [rates[OURS]["batch_size"]]
        try:
            rates[name] = match.measure(name, **job, batch_sizes=sizes)
        except InputError as error:
            # One library's trouble, such as a missing compiler, should not cost the other figures.
            print(f"skipping {error}")
    return rates


def _sweeps(match: Contest, rates: Reports, job: dict[str, Any]) -> Reports:
    sweeps = {}
    for name, best in rates.items():
        if name != COMPILED:
            sweeps[name] = match.measure(name, **job, batch_size=best["batch_size"])
        if name in _THRIFTY:
            sweeps[_THRIFTY[name]] = match.measure(
                name, **job | {"thrifty": True}, batch_size=best["batch_size"]
            )
    return sweeps
