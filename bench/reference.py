"""The layer in plain fp32 torch, on a sample of rows, to check outputs before they are timed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .workload import SCALE_BLOCK, Batch, Matrix, Weights

# Relative L2 error over a batch, and of each row.
_BOUNDS = {"f32": (1e-5, 2e-5), "bf16": (0.0045, 0.008), "fp8": (0.047, 0.07)}
_ROW_BOUND_MIN_WIDTH = 512  # the rows of narrower experts scatter more
_SAMPLE_ROWS = 128
_CHUNK_VALUES = 1 << 28
_SAFE_MARGIN = 1e-6


@dataclass(frozen=True)
class Routes:
    ids: Tensor
    weights: Tensor
    decided: Tensor  # per token: no rounding of the scores could change its experts


def _top(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices of each row's largest keys, and whether they lead the rest safely."""
    ranked, order = torch.nn.functional.pad(keys, (0, 1), value=-torch.inf).topk(count + 1)
    return order[:, :count], ranked[:, count - 1] - ranked[:, count] > _SAFE_MARGIN


def route(weights: Weights, logits: Tensor) -> Routes:
    shape = weights.shape
    if weights.bias is None:
        scores = logits.softmax(-1)
        ids, decided = _top(logits, shape.top_k)
    else:
        scores = logits.sigmoid()
        keys = torch.unflatten(scores + weights.bias, 1, (shape.groups, -1))
        group_keys = keys.topk(2).values.sum(-1)
        best_groups, groups_decided = _top(group_keys, shape.top_groups)
        penalty = torch.full_like(group_keys, -torch.inf).scatter(1, best_groups, 0.0)
        ids, decided = _top((keys + penalty[:, :, None]).flatten(1), shape.top_k)
        decided &= groups_decided
    chosen = scores.gather(1, ids)
    return Routes(ids, chosen / chosen.sum(-1, keepdim=True) * shape.scale, decided)


def _dequantize(matrix: Matrix, experts: Tensor) -> Tensor:
    if matrix.scales is None:
        return matrix.values[experts].float()
    values = matrix.values.view(torch.uint8)[experts].view(matrix.values.dtype).float()
    _, rows, columns = values.shape
    scales = torch.unflatten(matrix.scales[experts], 1, (matrix.parts, -1))
    scales = scales.repeat_interleave(SCALE_BLOCK, 2)[:, :, : rows // matrix.parts].flatten(1, 2)
    return values.mul_(scales.repeat_interleave(SCALE_BLOCK, 2)[:, :, :columns])


def _run_experts(weights: Weights, x: Tensor, ids: Tensor, route_weights: Tensor) -> Tensor:
    """Every row meets every expert in use, most with weight zero: few, large operations."""
    shape = weights.shape
    dense_weights = x.new_zeros(len(x), shape.experts).scatter(1, ids, route_weights)
    y = torch.zeros_like(x)
    chunk = max(1, _CHUNK_VALUES // (2 * shape.width * shape.hidden))
    for experts in torch.unique(ids).split(chunk):
        gate, up = (_dequantize(weights.gate_up, experts) @ x.T).chunk(2, dim=1)
        hidden = torch.nn.functional.silu(gate) * up * dense_weights.T[experts, None]
        y += (_dequantize(weights.down, experts) @ hidden).sum(0).T
    return y


class Reference:
    """The expected output of rows spread over every batch, the first and last included."""

    def __init__(self, weights: Weights, batches: Sequence[Batch]) -> None:
        self._shape = weights.shape
        self._batches = batches
        tokens, device = len(batches[0].x), batches[0].x.device
        routes = route(weights, torch.cat([batch.logits for batch in batches]))

        used = torch.zeros(len(batches), self._shape.experts, device=device)
        used.scatter_(1, routes.ids.reshape(len(batches), -1), 1.0)
        self.active_experts = float(used.sum()) / len(batches)

        count = min(tokens, _SAMPLE_ROWS // len(batches))
        self._rows = torch.linspace(0, tokens - 1, count, device=device).round().long()
        sample = (torch.arange(len(batches), device=device)[:, None] * tokens + self._rows).ravel()
        self._decided = routes.decided[sample]
        sample = sample[self._decided]
        x = self._sample([batch.x for batch in batches])
        self._expected = _run_experts(weights, x, routes.ids[sample], routes.weights[sample])

    def _sample(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor[self._rows] for tensor in tensors])[self._decided].float()

    def poison(self) -> None:
        for batch in self._batches:
            batch.out.fill_(torch.nan)

    def check(self, slack: float = 1.0) -> tuple[float | None, str | None]:
        """The error of the batches' outputs, and what is wrong with them, if anything."""
        outputs = [batch.out for batch in self._batches]
        if not torch.stack([out.isfinite().all() for out in outputs]).all():
            return None, "the output is not finite, or not all written"
        difference = self._sample(outputs) - self._expected
        error = float(difference.norm() / self._expected.norm())
        row_error = float((difference.norm(dim=1) / self._expected.norm(dim=1)).max())
        bound, row_bound = (slack * bound for bound in _BOUNDS[self._shape.format])
        if error > bound:
            return error, f"the error {error:.3g} is above {bound:.3g}"
        if row_error > row_bound and self._shape.width >= _ROW_BOUND_MIN_WIDTH:
            return error, f"a row's error {row_error:.3g} is above {row_bound:.3g}"
        return error, None
