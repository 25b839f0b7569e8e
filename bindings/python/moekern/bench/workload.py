"""Seeded weights and batches, made on the device that uses them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._blocks import GGUF_BLOCKS
from .._check import matrices
from .._formats import Format
from .gguf_weights import random_gguf_matrix
from .grid import Cell, Shape

SCALE_BLOCK = 128
# Static scales. They put the largest e4m3 value far above the inputs, and SwiGLU's results on them.
INPUT_SCALE = 1 / 32
DOWN_INPUT_SCALE = 1 / 4
# Small beside the gaps between scores: it changes choices but leaves the load nearly even.
BIAS_DEVIATION = 0.012
_MATRIX_BIAS_DEVIATION = 0.25

Matrix = matrices.Matrix[Tensor]


@dataclass(frozen=True)
class Weights:
    shape: Shape
    gate_up: Matrix  # up alone if the experts are ungated
    down: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Batch:
    x: Tensor
    logits: Tensor
    out: Tensor
    types: Tensor | None = None
    router_input: Tensor | None = None  # if the router does not read x
    copy: int = 0  # of the weights, where calls take turns with several
    token_ids: Tensor | None = None


Call = Callable[[Batch], object]  # writes the layer's output to `out`


class _Random(matrices.Random):
    """Draws tensors on the generator's device."""

    for_checks = False

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def _empty(self, size: matrices.Size, dtype: str) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, dtype), device=self._generator.device)

    def codes(self, low: int, high: int, size: matrices.Size) -> Tensor:
        return self._empty(size, "uint8").random_(low, high, generator=self._generator)

    def uniform(self, low: float, high: float, size: matrices.Size) -> Tensor:
        return self._empty(size, "float32").uniform_(low, high, generator=self._generator)

    def normal(self, deviation: float, size: matrices.Size, dtype: str) -> Tensor:
        return self._empty(size, dtype).normal_(0, deviation, generator=self._generator)


def make_matrix(
    shape: Shape,
    parts: int,
    rows: int,
    columns: int,
    generator: torch.Generator,
    form: Format | None = None,
) -> Matrix:
    """Random weights that keep the variance of their input, by default in the shape's `form`."""
    form, random, bias = form or shape.form, _Random(generator), None
    if shape.biases:
        bias = random.normal(
            _MATRIX_BIAS_DEVIATION, (shape.experts, parts * rows), form.activations
        )
    size = shape.experts, rows, columns
    if form.encoding in GGUF_BLOCKS:
        return replace(random_gguf_matrix(form.encoding, (parts, *size), generator), bias=bias)
    matrix = matrices.random_matrix(form, size, random, parts)
    if shape.per_tensor and matrix.scales is not None:
        first = torch.unflatten(matrix.scales, 1, (parts, -1))[:, :, 0, 0].contiguous()
        stored = matrix.stored | {"scales": first}
        matrix = replace(matrix, scales=first[..., None], stored=stored, block=(rows, columns))
    return replace(matrix, bias=bias)


def make_weights(shape: Shape, device: torch.device, seed: int = 0) -> Weights:
    # Apart from the batches' seeds, or some weight rows would be copies of the input.
    random = torch.Generator(device).manual_seed(seed << 24)
    gate_up = make_matrix(shape, 2 if shape.gated else 1, shape.width, shape.hidden, random)
    down = make_matrix(shape, 1, shape.hidden, shape.width, random, shape.down_form)
    bias = torch.randn(shape.experts, generator=random, device=device) * BIAS_DEVIATION
    return Weights(shape, gate_up, down, bias if shape.score == "sigmoid" else None)


def _make_logits(cell: Cell, loads: Sequence[float], random: torch.Generator) -> Tensor:
    experts = cell.shape.experts
    logits = torch.empty(cell.tokens, experts, device=random.device)
    if cell.load == "skewed":
        # With Gumbel noise, top-k draws experts in proportion to their load.
        repeated = torch.tensor(loads, dtype=torch.float32)[torch.arange(experts) % len(loads)]
        log_load = (repeated / repeated.mean()).clamp(min=1e-30).log().to(random.device)
        return log_load - logits.exponential_(generator=random).clamp(min=1e-30).log()
    logits.normal_(generator=random)
    if cell.load == "same":
        logits[:, : cell.shape.top_k] += 5
        logits[:, cell.shape.top_k :] -= 10
    return logits


def make_batches(cell: Cell, loads: Sequence[float], device: torch.device) -> list[Batch]:
    random = torch.Generator(device).manual_seed(cell.tokens)
    size, dtype = (cell.tokens, cell.shape.hidden), getattr(torch, cell.shape.form.activations)
    return [
        Batch(
            x=torch.randn(size, dtype=dtype, device=device, generator=random),
            logits=_make_logits(cell, loads, random),
            out=torch.empty(size, dtype=dtype, device=device),
        )
        for _ in range(cell.calls)
    ]
