"""A quantised matrix's weights as numbers, for where the library cannot take its encoding."""

import torch
from torch import Tensor

from .._blocks import GGUF_BLOCKS, dequantize_gguf
from .._packed import _AWQ_ORDER, _GPTQ_OFFSET
from .._weights import spread
from ._matrices import Matrix, Part
from ._scales import widened

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # bit 3 is the sign


def dequantized(matrix: Matrix) -> Tensor:
    """[N, K] of an uncut matrix: its own values if they are plain, or else float32."""
    parts, encoding = matrix.parts, matrix.encoding
    if encoding == "plain":
        return parts["values"].data
    if encoding in GGUF_BLOCKS:
        return torch.from_numpy(dequantize_gguf(parts["values"].data.flatten(1).numpy(), encoding))
    if encoding == "int8" and parts["values"].data.dtype == torch.int32:
        weights = parts["values"].data.contiguous().view(torch.uint8).float() - 128
    elif encoding in ("scaled", "int8", "mxfp8"):
        weights = parts["values"].data.float()
    elif encoding in ("mxfp4", "nvfp4"):
        codes = _nibbles(parts["values"], encoding, 1)
        weights = torch.tensor([*_E2M1, *(-size for size in _E2M1)])[codes]
    else:
        weights = _nibbles(parts["values"], encoding, 0 if encoding == "awq" else 1).float()
        weights = weights[: len(parts["scales"].data)]  # the last word may not be full
        if zeros := parts.get("zero_points"):
            points = _nibbles(zeros, encoding, 0, _GPTQ_OFFSET if encoding == "gptq" else 0)
            weights -= spread(points, (1, zeros.cell[1]), weights.shape)
        else:
            weights -= 8
    for part in filter(None, map(parts.get, ("scales", "global_scales"))):
        weights = weights * spread(widened(part.read()), part.cell, weights.shape)
    return weights


def _nibbles(part: Part, encoding: str, axis: int, offset: int = 0) -> Tensor:
    """The four-bit values that each element holds along `axis`."""
    places = torch.tensor(_AWQ_ORDER).argsort() if encoding == "awq" else torch.arange(8)
    words = part.data.long().movedim(axis, 1) + offset
    return (words[..., None] >> 4 * places[: part.cell[axis]] & 15).flatten(1).movedim(1, axis)
