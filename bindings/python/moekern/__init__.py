"""The mixture-of-experts layer of LLM inference, on NumPy arrays and torch tensors."""

from ._context import Context, ContextInfo
from ._errors import Error, Status
from ._layer import Layer
from ._library import version
from ._routing import route
from ._stages import align, combine, gemm, quantize
from ._weights import quantize_weights
from ._workspace import Workspace

__all__ = [
    "Context",
    "ContextInfo",
    "Error",
    "Layer",
    "Status",
    "Workspace",
    "align",
    "combine",
    "gemm",
    "quantize",
    "quantize_weights",
    "route",
    "version",
]
