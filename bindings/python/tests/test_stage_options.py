"""The options of the stages reach the library, with each kind of array."""

import math

import cases
import moekern
import numpy as np
import pytest
import stage_oracle
from array_kinds import put_all
from cases import EXPERTS, HIDDEN, TOP_K, WIDTH, normal
from moekern import Activation
from moekern._check import oracle
from moekern._check.oracle import E4M3, same_bits, wide


def floats(*values):
    return np.array(values, "f")


def ints(*values):
    return np.array(values, np.int32)


SCORES = floats([0.4, 0.1, 0.2, 0.3])
GIVEN = {"score": "given", "renormalize": False}
RANGES = {"type_ranges": [range(1), range(1, 4)], "token_types": ints(1), "top_k": 1}
REPLICAS = {"replica_slots": ints([7], [1], [2], [5]), "replica_counts": ints(1, 1, 1, 1)}
MIXER, MIXED = {"score": "sparsemixer", "renormalize": False}, floats([0, 2, 1.99, 1])

# logits, options, ids, weights
ROUTES = {
    "sqrt_softplus": (
        np.log(np.expm1(SCORES**2)),
        {"score": "sqrt_softplus", "renormalize": False},
        [0, 3],
        [0.4, 0.3],
    ),
    "sparsemixer": (MIXED, MIXER, [1, 2], [1 / (1 + math.exp(-0.01)), 1]),
    "sparsemixer_epsilon": (MIXED, MIXER | {"sparsemixer_epsilon": 0}, [1, 2], [1, 1]),
    "keys": (SCORES, GIVEN | {"keys": floats([0, 3, 2, 1])}, [1, 2], [0.1, 0.2]),
    "floored": (SCORES * 1e-13, GIVEN | {"renormalize": "floored"}, [0, 3], [0.04, 0.03]),
    "ties": (floats([1, 1, 1, 0]), {"ties": "higher", "top_k": 1}, [2], [1]),
    "expert_scales": (SCORES, GIVEN | {"expert_scales": floats(2, 1, 1, 3)}, [0, 3], [0.8, 0.9]),
    "type_ranges": (np.log(SCORES), RANGES | {"renormalize": False}, [3], [0.5]),
    "token_table": (
        np.log(SCORES),
        {"token_table": ints([0, 1], [1, 3]), "token_ids": np.array([1], np.int64)},
        [1, 3],
        [0.25, 0.75],
    ),
    "replicas": (SCORES, GIVEN | REPLICAS, [7, 5], [0.4, 0.3]),
}


@pytest.mark.parametrize("name", ROUTES)
def test_route(arrays, name):
    logits, options, chosen, shares = ROUTES[name]
    weights, ids = moekern.route(arrays.put(logits), **put_all(arrays, {"top_k": 2} | options))
    assert arrays.get(ids).tolist() == [chosen]
    np.testing.assert_allclose(arrays.get(weights), [shares], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_index_types_counters_and_masked_scores(arrays, dtype):
    load, masked = arrays.put(np.full(4, 10, dtype)), arrays.put(np.ones_like(SCORES))
    options = {"load": load, "masked_scores": masked, "ids_dtype": load.dtype}
    ids = moekern.route(arrays.put(SCORES), 2, **GIVEN, **options)[1]
    assert same_bits(arrays.get(ids), np.array([[0, 3]], dtype))
    assert arrays.get(load).tolist() == [11, 10, 10, 11]
    assert same_bits(arrays.get(masked), floats([0.4, 0, 0, 0.3]))
    assert arrays.get(moekern.align(ids, 4, 1)[1]).tolist() == [0, 3]


IDS, MAP = ints([2, 0], [2, 3], [0, 2]), ints(-1, -1, 0, 1)
SORTED = [1, 4, 0, 2, 5, 6, 3, 6, 6, 6, 6, 6]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tail": 0}, (SORTED, [0, 2, 2, 3, 0, 0], [8])),
        ({"expert_map": MAP}, (SORTED, [-1, 0, 0, 1, 1, 1], [8])),
        ({"expert_map": MAP, "map_mode": "ids"}, ([*SORTED[2:], 6, 6], [0, 0, 1, -1, -1, -1], [6])),
    ],
)
def test_align(arrays, options, expected):
    ids, options = arrays.put(IDS), put_all(arrays, options)
    out = [arrays.put(np.full(len(each), 99, np.int32)) for each in expected]
    assert moekern.align(ids, 4, 2, **options, out=out)[0] is out[0]
    for found in (out, moekern.align(ids, 4, 2, **options, length=len(SORTED))):
        assert tuple(arrays.get(each).tolist() for each in found) == expected


def test_align_batched(arrays):
    found = moekern.align_batched(arrays.put(ints(3, 0, 1)), 3, 2)
    assert [arrays.get(each).tolist() for each in found] == [
        [0, 1, 2, 9, 6, 9] + [9] * 6,
        [0, 0, 2, -1, -1, -1],
        [6],
    ]


def test_alignment_lengths():
    assert moekern.align_lengths(3, 2, 4, 2) == (10, 5)
    assert moekern.align_batched_lengths(3, 3, 2) == (12, 6)


def quantized(array, scale):
    return (wide(array) / scale).clip(-448, 448).astype(E4M3)


def test_gemm_and_quantize_with_static_scales(arrays):
    x, logits = cases.batch()
    weights, ids = moekern.route(logits, TOP_K)
    x_scale, output_scale = floats(2**-5), floats(2**-4)
    x8, returned = moekern.quantize(arrays.put(x), arrays.put(x_scale))
    assert same_bits(arrays.get(x8), quantized(x, x_scale))

    gate, up = (normal((EXPERTS, WIDTH, HIDDEN), seed, 16, E4M3) for seed in (1, 2))
    gate_scale, up_scale = np.linspace(0.002, 0.006, 2 * EXPERTS, dtype="f").reshape(2, -1)
    bias, up_bias = normal((2, EXPERTS, WIDTH), 3, dtype="f")
    options = {"up": up, "weight_scale": gate_scale, "up_scale": up_scale, "bias": bias}
    options |= {"up_bias": up_bias, "route_weights": weights, "output_scale": output_scale}
    values, _ = moekern.gemm(
        x8,
        arrays.put(gate),
        moekern.align(arrays.put(ids), EXPERTS, 16),
        16,
        x_scale=returned,
        activation="relu",
        routes_per_row=TOP_K,
        quantize_output=True,
        **put_all(arrays, options),
    )
    rows = wide(arrays.get(x8)).repeat(TOP_K, axis=0) * x_scale * weights.reshape(-1, 1)
    gated, linear = (
        stage_oracle.products(rows, wide(w) * s[:, None, None], ids) + b[ids.ravel()]
        for w, s, b in ((gate, gate_scale, bias), (up, up_scale, up_bias))
    )
    exact = gated.clip(min=0) * linear
    assert oracle.error(wide(arrays.get(values)) * output_scale, exact) < oracle.BATCH_BOUND["fp8"]


def test_combine_with_identity_and_shared_terms(arrays):
    rows, x, shared = (
        np.full((count, 16), v, oracle.BF16) for count, v in ((3, 1), (1, 8), (1, 64))
    )
    options = {"ids": ints([0, 1, 2]), "x": x, "shared": shared, "shared_weights": floats(0.5)}
    options |= {"rows": rows, "weights": floats([1, 2, 4]), "num_experts": 1, "identity_experts": 1}
    assert arrays.get(moekern.combine(**put_all(arrays, options))).tolist() == [[1 + 16 + 32] * 16]


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_linear_with_bias_and_positions(arrays, dtype):
    x, weight, bias = normal((3, 100), 1), normal((7, 100), 2, 0.1), normal(7, 3)
    options = {"positions": ints(0, 9, 35), "position_period": 10, "position_scale": 0.5}
    options |= {"x": x, "weight": weight, "bias": bias, "scaled_columns": 5, "dtype": dtype}
    y = arrays.get(moekern.linear(**put_all(arrays, options)))
    exact = wide(x) @ wide(weight).T + wide(bias)
    exact[:, :5] *= 1 + 0.5 * np.log([[1], [2], [4]])
    assert y.dtype == np.dtype(dtype or oracle.BF16)
    assert oracle.error(y, exact) < (oracle.F32_BOUND if dtype else oracle.GEMM_BOUND)


def test_linear_in_fp8_with_an_activation(arrays):
    x, (gate, up) = normal((5, 256), 1, 16, E4M3), normal((2, 96, 256), 2, 16, E4M3)
    scales = {"x_scale": 0.06, "weight_scale": 0.004, "up_scale": 0.008, "output_scale": 0.05}
    options = {"x": x, "weight": gate, "up": up, "activation": Activation(limit=1.5, up_offset=1)}
    options = put_all(arrays, options | {name: floats(scale) for name, scale in scales.items()})
    options["x_scale"] = options["x_scale"].reshape(())  # as checkpoints hold it
    y = arrays.get(moekern.linear(**options))
    assert same_bits(arrays.get(moekern.linear(**options, settled=True)), y)
    gated = (wide(x) @ wide(gate).T * 0.06 * 0.004).clip(max=1.5)
    exact = oracle.silu(gated) * ((wide(x) @ wide(up).T * 0.06 * 0.008).clip(-1.5, 1.5) + 1)
    assert y.dtype == E4M3
    assert oracle.error(wide(y) * 0.05, exact) < oracle.BATCH_BOUND["fp8"]


@pytest.mark.parametrize("shape", [(5, 7), (3, 5, 7)])
def test_repack(arrays, shape):
    w = normal(shape, 1)
    packed = moekern.repack(arrays.put(w))
    assert same_bits(arrays.get(packed), w.swapaxes(-1, -2))
    out = arrays.put(np.zeros_like(w))
    assert moekern.repack(packed, out=out) is out
    assert same_bits(arrays.get(out), w)
