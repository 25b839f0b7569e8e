"""Random weights in GGUF's types. Their bytes are drawn, since quantising takes far longer."""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch

import moekern

from .._blocks import GGUF_BLOCKS
from .._check.gguf_blocks import random_blocks
from .._formats import FORMATS, Format
from .grid import Shape
from .workload import Matrix, Weights

# The type of gate and up, and that of down.
GGUF_FORMATS = {
    "q4_k_m": ("q4_k", "q6_k"),
    "q5_k_m": ("q5_k", "q6_k"),
    **{name: (name, name) for name in (each.removeprefix("gguf_") for each in GGUF_BLOCKS)},
}
_DISTINCT_BLOCKS = 65521  # a prime, so that rows and experts differ


def ggml_type(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[name.upper()]


def _row_bytes(name: str, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    if columns % weights:
        raise ValueError(f"a row has {columns} weights; {name} needs a multiple of {weights}")
    return columns // weights * size


@dataclass(frozen=True)
class GgufShape(Shape):
    """Its `format` is a key of GGUF_FORMATS."""

    @property
    def form(self) -> Format:
        """That whose activations and error bounds it has."""
        return FORMATS["bf16"]

    @property
    def expert_bytes(self) -> int:
        first, down = GGUF_FORMATS[self.format]
        gate = self.width * _row_bytes(first, self.hidden)
        return 2 * gate + self.hidden * _row_bytes(down, self.width)


@dataclass(frozen=True)
class GgufMatrix(Matrix):
    """`values` is [parts, E, N, bytes], as a file has gate and up apart. `stored` has the type."""

    def dequantize(self, experts: int | slice, dtype: str) -> Any:
        kind = ggml_type(self.stored["type"])
        parts = [gguf.dequantize(part[experts].numpy(), kind) for part in self.values]
        return torch.from_numpy(np.concatenate(parts, -2).astype(dtype, copy=False))


def _random_matrix(name: str, size: tuple[int, int, int, int], seed: int) -> GgufMatrix:
    """Weights that keep the variance of their input. `size` is [parts, E, N, K]."""
    random, kind, (parts, *_, columns) = np.random.default_rng(seed), ggml_type(name), size
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    codes = random.integers(0, 256, (_DISTINCT_BLOCKS, block_bytes), np.uint8)
    # Scales differ widely, so that using the wrong one fails a check.
    deviations = columns**-0.5 * random.uniform(0.5, 1.5, len(codes))
    blocks = random_blocks(f"gguf_{name}", codes, deviations)
    values = torch.empty(*size[:-1], _row_bytes(name, columns), dtype=torch.uint8)
    for piece in torch.split(values.view(-1), blocks.size):
        piece.copy_(torch.from_numpy(blocks)[: len(piece)])
    return GgufMatrix(values, None, {"type": name}, (1, weights), parts)


def make_gguf_weights(shape: GgufShape) -> Weights:
    first, down = GGUF_FORMATS[shape.format]
    return Weights(
        shape,
        _random_matrix(first, (2, shape.experts, shape.width, shape.hidden), seed=0),
        _random_matrix(down, (1, shape.experts, shape.hidden, shape.width), seed=1),
        bias=None,
    )


def make_gguf_bank(weights: Weights, input_dtype: str | None = None) -> moekern.Bank:
    gate, up, down = (
        moekern.Blocks(part, f"gguf_{matrix.stored['type']}", input_dtype=input_dtype)
        for matrix in (weights.gate_up, weights.down)
        for part in matrix.values
    )
    return moekern.Bank((gate, up), down)
