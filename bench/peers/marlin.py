"""Marlin, from the compiled MoE operators in vLLM's wheel. Written for vLLM 0.20.

The weights are laid out here, so that the far larger library with vLLM's repacking is not needed.
"""

import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from moekern.bench.library import Library
from moekern.bench.runner import Peer, Variants
from moekern.bench.workload import Batch, Call, Matrix, Weights
from torch import Tensor

from ..kernels import SWIGLUS, make_operand, sum_routes
from . import FOUR_BIT_FORMATS
from .vllm_files import vllm_folder

_TYPES = {"mxfp4": "float4_e2m1f", "int4": "uint4b8"}  # among vLLM's scalar types
_BLOCK_SIZES = (8, 16, 32, 48, 64)
_LOCKS_PER_SM = 4
_LEAST_DEPTH = 64  # of a tile along K
_WIDEST_TILE = 256  # along N


def tile_codes(pairs: Tensor) -> Tensor:
    """Bytes [N, K / 2] as words [K / 16, 2 N]: 16 x 64 tiles, in the order of mma's fragments."""
    rows, depth = len(pairs), pairs.shape[1] // 8
    # A row is (tile, quarter, eight, lane group), and a column (tile, eight, lane, pair).
    codes = torch.stack([pairs & 15, pairs >> 4], -1).view(-1, 4, 2, 8, depth, 2, 4, 2)
    codes = codes.permute(4, 0, 3, 6, 1, 7, 2, 5)
    return (codes[..., 0] | codes[..., 1] << 4).reshape(depth, 8 * rows).view(torch.int32)


def _transposed(values: Tensor, rows: int, columns: int, run: int = 1) -> Tensor:
    """Transposes each stretch of `rows` x `columns` runs of neighbours."""
    return values.reshape(-1, rows, columns, run).transpose(1, 2).reshape(values.shape)


def _padded(values: Tensor, parts: int, rows: int, columns: int) -> Tensor:
    """[E, N, C] with zeros after the rows of each part, and after the columns."""
    values = torch.unflatten(values, 1, (parts, -1))
    padding = (0, columns - values.shape[3], 0, rows - values.shape[2])
    return torch.nn.functional.pad(values, padding).flatten(1, 2)


@dataclass(frozen=True)
class Tiled:
    codes: Tensor
    scales: Tensor  # [E, groups, N]
    bias: Tensor | None


def tile_matrix(matrix: Matrix, rows: int, columns: int) -> Tiled:
    """Each part is padded to `rows` x `columns`, with weights of zero."""
    pad = partial(_padded, parts=matrix.parts, rows=rows)
    pairs = pad(matrix.stored["values"].view(torch.uint8), columns=columns // 2)
    scales, kind = matrix.stored["scales"], matrix.stored["scales"].dtype
    e8m0 = kind == torch.float8_e8m0fnu
    scales = pad(scales.view(torch.uint8) if e8m0 else scales, columns=columns // matrix.block[1])
    scales = _transposed(scales.mT, 8, 8)
    if e8m0:
        scales = _transposed(scales, 2, 2).view(kind)
    bias = matrix.bias
    if bias is not None:
        bias = _transposed(pad(bias[..., None], columns=1)[..., 0], 4, 4, run=2)
    return Tiled(torch.stack([tile_codes(expert) for expert in pairs]), scales, bias)


def _convert(weights: Weights) -> tuple[Tiled, Tiled]:
    """Both projections' outputs are padded to whole tiles, and `x` is read as it is."""
    shape = weights.shape
    width = shape.width + -shape.width % (_WIDEST_TILE // 2)
    outputs = shape.hidden + -shape.hidden % _WIDEST_TILE
    return tile_matrix(weights.gate_up, width, shape.hidden), tile_matrix(
        weights.down, outputs, width
    )


def load_operator() -> tuple[Any, dict[str, int]]:
    """The GEMM, and its number for each encoding."""
    torch.ops.load_library(vllm_folder() / "_moe_C.abi3.so")  # type: ignore[no-untyped-call]
    types = runpy.run_path(str(vllm_folder() / "scalar_type.py"))["scalar_types"]
    ids = {name: getattr(types, theirs).id for name, theirs in _TYPES.items()}
    return torch.ops._moe_C.moe_wna16_marlin_gemm, ids


@dataclass(frozen=True)
class Marlin:
    operator: Any
    type_ids: dict[str, int]
    sms: int

    def prepare(self, library: Library, batches: Sequence[Batch]) -> Variants:
        shape = library.weights.shape
        group = shape.form.block[1]
        if shape.hidden % max(_LEAST_DEPTH, group) or shape.width % group:
            return {}
        set_up = partial(self._set_up, library)
        return {f"blocks of {size}": partial(set_up, size) for size in _BLOCK_SIZES}

    def _set_up(self, library: Library, block_size: int) -> Call:
        shape = library.weights.shape
        gate_up, down = library.converted(_convert)
        locks = gate_up.codes.new_zeros(_LOCKS_PER_SM * self.sms)

        def gemm(rows: Tensor, matrix: Tiled, routes: Sequence[Tensor]) -> Tensor:
            sorted_ids, block_experts, padded_count, route_weights = routes
            out: Tensor = self.operator(
                a=rows,
                c_or_none=rows.new_empty(route_weights.numel(), matrix.scales.shape[2]),
                b_q_weight=matrix.codes,
                b_bias_or_none=matrix.bias,
                b_scales=matrix.scales,
                a_scales=None,
                global_scale=None,
                b_zeros_or_none=None,
                g_idx_or_none=None,
                perm_or_none=None,
                workspace=locks,
                sorted_token_ids=sorted_ids,
                expert_ids=block_experts,
                num_tokens_past_padded=padded_count,
                topk_weights=route_weights,
                moe_block_size=block_size,
                top_k=route_weights.numel() // len(rows),
                mul_topk_weights=matrix is down,
                b_type_id=self.type_ids[shape.form.encoding],
                size_m=len(rows),
                size_n=matrix.scales.shape[2],
                size_k=rows.shape[1],
                is_full_k=True,
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
                thread_k=-1,  # it chooses these three
                thread_n=-1,
                blocks_per_sm=-1,
            )
            return out

        def call(batch: Batch) -> None:
            route_weights, ids = library.route(batch.logits)
            routes = *library.align(ids, block_size), route_weights
            products = gemm(batch.x, gate_up, routes)
            hidden = make_operand(products, fp8=False, gated=True, activation=shape.activation)
            sum_routes(gemm(hidden.values, down, routes), batch.out, shape.top_k)

        return call


def load(name: str) -> Peer:
    marlin = Marlin(*load_operator(), torch.cuda.get_device_properties().multi_processor_count)
    description = f"Marlin of vLLM {version('vllm')}, at the best of its block sizes"
    return Peer(description, marlin.prepare, FOUR_BIT_FORMATS, SWIGLUS, biases=True)
