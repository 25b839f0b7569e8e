"""Gradients pass through moekern's experts as through eager ones."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from experts_modules import EXPERTS, batch, class_of, eagerly, error, make  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

KINDS = {
    "gated": ("mixtral", None),
    "transposed, interleaved, with biases and clamps": ("gpt_oss", None),
    "ungated": ("nemotron_h", "NemotronHExperts"),
}


def gradients_of(run, module, x, ids, weights):
    sources = [each for each in (x, weights, *module.parameters()) if each.requires_grad]
    output = run(x, ids, weights)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return torch.autograd.grad(output, sources, direction.to(output))


def agree(found, exact, bound=1e-5):
    pairs = zip(found, exact, strict=True)
    return all(error(a.flatten()[None], b.flatten()[None]) < bound for a, b in pairs)


def trained(kind="mixtral", **options):
    x, ids, weights = batch(**options)
    return make(kind).requires_grad_(), (x.requires_grad_(), ids, weights.requires_grad_())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["plainly", "compiled", "checkpointed"])
def test_every_source_gets_the_gradient_of_eager_experts(kind, how):
    module, inputs = trained(class_of(*KINDS[kind]))
    torch.compiler.reset()
    run = {
        "plainly": module,
        "compiled": torch.compile(module, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *given: checkpoint(module, *given, use_reentrant=False),
    }[how]
    found = gradients_of(run, module, *inputs)
    with eagerly(module):
        assert agree(found, gradients_of(module, module, *inputs))


@pytest.mark.parametrize("source", range(4))
def test_one_source_alone(source):
    module, (x, ids, weights) = make(), batch()
    [x, weights, *module.parameters()][source].requires_grad_()
    found = gradients_of(module, module, x, ids, weights)
    with eagerly(module):
        assert agree(found, gradients_of(module, module, x, ids, weights))


def test_sixteen_bits_keep_the_forward_pass_of_inference(tensors):
    module, inputs = trained(tokens=40)
    with eagerly(module):
        exact = gradients_of(module, module, *inputs)
    module.to(tensors.device, torch.bfloat16)
    _, inputs = trained(tokens=40, device=tensors.device, dtype=torch.bfloat16)
    found = gradients_of(module, module, *inputs)
    assert agree(found, exact, 0.02)
    output = module(*inputs)
    with torch.no_grad():
        assert torch.equal(output[:1], module(*(each[:1] for each in inputs)))


def test_autocast_gives_float32_weights_float32_gradients(tensors):
    module, inputs = trained(device=tensors.device)
    module.to(tensors.device)
    with eagerly(module):
        exact = gradients_of(module, module, *inputs)
    with torch.autocast(tensors.device, torch.bfloat16):
        found = gradients_of(module, module, *inputs)
    assert agree(found, exact, 0.02) and all(each.dtype == torch.float32 for each in found)


@pytest.mark.parametrize("stranger", [-1, EXPERTS])
def test_a_route_with_no_expert_has_no_gradient(stranger):
    module, (x, ids, weights) = trained()
    kept = torch.ones_like(ids, dtype=torch.bool)
    kept[0], kept[3, 1] = False, False
    found = gradients_of(module, module, x, ids.masked_fill(~kept, stranger), weights)
    with eagerly(module):
        exact = gradients_of(lambda *_: module(x, ids, weights * kept), module, x, ids, weights)
    assert agree(found, exact) and not found[0][0].any()


def test_no_tokens_give_zeros():
    module, inputs = trained(tokens=0)
    assert not any(each.any() for each in gradients_of(module, module, *inputs))


def test_second_derivatives_are_refused():
    module, (x, *routing) = trained()
    (first,) = torch.autograd.grad(module(x, *routing).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="experts_gradients"):
        first.sum().backward()
