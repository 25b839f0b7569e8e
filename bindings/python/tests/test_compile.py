"""torch.compile gives eager's bits: on the CPU, mostly with aot_eager, and in CUDA graphs."""

import copy
import gc

import cases
import moekern
import numpy as np
import pytest
from cases import EXPERTS, HIDDEN, TOP_K
from test_workspaces import scratch_allocations

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters  # noqa: E402

# Each comes three times: CUDA graphs warm up, record and replay. Sizes also go down again.
TOKENS = [5, 5, 5, 37, 9, 37, 9, 9, 37, 200, 200, 200, 5]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def compile_(tensors):
    def compiled(function, on_cpu="aot_eager", **options):
        way = {"backend": on_cpu} if tensors.device == "cpu" else {"mode": "reduce-overhead"}
        return torch.compile(function, fullgraph=True, **way, **options)

    yield compiled
    assert counters["inductor"]["cudagraph_skips"] == 0


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_graphs_were_recorded(tensors):
    if tensors.device == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert any(get_manager(0, create_if_none_exists=False).roots.values())


@pytest.mark.parametrize(("encoding", "on_cpu"), [("bf16", "inductor"), ("fp8", "aot_eager")])
def test_one_graph_serves_every_token_count(tensors, compile_, encoding, on_cpu):
    layer = moekern.Layer(*map(tensors.put, cases.experts(encoding)), top_k=TOP_K)

    def block(x, logits):
        weights, ids = moekern.route(logits, TOP_K, "sigmoid", scale=2.5)
        alignment = moekern.align(ids, EXPERTS, 16)
        return layer(layer(x, logits=logits), ids=ids, weights=weights), weights, ids, *alignment

    compiled = compile_(block, on_cpu, dynamic=True)
    for seed, tokens in enumerate(TOKENS):
        batch = list(map(tensors.put, cases.batch(tokens, seed)))
        assert_same(compiled(*batch), block(*batch))
    assert counters["stats"]["unique_graphs"] == 1
    assert_graphs_were_recorded(tensors)


def test_options_and_arrays_that_are_written(tensors):
    put, context = tensors.put, moekern.Context(tensors.device)
    layer = moekern.Layer(*map(put, cases.experts("fp8")), top_k=TOP_K, context=context)
    workspace = moekern.Workspace(layer.scratch_size(7), context)
    x, logits = map(put, cases.batch(7))
    x, x_scale = moekern.quantize(x)
    types, bias = put(np.arange(7) % 2), put(cases.normal(EXPERTS, 1, dtype="f"))
    expert_map = put(np.arange(EXPERTS, dtype="i")[::-1].copy())
    recipe = {"type_ranges": [range(4), range(2, 6)], "renormalize": False, "ids_dtype": "int64"}

    def block(out, scores, more_scores, load, alignment, chosen):
        y = layer(x, x_scale=x_scale, logits=logits, masked_scores=scores, workspace=workspace)
        layer(
            x,
            x_scale=x_scale,
            logits=logits,
            out=out,
            chosen_ids=chosen[0][:, 1],
            chosen_weights=chosen[1],
        )
        _, ids = moekern.route(logits, 2, bias=bias, token_types=types, context=context, **recipe)
        moekern.route(logits, 2, masked_scores=more_scores, load=load, renormalize="floored")
        moekern.align(ids, EXPERTS, 4, out=alignment)
        return y, ids, moekern.align(ids, EXPERTS, 4, expert_map=expert_map, tail=0, length=99)

    def run(function):
        scores = [torch.zeros_like(logits) for _ in range(2)]
        load, *alignment = (put(np.ones(size, "i")) for size in (EXPERTS, 64, 16, 1))
        chosen = put(np.zeros((7, 2, TOP_K), "i")), put(np.zeros((7, TOP_K), "f"))
        written = put(np.zeros((7, HIDDEN), "e")), *scores, load, alignment, chosen
        return function(*written), written

    backend = "aot_eager" if tensors.device == "cpu" else "inductor"
    assert_same(run(torch.compile(block, fullgraph=True, backend=backend)), run(block))


@pytest.mark.parametrize("tokens", [0, 1, 2, 5, 6, 7, 200])
def test_aligned_lengths_are_the_librarys(tokens):
    from moekern import _compiled

    ids, options = torch.zeros(tokens, 1).int(), {"expert_map": None, "map_mode": "blocks"}
    found = _compiled.align(ids, EXPERTS, 3, None, None, None, tail=-1, **options)
    assert tuple(map(len, found[:2])) == moekern.align_lengths(tokens, 1, EXPERTS, 3)


class Block(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.moe = layer

    def forward(self, x, logits):
        return self.moe(x, logits=logits)


@torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True)
def test_blocks_that_are_compiled_apart_share_a_graph_but_not_a_layer(tensors, compile_):
    gate_up, down = map(tensors.put, cases.experts()[:2])
    blocks = [Block(moekern.Layer(gate_up, down * (n + 1), top_k=TOP_K)) for n in range(3)]
    batch = list(map(tensors.put, cases.batch(4)))
    for block, compiled in [(block, compile_(block)) for block in blocks] * 3:
        assert_same(compiled(*batch), block(*batch))
    assert counters["stats"]["unique_graphs"] <= 2  # the second layer shows that it varies


def test_compiled_calls_hold_no_memory_of_torchs(monkeypatch):
    """CUDA graphs of torch.compile refuse an allocation that outlives their warm-up."""
    parts = [torch.ones(2, 32, 16), torch.ones(2, 16, 16)]
    layer = moekern.Layer(*parts, top_k=1, context=moekern.Context(threads=1))
    made = scratch_allocations(monkeypatch, layer._device)
    compiled = torch.compile(lambda x: layer(x, logits=x[:, :2]), fullgraph=True, backend="eager")
    assert compiled(torch.ones(1, 16))[0, 0].round() == 4096
    layer(torch.ones(1, 16), logits=torch.ones(1, 2))
    assert [memory() is not None for memory in made] == [False, True]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_may_write_a_layers_arrays_and_read_its_load(tensors, backend):
    x, logits = map(tensors.put, cases.batch(7))

    def run(wrap):
        gate_up, down = map(tensors.put, cases.experts()[:2])
        bias, load = torch.zeros_like(logits[0]), tensors.put(np.ones(EXPERTS, "i"))
        layer = moekern.Layer(gate_up, down, top_k=TOP_K, bias=bias, load=load)

        def block():
            first = layer(x, logits=logits)
            seen = load + 0
            bias[0] += 1
            down.neg_()
            load.zero_()
            layer(x, logits=logits)  # only counts
            return first, seen, layer(x, logits=logits), load + 0

        block = wrap(block)
        return block(), block(), load, bias

    assert_same(run(lambda f: torch.compile(f, fullgraph=True, backend=backend)), run(lambda f: f))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_refusals_keep_their_message_and_other_calls_break_the_graph():
    layer = moekern.Layer(torch.ones(2, 32, 16), torch.ones(2, 16, 16), top_k=1)
    (transport,) = moekern.thread_transports(1)
    exchange = moekern.Exchange(
        0, 1, 2, 1, 16, 4, context=layer.context, transport=transport, dtype="float32"
    )
    moekern.connect([exchange])
    x = torch.randn(3, 16)
    with pytest.raises(moekern.Error, match="logits"):
        torch.compile(lambda x: layer(x, logits=x), fullgraph=True, backend="aot_eager")(x)

    def block(x):
        return layer(x, logits=moekern.linear(x, x[:2]), exchange=exchange)

    assert_same(torch.compile(block, backend="eager")(x), block(x))


def small_model(device, **options):
    pytest.importorskip("transformers")
    import moekern.transformers  # noqa: F401
    import small_models

    model = small_models.small_model(experts_implementation="moekern", **options)
    return model.to(device, torch.bfloat16), small_models.small_tokens().to(device)


def test_a_model_compiles_before_its_first_call(tensors, compile_):
    model, _ = small_model(tensors.device)
    first, second = (layer.block_sparse_moe.experts for layer in model.model.layers)
    compiled = compile_(lambda experts, *inputs: experts(*inputs), dynamic=True)
    for seed, tokens in enumerate(TOKENS):
        x = tensors.put(cases.normal((tokens, 64), seed))
        weights, ids = moekern.route(x[:, :8], 3, ids_dtype="int64")
        experts = second if seed % 4 == 3 else first
        assert_same(compiled(experts, x, ids, weights), experts(x, ids, weights))
    assert counters["stats"]["unique_graphs"] == 1
    assert_graphs_were_recorded(tensors)
    other = copy.deepcopy(first)
    other.down_proj.neg_()
    del model, first, second, experts
    gc.collect()
    assert_same(compiled(other, x, ids, weights), other(x, ids, weights))


def test_a_whole_model_is_one_graph_in_both_directions():
    model, tokens = small_model("cpu", num_hidden_layers=1)
    model.requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    logits = compiled(tokens[:1, :8], use_cache=False).logits
    assert_same(logits, model(tokens[:1, :8]).logits)
    sources = list(model.parameters())
    found = torch.autograd.grad(logits.square().sum(), sources)
    uncompiled = torch.autograd.grad(model(tokens[:1, :8]).logits.square().sum(), sources)
    # The compiler rounds the other layers' gradients to bf16 at other places.
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(found, uncompiled, strict=True))
