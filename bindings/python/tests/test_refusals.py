"""Bad arguments raise moekern.Error naming the argument, and write nothing."""

import copy

import cases
import moekern
import numpy as np
import pytest
from cases import EXPERTS, HIDDEN, TOP_K
from moekern import (
    Activation,
    Bank,
    Context,
    Error,
    Layer,
    Workspace,
    align,
    combine,
    gemm,
    linear,
    route,
)
from moekern._check.oracle import same_bits
from stage_oracle import halves

X, LOGITS = cases.batch(4)
BF16, FP8 = cases.experts(), cases.experts("fp8")
IDS, WEIGHTS = np.zeros((4, 1), np.int32), np.ones((4, 1), "f")
WRAPS_TO_2 = 2**64 + 2
ONE, PAIR = np.ones(1, "f"), tuple(halves(BF16[0]))


def read_only(array):
    array.flags.writeable = False
    return array


REFUSED = {
    "top_k is 18446744073709551618": lambda: route(LOGITS, WRAPS_TO_2),
    "top_k is 2.0": lambda: route(LOGITS, 2.0),
    "top_k is 7": lambda: route(LOGITS, 7),
    "groups is 4294967298": lambda: route(LOGITS, 2, groups=2**32 + 2),
    "top_groups is 0": lambda: route(LOGITS, 2, top_groups=0),
    "score is 'tanh'": lambda: route(LOGITS, 2, "tanh"),
    "scale is 0": lambda: route(LOGITS, 2, scale=0),
    "scale is 1e-60": lambda: route(LOGITS, 2, scale=1e-60),
    "scale is 1e.60": lambda: route(LOGITS, 2, scale=1e60),
    "scale is nan": lambda: route(LOGITS, 2, scale=float("nan")),
    "logits has type list": lambda: route([[1.0, 2.0]], 1),
    "logits has dtype float64": lambda: route(LOGITS.astype("d"), 2),
    "logits has dtype >f4": lambda: route(LOGITS.astype(">f4"), 2),
    r"logits has shape \[6\]": lambda: route(LOGITS[0], 2),
    "context is 'cpu'": lambda: route(LOGITS, 2, context="cpu"),
    "num_experts is 1844": lambda: align(IDS, WRAPS_TO_2, 16),
    "block_size is -1": lambda: align(IDS, 2, -1),
    "alignment must be": lambda: gemm(X, BF16[0], IDS, 16),
    "routes is 1844": lambda: gemm(X, BF16[0], align(IDS, EXPERTS, 16), 16, routes=WRAPS_TO_2),
    "up_scale is given": lambda: gemm(X, BF16[0], align(IDS, EXPERTS, 16), 16, up_scale=FP8[2]),
    "num_experts is None": lambda: combine(X, WEIGHTS, IDS),
    "device is 'tpu'": lambda: Context("tpu"),
    "ordinal is 4294967296": lambda: Context("cuda:4294967296"),
    "threads is 4294967297": lambda: Context(threads=2**32 + 1),
    "max_sms is -1": lambda: Context(max_sms=-1),
    "bytes is -1": lambda: Workspace(-1, Context()),
    "no room": lambda: Workspace(2**62, Context()),
    "as many up as gate rows": lambda: Layer(BF16[0][:, 1:], BF16[1]),
    "gate_up_scale must be given": lambda: Layer(*FP8[:2]),
    "down_scale must be given": lambda: Layer(*BF16[:3], FP8[3]),
    r"it must be \[6, 4, 3\]": lambda: Layer(*FP8[:2], FP8[2][:, :3], FP8[3]),
    "with the other routing options": lambda: Layer(*BF16, score="sigmoid"),
    "created with top_k": lambda: Layer(*BF16)(X, logits=LOGITS),
    "either logits": lambda: Layer(*BF16)(X, ids=IDS),
    "tokens is 1844": lambda: Layer(*BF16).scratch_size(WRAPS_TO_2, 1),
    "top_k is None": lambda: Layer(*BF16).scratch_size(1),
    "workspace has type int": lambda: Layer(*BF16)(X, ids=IDS, weights=WEIGHTS, workspace=4096),
    "cannot be copied": lambda: copy.deepcopy(Layer(*BF16)),
    "renormalize is 'sum'": lambda: route(LOGITS, 2, renormalize="sum"),
    r"ties is \[\]": lambda: route(LOGITS, 2, ties=[]),
    "ids_dtype is 'int16'": lambda: route(LOGITS, 2, ids_dtype="int16"),
    "sparsemixer_epsilon is inf": lambda: route(LOGITS, 2, sparsemixer_epsilon=np.inf),
    "length of type_ranges is 0": lambda: route(LOGITS, 1, type_ranges=[]),
    r"type_ranges\[0\] is \(0, 3\)": lambda: route(LOGITS, 1, type_ranges=[(0, 3)]),
    r"type_ranges\[0\] is range\(0, 6, 2": lambda: route(LOGITS, 1, type_ranges=[range(0, 6, 2)]),
    r"type_ranges\[0\] is range\(-1": lambda: route(LOGITS, 1, type_ranges=[range(-1, 2)]),
    "replica_counts has type NoneType": lambda: route(LOGITS, 1, replica_slots=IDS),
    "load is read-only": lambda: route(LOGITS, 1, load=read_only(np.zeros(EXPERTS, "i"))),
    "masked_scores is read-only": lambda: route(LOGITS, 1, masked_scores=read_only(-LOGITS)),
    "tail is 1": lambda: align(IDS, 2, 16, tail=1),
    "length is 15; it must be from": lambda: align(IDS, 2, 16, length=15),
    "length is given with out": lambda: align(IDS, 2, 16, length=64, out=align(IDS, 2, 16)),
    "sorted_ids is read-only": lambda: align(IDS, 2, 1, out=[*map(read_only, align(IDS, 2, 1))]),
    "capacity is -1": lambda: moekern.align_batched(IDS[:, 0], -1, 16),
    "it needs quantize_output": lambda: gemm(X, BF16[0], align(IDS, 6, 16), 16, output_scale=ONE),
    "identity_experts is 0": lambda: combine(X, WEIGHTS, IDS, 1, x=X),
    "up_bias is given": lambda: linear(X, X, up_bias=ONE),
    "it needs positions": lambda: linear(X, X, scaled_columns=2),
    "dtype is 'float64'": lambda: linear(X, X, dtype="float64"),
    "activation is 'tanh'": lambda: linear(X, X, activation="tanh"),
    "limit is 0": lambda: linear(X, X, activation=Activation(limit=0)),
    "alpha is 0": lambda: linear(X, X, activation=Activation(alpha=0)),
    "w has shape .6.; it must have 2 or 3": lambda: moekern.repack(LOGITS[0]),
    "down is None": lambda: Layer(BF16[0]),
    "beside a Bank": lambda: Layer(Bank(*BF16), BF16[1]),
    "layout is 'down_first'": lambda: Layer(Bank(*BF16, layout="down_first")),
    "a tuple must be the gate": lambda: Layer(Bank(PAIR, BF16[1], layout="up_first")),
    "gate_up_bias must be a tuple": lambda: Layer(Bank(PAIR, BF16[1], gate_up_bias=LOGITS)),
    "for interleaved rows it must be": lambda: Layer(Bank(*FP8, layout="interleaved")),
    "shape .6, 2, 1.; for interleaved": lambda: Layer(
        Bank(*FP8[:2], np.ones((EXPERTS, 2, 1), np.float32), FP8[3], layout="interleaved")
    ),
    "input_scale has type float": lambda: Layer(Bank(*FP8, input_scale=0.5)),
    "shared has type tuple": lambda: Layer(*BF16, shared=BF16),
    "top_k is None; it must be given with": lambda: Layer(*BF16, router=X),
    "neither to a Layer with a router": lambda: Layer(*BF16, top_k=1)(X),
    "quantization is 'rows'": lambda: Layer(*FP8, quantization="rows"),
    "quantization is 3": lambda: moekern.quantize(X, quantization="none"),
    "first_channel is 128": lambda: Layer(*FP8, first_channel=128),
    "first_channel is given beside": lambda: Layer(Bank(*FP8), first_channel=16),
    "first_col is -16": lambda: gemm(X, BF16[0], align(IDS, 6, 16), 16, first_col=-16),
    "dtype is given with quantize_output": lambda: gemm(
        X, BF16[0], align(IDS, 6, 16), 16, quantize_output=True, dtype="float16"
    ),
    "w has dtype float8": lambda: moekern.quantize_weights(FP8[0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(Error, match=message):
        REFUSED[message]()


def test_an_unknown_keyword_is_not_taken_for_a_routing_option():
    with pytest.raises(TypeError, match="'activation'"):
        Layer(*BF16, activation="gelu")


def test_the_librarys_status_and_message_come_through():
    with pytest.raises(Error, match="groups") as refusal:
        route(LOGITS, 1, groups=4)
    assert refusal.value.status == moekern.Status.INVALID_ARGUMENT
    with pytest.raises(Error) as refusal:
        Context("cuda:1000")
    assert refusal.value.status == moekern.Status.UNAVAILABLE


@pytest.mark.parametrize(
    "logits",
    [
        np.broadcast_to(np.float32(1), LOGITS.shape),
        np.broadcast_to(LOGITS[0], LOGITS.shape),
        LOGITS[::-1],
        LOGITS[:, ::-1],
        np.asfortranarray(LOGITS),
        np.zeros(4, [("row", "f", EXPERTS), ("tag", "u1")])["row"],
    ],
    ids=["scalar", "row", "rows reversed", "columns reversed", "transposed", "odd bytes"],
)
def test_numpy_views_that_the_library_cannot_describe(logits):
    with pytest.raises(Error, match=r"logits.*stride"):
        route(logits, 2)


def test_the_stride_of_a_single_row_does_not_matter():
    assert same_bits(route(LOGITS[::-1][:1], 2)[0], route(LOGITS[-1:], 2)[0])


def test_torch_tensors_that_the_library_cannot_describe(tensors):
    logits = tensors.put(LOGITS)
    for view in (logits[0, 0].expand(4, EXPERTS), logits[0].expand(4, EXPERTS), logits.T):
        with pytest.raises(Error, match=r"logits.*stride"):
            route(view, 2)
    with pytest.raises(Error, match="logits is on meta"):
        route(logits.to("meta"), 2)
    with pytest.raises(Error, match="logits is sparse"):
        route(logits.cpu().to_sparse(), 2)


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls some of these prototypes
def test_dense_looking_tensors_are_refused_after_plain_ones_have_run(tensors):
    logits, torch = tensors.put(LOGITS), tensors.torch
    route(logits, 2)
    unfit = [logits.to_sparse_csr(), torch.nested.nested_tensor([logits[0]]), logits._neg_view()]
    for tensor in (*unfit, logits.cpu().to_mkldnn()):
        with pytest.raises(Error, match="keys is sparse, nested or lazily negated"):
            route(logits, 2, "given", keys=tensor)
    for tensor, rule in ((logits[0], "shape"), (logits[None], "shape"), (logits.double(), "dtype")):
        with pytest.raises(Error, match=f"keys has {rule}"):
            route(logits, 2, "given", keys=tensor)
    with pytest.raises(Error, match="keys is on meta"):
        route(logits, 2, "given", keys=logits.to("meta"))


def test_outputs_that_must_not_be_written():
    layer = Layer(*BF16, top_k=TOP_K)
    out = read_only(np.zeros_like(X))
    with pytest.raises(Error, match="out is read-only"):
        layer(X, logits=LOGITS, out=out)
    assert not out.any()
    assert layer(out, logits=LOGITS).shape == X.shape  # as an input it is fine

    torch = pytest.importorskip("torch")
    out = torch.zeros(X.shape, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(Error, match="out requires a gradient"):
        layer(X, logits=LOGITS, out=out)


def test_a_refusal_writes_nothing_and_leaves_the_layer_usable(arrays):
    layer = Layer(*map(arrays.put, BF16), top_k=TOP_K)
    x, logits, out = map(arrays.put, (X, LOGITS, np.zeros_like(X)))
    with pytest.raises(Error, match="logits"):
        layer(x, logits=logits[:3], out=out)
    with pytest.raises(Error, match="input"):
        layer(x[:, : HIDDEN - 16], logits=logits, out=out)
    with pytest.raises(Error, match="scratch"):
        layer(x, logits=logits, out=out, workspace=Workspace(0, layer.context))
    assert not arrays.get(out).any()
    assert arrays.get(layer(x, logits=logits, out=out)).any()


@pytest.mark.cuda
def test_mixed_devices(gpu):
    layer = Layer(*map(gpu.put, BF16), top_k=TOP_K)
    with pytest.raises(Error, match="logits is on cpu; it must be on cuda:0"):
        layer(gpu.put(X), logits=LOGITS)
    with pytest.raises(Error, match="down is on cuda:0; it must be on cpu"):
        Layer(BF16[0], gpu.put(BF16[1]))
    with pytest.raises(Error, match="logits is on cuda:0; it must be on cpu"):
        route(gpu.put(LOGITS), 2, context=Context("cpu"))
