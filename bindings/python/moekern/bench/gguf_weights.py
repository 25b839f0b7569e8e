"""Random weights in GGUF's types. Their bytes are drawn, since quantising takes far longer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._blocks import GGUF_BLOCKS, dequantize_gguf
from .._check.gguf_blocks import random_blocks
from .._check.matrices import Matrix

_DISTINCT_BLOCKS = 16381  # a prime, so that rows and experts differ


@dataclass(frozen=True)
class GgufMatrix(Matrix[Tensor]):
    """`values` is [parts, E, N, bytes], as a file has gate and up apart.

    `stored` has the encoding. If the blocks repeat, `cycle` has the weights of one round of them.
    """

    cycle: Tensor | None = None

    def dequantize(self, experts: int | slice, dtype: str) -> Any:
        encoding = self.stored["encoding"]
        if self.cycle is None:
            parts = torch.from_numpy(dequantize_gguf(self.values[:, experts].numpy(), encoding))
        else:
            *sides, row_bytes = self.values.shape
            row_blocks, device = row_bytes // GGUF_BLOCKS[encoding][1], self.values.device
            rows = torch.arange(math.prod(sides), device=device).view(sides)[:, experts, :, None]
            blocks = rows * row_blocks + torch.arange(row_blocks, device=device)
            parts = self.cycle[blocks % len(self.cycle)].flatten(-2)
        return torch.cat(list(parts), -2).to(getattr(torch, dtype))


def random_gguf_matrix(
    encoding: str, size: tuple[int, int, int, int], generator: torch.Generator
) -> GgufMatrix:
    """Weights that keep the variance of their input. `size` is [parts, E, N, K]."""
    (weights, block_bytes), (*sides, columns) = GGUF_BLOCKS[encoding], size
    device = generator.device
    random = np.random.default_rng(
        int(torch.randint(1 << 30, (), generator=generator, device=device))
    )
    codes = random.integers(0, 256, (_DISTINCT_BLOCKS, block_bytes), np.uint8)
    # Scales differ widely, so that using the wrong one fails a check.
    blocks = random_blocks(encoding, codes, columns**-0.5 * random.uniform(0.5, 1.5, len(codes)))
    cycle = torch.from_numpy(dequantize_gguf(blocks.reshape(codes.shape), encoding)).to(device)
    total = math.prod(size) // weights * block_bytes
    repeated = torch.from_numpy(blocks).to(device).repeat(math.ceil(total / blocks.size))
    values = repeated[:total].view(*sides, -1)
    return GgufMatrix(values, None, {"encoding": encoding}, (1, weights), size[0], cycle=cycle)
