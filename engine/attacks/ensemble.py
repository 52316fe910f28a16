"""Several attacks in turn, each on the examples that the earlier ones left unbroken."""

import dataclasses
from collections.abc import Iterator

from jostle.engine.attacks.base import Attack, Round
from jostle.engine.errors import InputError
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import Threat


@dataclasses.dataclass(frozen=True)
class Ensemble(Attack):
    """The per-example worst case over `attacks`. `evaluate` makes one from a list of attacks."""

    attacks: tuple[Attack, ...]

    def __post_init__(self) -> None:
        if not self.attacks:
            raise InputError("the list of attacks is empty")

    @property
    def built_in(self) -> bool:
        return all(attack.built_in for attack in self.attacks)

    @property
    def adapts(self) -> bool:
        return any(attack.adapts for attack in self.attacks)

    def rounds(self, ledger: Ledger, threat: Threat) -> Iterator[Round]:
        for attack in self.attacks:
            yield from attack.rounds(ledger, threat)

    def expected_queries(self, ledger: Ledger, threat: Threat) -> float:
        return sum(attack.expected_queries(ledger, threat) for attack in self.attacks)

    def require_threat(self, threat: Threat) -> None:
        for attack in self.attacks:
            attack.require_threat(threat)

    def check(self, ledger: Ledger, threat: Threat) -> None:
        for attack in self.attacks:
            attack.check(ledger, threat)
