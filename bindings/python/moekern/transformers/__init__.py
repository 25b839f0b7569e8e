"""Runs the MoE layers of Hugging Face transformers models on moekern.

Importing this registers `experts_implementation="moekern"` with transformers.
"""

from ._families import layer_from_block
from ._hook import install

__all__ = ["install", "layer_from_block"]
