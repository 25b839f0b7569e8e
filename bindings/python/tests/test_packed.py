"""Four-bit and lossless weights reach the library as checkpoints store them."""

import copy
import gc
import weakref

import cases
import four_bit
import moekern
import numpy as np
import pytest
from array_kinds import put_all
from cases import EXPERTS, HIDDEN, TOP_K, WIDTH
from moekern import Bank, Error, Layer, Packed, pack
from moekern._check import oracle
from moekern._check.matrices import ENCODINGS
from moekern._check.oracle import BF16, F16, same_bits

SMALL = (3, 64, 160)


def packed(arrays, stored, **options):
    return pack(**put_all(arrays, stored | options))


def weights_of(arrays, matrix, half=BF16):
    """What the kernels take the weights for: their products with the identity."""
    experts, outputs, inputs = (1, *matrix.shape)[-3:]
    ids = np.tile(np.arange(experts, dtype="i"), (inputs, 1))
    alignment = moekern.align(arrays.put(ids), experts, 16)
    identity = arrays.put(np.eye(inputs, dtype=half))
    rows = moekern.gemm(identity, matrix, alignment, 16, routes_per_row=experts)
    return arrays.get(rows).reshape(inputs, experts, outputs).transpose(1, 2, 0)


def holds(arrays, matrix, exact, half=BF16):
    found = weights_of(arrays, matrix, half)
    return found.dtype == half and np.array_equal(found, exact.astype(half))


def one_expert(stored, expert):
    return {k: v[expert, ...] if isinstance(v, np.ndarray) else v for k, v in stored.items()}


@pytest.mark.parametrize("half", [BF16, F16])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_weight_is_read_right(arrays, encoding, half):
    stored, exact = four_bit.make(encoding, SMALL, 1, half)
    matrix = packed(arrays, stored)
    assert (matrix.shape, matrix.encoding) == (SMALL, encoding)
    assert exact.size / 2 < matrix.nbytes < exact.size
    assert holds(arrays, matrix, exact, half)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rows_pick_outputs(arrays, encoding):
    stored, exact = four_bit.make(encoding, SMALL, 2)
    for rows in np.s_[:32, 32:, ::2, 1::2, 3:19, 13:61:3, -16:]:
        assert holds(arrays, packed(arrays, stored, rows=rows), exact[:, rows]), rows


@pytest.mark.parametrize("encoding", ["nvfp4", "awq"])
def test_experts_packed_apart_are_stacked(arrays, encoding):
    stored, exact = four_bit.make(encoding, SMALL, 3)
    last, rest = (packed(arrays, one_expert(stored, which)) for which in (2, slice(2)))
    assert last.shape == SMALL[1:]
    assert holds(arrays, last, exact[2:])
    assert holds(arrays, Packed.stack([last, rest]), exact[[2, 0, 1]])


def test_mxfp4_blocks_and_byte_scales_as_gpt_oss_stores_them(arrays):
    stored, exact = four_bit.make("mxfp4", SMALL, 4)
    stored.update(values=stored["values"].reshape(3, 64, 5, 16), scales=stored["scales"].view("B"))
    assert holds(arrays, packed(arrays, stored, rows=np.s_[1::2]), exact[:, 1::2])
    assert holds(arrays, packed(arrays, one_expert(stored, 1)), exact[1:2])
    shard = (arrays.put(stored[name])[:, :, 2:] for name in ("values", "scales"))
    assert holds(arrays, pack(*shard, "mxfp4"), exact[:, :, 64:])


def test_torchs_own_four_bit_dtype(tensors):
    stored, exact = four_bit.make("mxfp4", SMALL, 5)
    values = tensors.put(stored["values"]).view(tensors.torch.float4_e2m1fn_x2)
    matrix = pack(values, tensors.put(stored["scales"]), "mxfp4", rows=np.s_[::2])
    assert holds(tensors, matrix, exact[:, ::2])


def test_unsigned_words_and_no_zero_points(arrays):
    stored, _ = four_bit.make("awq", SMALL, 6)
    eights = np.full_like(stored["zero_points"], 0x88888888, np.uint32)
    explicit = packed(arrays, stored, zero_points=eights, rows=np.s_[::2])
    unsigned = stored["values"].view(np.uint32)
    implied = packed(arrays, stored, values=unsigned, zero_points=None, rows=np.s_[::2])
    assert same_bits(weights_of(arrays, implied), weights_of(arrays, explicit))


def test_a_shard_starts_within_its_group(arrays):
    stored, exact = four_bit.make("gptq", SMALL, 7)
    shard = packed(arrays, stored, values=stored["values"][:, 4:], first_col=32)
    assert holds(arrays, shard, exact[:, :, 32:])


def test_global_scales_may_be_a_column_and_are_copied(arrays):
    stored, exact = four_bit.make("nvfp4", SMALL, 8)
    both = arrays.put(np.stack([np.ones(3, "f"), stored.pop("global_scales")], 1))
    matrix = pack(**put_all(arrays, stored), global_scales=both[:, 1])
    both[:] = 0
    assert holds(arrays, matrix, exact)


@pytest.mark.parametrize(("encoding", "half"), [("mxfp4", BF16), ("nvfp4", BF16), ("awq", F16)])
def test_layer_gives_the_bits_of_the_dequantised_weights(arrays, encoding, half):
    first, exact_first = four_bit.make(encoding, (EXPERTS, 2 * WIDTH, HIDDEN), 9, half)
    second, exact_second = four_bit.make(encoding, (EXPERTS, HIDDEN, WIDTH), 10, half)
    x, logits = cases.batch()
    bias = arrays.put(cases.normal((EXPERTS, 2 * WIDTH), 11, dtype=half))

    def run(bank):
        return arrays.get(Layer(bank, top_k=TOP_K)(arrays.put(x.astype(half)), logits=routes))

    routes = arrays.put(logits)
    gate_up = tuple(packed(arrays, first, rows=np.s_[start::2]) for start in (0, 1))
    y = run(Bank(gate_up, packed(arrays, second), gate_up_bias=(bias[:, ::2], bias[:, 1::2])))
    plain = (arrays.put(exact.astype(half)) for exact in (exact_first, exact_second))
    assert same_bits(y, run(Bank(*plain, layout="interleaved", gate_up_bias=bias)))


def test_down_may_be_packed_alone(arrays):
    first = arrays.put(cases.normal((EXPERTS, 2 * WIDTH, HIDDEN), 9, 0.1, dtype=BF16))
    second, exact = four_bit.make("mxfp4", (EXPERTS, HIDDEN, WIDTH), 10, BF16)
    x, logits = cases.batch()
    x, logits = arrays.put(x.astype(BF16)), arrays.put(logits)
    mixed = Layer(first, packed(arrays, second), top_k=TOP_K)
    plain = Layer(first, arrays.put(exact.astype(BF16)), top_k=TOP_K)
    assert same_bits(arrays.get(mixed(x, logits=logits)), arrays.get(plain(x, logits=logits)))
    x, logits = cases.batch(257)  # more than the decode kernel takes
    x, logits = arrays.put(x.astype(BF16)), arrays.put(logits)
    assert "gemm(plain: gate_up), gemm(dequantize: down)" in mixed.plan(x, logits=logits)
    with pytest.raises(TypeError, match="'logit'"):
        mixed.plan(x, logit=logits)


def test_one_ungated_expert_leaves_e_out(arrays):
    up, down = four_bit.make("nvfp4", (1, 32, 48), 12), four_bit.make("nvfp4", (1, 48, 32), 13)
    matrices = (packed(arrays, one_expert(stored, 0)) for stored, _ in (up, down))
    x, bias = cases.normal((5, 48), 14), cases.normal(48, 15, 0.1)
    layer = Layer(Bank(*matrices, layout="ungated", down_bias=arrays.put(bias)), top_k=1)
    y = layer(arrays.put(x), logits=arrays.put(np.zeros((5, 1), "f")))
    exact = oracle.silu(oracle.wide(x) @ up[1][0].T) @ down[1][0].T + oracle.wide(bias)
    assert oracle.error(arrays.get(y), exact) < oracle.BATCH_BOUND["bf16"]


def pruned(shape, seed):
    """bf16 weights, of whose last expert half are zero."""
    weights = cases.normal(shape, seed, 0.05, dtype=BF16)
    weights[-1][np.random.default_rng(seed).random(shape[1:]) < 0.5] = 0
    return weights


def test_lossless_weights_take_what_the_neediest_expert_does(arrays):
    weights = pruned((3, 64, 192), 18)
    ordinary, whole = (pack(arrays.put(w), encoding="lossless") for w in (weights[:2], weights))
    assert (whole.shape, whole.encoding) == (weights.shape, "lossless")
    assert 0.75 < ordinary.nbytes / weights[:2].nbytes < 0.78
    assert 1 < whole.nbytes / weights.nbytes < 1.02
    assert holds(arrays, whole, weights)


def test_lossless_rows_are_picked_and_unlike_sizes_stacked(arrays):
    weights = pruned(SMALL, 19)
    for rows in np.s_[32:, 1::2, 13:61:3]:
        parts = (pack(arrays.put(weights[e]), encoding="lossless", rows=rows) for e in (0, 2, 1))
        assert holds(arrays, Packed.stack(list(parts)), weights[[0, 2, 1], rows]), rows


def test_a_lossless_layer_gives_the_plain_ones_bits(arrays):
    first, second = pruned((EXPERTS, 2 * WIDTH, HIDDEN), 20), pruned((EXPERTS, HIDDEN, WIDTH), 21)
    second[0, :4, 5] = np.inf, -np.inf, np.nan, 1e-40
    first, second, x, logits = map(arrays.put, (first, second, *cases.batch()))
    gate_up = tuple(pack(first, encoding="lossless", rows=r) for r in np.s_[:WIDTH, WIDTH:])
    lossless = Layer(gate_up, pack(second, encoding="lossless"), top_k=TOP_K)
    y = arrays.get(Layer(first, second, top_k=TOP_K)(x, logits=logits))
    assert 0.9 < np.isfinite(y).mean() < 1
    assert same_bits(arrays.get(lossless(x, logits=logits)), y)


def test_layer_keeps_what_is_packed_alive_but_not_its_source():
    stored, _ = four_bit.make("nvfp4", (2, 32, 32), 16)
    matrix = pack(**stored)
    layer = Layer((matrix, matrix), matrix)
    sources = [weakref.ref(stored[name]) for name in ("values", "scales", "global_scales")]
    kept = weakref.ref(matrix._data)
    del stored, matrix
    gc.collect()
    assert kept() is not None
    assert all(source() is None for source in sources)
    del layer
    assert kept() is None


MX, NV, AWQ = (four_bit.make(name, (2, 32, 32), 17)[0] for name in ("mxfp4", "nvfp4", "awq"))
BF16_ONES = np.ones((16, 16), BF16)
REFUSED = {
    "encoding is 'fp4'": lambda: pack(**MX | {"encoding": "fp4"}),
    "encoding is None": lambda: pack(BF16_ONES),
    r"values.dtype is 3 \(f16\), but must be bf16": lambda: pack(
        BF16_ONES.astype(F16), encoding="lossless"
    ),
    "scales is given": lambda: pack(BF16_ONES, BF16_ONES, "lossless"),
    "scales has type NoneType": lambda: pack(**MX | {"scales": None}),
    "values has shape .32, 16.; it must have 3": lambda: pack(**MX | {"values": MX["values"][0]}),
    "scales.*dtype": lambda: pack(**NV | {"scales": MX["scales"]}),
    "zero_points": lambda: pack(**MX, zero_points=AWQ["zero_points"]),
    "group_size is -1": lambda: pack(**AWQ | {"group_size": -1}),
    "first_col is -32": lambda: pack(**AWQ, first_col=-32),
    r"global_scales has shape \[1\]": lambda: pack(**NV | {"global_scales": np.ones(1, "f")}),
    "global_scales has dtype float16": lambda: pack(**NV | {"global_scales": np.ones(2, F16)}),
    "global_scales is given": lambda: pack(**MX, global_scales=NV["global_scales"]),
    "rows is 16": lambda: pack(**MX, rows=16),
    "rows is slice.None, 8, None., of 32": lambda: pack(**MX, rows=np.s_[:8]),
    "rows is slice.None, None, -1": lambda: pack(**MX, rows=np.s_[::-1]),
    "rows is slice.32, 64": lambda: pack(**MX, rows=np.s_[32:64]),
    "values has 32 outputs": lambda: pack(**MX | {"scales": MX["scales"][:, :16]}, rows=np.s_[:16]),
    "values has dtype float32": lambda: pack(
        **AWQ | {"values": AWQ["values"].view("f")}, rows=np.s_[::2]
    ),
    r"parts is \[\]": lambda: Packed.stack([]),
    r"parts\[1\] has type dict": lambda: Packed.stack([pack(**MX), MX]),
    r"parts\[1\] has encoding nvfp4": lambda: Packed.stack([pack(**MX), pack(**NV)]),
    r"parts\[1\] has first_col 32": lambda: Packed.stack([pack(**AWQ), pack(**AWQ, first_col=32)]),
    "cannot be copied or pickled": lambda: copy.deepcopy(pack(**MX)),
    "gate_up is one Packed": lambda: Layer(pack(**MX), pack(**MX)),
    "down_scale must be given to pack": lambda: Layer(
        (pack(**MX),) * 2, pack(**MX), None, MX["scales"]
    ),
    "shard starts must be given to pack": lambda: Layer(
        (pack(**AWQ),) * 2, pack(**AWQ), first_channel=32
    ),
    "go through pack": lambda: Layer(MX["values"], MX["values"], None, MX["scales"]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(Error, match=message):
        REFUSED[message]()


@pytest.mark.cuda
def test_replays_read_no_weights_before_they_land():
    """Memory must be the limit, and down's bias keeps other warps busy as gate/up ends."""
    torch = pytest.importorskip("torch")
    experts, side, tokens = 128, 2880, 8
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    gate, up, down = (pack(normal(experts, side, side) / 54, encoding="lossless") for _ in range(3))
    layer = Layer(Bank((gate, up), down, down_bias=normal(experts, side)), top_k=4)
    batches = list(zip(normal(16, tokens, side), normal(16, tokens, experts), strict=True))
    first = torch.stack([layer(x, logits=logits) for x, logits in batches])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        again = torch.stack([layer(x, logits=logits) for x, logits in batches])
    for _ in range(100):
        graph.replay()
        assert torch.equal(again, first)
