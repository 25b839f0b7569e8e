"""A seeded layer in each format, in NumPy, with the oracle's answer."""

import functools
from typing import Any

import numpy as np

from .._bank import Bank
from .._blocks import GGUF_BLOCKS, Blocks
from .._context import Context
from .._formats import Format
from .._layer import Layer
from .._packed import pack
from . import oracle
from .matrices import Matrix, Random, random_matrix
from .oracle import Values

# Wide enough for the bound on rows, and with a last block of scales that is not whole.
EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 416, 800


class Case:
    def __init__(self, form: Format, tokens: int) -> None:
        self._form = form
        random = Random(0)
        unit = GGUF_BLOCKS.get(form.encoding, (1, 1))[0]  # GGUF's blocks are always whole
        hidden, width = (side + -side % unit for side in (HIDDEN, WIDTH))
        sides = (width, hidden), (width, hidden), (hidden, width)
        self._matrices = [random_matrix(form, (EXPERTS, *each), random) for each in sides]
        rows = random.normal(1, (tokens, hidden + EXPERTS), "float32")
        self.x, self.logits = rows[:, :hidden].astype(form.activations), rows[:, hidden:].copy()

    @functools.cached_property
    def exact(self) -> Any:
        x = self.x
        if self._form.quantization == "power_of_two":
            x = oracle.round_to_e4m3(x)
        gate, up, down = (matrix.dequantize(slice(None), "float64") for matrix in self._matrices)
        return oracle.layer(x, gate, up, down, *oracle.route(self.logits, TOP_K))

    @property
    def bounds(self) -> tuple[float, float]:
        """On the error of a batch, and of each row."""
        rounded = self._form.quantization == "power_of_two"
        precision = "fp8 on rounded input" if rounded else self._form.precision
        return oracle.BATCH_BOUND[precision], oracle.ROW_BOUND[precision]

    def layer(self, context: Context) -> Layer:
        def placed(matrix: Matrix[Values]) -> tuple[Any, Any]:
            arrays: dict[str, Any] = {
                name: context.upload(value) if isinstance(value, np.ndarray) else value
                for name, value in matrix.stored.items()
            }
            if self._form.is_packed:
                return pack(**arrays, context=context), None
            if self._form.is_blocks:
                return Blocks(**arrays), None
            return arrays["values"], arrays.get("scales")

        (gate, up, down), scales = zip(*map(placed, self._matrices), strict=True)
        first_scales = None if scales[0] is None else scales[:2]
        bank = Bank((gate, up), down, first_scales, scales[2], quantization=self._form.quantization)
        return Layer(bank, top_k=TOP_K, context=context)

    def run(self, layer: Layer, tokens: slice, dtype: str | None = None) -> Values:
        rows = self.x[tokens].astype(dtype or self.x.dtype), self.logits[tokens]
        x, logits = map(layer.context.upload, rows)
        poisoned = layer.context.upload(np.full(x.shape, np.nan, x.dtype))
        return layer(x, logits=logits, out=poisoned).numpy()

    def plan(self, layer: Layer, tokens: int) -> str:
        x, logits = (layer.context.upload(each[:tokens]) for each in (self.x, self.logits))
        return layer.plan(x, logits=logits)
