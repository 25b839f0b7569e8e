"""torch on the CPU, with one GEMM for each expert and projection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .library import Library
from .reference import route
from .runner import Peer, Variants
from .workload import Batch, Call, Weights

Experts = list[list[tuple[Tensor, Tensor]]]  # gate and up, and down, by copy and expert


def _experts(copies: Sequence[Weights], packed: bool) -> Experts:
    def held(matrix: Tensor) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(matrix) if packed else matrix

    return [
        list(zip(map(held, each.gate_up.values), map(held, each.down.values), strict=True))
        for each in copies
    ]


def _packed_linear(x: Tensor, weights: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weights, None, "none", [], "")


def _set_up(library: Library, batches: Sequence[Batch], packed: bool) -> Call:
    linear: Callable[[Tensor, Tensor], Tensor] = _packed_linear if packed else functional.linear
    experts, shape = library.converted_copies(_experts, packed), library.weights.shape
    routed = {id(batch): route(library.weights, batch.logits) for batch in batches}
    rows = batches[0].x.new_empty(len(batches[0].x) * shape.top_k, shape.hidden)

    def call(batch: Batch) -> None:
        routes = routed[id(batch)]
        ids, order = routes.ids.flatten().sort()
        used, loads = (each.tolist() for each in torch.unique_consecutive(ids, return_counts=True))
        groups = torch.split(order, loads), torch.split(order // shape.top_k, loads)
        for expert, places, tokens in zip(used, *groups, strict=True):
            gate_up, down = experts[batch.copy][expert]
            gate, up = linear(batch.x.index_select(0, tokens), gate_up).chunk(2, 1)
            rows.index_copy_(0, places, linear(functional.silu(gate).mul_(up), down))
        weights = routes.weights.to(rows.dtype)[:, None]
        torch.bmm(weights, rows.view(-1, shape.top_k, shape.hidden), out=batch.out[:, None])

    return call


def _prepare(library: Library, batches: Sequence[Batch]) -> Variants:
    variants = {"linear": partial(_set_up, library, batches, False)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        variants["packed"] = partial(_set_up, library, batches, True)
    return variants


def load(name: str) -> Peer:
    description = f"a loop of torch {torch.__version__}'s linear, on plain or oneDNN's weights"
    return Peer(description, _prepare, ["bf16"])
