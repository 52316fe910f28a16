"""Measures the size of a model's logits, for tolerances and for losses with a temperature.

A model may rule out a class by giving it a hugely negative logit. Such masked classes are left out.
"""

import numpy as np

ROUNDING = 2.0**-18
"""Summing in another order, as other hardware may, moves a margin by up to this share of the logits' size."""
# The standard deviation of the logits of a robust image classifier.
_TYPICAL_SPREAD = 2.0
# Classes are taken to be masked beyond a gap this many times as wide as the range of the logits above it.
_MASK_GAP = 20.0


def unmasked(logits: np.ndarray) -> np.ma.MaskedArray:
    """Returns logits of shape (examples, classes) in float64, without those of masked classes.

    A mask may be minus infinity or any number far below the other logits.

    >>> unmasked(np.array([[1, 3, -1e9, 2]])).mask.tolist()
    [[False, False, True, False]]
    """
    values = np.where(np.isfinite(logits), logits, np.nan)
    falling = np.negative(np.sort(-values, axis=1), dtype=np.float64)
    behind, gaps = falling[:, :1] - falling[:, :-1], falling[:, :-1] - falling[:, 1:]
    # Two classes can be close by chance, so their range counts as at least the typical top-two gap.
    leads = _at_first(gaps, gaps > 0, np.inf)
    typical = np.median(leads[leads < np.inf]) if np.any(leads < np.inf) else 0
    wide = (behind > 0) & (gaps > _MASK_GAP * np.maximum(behind, typical))
    return np.ma.masked_array(values, ~(values >= _at_first(falling, wide, -np.inf)), np.float64)


def _at_first(values: np.ndarray, chosen: np.ndarray, default: float) -> np.ndarray:
    """Returns a column with each row's first chosen value, or `default` if it has none."""
    first = chosen.argmax(axis=1, keepdims=True)
    return np.where(np.take_along_axis(chosen, first, 1), np.take_along_axis(values, first, 1), default)


def scales(values: np.ma.MaskedArray) -> np.ndarray:
    """Returns what to divide each example's `unmasked` logits by to bring them to a typical size."""
    spread = values.std(axis=1).filled(0)
    return np.where(spread > 0, spread / _TYPICAL_SPREAD, 1)


def sizes(values: np.ma.MaskedArray) -> np.ndarray:
    """Returns the magnitude of each example's `unmasked` logits. Rounding errors are proportional to it."""
    return np.asarray(np.abs(values.filled(0)).max(axis=1))


def rows_differ(logits: np.ndarray, others: np.ndarray, share: float) -> np.ndarray:
    """Whether each row of `others` is off by more than rounding and this share of the logits' range."""
    ranges = np.ma.ptp(unmasked(logits), axis=1).filled(0)
    allowed = share * np.maximum(ranges, np.median(ranges))[: len(others), None]
    # A masked class may be off by its own rounding, but that hides nothing in the other classes.
    close = np.isclose(others, logits[: len(others)], rtol=2.0**-19, atol=allowed, equal_nan=True)
    return np.asarray(~close.all(axis=1))
