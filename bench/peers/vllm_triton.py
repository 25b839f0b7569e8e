# mypy: disable-error-code="import-untyped, import-not-found"
"""vLLM's Triton fused_moe kernel, with vLLM's tiles and a few others. Written for vLLM 0.20.

Only its kernel file and tuning tables are read, so vLLM's other needs do not have to be installed.
"""

import json
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from moekern.bench.grid import Shape
from moekern.bench.library import Library
from moekern.bench.runner import Peer, Variants
from moekern.bench.workload import SCALE_BLOCK, Batch, Call, Matrix
from torch import Tensor

from ..kernels import Operand, make_operand, sum_routes
from .vllm_files import read_definitions, vllm_folder

_FOLDER = "model_executor/layers/fused_moe"
_FUNCTIONS = {
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_config_file_name",
    "get_default_config",
}
# Counts and strides of scalar loads. Specialising on them would only multiply compilations.
_UNSPECIALISED = ["EM", "num_valid_tokens", "stride_asm", "stride_bse", "stride_bsn"]
# Up to this share of the experts in use, vLLM gives each route a block and does not align.
_SPARSE_SHARE = 0.25
# Tiles of routes by channels to try, since vLLM has no table for many shapes.
_LOW_TILES = ((16, 64), (16, 128), (32, 128))
_TALL_TILES = ((64, 128), (128, 128), (128, 256))
_MANY_ROUTES = 32  # for each expert


def load_functions(device_name: str) -> SimpleNamespace:
    """vLLM's kernel and the functions around it, from their unchanged source."""
    platform = SimpleNamespace(is_rocm=lambda: False, get_device_name=lambda: device_name)
    names: dict[str, Any] = {
        "__name__": "vllm_fused_moe",
        "Any": Any,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": platform,
    }
    read_definitions(f"{_FOLDER}/fused_moe.py", _FUNCTIONS, names)
    kernel = names["fused_moe_kernel"].fn
    names["fused_moe_kernel"] = triton.jit(kernel, do_not_specialize=_UNSPECIALISED)
    return SimpleNamespace(**names)


def _other_tiles(shape: Shape, tokens: int) -> dict[str, dict[str, int]]:
    many = tokens * shape.top_k >= _MANY_ROUTES * shape.experts
    fp8 = shape.format == "fp8"
    return {
        f"tiles of {routes} by {channels}": {
            "BLOCK_SIZE_M": routes,
            "BLOCK_SIZE_N": channels,
            "BLOCK_SIZE_K": 64 if many and not fp8 else SCALE_BLOCK,
            "GROUP_SIZE_M": 16 if many else 1,
            "num_warps": 8 if routes > 64 else 4,
            "num_stages": 4,
        }
        for routes, channels in (_TALL_TILES if many else _LOW_TILES)
        if not fp8 or channels <= SCALE_BLOCK  # its registers hold no more, with promotion
    }


class FusedMoe:
    def __init__(self, device_name: str) -> None:
        self._vllm = load_functions(device_name)

    def _tiles(self, shape: Shape, tokens: int, blocks: list[int] | None) -> Any:
        dtype = "fp8_w8a8" if blocks else None
        name = self._vllm.get_config_file_name(shape.experts, shape.width, dtype, blocks)
        file = vllm_folder() / _FOLDER / "configs" / name
        if not file.exists():
            return self._vllm.get_default_config(
                tokens, shape.experts, shape.width, shape.hidden, shape.top_k, dtype, blocks
            )
        table = json.loads(file.read_text())
        return table[min(filter(str.isdecimal, table), key=lambda key: abs(int(key) - tokens))]

    def prepare(self, library: Library, batches: Sequence[Batch]) -> Variants | None:
        shape, x = library.weights.shape, batches[0].x
        blocks = [SCALE_BLOCK, SCALE_BLOCK] if shape.format == "fp8" else None
        if blocks and shape.width % SCALE_BLOCK:
            return None  # its scale blocks would straddle gate and up
        choices = {"vLLM's tiles": self._tiles(shape, len(x), blocks)} | _other_tiles(shape, len(x))
        set_up = partial(self._set_up, library, x, blocks)
        return {name: partial(set_up, tiles) for name, tiles in choices.items()}

    def _set_up(self, library: Library, x: Tensor, blocks: list[int] | None, tiles: Any) -> Call:
        weights, shape, fp8 = library.weights, library.weights.shape, blocks is not None
        block_size, routes = tiles["BLOCK_SIZE_M"], len(x) * shape.top_k
        sparse = routes <= _SPARSE_SHARE * shape.experts
        sparse_count = x.new_full((1,), routes * block_size, dtype=torch.int32)

        def gemm(
            operand: Operand,
            matrix: Matrix,
            alignment: Sequence[Tensor | None],
            route_weights: Tensor | None,
        ) -> Tensor:
            out = x.new_empty(len(x), shape.top_k, matrix.values.shape[1])
            self._vllm.invoke_fused_moe_triton_kernel(
                operand.values,
                matrix.values,
                out,
                operand.scales,
                matrix.scales,
                route_weights,
                *alignment,
                mul_routed_weight=route_weights is not None,
                top_k=routes // len(operand.values),
                config=tiles,
                compute_type=tl.bfloat16,
                use_fp8_w8a8=fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=blocks,
            )
            return out.flatten(0, 1)

        def call(batch: Batch) -> None:
            route_weights, ids = library.route(batch.logits)
            alignment = (
                (None, ids.flatten(), sparse_count) if sparse else library.align(ids, block_size)
            )
            operand = make_operand(batch.x, fp8=True) if fp8 else Operand(batch.x)
            gate_up = gemm(operand, weights.gate_up, alignment, None)
            hidden = make_operand(gate_up, fp8=fp8, gated=True)
            sum_routes(gemm(hidden, weights.down, alignment, route_weights), batch.out, shape.top_k)

        return call


def load(name: str) -> Peer:
    kernel = FusedMoe(torch.cuda.get_device_name())
    return Peer(
        f"the fused_moe kernel of vLLM {version('vllm')} on Triton {triton.__version__}, "
        "at the best of vLLM's tiles for this card and up to three others",
        kernel.prepare,
    )
