"""Experts of one width and format, as checkpoints store them."""

import ctypes
import dataclasses
from typing import Any, Literal, get_args

from . import _abi
from ._activation import ActivationLike, describe_activation
from ._arrays import Array, alias, extended_view, shape_of
from ._blocks import Blocks
from ._devices import Device
from ._errors import Error, choice
from ._library import sized
from ._norm import Norm, describe_norm
from ._packed import Packed
from ._weights import (
    Quantization,
    Weights,
    block_offset,
    halves,
    matrix,
    quantization_code,
    scale_count,
    weights_shape,
)

GateUp = Array | tuple[Array, Array]
GateUpWeights = Weights | tuple[Weights, Weights]
Layout = Literal["gate_first", "up_first", "interleaved", "ungated"]

_LAYOUTS = dict.fromkeys(get_args(Layout), 0)
_GATE_UP_NAMES = ("gate_up", "gate_up_scale", "gate_up_bias")
_DOWN_NAMES = ("down", "down_scale", "down_bias")


@dataclasses.dataclass(frozen=True, eq=False)
class Bank:
    """Experts that compute down(activation(gate x, up x)), with `down` [E, H, I].

    `gate_up` is [E, 2I, H] with its rows in `layout` ("interleaved" starts with a gate row), or a
    tuple of gate and up, each [E, I, H]. If "ungated", it is up alone. Its scale and its bias are
    laid out as it is. For one expert, all arrays may leave E out.

    Four-bit and lossless weights are each a `Packed`, so gated ones come as a tuple. GGUF, int8
    and MXFP8 weights are `Blocks`, fused or not, which hold their scales.

    float8_e4m3fn weights have float or e8m0 scales: one for each 128 x 128 block, with gate and up
    in blocks of their own; one for each channel, [E, N, 1]; or one for each matrix: [E], or for
    fused rows [E, 2]. A shard of I starts at `first_channel` within its first block.

    Their activations become e4m3 with a scale for each 128 values ("groups"), with those rounded
    up ("power_of_two") or with one for each token ("tokens"), or stay as they are ("none").
    `input_scale` and `down_input_scale`, of one float32 each, make those scales static.
    All but "none" also apply to four-bit weights that `pack` was given an `input_dtype` for.

    `norm` is applied to the output of each expert, before that is weighed.
    """

    gate_up: GateUpWeights
    down: Weights
    gate_up_scale: GateUp | None = None
    down_scale: Array | None = None
    _: dataclasses.KW_ONLY
    layout: Layout = "gate_first"
    activation: ActivationLike = "silu"
    gate_up_bias: GateUp | None = None
    down_bias: Array | None = None
    input_scale: Array | None = None
    down_input_scale: Array | None = None
    quantization: Quantization = "groups"
    first_channel: int = 0
    norm: Norm | None = None


def describe_bank(bank: Bank, device: Device) -> "ctypes._Pointer[_abi.Bank]":
    choice("layout", bank.layout, _LAYOUTS)
    first: list[Any] = [bank.gate_up, bank.gate_up_scale, bank.gate_up_bias]
    down: list[Any] = [bank.down, bank.down_scale, bank.down_bias]
    channel = block_offset("first_channel", bank.first_channel)
    if len(weights_shape("down", bank.down, 2, 3)) == 2:
        first = list(map(_with_experts, _GATE_UP_NAMES, first))
        down = list(map(_with_experts, _DOWN_NAMES, down))
    if isinstance(bank.gate_up, tuple):
        if bank.layout != "gate_first":
            raise Error(f"layout is {bank.layout!r}; a tuple must be the gate and then up")
        gate, up = zip(*map(_checked_pair, _GATE_UP_NAMES, first), strict=True)
    elif bank.layout == "ungated":
        gate, up = None, tuple(first)
    elif isinstance(bank.gate_up, Packed):
        raise Error("gate_up is one Packed; it must be a tuple of two, from pack with rows=")
    else:
        gate, up = _split(bank.layout, channel, *first)

    def described(names: tuple[str, str, str], parts: Any, row: int, col: int) -> Any:
        return parts and matrix(names, parts[0], parts[1], parts[2], device, 3, row, col)

    result = sized(
        _abi.Bank,
        gate=described(_GATE_UP_NAMES, gate, channel, 0),
        up=described(_GATE_UP_NAMES, up, channel, 0),
        down=described(_DOWN_NAMES, down, 0, channel),
        activation=describe_activation(bank.activation),
        input_scale=extended_view("input_scale", bank.input_scale, 1, device),
        down_input_scale=extended_view("down_input_scale", bank.down_input_scale, 1, device),
        quantization=quantization_code(bank.quantization),
        norm=describe_norm("norm", bank.norm, device),
    )
    return ctypes.pointer(result)


def _with_experts(name: str, part: Any) -> Any:
    if isinstance(part, tuple):
        return tuple(_with_experts(name, each) for each in part)
    if part is None or isinstance(part, Packed):
        return part
    weights_shape(name, part, 0, 1, 2)
    return (part if isinstance(part, Blocks) else alias(part))[None]


def _checked_pair(name: str, part: Any) -> tuple[Any, Any]:
    if part is None:
        return None, None
    if not (isinstance(part, tuple) and len(part) == 2):
        raise Error(f"gate_up is a tuple; {name} must be a tuple of two, the gate's and up's")
    return part


def _split(layout: Layout, channel: int, values: Any, scales: Any, bias: Any) -> list[Any]:
    """The values, scales and bias of the gate, and those of up."""
    interleaved = layout == "interleaved"
    weights_shape("gate_up", values, 3)
    if bias is not None:
        shape_of("gate_up_bias", bias, 2)
    pairs = (
        halves("gate_up", values, interleaved),
        (None, None)
        if scales is None
        else _split_scales(scales, values.shape, interleaved, channel),
        (None, None) if bias is None else halves("gate_up_bias", bias, interleaved),
    )
    parts = list(zip(*pairs, strict=True))
    return parts[::-1] if layout == "up_first" else parts


def _split_scales(
    scales: Any, fused_shape: tuple[int, ...], interleaved: bool, channel: int
) -> tuple[Any, Any]:
    experts, rows, hidden = fused_shape
    shape = [*shape_of("gate_up_scale", scales, 1, 2, 3), 1, 1][:3]
    if shape == [experts, 1, 1]:
        return scales, scales
    if shape == [experts, rows, 1]:
        return halves("gate_up_scale", scales, interleaved)
    # One block each for gate and up has that shape too, but interleaved rows have no such blocks.
    if shape != [experts, 2, 1] or (interleaved and scales.ndim == 3):
        found = f"gate_up_scale has shape {list(scales.shape)}"
        others = f"[{experts}] or [{experts}, 2], or for channels [{experts}, {rows}, 1]"
        if interleaved:
            raise Error(f"{found}; for interleaved rows it must be {others}")
        blocks = [experts, 2 * scale_count(channel + rows // 2), scale_count(hidden)]
        if shape != blocks:
            raise Error(
                f"{found}; it must be {blocks}, with gate and up in blocks of their own as from "
                f"quantize_weights(fused=True), or else {others}"
            )
    return halves("gate_up_scale", scales)
