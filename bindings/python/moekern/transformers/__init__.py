"""Runs the MoE layers of Hugging Face transformers models on moekern.

Importing this registers `experts_implementation="moekern"` with transformers.
"""

from ._block import layer_from_block
from ._choice import install

__all__ = ["install", "layer_from_block"]
