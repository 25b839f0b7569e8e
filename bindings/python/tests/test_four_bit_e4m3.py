"""Four-bit weights that are packed for e4m3 activations."""

from dataclasses import replace

import cases
import four_bit
import moekern
import numpy as np
import pytest
import stage_oracle
from array_kinds import put_all
from moekern import Bank, Error, Layer, Packed, pack
from moekern.__main__ import main
from moekern._check import oracle
from moekern._check.matrices import ENCODINGS
from moekern._check.oracle import BF16, E4M3, F16, same_bits

FOR_E4M3 = [name for name in ENCODINGS if name != "nvfp4"]
EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 320, 576  # both end half-way through 128 columns
SMALL = (3, 64, 160)


def packed(arrays, stored, **options):
    return pack(**put_all(arrays, stored | {"input_dtype": "float8_e4m3fn"} | options))


def make_bank(arrays, encoding, group=128, half=BF16, context=None):
    """A Bank, and its exact gate, up and down."""
    sides = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    made = [
        four_bit.make(encoding, (EXPERTS, *s), n, half, group, E4M3) for n, s in enumerate(sides)
    ]
    gate, up, down = (packed(arrays, stored, context=context) for stored, _ in made)
    return Bank((gate, up), down), [exact for _, exact in made]


def batch(tokens, half=BF16):
    return cases.normal((tokens, HIDDEN), 3, 1, half), cases.normal((tokens, EXPERTS), 4, 1, "f")


@pytest.fixture(params=["best", "portable"])
def context(request, tensors):
    return moekern.Context(tensors.device, portable=request.param == "portable")


@pytest.mark.parametrize("encoding", FOR_E4M3)
def test_each_weight_is_read_right(arrays, encoding):
    stored, exact = four_bit.make(encoding, SMALL, 1)
    matrix = packed(arrays, stored, input_dtype=E4M3, rows=np.s_[1::2])
    assert (matrix.input_dtype, matrix.encoding) == ("float8_e4m3fn", encoding)
    assert repr(matrix) == f"Packed({encoding}, [3, 32, 160], for float8_e4m3fn)"
    for_half = packed(arrays, stored, input_dtype=None, rows=np.s_[1::2])
    assert (for_half.input_dtype, for_half.nbytes) == (None, matrix.nbytes)

    experts, outputs, inputs = matrix.shape
    ids = np.tile(np.arange(experts, dtype="i"), (inputs, 1))
    blocks = moekern.align(arrays.put(ids), experts, 16), 16
    identity, one = arrays.put(np.eye(inputs).astype(E4M3)), arrays.put(np.ones(1, "f"))
    rows = moekern.gemm(identity, matrix, *blocks, x_scale=one, routes_per_row=experts)
    found = arrays.get(rows).reshape(inputs, experts, outputs).transpose(1, 2, 0)
    assert np.array_equal(found, exact[:, 1::2].astype(BF16))


@pytest.mark.parametrize(
    ("encoding", "group", "scales"),
    [("mxfp4", 32, BF16), ("int4", 128, BF16), ("awq", 128, F16), ("gptq", 32, F16)],
)
def test_each_stage_keeps_to_fp8s_bounds(tensors, context, encoding, group, scales):
    bank, (gate, up, down) = make_bank(tensors, encoding, group, scales, context)
    x, logits = map(tensors.put, batch(150))
    weights, ids = moekern.route(logits, TOP_K, context=context)
    blocks = moekern.align(ids, EXPERTS, 16, context=context), 16
    quantized, x_scale = moekern.quantize(x, context=context)
    fused = {"up": bank.gate_up[1], "routes_per_row": TOP_K, "quantize_output": True}
    hidden, hidden_scale = moekern.gemm(
        quantized, bank.gate_up[0], *blocks, x_scale=x_scale, **fused, context=context
    )
    rows = moekern.gemm(hidden, bank.down, *blocks, x_scale=hidden_scale, context=context)
    y = tensors.get(moekern.combine(rows, weights, context=context))
    assert same_bits(y, tensors.get(Layer(bank, top_k=TOP_K, context=context)(x, logits=logits)))

    ids, activated = tensors.get(ids), (tensors.get(hidden), tensors.get(hidden_scale))
    operand = stage_oracle.dequantize_rows(tensors.get(quantized), tensors.get(x_scale))
    exact = stage_oracle.activations(operand, gate, up, ids)
    assert stage_oracle.quantization_excess(*activated, exact) <= 1
    exact = stage_oracle.products(stage_oracle.dequantize_rows(*activated), down, ids)
    assert oracle.error(tensors.get(rows), exact, axis=1).max() <= oracle.GEMM_BOUND


@pytest.mark.parametrize("quantization", ["groups", "tokens"])
@pytest.mark.parametrize(("encoding", "half"), [("mxfp4", BF16), ("int4", BF16), ("awq", F16)])
def test_the_layer_is_within_fp8s_bounds_in_any_batch(
    tensors, context, encoding, half, quantization
):
    bank, matrices = make_bank(tensors, encoding, half=half, context=context)
    layer = Layer(replace(bank, quantization=quantization), top_k=TOP_K, context=context)
    x, logits = batch(600 if tensors.device == "cuda" else 70, half)

    def run(tokens):
        return tensors.get(layer(tensors.put(x[tokens]), logits=tensors.put(logits[tokens])))

    y, exact = run(slice(None)), oracle.layer(x, *matrices, *oracle.route(logits, TOP_K))
    assert oracle.BATCH_BOUND["bf16"] < oracle.error(y, exact) <= oracle.BATCH_BOUND["fp8"]
    assert oracle.error(y, exact, axis=1).max() <= oracle.ROW_BOUND["fp8"]
    for count in (1, 2, 8, 17, 33, 65, 130, 260, 520):
        assert same_bits(run(slice(-count, None)), y[-count:]), count


def test_a_static_scale_quantises_as_the_stage_does(tensors):
    bank, _ = make_bank(tensors, "mxfp4")
    scale = tensors.put(np.array([1 / 32], "f"))
    layer = Layer(replace(bank, input_scale=scale), top_k=TOP_K)
    x, logits = map(tensors.put, batch(20))
    y = tensors.get(layer(x, logits=logits))
    assert same_bits(y, tensors.get(layer(moekern.quantize(x, scale)[0], logits=logits)))
    assert not same_bits(y, tensors.get(Layer(bank, top_k=TOP_K)(x, logits=logits)))


def test_views_and_stacks_keep_what_they_are_packed_for(arrays):
    stored, _ = four_bit.make("awq", SMALL, 2)
    matrix, for_half = packed(arrays, stored), packed(arrays, stored, input_dtype=None)
    assert Packed.stack([matrix[1:], matrix[:1]]).input_dtype == "float8_e4m3fn"
    with pytest.raises(Error, match=r"parts\[1\] has input_dtype None"):
        Packed.stack([matrix, for_half])
    with pytest.raises(Error, match="out has input_dtype None; these weights have float8_e4m3fn"):
        packed(arrays, stored, out=for_half)


def test_contradictions_are_refused(arrays):
    stored, _ = four_bit.make("mxfp4", (2, 32, 32), 3)
    matrix, for_half = packed(arrays, stored), packed(arrays, stored, input_dtype=None)
    with pytest.raises(Error, match="input_dtype is 'fp8'; it must be float8_e4m3fn"):
        packed(arrays, stored, input_dtype="fp8")
    with pytest.raises(Error, match="NVFP4 only with half activations") as caught:
        packed(arrays, four_bit.make("nvfp4", SMALL, 4)[0])
    assert caught.value.status == moekern.Status.UNSUPPORTED
    with pytest.raises(Error, match="up is packed for e4m3"):
        Layer((matrix, matrix), for_half, quantization="none")
    with pytest.raises(Error, match="must be the gate's"):
        Layer((matrix, for_half), matrix)
    with pytest.raises(Error, match="quantised only if up's is"):
        Layer((for_half, for_half), matrix)
    alignment = moekern.align(arrays.put(np.zeros((1, 1), "i")), 2, 16)
    with pytest.raises(Error, match="must be e4m3"):
        moekern.gemm(arrays.put(np.ones((1, 32), BF16)), matrix, alignment, 16)


def test_the_check_command_has_them(tensors, capsys):
    names = ["mxfp4-a8", "int4-a8", "gptq-a8"]
    assert main(["check", "--device", tensors.device, *(f"--format={name}" for name in names)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")]
    assert {(row[0], row[4]) for row in rows} == {(name, "4.7") for name in names}


@pytest.fixture
def checkpoints():
    return pytest.importorskip("checkpoint.test_checkpoint_four_bit")


@pytest.mark.parametrize("encoding", FOR_E4M3)
def test_load_layer_packs_for_them(checkpoints, tensors, tmp_path, encoding):
    config, stored, _ = checkpoints.quantized(encoding)

    def output(**options):
        y = checkpoints.output(tmp_path, config, stored, tensors.device, **options)
        return oracle.wide(tensors.get(y))

    in_half, for_e4m3 = output(), {"input_dtype": tensors.torch.float8_e4m3fn}
    results = [
        output(**for_e4m3),
        output(**for_e4m3, quantization="tokens"),
        sum(output(**for_e4m3, tensor_parallel=(rank, 2)) for rank in range(2)),  # it cuts a group
    ]
    for y in results:
        assert oracle.BATCH_BOUND["bf16"] < oracle.error(y, in_half) <= oracle.BATCH_BOUND["fp8"]
    assert not same_bits(results[0], results[1])


def test_load_layer_keeps_down_in_16_bits_after_a_plain_up(checkpoints, tmp_path):
    config, stored, exact = checkpoints.quantized("mxfp4")
    mixed = {name: tensor for name, tensor in exact.items() if "down_proj" not in name}
    mixed |= {name: tensor for name, tensor in stored.items() if "down_proj" in name}
    y = checkpoints.output(tmp_path, config, mixed, input_dtype="float8_e4m3fn")
    assert y.equal(checkpoints.output(tmp_path, config, mixed))


@pytest.mark.parametrize(
    ("encoding", "options", "message"),
    [
        ("mxfp4", {"quantization": "none"}, "quantization is 'none'; it must quantise"),
        ("mxfp4", {"input_dtype": "int8"}, "input_dtype is 'int8'"),
        ("nvfp4", {}, "NVFP4 only with half activations"),
    ],
)
def test_load_layer_refuses_contradictions(checkpoints, tmp_path, encoding, options, message):
    config, stored, _ = checkpoints.quantized(encoding)
    with pytest.raises(Error, match=message):
        checkpoints.output(tmp_path, config, stored, **{"input_dtype": "float8_e4m3fn"} | options)
