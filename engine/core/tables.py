"""Operations on tables: named tuples of arrays that have the same number of rows. Tables may be nested."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

Table = TypeVar("Table")


def take(table: Table, rows: Any) -> Table:
    """Returns the rows that a NumPy index selects. A single number gives a tuple of scalars."""
    taken: Table = jax.tree.map(lambda column: column[rows], table)
    return taken


def join(tables: Sequence[Table]) -> Table:
    """Returns the rows of one table after those of another."""
    joined: Table = (
        jax.tree.map(lambda *columns: np.concatenate(columns), *tables) if tables[1:] else tables[0]
    )
    return joined


def objects(values: Iterable[Any]) -> np.ndarray:
    """Returns a column of Python objects. NumPy does not look inside them, even if they are arrays."""
    return np.fromiter(values, object)


def distinct(values: np.ndarray) -> np.ndarray:
    """Returns the different values in rising order. Unlike `np.unique`, it is fast if they are in order.

    >>> distinct(np.array([7, 3, 7])).tolist()
    [3, 7]
    """
    ordered = np.sort(values, kind="stable")
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def occurrence(values: np.ndarray) -> np.ndarray:
    """Counts, for each entry, how many equal entries come before it.

    >>> occurrence(np.array([7, 3, 7, 7, 3])).tolist()
    [0, 0, 1, 2, 1]
    """
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
