"""Weight matrices: their description, quantisation and repacking."""

import ctypes
from collections.abc import Sequence
from typing import Any, Literal

from . import _abi
from ._arrays import (
    Array,
    ArrayT,
    alias,
    check_same_kind,
    device_of,
    dtype_name,
    empty,
    extended_view,
    library_of,
    output_view,
    shape_of,
    view,
)
from ._blocks import Blocks
from ._context import Context, checked_context, context_for
from ._devices import NOWHERE, Device
from ._errors import Error, choice, integer
from ._foreign import takes_dlpack
from ._library import call, sized
from ._packed import Packed

Weights = Array | Packed | Blocks
Quantization = Literal["groups", "power_of_two", "tokens", "none"]

_QUANTIZATIONS = {
    "groups": _abi.QUANTIZATION_GROUPS,
    "power_of_two": _abi.QUANTIZATION_POWER_OF_TWO,
    "tokens": _abi.QUANTIZATION_TOKENS,
    "none": _abi.QUANTIZATION_NONE,
}
_MATRIX_SIZE = ctypes.sizeof(_abi.Matrix)
FP8_BLOCK = 128
_E4M3_LARGEST = 448.0
_SMALLEST_MAGNITUDE = 1e-10  # keeps the scale of an all-zero block above zero


def scale_count(width: int) -> int:
    return -(-width // FP8_BLOCK)


def quantization_code(quantization: Quantization) -> int:
    return choice("quantization", quantization, _QUANTIZATIONS)


def block_offset(name: str, value: int) -> int:
    return integer(name, value, 0, FP8_BLOCK - 1)


def weights_shape(name: str, weights: Any, *ranks: int) -> tuple[int, ...]:
    """Like `shape_of`, for weights of any kind."""
    if not isinstance(weights, Packed | Blocks):
        return shape_of(name, weights, *ranks)
    if len(shape := weights.shape) not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise Error(f"{name} has shape {list(shape)}; it must have {allowed} dimensions")
    return shape


def matrix(
    names: tuple[str, str, str],
    values: Any,
    scales: Array | None,
    bias: Array | None,
    device: Device,
    rank: int = 3,
    first_row: int = 0,
    first_col: int = 0,
) -> "ctypes._Pointer[_abi.Matrix]":
    """Describes `values` [E, N, K], or [N, K]. `names` are those of the three arrays."""
    name, scale_name, bias_name = names
    if isinstance(values, Packed):
        if scales is not None or first_row or first_col:
            found = "where its shard starts" if scales is None else scale_name
            raise Error(f"{name} is a Packed; {found} must be given to pack, and not here")
        result = values._describe(name, device)
    elif isinstance(values, Blocks):
        if scales is not None:
            raise Error(f"{name} is a Blocks; {scale_name} must be given to that, and not here")
        if first_row or first_col:
            raise Error(f"{name} is a Blocks; its shard must start where a block does")
        result = values._describe(name, device)
    else:
        tensor = view(name, values, rank, device)
        if (tensor.dtype == _abi.DTYPE_F8_E4M3) != (scales is not None):
            raise Error(
                f"{name} has dtype {values.dtype}; {scale_name} must be given "
                "with float8_e4m3fn weights, and only with them. Four-bit ones go through pack, "
                "and int8 and GGUF ones into Blocks"
            )
        result = _abi.Matrix(_MATRIX_SIZE, tensor)
    if is_shard := first_row or first_col:
        result.first_row, result.first_col = first_row, first_col
    if scales is not None:
        result.encoding = _abi.ENCODING_SCALED
        result.scales = described = extended_view(scale_name, scales, rank, device)
        rows, columns = described.shape[rank - 2 : rank]
        if columns == 1 and not is_shard:
            if rows == 1:
                result.block_rows = result.block_cols = _abi.MAX_WIDTH
            elif rows == values.shape[-2]:
                result.block_rows, result.block_cols = 1, _abi.MAX_WIDTH
    if bias is not None:
        described = view(bias_name, bias, rank - 1, device)
        if described.strides[rank - 2] > 1:  # the library takes such a stride only as [E, N, 1]
            described = extended_view(bias_name, bias, rank, device)
        result.bias = described
    return ctypes.pointer(result)


def up_matrix(
    up: Weights | None, scales: Array | None, bias: Array | None, device: Device, *placing: int
) -> "ctypes._Pointer[_abi.Matrix] | None":
    """`placing` is the rest of `matrix`'s arguments."""
    if up is not None:
        return matrix(("up", "up_scale", "up_bias"), up, scales, bias, device, *placing)
    if scales is not None or bias is not None:
        raise Error(f"{'up_bias' if scales is None else 'up_scale'} is given; it needs up")
    return None


def halves(name: str, fused: Any, interleaved: bool = False) -> tuple[Any, Any]:
    """Views of the two halves of the rows of `fused` [E, 2N, ...], or of the even and odd ones."""
    rows, odd = divmod(fused.shape[1], 2)
    if odd:
        raise Error(f"{name} has shape {list(fused.shape)}; it must have as many up as gate rows")
    fused = fused if isinstance(fused, Blocks) else alias(fused)
    return (fused[:, ::2], fused[:, 1::2]) if interleaved else (fused[:, :rows], fused[:, rows:])


def spread(data: Any, cell: Sequence[int], shape: Sequence[int]) -> Any:
    """From a tensor with an element for each `cell` of `shape`, one that broadcasts to `shape`."""
    for axis, (size, side) in enumerate(zip(cell, shape, strict=True)):
        if data.shape[axis] > 1:
            data = data.repeat_interleave(size, axis).narrow(axis, 0, side)
    return data


@takes_dlpack
def repack(w: ArrayT, *, out: ArrayT | None = None, context: Context | None = None) -> ArrayT:
    """Copies weights stored as [E, K, N] or [K, N] into [E, N, K] or [N, K], as calls take them."""
    context = context_for("w", w, context)
    device = context._device
    *experts, inputs, outputs = shape = shape_of("w", w, 2, 3)
    args = sized(
        _abi.RepackArgs, source=view("w", w, len(shape), device), layout=_abi.LAYOUT_TRANSPOSED
    )
    if out is None:
        out = empty(w, (*experts, outputs, inputs))
    args.destination = output_view("out", out, len(shape), device)
    call("repack", context._handle, args, device.current_stream())
    return out


@takes_dlpack
def quantize_weights(
    w: ArrayT,
    *,
    fused: bool = False,
    out: tuple[ArrayT, ArrayT] | None = None,
    context: Context | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Turns `w` [E, N, K] into e4m3 values and float32 scales [E, ceil(N/128), ceil(K/128)].

    With `fused=True` each half of a gate_up [E, 2I, H] gets blocks of its own, as `Layer` expects.
    Without, `Layer` refuses the scales if their shape differs from that, and else they suit it too.
    `out` is a pair like the result, which is overwritten and returned.
    """
    device = device_of("w", w) if context is None else checked_context(context)._device
    if device is NOWHERE:
        raise Error("w is on meta; it must be on the CPU or a CUDA device")
    if view("w", w, 3, device).dtype not in (_abi.DTYPE_F32, _abi.DTYPE_BF16, _abi.DTYPE_F16):
        raise Error(f"w has dtype {w.dtype}; it must be float32, bfloat16 or float16")
    experts, rows, columns = w.shape
    scale_rows = 2 * scale_count(rows // 2) if fused else scale_count(rows)
    wanted = (w.shape, "float8_e4m3fn"), ((experts, scale_rows, scale_count(columns)), "float32")
    if out is None:
        out = empty(w, *wanted[0]), empty(w, *wanted[1])
    elif not (isinstance(out, tuple) and len(out) == 2):
        raise Error(f"out has type {type(out).__name__}; it must be a pair, as the result is")
    for name, array, (shape, dtype) in zip(("out[0]", "out[1]"), out, wanted, strict=True):
        output_view(name, array, 3, device)
        check_same_kind(name, array, "w", w)
        dtype_name(f"the dtype of {name}", array.dtype, dtype)
        if array.shape != shape:
            raise Error(f"{name} has shape {list(array.shape)}; it must be {list(shape)}")
    values, scales = out
    if fused:
        for half in zip(*(halves("w", each) for each in (w, values, scales)), strict=True):
            _quantize_blocks(*half)
    else:
        # If the shape could pass for a fused one, each of up's blocks would straddle two of these.
        # The last of the gate's and all after it then share their scales, and both readings agree.
        width = rows // 2
        is_width = rows % (2 * _abi.WIDTH_MULTIPLE) == 0
        ambiguous = is_width and width % FP8_BLOCK > FP8_BLOCK // 2
        _quantize_blocks(alias(w), values, scales, width // FP8_BLOCK if ambiguous else None)
    return values, scales


def _quantize_blocks(source: Any, values: Any, scales: Any, shared_from: int | None = None) -> None:
    amax = library_of("w", source).amax
    experts, rows, columns = source.shape
    _, block_rows, block_columns = scales.shape
    padded = empty(source, (block_rows * FP8_BLOCK, block_columns * FP8_BLOCK), "float32")
    padded[:] = 0
    blocks = padded.reshape(block_rows, FP8_BLOCK, block_columns, FP8_BLOCK)
    for expert in range(experts):  # one at a time bounds the float32 copies
        padded[:rows, :columns] = source[expert]
        scales[expert] = amax(abs(blocks), (1, 3)).clip(min=_SMALLEST_MAGNITUDE) / _E4M3_LARGEST
        if shared_from is not None:
            scales[expert, shared_from:] = amax(scales[expert, shared_from:], 0)
        scaled = (blocks / scales[expert][:, None, :, None]).clip(-_E4M3_LARGEST, _E4M3_LARGEST)
        values[expert] = scaled.reshape(padded.shape)[:rows, :columns]
