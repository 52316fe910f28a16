"""The attacks. Each proposes the next query for one example, and never calls the model itself.

The names exported here are the parts for writing an attack of your own; see `docs/writing-an-attack.md`.
"""

from jostle.engine.attacks.base import Attack, RestartAttack, Summary
from jostle.engine.attacks.kernel import Kernel, Reply, Task
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, ItemTable, Round, Run, RunTable

__all__ = [
    "Attack",
    "Item",
    "ItemTable",
    "Kernel",
    "Reply",
    "RestartAttack",
    "Round",
    "Run",
    "RunTable",
    "SearchView",
    "Summary",
    "Task",
]
