"""DeepGEMM's contiguous layout: its own package, or else the copy in vLLM's wheel.

It compiles each kernel with nvcc on first use, which takes seconds, and keeps it on disk.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import ModuleType

import torch
from moekern.bench.library import Library
from moekern.bench.runner import Peer
from moekern.bench.workload import SCALE_BLOCK, Batch, Call, Matrix
from torch import Tensor

from ..kernels import Operand
from .sorted_rows import layer_on_sorted_rows
from .vllm_files import vllm_folder

_PACKAGE = "deep_gemm"


def _import_deep_gemm() -> ModuleType:
    if importlib.util.find_spec(_PACKAGE):
        return importlib.import_module(_PACKAGE)
    spec = PathFinder.find_spec(_PACKAGE, [str(vllm_folder() / "third_party")])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {_PACKAGE!r}")
    module = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(name: str) -> Peer:
    deep_gemm = _import_deep_gemm()
    block_size = deep_gemm.get_mk_alignment_for_contiguous_layout()

    def row_experts(block_experts: Tensor) -> Tensor:
        return block_experts[:, None].expand(-1, block_size).contiguous().flatten()

    def gemm(operand: Operand, matrix: Matrix, experts: Tensor) -> Tensor:
        out = experts.new_empty(len(experts), matrix.values.shape[1], dtype=torch.bfloat16)
        if matrix.scales is None:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(operand.values, matrix.values, out, experts)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                (operand.values, operand.scales), (matrix.values, matrix.scales), out, experts
            )
        return out

    def prepare(library: Library, batches: Sequence[Batch]) -> Call | None:
        shape = library.weights.shape
        if shape.hidden % SCALE_BLOCK or shape.width % SCALE_BLOCK:
            return None
        return layer_on_sorted_rows(library, block_size, row_experts, gemm)

    return Peer(f"DeepGEMM {deep_gemm.__version__}, contiguous layout", prepare)
