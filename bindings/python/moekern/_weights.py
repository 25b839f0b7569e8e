"""Weight matrices, plain and block-scaled."""

import sys
from typing import Any

import numpy as np

from . import _abi
from ._arrays import Array, ArrayT, alias, device_of, empty, optional_view, view
from ._context import Context, checked_context
from ._devices import Device
from ._errors import Error
from ._library import sized

_BLOCK = 128
_E4M3_LARGEST = 448.0
_SMALLEST_MAGNITUDE = 1e-10  # keeps the scale of an all-zero block above zero


def scale_count(width: int) -> int:
    return -(-width // _BLOCK)


def matrix(
    name: str, values: Array, scale_name: str, scales: Array | None, device: Device
) -> _abi.Matrix:
    tensor = view(name, values, 3, device)
    if (tensor.dtype == _abi.DTYPE_F8_E4M3) != (scales is not None):
        raise Error(
            f"{name} has dtype {values.dtype}; {scale_name} must be given "
            "with float8_e4m3fn weights, and only with them"
        )
    return sized(
        _abi.Matrix,
        values=tensor,
        scales=optional_view(scale_name, scales, 3, device),
        encoding=_abi.ENCODING_PLAIN if scales is None else _abi.ENCODING_SCALED,
    )


def halves(name: str, fused: Any, device: Device) -> tuple[Any, Any]:
    """Views of the gate rows and the up rows of `fused` [E, 2N, K]."""
    rows, odd = divmod(view(name, fused, 3, device).shape[1], 2)
    if odd:
        raise Error(f"{name} has shape {list(fused.shape)}; it must have as many up as gate rows")
    return alias(fused)[:, :rows], alias(fused)[:, rows:]


def quantize_weights(
    w: ArrayT, *, fused: bool = False, context: Context | None = None
) -> tuple[ArrayT, ArrayT]:
    """Turns `w` [E, N, K] into e4m3 values and float32 scales [E, ceil(N/128), ceil(K/128)].

    Pass `fused=True` for a gate_up [E, 2I, H]: each half then gets blocks of its own, as `Layer`
    expects. It makes no difference where I is a multiple of 128.
    """
    device = device_of("w", w) if context is None else checked_context(context)._device
    if view("w", w, 3, device).dtype not in (_abi.DTYPE_F32, _abi.DTYPE_BF16, _abi.DTYPE_F16):
        raise Error(f"w has dtype {w.dtype}; it must be float32, bfloat16 or float16")
    experts, rows, columns = w.shape
    scale_rows = 2 * scale_count(rows // 2) if fused else scale_count(rows)
    values = empty(w, w.shape, "float8_e4m3fn")
    scales = empty(w, (experts, scale_rows, scale_count(columns)), "float32")
    if fused:
        for half in zip(*(halves("w", each, device) for each in (w, values, scales)), strict=True):
            _quantize_blocks(*half)
    else:
        _quantize_blocks(alias(w), values, scales)
    return values, scales


def _quantize_blocks(source: Any, values: Any, scales: Any) -> None:
    amax = np.amax if isinstance(source, np.ndarray) else sys.modules["torch"].amax
    experts, rows, columns = source.shape
    _, block_rows, block_columns = scales.shape
    padded = empty(source, (block_rows * _BLOCK, block_columns * _BLOCK), "float32")
    padded[:] = 0
    blocks = padded.reshape(block_rows, _BLOCK, block_columns, _BLOCK)
    for expert in range(experts):  # one at a time bounds the float32 copies
        padded[:rows, :columns] = source[expert]
        scales[expert] = amax(abs(blocks), (1, 3)).clip(min=_SMALLEST_MAGNITUDE) / _E4M3_LARGEST
        scaled = (blocks / scales[expert][:, None, :, None]).clip(-_E4M3_LARGEST, _E4M3_LARGEST)
        values[expert] = scaled.reshape(padded.shape)[:rows, :columns]
