"""f16, and the ways to scale e4m3 weights and activations."""

import cases
import moekern
import numpy as np
import pytest
import stage_oracle
from array_kinds import put_all
from cases import EXPERTS, HIDDEN, TOP_K, WIDTH
from moekern import Bank, Layer
from moekern._check import oracle
from moekern._check.oracle import BF16, E4M3, E8M0, F16, same_bits

X, LOGITS = cases.batch()
F16_BOUND = oracle.BATCH_BOUND["bf16"] / 8  # three more bits


def routed(arrays):
    return moekern.route(arrays.put(LOGITS), TOP_K)


def run(arrays, x=X, call=(), **bank):
    weights, ids = routed(arrays)
    layer = Layer(Bank(**put_all(arrays, bank)))
    return arrays.get(layer(arrays.put(x), ids=ids, weights=weights, **put_all(arrays, dict(call))))


def error(y, *matrices):
    weights, ids = moekern.route(LOGITS, TOP_K)
    return oracle.error(y, oracle.layer(X, *matrices, ids, weights))


def named(parts):
    return dict(zip(("gate_up", "down", "gate_up_scale", "down_scale"), parts, strict=True))


def test_f16_layer_and_stages(arrays):
    parts = (*(part.astype(F16) for part in cases.experts()[:2]), None, None)
    y = run(arrays, X.astype(F16), **named(parts))
    assert y.dtype == F16
    assert error(y, *stage_oracle.dequantize_layer(*parts)) < F16_BOUND
    weights, ids = routed(arrays)
    x, *placed = map(arrays.put, (X.astype(F16), *parts))
    assert same_bits(y, arrays.get(cases.run_stages(x, placed, ids, weights).y))


@pytest.mark.cuda
@pytest.mark.parametrize(("encoding", "half"), [("bf16", BF16), ("bf16", F16), ("fp8", BF16)])
def test_a_gpu_rounds_f32_tokens_to_the_layers_dtype(gpu, encoding, half):
    parts = cases.experts(encoding)
    parts = parts if encoding == "fp8" else [part.astype(half) for part in parts[:2]]
    router = gpu.put(cases.normal((EXPERTS, HIDDEN), 4, HIDDEN**-0.5, half))
    layer = Layer(*map(gpu.put, parts), top_k=TOP_K, router=router)
    rows = [cases.normal((9, HIDDEN), seed, dtype="f") for seed in (5, 6)]

    def output(dtype):
        x, router_input = (gpu.put(each.astype(dtype)) for each in rows)
        return gpu.get(layer(x, router_input=router_input))

    assert same_bits(output("f"), output(half).astype("f"))


def test_f16_linear(arrays):
    x, weight = X.astype(F16), cases.normal((5, HIDDEN), 1, dtype=F16)
    y = arrays.get(moekern.linear(arrays.put(x), arrays.put(weight)))
    assert y.dtype == F16
    assert oracle.error(y, oracle.wide(x) @ oracle.wide(weight).T) < F16_BOUND


@pytest.mark.parametrize(("half", "scale"), [(BF16, "f"), (BF16, BF16), (F16, F16), (BF16, E8M0)])
def test_activations_may_stay_16_bit(arrays, half, scale):
    gate_up, down, *scales = cases.experts("fp8")
    parts = gate_up, down, *(each.astype(scale) for each in scales)
    y = run(arrays, X.astype(half), **named(parts), quantization="none")
    exact = stage_oracle.dequantize_layer(gate_up, down, *map(oracle.wide, parts[2:]))
    assert y.dtype == half
    assert error(y, *exact) < oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize("layout", ["gate_first", "interleaved"])
@pytest.mark.parametrize(("quantization", "bound"), [("tokens", "fp8"), ("none", "bf16")])
def test_scales_for_each_channel(arrays, layout, quantization, bound):
    gate_up, down = cases.experts("fp8")[:2]
    random = np.random.default_rng(1)
    scales = [random.uniform(1e-4, 1e-3, (*w.shape[:2], 1)).astype("f") for w in (gate_up, down)]
    y = run(arrays, **named((gate_up, down, *scales)), layout=layout, quantization=quantization)
    fused = oracle.wide(gate_up) * scales[0]
    first = (
        stage_oracle.halves(fused) if layout == "gate_first" else (fused[:, ::2], fused[:, 1::2])
    )
    assert error(y, *first, oracle.wide(down) * scales[1]) < oracle.BATCH_BOUND[bound]


def test_quantize_by_each_rule(arrays):
    def scales(rule):
        return arrays.get(moekern.quantize(arrays.put(X), quantization=rule)[1])

    groups = scales("groups")
    assert same_bits(scales("tokens"), groups.max(1, keepdims=True))
    assert same_bits(scales("power_of_two"), np.exp2(np.ceil(np.log2(groups))))


@pytest.mark.parametrize("half", [BF16, F16])
@pytest.mark.parametrize("rule", ["power_of_two", "tokens"])
def test_layer_follows_the_rule_as_its_stages_do(arrays, rule, half):
    parts, x = cases.experts("fp8"), X.astype(half)
    weights, ids = routed(arrays)
    placed = [arrays.put(part) for part in parts]
    layer = Layer(*placed, quantization=rule)
    y = arrays.get(layer(arrays.put(x), ids=ids, weights=weights))
    assert not same_bits(y, run(arrays, x, **named(parts)))
    stages = cases.run_stages(arrays.put(x), placed, ids, weights, quantization=rule)
    assert same_bits(y, arrays.get(stages.y))
    given = {"x_scale": arrays.get(stages.x_scale), "out": np.zeros_like(x)}
    assert same_bits(y, run(arrays, arrays.get(stages.x), given, **named(parts), quantization=rule))


@pytest.mark.parametrize(("start", "stop"), [(96, WIDTH), (144, 192)])
def test_a_shard_may_cut_a_block(arrays, start, stop):
    gate_up, down, gate_up_scale, down_scale = whole = cases.experts("fp8")
    blocks = slice(start // 128, -(-stop // 128))
    parts = (
        np.concatenate([half[:, start:stop] for half in stage_oracle.halves(gate_up)], 1),
        down[:, :, start:stop],
        np.concatenate([half[:, blocks] for half in stage_oracle.halves(gate_up_scale)], 1),
        down_scale[:, :, blocks],
    )
    weights, ids = routed(arrays)
    placed = [arrays.put(part) for part in parts]
    y = arrays.get(
        Layer(*placed, first_channel=start % 128)(arrays.put(X), ids=ids, weights=weights)
    )
    gate, up, exact_down = stage_oracle.dequantize_layer(*whole)
    exact = gate[:, start:stop], up[:, start:stop], exact_down[:, :, start:stop]
    assert error(y, *exact) < oracle.BATCH_BOUND["fp8"]
    stages = cases.run_stages(arrays.put(X), placed, ids, weights, first_channel=start % 128)
    assert same_bits(y, arrays.get(stages.y))


def test_a_shard_within_one_block_of_each_matrix():
    values = (
        cases.normal((EXPERTS, 64, 32), 1, dtype=E4M3),
        cases.normal((EXPERTS, 32, 32), 2, dtype=E4M3),
    )
    scales = np.full((EXPERTS, 2, 1), 0.1, "f"), np.full((EXPERTS, 1, 1), 0.2, "f")
    cut, whole = (Layer(*values, *scales, TOP_K, first_channel=first) for first in (64, 0))
    assert same_bits(cut(X[:, :32], logits=LOGITS), whole(X[:, :32], logits=LOGITS))
