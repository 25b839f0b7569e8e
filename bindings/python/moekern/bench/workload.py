"""Seeded weights and batches, made on the device that uses them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .four_bit import make_four_bit, power_of_two_scales
from .grid import Cell, Shape

SCALE_BLOCK = 128
# Static scales. They put the largest e4m3 value far above the inputs, and SwiGLU's results on them.
INPUT_SCALE = 1 / 32
DOWN_INPUT_SCALE = 1 / 4
# Small beside the gaps between scores: it changes choices but leaves the load nearly even.
BIAS_DEVIATION = 0.012
_MATRIX_BIAS_DEVIATION = 0.25
_E4M3_DEVIATION = 64.0  # puts the largest e4m3 value at seven deviations


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [E, N, K]
    scales: Tensor | None  # f32
    block: tuple[int, int]  # the rows and columns of each scale
    parts: int  # matrices stacked along N, each with scale blocks of its own
    bias: Tensor | None  # [E, N]
    stored: dict[str, Any] = field(default_factory=dict)  # where a checkpoint's arrays differ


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


Call = Callable[[Batch], object]  # writes the layer's output to `out`


def scale_blocks(size: int) -> int:
    return -(-size // SCALE_BLOCK)


def activation_dtype(shape: Shape) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, shape.form.activations)
    return dtype


def make_matrix(
    shape: Shape, parts: int, rows: int, columns: int, random: torch.Generator
) -> Matrix:
    """Random weights that keep the variance of their input."""
    form, deviation = shape.form, columns**-0.5
    size = (shape.experts, parts * rows, columns)
    empty = partial(torch.empty, dtype=activation_dtype(shape), device=random.device)
    bias = None
    if shape.biases:
        bias = empty(size[:2]).normal_(0, _MATRIX_BIAS_DEVIATION, generator=random)
    made = partial(Matrix, block=form.block, parts=parts, bias=bias)
    if form.encoding:
        weights = make_four_bit(form, size, random)
        return made(weights.values, weights.scales, stored=weights.stored)
    if not form.scales:
        return made(empty(size).normal_(0, deviation, generator=random), None)
    values = empty(size).normal_(0, _E4M3_DEVIATION, generator=random).clamp_(-448, 448)
    # Scales differ widely between blocks, so that using the wrong one fails the check.
    scales = empty(shape.experts, parts, *form.scale_counts(rows, columns), dtype=torch.float32)
    scales.uniform_(0.5, 1.5, generator=random)
    if shape.per_tensor:
        scales = scales[:, :, :1, :1].expand_as(scales)
    scales = scales.flatten(1, 2) * (deviation / _E4M3_DEVIATION)
    stored = {}
    if form.scales == "e8m0":
        scales, stored["scales"] = power_of_two_scales(scales)
    return made(values.to(torch.float8_e4m3fn), scales, stored=stored)


def make_weights(shape: Shape, device: torch.device, seed: int = 0) -> Weights:
    # Apart from the batches' seeds, or some weight rows would be copies of the input.
    random = torch.Generator(device).manual_seed(seed << 24)
    gate_up = make_matrix(shape, 2 if shape.gated else 1, shape.width, shape.hidden, random)
    down = make_matrix(shape, 1, shape.hidden, shape.width, random)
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
    size, dtype = (cell.tokens, cell.shape.hidden), activation_dtype(cell.shape)
    return [
        Batch(
            x=torch.randn(size, dtype=dtype, device=device, generator=random),
            logits=_make_logits(cell, loads, random),
            out=torch.empty(size, dtype=dtype, device=device),
        )
        for _ in range(cell.calls)
    ]
