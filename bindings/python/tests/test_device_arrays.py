"""Arrays in the library's own memory."""

import cases
import four_bit
import moekern
import numpy as np
import pytest
from cases import TOP_K
from moekern._check.oracle import same_bits


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def context(request):
    return moekern.Context(request.param)


@pytest.mark.parametrize(
    "index", [..., 1, np.s_[:, 1::2], np.s_[None, -1, :, 3], (1, 2, 3), np.s_[:0]]
)
def test_views_hold_what_numpys_do(context, index):
    host = cases.normal((3, 4, 5), 1)
    assert same_bits(context.upload(host)[index].numpy(), np.asarray(host[index]))
    assert same_bits(context.upload(host.T).swapaxes(0, 2)[index].numpy(), np.asarray(host[index]))


@pytest.mark.parametrize("encoding", ["bf16", "fp8"])
def test_layer_and_stages_give_the_bits_of_other_arrays(tensors, encoding):
    upload = moekern.Context(tensors.device).upload
    parts, (x, logits) = cases.experts(encoding), cases.batch()
    layer = moekern.Layer(*map(tensors.put, parts), top_k=TOP_K)
    expected = tensors.get(layer(tensors.put(x), logits=tensors.put(logits)))
    parts = [part if part is None else upload(part) for part in parts]
    y = moekern.Layer(*parts, top_k=TOP_K)(upload(x), logits=upload(logits))
    weights, ids = moekern.route(upload(logits), TOP_K)
    assert same_bits(y.numpy(), expected)
    assert same_bits(cases.run_stages(upload(x), parts, ids, weights).y.numpy(), expected)


def test_a_part_can_be_overwritten(context):
    array = context.upload(np.zeros((2, 3), "i"))
    array[1] = np.arange(3, dtype="i")
    array[0, 1:] = array[1, ::2]
    assert np.asarray(array).tolist() == [[0, 0, 2], [0, 1, 2]]


@pytest.mark.parametrize("encoding", ["mxfp4", "int4"])
def test_pack_finds_their_sides(context, encoding):
    stored, exact = four_bit.make(encoding, (2, 32, 64), 1)
    arrays = {name: context.upload(a) for name, a in stored.items() if isinstance(a, np.ndarray)}
    assert moekern.pack(**stored | arrays).shape == exact.shape


def pack_awq_rows(array):
    stored, _ = four_bit.make("awq", (1, 32, 64), 1)
    upload = moekern.Context().upload
    arrays = {name: upload(stored.pop(name)) for name in ("values", "scales", "zero_points")}
    moekern.pack(**arrays, **stored, rows=slice(16))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda a: a[::-1], "an integer or a forward slice"),
        (lambda a: a[[0, 1]], "an integer or a forward slice"),
        (lambda a: a.__setitem__(0, np.zeros((4, 4), "d")), r"float64 \[4, 4\]; they must fit"),
        (lambda a: a.__setitem__(0, np.zeros(3, "f")), r"float32 \[3\]; they must fit"),
        (lambda a: a.__setitem__(np.s_[:, 0], np.zeros((2, 4), "f")), "one unbroken run"),
        (lambda a: a[:, 1:].reshape(-1), "must be dense"),
        (lambda a: moekern.Context().upload([1.0]), "array has type list"),
        (lambda a: moekern.Context().upload(np.zeros(1, object)), "has dtype object"),
        (moekern.quantize_weights, "w is in a DeviceArray"),
        (pack_awq_rows, "values is in a DeviceArray"),
    ],
)
def test_refused(act, message):
    with pytest.raises(moekern.Error, match=message):
        act(moekern.Context().upload(np.zeros((2, 4, 4), "f")))
