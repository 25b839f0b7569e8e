"""load_layer's switch for lossless weights."""

import moekern
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import record_granite  # noqa: E402
from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import _load, load_layer  # noqa: E402

HIDDEN, WIDTH = 256, 128


@pytest.fixture
def loaded(monkeypatch):
    """Loads a layer, and gives it with its matrices: gate, up and down of each bank."""

    def load(*arguments, **options):
        given = {}
        monkeypatch.setattr(_load, "Layer", lambda **kw: given.update(kw) or moekern.Layer(**kw))
        layer = load_layer(*arguments, **options)
        banks = [*given["gate_up"], *filter(None, [given.get("shared")])]
        return layer, [matrix for bank in banks for matrix in (*bank.gate_up, bank.down)]

    return load


def are_packed(matrices):
    return [isinstance(matrix, moekern.Packed) for matrix in matrices]


@pytest.mark.parametrize("shard", [{}, {"tensor_parallel": (1, 2)}, {"expert_parallel": (0, 2)}])
def test_gives_the_plain_layers_bits(loaded, tensors, tmp_path, shard):
    folder, x = write(tmp_path, *plain(WIDTH, HIDDEN)), tokens(HIDDEN).to(tensors.device)
    layer, matrices = loaded(folder, LAYER, device=tensors.device, lossless=True, **shard)
    assert are_packed(matrices) == [True] * 6
    assert torch.equal(layer(x), load_layer(folder, LAYER, device=tensors.device, **shard)(x))


def test_weights_that_do_not_compress_stay_plain_and_gate_with_up(loaded, tmp_path):
    config, stored = plain(WIDTH, HIDDEN)
    stored[f"{BLOCK}experts.2.up_proj.weight"][:, ::3] = 0
    stored[f"{BLOCK}shared_expert.down_proj.weight"][:, ::3] = 0
    folder = write(tmp_path, config, stored)
    layer, matrices = loaded(folder, LAYER, lossless=True)
    assert are_packed(matrices) == [False, False, True, True, True, False]
    assert torch.equal(layer(tokens(HIDDEN)), load_layer(folder, LAYER)(tokens(HIDDEN)))


def test_other_dtypes_must_be_converted(loaded, tmp_path):
    config, stored = plain(WIDTH, HIDDEN)
    folder = write(tmp_path, config, {name: tensor.half() for name, tensor in stored.items()})
    with pytest.raises(moekern.Error, match=r"lossless is True, but .*weight loads as float16"):
        load_layer(folder, LAYER, lossless=True)
    with pytest.raises(moekern.Error, match="lossless is 'no'"):
        load_layer(folder, LAYER, lossless="no")
    assert all(are_packed(loaded(folder, LAYER, lossless=True, dtype=torch.bfloat16)[1]))


@pytest.mark.model
@pytest.mark.parametrize("index", [0, 12])
def test_granite_takes_at_most_78_hundredths(loaded, granite, index):
    layer, matrices = loaded(record_granite.MODEL, index, lossless=True)
    whole, weights = loaded(record_granite.MODEL, index)
    assert sum(m.nbytes for m in matrices) <= 0.78 * sum(w.nbytes for w in weights)
    assert torch.equal(layer(tokens(1024)), whole(tokens(1024)))
