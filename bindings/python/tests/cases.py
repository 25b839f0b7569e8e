"""Seeded inputs, and the layer put together from its stages."""

from types import SimpleNamespace

import moekern
import numpy as np
from moekern._check.oracle import BF16

EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 3, 272, 208  # both widths end inside a scale block


def normal(shape, seed, deviation=1.0, dtype=BF16):
    return (np.random.default_rng(seed).standard_normal(shape, "f") * deviation).astype(dtype)


def encode(gate_up, down, encoding):
    """The first four arguments of a Layer."""
    if encoding == "bf16":
        return gate_up, down, None, None
    gate_up, gate_up_scale = moekern.quantize_weights(gate_up, fused=True)
    down, down_scale = moekern.quantize_weights(down)
    return gate_up, down, gate_up_scale, down_scale


def experts(encoding="bf16"):
    gate_up = normal((EXPERTS, 2 * WIDTH, HIDDEN), 1, HIDDEN**-0.5)
    gate_up[:, WIDTH:] *= BF16(4)  # so that taking one half's scales for the other's shows
    return encode(gate_up, normal((EXPERTS, HIDDEN, WIDTH), 2, WIDTH**-0.5), encoding)


def batch(tokens=37, seed=3):
    """Inputs and router logits."""
    return normal((tokens, HIDDEN), seed), normal((tokens, EXPERTS), seed + 100, dtype="f")


def run_stages(x, parts, ids, weights, block_size=16, quantization="groups", first_channel=0):
    gate_up, down, gate_up_scale, down_scale = parts
    count, _, width = down.shape
    blocks = moekern.align(ids, count, block_size), block_size
    fused = {"up": gate_up[:, width:], "routes_per_row": ids.shape[1]}
    dtype, x_scale, hidden_scale = x.dtype, None, None
    if down_scale is None:
        hidden = moekern.gemm(x, gate_up[:, :width], *blocks, **fused)
    else:
        x, x_scale = moekern.quantize(x, quantization=quantization)
        half = gate_up_scale.shape[1] // 2
        hidden, hidden_scale = moekern.gemm(
            x,
            gate_up[:, :width],
            *blocks,
            **fused,
            x_scale=x_scale,
            weight_scale=gate_up_scale[:, :half],
            up_scale=gate_up_scale[:, half:],
            quantize_output=True,
            quantization="groups" if quantization == "tokens" else quantization,
            first_row=first_channel,
        )
    early = {}
    if "float16" in str(dtype) and "bfloat16" not in str(dtype):
        early = {"route_weights": weights.reshape(-1, 1), "weight_order": "after_bias"}
        weights = weights * 0 + 1
    rows = moekern.gemm(
        hidden,
        down,
        *blocks,
        x_scale=hidden_scale,
        weight_scale=down_scale,
        dtype=dtype,
        first_col=first_channel,
        **early,
    )
    y = moekern.combine(rows, weights, ids, count)
    return SimpleNamespace(
        x=x, x_scale=x_scale, hidden=hidden, hidden_scale=hidden_scale, rows=rows, y=y
    )
