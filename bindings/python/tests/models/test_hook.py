"""Whatever is done to an experts module between calls, the hook gives eager's result or refuses."""

import os
import threading

import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from experts_modules import EXPERTS, batch, check, class_of, eagerly, error, make  # noqa: E402
from moekern.transformers import _layers  # noqa: E402
from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrize, prune  # noqa: E402
from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations import moe  # noqa: E402

KINDS = pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # the second is transposed


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, weight):
        return weight * self.factor


class Subclass(torch.Tensor):
    pass


def replaced(module, name, tensor):
    setattr(module, name, nn.Parameter(tensor, requires_grad=False))


def every_other(tensor):
    return torch.stack([tensor, -tensor], -1)[..., 1]


def hide_the_class(module):
    kind = type(module)
    module.__class__ = type("Doubled", (kind,), {"forward": lambda *a: 2 * kind.forward(*a)})


WEIGHT_CHANGES = {
    "in place": lambda m: m.down_proj.neg_(),
    "through data": lambda m: m.down_proj.data.neg_(),
    "through state_dict": lambda m: m.state_dict()["gate_up_proj"].neg_(),
    "other data": lambda m: setattr(m.down_proj, "data", -m.down_proj),
    "another parameter": lambda m: replaced(m, "down_proj", -m.down_proj),
    "other strides": lambda m: replaced(m, "down_proj", -m.down_proj.mT.contiguous().mT),
    "strided rows": lambda m: replaced(m, "gate_up_proj", every_other(m.gate_up_proj)),
    "broadcast": lambda m: replaced(m, "down_proj", m.down_proj[:1].expand_as(m.down_proj)),
    "parametrized": lambda m: parametrize.register_parametrization(m, "down_proj", Times(3)),
    "pruned": lambda m: prune.random_unstructured(m, "down_proj", 0.3),
    "a wrapping subclass": hide_the_class,
}


@KINDS
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_changed_weights_are_followed(kind, change):
    module = make(kind)
    last = check(module)
    for _ in range(1 if change in ("broadcast", "a wrapping subclass") else 2):
        WEIGHT_CHANGES[change](module)
        found = check(module)
        assert error(found, last) > 0.1
        last = found


def test_the_same_memory_with_other_strides_is_other_weights():
    module = make(intermediate_size=32)
    before = check(module)
    module.down_proj.data = module.down_proj.data.mT
    assert error(check(module), before) > 0.1


@KINDS
def test_functional_call_and_replicas(kind):
    module, other = make(kind), make(kind)
    other.down_proj.neg_()
    check(module)
    tensors = dict(other.named_parameters())
    check(other, lambda *inputs: torch.func.functional_call(module, tensors, inputs))
    replica = module._replicate_for_data_parallel()
    for name, tensor in tensors.items():
        setattr(replica, name, tensor.detach())
    check(other, replica)


def set_to(name, value):
    return lambda module: setattr(module, name, value)


def use_function(function):
    def change(module):
        del module.act_fn
        module.act_fn = function

    return change


FIGURE_CHANGES = {
    **{
        name: ("mixtral", set_to("act_fn", ACT2FN[name]))
        for name in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2")
    },
    "torch's GELU": ("mixtral", set_to("act_fn", nn.GELU("tanh"))),
    "a function": ("mixtral", use_function(functional.gelu)),
    "a lambda": ("mixtral", use_function(lambda x: x.clamp(min=0))),
    "limit": ("gpt_oss", set_to("limit", 1.5)),
    "alpha": ("gpt_oss", set_to("alpha", 0.5)),
}


@pytest.mark.parametrize("change", FIGURE_CHANGES)
def test_changed_figures_are_followed(change):
    kind, apply = FIGURE_CHANGES[change]
    module = make(kind)
    before = check(module)
    apply(module)
    assert error(check(module), before) > 0.01


def test_an_activation_with_hidden_state_is_measured_at_each_call():
    module, power = make(), [1]
    use_function(lambda x: x.relu() ** power[0])(module)
    check(module)
    power[0] = 2
    check(module)
    power[0] = 3
    with pytest.raises(moekern.Error, match="that moekern lacks"):
        module(*batch())


def with_hub_kernel(module):
    """As from_pretrained leaves it on a GPU, where the kernel takes no other tensors."""

    def forward(self, x):
        assert x.dtype == torch.float32
        return functional.silu(x)

    vars(module.act_fn).update(forward=forward.__get__(module.act_fn), _kernel_repo=object())
    return module


def test_a_kernel_from_the_hub_stands_for_its_activation():
    check(with_hub_kernel(make()))


def test_labels_are_harmless():
    module = make()
    vars(module).update(name="experts", layer_idx=3, limit=1.0, is_frozen=False, _seen=True)
    check(module.train())


REFUSED_CHANGES = {
    "the flag has_input_norm": set_to("has_input_norm", True),
    "a tensor scales": set_to("scales", torch.ones(EXPERTS)),
    "child norm": set_to("norm", nn.RMSNorm(32)),
    "child gain": lambda m: m.register_buffer("gain", torch.ones(1)),
    "child down_proj_bias": lambda m: replaced(m, "down_proj_bias", torch.ones(EXPERTS, 32)),
    "child down_proj_mask": lambda m: m.register_buffer("down_proj_mask", torch.ones(1)),
    "flags that misstate it": set_to("is_concatenated", False),
    "does not fit its flags": set_to("is_transposed", True),
    "lacks, or flags": set_to("has_bias", True),
    "child gate_up_proj": set_to("has_gate", False),
    "num_experts 5; it must be 12": set_to("num_experts", 5),
    "limit of type Tensor": set_to("limit", torch.tensor(1.0)),
    "an _apply_gate of its own": set_to("_apply_gate", lambda rows: rows.chunk(2, -1)[0]),
    "activation has a forward hook": lambda m: m.act_fn.register_forward_hook(lambda *a: -a[2]),
    "activation has a replaced": lambda m: setattr(m.act_fn, "forward", torch.tanh),
    "not a plain function": set_to("act_fn", nn.PReLU()),
    "down_proj of type Subclass": lambda m: replaced(
        m, "down_proj", m.down_proj.as_subclass(Subclass)
    ),
    "on the meta device": lambda m: m.to("meta"),
    "weights in torch.float64": lambda m: m.double(),
    "must be in torch.float32, as hidden_states is": lambda m: m.bfloat16(),
}


@pytest.mark.parametrize("message", REFUSED_CHANGES)
def test_other_changes_are_refused(message):
    module = make()
    check(module)
    REFUSED_CHANGES[message](module)
    with pytest.raises(moekern.Error, match=message):
        module(*batch())


def variant(finish):
    """A family whose eager code ends in `finish`, which no flag declares."""
    mixtral = class_of("mixtral")

    @moe.use_experts_implementation
    class NewExperts(nn.Module):
        gain = 1.0

        def __init__(self, config):
            super().__init__()
            vars(self).update(vars(mixtral(config)))

        def forward(self, *inputs):
            return finish(self, mixtral.forward.__wrapped__(self, *inputs))

    return make(NewExperts)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda _, y: 1.001 * y, "forward that moekern lacks"),
        (lambda _, y: y.clamp(max=1e4), "forward that moekern lacks"),
        (lambda m, y: m.gain * y, "a forward that uses gain"),
        (lambda m, y: getattr(m, "late", 1) * y, "a forward that uses late"),
        (lambda m, y: m.config.swiglu_alpha * y, "a forward that uses config.swiglu_alpha"),
    ],
)
def test_a_new_family_runs_only_if_its_eager_code_is_understood(finish, message):
    check(variant(lambda _, y: y))
    with pytest.raises(moekern.Error, match=message):
        variant(finish)(*batch())


def test_a_patched_class_is_looked_at_again(monkeypatch):
    module = make("gpt_oss")
    check(module)
    monkeypatch.setattr(type(module), "_apply_gate", lambda _, rows: rows[..., ::2])
    with pytest.raises(moekern.Error, match="that moekern lacks"):
        module(*batch())


def test_looking_at_a_class_draws_no_random_numbers():
    module = variant(lambda _, y: y)
    state = torch.get_rng_state()
    module(*batch())
    assert torch.equal(torch.get_rng_state(), state)


def in_bfloat16(kind, device, tokens):
    """The module, its inputs, and their exact result."""
    module = make(kind)
    with eagerly(module):
        exact = module(*batch(tokens))
    return module.to(device, torch.bfloat16), batch(tokens, device, torch.bfloat16), exact


@KINDS
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_parameters_are_left_as_they_are(tensors, kind, tokens):
    module, inputs, exact = in_bfloat16(kind, tensors.device, tokens)
    before = [(each.data_ptr(), each.stride(), each._version) for each in module.parameters()]
    assert error(module(*inputs), exact) < oracle.ROW_BOUND["bf16"]
    assert before == [(p.data_ptr(), p.stride(), p._version) for p in module.parameters()]


def test_transposed_weights_that_lie_ready_are_not_copied(monkeypatch):
    module = make("gpt_oss")
    for weight in (module.gate_up_proj, module.down_proj):
        weight.data = weight.data.mT.contiguous().mT
    monkeypatch.setattr(_layers, "copied", None)
    check(module)


@KINDS
@pytest.mark.parametrize("tokens", [0, 2, 40])
def test_ids_of_other_ranks_add_nothing(tensors, kind, tokens):
    module = make(kind).to(tensors.device, torch.bfloat16)
    x, ids, weights = batch(tokens, tensors.device, torch.bfloat16)
    alone = module(x, ids[:, :1], weights[:, :1])
    ids[:, 1] = EXPERTS
    assert torch.equal(module(x, ids, weights), alone)


@KINDS
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(tensors, kind, tokens, stored, given):
    module, _, exact = in_bfloat16(kind, tensors.device, tokens)
    with torch.autocast(tensors.device, torch.bfloat16):
        found = module.to(stored)(*batch(tokens, tensors.device, given))
    assert found.dtype == given
    assert error(found, exact) < oracle.ROW_BOUND["bf16"]


@KINDS
@pytest.mark.parametrize("gradients", [False, True])
def test_memory_that_the_model_lets_go_is_freed(tensors, kind, gradients):
    module, inputs, _ = in_bfloat16(kind, tensors.device, 4)
    module.requires_grad_(gradients)(*inputs)
    storages = [StorageWeakRef(each.untyped_storage()) for each in module.parameters()]
    module.half()
    assert all(storage.expired() for storage in storages)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_gradients_are_refused():
    module, (x, *routing) = make(), batch()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(moekern.Error, match="no gradients"):
        module(torch.autograd.forward_ad.make_dual(x, x), *routing)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_record_the_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make()
    check(module, make_fx(module)(*batch(seed=2)))
    check(module, torch.jit.trace(module, batch(seed=2)))


def test_the_cpu_follows_torchs_thread_count(monkeypatch):
    module, used = make(), []
    call = moekern.Layer.__call__

    def spy(layer, *arguments, **options):
        used.append(layer.context.info.workers)
        return call(layer, *arguments, **options)

    def threads_alive_after(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)  # torch's own pool stays
        module(*batch())
        return len(os.listdir("/proc/self/task"))

    monkeypatch.setattr(moekern.Layer, "__call__", spy)
    counts = [5, 6, 7, 8, 1, 5]
    alive = [threads_alive_after(count) for count in counts]
    assert used == counts
    assert alive[-1] <= alive[0]


def test_threads_share_a_module():
    module, results = make("gpt_oss"), []
    expected = module(*batch())

    def work():
        results.extend([torch.equal(module(*batch()), expected) for _ in range(20)])

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 60


@pytest.mark.cuda
@KINDS
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_cuda_graph_sees_later_writes(kind, tokens):
    module, inputs, _ = in_bfloat16(kind, "cuda", tokens)
    before, graph = module(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(*inputs)
    _layers._layers.clear()  # the graph must not depend on them
    module.down_proj.data.neg_()
    for tensor, other in zip(inputs, batch(tokens, "cuda", seed=2), strict=True):
        tensor.copy_(other)
    graph.replay()
    assert torch.equal(y, module(*inputs))
    assert not torch.equal(y, before)


@pytest.mark.cuda
@KINDS
def test_calls_do_not_wait_for_the_gpu(kind):
    module, inputs, _ = in_bfloat16(kind, "cuda", 2)
    module(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_weights_at_an_odd_address_are_copied():
    module, inputs, _ = in_bfloat16("mixtral", "cuda", 4)
    expected, weight = module(*inputs), module.down_proj
    weight.data = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
    assert torch.equal(module(*inputs), expected)
