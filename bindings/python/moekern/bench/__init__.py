"""The benchmark harness: `moekern bench`, and the parts that peers and other tables are made of."""

from .._check.oracle import ACTIVATIONS
from .._families import FAMILIES
from .._formats import FORMATS

__all__ = ["ACTIVATIONS", "FAMILIES", "FORMATS"]
