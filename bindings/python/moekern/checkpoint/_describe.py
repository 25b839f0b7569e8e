"""A checkpoint's MoE layers in the terms of moekern.h. docs/inspect.md describes the result."""

import ctypes
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _abi
from .._activation import describe_activation
from .._devices import parse_device
from .._errors import Error
from .._routing import describe_routing
from . import _scales
from ._banks import StoredBank
from ._blocks import DenseLayerError
from ._checkpoint import Checkpoint, Layers, StoredBlock
from ._gguf_checkpoint import GgufCheckpoint
from ._gguf_files import is_gguf
from ._headers import Headers
from ._matrices import Matrix
from ._norms import StoredLatent, StoredNorm
from ._routers import StoredRouting
from ._shards import Shard
from ._target import Target
from ._tensors import DTYPE_NAMES, Tensors

Description = dict[str, Any]

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


def describe(
    source: str, revision: str | None, family: str | None, dtype: str | None, layer: int | None
) -> Description:
    checkpoint = (
        GgufCheckpoint(source, revision, family)
        if is_gguf(source)
        else Checkpoint(Headers(source, revision), family)
    )
    if layer is not None:
        checkpoint.check_layer(layer)
    calls = getattr(torch, dtype) if dtype else None
    numbers = checkpoint.saved_layers() if layer is None else [layer]
    return {
        "family": checkpoint.family,
        "decoder_layers": checkpoint.decoder_layers,
        "layers": [{"layer": n} | _layer(checkpoint, n, calls) for n in numbers],
    }


def _layer(checkpoint: Layers, layer: int, dtype: torch.dtype | None) -> Description:
    target = Target("cpu", dtype, None, lossless=False)
    try:
        block = checkpoint.block(layer, Shard((0, 1), (0, 1), exchanged=False), target)
        options = _options(block)
    except DenseLayerError:
        return {"status": "dense"}
    except Error as refusal:
        return {"status": "refused", "reason": str(refusal)}
    # A shared gate and latent projections become bf16 if nothing else sets a dtype.
    dtype = target.dtype or (torch.bfloat16 if block.shared_gate or block.latent else None)
    return {
        "status": "runs",
        "prefix": block.tensors.prefix,
        "hidden": block.hidden,
        "dtype": dtype and DTYPE_NAMES[dtype],
        "call": _call(block),
        "options": options,
    }


def _call(block: StoredBlock) -> list[str]:
    """The fields of moekern_layer_args that a call sets beside its input and output."""
    if not (routing := block.routing):
        return ["ids", "weights"]
    fields = {
        "router_input": routing.options["needs_router_input"],
        "token_routing.types": "type_ranges" in routing.options,
        "token_routing.token_ids": "token_table" in routing.names,
    }
    return [field for field, is_needed in fields.items() if is_needed]


def _options(block: StoredBlock) -> Description:
    """moekern_layer_options."""
    tensors = block.tensors
    found: Description = {}
    if routing := block.routing:
        found["routing"] = _routing(routing, tensors)
        found["router"] = [_matrix(each, tensors, True) for each in routing.routers]
        if name := routing.names.get("router_bias"):
            found["router"][0]["bias"] = _tensor(name, tensors)
    firsts = [n * block.experts for n in range(block.banks)]
    firsts += [0] * bool(block.routed_shared)  # whose tensors are their own
    found["banks"] = [_bank(*each, tensors) for each in zip(block.routed, firsts, strict=True)]
    if block.shared:
        found["shared"] = _bank(block.shared, 0, tensors)
    if block.shared_gate:
        found["shared_gate"] = _matrix(block.shared_gate, tensors, True)
    elif block.averaged:
        found["shared_gate"] = {"fill": 0}
    if block.latent:
        found["latent"] = {"hidden": block.latent.hidden} | _latent(block.latent, tensors)
    weighting = routing.options.get("weighting", "output") if routing else "output"
    return found | {
        "identity_experts": block.identity_experts,
        "weighting": f"MOEKERN_WEIGHTING_{weighting.upper()}",
    }


def _routing(routing: StoredRouting, tensors: Tensors) -> Description:
    recipe = {
        k: v for k, v in routing.options.items() if k not in ("weighting", "needs_router_input")
    }
    fields = "top_k score groups top_groups group_rank renormalize scale sparsemixer_epsilon"
    fields += " renormalize_epsilon rank_by logit_scale logit_softcap"
    enums = {field: field.upper() for field in ("score", "group_rank", "renormalize", "rank_by")}
    found = _fields(describe_routing(parse_device("cpu"), **recipe).contents, fields, enums)
    if ranges := recipe.get("type_ranges"):
        found["type_ranges"] = [{"first": each.start, "count": len(each)} for each in ranges]
    names = {key: name for key, name in routing.names.items() if key != "router_bias"}
    found |= {key: _tensor(name, tensors) for key, name in names.items()}
    if routing.sure_winners:
        found["bias"]["infinities"] = routing.sure_winners
    if routing.scale_factor:
        found["scale_factor"] = _tensor(routing.scale_factor, tensors)
    return found


def _fields(struct: ctypes.Structure, fields: str, enums: dict[str, str]) -> Description:
    """`enums` has the prefix of the constants of each field that holds one."""
    found = {field: getattr(struct, field) for field in fields.split()}
    for field, value in found.items():
        if field in enums:
            names = (n for n, v in vars(_abi).items() if n.startswith(enums[field]) and v == value)
            found[field] = f"MOEKERN_{next(names)}"
        elif isinstance(value, float):
            found[field] = float(str(np.float32(value)))  # its shortest form
    return found


def _bank(bank: StoredBank, first_expert: int, tensors: Tensors) -> Description:
    activation = describe_activation(bank.activation).contents
    names = "function limit alpha up_offset softcap up_softcap"
    fields = _fields(activation, names, {"function": "ACTIVATION"})
    found: Description = {"experts": len(bank.down), "width": bank.width, "activation": fields}
    if bank.quantization:
        found["quantization"] = f"MOEKERN_QUANTIZATION_{bank.quantization.upper()}"
    static = {"input_scale": bank.input_scales, "down_input_scale": bank.down_input_scales}
    for key, scales in static.items():
        if scales:
            patterns = {_EXPERT.sub("", name): name for name in scales}
            found[key] = [_tensor(name, tensors) for name in patterns.values()]
    roles = {"gate": bank.ups[0]} if len(bank.ups) == 2 else {}
    for role, matrices in (roles | {"up": bank.ups[-1], "down": bank.down}).items():
        dense = bank.mixed[role == "down"]
        found[role] = _runs([_matrix(each, tensors, dense) for each in matrices], first_expert)
    if bank.norm:
        found["norm"] = _norm(bank.norm, tensors)
    return found


def _norm(norm: StoredNorm, tensors: Tensors) -> Description:
    rule, weights = norm.rule, _tensor(norm.name, tensors)
    return {
        "weights": weights | {"offset": rule.offset} if rule.offset else weights,
        "epsilon": norm.epsilon,
        "order": f"MOEKERN_NORM_WEIGHTS_{'BEFORE' if rule.weights_first else 'AFTER'}",
    }


def _latent(latent: StoredLatent, tensors: Tensors) -> Description:
    matrices = {"input": latent.input, "output": latent.output}
    norms = {"input_norm": latent.input_norm, "output_norm": latent.output_norm}
    found = {key: _matrix(matrix, tensors, True) for key, matrix in matrices.items()}
    return found | {key: _norm(norm, tensors) for key, norm in norms.items() if norm}


def _runs(matrices: Sequence[Description], first: int) -> list[Description]:
    """One entry for each run of experts that are stored alike."""
    runs = []
    for matrix, run in itertools.groupby(matrices):
        runs.append({"first_expert": first, "experts": (count := len(list(run)))} | matrix)
        first += count
    return runs


def _matrix(matrix: Matrix, tensors: Tensors, dense: bool) -> Description:
    """moekern_matrix. If `dense`, the library takes it only as plain weights."""
    found: Description = {"encoding": f"MOEKERN_ENCODING_{matrix.encoding.upper()}"}
    if scales := matrix.parts.get("scales"):
        rows, columns = (min(size, _abi.MAX_WIDTH) for size in scales.cell)
        found |= {"block_rows": rows if matrix.encoding == "scaled" else 0, "block_cols": columns}
    if dense and matrix.encoding != "plain":
        found["dequantize"] = True
    if matrix.transposed:
        found["transposed"] = True
    if outputs := matrix.fused_rows:
        found["rows"] = {"first": outputs.start, "step": outputs.step}
    for key, part in matrix.parts.items():
        if part.name:
            found[key] = _tensor(part.name.removeprefix(tensors.prefix), tensors)
            if part.prepare is _scales.dividing:
                found[key]["reciprocal"] = True
    return found


def _tensor(name: str, tensors: Tensors) -> Description:
    dtype, shape = tensors.stored_as(name)
    return {"name": _EXPERT.sub("{e}", name), "dtype": dtype, "shape": list(shape)}
