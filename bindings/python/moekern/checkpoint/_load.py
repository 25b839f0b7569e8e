"""From a checkpoint to a Layer."""

import os
import re
from typing import Any

import torch

from .._context import Context
from .._errors import INT_MAX, Error, integer
from .._families import Arguments
from .._layer import Layer
from .._weights import Quantization, quantization_code
from ._banks import BankReader
from ._blocks import find_block, refuse_adapter, scope_of
from ._files import Files
from ._formats import Formats
from ._model import Model
from ._model_keys import check_keys
from ._quantizer import Quantizer
from ._routers import find_router, read_routing
from ._shards import Shard
from ._target import Target
from ._tensors import Tensors


def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: object = None,
    dtype: torch.dtype | None = None,
    quantization: Quantization | None = None,
    lossless: bool = False,
    revision: str | None = None,
    expert_parallel: tuple[int, int] = (0, 1),
    tensor_parallel: tuple[int, int] = (0, 1),
    exchanged: bool = False,
    context: Context | None = None,
    **options: Any,
) -> Layer:
    """The MoE block of decoder layer `layer`, with its router and its shared expert.

    `source` is a folder, or else a name on the Hugging Face hub, at `revision`. `device` is by
    default that of `context`, or the CPU. `dtype` is that of the calls; by default it is that of
    the checkpoint's unquantised weights. `quantization` says how activations meet fp8 weights, as
    for a Bank: "none" keeps them in 16 bits. `lossless` packs the experts' bf16 weights into about
    12 bits each, which changes no result. Each kind of parallelism is a pair (rank, ranks), and
    the outputs of all ranks sum to the whole layer's. Expert shards that are `exchanged` run with
    an Exchange instead, each on tokens of its own. `options` are further keywords of Layer, and
    replace the checkpoint's. docs/loading.md has the formats.
    """
    target = Target(device, dtype, context, lossless)
    place = target.device
    if quantization is not None:
        quantization_code(quantization)
    shard = Shard(expert_parallel, tensor_parallel, exchanged)
    files = Files(source, revision)
    model = Model(files.config, integer("layer", layer, -INT_MAX, INT_MAX))
    tensors = Tensors(files, model.layer)
    block = find_block(tensors)
    check_keys(model)
    refuse_adapter(files, model.layer, block)
    expert_map = shard.expert_map(len(model.widths), model.experts, model.identity_experts)
    if expert_map and "expert_map" in options:
        raise Error("expert_map is given; this shard needs its own")
    formats = Formats(tensors, Quantizer(files, model.config), quantization)
    arguments = _read_block(formats, model, block, shard, target)
    if expert_map:
        arguments["expert_map"] = torch.tensor(expert_map, dtype=torch.int32, device=place)
    if place != "cpu":
        torch.cuda.current_stream(place).synchronize()  # the layer may run on any stream
    return Layer(**arguments | options, context=context)


def _read_block(
    formats: Formats, model: Model, block: str, shard: Shard, target: Target
) -> Arguments:
    tensors, inside = formats.tensors, re.escape(block)
    reader = BankReader(tensors, formats, model, shard, block, target)
    arguments = read_routing(formats, model, block)
    arguments["gate_up"] = reader.routed()
    arguments["ranks"] = shard.exchange_ranks
    arguments["identity_experts"] = model.identity_experts if shard.has_identity else 0
    if model.latent:  # the shared expert does not see the latent space
        tensors.skip(rf"{inside}(?:shared_experts|fc[12]_latent_proj)\.")
    elif not shard.has_shared:
        tensors.skip(rf"{inside}shared_expert|shared_mlp\.")
    elif model.shared_width:
        arguments["shared"] = reader.shared()
        if model.family.shared_gate:
            name = f"{block}shared_expert_gate.weight"
            arguments["shared_gate"] = tensors.read(name, shapes=[(1, model.hidden)])[0]
            target.admit(tensors.prefix + name, tensors.dtype(name))
    else:  # transformers saves a shared expert of width 0 all the same, and its gate
        tensors.skip_empty(rf"{inside}shared_experts?\.")
        tensors.skip(rf"{inside}shared_expert_gate\.")
    target.admit_router(tensors.prefix + find_router(formats, block), arguments["router"].dtype)
    tensors.refuse_unread(scope_of(block))
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            # A float32 router suits calls of any dtype.
            follows = key == "shared_gate" or (key == "router" and value.dtype != torch.float32)
            arguments[key] = target.stacked([value], follows)[0]
    return arguments
