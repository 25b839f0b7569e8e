"""torch._grouped_mm, for bf16 weights."""

from collections.abc import Sequence

import torch
from moekern.bench.library import Library
from moekern.bench.runner import Peer
from moekern.bench.workload import Batch, Call, Matrix
from torch import Tensor

from ..kernels import Operand
from .sorted_rows import layer_on_sorted_rows


def _gemm(operand: Operand, matrix: Matrix, ends: Tensor) -> Tensor:
    return torch._grouped_mm(operand.values, matrix.values.transpose(1, 2), offs=ends)


def _prepare(library: Library, batches: Sequence[Batch]) -> Call | None:
    shape = library.weights.shape
    if shape.format != "bf16":
        return None
    experts = torch.arange(shape.experts, dtype=torch.int32, device=batches[0].x.device)

    def group_ends(row_experts: Tensor) -> Tensor:
        return torch.searchsorted(row_experts, experts, right=True, out_int32=True)

    return layer_on_sorted_rows(library, 1, group_ends, _gemm)


def load(name: str) -> Peer:
    return Peer(f"torch._grouped_mm of torch {torch.__version__}", _prepare)
