"""Whole models on moekern under PEFT, accelerate and FSDP, against their eager experts."""

import gc

import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
from experts_modules import eagerly, error  # noqa: E402
from moekern.transformers import install, layer_from_block  # noqa: E402
from small_models import small_model, small_tokens  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402

KINDS = pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
TOKENS = small_tokens()[:1, :12]


def model_of(kind):
    return small_model(kind, "eager", head_dim=16)


@torch.no_grad()
def check(model, run=None):
    found = []
    for implementation in ("eager", "moekern"):
        model.set_experts_implementation(implementation)
        found.append((run or model)(TOKENS).logits)
    assert 0 < error(found[1], found[0]) < oracle.F32_BOUND
    return found[1]


def with_adapters(kind):
    peft = pytest.importorskip("peft")

    def config():
        names = ["experts.gate_up_proj", "experts.down_proj"]
        return peft.LoraConfig(target_modules=[], target_parameters=names, init_lora_weights=False)

    model = peft.get_peft_model(model_of(kind), config(), "first")
    model.add_adapter("second", config())
    assert install(model) == 2
    return model.eval()


@KINDS
def test_lora_adapters(kind):
    model = with_adapters(kind)
    seen = [check(model)]
    model.set_adapter("second")
    seen.append(check(model))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.mul_(2)
    seen.append(check(model))
    with model.disable_adapter():
        seen.append(check(model))
    assert all(error(seen[a], seen[b]) > 0.01 for a in range(4) for b in range(a))
    assert error(check(model.merge_and_unload()), seen[2]) < oracle.F32_BOUND


@pytest.mark.filterwarnings("ignore")
def test_lora_adapters_compiled():
    model = with_adapters("mixtral")
    torch.compiler.reset()
    experts = model.base_model.model.model.layers[0].mlp.experts
    inputs = torch.randn(3, 64), torch.tensor([[0], [1], [5]]), torch.ones(3, 1)
    with torch.no_grad():
        for adapter in ("first", "second"):
            model.set_adapter(adapter)
            assert torch.equal(torch.compile(experts, backend="eager")(*inputs), experts(*inputs))


def test_an_adapter_gets_the_gradients_of_eager_experts():
    model = with_adapters("mixtral").train()
    trained = [each for each in model.parameters() if each.requires_grad]
    found = torch.autograd.grad(model(TOKENS).logits.square().sum(), trained)
    with eagerly(model):
        exact = torch.autograd.grad(model(TOKENS).logits.square().sum(), trained)
    assert found and all(
        error(a.flatten()[None], b.flatten()[None]) < 1e-4
        for a, b in zip(found, exact, strict=True)
    )


def test_blocks_with_adapters_are_refused():
    block = with_adapters("mixtral").base_model.model.model.layers[0].mlp
    with pytest.raises(moekern.Error, match="has a ParamWrapper as experts"):
        layer_from_block(block)


@KINDS
@pytest.mark.parametrize("way", ["device_map", "disk_offload"])
def test_offloaded_experts_run_and_are_freed(kind, way, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = model_of(kind)
    if way == "disk_offload":
        accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    else:
        model.save_pretrained(tmp_path)
        places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
        places |= {"lm_head": "cpu", "model.layers": "disk"}
        model = type(model).from_pretrained(
            tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
        )
    assert install(model) == 2
    storages = []

    def note(module, *inputs):
        storages.append(StorageWeakRef(module.down_proj.untyped_storage()))
        return type(module).forward(module, *inputs)

    for layer in model.model.layers:
        assert layer.mlp.experts.down_proj.is_meta
        layer.mlp.experts._old_forward = note.__get__(layer.mlp.experts)
    check(model)
    gc.collect()
    assert [storage.expired() for storage in storages] == [True] * 4


def test_a_block_that_accelerate_only_places_is_served():
    hooks = pytest.importorskip("accelerate.hooks")
    block, x = model_of("mixtral").model.layers[0].mlp, torch.randn(1, 5, 64)
    hooks.attach_align_device_hook(block, execution_device="cpu")
    assert error(layer_from_block(block)(x[0]), block(x)[0]) < oracle.F32_BOUND


@pytest.fixture
def mesh():
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@KINDS
def test_fsdp(kind, mesh):
    from torch.distributed.fsdp import fully_shard

    model = model_of(kind)
    experts = model.model.layers[0].mlp.experts
    units = [experts, *model.model.layers, model]
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    assert install(model) == 2
    before = check(model)
    for unit in units:
        unit.reshard()
    with torch.no_grad():
        experts.down_proj.neg_()
    assert error(check(model), before) > 0.01


def test_a_dtensor_is_refused(mesh):
    from torch.distributed.tensor import distribute_tensor

    model = model_of("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = torch.nn.Parameter(distribute_tensor(experts.down_proj, mesh))
    install(model)
    with pytest.raises(moekern.Error, match="down_proj of type DTensor"):
        model(TOKENS)


def test_a_state_dict_stays_the_models():
    model = model_of("gpt_oss")
    state = model.state_dict()
    install(model)
    before = check(model)
    state["model.layers.0.mlp.experts.down_proj"].neg_()
    assert error(check(model), before) > 0.01
    assert safetensors.torch.load(safetensors.torch.save(model.state_dict())).keys() == state.keys()
