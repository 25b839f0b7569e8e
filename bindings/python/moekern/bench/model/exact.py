"""A stored block's output in torch's float32, from its dequantised weights, for given routes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._activation import Activation
from ..._check import oracle
from ...checkpoint import _scales
from ...checkpoint._banks import StoredBank
from ...checkpoint._checkpoint import StoredBlock
from ...checkpoint._dequantize import dequantized
from ...checkpoint._matrices import Matrix
from ...checkpoint._norms import StoredNorm
from ..reference import compare
from ..timing import Verdict
from ..workload import Batch
from .work import matrices

_LARGEST_E4M3 = 448
# Of the error bounds. Few rows scatter more, and latents and norms add roundings.
_SLACK = 2.0


def block_output(block: StoredBlock, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    assert block.routing
    x, ids, weights = x.float().cpu(), ids.cpu(), weights.cpu()
    latent, on_input = block.latent, block.routing.options.get("weighting") == "input"
    inner = _norm(_project(x, latent.input), latent.input_norm) if latent else x
    experts = [(bank, n) for bank in block.routed for n in range(len(bank.down))]
    y = inner * (weights * (ids >= len(experts))).sum(1, keepdim=True)  # the identity experts
    for expert in sorted(set(ids.flatten().tolist()).intersection(range(len(experts)))):
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[rows, slots, None]
        before, after = (weight, 1) if on_input else (1, weight)
        bank, place = experts[expert]
        y.index_add_(0, rows, _expert(block, bank, place, inner[rows] * before) * after)
    if latent:
        y = _project(_norm(y, latent.output_norm), latent.output)
    if block.shared:
        gate = _project(x, block.shared_gate).sigmoid() if block.shared_gate else 1
        y += _expert(block, block.shared, 0, x) * (0.5 if block.averaged else gate)
    return y


def _expert(block: StoredBlock, bank: StoredBank, expert: int, x: Tensor) -> Tensor:
    def rounded(rows: Tensor, names: Sequence[str]) -> Tensor:
        """Static and power-of-two scales are part of the model, so they round here too."""
        if (static := _scales.common(map(block.tensors.read, names))) is not None:
            rows = rows.clamp(-_LARGEST_E4M3 * static, _LARGEST_E4M3 * static)
        elif bank.quantization != "power_of_two":
            return rows
        scale = None if static is None else static.item()
        return torch.from_numpy(oracle.round_to_e4m3(rows.numpy(), scale)).float()

    *ups, down = matrices(bank, expert)
    x, plain = rounded(x, bank.input_scales), vars(Activation())
    products: Any = [_project(x, each).numpy() for each in ups]
    options = {key: value for key, value in vars(bank.activation).items() if value != plain[key]}
    hidden = torch.from_numpy(oracle.activate(*products, **options)).float()
    if bank.down_input_scales:
        hidden = rounded(hidden, bank.down_input_scales)
    return _norm(_project(hidden, down), bank.norm, expert)


def _project(x: Tensor, matrix: Matrix) -> Tensor:
    y = x @ dequantized(matrix).float().T
    return y + matrix.parts["bias"].read()[:, 0].float() if "bias" in matrix.parts else y


def _norm(y: Tensor, norm: StoredNorm | None, expert: int = 0) -> Tensor:
    if norm is None:
        return y
    stored = norm.weights[expert] if norm.rule.for_each_expert else norm.weights
    weights = stored.float() + norm.rule.offset
    y, after = (y * weights, 1) if norm.rule.weights_first else (y, weights)
    return y * (y.square().mean(1, keepdim=True) + norm.epsilon).rsqrt() * after


class Written:
    """Checks that the batches' outputs are all there, and that some rows are right.

    `rows` are their places among those of all batches, and their exact values.
    """

    def __init__(
        self, batches: Sequence[Batch], rows: tuple[Tensor, Tensor], precision: str
    ) -> None:
        self._batches, self._rows, self._precision = batches, rows, precision

    def poison(self) -> None:
        for batch in self._batches:
            batch.out.fill_(torch.nan)

    def check(self) -> Verdict:
        out = torch.cat([batch.out for batch in self._batches])
        if not out.isfinite().all():
            return None, "the output is not finite, or not all written"
        places, exact = self._rows
        return compare(out[places].cpu(), exact, self._precision, _SLACK, each_row=False)
