"""Sorting routes by expert, into blocks."""

import ctypes
from collections.abc import Sequence
from typing import Literal

from . import _abi
from ._arrays import Array, ArrayT, empty, output_view, view
from ._context import Context, context_for
from ._devices import Device
from ._errors import Error, choice, integer
from ._foreign import takes_dlpack
from ._library import call, sized
from ._workspace import run_with_scratch

MAX_ROUTES = _abi.MAX_TOKENS * _abi.MAX_TOP_K
LENGTH_WITH_OUT = "length is given with out; give at most one of them"

_TAILS = {-1: _abi.TAIL_MINUS_ONE, 0: _abi.TAIL_ZERO}
_MAP_MODES = {"blocks": _abi.MAP_BLOCKS, "ids": _abi.MAP_IDS}


def align(
    ids: ArrayT,
    num_experts: int,
    block_size: int,
    length: int | None,
    out: Sequence[ArrayT] | None,
    context: Context | None,
    expert_map: Array | None,
    map_mode: Literal["blocks", "ids"],
    tail: Literal[-1, 0],
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The eager call of `moekern.align`."""
    context = context_for("ids", ids, context)
    args = _sort_args(view("ids", ids, 2, context._device), num_experts)
    args.map_mode = choice("map_mode", map_mode, _MAP_MODES)
    if expert_map is not None:
        args.expert_map = view("expert_map", expert_map, 1, context._device)
    return _run(context, args, ids, block_size, tail, length, out)


@takes_dlpack
def align_batched(
    counts: ArrayT,
    capacity: int,
    block_size: int,
    *,
    tail: Literal[-1, 0] = -1,
    length: int | None = None,
    out: Sequence[ArrayT] | None = None,
    context: Context | None = None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """`align` where expert e has `counts[e]` routes, from e * capacity on; E * capacity pads."""
    context = context_for("counts", counts, context)
    args = _batched_args(view("counts", counts, 1, context._device), capacity)
    return _run(context, args, counts, block_size, tail, length, out)


def align_lengths(tokens: int, top_k: int, num_experts: int, block_size: int) -> tuple[int, int]:
    """The shortest `sorted_ids` and `expert_ids` that `align` accepts."""
    shape = (
        integer("tokens", tokens, 0, _abi.MAX_TOKENS),
        integer("top_k", top_k, 1, _abi.MAX_TOP_K),
    )
    return _lengths(_sort_args(_unplaced(*shape), num_experts), block_size)


def align_batched_lengths(num_experts: int, capacity: int, block_size: int) -> tuple[int, int]:
    """The shortest `sorted_ids` and `expert_ids` that `align_batched` accepts."""
    return _lengths(_batched_args(_unplaced(_experts(num_experts)), capacity), block_size)


def describe_alignment(
    arrays: Sequence[Array], block_size: int, device: Device, written: bool = False
) -> "ctypes._Pointer[_abi.Alignment]":
    if not isinstance(arrays, Sequence) or len(arrays) != 3:
        raise Error(f"{'out' if written else 'alignment'} must be three arrays, as align returns")
    describe = output_view if written else view
    alignment = sized(
        _abi.Alignment,
        sorted_ids=describe("sorted_ids", arrays[0], 1, device),
        block_experts=describe("expert_ids", arrays[1], 1, device),
        padded_count=describe("padded_count", arrays[2], 1, device),
        block_size=_block_size(block_size),
    )
    return ctypes.pointer(alignment)


def _block_size(block_size: int) -> int:
    return integer("block_size", block_size, 1, _abi.MAX_BLOCK_SIZE)


def _experts(num_experts: int) -> int:
    return integer("num_experts", num_experts, 1, _abi.MAX_EXPERTS)


def _unplaced(*shape: int) -> _abi.Tensor:
    return _abi.Tensor(None, _abi.DTYPE_I32, len(shape), shape)


def _sort_args(ids: _abi.Tensor, num_experts: int) -> _abi.AlignArgs:
    return sized(_abi.AlignArgs, ids=ids, experts=_experts(num_experts))


def _batched_args(counts: _abi.Tensor, capacity: int) -> _abi.AlignArgs:
    capacity = integer("capacity", capacity, 0, MAX_ROUTES)
    return sized(_abi.AlignArgs, counts=counts, experts=counts.shape[0], capacity=capacity)


def _lengths(args: _abi.AlignArgs, block_size: int) -> tuple[int, int]:
    args.alignment = ctypes.pointer(sized(_abi.Alignment, block_size=_block_size(block_size)))
    length, blocks = ctypes.c_size_t(), ctypes.c_size_t()
    call("align_lengths", args, length, blocks)
    return length.value, blocks.value


def _run(
    context: Context,
    args: _abi.AlignArgs,
    like: ArrayT,
    block_size: int,
    tail: int,
    length: int | None,
    out: Sequence[ArrayT] | None,
) -> tuple[ArrayT, ArrayT, ArrayT]:
    args.tail = choice("tail", tail, _TAILS)
    written = out is not None
    if out is None:
        cells, blocks = _lengths(args, block_size)
        if length is not None:
            cells = integer("length", length, cells, _abi.MAX_ALIGNMENT_LENGTH)
            blocks = -(-cells // _block_size(block_size))
        out = (
            empty(like, (cells,), "int32"),
            empty(like, (blocks,), "int32"),
            empty(like, (1,), "int32"),
        )
    elif length is not None:
        raise Error(LENGTH_WITH_OUT)
    args.alignment = describe_alignment(out, block_size, context._device, written)
    run_with_scratch("align", context, args)
    return out[0], out[1], out[2]
