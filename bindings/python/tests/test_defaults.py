"""A call that leaves something out gives the right answer, or is refused."""

import cases
import moekern
import numpy as np
import pytest
from cases import EXPERTS, HIDDEN, TOP_K, normal
from moekern._check import oracle
from moekern._check.oracle import F16, same_bits, wide


@pytest.mark.parametrize("width", range(16, 400, 16))
def test_a_gate_up_that_is_quantised_as_one_matrix_is_read_rightly_or_refused(width):
    rows = np.exp(normal((2, 2 * width, 1), 4, 0.7, "f"))  # so that no two blocks share a scale
    gate_up = normal((2, 2 * width, 256), 1, 1 / 16, "f") * rows
    values, scales = moekern.quantize_weights(gate_up)
    plain = wide(values) * scales.repeat(128, 1).repeat(128, 2)[:, : 2 * width]
    assert np.linalg.norm(plain - gate_up) < 0.03 * np.linalg.norm(gate_up)
    down, down_scale = moekern.quantize_weights(normal((2, 256, width), 2, width**-0.5))
    try:
        layer = moekern.Layer(values, down, scales, down_scale, top_k=1, quantization="none")
    except moekern.Error as error:
        assert "fused=True" in str(error) and 0 < width % 128 <= 64
        return
    exact_down = wide(down) * down_scale.repeat(128, 1).repeat(128, 2)[:, :, :width]
    exact = moekern.Layer(plain.astype("f"), exact_down.astype("f"), top_k=1)
    x, logits = normal((16, 256), 3), normal((16, 2), 5, dtype="f")
    expected = exact(x.astype("f"), logits=logits)
    assert np.linalg.norm(wide(layer(x, logits=logits)) - expected) < 0.01 * np.linalg.norm(
        expected
    )


def test_groups_need_top_groups():
    _, logits = cases.batch(4)
    with pytest.raises(moekern.Error, match=r"top_groups is None.*of the 2 groups"):
        moekern.route(logits, TOP_K, groups=2)
    with pytest.raises(moekern.Error, match="top_groups is None"):
        moekern.Layer(*cases.experts(), top_k=TOP_K, groups=2)


def test_a_router_that_reads_something_else_needs_its_input():
    router, (x, logits) = normal((EXPERTS, HIDDEN), 7), cases.batch(4)
    layer = moekern.Layer(*cases.experts(), top_k=TOP_K, router=router, needs_router_input=True)
    with pytest.raises(moekern.Error, match="router_input is None"):
        layer(x)
    plain = moekern.Layer(*cases.experts(), top_k=TOP_K, router=router)
    assert same_bits(layer(x, router_input=-x), plain(x, router_input=-x))
    assert same_bits(layer(x, logits=logits), plain(x, logits=logits))


def test_in_f16_a_route_may_pass_the_range_before_it_is_weighed(arrays):
    gate_up, down = np.zeros((1, 32, 16), F16), np.zeros((1, 16, 16), F16)
    gate_up[0, [0, 16], 0], down[0, 5, 0] = [100, 10], 100
    layer = moekern.Layer(arrays.put(gate_up), arrays.put(down))
    x, ids, weights = np.ones((1, 16), F16), np.zeros((1, 1), "i"), np.full((1, 1), 0.1, "f")
    y = layer(arrays.put(x), ids=arrays.put(ids), weights=arrays.put(weights))
    assert arrays.get(y)[0, 5] == 10000


@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_stages_leave_zeros_for_routes_without_an_expert(arrays, encoding):
    parts = list(map(arrays.put, cases.experts(encoding)))
    x, logits = cases.batch(9)
    weights, ids = moekern.route(logits, TOP_K)
    ids[::2, 1] = -1
    x, ids, weights = map(arrays.put, (x, ids, weights))
    cases.run_stages(x, parts, ids * 0, weights)  # leaves other rows in the allocator's memory
    staged = cases.run_stages(x, parts, ids, weights)
    assert same_bits(arrays.get(moekern.combine(staged.rows, weights)), arrays.get(staged.y))
    assert not wide(arrays.get(staged.hidden))[1].any()


def test_gemm_writes_into_a_given_result_and_leaves_its_other_rows():
    x, down = normal((2, cases.WIDTH), 1), cases.experts()[1]
    alignment = moekern.align(np.array([[3], [-1]], "i"), EXPERTS, 4)
    out = np.full((2, HIDDEN), 7, oracle.BF16)
    assert moekern.gemm(x, down, alignment, 4, out=out) is out
    assert same_bits(out[0], moekern.gemm(x, down, alignment, 4)[0]) and (out[1] == 7).all()
