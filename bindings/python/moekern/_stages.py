"""The stages after routing: align, quantize, gemm and combine."""

import ctypes
from collections.abc import Sequence
from typing import Any, Literal, overload

from . import _abi
from ._arrays import Array, ArrayT, empty, optional_view, view
from ._context import Context, context_for
from ._devices import Device
from ._errors import Error, integer
from ._library import call, query_size, sized
from ._weights import matrix, scale_count
from ._workspace import borrow_workspace

_MAX_ROUTES = _abi.MAX_TOKENS * _abi.MAX_TOP_K


def align(
    ids: ArrayT, num_experts: int, block_size: int, *, context: Context | None = None
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """Sorts the routes of `ids` [T, k] by expert, into blocks that each belong to one expert.

    Returns int32 `sorted_ids` (padded with T*k), `expert_ids` (one per block, -1 past the last)
    and `padded_count` [1]. Ids outside [0, num_experts) are left out.
    """
    context = context_for("ids", ids, context)
    device = context._device
    args = sized(
        _abi.AlignArgs,
        ids=view("ids", ids, 2, device),
        experts=integer("num_experts", num_experts, 1, _abi.MAX_EXPERTS),
        alignment=ctypes.pointer(sized(_abi.Alignment, block_size=_block_size(block_size))),
    )
    length, blocks = ctypes.c_size_t(), ctypes.c_size_t()
    call("align_lengths", args, length, blocks)
    result = (
        empty(ids, (length.value,), "int32"),
        empty(ids, (blocks.value,), "int32"),
        empty(ids, (1,), "int32"),
    )
    args.alignment = ctypes.pointer(_alignment(result, block_size, device))
    _run_with_scratch("align", context, args)
    return result


def quantize(x: ArrayT, *, context: Context | None = None) -> tuple[ArrayT, ArrayT]:
    """Turns `x` [R, K] into e4m3 values and float32 scales [R, ceil(K/128)]."""
    context = context_for("x", x, context)
    device = context._device
    args = sized(_abi.QuantizeArgs, input=view("x", x, 2, device))
    values, scales = _empty_quantized(x, *x.shape)
    args.output = view("values", values, 2, device)
    args.scales = view("scales", scales, 2, device)
    call("quantize", context._handle, args, device.current_stream())
    return values, scales


@overload
def gemm(
    x: ArrayT,
    weights: Array,
    alignment: Sequence[Array],
    block_size: int,
    *,
    up: Array | None = ...,
    x_scale: Array | None = ...,
    weight_scale: Array | None = ...,
    up_scale: Array | None = ...,
    routes_per_row: int = ...,
    routes: int | None = ...,
    quantize_output: Literal[False] = ...,
    context: Context | None = ...,
) -> ArrayT: ...


@overload
def gemm(
    x: ArrayT,
    weights: Array,
    alignment: Sequence[Array],
    block_size: int,
    *,
    up: Array | None = ...,
    x_scale: Array | None = ...,
    weight_scale: Array | None = ...,
    up_scale: Array | None = ...,
    routes_per_row: int = ...,
    routes: int | None = ...,
    quantize_output: bool,
    context: Context | None = ...,
) -> Any: ...


def gemm(
    x: ArrayT,
    weights: Array,
    alignment: Sequence[Array],
    block_size: int,
    *,
    up: Array | None = None,
    x_scale: Array | None = None,
    weight_scale: Array | None = None,
    up_scale: Array | None = None,
    routes_per_row: int = 1,
    routes: int | None = None,
    quantize_output: bool = False,
    context: Context | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """Multiplies row r // routes_per_row of `x` by the matrix of route r's expert.

    `weights` is [E, N, K]; with `up` it is the gate, and the result is SwiGLU of the two products.
    Returns [routes, N], where `routes` defaults to len(x) * routes_per_row, or with
    `quantize_output` a pair like `quantize`'s. Rows that `alignment` leaves out are uninitialised.
    """
    context = context_for("x", x, context)
    device = context._device
    args = sized(
        _abi.GemmArgs,
        input=view("x", x, 2, device),
        input_scales=optional_view("x_scale", x_scale, 2, device),
        matrix=ctypes.pointer(matrix("weights", weights, "weight_scale", weight_scale, device)),
        alignment=ctypes.pointer(_alignment(alignment, block_size, device)),
        routes_per_row=integer("routes_per_row", routes_per_row, 1, _abi.MAX_TOP_K),
    )
    if up is not None:
        args.up = ctypes.pointer(matrix("up", up, "up_scale", up_scale, device))
    elif up_scale is not None:
        raise Error("up_scale is given; it needs up")
    rows = x.shape[0] * args.routes_per_row if routes is None else routes
    shape = (integer("routes", rows, 0, _MAX_ROUTES), weights.shape[1])
    if quantize_output:
        output, scales = _empty_quantized(x, *shape)
    else:
        output = empty(x, shape, "float32" if args.input.dtype == _abi.DTYPE_F32 else "bfloat16")
        scales = None
    args.output = view("output", output, 2, device)
    args.output_scales = optional_view("output scales", scales, 2, device)
    _run_with_scratch("gemm", context, args)
    return output if scales is None else (output, scales)


def combine(
    rows: ArrayT,
    weights: Array,
    ids: Array | None = None,
    num_experts: int | None = None,
    *,
    context: Context | None = None,
) -> ArrayT:
    """Sums `rows` [T*k, H] into [T, H] by float32 `weights` [T, k].

    With `ids` and `num_experts`, a route whose id is outside [0, num_experts) adds nothing.
    """
    context = context_for("rows", rows, context)
    device = context._device
    args = sized(
        _abi.CombineArgs,
        input=view("rows", rows, 2, device),
        weights=view("weights", weights, 2, device),
    )
    if ids is not None or num_experts is not None:
        args.ids = view("ids", ids, 2, device)
        args.experts = integer("num_experts", num_experts, 1, _abi.MAX_EXPERTS)
    output = empty(rows, (weights.shape[0], rows.shape[1]))
    args.output = view("output", output, 2, device)
    call("combine", context._handle, args, device.current_stream())
    return output


def _block_size(block_size: int) -> int:
    return integer("block_size", block_size, 1, _abi.MAX_BLOCK_SIZE)


def _alignment(arrays: Sequence[Array], block_size: int, device: Device) -> _abi.Alignment:
    if not isinstance(arrays, Sequence) or len(arrays) != 3:
        raise Error("alignment must be the three arrays that align returns")
    return sized(
        _abi.Alignment,
        sorted_ids=view("sorted_ids", arrays[0], 1, device),
        block_experts=view("expert_ids", arrays[1], 1, device),
        padded_count=view("padded_count", arrays[2], 1, device),
        block_size=_block_size(block_size),
    )


def _empty_quantized(like: ArrayT, rows: int, width: int) -> tuple[ArrayT, ArrayT]:
    values = empty(like, (rows, width), "float8_e4m3fn")
    return values, empty(like, (rows, scale_count(width)), "float32")


def _run_with_scratch(stage: str, context: Context, args: ctypes.Structure) -> None:
    size = query_size(f"{stage}_scratch_size", context._handle, args)
    stream = context._device.current_stream()
    workspace = borrow_workspace(context, stream, size, context._captured)
    call(stage, workspace._handle, args, stream)
