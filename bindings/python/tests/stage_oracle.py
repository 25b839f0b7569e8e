"""Single stages in NumPy float64, and the weights that a Layer's arguments stand for."""

from typing import Any

import numpy as np
from moekern._check.oracle import E4M3, Values, activate, largest_of_group, wide


def dequantize_rows(values: Values, scales: Values) -> Values:
    return wide(values) * scales.repeat(128, axis=-1)[..., : values.shape[-1]]


def dequantize_matrix(values: Values, scales: Values | None) -> Values:
    if scales is None:
        return wide(values)
    return dequantize_rows(values, scales.repeat(128, axis=1)[:, : values.shape[1]])


def halves(fused: Values | None) -> Any:
    return (None, None) if fused is None else np.split(fused, 2, axis=1)


def dequantize_layer(
    gate_up: Values,
    down: Values,
    gate_up_scale: Values | None = None,
    down_scale: Values | None = None,
) -> tuple[Values, Values, Values]:
    """The gate, up and down matrices that these arguments of a Layer stand for."""
    gate, up = map(dequantize_matrix, halves(gate_up), halves(gate_up_scale))
    return gate, up, dequantize_matrix(down, down_scale)


def products(rows: Values, matrices: Values, ids: Values) -> Values:
    """A row per route: `rows[r]` times the matrix of route r's expert, or zero without one."""
    result = np.zeros((ids.size, matrices.shape[1]))
    for expert, matrix in enumerate(matrices):
        routes = ids.ravel() == expert
        result[routes] = rows[routes] @ matrix.T
    return result


def activations(x: Values, gate: Values, up: Values, ids: Values) -> Any:
    rows = x.repeat(ids.shape[1], axis=0)
    return activate(products(rows, gate, ids), products(rows, up, ids))


def quantization_excess(values: Values, scales: Values, exact: Values) -> Any:
    """The worst distance from the oracle's quantised `exact`, as a fraction of the allowed one:
    an e4m3 step, plus 0.2% of the largest magnitude among the value's group of 128."""
    largest = largest_of_group(exact)
    scale = largest / 448
    rounded = wide((exact / scale).clip(-448, 448).astype(E4M3))
    step = 2.0 ** (np.floor(np.log2(np.abs(rounded).clip(min=2.0**-6))) - 3)
    distance = np.abs(dequantize_rows(values, scales) - rounded * scale)
    return (distance / (step * scale + 0.002 * largest)).max()


def weighted_sum(rows: Values, weights: Values) -> Any:
    return (rows.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)
