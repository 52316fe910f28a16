"""Shows what jostle does on three small MNIST models that ship with it, so nothing is downloaded.

The first model is undefended. The second is the same model behind a defence that only masks its
gradients, which fools plain PGD but not jostle. The third is adversarially trained.

Example:
    jostle demo --out=demo_run
"""

import dataclasses
import shlex
from pathlib import Path

from absl import flags

from jostle.engine.api.evaluate import evaluate
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.report import content
from jostle.engine.results.result import Baselines, Result
from jostle.engine.threats import Linf
from jostle.experiments import display, room
from jostle.experiments.datasets import sources
from jostle.experiments.demo_files import DEFENDED, DIGITS, FILES, UNDEFENDED
from jostle.experiments.flags.base import Flag, local_path
from jostle.models.defences.catalogue import defend
from jostle.models.loading import load_model

FAKE = "fake_defence"
_EPS = (0.1, 0.2, 0.3)


FLAGS = [
    Flag("output", "out", str, None, "A folder for the result and report of the adversarially trained "
         f"model. Those of the fake defence go in its subfolder {FAKE}."),
    Flag("output", "overwrite", bool, False, "Discard the run in --out, and start again."),
    Flag("data", "examples", str, "0:200", "Which of the 1,000 bundled digits to use, as START:STOP."),
]  # fmt: skip


def run(values: flags.FlagValues) -> int:
    if out := local_path(values):
        OwnedFiles(out, "result").require_room(f"{FAKE}/")
        room.for_evaluation(out / FAKE)
    x, y, ids = sources.examples_from(FILES / DIGITS, values.examples)
    undefended = _shipped(UNDEFENDED)
    command = shlex.join(["jostle", "demo", f"--examples={values.examples}"])

    def attack(model: Classifier, eps: tuple[float, ...], out: Path | None) -> tuple[Result, Baselines]:
        keywords = {"ids": ids, "out": out, "overwrite": values.overwrite, "command": command}
        with display.progress_bar(eps) as progress:
            result = evaluate(model, x, y, Linf(), eps, baseline=undefended, progress=progress, **keywords)
        assert result.baselines is not None
        return result, result.baselines

    # The run that is saved in --out goes first, so that an unusable folder stops the demo at once.
    real, beside_real = attack(_shipped(DEFENDED), _EPS, out)
    fake, beside_fake = attack(defend(undefended, "bit_depth"), _EPS[-1:], out and out / FAKE)
    assert beside_fake.non_adaptive is not None

    eps, clean, plain = _EPS[-1], beside_real.clean_accuracy[0], beside_fake.non_adaptive[-1]
    print(f"1. An undefended model has a clean accuracy of {clean:.1%} on {len(x):,} MNIST digits.")
    print(f"   Its robust accuracy at Linf {eps} is {beside_real.undefended[-1]:.1%}.\n")
    print(f"2. With its input quantised to 3 bits, it seems robust: {plain:.1%} under plain PGD.")
    print(*(f"   jostle: {finding}." for finding in fake.findings if finding.check == "adaptation"), sep="\n")
    print(f"   Under jostle's adaptive attack, the robust accuracy is {fake.robust_accuracy(eps):.1%}.\n")
    print(f"3. Adversarial training is a real defence, with robust accuracy {real.robust_accuracy(eps):.1%}.")
    display.show_table(content.accuracy(real))
    if out:
        print(f"Reports: {out / 'report.html'} and {out / FAKE / 'report.html'}")
        print(f"To check every adversarial example again: jostle verify {shlex.quote(values.out)}")
    return 0


def _shipped(name: str) -> Classifier:
    """Loads a bundled model, with a source that does not reveal where jostle is installed."""
    return dataclasses.replace(load_model(FILES / name), source=f"{FILES.name}/{name}")
