"""Banks, tables and quantised inputs reach the library. test_families.py covers the recipes."""

import gc
import weakref

import cases
import moekern
import numpy as np
import pytest
import stage_oracle
from array_kinds import put_all
from cases import EXPERTS, HIDDEN, TOP_K, WIDTH, normal
from moekern import Bank, Layer
from moekern._check import oracle
from moekern._check.oracle import E4M3, same_bits, wide

X, LOGITS = cases.batch()
WEIGHTS = np.full((len(X), TOP_K), 0.5, "f")
IDS = np.argsort(LOGITS)[:, :TOP_K]

FUSE = {
    "gate_first": lambda gate, up: np.concatenate([gate, up], axis=1),
    "up_first": lambda gate, up: np.concatenate([up, gate], axis=1),
    "interleaved": lambda gate, up: np.stack([gate, up], 2).reshape(EXPERTS, -1, *up.shape[2:]),
}


def run(arrays, layer, **inputs):
    inputs = {"x": X} | ({} if "logits" in inputs else {"ids": IDS, "weights": WEIGHTS}) | inputs
    return arrays.get(layer(**put_all(arrays, inputs)))


def per_matrix(w):
    """e4m3 values and scales [E, 1]."""
    scales = (np.abs(wide(w)).max(axis=(1, 2)) / 448).astype("f")[:, None]
    return (wide(w) / scales[..., None]).astype(E4M3), scales


def dequantize(values, scales):
    if scales is not None and scales.ndim == 2:
        return wide(values) * scales[..., None]
    return stage_oracle.dequantize_matrix(values, scales)


ENCODINGS = {
    "bf16": lambda w: (w, None),
    "blocks": moekern.quantize_weights,
    "matrices": per_matrix,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_layout_gives_the_bits_of_separate_matrices(arrays, encoding):
    gate_up, down = cases.experts()[:2]
    values, scales = zip(
        *map(ENCODINGS[encoding], (*stage_oracle.halves(gate_up), down)), strict=True
    )
    first = {"gate_up": values[:2], "gate_up_bias": tuple(normal((2, EXPERTS, WIDTH), 5))}
    if encoding != "bf16":
        first["gate_up_scale"] = scales[:2]
    rest = {"down": values[2], "down_scale": scales[2], "down_bias": normal((EXPERTS, HIDDEN), 6)}
    separate = run(arrays, Layer(Bank(**put_all(arrays, first | rest))))

    gate, up, down = map(dequantize, values, scales)
    rows = wide(X).repeat(TOP_K, axis=0)
    gated, linear = (
        stage_oracle.products(rows, w, IDS) + wide(bias)[IDS.ravel()]
        for w, bias in zip((gate, up), first["gate_up_bias"], strict=True)
    )
    rows = stage_oracle.products(oracle.silu(gated) * linear, down, IDS)
    exact = stage_oracle.weighted_sum(rows + wide(rest["down_bias"])[IDS.ravel()], WEIGHTS)
    assert (
        oracle.error(separate, exact) < oracle.BATCH_BOUND["bf16" if scales[0] is None else "fp8"]
    )

    for layout, fuse in FUSE.items():
        if (layout, encoding) != ("interleaved", "blocks"):
            fused = {name: fuse(*pair) for name, pair in first.items()}
            bank = Bank(**put_all(arrays, fused | rest), layout=layout)
            assert same_bits(run(arrays, Layer(bank)), separate), layout


def test_static_scales_and_input_that_is_already_quantised(arrays):
    (gate_up, gate_up_scale), (down, down_scale) = map(per_matrix, cases.experts()[:2])
    parts = {"gate_up": gate_up, "gate_up_scale": gate_up_scale[:, 0], "down": down}
    parts = put_all(arrays, parts | {"down_scale": down_scale[:, 0]})
    input_scale, down_input_scale = (arrays.put(np.array([s], "f")) for s in (0.02, 0.2))
    dynamic = Layer(**parts)
    static = Layer(Bank(**parts, input_scale=input_scale, down_input_scale=down_input_scale))
    matrices = (
        *stage_oracle.halves(dequantize(gate_up, gate_up_scale)),
        dequantize(down, down_scale),
    )
    exact = oracle.layer(X, *matrices, IDS, WEIGHTS)
    y_dynamic, y_static = run(arrays, dynamic), run(arrays, static)
    assert max(oracle.error(y, exact) for y in (y_dynamic, y_static)) < oracle.BATCH_BOUND["fp8"]

    x, x_scale = moekern.quantize(arrays.put(X))
    assert same_bits(run(arrays, dynamic, x=x, x_scale=x_scale), y_dynamic)
    x, _ = moekern.quantize(arrays.put(X), input_scale)
    assert same_bits(run(arrays, static, x=x), y_static)
    down_input_scale[:] = 1e-6  # saturates
    assert np.abs(wide(run(arrays, static))).max() < 0.01


def test_a_shared_expert_with_block_scales_may_leave_out_its_first_dimension(arrays):
    parts = [arrays.put(part) for part in cases.experts("fp8")]
    with_it, without = (Bank(*(part[index] for part in parts)) for index in (slice(2, 3), 2))
    y = run(arrays, Layer(*parts, shared=without))
    assert same_bits(y, run(arrays, Layer(*parts, shared=with_it)))
    assert not same_bits(y, run(arrays, Layer(*parts)))


def tables():
    return {
        "replica_slots": np.arange(EXPERTS, dtype=np.int32)[:, None],
        "replica_counts": np.ones(EXPERTS, np.int32),
        "expert_map": np.arange(EXPERTS, dtype=np.int32),
        "load": np.zeros(EXPERTS, np.int64),
    }


def check_tables_in_place(arrays, prepare):
    """`prepare` makes a function that runs the layer from logits."""
    parts, live = [arrays.put(part) for part in cases.experts()], put_all(arrays, tables())
    step = prepare(Layer(*parts, top_k=TOP_K, **live), arrays.put(X), arrays.put(LOGITS))
    weights, ids = map(arrays.get, moekern.route(arrays.put(LOGITS), TOP_K))
    slots, local = np.array([5, 4, 3, 2, 1, 0], np.int32), np.array([1, -1, 0, 2, 5, 3], np.int32)

    def check(expected_ids):
        expected = run(arrays, Layer(*parts), ids=expected_ids, weights=weights)
        assert same_bits(arrays.get(step()), expected)

    live["load"][:] = 0
    check(ids)
    live["replica_slots"][:] = arrays.put(slots[:, None])
    check(slots[ids])
    live["expert_map"][:] = arrays.put(local)
    check(local[slots[ids]])
    assert arrays.get(live["load"]).tolist() == (3 * np.bincount(ids.ravel())).tolist()


def test_tables_change_between_calls(arrays):
    check_tables_in_place(arrays, lambda layer, x, logits: lambda: layer(x, logits=logits))


@pytest.mark.cuda
def test_tables_change_between_replays(gpu):
    def capture(layer, x, logits):
        out, graph = layer(x, logits=logits), gpu.torch.cuda.CUDAGraph()
        with gpu.torch.cuda.graph(graph):
            layer(x, logits=logits, out=out)

        def replay(_alive=(layer, x, logits)):
            graph.replay()
            return out

        return replay

    check_tables_in_place(gpu, capture)


def test_layer_keeps_every_array_alive_and_no_longer():
    def bank(count):
        gate, up, down = (w[:count].copy() for w in (*stage_oracle.halves(parts[0]), parts[1]))
        return Bank((gate, up), down, down_bias=np.zeros((count, HIDDEN), "f"))

    parts = cases.experts()
    banks = [bank(2), bank(4), bank(1)]
    options = tables() | {"router": normal((EXPERTS, HIDDEN), 1), "shared_gate": normal(HIDDEN, 2)}
    options |= {"router_bias": np.zeros(EXPERTS, "f"), "expert_scales": np.ones(EXPERTS, "f")}
    layer = Layer(banks[:2], top_k=TOP_K, shared=banks[2], **options)
    held = [*options.values(), *(a for b in banks for a in (*b.gate_up, b.down, b.down_bias))]
    references = [weakref.ref(array) for array in held]
    del banks, options, held
    gc.collect()
    assert all(reference() is not None for reference in references)
    del layer
    assert all(reference() is None for reference in references)
