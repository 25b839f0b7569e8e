"""What timed calls must give: the routes of all rows, and the oracle's output for a sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._check import oracle
from .._check.oracle import BATCH_BOUND, ROW_BOUND, ROW_BOUND_MIN_WIDTH, Values
from .grid import Shape
from .timing import Verdict
from .workload import DOWN_INPUT_SCALE, INPUT_SCALE, Batch, Matrix, Weights

_SAMPLE_ROWS = 128
_SAFE_MARGIN = 1e-6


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


def gate(products: Tensor) -> Tensor:
    """The default activation, of the gate's columns followed by up's."""
    halves: Any = (half.numpy(force=True) for half in products.chunk(2, -1))
    return torch.from_numpy(oracle.activate(*halves)).to(products)


def _project(matrix: Matrix, expert: int, rows: Values) -> Values:
    """In fp32 on the weights' device, since widening them on the host takes seconds a cell."""
    weights = matrix.dequantize(expert, "float32")
    products = torch.from_numpy(rows).to(weights) @ weights.T
    return oracle.wide(
        (products + (0 if matrix.bias is None else matrix.bias[expert])).cpu().numpy()
    )


def _run_bank(bank: Weights, x: Values, ids: Values, weights: Values) -> Any:
    shape = bank.shape

    def rounded(rows: Values, static_scale: float) -> Values:
        """Static and power-of-two scales are part of the model, so they round here too."""
        if shape.form.quantization == "power_of_two":
            return oracle.round_to_e4m3(rows)
        return oracle.round_to_e4m3(rows, static_scale) if shape.per_tensor else rows

    def down(expert: int, rows: Values) -> Values:
        return _project(bank.down, expert, rounded(rows, DOWN_INPUT_SCALE))

    x, gate_up = rounded(x, INPUT_SCALE), partial(_project, bank.gate_up)
    recipe = shape.activation, shape.weighting
    return oracle.run_experts(x, ids, weights, shape.experts, gate_up, down, *recipe)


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
        rows, chosen, weights = (
            t.cpu().numpy() for t in (x, routes.ids[sample], routes.weights[sample])
        )
        exact = sum(
            _run_bank(bank, rows, chosen - sum(sizes[:index]), weights)
            for index, bank in enumerate(banks)
        )
        self._expected = torch.from_numpy(exact).to(x)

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
