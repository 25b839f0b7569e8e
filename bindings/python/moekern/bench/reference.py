"""What timed calls must give: the routes of all rows, and the oracle's output for a sample."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._check import oracle
from .._check.oracle import BATCH_BOUND, ROW_BOUND, ROW_BOUND_MIN_WIDTH, Values
from .grid import Shape
from .timing import Verdict
from .workload import DOWN_INPUT_SCALE, INPUT_SCALE, Batch, Matrix, Weights

SAMPLE_ROWS = 128
_SAFE_MARGIN = 1e-6
_LEAST_SUM = 1e-12  # of scores that are renormalised with a floor


@dataclass(frozen=True)
class Routes:
    ids: Tensor  # -1 is no expert
    weights: Tensor
    decided: Tensor  # per token: no rounding of the scores could change its experts
    identity: Tensor | None = None  # per token: the weight of its own input

    def use(self, sizes: Sequence[int], batches: int) -> list[tuple[float, float]]:
        """The experts used and the routes taken in the average batch, for banks of these sizes."""
        ids = self.ids.reshape(batches, -1) + 1
        loads = ids.new_zeros(batches, 1 + sum(sizes)).scatter_add_(1, ids, torch.ones_like(ids))
        parts = torch.split(loads[:, 1:].cpu(), list(sizes), 1)
        return [(int(part.count_nonzero()) / batches, int(part.sum()) / batches) for part in parts]


def _top(keys: Tensor, count: int, margin: float) -> tuple[Tensor, Tensor]:
    """The indices of each row's largest keys, and whether they lead the rest by `margin`."""
    ranked, order = torch.nn.functional.pad(keys, (0, 1), value=-torch.inf).topk(count + 1)
    return order[:, :count], ranked[:, count - 1] - ranked[:, count] > margin


def choose(
    shape: Shape,
    keys: Tensor,
    scores: Tensor,
    renormalize: bool | str,
    margin: float = _SAFE_MARGIN,
    group_rank: str = "top2_sum",
) -> Routes:
    groups_decided: Tensor | bool = True
    if shape.groups > 1:
        keys = torch.unflatten(keys, 1, (shape.groups, -1))
        group_keys = keys.topk(1 if group_rank == "max" else 2).values.sum(-1)
        best_groups, groups_decided = _top(group_keys, shape.top_groups, margin)
        penalty = torch.full_like(group_keys, -torch.inf).scatter(1, best_groups, 0.0)
        keys = (keys + penalty[:, :, None]).flatten(1)
    ids, decided = _top(keys, shape.top_k, margin)
    chosen = scores.gather(1, ids)
    if renormalize:
        total = chosen.sum(-1, keepdim=True)
        chosen = chosen / (total.clamp(min=_LEAST_SUM) if renormalize == "floored" else total)
    return Routes(ids, chosen * shape.scale, decided & groups_decided)


def sparsemixer(logits: Tensor, top_k: int, epsilon: float, margin: float) -> tuple[Tensor, Tensor]:
    """The winners' scores at their places, and the rows in which no rounding changes them."""
    scores, left = torch.zeros_like(logits), logits
    decided = torch.ones_like(logits[:, 0], dtype=torch.bool)
    for _ in range(top_k):
        winner, leads = _top(left, 1, margin)
        best = left.gather(1, winner)
        excess = best - left - 2 * epsilon * torch.maximum(logits.abs(), best)
        shares = left.masked_fill(excess > 0, -torch.inf).softmax(-1)
        scores.scatter_(1, winner, shares.gather(1, winner))
        decided &= leads & ~(excess.scatter(1, winner, torch.inf).abs() < margin).any(1)
        left = left.scatter(1, winner, -torch.inf)
    return scores, decided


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
    """The output of so many `rows`, spread evenly over all batches from the first to the last.

    `routes` has the rows of all batches, and its ids count the experts of the banks in turn.
    """

    def __init__(
        self,
        banks: Sequence[Weights],
        batches: Sequence[Batch],
        routes: Routes,
        rows: int = SAMPLE_ROWS,
        slack: float = 1.0,
    ) -> None:
        self._batches, self._slack = batches, slack
        shapes = [bank.shape for bank in banks]
        self._each_row = all(shape.width >= ROW_BOUND_MIN_WIDTH for shape in shapes)
        self._precision = max((s.form.precision for s in shapes), key=BATCH_BOUND.__getitem__)

        served = (routes.ids >= 0).any(1)
        if routes.identity is not None:
            served |= routes.identity != 0
        self._zero_rows = (routes.decided & ~served).nonzero()[:, 0]
        usable = (routes.decided & served).nonzero()[:, 0]
        places = torch.linspace(0, len(usable) - 1, min(rows, len(usable)), dtype=torch.float64)
        self._rows = usable[places.round().long().to(usable.device)]
        x = self._expected = torch.cat([batch.x for batch in batches])[self._rows].float()
        if len(x) == 0:
            return
        inputs, chosen, weights = (
            t.cpu().numpy() for t in (x, routes.ids[self._rows], routes.weights[self._rows])
        )
        starts = accumulate((shape.experts for shape in shapes), initial=0)
        exact = sum(
            _run_bank(bank, inputs, chosen - start, weights)
            for bank, start in zip(banks, starts, strict=False)
        )
        self._expected = torch.from_numpy(exact).to(x)
        if routes.identity is not None:
            self._expected += routes.identity[self._rows, None] * x

    def loosened(self, slack: float, precision: str = "") -> "Expected":
        """One whose `check` has these as its defaults."""
        other = copy.copy(self)
        other._slack, other._precision = self._slack * slack, precision or self._precision
        return other

    def poison(self) -> None:
        for batch in self._batches:
            batch.out.fill_(torch.nan)

    def check(self, slack: float = 1.0, precision: str = "") -> Verdict:
        """`precision` replaces that of the weights' format."""
        out = torch.cat([batch.out for batch in self._batches])
        if not out.isfinite().all():
            return None, "the output is not finite, or not all written"
        if out[self._zero_rows].any():
            return None, "a row without an expert is not zero"
        if len(self._rows) == 0:
            return None, None
        slack *= self._slack
        precision = precision or self._precision
        return compare(out[self._rows], self._expected, precision, slack, self._each_row)


class Reference(Expected):
    """The same for the plain layer."""

    def __init__(self, weights: Weights, batches: Sequence[Batch]) -> None:
        routes = route(weights, torch.cat([batch.logits for batch in batches]))
        super().__init__([weights], batches, routes)
        ((self.active_experts, _),) = routes.use([weights.shape.experts], len(batches))
