"""Seeded weights and batches, made on the device that uses them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .grid import Cell, Shape

SCALE_BLOCK = 128
# Small beside the gaps between scores: it changes choices but leaves the load nearly even.
_BIAS_DEVIATION = 0.012
_E4M3_DEVIATION = 64.0  # puts the largest e4m3 value at seven deviations


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [E, N, K]
    scales: Tensor | None
    parts: int  # matrices stacked along N, each with scale blocks of its own


@dataclass(frozen=True)
class Weights:
    shape: Shape
    gate_up: Matrix
    down: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Batch:
    x: Tensor
    logits: Tensor
    out: Tensor


Call = Callable[[Batch], object]  # writes the layer's output to `out`


def scale_blocks(size: int) -> int:
    return -(-size // SCALE_BLOCK)


def activation_dtype(shape: Shape) -> torch.dtype:
    return torch.float32 if shape.format == "f32" else torch.bfloat16


def _make_matrix(
    shape: Shape, parts: int, rows: int, columns: int, random: torch.Generator
) -> Matrix:
    """Normal weights that keep the variance of their input."""
    deviation = columns**-0.5
    size = (shape.experts, parts * rows, columns)
    values = torch.empty(size, dtype=activation_dtype(shape), device=random.device)
    if shape.format != "fp8":
        return Matrix(values.normal_(0, deviation, generator=random), None, parts)
    values.normal_(0, _E4M3_DEVIATION, generator=random).clamp_(-448, 448)
    # Scales differ widely between blocks, so that using the wrong one fails the check.
    scales = torch.empty(
        shape.experts, parts * scale_blocks(rows), scale_blocks(columns), device=random.device
    ).uniform_(0.5, 1.5, generator=random)
    return Matrix(values.to(torch.float8_e4m3fn), scales * (deviation / _E4M3_DEVIATION), parts)


def make_weights(shape: Shape, device: torch.device) -> Weights:
    random = torch.Generator(device).manual_seed(0)
    gate_up = _make_matrix(shape, 2, shape.width, shape.hidden, random)
    down = _make_matrix(shape, 1, shape.hidden, shape.width, random)
    bias = torch.randn(shape.experts, generator=random, device=device) * _BIAS_DEVIATION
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
