"""Every call and option reaches the library, with each kind of array."""

import gc
import weakref

import cases
import moekern
import numpy as np
import pytest
import stage_oracle
from cases import EXPERTS, HIDDEN, TOP_K, WIDTH
from moekern._check import oracle
from moekern._check.oracle import same_bits


@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_layer_matches_the_oracle_and_its_stages(arrays, encoding):
    parts, (x, logits) = cases.experts(encoding), cases.batch()
    placed = [arrays.put(part) for part in parts]
    layer = moekern.Layer(*placed, top_k=TOP_K)
    y = arrays.get(layer(arrays.put(x), logits=arrays.put(logits)))

    weights, ids = moekern.route(arrays.put(logits), TOP_K)
    exact = oracle.layer(
        x, *stage_oracle.dequantize_layer(*parts), arrays.get(ids), arrays.get(weights)
    )
    assert oracle.error(y, exact) < oracle.BATCH_BOUND[encoding]
    assert same_bits(y, arrays.get(layer(arrays.put(x), ids=ids, weights=weights)))
    assert same_bits(y, arrays.get(cases.run_stages(arrays.put(x), placed, ids, weights).y))


def test_float32_on_the_cpu():
    gate_up, down = (part.astype("f") for part in cases.experts()[:2])
    x, logits = (each.astype("f") for each in cases.batch())
    weights, ids = moekern.route(logits, TOP_K)
    y = moekern.Layer(gate_up, down)(x, ids=ids.astype(np.int64), weights=weights)
    exact = oracle.layer(x, *stage_oracle.dequantize_layer(gate_up, down), ids, weights)
    assert oracle.error(y, exact) < 1e-6
    assert same_bits(y, cases.run_stages(x, (gate_up, down, None, None), ids, weights).y)


SCORES = np.array([[0.9, 0.1, 0.6, 0.7, 0.2, 0.3]], "f")
SIGMOID_RECIPES = [
    ({}, [0, 3], [0.9 / 1.6, 0.7 / 1.6]),
    ({"renormalize": False, "scale": 2.0}, [0, 3], [1.8, 1.4]),
    ({"bias": np.array([0, 0, 0, 0, 1, 0], "f")}, [4, 0], [0.2 / 1.1, 0.9 / 1.1]),
    ({"groups": 3, "top_groups": 1}, [3, 2], [0.7 / 1.3, 0.6 / 1.3]),
    ({"groups": 3, "top_groups": 2}, [0, 3], [0.9 / 1.6, 0.7 / 1.6]),
    ({"groups": 3, "top_groups": 1, "group_rank": "max"}, [0, 1], [0.9, 0.1]),
]


@pytest.mark.parametrize(("recipe", "chosen", "shares"), SIGMOID_RECIPES)
def test_routing_options(arrays, recipe, chosen, shares):
    recipe = {**recipe, "score": "sigmoid", "bias": arrays.put(recipe.get("bias"))}
    logits = arrays.put(np.log(SCORES / (1 - SCORES)))
    weights, ids = moekern.route(logits, 2, **recipe)
    assert arrays.get(ids).tolist() == [chosen]
    np.testing.assert_allclose(arrays.get(weights), [shares], rtol=1e-5)

    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=2, **recipe)
    x = arrays.put(cases.batch(1)[0])
    routed, given = layer(x, logits=logits), layer(x, ids=ids, weights=weights)
    assert same_bits(arrays.get(routed), arrays.get(given))


def test_softmax_is_the_default_score(arrays):
    weights, ids = moekern.route(arrays.put(np.log(SCORES)), 2, renormalize=False)
    assert arrays.get(ids).tolist() == [[0, 3]]
    np.testing.assert_allclose(arrays.get(weights), [[0.9 / 2.8, 0.7 / 2.8]], rtol=1e-5)


def test_align(arrays):
    ids = arrays.put(np.array([[2, 0], [2, 3], [-1, 2]], np.int64))
    sorted_ids, expert_ids, padded_count = (arrays.get(a) for a in moekern.align(ids, 4, 2))
    assert padded_count.tolist() == [8]
    assert sorted_ids.tolist() == [1, 6, 0, 2, 5, 6, 3, 6] + [6] * (len(sorted_ids) - 8)
    assert expert_ids.tolist() == [0, 2, 2, 3] + [-1] * (len(expert_ids) - 4)


@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_no_tokens(arrays, encoding):
    parts = [arrays.put(part) for part in cases.experts(encoding)]
    x, logits = map(arrays.put, cases.batch(0))
    assert moekern.Layer(*parts, top_k=TOP_K)(x, logits=logits).shape == (0, HIDDEN)
    weights, ids = moekern.route(logits, TOP_K)
    assert cases.run_stages(x, parts, ids, weights).y.shape == (0, HIDDEN)


def test_padded_views_and_output_in_place(arrays):
    layer = moekern.Layer(*map(arrays.put, cases.experts()), top_k=TOP_K)
    x, logits = cases.batch()
    expected = arrays.get(layer(arrays.put(x), logits=arrays.put(logits)))

    doubled = arrays.put(np.hstack([x, x]))
    right = doubled[:, HIDDEN:]
    assert layer(right, logits=arrays.put(logits.repeat(2, axis=0))[::2], out=right) is right
    assert same_bits(arrays.get(doubled), np.hstack([x, expected]))


def test_weights_are_used_in_place(arrays):
    gate_up, down = map(arrays.put, cases.experts()[:2])
    layer = moekern.Layer(gate_up, down, top_k=TOP_K)
    x, logits = map(arrays.put, cases.batch())
    assert arrays.get(layer(x, logits=logits)).any()
    down[:] = 0
    assert not arrays.get(layer(x, logits=logits)).astype("f").any()


def test_layer_keeps_its_arrays_alive_and_no_longer():
    parts, bias = cases.experts("fp8"), np.zeros(EXPERTS, "f")
    layer = moekern.Layer(*parts, top_k=TOP_K, bias=bias)
    references = [weakref.ref(array) for array in (*parts, bias)]
    del parts, bias
    gc.collect()
    assert all(reference() is not None for reference in references)
    del layer
    assert all(reference() is None for reference in references)


def test_layer_keeps_the_memory_of_a_parameter_that_is_given_other_data(tensors):
    torch = tensors.torch
    gate_up, down = (torch.nn.Parameter(tensors.put(part)) for part in cases.experts()[:2])
    layer = moekern.Layer(gate_up, down, top_k=TOP_K)
    storage = weakref.ref(down.untyped_storage())
    down.data = down.data.float()
    assert storage() is not None
    del layer
    assert storage() is None


@pytest.mark.parametrize("fused", [False, True])
def test_quantize_weights(arrays, fused):
    w = cases.experts()[0]
    w[0] = 0
    values, scales = map(arrays.get, moekern.quantize_weights(arrays.put(w), fused=fused))
    assert (values.dtype, scales.dtype, scales.shape) == (oracle.E4M3, "f", (EXPERTS, 4, 3))
    second = slice(128, WIDTH if fused else None)  # blocks that could be either's share a scale
    assert scales[1, 1, 2] == pytest.approx(np.abs(oracle.wide(w[1, second, 256:])).max() / 448)

    split = stage_oracle.halves if fused else lambda array: [array]
    for original, *encoded in zip(split(w), split(values), split(scales), strict=True):
        found = stage_oracle.dequantize_matrix(*encoded)
        # Half a step of three mantissa bits, or of the subnormals.
        np.testing.assert_allclose(found, oracle.wide(original), 2**-4, 2**-10 * scales.max())


def test_cpu_context_options():
    context = moekern.Context("cpu", threads=3, portable=True)
    info = context.info
    assert (context.device, info.backend, info.workers) == ("cpu", "cpu", 3)
    assert info.kernels == "portable"
    assert moekern.Layer(*cases.experts(), context=context).context is context
    assert moekern.Layer(*cases.experts()).context is moekern.Layer(*cases.experts()).context


@pytest.mark.cuda
def test_cuda_context_options(gpu):
    context = moekern.Context("cuda:0", pdl=False, max_sms=8)
    assert (context.device, context.info.backend, context.info.workers) == ("cuda:0", "cuda", 8)
    parts = [gpu.put(part) for part in cases.experts()]
    x, logits = map(gpu.put, cases.batch())
    capped = moekern.Layer(*parts, top_k=TOP_K, context=context)(x, logits=logits)
    assert same_bits(gpu.get(capped), gpu.get(moekern.Layer(*parts, TOP_K)(x, logits=logits)))
