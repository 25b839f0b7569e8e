"""The layer in plain fp32 torch, on a sample of rows, to check outputs before they are timed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._check.oracle import BATCH_BOUND, ROW_BOUND, ROW_BOUND_MIN_WIDTH
from .grid import Shape
from .workload import DOWN_INPUT_SCALE, INPUT_SCALE, SCALE_BLOCK, Batch, Matrix, Weights

_SAMPLE_ROWS = 128
_CHUNK_VALUES = 1 << 28
_SAFE_MARGIN = 1e-6

Verdict = tuple[float | None, str | None]  # the error, and what is wrong, if anything


@dataclass(frozen=True)
class Routes:
    ids: Tensor
    weights: Tensor
    decided: Tensor  # per token: no rounding of the scores could change its experts


def _top(keys: Tensor, count: int, margin: float) -> tuple[Tensor, Tensor]:
    """The indices of each row's largest keys, and whether they lead the rest by `margin`."""
    ranked, order = torch.nn.functional.pad(keys, (0, 1), value=-torch.inf).topk(count + 1)
    return order[:, :count], ranked[:, count - 1] - ranked[:, count] > margin


def choose(
    shape: Shape, keys: Tensor, scores: Tensor, renormalize: bool, margin: float = _SAFE_MARGIN
) -> Routes:
    groups_decided: Tensor | bool = True
    if shape.groups > 1:
        keys = torch.unflatten(keys, 1, (shape.groups, -1))
        group_keys = keys.topk(2).values.sum(-1)
        best_groups, groups_decided = _top(group_keys, shape.top_groups, margin)
        penalty = torch.full_like(group_keys, -torch.inf).scatter(1, best_groups, 0.0)
        keys = (keys + penalty[:, :, None]).flatten(1)
    ids, decided = _top(keys, shape.top_k, margin)
    chosen = scores.gather(1, ids)
    if renormalize:
        chosen = chosen / chosen.sum(-1, keepdim=True)
    return Routes(ids, chosen * shape.scale, decided & groups_decided)


def route(weights: Weights, logits: Tensor) -> Routes:
    if weights.bias is None:
        return choose(weights.shape, logits, logits.softmax(-1), renormalize=True)
    scores = logits.sigmoid()
    return choose(weights.shape, scores + weights.bias, scores, renormalize=True)


def dequantize(matrix: Matrix, experts: Tensor | slice) -> Tensor:
    if matrix.scales is None:
        return matrix.values[experts].float()
    values = matrix.values.view(torch.uint8)[experts].view(matrix.values.dtype).float()
    _, rows, columns = values.shape
    scales = torch.unflatten(matrix.scales[experts], 1, (matrix.parts, -1))
    height, width = matrix.block
    scales = scales.repeat_interleave(height, 2)[:, :, : rows // matrix.parts].flatten(1, 2)
    whole = columns // width  # blocks; a shorter one may follow
    blocks = torch.unflatten(values[:, :, : whole * width], 2, (whole, width))
    blocks *= scales[:, :, :whole, None]
    values[:, :, whole * width :] *= scales[:, :, -1:]
    return values


def _project(matrix: Matrix, experts: Tensor, columns: Tensor) -> Tensor:
    products = dequantize(matrix, experts) @ columns
    return products if matrix.bias is None else products + matrix.bias[experts, :, None]


def _activate(shape: Shape, products: Tensor) -> Tensor:
    if shape.activation == "relu2":
        return products.relu().square()
    gate, up = products.chunk(2, dim=1)
    if shape.activation == "gpt-oss":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return torch.nn.functional.silu(gate) * up


def _round_as_modelled(shape: Shape, columns: Tensor, static_scale: float) -> Tensor:
    """Static and power-of-two scales are part of the model, so the reference rounds by them too."""
    scales: Tensor | float = static_scale
    if shape.form.quantization == "power_of_two":
        padding = (0, 0, 0, -columns.shape[-2] % SCALE_BLOCK)
        padded = torch.nn.functional.pad(columns.abs(), padding)
        largest = torch.unflatten(padded, -2, (-1, SCALE_BLOCK)).amax(-2).clamp(min=1e-10)
        groups = (largest / 448).log2().ceil().exp2()
        scales = groups.repeat_interleave(SCALE_BLOCK, -2)[..., : columns.shape[-2], :]
    elif not shape.per_tensor:
        return columns
    return (columns / scales).to(torch.float8_e4m3fn).float() * scales


def _run_experts(weights: Weights, x: Tensor, dense_weights: Tensor) -> Tensor:
    """Every row meets every expert in use, most with weight zero: few, large operations."""
    shape = weights.shape
    y = torch.zeros_like(x)
    chunk = max(1, _CHUNK_VALUES // (2 * shape.width * shape.hidden))
    for experts in torch.split(dense_weights.any(0).nonzero().ravel(), chunk):
        inputs = _round_as_modelled(shape, x.T, INPUT_SCALE)
        factors = dense_weights.T[experts, None]
        if shape.weighting == "input":
            inputs, factors = inputs * factors, factors != 0
        hidden = _activate(shape, _project(weights.gate_up, experts, inputs))
        hidden = _round_as_modelled(shape, hidden, DOWN_INPUT_SCALE)
        y += (_project(weights.down, experts, hidden) * factors).sum(0).T
    return y


def compare(
    actual: Tensor, expected: Tensor, precision: str, slack: float = 1.0, each_row: bool = True
) -> Verdict:
    """`precision` is the format of the coarsest rounding on the way to `actual`."""
    difference = actual.float() - expected
    error = float(difference.norm() / expected.norm())
    row_error = float((difference.norm(dim=-1) / expected.norm(dim=-1)).max())
    bound, row_bound = slack * BATCH_BOUND[precision], slack * ROW_BOUND[precision]
    if not error <= bound:
        return error, f"the error {error:.3g} is above {bound:.3g}"
    if row_error > row_bound and each_row:
        return error, f"a row's error {row_error:.3g} is above {row_bound:.3g}"
    return error, None


class Expected:
    """The output of rows spread over every batch, the first and last included.

    `routes` has the rows of all batches, and its ids count the experts of the banks in turn.
    """

    def __init__(self, banks: Sequence[Weights], batches: Sequence[Batch], routes: Routes) -> None:
        self._shape = banks[0].shape
        self._batches = batches
        tokens, device = len(batches[0].x), batches[0].x.device
        sizes = [bank.shape.experts for bank in banks]

        ids = routes.ids.reshape(len(batches), -1)
        loads = ids.new_zeros(len(batches), sum(sizes)).scatter_add_(1, ids, torch.ones_like(ids))
        bank_loads = torch.split(loads, sizes, 1)
        # Of each bank, in the average batch.
        self.experts_used = [int(part.count_nonzero()) / len(batches) for part in bank_loads]
        self.routes_taken = [int(part.sum()) / len(batches) for part in bank_loads]

        count = min(tokens, _SAMPLE_ROWS // len(batches))
        self._rows = torch.linspace(0, tokens - 1, count, device=device).round().long()
        sample = (torch.arange(len(batches), device=device)[:, None] * tokens + self._rows).ravel()
        self._decided = routes.decided[sample]
        sample = sample[self._decided]
        x = self._sample([batch.x for batch in batches])
        dense = x.new_zeros(len(x), sum(sizes))
        dense.scatter_(1, routes.ids[sample], routes.weights[sample])
        shares = zip(banks, torch.split(dense, sizes, 1), strict=True)
        self._expected = torch.stack([_run_experts(bank, x, part) for bank, part in shares]).sum(0)

    def _sample(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor[self._rows] for tensor in tensors])[self._decided].float()

    def poison(self) -> None:
        for batch in self._batches:
            batch.out.fill_(torch.nan)

    def check(self, slack: float = 1.0) -> Verdict:
        outputs = [batch.out for batch in self._batches]
        if not torch.stack([out.isfinite().all() for out in outputs]).all():
            return None, "the output is not finite, or not all written"
        each_row = self._shape.width >= ROW_BOUND_MIN_WIDTH
        precision = self._shape.form.precision
        return compare(self._sample(outputs), self._expected, precision, slack, each_row)


class Reference(Expected):
    """The same for the plain layer."""

    def __init__(self, weights: Weights, batches: Sequence[Batch]) -> None:
        routes = route(weights, torch.cat([batch.logits for batch in batches]))
        super().__init__([weights], batches, routes)
        (self.active_experts,) = self.experts_used
