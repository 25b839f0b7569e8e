"""`load_layer` on what transformers saves, against the block that was saved."""

import json
from types import SimpleNamespace

import moekern
import pytest
import record_granite
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import checkpoints  # noqa: E402
import families  # noqa: E402
from checkpoints import BLOCK, LAYER, one_thread  # noqa: E402, F401
from moekern.bench.model import block as bench_block  # noqa: E402
from moekern.bench.model.own_block import OwnBlock  # noqa: E402
from moekern.bench.model.source import Source  # noqa: E402
from moekern.checkpoint import load_layer  # noqa: E402
from moekern.transformers import layer_from_block  # noqa: E402
from safetensors.torch import load_file  # noqa: E402


@pytest.fixture(scope="module", params=families.FAMILIES)
def saved(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("checkpoint")
    model, block = checkpoints.model_of(name)
    model.save_pretrained(folder, max_shard_size="1MB")
    inputs = {"x": families.rounded(torch.randn(families.TOKENS, families.HIDDEN))}
    y = families._forward(name, block, inputs["x"], inputs).reshape(families.TOKENS, -1)
    return SimpleNamespace(name=name, folder=folder, inputs=inputs, y=y.double().numpy())


def test_whole_layer(saved):
    y = load_layer(saved.folder, LAYER)(**saved.inputs)
    assert oracle.error(y.numpy(), saved.y) < oracle.F32_BOUND


def test_the_benchmark_has_the_reference_and_transformers_block(saved):
    given = {"model": str(saved.folder)} | dict.fromkeys(("layer", "revision", "family", "dtype"))
    source = Source(SimpleNamespace(**given), moekern.Context(threads=1))
    found = source.find()
    block = bench_block.Block(source, found.layer, [3], working_set=1)
    routed = block.routed(3)
    for call in block.calls(block.layers, routed.batches):
        call()
    places, exact = block.exact(routed)
    y = torch.cat([batch.out for batch in routed.batches])[places]
    assert found.layer == LAYER and oracle.error(y.numpy(), exact.numpy()) < oracle.F32_BOUND
    if "router_input" not in saved.inputs:
        said = OwnBlock(block, found, source.config_path).description
        assert "16 of 16 tokens agree with the reference, with a median error of 0.00%" in said


@pytest.mark.parametrize("saved", ["Gemma-4", "Nemotron-H-latent"], indirect=True)
def test_a_router_that_does_not_read_x_needs_its_input(saved):
    with pytest.raises(moekern.Error, match="router_input is None"):
        load_layer(saved.folder, LAYER)(saved.inputs["x"])


def test_shards_sum_to_the_whole(saved):
    parts = [
        load_layer(saved.folder, LAYER, expert_parallel=(e, 2), tensor_parallel=(t, 2))(
            **saved.inputs
        )
        for e in range(2)
        for t in range(2)
    ]
    assert all(part.any() for part in parts)
    assert oracle.error(sum(parts).numpy(), saved.y) < oracle.F32_BOUND


def test_exchanged_shards_have_the_bits_of_the_whole(saved):
    y = checkpoints.exchanged(saved.folder, LAYER, saved.inputs)
    assert torch.equal(y, load_layer(saved.folder, LAYER)(**saved.inputs))


@pytest.mark.parametrize("name", ["Mixtral", "Granite-MoE", "Nemotron-H", "LongCat"])
def test_transformers_own_fused_names(name, tmp_path):
    model, block = checkpoints.model_of(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    x = checkpoints.tokens().float()
    assert torch.equal(load_layer(tmp_path, LAYER)(x), layer_from_block(block)(x))


@pytest.mark.parametrize("name", ["gpt-oss", "ERNIE-4.5"])
def test_bfloat16(name, tensors, tmp_path):
    model, block = checkpoints.model_of(name)
    model.bfloat16().save_pretrained(tmp_path)
    x = checkpoints.tokens().to(tensors.device)
    expected = layer_from_block(block.to(tensors.device))(x)
    assert torch.equal(load_layer(tmp_path, LAYER, device=tensors.device)(x), expected)


def test_dense_layer_is_refused(tmp_path):
    checkpoints.model_of("Nemotron-H")[0].save_pretrained(tmp_path)
    with pytest.raises(moekern.Error, match=r"layers\.0 has no experts' tensors; it is dense"):
        load_layer(tmp_path, 0)


def resaved(folder, name, tensors=lambda _: {}, **keys):
    """A family's checkpoint with other keys, and with what `tensors` makes of its tensors."""
    checkpoints.model_of(name)[0].save_pretrained(folder, save_original_format=False)
    stored = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    return checkpoints.write(folder / "changed", config | keys, stored | tensors(stored))


TABLE = f"{BLOCK}gate.tid2eid"
ROUTER_BIAS = torch.ones(families.EXPERTS + families.IDENTITY_EXPERTS)
CONTRADICTED = {
    "no tensor .*gate.tid2eid": ("DeepSeek-V4", {"mlp_layer_types": None, "num_hash_layers": 2}),
    "no tensor .*e_score": ("DeepSeek-V4-table", {"mlp_layer_types": None, "num_hash_layers": 1}),
    "tid2eid holds 48; by config.json there are 48 experts": (
        "DeepSeek-V4-table",
        {"tensors": lambda stored: {TABLE: torch.full_like(stored[TABLE], families.EXPERTS)}},
    ),
    "a tensor .*router.classifier.bias": (
        "LongCat",
        {"tensors": lambda _: {f"{BLOCK}router.classifier.bias": ROUTER_BIAS}},
    ),
}


@pytest.mark.parametrize("message", CONTRADICTED)
def test_routers_that_contradict_their_config_are_refused(message, tmp_path):
    name, changes = CONTRADICTED[message]
    with pytest.raises(moekern.Error, match=message):
        load_layer(resaved(tmp_path, name, **changes), LAYER)


@pytest.mark.model
def test_granite_by_its_hub_name(granite, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    block = granite[0].model.layers[record_granite.LAYER].block_sparse_moe
    x = checkpoints.tokens(block.input_size)
    y = load_layer(record_granite.MODEL, record_granite.LAYER)(x)
    exact = block(x.float()[None])[0].double().numpy()
    assert oracle.error(y.float().numpy(), exact) < oracle.BATCH_BOUND["bf16"]
