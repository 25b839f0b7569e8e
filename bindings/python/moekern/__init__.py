"""The mixture-of-experts layer of LLM inference, on NumPy arrays and torch tensors."""

from ._activation import Activation
from ._align import align_batched, align_batched_lengths, align_lengths
from ._balance import rebalance
from ._bank import Bank
from ._blocks import Blocks
from ._buffers import DeviceArray
from ._context import Context, ContextInfo
from ._errors import Error, Status
from ._exchange import Exchange, Received, connect
from ._foreign import from_dlpack
from ._layer import Layer
from ._library import LibraryInfo, library_info, version
from ._linear import linear
from ._norm import Latent, Norm
from ._packed import Packed, pack
from ._stages import align, combine, gemm, quantize, route
from ._transports import thread_transports
from ._weights import quantize_weights, repack
from ._workspace import Workspace

__all__ = [
    "Activation",
    "Bank",
    "Blocks",
    "Context",
    "ContextInfo",
    "DeviceArray",
    "Error",
    "Exchange",
    "Latent",
    "Layer",
    "LibraryInfo",
    "Norm",
    "Packed",
    "Received",
    "Status",
    "Workspace",
    "align",
    "align_batched",
    "align_batched_lengths",
    "align_lengths",
    "combine",
    "connect",
    "from_dlpack",
    "gemm",
    "library_info",
    "linear",
    "pack",
    "quantize",
    "quantize_weights",
    "rebalance",
    "repack",
    "route",
    "thread_transports",
    "version",
]
