"""Random blocks of GGUF's types. The gguf package says what they stand for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._blocks import dequantize_gguf

# Where a block has its scale, if not first.
_SCALE_PLACES = {"gguf_q2_k": 80, "gguf_q3_k": 108, "gguf_q6_k": 208}
# Types with offsets scale those by a second f16. This multiple of the first centres the weights.
_CENTRES = {"gguf_q4_1": -7.5, "gguf_q5_1": -15.5}
_CENTRES |= {"gguf_q2_k": 1.5, "gguf_q4_k": 7.5, "gguf_q5_k": 15.5}
_SAMPLE = 256  # blocks


def random_blocks(encoding: str, codes: NDArray[np.uint8], deviations: Any) -> NDArray[np.uint8]:
    """Gives uniform `codes` [..., blocks, bytes] scales, for weights of each block's deviation."""
    sample = codes.reshape(-1, codes.shape[-1])[:_SAMPLE].copy()
    _set_scales(sample, encoding, np.ones(len(sample)))
    _set_scales(codes, encoding, deviations / dequantize_gguf(sample, encoding).std())
    return codes.reshape(*codes.shape[:-2], -1)


def _set_scales(blocks: NDArray[np.uint8], encoding: str, scales: Any) -> None:
    if encoding == "gguf_mxfp4":
        blocks[..., 0] = np.log2(scales).round() + 127
        return
    place = _SCALE_PLACES.get(encoding, 0)
    factors = [1, _CENTRES[encoding]] if encoding in _CENTRES else [1]
    halves = (scales[..., None] * factors).astype(np.float16).view(np.uint8)
    blocks[..., place : place + halves.shape[-1]] = halves
