"""Weights are packed, quantised and moved in the memory that a layer already reads."""

import cases
import four_bit
import moekern
import numpy as np
import pytest
from array_kinds import put_all
from cases import EXPERTS, TOP_K
from moekern import Error, Layer, pack, quantize_weights
from moekern._check.matrices import ENCODINGS
from moekern._check.oracle import BF16, same_bits

SHAPE = (EXPERTS, 64, 64)  # square, so that one matrix serves as gate, up and down
PACKED = [*ENCODINGS, "lossless"]


def stored(encoding, seed, experts=slice(None)):
    if encoding == "lossless":
        arrays = {"values": cases.normal(SHAPE, seed, 0.1), "encoding": encoding}
    else:
        arrays = four_bit.make(encoding, SHAPE, seed)[0]
    return {k: v[experts] if isinstance(v, np.ndarray) else v for k, v in arrays.items()}


def roomy(arrays, like, experts=EXPERTS):
    """Memory of the caller's own, in which any weights of that format fit."""
    width = 2 * like.data.shape[1] if like.encoding == "lossless" else like.data.shape[1]
    scales = None if like.global_scales is None else arrays.put(np.zeros(experts, "f"))
    return like.with_data(arrays.put(np.zeros((experts, width), "B")), scales)


def runner(arrays, matrix):
    layer = Layer((matrix, matrix), matrix, top_k=TOP_K)
    x, logits = arrays.put(cases.normal((9, 64), 5)), arrays.put(cases.batch(9)[1])
    return lambda: layer(x, logits=logits)


def result_of(arrays, weights):
    return arrays.get(runner(arrays, pack(**put_all(arrays, weights)))())


@pytest.mark.parametrize("encoding", PACKED)
def test_a_layer_runs_what_is_packed_into_its_memory(arrays, encoding):
    matrix = roomy(arrays, pack(**put_all(arrays, stored(encoding, 1, slice(1)))))
    run = runner(arrays, matrix)
    assert pack(**put_all(arrays, stored(encoding, 1)), out=matrix) is matrix
    first = arrays.get(run())
    assert same_bits(first, result_of(arrays, stored(encoding, 1)))
    for part in np.s_[:1, 1:4, 4:]:
        pack(**put_all(arrays, stored(encoding, 2, part)), out=matrix[part])
    assert same_bits(arrays.get(run()), result_of(arrays, stored(encoding, 2)))
    assert not same_bits(arrays.get(run()), first)


@pytest.mark.parametrize("encoding", PACKED)
def test_experts_move_as_rows(arrays, encoding):
    order = [3, 3, 0, 5, 1, 2]
    matrix = pack(**put_all(arrays, stored(encoding, 3)))
    run = runner(arrays, matrix)
    for rows in (matrix.data, matrix.global_scales):
        if rows is not None:
            rows[...] = rows[order]
    assert same_bits(arrays.get(run()), result_of(arrays, stored(encoding, 3, order)))


def test_a_layer_runs_what_is_quantised_into_its_memory(arrays):
    parts = list(map(arrays.put, cases.experts("fp8")))
    layer, (x, logits) = Layer(*parts, top_k=TOP_K), map(arrays.put, cases.batch())
    gate_up, down = (w[::-1].copy() for w in cases.experts()[:2])
    values, scales = quantize_weights(arrays.put(gate_up), fused=True, out=(parts[0], parts[2]))
    assert values is parts[0] and scales is parts[2]
    quantize_weights(arrays.put(down), out=(parts[1], parts[3]))
    # On the same device, since torch's GPU division rounds otherwise than NumPy's.
    first, second = (
        quantize_weights(arrays.put(gate_up), fused=True),
        quantize_weights(arrays.put(down)),
    )
    fresh = Layer(first[0], second[0], first[1], second[1], top_k=TOP_K)
    assert same_bits(arrays.get(layer(x, logits=logits)), arrays.get(fresh(x, logits=logits)))


def test_device_arrays_are_packed_in_place():
    context = moekern.Context(threads=1)

    def packed(seed, **options):
        arrays = stored("nvfp4", seed)
        arrays |= {k: context.upload(v) for k, v in arrays.items() if isinstance(v, np.ndarray)}
        return pack(**arrays, **options, context=context)

    found, expected = packed(2, out=packed(1)[:]), packed(2)
    assert same_bits(found.data.numpy(), expected.data.numpy())
    assert same_bits(found.global_scales.numpy(), expected.global_scales.numpy())


@pytest.mark.cuda
@pytest.mark.parametrize("encoding", ["nvfp4", "awq", "lossless"])
def test_weights_change_under_a_graph(gpu, encoding):
    matrix = roomy(gpu, pack(**put_all(gpu, stored(encoding, 1))))
    run, graph = runner(gpu, matrix), gpu.torch.cuda.CUDAGraph()
    with gpu.torch.cuda.graph(graph):
        y = run()
    for seed in (1, 2):
        pack(**put_all(gpu, stored(encoding, seed)), out=matrix)
        graph.replay()
        assert same_bits(gpu.get(y), result_of(gpu, stored(encoding, seed)))


def read_only(array):
    array.flags.writeable = False
    return array


NV, PRUNED = stored("nvfp4", 2), cases.normal(SHAPE, 2) * (cases.normal(SHAPE, 3) > 0).astype(BF16)
UNFIT = {
    "out has type ndarray": ("nvfp4", lambda out: pack(**NV, out=out.data)),
    "out has encoding mxfp4; these weights have nvfp4": ("mxfp4", lambda out: pack(**NV, out=out)),
    "out has outputs 64": ("nvfp4", lambda out: pack(**NV, rows=np.s_[::2], out=out)),
    "out has 2 experts; it must have 6": ("nvfp4", lambda out: pack(**NV, out=out[:2])),
    "out has has_global_scales True": (
        "nvfp4",
        lambda out: pack(**NV | {"global_scales": None}, out=out),
    ),
    "out.global_scales is read-only": (
        "nvfp4",
        lambda out: pack(**NV, out=out.with_data(out.data, read_only(out.global_scales[:]))),
    ),
    "out is read-only": (
        "nvfp4",
        lambda out: pack(**NV, out=out.with_data(read_only(out.data[:]), out.global_scales)),
    ),
    "bytes; these weights need": ("lossless", lambda out: pack(PRUNED, None, "lossless", out=out)),
    "its rows must have": ("mxfp4", lambda out: out.with_data(out.data[:, 16:])),
    "the dtype of data": ("mxfp4", lambda out: out.with_data(out.data.view("i"))),
    "global_scales is given": ("mxfp4", lambda out: out.with_data(out.data, NV["global_scales"])),
    "global_scales has type NoneType": ("nvfp4", lambda out: out.with_data(out.data)),
    r"global_scales has shape \[6\]; it must be \[2\]": (
        "nvfp4",
        lambda out: out.with_data(out.data[:2], out.global_scales),
    ),
    "the index is 0": ("mxfp4", lambda out: out[0]),
}


@pytest.mark.parametrize("message", UNFIT)
def test_an_unfit_packed_is_refused_and_left_as_it_was(message):
    encoding, attempt = UNFIT[message]
    out, before = (pack(**stored(encoding, 1)) for _ in range(2))
    before.data[...] = out.data  # with the bytes that nothing reads
    with pytest.raises(Error, match=message):
        attempt(out)
    assert np.array_equal(out.data, before.data)
    assert np.array_equal(out.global_scales, before.global_scales)


UNFIT_PAIRS = {
    "it must be a pair": lambda values, scales: values,
    r"out\[0\] has shape \[2, 64, 64\]": lambda values, scales: (values[:2], scales),
    r"the dtype of out\[0\]": lambda values, scales: (values.view("B"), scales),
    r"out\[1\] has shape \[6, 2, 1\]": lambda values, scales: (values, np.ones((6, 2, 1), "f")),
    r"out\[1\] is read-only": lambda values, scales: (values, read_only(scales)),
    r"out\[1\] has type Tensor": lambda values, scales: (
        values,
        pytest.importorskip("torch").from_numpy(scales),
    ),
}


@pytest.mark.parametrize("message", UNFIT_PAIRS)
def test_an_unfit_pair_is_refused_and_left_as_it_was(message):
    out, before = (quantize_weights(cases.normal(SHAPE, 1)) for _ in range(2))
    with pytest.raises(Error, match=message):
        quantize_weights(cases.normal(SHAPE, 2), out=UNFIT_PAIRS[message](*out))
    assert all(map(same_bits, out, before))
