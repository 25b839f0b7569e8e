# mypy: disable-error-code="import-untyped, import-not-found"
"""Humming's indexed and grouped GEMMs, with the tiles that it picks. Written for Humming 0.1.21.

Its own kernel activates, quantises and scatters. Each kernel is compiled on first use.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import humming
import torch
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from moekern.bench.grid import Shape
from moekern.bench.library import Library
from moekern.bench.runner import Peer, Variants
from moekern.bench.workload import SCALE_BLOCK, Batch, Call, Matrix, Weights
from torch import Tensor

from ..kernels import SWIGLUS, sum_routes, swiglu_terms
from . import FOUR_BIT_FORMATS
from .sorted_rows import unpadded_sort

_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3", "group_size_n": SCALE_BLOCK},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "int4": {"dtype": "uint4"},
}
_PER_TOKEN = 0
_LEAST_GROUP = 32
_PAD_ROWS, _PAD_COLUMNS = 256, 128  # as vLLM pads for it


@dataclass(frozen=True)
class _Scales:
    group: int | None = None  # the fp8 activations that share one; None keeps them in bf16
    each_row: bool = False  # a block's scale is repeated in bf16, as Humming loads fp8 checkpoints

    def __str__(self) -> str:
        inputs = "" if self.group is None else f", input scales per {self.group or 'token'}"
        return inputs + ", weight scales per row" * self.each_row


def _make_layer(matrix: Matrix, encoding: str, scales: _Scales) -> Any:
    experts, rows, columns = matrix.values.shape
    config, weight_scales = dict(_WEIGHTS[encoding]), matrix.stored["scales"]
    # It takes no short last group, so such rows get smaller groups with repeated scales.
    config["group_size"] = group = math.gcd(matrix.block[1], columns)
    if group < matrix.block[1]:
        repeated = weight_scales.repeat_interleave(matrix.block[1] // group, 2)
        weight_scales = repeated[..., : columns // group].contiguous()
    if scales.each_row:
        weight_scales = weight_scales.repeat_interleave(config.pop("group_size_n"), 1).bfloat16()
    inputs = None if scales.group is None else {"dtype": "float8e4m3", "group_size": scales.group}
    with matrix.values.device:
        layer = HummingLayer(
            shape_n=rows,
            shape_k=columns,
            weight_config=config,
            input_config=inputs,
            pad_n_to_multiple=_PAD_ROWS,
            pad_k_to_multiple=_PAD_COLUMNS,
            num_experts=experts,
            has_bias=matrix.bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors = {"weight": matrix.stored["values"].view(torch.int32), "weight_scale": weight_scales}
    layer.load_from_tensors(tensors if matrix.bias is None else tensors | {"bias": matrix.bias})
    layer.transform()
    return layer


def _convert(weights: Weights, scales: _Scales) -> list[Any]:
    encoding = weights.shape.form.encoding or "fp8"
    return [_make_layer(m, encoding, scales) for m in (weights.gate_up, weights.down)]


def _expression(activation: str) -> str:
    """In CUDA, of the gate `a` and up `b`."""
    limit, alpha, up_offset = swiglu_terms(activation)
    gate, up = "a", "b"
    if limit is not None:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    if up_offset:
        up = f"({up} + {up_offset}f)"
    return f"__fdividef({gate}, 1.0f + __expf(-{alpha}f * {gate})) * {up}"


class _Gemm:
    """One projection, with its tiles for so many routes."""

    def __init__(self, layer: Any, kind: str, routes: int, by_column: bool) -> None:
        self._layer, self._by_column = layer, by_column
        options = {"gemm_type": kind, "use_m_major_input_scale": by_column}
        tiles = get_heuristics_config(layer.humming_config, shape_m=routes, **options)
        self.block_size: int = tiles["block_shape"][0]
        self._configs = {"compute_config": json.dumps(options), "tuning_config": json.dumps(tiles)}

    def __call__(self, rows: Tensor, steps: dict[str, Any], **layout: Any) -> Tensor:
        """`steps` is what to do to the rows first, beside quantising them."""
        values, group_scales, token_scales = may_process_input(
            self._layer.humming_config, rows, m_major_scale=self._by_column, **steps
        )
        scales = token_scales if group_scales is None else group_scales
        out: Tensor = self._layer(values, input_scale=scales, **self._configs, **layout)
        return out


def _set_up(library: Library, first: Batch, scales: _Scales, kind: str, by_column: bool) -> Call:
    shape = library.weights.shape
    routes, layers = len(first.x) * shape.top_k, library.converted(_convert, scales)
    gate_up, down = (_Gemm(layer, kind, routes, by_column) for layer in layers)
    activate = {"activation_type": "binary_split", "activation_impl": _expression(shape.activation)}
    sort = unpadded_sort(library, first)

    def indexed(batch: Batch) -> None:
        route_weights, ids = library.route(batch.logits)
        names = ("sorted_ids", "expert_ids", "num_tokens_padded")
        layouts = {
            size: dict(zip(names, library.align(ids, size), strict=True))
            for size in {gate_up.block_size, down.block_size}
        }
        products = gate_up(batch.x, {}, top_k=shape.top_k, **layouts[gate_up.block_size])
        rows = down(products, activate, **layouts[down.block_size])
        sum_routes(rows, batch.out, shape.top_k, weights=route_weights)

    def grouped(batch: Batch) -> None:
        route_weights, ids = library.route(batch.logits)
        order, bounds = sort(ids)
        scatter = {"layout": "scatter", "scatter_idx": order.positions}
        rows = down(gate_up(batch.x, scatter, expert_layout=bounds), activate, expert_layout=bounds)
        sum_routes(rows, batch.out, shape.top_k, order.positions, route_weights)

    return indexed if kind == "indexed" else grouped


def _choices(shape: Shape, fp8_activations: bool) -> list[_Scales]:
    whole_blocks = shape.hidden % SCALE_BLOCK == 0 and shape.width % SCALE_BLOCK == 0
    if shape.format == "fp8":
        return [_Scales(SCALE_BLOCK), _Scales(SCALE_BLOCK, each_row=True)] if whole_blocks else []
    if shape.hidden % _LEAST_GROUP or shape.width % _LEAST_GROUP:
        return []
    if not fp8_activations:
        return [_Scales()]
    # Only MXFP4's groups may differ from the activations'.
    by_blocks = shape.form.encoding == "mxfp4" or shape.form.block[1] == SCALE_BLOCK
    groups = [_PER_TOKEN, SCALE_BLOCK] if by_blocks and whole_blocks else [_PER_TOKEN]
    return [_Scales(group) for group in groups]


def _prepare(fp8_activations: bool, library: Library, batches: Sequence[Batch]) -> Variants:
    variants: dict[str, Callable[[], Call]] = {}
    for scales in _choices(library.weights.shape, fp8_activations):
        set_up = partial(_set_up, library, batches[0], scales)
        variants[f"indexed{scales}"] = partial(set_up, "indexed", False)
        variants[f"grouped{scales}"] = partial(set_up, "grouped_contiguous", False)
        if scales.group:
            variants[f"grouped, column-major{scales}"] = partial(set_up, "grouped_contiguous", True)
    return variants


def load(name: str) -> Peer:
    peer = partial(Peer, activations=SWIGLUS, biases=True)
    description = f"Humming {humming.__version__}"
    if name == "humming":
        return peer(description, partial(_prepare, False), ("fp8", *FOUR_BIT_FORMATS))
    description += ", with fp8 activations on four-bit weights, and so with fp8's error"
    return peer(description, partial(_prepare, True), FOUR_BIT_FORMATS, precision="fp8")
