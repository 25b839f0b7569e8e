"""The benchmark harness: `moekern bench`, and the parts that peers and other tables are made of."""

from .._check.oracle import ACTIVATIONS
from .._families import FAMILIES, SHARED_COUNT_KEYS, SHARED_WIDTH_KEYS
from .._formats import FORMATS

__all__ = ["ACTIVATIONS", "FAMILIES", "FORMATS", "SHARED_COUNT_KEYS", "SHARED_WIDTH_KEYS"]
