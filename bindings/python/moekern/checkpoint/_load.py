"""From a checkpoint to a Layer."""

import os
from typing import Any

import torch

from .._bank import Bank
from .._context import Context
from .._errors import Error, Status
from .._families import Arguments
from .._layer import Layer
from .._weights import Quantization, quantization_code
from . import _scales
from ._banks import StoredBank
from ._checkpoint import Checkpoint, StoredBlock
from ._dequantize import dequantized
from ._files import Files
from ._gguf_checkpoint import GgufCheckpoint
from ._gguf_files import is_gguf
from ._norms import read_latent, read_norm
from ._routers import read_routing
from ._shards import Shard
from ._target import Target
from ._tensors import Tensors


def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    family: str | None = None,
    device: object = None,
    dtype: torch.dtype | None = None,
    quantization: Quantization | None = None,
    input_dtype: object = None,
    lossless: bool = False,
    pack: bool = False,
    revision: str | None = None,
    expert_parallel: tuple[int, int] = (0, 1),
    tensor_parallel: tuple[int, int] = (0, 1),
    exchanged: bool = False,
    context: Context | None = None,
    **options: Any,
) -> Layer:
    """The MoE block of decoder layer `layer`, with its router and its shared expert.

    A multi-token predictor's layers follow the decoder's. `family` names a model_type whose block
    this one is, in place of the config's, or for a GGUF file an architecture.

    `source` is a folder, a GGUF file or any of its splits, or else a name on the Hugging Face hub,
    at `revision`. On the CPU a GGUF file's experts stay mapped, so the file must not change.

    `device` is by default that of `context`, or the CPU. `dtype` is that of the calls; by default
    it is that of the checkpoint's unquantised weights. `quantization` says how activations meet fp8
    weights, as for a Bank: "none" keeps them in 16 bits. With `input_dtype=torch.float8_e4m3fn`,
    MXFP4 and int4 weights meet e4m3 activations too, and with "int8", GGUF and int8 weights meet
    8-bit ones on the CPU. `lossless` packs the experts' bf16 weights into about 12 bits each, which
    changes no result. `pack` packs GGUF and int8 weights, which takes more memory and is faster on
    a GPU. A layer that has Q2_K or MXFP8 weights stays as it is.

    Each kind of parallelism is a pair (rank, ranks), and the outputs of all ranks sum to the whole
    layer's. Expert shards that are `exchanged` run with an Exchange instead, each on tokens of its
    own. `options` are further keywords of Layer, and replace the checkpoint's.
    docs/loading.md has the formats.
    """
    target = Target(device, dtype, context, lossless, input_dtype, packs_blocks=pack)
    if quantization is not None:
        quantization_code(quantization)
    if quantization == "none" and target.input_dtype:
        raise Error(f"quantization is 'none'; it must quantise, as input_dtype is {input_dtype}")
    shard = Shard(expert_parallel, tensor_parallel, exchanged)
    checkpoint = (
        GgufCheckpoint(source, revision, family)
        if is_gguf(source)
        else Checkpoint(Files(source, revision), family)
    )
    block = checkpoint.block(layer, shard, target, quantization)
    return make_layer(block, shard, target, quantization, context, options)


def make_layer(
    block: StoredBlock,
    shard: Shard,
    target: Target,
    quantization: Quantization | None,
    context: Context | None,
    options: Arguments,
) -> Layer:
    """Reads the weights of a block that `target` has admitted."""
    place = target.device
    expert_map = shard.expert_map(
        block.banks, block.experts, block.routed_shared, block.identity_experts
    )
    if expert_map and "expert_map" in options:
        raise Error("expert_map is given; this shard needs its own")
    arguments = _arguments(block, shard, target, quantization)
    if expert_map:
        arguments["expert_map"] = torch.tensor(expert_map, dtype=torch.int32, device=place)
    if place != "cpu":
        torch.cuda.current_stream(place).synchronize()  # the layer may run on any stream
    return Layer(**arguments | options, context=context)


def _arguments(
    block: StoredBlock, shard: Shard, target: Target, quantization: Quantization | None
) -> Arguments:
    def bank(stored: StoredBank) -> Bank:
        return _bank(stored, block.tensors, shard, target, quantization)

    arguments = read_routing(block.routing, block.tensors) if block.routing else {}
    if block.shared_gate:
        arguments["shared_gate"] = dequantized(block.shared_gate)[0]
    elif block.shared and block.averaged:
        arguments["shared_gate"] = torch.zeros(block.hidden)  # whose sigmoid is a half
    for key, value in arguments.items():
        if key == "shared_gate":
            arguments[key] = target.stacked([value.to(target.dtype or torch.bfloat16)])[0]
        elif isinstance(value, torch.Tensor):
            # A float32 router suits calls of any dtype.
            follows = key == "router" and value.dtype != torch.float32
            arguments[key] = target.stacked([value], follows)[0]
    return arguments | {
        "gate_up": list(map(bank, block.routed)),
        "shared": block.shared and bank(block.shared),
        "latent": block.latent and read_latent(block.latent, target),
        "ranks": shard.exchange_ranks,
        "identity_experts": block.identity_experts if shard.has_identity else 0,
    }


def _bank(
    stored: StoredBank, tensors: Tensors, shard: Shard, target: Target, asked: Quantization | None
) -> Bank:
    whole_ups, [whole_down] = (
        [list(map(target.plain, role)) for role in roles] if mixed else roles
        for roles, mixed in zip((stored.ups, [stored.down]), stored.mixed, strict=True)
    )
    sides = whole_ups[0][0], whole_down[0]
    # Blocks are cut between any two rows.
    unit = max(side.column_unit for side in sides[sides[0].is_blocks :])
    channels = shard.channels(stored.width, unit)
    ups = [[matrix.rows(channels) for matrix in role] for role in whole_ups]
    down = [matrix.columns(channels) for matrix in whole_down]
    offsets = {0 if side.is_four_bit else side.offset for side in (ups[0][0], down[0])}
    if len(offsets) > 1:
        raise Error(
            f"only one of {sides[0].name} and {sides[1].name} is in fp8 blocks, and this shard "
            f"starts inside one, at channel {channels.start}; it must start at a multiple of 128",
            Status.UNSUPPORTED,
        )
    quantization = stored.quantization
    if target.input_dtype and sides[0].is_four_bit:
        quantization = asked or "groups"
    # Down's input is quantised only if up's is.
    input_dtype = None if quantization in (None, "none") else target.input_dtype
    stacks = target.stacks(ups, input_dtype)
    [(down_values, down_scales, down_bias)] = target.stacks([down], input_dtype)
    gated = len(ups) == 2
    parts: Any = zip(*stacks, strict=True) if gated else stacks[0]
    values, scales, bias = (None if gated and part[0] is None else part for part in parts)
    assert values is not None
    input_scale, down_input_scale = (
        None
        if (scale := _scales.common(map(tensors.read, names))) is None
        else scale.to(target.device)
        for names in (stored.input_scales, stored.down_input_scales)
    )
    return Bank(
        values,
        down_values,
        scales,
        down_scales,
        layout="gate_first" if gated else "ungated",
        activation=stored.activation,
        gate_up_bias=bias,
        down_bias=down_bias,
        input_scale=input_scale,
        down_input_scale=down_input_scale,
        quantization=quantization or "groups",
        first_channel=offsets.pop(),
        norm=read_norm(stored.norm, target),
    )
