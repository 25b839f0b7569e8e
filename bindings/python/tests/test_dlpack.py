"""Arrays that offer nothing but DLPack, exported by torch and NumPy, give the bits of our own."""

import gc
import weakref

import cases
import four_bit
import ml_dtypes
import moekern
import numpy as np
import pytest
from array_kinds import put_all
from cases import EXPERTS, HIDDEN, TOP_K
from moekern import Bank, DeviceArray, Error, Layer, _foreign, from_dlpack
from moekern._check.oracle import BF16, same_bits

ONES, SQUARE = np.ones((16, 16), "f"), np.arange(256, dtype="f").reshape(16, 16)


class Foreign:
    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


@pytest.fixture(params=[Foreign, Legacy])
def put(request, tensors):
    return lambda array: None if array is None else request.param(tensors.put(array))


def on_host(result):
    assert isinstance(result, np.ndarray | DeviceArray)
    return np.asarray(result)


DTYPES = ["f", BF16, "e", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, "i", "l", "I", "B"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_go_in_and_out_without_a_copy(tensors, dtype):
    array = np.arange(1, 61).reshape(3, 4, 5).astype("f").astype(dtype)
    source = tensors.put(array)[1:, ::2]
    for kind in (Foreign, Legacy):
        view = from_dlpack(kind(source))
        assert same_bits(on_host(view), array[1:, ::2])
        assert source.data_ptr() == (view.data_ptr() if source.is_cuda else view.ctypes.data)
    own = moekern.Context(tensors.device, threads=1).upload(array)[1:, ::2]
    taken = tensors.torch.from_dlpack(own)
    assert taken.data_ptr() == own.data_ptr() and same_bits(tensors.get(taken), array[1:, ::2])


def test_pairs_of_e2m1_are_bytes(tensors):
    array = np.arange(8, dtype="B")
    pairs = tensors.put(array).view(tensors.torch.float4_e2m1fn_x2)
    assert same_bits(on_host(from_dlpack(pairs)), array)


@pytest.mark.parametrize("tokens", [0, 9])
@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_a_layer_takes_them(tensors, put, encoding, tokens):
    parts, (x, logits) = cases.experts(encoding), cases.batch(tokens)
    own = Layer(*map(tensors.put, parts), top_k=TOP_K)
    expected = tensors.get(own(tensors.put(x), logits=tensors.put(logits)))
    layer = Layer([Bank(*map(put, parts))], top_k=TOP_K)
    gc.collect()
    assert same_bits(on_host(layer(put(x), logits=put(logits))), expected)
    scratch = moekern.Workspace.wrap(put(np.empty(layer.scratch_size(9), "B")))
    both = put(x)
    assert layer(both, logits=tensors.put(logits), out=both, workspace=scratch) is both
    assert same_bits(tensors.get(both._array), expected)
    assert layer.plan(both, logits=put(logits)) == own.plan(both._array, logits=tensors.put(logits))


def test_stages_take_them(tensors, put):
    (x, logits), down = cases.batch(), cases.experts()[1]
    hidden = cases.normal((len(x), down.shape[2]), 4)

    def run(put):
        weights, ids = moekern.route(put(logits), TOP_K, bias=put(logits[0]))
        ids = put(get(ids))
        alignment = [put(get(part)) for part in moekern.align(ids, EXPERTS, 16)]
        rows = moekern.gemm(put(hidden), put(down), alignment, 16, routes_per_row=TOP_K)
        return [
            moekern.combine(put(get(rows)), weights),
            *moekern.quantize(put(x)),
            *moekern.align_batched(put(np.arange(EXPERTS)), 8, 4),
            moekern.linear(put(x), put(x)),
            moekern.repack(put(down)),
        ]

    def get(array):
        return tensors.get(array) if tensors.torch.is_tensor(array) else on_host(array)

    for found, expected in zip(run(put), run(tensors.put), strict=True):
        assert same_bits(on_host(found), tensors.get(expected))
    load = np.arange(EXPERTS)
    assert np.array_equal(*(moekern.rebalance(a, 8, 1, 1, 2)[0] for a in (load, put(load))))


def test_weights_are_packed_from_and_into_them(tensors, put):
    stored = four_bit.make("nvfp4", (2, 32, 32), 1)[0]
    expected = moekern.pack(**put_all(tensors, stored))
    memory = put(np.zeros(expected.data.shape, "B")), put(np.zeros(2, "f"))
    foreign = {k: put(v) if isinstance(v, np.ndarray) else v for k, v in stored.items()}
    moekern.pack(**foreign, out=expected.with_data(*memory))
    for found, wanted in zip(memory, (expected.data, expected.global_scales), strict=True):
        assert same_bits(tensors.get(found._array), tensors.get(wanted))


def test_a_gpus_views_are_device_arrays(monkeypatch):
    monkeypatch.setattr(_foreign, "CPU", None)  # so that host memory is taken for a GPU's
    transposed = moekern.repack(Foreign(SQUARE))
    assert isinstance(transposed, DeviceArray) and np.array_equal(transposed.numpy(), SQUARE.T)
    fixed = Foreign(np.broadcast_to(SQUARE, SQUARE.shape))
    with pytest.raises(Error, match="out is read-only"):
        moekern.repack(ONES, out=fixed)
    with pytest.raises(Error, match="is read-only"):
        from_dlpack(fixed)[0] = ONES[0]
    with pytest.raises(Error, match="w has strides"):
        moekern.repack(Foreign(SQUARE[::-1]))


def test_an_exchange_makes_one_step_for_them():
    context, (transport,) = moekern.Context(threads=1), moekern.thread_transports(1)
    x, (weights, ids) = cases.normal((4, HIDDEN), 1, dtype="f"), moekern.route(cases.batch(4)[1], 1)
    sizes = EXPERTS, 1, HIDDEN, 4
    with moekern.Exchange(
        0, 1, *sizes, context=context, transport=transport, dtype="float32"
    ) as end:
        moekern.connect([end])
        out = moekern.Received(*(a if a is None else Foreign(a) for a in end.empty_received(x)))
        assert end.dispatch(x, ids, weights, out=out) == out
        assert same_bits(end.combine(out.x, Foreign(weights)), x * weights)
        assert np.array_equal(end.sum(Foreign(ids)), ids)


def test_memory_lives_as_long_as_its_views():
    array = np.ones(8, "f")
    kept, view = weakref.ref(array), from_dlpack(Foreign(array))[2:]
    del array
    assert kept() is not None
    del view
    assert kept() is None

    own = moekern.Context(threads=1).upload(np.ones(8, "f"))
    kept, view = weakref.ref(own._buffer), np.from_dlpack(own)
    del own
    assert kept() is not None
    del view
    assert kept() is None


class Elsewhere(Foreign):
    def __dlpack_device__(self):
        return 8, 0


class Broken(Foreign):
    def __dlpack__(self, **options):
        return "a capsule"


REFUSED = {
    "out is read-only": lambda: moekern.repack(ONES, out=Foreign(np.broadcast_to(ONES, (16, 16)))),
    "w has strides": lambda: moekern.repack(Foreign(ONES[::-1])),
    r"w has the DLPack dtype \(2, 64, 1\)": lambda: moekern.repack(Foreign(ONES.astype("d"))),
    "w is on DLPack device 8": lambda: moekern.repack(Elsewhere(ONES)),
    "w gives 'a capsule'": lambda: moekern.repack(Broken(ONES)),
    "w cannot be shared": lambda: moekern.repack(Foreign(ONES.astype(">f"))),
    "array has type list": lambda: from_dlpack([1.0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(Error, match=message):
        REFUSED[message]()


def test_a_device_array_is_not_exported_as_a_copy():
    with pytest.raises(BufferError, match="only where it lies"):
        moekern.Context(threads=1).upload(ONES).__dlpack__(copy=True)
