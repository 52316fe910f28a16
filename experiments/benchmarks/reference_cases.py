"""python -m jostle.experiments.benchmarks.reference_cases [--attack=auto] [--budget=4]

Compares an attack, example by example, with recorded runs of the standard AutoAttack on published
checkpoints. It reads them from $JOSTLE_ASSETS. Passes include verification and idle lanes.
"""

import json
import statistics
import sys
from pathlib import Path

import numpy as np
from absl import flags

from jostle.engine.evaluate import evaluate
from jostle.engine.results.result import Status
from jostle.engine.threats import THREATS
from jostle.experiments import cli, display, options
from jostle.experiments.benchmarks import published
from jostle.experiments.datasets import sources


def define(values: flags.FlagValues) -> None:
    options.define_attack(values)
    options.define_search(values)
    options.Definer(values).text("only", "", "Run the cases whose checkpoint has this in its name.")


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    options.positional(arguments)
    search = {"seed": values.seed, "batch_size": values.batch_size, "precision": values.precision}
    attack, assets = options.attack_from(values), published.assets()
    table = display.table("case", "theirs left", "ours left", "only theirs", "only ours", "passes", "saving")
    savings, left = [], np.zeros(2, int)
    for case in json.loads((assets / "reference" / "autoattack.json").read_bytes()):
        if values.only not in case["checkpoint"]:
            continue
        x, y, ids = sources.examples_from(assets / "data" / case["data"], f"{case['start']}:{case['stop']}")
        model, threat = published.classifier(case["checkpoint"]), THREATS[case["norm"].lower()]()
        result = evaluate(model, x, y, threat, case["eps"], attack=attack, ids=ids, **search)
        ours, theirs = set(ids[result.status() == Status.BROKEN].tolist()), set(case["broken"])
        savings.append((case["forwards"] + case["backwards"]) / result.cost.passes)
        counts = [case["robust"], int(result.robust().sum()), len(theirs - ours), len(ours - theirs)]
        left += counts[:2]
        table.add_row(
            Path(case["checkpoint"]).stem, *map(str, counts), f"{result.cost.passes:,}", f"{savings[-1]:.1f}x"
        )
        print(f"{case['checkpoint']} took {result.cost.seconds:.0f} s", file=sys.stderr)
    if savings:
        table.add_row("all", *map(str, left), "", "", "", f"{statistics.geometric_mean(savings):.1f}x")
    display.console().print(table)
    return 0


if __name__ == "__main__":
    sys.exit(cli.run_script(__name__, sys.argv[1:]))
