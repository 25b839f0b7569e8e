"""Trained weights and real activations, checked by stage against the float64 oracle."""

import functools
import os

import cases
import moekern
import pytest
import record_granite
import stage_oracle
from array_kinds import TorchArrays
from moekern._check import oracle
from moekern._check.oracle import wide

record_once = functools.cache(record_granite.record)


@pytest.fixture
def recording(request):
    if path := os.environ.get("MOEKERN_RECORDING"):
        recorded = pytest.importorskip("safetensors.torch").load_file(path)
    elif request.node.get_closest_marker("cuda"):
        pytest.skip("set MOEKERN_RECORDING to a file from record_granite.py")
    else:
        recorded = record_once(*request.getfixturevalue("granite"))
    return {name: TorchArrays("cpu").get(tensor) for name, tensor in recorded.items()}


@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
@pytest.mark.parametrize(
    "tensors",
    [pytest.param("cpu", marks=pytest.mark.model), pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
def test_trained_layer_by_stage(tensors, recording, encoding):
    x, ids, weights = recording["x"], recording["ids"], recording["weights"]
    parts = cases.encode(recording["gate_up"], recording["down"], encoding)
    gate, up, down = stage_oracle.dequantize_layer(*parts)
    routed = ids < len(down)
    routes, tokens = routed.ravel(), routed.any(axis=1)
    assert tokens.sum() >= 200 and not routes.all()

    placed = [tensors.put(part) for part in parts]
    routing = {"ids": tensors.put(ids), "weights": tensors.put(weights)}
    y = tensors.get(moekern.Layer(*placed)(tensors.put(x), **routing))
    stages = cases.run_stages(tensors.put(x), placed, **routing)
    hidden, rows = tensors.get(stages.hidden), tensors.get(stages.rows)
    hidden[~routes] = 0  # no expert wrote these

    exact = oracle.layer(x, gate, up, down, ids, weights)
    overall, worst_row = oracle.error(y, exact), oracle.error(y[tokens], exact[tokens], 1).max()
    print(f"\n{tensors.device}, {encoding}: trained error {overall:.3%}, worst row {worst_row:.3%}")

    # Each stage is judged on the operands that the back end itself gave it.
    if encoding == "fp8":
        quantized = tensors.get(stages.x), tensors.get(stages.x_scale)
        assert stage_oracle.quantization_excess(*quantized, wide(x)) <= 1
        activations = stage_oracle.activations(
            stage_oracle.dequantize_rows(*quantized), gate, up, ids
        )
        scales = tensors.get(stages.hidden_scale)
        scales[~routes] = 0
        assert (
            stage_oracle.quantization_excess(hidden[routes], scales[routes], activations[routes])
            <= 1
        )
        hidden = stage_oracle.dequantize_rows(hidden, scales)
    else:
        activations = stage_oracle.activations(wide(x), gate, up, ids)
        assert oracle.error(hidden[routes], activations[routes], 1).max() < oracle.GEMM_BOUND
    products = stage_oracle.products(wide(hidden), down, ids)
    assert oracle.error(rows[routes], products[routes], 1).max() < oracle.GEMM_BOUND
    assert oracle.same_bits(y, tensors.get(stages.y))

    assert not wide(y[~tokens]).any()
    assert overall < oracle.BATCH_BOUND[encoding]
    assert worst_row < oracle.ROW_BOUND[encoding]
