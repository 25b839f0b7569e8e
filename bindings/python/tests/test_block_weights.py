"""Blocks: GGUF's types against the gguf package's dequantisers, and int8 and MXFP8."""

import functools
import gc
import weakref

import moekern
import numpy as np
import pytest
from array_kinds import NumpyArrays, TorchArrays, put_all
from moekern import Blocks, Error
from moekern._blocks import ENCODINGS, GGUF_BLOCKS
from moekern._check import oracle
from moekern._check.matrices import Random, random_matrix
from moekern._check.oracle import BF16, F16, same_bits
from moekern._formats import ALL_FORMATS

gguf = pytest.importorskip("gguf")

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 3, 2, 256, 512, 21
FORMATS = [name for name, form in ALL_FORMATS.items() if form.is_blocks and not form.is_packed]
PACKABLE = [name for name in FORMATS if "-a8" not in name and name not in ("mxfp8", "gguf-q2_k")]
KERNELS = ("best", "avx512", "avx2", "portable")


@functools.cache
def weights(name, rows, columns, seed=0):
    """The arguments of Blocks, and the exact weights."""
    matrix = random_matrix(ALL_FORMATS[name], (EXPERTS, rows, columns), Random(seed))
    matrix.stored["values"].flags.writeable = False
    return matrix.stored, matrix.dequantize(slice(None), "float64")


def fused(name, down_name=None):
    return weights(name, 2 * WIDTH, HIDDEN), weights(down_name or name, HIDDEN, WIDTH, 1)


def batch(dtype=BF16):
    random = Random(2)
    return random.normal(1, (TOKENS, HIDDEN), dtype), random.normal(1, (TOKENS, EXPERTS), "f")


def exact_layer(x, logits, gate_up, down):
    return oracle.layer(x, *np.split(gate_up, 2, axis=1), down, *oracle.route(logits, TOP_K))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """On the CPU, NumPy's arrays, which stay read-only."""
    return NumpyArrays() if request.param == "cpu" else TorchArrays("cuda")


@functools.cache
def contexts(device):
    """One for each set of kernels that this device runs."""
    made = (moekern.Context(device, threads=1, kernels=kernels) for kernels in KERNELS)
    return list({context.info.kernels: context for context in made}.values())


def test_the_formats_are_the_headers_and_their_sizes_the_packages():
    assert {ALL_FORMATS[name].encoding for name in FORMATS} == ENCODINGS.keys()
    assert GGUF_BLOCKS.keys() == {n for n in moekern._abi.ENCODING_BY_NAME if "gguf" in n}
    for name, sizes in GGUF_BLOCKS.items():
        assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name[5:].upper()]] == sizes


@pytest.mark.parametrize(("dtype", "half_step"), [(BF16, 2**-8), (F16, 2**-11)])
@pytest.mark.parametrize("name", FORMATS)
def test_gemm_reads_every_weight(name, dtype, half_step, place):
    """Rows of the identity lose nothing to rounding, even in 8 bits."""
    stored, exact = weights(name, 48, WIDTH)
    x, ids = map(place.put, (np.eye(WIDTH, dtype=dtype), np.full((WIDTH, 1), EXPERTS - 1, "i")))
    blocks, alignment = Blocks(**put_all(place, stored)), moekern.align(ids, EXPERTS, 16)
    for context in contexts(place.device):
        found = place.get(moekern.gemm(x, blocks, alignment, 16, context=context))
        # One rounding, and what fp32 leaves where an offset cancels a product.
        limit = half_step * abs(exact[-1].T) + 1e-4 * abs(exact[-1]).max()
        assert (abs(oracle.wide(found) - exact[-1].T) <= limit).all(), context.info.kernels


@pytest.mark.parametrize("name", FORMATS)
def test_layer_is_within_its_bounds(name, place):
    (gate_up, exact_gate_up), (down, exact_down) = fused(name)
    precision = ALL_FORMATS[name].precision if place.device == "cpu" else "bf16"
    exact = exact_layer(*batch(), exact_gate_up, exact_down)
    x, logits = map(place.put, batch())
    both = [Blocks(**put_all(place, each)) for each in (gate_up, down)]
    for context in contexts(place.device):
        layer = moekern.Layer(*both, top_k=TOP_K, context=context)
        y = place.get(layer(x, logits=logits))
        assert oracle.error(y, exact) <= oracle.BATCH_BOUND[precision]
        assert oracle.error(y, exact, axis=1).max() <= oracle.ROW_BOUND[precision]
        assert same_bits(place.get(layer(x[5:6], logits=logits[5:6])), y[5:6])
    if precision == "int8":  # the option has reached the library
        assert oracle.error(y, exact) > oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize("dtype", [BF16, F16, np.dtype("f")])
@pytest.mark.parametrize("name", PACKABLE)
def test_a_packed_layer_is_within_its_bounds(name, dtype, place):
    (gate_up, exact_gate_up), (down, exact_down) = fused(name)
    x, logits = batch()
    exact = exact_layer(x.astype(dtype), logits, exact_gate_up, exact_down)
    x, logits = map(place.put, (x.astype(dtype), logits))
    halves = slice(WIDTH), slice(WIDTH, None)
    pair = tuple(moekern.pack(**put_all(place, gate_up), rows=rows) for rows in halves)
    down = moekern.pack(**put_all(place, down))
    assert (pair[0].shape, down.shape) == ((EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH))
    for context in contexts(place.device):
        layer = moekern.Layer(pair, down, top_k=TOP_K, context=context)
        y = place.get(layer(x, logits=logits))
        assert oracle.error(y, exact) <= oracle.BATCH_BOUND["bf16"]
        assert oracle.error(y, exact, axis=1).max() <= oracle.ROW_BOUND["bf16"]
        assert same_bits(place.get(layer(x[5:6], logits=logits[5:6])), y[5:6])


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *(("gguf-mxfp4", 4.25), ("gguf-q4_0", 4.5), ("gguf-q4_k", 5.25), ("gguf-q4_1", 5.25)),
        *(("gguf-q5_k", 6.25), ("gguf-q5_0", 6.25), ("gguf-q5_1", 6.25), ("gguf-q6_k", 7)),
        *(("gguf-q3_k", 7), ("gguf-q8_0", 8.75), ("gguf-iq4_xs", 8.75), ("int8", 8.75)),
    ],
)
def test_packed_sizes_are_those_of_the_manual(name, bits):
    stored, exact = weights(name, 48, WIDTH)
    assert 8 * moekern.pack(**stored).nbytes == bits * exact.size


def test_packed_int8_has_whole_rows_if_there_is_one_scale():
    stored, _ = weights("int8-a8", 16, HIDDEN)
    values, scales = stored["values"][0], stored["scales"][0]
    expected = moekern.pack(values, scales.repeat(2, axis=1), "int8").data
    assert (moekern.pack(values, scales, "int8").data == expected).all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gguf-q2_k", {}, "encoding is 'gguf_q2_k'"),
        ("mxfp8", {}, "encoding is 'mxfp8'"),
        ("gguf-q4_k", {"group_size": 32}, "group_size is given"),
        ("gguf-q4_k", {"first_col": 32}, "first_col is 32"),
        ("gguf-q4_0", {"input_dtype": "float8_e4m3fn"}, "input_dtype is 4"),
        ("gguf-q8_0", {"rows": slice(8)}, "rows is slice"),
    ],
)
def test_pack_refuses(name, options, message):
    with pytest.raises(Error, match=message):
        moekern.pack(**weights(name, 48, WIDTH)[0] | options)


@pytest.mark.parametrize("name", ["gguf-q4_k", "int8"])
def test_layouts_and_biases_of_a_fused_matrix(name, arrays):
    gate_up, down = (Blocks(**put_all(arrays, each[0])) for each in fused(name, "gguf-q6_k"))
    (x, logits), bias = map(arrays.put, batch()), Random(3).normal(1, (EXPERTS, 2 * WIDTH), "f")
    bias = arrays.put(bias)

    def output(*arguments, **options):
        layer = moekern.Layer(moekern.Bank(*arguments, **options), top_k=TOP_K)
        return arrays.get(layer(x, logits=logits))

    layouts = {
        "gate_first": (slice(WIDTH), slice(WIDTH, None)),
        "up_first": (slice(WIDTH, None), slice(WIDTH)),
        "interleaved": (slice(0, None, 2), slice(1, None, 2)),
    }
    for layout, rows in layouts.items():
        pair, biases = (tuple(each[:, part] for part in rows) for each in (gate_up, bias))
        expected = output(pair, down, gate_up_bias=biases)
        assert same_bits(output(gate_up, down, layout=layout, gate_up_bias=bias), expected)
    assert not same_bits(output(pair, down), expected)


def test_each_matrix_may_have_its_own_format(place):
    (gate_up, exact_gate_up), (down, exact_down) = fused("gguf-q5_k", "f16")
    (first, exact_first), (second, exact_second) = fused("int8", "gguf-q8_0")
    gate_up, first, second = (Blocks(**put_all(place, each)) for each in (gate_up, first, second))
    shared = moekern.Bank(first[1], second[1])
    layer = moekern.Layer(gate_up, place.put(down["values"]), top_k=TOP_K, shared=shared)
    x, logits = batch(F16)
    y = place.get(layer(place.put(x), logits=place.put(logits)))
    routes = np.ones((TOKENS, 1), "i"), np.ones((TOKENS, 1))
    exact = oracle.layer(x, *np.split(exact_first, 2, axis=1), exact_second, *routes)
    exact += exact_layer(x, logits, exact_gate_up, exact_down)
    assert oracle.error(y, exact) <= oracle.BATCH_BOUND["bf16"] / 4


def test_unsigned_int8_and_a_scale_for_each_channel(place):
    stored, _ = weights("int8-a8", 16, HIDDEN)
    alignment = moekern.align(place.put(np.zeros((TOKENS, 1), "i")), EXPERTS, 16)
    values, scales, x = map(
        place.put, (stored["values"].view("B") ^ 128, stored["scales"], batch()[0])
    )
    both = Blocks(values, "int8", scales, input_dtype="int8"), Blocks(**put_all(place, stored))
    found, expected = (place.get(moekern.gemm(x, each, alignment, 16)) for each in both)
    assert same_bits(found, expected) and found.any()


def test_a_layer_reads_a_mapped_file_and_keeps_it(tmp_path):
    (gate_up, _), (down, _) = fused("gguf-q4_0")
    x, logits = batch()
    expected = moekern.Layer(Blocks(**gate_up), Blocks(**down), top_k=TOP_K)(x, logits=logits)
    np.save(path := tmp_path / "down.npy", down["values"])
    mapped = np.load(path, mmap_mode="r")
    layer = moekern.Layer(Blocks(**gate_up), Blocks(mapped, "gguf_q4_0"), top_k=TOP_K)
    alive = weakref.ref(mapped.base)
    del mapped
    gc.collect()
    assert alive() is not None and same_bits(layer(x, logits=logits), expected)
    np.load(path, mmap_mode="r+")[...] = 0
    assert not layer(x, logits=logits).any()


def test_what_blocks_say_of_themselves():
    blocks = Blocks(**weights("gguf-q4_k-a8", 48, WIDTH)[0])
    assert repr(blocks[1:, ::3]) == "Blocks(gguf_q4_k, [2, 16, 512], for int8)"
    assert (blocks[0].shape, blocks.nbytes, blocks.scales) == ((48, WIDTH), 3 * 48 * 288, None)
    assert np.shares_memory(blocks[2].values, blocks.values)


BYTES, SIGNED, SCALES = np.zeros((2, 32, 288), "B"), np.zeros((2, 32, 64), "b"), np.ones((2, 32, 2))
Q4 = Blocks(BYTES, "gguf_q4_k")
REFUSALS = {
    "encoding is 'q4_k'; it must be 'int8' or": lambda: Blocks(BYTES, "q4_k"),
    "whole blocks of 210 bytes": lambda: Blocks(BYTES, "gguf_q6_k"),
    "the dtype of values .* must be uint8": lambda: Blocks(SIGNED, "gguf_q4_0"),
    "scales is given": lambda: Blocks(BYTES, "gguf_q4_0", SCALES),
    "group_size is given": lambda: Blocks(BYTES, "gguf_q4_0", group_size=32),
    "scales has type NoneType": lambda: Blocks(SIGNED, "int8"),
    "a row for each of values": lambda: Blocks(SIGNED, "int8", SCALES[:, :16]),
    "input_dtype is 'int4'": lambda: Blocks(BYTES, "gguf_q4_0", input_dtype="int4"),
    "experts or of whole rows": lambda: Q4[:, :, :144],
    r"the index is \[0\]": lambda: Q4[[0]],
    "down is a Blocks; down_scale must be given to that": lambda: moekern.Layer(
        (Q4, Q4), Q4, None, SCALES
    ),
    "must start where a block does": lambda: moekern.Layer(Q4, Q4, first_channel=16),
    "kernels is 'amx'": lambda: moekern.Context(kernels="amx"),
    "as portable is True": lambda: moekern.Context(portable=True, kernels="avx2"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message):
    with pytest.raises(Error, match=message):
        REFUSALS[message]()


def test_kernels_go_no_further_than_asked():
    names = [moekern.Context(threads=1, kernels=kernels).info.kernels for kernels in KERNELS]
    assert names[1] in ("avx512_bf16", "avx512", "avx2", "neon", "portable")
    assert names[2] in ("avx2", "neon", "portable") and names[3] == "portable"


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gguf-q4_k", "int8", "mxfp8"])
def test_a_gpu_runs_f32_tokens_as_bf16(name, gpu):
    both = [Blocks(**put_all(gpu, each[0])) for each in fused(name)]
    x, logits = map(gpu.put, batch("f"))
    for context in contexts("cuda"):
        layer = moekern.Layer(*both, top_k=TOP_K, context=context)
        rounded = layer(x.bfloat16(), logits=logits)
        assert same_bits(gpu.get(layer(x, logits=logits)), gpu.get(rounded.float()))
        plan = layer.plan(x.bfloat16(), logits=logits)
        assert layer.plan(x, logits=logits) == f"round, {plan}, widen"
