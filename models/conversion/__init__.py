"""From state dicts to the Flax networks. Family, depth, widths and classes come from the weights."""

from jostle.models.conversion.facts import Facts
from jostle.models.conversion.families import ARCHITECTURES, convert, recognise

__all__ = ["ARCHITECTURES", "Facts", "convert", "recognise"]
