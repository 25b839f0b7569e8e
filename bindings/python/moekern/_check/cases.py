"""A seeded layer in each format, in NumPy, with the oracle's answer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._bank import Bank
from .._context import Context
from .._formats import Format
from .._layer import Layer
from .._packed import pack
from . import four_bit, oracle
from .oracle import BF16, E4M3, E8M0, Values

# Wide enough for the bound on rows, and with a last block of scales that is not whole.
EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 416, 800
_E4M3_DEVIATION = 64.0  # puts the largest e4m3 value at seven deviations


@dataclasses.dataclass(frozen=True)
class _Matrix:
    exact: Values
    arrays: dict[str, Any]  # values and any scales, or the arguments of `pack`


class Case:
    def __init__(self, form: Format, tokens: int) -> None:
        self._form = form
        random = np.random.default_rng(0)
        dtype = BF16 if form.activations == "bfloat16" else np.dtype(form.activations)
        sides = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
        self._matrices = [_matrix(form, (EXPERTS, *each), dtype, random) for each in sides]
        rows = random.standard_normal((tokens, HIDDEN + EXPERTS), "f")
        self.x, self.logits = rows[:, :HIDDEN].astype(dtype), rows[:, HIDDEN:].copy()

    @functools.cached_property
    def exact(self) -> Values:
        x = self.x
        if self._form.quantization == "power_of_two":
            x = oracle.round_by_powers_of_two(x)
        gate, up, down = (matrix.exact for matrix in self._matrices)
        return oracle.layer(x, gate, up, down, *oracle.route(self.logits, TOP_K))

    @property
    def bounds(self) -> tuple[float, float]:
        """On the error of a batch, and of each row."""
        rounded = self._form.quantization == "power_of_two"
        precision = "fp8 on rounded input" if rounded else self._form.precision
        return oracle.BATCH_BOUND[precision], oracle.ROW_BOUND[precision]

    def runner(self, context: Context) -> Callable[[slice], Values]:
        """What runs some of the tokens through the layer, in that context's memory."""

        def placed(matrix: _Matrix) -> tuple[Any, Any]:
            arrays: dict[str, Any] = {
                name: context.upload(value) if isinstance(value, np.ndarray) else value
                for name, value in matrix.arrays.items()
            }
            if self._form.encoding:
                return pack(**arrays, context=context), None
            return arrays["values"], arrays.get("scales")

        (gate, up, down), scales = zip(*map(placed, self._matrices), strict=True)
        first_scales = None if scales[0] is None else scales[:2]
        bank = Bank((gate, up), down, first_scales, scales[2], quantization=self._form.quantization)
        layer = Layer(bank, top_k=TOP_K, context=context)

        def run(tokens: slice) -> Values:
            x, logits = context.upload(self.x[tokens]), context.upload(self.logits[tokens])
            poisoned = context.upload(np.full(x.shape, np.nan, x.dtype))
            return layer(x, logits=logits, out=poisoned).numpy()

        return run


def _matrix(
    form: Format, shape: tuple[int, int, int], dtype: Any, random: np.random.Generator
) -> _Matrix:
    experts, rows, columns = shape
    if form.encoding:
        half = np.float16 if form.scales == "float16" else BF16
        seed = int(random.integers(2**32))
        stored, exact = four_bit.make(form.encoding, shape, seed, half, form.block[1])
        return _Matrix(exact, stored)
    normal, deviation = random.standard_normal(shape, "f"), columns**-0.5
    if not form.scales:
        values = (normal * deviation).astype(dtype)
        return _Matrix(oracle.wide(values), {"values": values})
    values = (normal * _E4M3_DEVIATION).clip(-448, 448).astype(E4M3)
    # Scales differ widely, so that using the wrong one shows.
    factors = random.uniform(0.5, 1.5, (experts, *form.scale_counts(rows, columns)))
    scales = (factors * deviation / _E4M3_DEVIATION).astype(E8M0 if form.scales == "e8m0" else "f")
    row, column = np.arange(rows) // form.block[0], np.arange(columns) // form.block[1]
    exact = oracle.wide(values) * oracle.wide(scales)[:, row[:, None], column]
    return _Matrix(exact, {"values": values, "scales": scales})
