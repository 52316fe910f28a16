"""Plots. They hold numbers and fixed words only, never a name that a user chose."""

import io
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from jostle.engine.epsilons import format_epsilon
from jostle.engine.results.result import Result

if TYPE_CHECKING:
    from jostle.engine.diagnostics.convergence import Convergence
    from jostle.engine.diagnostics.monotonicity import Monotonicity

_BLUE, _ORANGE, _GREY = "#1f5fa8", "#c75b00", "#666666"
_MOST_TICKS = 7


def encode(figure: Figure, kind: str) -> bytes:
    """Returns a figure as "svg" or "png", the same bytes each time."""
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "jostle"}):
        figure.savefig(file, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def throughput(ours: dict[str, float], peers: dict[str, float]) -> Figure:
    """Gradients per second, by the names of jostle's settings and of other libraries."""
    figure = Figure((7, 1.2 + 0.35 * (len(ours) + len(peers))), layout="constrained")
    axes = figure.subplots()
    rates, colours = ours | peers, [_BLUE] * len(ours) + [_GREY] * len(peers)
    axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3)
    axes.set_xlabel("gradients per second")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    return figure


def accuracy_by_eps(result: Result) -> Figure:
    figure, axes = _axes(f"epsilon ({result.threat.name})", "accuracy")
    eps, shares = [0, *result.eps], [result.clean_accuracy, *result.verdicts.unbroken.mean(axis=0)]
    label = "this attack" if result.trusted else "this attack (not trusted)"
    axes.plot(eps, shares, "o-", color=_BLUE, label=label, clip_on=False, zorder=3)
    if result.trusted:
        lower, upper = np.transpose([result.interval(radius) for radius in result.eps])
        axes.vlines(result.eps, lower, upper, color=_BLUE)
    if result.has_curve:
        radii, curve = result.curve()
        axes.step(radii, curve, where="post", color=_BLUE, linewidth=0.8, label="minimal distances")
    elif len(result.eps) < _MOST_TICKS:
        axes.set_xticks(eps, [format_epsilon(radius) for radius in eps])
    if (known := result.baselines) is not None:
        axes.plot(
            eps, [known.clean_accuracy[0], *known.undefended], "s:", color=_GREY, label="undefended model"
        )
        if known.adaptive is not None:
            axes.plot(
                eps, [result.clean_accuracy, *known.non_adaptive], "^--", color=_ORANGE, label="plain PGD"
            )
    axes.set_ylim(0, 1.02)
    axes.legend(frameon=False, fontsize="small")
    return figure


def accuracy_by_passes(result: Result) -> Figure:
    figure, axes = _axes("passes of the model", "unbroken")
    for eps in result.eps[:: -(-len(result.eps) // _MOST_TICKS)][:-1] + result.eps[-1:]:
        axes.step(*result.accuracy_by_passes(eps), where="post", label=f"eps {format_epsilon(eps)}")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    # These curves run across the whole plot, at any height.
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    return figure


def convergence(found: "Convergence") -> Figure:
    figure, axes = _axes("multiple of the attack's setting", "accuracy left")
    for setting in dict.fromkeys(variant.setting for variant in found.variants):
        points = [
            (variant.factor, variant.gap.challenger)
            for variant in found.variants
            if variant.setting == setting
        ]
        axes.plot(*zip(*sorted([*points, (1, found.robust_accuracy)]), strict=True), "o-", label=setting)
    factors = sorted({1, *(variant.factor for variant in found.variants)})
    axes.set_xscale("log")
    axes.set_xticks(factors, [f"{factor:.2g}" for factor in factors])
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize="small")
    return figure


def monotonicity(found: "Monotonicity") -> Figure:
    figure, axes = _axes("epsilon, each attacked on its own", "accuracy left")
    axes.plot(found.eps, found.accuracy, "o-", color=_BLUE, clip_on=False)
    axes.set_ylim(0, 1.02)
    return figure


def _axes(horizontal: str, vertical: str) -> tuple[Figure, Axes]:
    figure = Figure((4.6, 3.1), layout="constrained")
    axes = figure.add_subplot(xlabel=horizontal, ylabel=vertical)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes
