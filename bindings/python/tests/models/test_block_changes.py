"""A layer from `layer_from_block` follows its block, or refuses it, whenever that changes."""

import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import families  # noqa: E402
from experts_modules import error  # noqa: E402
from moekern.transformers import layer_from_block  # noqa: E402
from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn.utils import parametrize, prune  # noqa: E402

NARROW = {"intermediate_size": 32, "moe_intermediate_size": 32}
SMALLER = {
    "ERNIE-4.5-VL": {"moe_intermediate_size": [32, 48]},
    "LongCat": {"expert_ffn_hidden_size": 32},
}


def block_of(name, **changes):
    torch.manual_seed(0)
    return families.randomize(families.FAMILIES[name](**NARROW | SMALLER.get(name, {}) | changes))


def tokens(count=7, seed=1):
    return torch.randn(count, families.HIDDEN, generator=torch.Generator().manual_seed(seed))


def check(layer, block):
    y = block(tokens()[None])
    found = layer(tokens())
    assert error(found, (y[0] if isinstance(y, tuple) else y).view_as(found)) < oracle.F32_BOUND
    return found


def every_tensor(change):
    def apply(block):
        for tensor in (*block.parameters(), *block.buffers()):
            change(tensor)

    return apply


CHANGES = {
    "through data": every_tensor(lambda each: each.data.copy_(each.flip(-1))),
    "other data": every_tensor(lambda each: setattr(each, "data", each.flip(-1))),
    "other tensors": lambda block: block.load_state_dict(
        {name: each.flip(-1) for name, each in block.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("name", ["Qwen2-MoE", "DeepSeek-V3", "Llama-4", "gpt-oss", "ERNIE-4.5-VL"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_tensors_are_followed(name, change):
    block = block_of(name)
    with torch.inference_mode():
        layer = layer_from_block(block)
    before = check(layer, block)
    CHANGES[change](block)
    assert error(check(layer, block), before) > 0.1


def test_a_bias_in_16_bits_is_followed():
    block = block_of("MiniMax-M2")
    block.e_score_correction_bias = block.e_score_correction_bias.bfloat16()
    layer = layer_from_block(block)
    before = check(layer, block)
    block.e_score_correction_bias.data.neg_()
    assert error(check(layer, block), before) > 0.1


@pytest.mark.parametrize(
    ("name", "path", "attribute", "value"),
    [
        ("Qwen3-MoE", "gate", "top_k", 1),
        ("Qwen3-MoE", "gate", "norm_topk_prob", False),
        ("Llama-4", "router", "top_k", 3),
        ("GLM-4.5", "gate", "routed_scaling_factor", 9.0),
        ("GLM-4.5", "experts", "act_fn", nn.ReLU()),
        ("GLM-4.5", "shared_experts", "act_fn", nn.ReLU()),
        ("DeepSeek-V4", "gate", "score_fn", nn.Sigmoid()),
        ("gpt-oss", "experts", "limit", 1.0),
    ],
)
def test_changed_figures_are_followed(name, path, attribute, value):
    block = block_of(name)
    layer = layer_from_block(block)
    before = check(layer, block)
    setattr(block.get_submodule(path), attribute, value)
    assert error(check(layer, block), before) > 0.01


@pytest.mark.parametrize("name", ["GLM-4.5", "gpt-oss"])
def test_a_moved_and_cast_block_is_followed_and_its_memory_freed(tensors, name):
    block = block_of(name)
    layer = layer_from_block(block)
    check(layer, block)
    storages = [StorageWeakRef(each.untyped_storage()) for each in block.parameters()]
    block.to(tensors.device, torch.bfloat16)
    assert all(storage.expired() for storage in storages)
    x = tokens().to(tensors.device, torch.bfloat16)
    assert torch.equal(layer(x), layer_from_block(block)(x))


@pytest.mark.parametrize("name", ["Llama-4", "gpt-oss"])
@pytest.mark.parametrize("count", [1, 2, 40])
def test_transposed_experts_are_left_alone_and_keep_the_layers_bits(tensors, name, count):
    block = block_of(name).to(tensors.device, torch.bfloat16)
    x = tokens(count).to(tensors.device, torch.bfloat16)
    before = [(each.data_ptr(), each.stride()) for each in block.parameters()]
    layer = layer_from_block(block)
    found = layer(x)
    assert before == [(each.data_ptr(), each.stride()) for each in block.parameters()]
    workspace = moekern.Workspace(layer.scratch_size(count), layer.context)
    assert torch.equal(layer(x, workspace=workspace), found)
    for weight in (block.experts.gate_up_proj, block.experts.down_proj):
        weight.data = weight.data.mT.contiguous().mT
    assert torch.equal(layer(x), found)


def put(path, name, value):
    return lambda block: setattr(block.get_submodule(path), name, value)


def negate(*arguments):
    return -arguments[-1]


ONES = nn.Parameter(torch.ones(1))
REFUSED = {
    "Block has a parameter, buffer or child norm": put("", "norm", nn.RMSNorm(8)),
    "gate has a parameter, buffer or child bias": put("gate", "bias", ONES),
    "shared_expert_gate has a parameter, .* bias": put("shared_expert_gate", "bias", ONES),
    "Experts has a parameter, buffer or child gain": put("experts", "gain", ONES),
    "gate has use_sigmoid True": put("gate", "use_sigmoid", True),
    "a Sequential as up_proj": put("shared_expert", "up_proj", nn.Sequential()),
    "a Tanh as gate": put("", "gate", nn.Tanh()),
    "Block has a forward hook": lambda block: block.register_forward_hook(negate),
    "experts has a forward hook": lambda block: block.experts.register_forward_hook(negate),
    "act_fn has a forward hook": lambda b: b.shared_expert.act_fn.register_forward_hook(negate),
    "gate has a replaced or offloading forward": put("gate", "forward", negate),
    "a derived down_proj": lambda block: prune.identity(block.experts, "down_proj"),
    "a Parametrized.* as gate": lambda block: parametrize.register_parametrization(
        block.gate, "weight", nn.Tanh()
    ),
    "on the meta device": lambda block: block.to("meta"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_parts_that_would_be_left_out_are_refused(message):
    block = block_of("Qwen2-MoE")
    layer = layer_from_block(block)
    check(layer, block)
    REFUSED[message](block)
    for attempt in (lambda: layer(tokens()), lambda: layer_from_block(block)):
        with pytest.raises(moekern.Error, match=message):
            attempt()


def test_a_patched_class_is_refused(monkeypatch):
    block = block_of("Mixtral")
    layer = layer_from_block(block)
    monkeypatch.setattr(type(block.gate), "forward", negate)
    with pytest.raises(moekern.Error, match="gate has a patched class"):
        layer(tokens())


def test_another_class_of_the_same_name_is_refused():
    with pytest.raises(moekern.Error, match=r"block is a \w+\.DeepseekV3MoE; it must be one of"):
        layer_from_block(type("DeepseekV3MoE", (nn.Module,), {})())


def test_training_mode_is_refused_where_it_adds_noise():
    block = block_of("Mixtral").train()
    check(layer_from_block(block), block)
    for noisy in (block_of("Mixtral", router_jitter_noise=0.1), block_of("Phi-MoE")):
        with pytest.raises(moekern.Error, match="jitter_noise in training mode; call eval"):
            layer_from_block(noisy.train())


@pytest.mark.parametrize(("name", "width"), [("Gemma-4", 128), ("Nemotron-H-latent", 64)])
def test_a_router_that_does_not_read_x_needs_its_input(name, width):
    with pytest.raises(moekern.Error, match="router_input is None"):
        layer_from_block(block_of(name))(torch.ones(1, width))


def test_the_layer_may_become_the_blocks_forward():
    block = block_of("Mixtral")
    layer = layer_from_block(block)
    expected = check(layer, block)
    block.forward = lambda x: layer(x[0])[None]
    assert torch.equal(block(tokens()[None])[0], expected)
    other = block_of("Mixtral")
    other.forward = negate
    with pytest.raises(moekern.Error, match="a replaced or offloading forward"):
        layer_from_block(other)


def test_transformers_own_recording_hooks_are_no_obstacle():
    from small_models import small_model, small_tokens

    model = small_model("mixtral", "eager", hidden_size=families.HIDDEN)
    model(small_tokens()[:1, :4], output_router_logits=True)
    block = model.model.layers[0].mlp
    assert block.gate._forward_hooks
    check(layer_from_block(block), block)


def test_options_are_kept_alive():
    bias = torch.zeros(families.EXPERTS)
    storage = StorageWeakRef(bias.untyped_storage())
    layer = layer_from_block(block_of("Mixtral"), bias=bias)
    bias.data = torch.ones(1)
    assert not storage.expired()
    del layer
    assert storage.expired()


def test_the_cpu_follows_torchs_thread_count(monkeypatch):
    block = block_of("Mixtral")
    layer, fixed = (
        layer_from_block(block),
        layer_from_block(block, context=moekern.Context("cpu", 3)),
    )
    workspace = moekern.Workspace(layer.scratch_size(7), layer.context)
    expected = check(layer, block)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert torch.equal(layer(tokens()), expected)
    assert layer._state.layer.context.info.workers == 5
    assert torch.equal(layer(tokens(), workspace=workspace), expected)
    assert (layer.context.info.workers, fixed.context.info.workers) == (5, 3)


@pytest.mark.parametrize("name", ["GLM-4.5", "gpt-oss"])
def test_a_compiled_call_follows_the_block(name):
    block = block_of(name)
    layer = layer_from_block(block)
    torch.compiler.reset()
    run = torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager")
    before = check(run, block)
    CHANGES["other data"](block)
    assert error(check(run, block), before) > 0.1


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["GLM-4.5", "ERNIE-4.5-VL", "gpt-oss", "Llama-4"])
@pytest.mark.parametrize("count", [2, 40])
def test_a_cuda_graph_sees_later_writes_and_keeps_its_weights(name, count):
    block = block_of(name).to("cuda", torch.bfloat16)
    layer, x = layer_from_block(block), tokens(count).to("cuda", torch.bfloat16)
    before, graph = layer(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    CHANGES["through data"](block)
    expected = layer(x)
    storages = [StorageWeakRef(each.untyped_storage()) for each in block.parameters()]
    block.cpu()
    assert not any(storage.expired() for storage in storages)
    graph.replay()
    assert torch.equal(y, expected)
    assert not torch.equal(y, before)
