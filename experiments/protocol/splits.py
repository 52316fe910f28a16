"""Finds the training and the test examples that the flags name, and makes sure that they go together."""

import dataclasses
import functools
from pathlib import Path

from absl import flags

from jostle.engine.errors import InputError
from jostle.experiments import arguments
from jostle.experiments.datasets.base import Hints, NoSuchSplit, UnusedHint
from jostle.experiments.datasets.sources import Selection


@dataclasses.dataclass(frozen=True)
class Splits:
    """Where nothing is to be trained, --data may be a test set by itself."""

    values: flags.FlagValues
    hints: Hints
    trains: bool

    def __post_init__(self) -> None:
        data, test = self.values.data, self.values.test_data
        if self.values.test_labels and not test:
            raise InputError("--test_labels goes with --test_data")
        if test and Path(test).expanduser().resolve() == Path(data).expanduser().resolve():
            raise InputError(
                "--test_data names the training data; leave it out to use that data's test split"
            )

    def test(self, span: str = ":") -> Selection:
        values = self.values
        if values.test_data:
            if values.test_data.endswith(".npy") and not values.test_labels:
                raise InputError("give the labels of --test_data as --test_labels")
            try:
                return self._open(
                    values.test_data, span, dataclasses.replace(self.hints, labels=values.test_labels)
                )
            except UnusedHint:
                # The other hints are for the training data, which has another format.
                return Selection(values.test_data, span, Hints(labels=values.test_labels))
        try:
            if not self.trains or self._train_split is not None:
                return self._open(values.data, span, self.hints)
        except NoSuchSplit:
            pass
        raise InputError(f"{values.data} has no separate train and test splits; give --test_data")

    def training(self) -> Selection:
        return self._train_split or self._open(self.values.data, ":", self.hints)

    @functools.cached_property
    def _train_split(self) -> Selection | None:
        try:
            return self._open(self.values.data, ":", dataclasses.replace(self.hints, split="train"))
        except UnusedHint:
            return None
        except NoSuchSplit:
            raise InputError(f"{self.values.data} has splits, but none that is named train") from None

    def _open(self, spec: str, span: str, hints: Hints) -> Selection:
        return Selection(spec, span, hints, arguments.framing(self.values))
