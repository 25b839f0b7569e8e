"""The layer in NumPy float64, and the bounds of the numerical contract."""

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
F16 = np.float16
E4M3 = ml_dtypes.float8_e4m3fn
E8M0 = ml_dtypes.float8_e8m0fnu

BATCH_BOUND = {"bf16": 0.0045, "fp8": 0.047}
ROW_BOUND = {"bf16": 0.008, "fp8": 0.07}  # where I is 512 or more
GEMM_BOUND = 0.005
F32_BOUND = 1e-5


def wide(array):
    return array.astype(np.float64)


def error(found, exact, axis=None):
    """Relative L2 error, over everything or along `axis`."""
    return np.linalg.norm(wide(found) - exact, axis=axis) / np.linalg.norm(exact, axis=axis)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def dequantize_rows(values, scales):
    return wide(values) * scales.repeat(128, axis=-1)[..., : values.shape[-1]]


def dequantize_matrix(values, scales):
    if scales is None:
        return wide(values)
    return dequantize_rows(values, scales.repeat(128, axis=1)[:, : values.shape[1]])


def halves(fused):
    return (None, None) if fused is None else np.split(fused, 2, axis=1)


def dequantize_layer(gate_up, down, gate_up_scale=None, down_scale=None):
    """The gate, up and down matrices that these arguments of a Layer stand for."""
    gate, up = map(dequantize_matrix, halves(gate_up), halves(gate_up_scale))
    return gate, up, dequantize_matrix(down, down_scale)


def products(rows, matrices, ids):
    """A row per route: `rows[r]` times the matrix of route r's expert, or zero without one."""
    result = np.zeros((ids.size, matrices.shape[1]))
    for expert, matrix in enumerate(matrices):
        routes = ids.ravel() == expert
        result[routes] = rows[routes] @ matrix.T
    return result


def silu(x):
    return x / (1 + np.exp(-x))


def activations(x, gate, up, ids):
    rows = x.repeat(ids.shape[1], axis=0)
    return silu(products(rows, gate, ids)) * products(rows, up, ids)


def weighted_sum(rows, weights):
    return (rows.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)


def layer(x, gate, up, down, ids, weights):
    return weighted_sum(products(activations(wide(x), gate, up, ids), down, ids), weights)


def quantization_excess(values, scales, exact):
    """The worst distance from the oracle's quantised `exact`, as a fraction of the allowed one:
    an e4m3 step, plus 0.2% of the largest magnitude among the value's group of 128."""
    starts = np.arange(0, exact.shape[1], 128)
    largest = np.maximum.reduceat(np.abs(exact), starts, axis=1).clip(min=1e-10)
    largest = largest.repeat(128, axis=1)[:, : exact.shape[1]]
    scale = largest / 448
    rounded = wide((exact / scale).clip(-448, 448).astype(E4M3))
    step = 2.0 ** (np.floor(np.log2(np.abs(rounded).clip(min=2.0**-6))) - 3)
    distance = np.abs(dequantize_rows(values, scales) - rounded * scale)
    return (distance / (step * scale + 0.002 * largest)).max()
