"""jostle evaluate --model=MODEL --data=DATA --eps=RADII [--defence=NAME] [--out=RUN]

Measures clean and robust accuracy. Exits with status 1 if the attack is known to be failing.
The same command resumes an unfinished RUN. More restarts, budget or radii extend a finished one.
"""

from absl import flags

from jostle.engine.evaluate import evaluate
from jostle.experiments import arguments, cluster, display, options


def define(values: flags.FlagValues) -> None:
    arguments.define(values, draws=200)
    options.define_attack(values)
    cluster.define(values)
    define = options.Definer(values)
    define.text("baseline", None, "The undefended model to compare with. With --defence it is --model.")
    define.text("out", None, "A folder or a bucket's URL for progress, the result and its report.")
    define.switch("overwrite", False, "Replace the run in --out.")


def run(values: flags.FlagValues, positional: list[str]) -> int:
    options.positional(positional)
    attack, hosts = options.attack_from(values), cluster.join(values)
    with hosts.together():
        keywords, undefended = arguments.read(values)
        baseline = arguments.companion(values.baseline, keywords) or undefended
    with display.progress_bar(keywords["eps"]) as progress:
        result = evaluate(
            **keywords,
            attack=attack,
            baseline=baseline,
            out=values.out,
            overwrite=values.overwrite,
            command=arguments.command_line("evaluate", values),
            progress=progress,
        )
    if hosts.index == 0:
        display.show(result)
    if hosts.index == 0 and values.out:
        print(f"report: {values.out}/report.html")
    return 0 if result.trusted else 1
