"""The figures of `jostle throughput` as tables and as a plot."""

from collections.abc import Callable, Iterable, Sequence

from jostle.experiments import display
from jostle.experiments.benchmarks.contest import OURS, Report

Reports = dict[str, Report]
_RATE = "gradients_per_second"


def show_ours(tried: Sequence[Report], steps: int) -> None:
    """One column for each setting of jostle."""
    cells: dict[str, Callable[[Report], str]] = {
        "lanes": lambda each: f"{each['batch_size']:,}",
        "devices": lambda each: str(each["devices"]),
        "precision": lambda each: each["precision"],
        "gradients/s": lambda each: f"{each[_RATE]:,.0f}",
        "restarts/s": lambda each: f"{each[_RATE] / steps:,.1f}",
        "compile s": lambda each: f"{each['compile_seconds']:.1f}",
        "lanes occupied": lambda each: f"{each['occupancy']:.1%}",
        "scheduler's time": lambda each: f"{each['scheduler_share']:.1%}",
        "peak MB": lambda each: f"{each['peak_bytes'] / 1e6:,.0f}",
        "GFLOP/s": lambda each: f"{each['flops_per_second'] / 1e9:,.0f}",
        "of matmul ceiling": lambda each: (
            f"{each['flops_per_second'] / each['ceiling_flops_per_second']:.0%}"
        ),
    }
    header, *rows = ([name, *map(cell, tried)] for name, cell in cells.items())
    _show(header, rows)


def show_rates(rates: Reports) -> None:
    rows = (
        [
            name,
            f"{each[_RATE]:,.0f}",
            str(each["batch_size"]),
            f"{each['compile_seconds']:.1f}",
            each["device"],
            _lead(name, rates[OURS][_RATE] / each[_RATE]),
        ]
        for name, each in rates.items()
    )
    if len(rates) > 1:
        _show(["", "gradients/s", "batch", "compile s", "device", "jostle's lead"], rows)


def show_sweep(sweeps: Reports) -> None:
    ours = sweeps[OURS]
    rows = (
        [
            name,
            f"{each['seconds']:.1f}",
            f"{each['passes']:,}",
            " ".join(map(str, each["survivors"])),
            _lead(name, each["seconds"] / ours["seconds"]),
        ]
        for name, each in sweeps.items()
    )
    _show(["", "seconds", "passes", "survivors at each eps", "jostle's lead"], rows)
    if "occupancy" in ours:
        print(f"lanes occupied {ours['occupancy']:.1%}; scheduler's time {ours['scheduler_share']:.1%}")


def plot(rates: Reports, tried: Sequence[Report]) -> bytes:
    """Returns a PNG with a bar for each setting of jostle and each peer."""
    from jostle.engine.report import plots  # Matplotlib takes a second to import.

    label = OURS + ": {batch_size} lanes, {precision}, {devices} x {device}"
    ours = {label.format_map(each): each[_RATE] for each in tried}
    peers = {name: each[_RATE] for name, each in rates.items() if name != OURS}
    return plots.encode(plots.throughput(ours, peers), "png")


def _lead(name: str, ratio: float) -> str:
    return "" if name == OURS else f"{ratio:.2f}x"


def _show(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = display.table(*header)
    for row in rows:
        table.add_row(*row)
    display.console().print(table, "", sep="\n")
