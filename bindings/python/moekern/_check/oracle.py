"""The layer in NumPy float64, and the bounds of the numerical contract.

It shares no code with the library or the binding.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BF16 = ml_dtypes.bfloat16
F16 = np.float16
E4M3 = ml_dtypes.float8_e4m3fn
E8M0 = ml_dtypes.float8_e8m0fnu

# Power-of-two scales can exceed the bound for fp8, so their input is rounded for the oracle too.
BATCH_BOUND = {
    "f32": 1e-5,
    "bf16": 0.0045,
    "int8": 0.02,
    "fp8": 0.047,
    "fp8 on rounded input": 0.032,
}
ROW_BOUND = {"f32": 2e-5, "bf16": 0.008, "int8": 0.03, "fp8": 0.07, "fp8 on rounded input": 0.04}
ROW_BOUND_MIN_WIDTH = 512  # the rows of narrower experts scatter more
GEMM_BOUND = 0.005
F32_BOUND = BATCH_BOUND["f32"]

Values = NDArray[Any]
Projection = Callable[[int, Values], Values]  # rows times an expert's matrix, plus its bias


def wide(array: Values) -> Values:
    return array.astype(np.float64)


def error(found: Values, exact: Values, axis: int | None = None) -> Any:
    """Relative L2 error, over everything or along `axis`."""
    return np.linalg.norm(wide(found) - exact, axis=axis) / np.linalg.norm(exact, axis=axis)


def same_bits(a: Values, b: Values) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def silu(x: Values, alpha: float = 1.0) -> Any:
    return x * np.exp(-np.logaddexp(0, -alpha * x))


def _softcapped(x: Values, cap: float) -> Any:
    return cap * np.tanh(x / cap) if cap else x


def gelu_tanh(x: Values) -> Any:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu": silu,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": gelu_tanh,
    "relu": lambda x: x.clip(min=0),
    "relu2": lambda x: x.clip(min=0) ** 2,
}
# The activations that a benchmark's shape may name: their models' layout of gate and up, and the
# arguments of moekern.Activation, which `activate` takes too.
ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "swiglu": ("gate_first", {}),
    "gpt-oss": ("interleaved", {"limit": 7, "alpha": 1.702, "up_offset": 1}),
    "clamped": ("gate_first", {"limit": 10}),
    "situ": ("gate_first", {"softcap": 4, "up_softcap": 25}),
    "gelu-tanh": ("gate_first", {"function": "gelu_tanh"}),
    "relu2": ("ungated", {"function": "relu2"}),
}


def activate(
    first: Values,
    up: Values | None = None,
    *,
    function: str = "silu",
    limit: float = np.inf,
    up_offset: float = 0.0,
    softcap: float = 0.0,
    up_softcap: float = 0.0,
    **parameters: float,
) -> Any:
    """`first` is the gate's products, or those of up if there is no gate."""
    if up is not None and (softcap or up_softcap):
        sigmoid = np.exp(-np.logaddexp(0, -first))
        return _softcapped(first, softcap) * sigmoid * _softcapped(up, up_softcap)
    if function == "capped_silu":
        result = silu(first).clip(max=limit)
    else:
        result = _FUNCTIONS[function](first.clip(max=limit), **parameters)
    return result if up is None else result * (up.clip(-limit, limit) + up_offset)


def route(logits: Values, top_k: int) -> tuple[Values, Values]:
    """Ids and weights, by a softmax that is renormalised over the chosen experts."""
    ids = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    chosen = np.exp(np.take_along_axis(wide(logits), ids, axis=1))
    return ids, chosen / chosen.sum(axis=1, keepdims=True)


def run_experts(
    x: Values,
    ids: Values,
    weights: Values,
    experts: int,
    gate_up: Projection,
    down: Projection,
    activation: str = "swiglu",
    weighting: str = "output",
) -> Any:
    """One expert at a time, and only those in use. Ids outside the `experts` add nothing."""
    layout, options = ACTIVATIONS[activation]
    rows = np.zeros((*ids.shape, x.shape[1]))
    for expert in np.intersect1d(ids, range(experts)).tolist():
        routes = np.nonzero(ids == expert)
        inputs = x[routes[0]] * (weights[routes][:, None] if weighting == "input" else 1)
        first: Any = np.split(gate_up(expert, inputs), 1 if layout == "ungated" else 2, axis=1)
        rows[routes] = down(expert, activate(*first, **options))
    return (rows if weighting == "input" else rows * weights[..., None]).sum(axis=1)


def layer(x: Values, gate: Values, up: Values, down: Values, ids: Values, weights: Values) -> Any:
    def times(*matrices: Values) -> Projection:
        return lambda expert, rows: np.hstack([rows @ each[expert].T for each in matrices])

    return run_experts(wide(x), ids, weights, len(down), times(gate, up), times(down))


def largest_of_group(exact: Values) -> Values:
    starts = np.arange(0, exact.shape[1], 128)
    largest = np.maximum.reduceat(np.abs(exact), starts, axis=1).clip(min=1e-10)
    return largest.repeat(128, axis=1)[:, : exact.shape[1]]


def round_to_e4m3(x: Values, scale: float | None = None) -> Values:
    """What `x` stands for once it is e4m3: with `scale`, or a power of two for each 128 values."""
    scales = scale or np.exp2(np.ceil(np.log2(largest_of_group(wide(x)) / 448)))
    return wide(wide((wide(x) / scales).astype(E4M3)) * scales)
