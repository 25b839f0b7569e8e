"""A compiled experts module follows changes, and refuses, as an uncompiled one does."""

import moekern
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import test_hook  # noqa: E402
from experts_modules import batch, check, make  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiled(module, **options):
    options = {"fullgraph": True, "backend": "aot_eager"} | options
    run = torch.compile(lambda module, *inputs: module(*inputs), **options)
    return lambda *inputs: run(module, *inputs)


@test_hook.KINDS
def test_weights_are_followed(kind):
    module = make(kind)
    run = compiled(module)
    for change in ("through data", "other data", "other strides", "parametrized"):
        check(module, run)
        test_hook.WEIGHT_CHANGES[change](module)
    check(module, run)


@pytest.mark.parametrize("dynamic", [None, True])
def test_figures_are_followed(dynamic):
    module = make("gpt_oss")
    run = compiled(module, dynamic=dynamic)
    for name, value in (("limit", 7.0), ("limit", 1.5), ("limit", 2.5), ("alpha", 0.5)):
        setattr(module, name, value)
        check(module, run)


def test_activations_are_followed():
    module = test_hook.with_hub_kernel(make())
    run = compiled(module)
    for change in ("gelu", "gelu_pytorch_tanh", "relu2", "torch's GELU", "a function"):
        check(module, run)
        test_hook.FIGURE_CHANGES[change][1](module)
    check(module, run)


def test_an_unknown_activation_breaks_the_graph():
    module, power = make(), [1]
    test_hook.use_function(lambda x: x.relu() ** power[0])(module)
    run = compiled(module, fullgraph=False)
    for power[0] in (1, 2):
        check(module, run)


def test_one_graph_may_hold_different_experts():
    modules = make(), make(hidden_act="relu"), make("gpt_oss")

    def run(*inputs):
        return torch.cat([module(*inputs) for module in modules])

    found = torch.compile(run, fullgraph=True, backend="aot_eager")(*batch())
    assert torch.equal(found, run(*batch()))


@pytest.mark.parametrize(
    "message",
    [
        "child gain",
        "child norm",
        "flags that misstate it",
        "num_experts 5; it must be 12",
        "an _apply_gate of its own",
        "activation has a replaced",
        "on the meta device",
        "weights in torch.float64",
    ],
)
def test_refusals_keep_their_message(message):
    module = make()
    run = compiled(module)
    check(module, run)
    test_hook.REFUSED_CHANGES[message](module)
    with pytest.raises(moekern.Error, match=message):
        run(*batch())


def test_autocast():
    module = make("gpt_oss").bfloat16()
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(compiled(module)(*batch()), module(*batch()))


@pytest.mark.cuda
@test_hook.KINDS
@pytest.mark.parametrize("tokens", [2, 40])
def test_recorded_graphs_see_later_writes(kind, tokens):
    module = make(kind).to("cuda", torch.bfloat16)
    run = compiled(module, backend="inductor", mode="reduce-overhead")
    for seed in range(5):  # a warm-up, a recording and replays
        inputs = batch(tokens, "cuda", torch.bfloat16, seed)
        assert torch.equal(run(*inputs), module(*inputs))
        module.down_proj.data.neg_()
    assert counters["inductor"]["cudagraph_skips"] == 0
