"""Trains a network, adversarially or not, and evaluates its best and its last checkpoint.

Both are saved in --out, as model folders named best and last. The best is chosen on held-out
training examples. Running the same command again resumes an interrupted run. Flags that show no
default take one that suits the data, and the command prints the settings that it uses.

Example:
    jostle train --data=cifar10 --method=pgd --eps=8/255 --epochs=10 --out=pgd_model
"""

from absl import flags

from jostle.experiments import display
from jostle.experiments.flags.base import Flag, command_line, require_flags, required_out
from jostle.experiments.flags.training import TRAINING_FLAGS
from jostle.experiments.protocol import table
from jostle.experiments.protocol.checkpoints import describe_epoch, score
from jostle.experiments.protocol.study import Study
from jostle.models.training.recipe import METHODS
from jostle.models.training.trainer import train

FLAGS = [
    Flag("method", "method", METHODS, "pgd", "The training method. standard uses no attack, and fgsm is "
         "fast adversarial training with one step from a random start."),
    Flag("method", "seed", int, 0, "The seed of the initial weights, the data order and the attack."),
    *TRAINING_FLAGS,
]  # fmt: skip


def run(values: flags.FlagValues) -> int:
    require_flags(values, "data", "out")
    folder, study, output = required_out(values), Study(values), display.console()
    recipe, norm = study.recipe(values.method, values.seed), study.problem.threat.name
    study.settings.require_use([recipe])
    output.print(
        f"{METHODS[recipe.method]} training on {study.title}: {study.describe_training(recipe)}",
        f"training attack: {recipe.describe_attack(norm)}",
        f"best checkpoint: {recipe.describe_validation(norm)}",
        f"evaluation: {study.suite.describe()}",
        *study.warnings,
        sep="\n",
    )
    trained = train(
        study.problem,
        recipe,
        folder,
        devices=values.devices,
        overwrite=values.overwrite,
        report=lambda epoch: print(describe_epoch(epoch, recipe), flush=True),
    )
    entries = score(study, recipe, trained, folder, command_line("train", values))
    display.show_table(table.accuracy(entries))
    output.print(*table.warnings(entries), f"models: {folder / 'best'} and {folder / 'last'}", sep="\n")
    return 0 if table.all_trusted(entries) else 1
