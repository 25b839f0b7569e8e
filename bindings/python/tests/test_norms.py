"""Norms on the experts' outputs, and latent projections around the experts."""

import dataclasses
import gc
import weakref

import moekern
import numpy as np
import pytest
from cases import normal
from moekern import Bank, Latent, Layer, Norm
from moekern._check import oracle
from moekern._check.oracle import BF16, F16, same_bits, wide
from ranks import Team

EXPERTS, TOP_K, HIDDEN, LATENT, WIDTH = 24, 3, 2320, 256, 128  # a norm takes 2048 channels at once


def bank(experts, hidden, seed, dtype, norm=None):
    gate_up = normal((experts, 2 * WIDTH, hidden), seed, hidden**-0.5, dtype)
    return Bank(gate_up, normal((experts, hidden, WIDTH), seed + 1, WIDTH**-0.5, dtype), norm=norm)


def norm(*shape, first=False):
    return Norm(1 + normal(shape, 9, 0.3, "f"), epsilon=0.05, weights_first=first)


def latent(dtype, **norms):
    sides = (LATENT, HIDDEN), (HIDDEN, LATENT)
    return Latent(*(normal(side, 5, side[1] ** -0.5, dtype) for side in sides), **norms)


# The arguments of a Layer, beside its router.
MODELS = {
    "a norm for each expert": lambda dtype: {
        "gate_up": [bank(EXPERTS, HIDDEN, 1, dtype, norm(EXPERTS, HIDDEN))],
        "shared": bank(1, HIDDEN, 3, dtype, norm(HIDDEN)),
    },
    "a norm in the second bank, top-1": lambda dtype: {
        "gate_up": [bank(8, LATENT, 1, dtype), bank(16, LATENT, 3, dtype, norm(16, LATENT))],
        "top_k": 1,
    },
    "a bare norm on a gated shared expert": lambda dtype: {
        "gate_up": [bank(EXPERTS - 4, LATENT, 1, dtype)],
        "identity_experts": 4,
        "shared": bank(1, LATENT, 3, dtype, Norm(epsilon=1e-6)),
        "shared_gate": normal(LATENT, 7, LATENT**-0.5, dtype),
    },
    "a latent with norms before and inside": lambda dtype: {
        "gate_up": [bank(EXPERTS, LATENT, 1, dtype, norm(LATENT, first=True))],
        "latent": latent(dtype, input_norm=norm(LATENT)),
    },
    "a latent with a norm after, and a shared expert": lambda dtype: {
        "gate_up": [bank(EXPERTS, LATENT, 1, dtype)],
        "latent": latent(dtype, output_norm=norm(LATENT)),
        "shared": bank(1, HIDDEN, 3, dtype),
    },
}


def make(name, dtype=BF16):
    model = {"top_k": TOP_K} | MODELS[name](dtype)
    hidden = HIDDEN if "latent" in model else model["gate_up"][0].down.shape[1]
    return model | {"router": normal((EXPERTS, hidden), 8, hidden**-0.5, dtype)}, hidden


def placed(arrays, value):
    if isinstance(value, dict):
        return {name: placed(arrays, each) for name, each in value.items()}
    if isinstance(value, list):
        return [placed(arrays, each) for each in value]
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **placed(arrays, vars(value)))
    return arrays.put(value) if isinstance(value, np.ndarray) else value


def exact(model, x, ids, weights):
    """In float64, with the roundings that the header names."""

    def rounded(values):
        return wide(values.astype(model["router"].dtype))

    def normalized(rows, norm, expert=0):
        if norm is None:
            return rows
        factors = np.atleast_2d(1.0 if norm.weights is None else norm.weights)
        factors = factors[expert % len(factors)]
        measured = rows * factors if norm.weights_first else rows
        return rounded(rows * factors / np.sqrt((measured**2).mean(-1)[:, None] + norm.epsilon))

    def through(bank, expert, rows):
        gate, up = np.split(rounded(rows) @ wide(bank.gate_up[expert]).T, 2, axis=1)
        rows = rounded(rounded(oracle.silu(gate) * up) @ wide(bank.down[expert]).T)
        return normalized(rows, bank.norm, expert)

    around, rows = model.get("latent"), wide(x)
    if around:
        rows = normalized(rounded(rows @ wide(around.input).T), around.input_norm)
    experts = [(bank, expert) for bank in model["gate_up"] for expert in range(len(bank.down))]
    y = np.zeros_like(rows)
    for index in range(EXPERTS):
        tokens, slots = np.nonzero(ids == index)
        own = through(*experts[index], rows[tokens]) if index < len(experts) else rows[tokens]
        y[tokens] += weights[tokens, slots, None] * own
    if around:
        y = rounded(normalized(rounded(y), around.output_norm) @ wide(around.output).T)
    if "shared" in model:
        gate = model.get("shared_gate")
        share = 1 if gate is None else 1 / (1 + np.exp(-wide(x) @ wide(gate)))[:, None]
        y += share * through(model["shared"], 0, wide(x))
    return y


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_right_and_the_same_in_any_batch(tensors, name, dtype, portable):
    model, hidden = make(name, dtype)
    context = moekern.Context(tensors.device, portable=portable)
    layer = Layer(**placed(tensors, model), context=context)
    tokens = 700 if tensors.device == "cuda" else 20
    x = normal((tokens, hidden), 11, dtype=dtype)
    ids, weights = (tensors.put(np.zeros((tokens, layer.top_k), kind)) for kind in "if")
    y = tensors.get(layer(tensors.put(x), chosen_ids=ids, chosen_weights=weights))
    expected = exact(model, x, tensors.get(ids), tensors.get(weights))
    assert layer.hidden == hidden
    assert oracle.error(y, expected) < oracle.BATCH_BOUND["bf16"]
    assert oracle.error(y, expected, axis=1).max() < oracle.ROW_BOUND["bf16"]
    for count in (0, 1, 2, 7, 19, 60, 200)[: 7 if tokens > 200 else 4]:
        part = tensors.put(x[:count])
        assert same_bits(tensors.get(layer(part)), y[:count]), count
        layer(part, ids=ids[:count], weights=weights[:count], out=part)
        assert same_bits(tensors.get(part), y[:count]), count


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", MODELS)
def test_float32_tokens_on_a_gpu_give_the_bits_of_rounded_ones(gpu, name, dtype):
    model, hidden = make(name, dtype)
    layer, x = Layer(**placed(gpu, model)), normal((20, hidden), 11, dtype="f")
    expected = gpu.get(layer(gpu.put(x.astype(dtype)))).astype("f")
    tokens = gpu.put(x)
    assert same_bits(gpu.get(layer(tokens)), expected)
    assert same_bits(gpu.get(layer(tokens, out=tokens)), expected)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", MODELS)
def test_float32_tokens_give_an_unrounded_result(name, dtype):
    model, hidden = make(name, dtype)
    layer, x = Layer(**model), normal((20, hidden), 11, dtype="f")
    ids, weights = (np.zeros((20, layer.top_k), kind) for kind in "if")
    y = layer(x, chosen_ids=ids, chosen_weights=weights)
    assert y.dtype == np.float32
    assert layer.top_k == 1 or (y != y.astype(dtype)).mean() > 0.5  # one route has the weight 1
    assert oracle.error(y, exact(model, x, ids, weights)) < oracle.BATCH_BOUND["bf16"]
    for count in (1, 7):
        part = x[:count].copy()
        assert same_bits(layer(part, out=part), y[:count]), count


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_quantised_experts_have_the_norm_of_their_plain_output(tensors, format):
    plain = bank(EXPERTS, LATENT, 1, BF16)
    if format == "fp8":
        gate_up, down = moekern.quantize_weights(plain.gate_up, fused=True), plain.down
        parts = zip(gate_up, moekern.quantize_weights(down), strict=True)
        experts = Bank(*(tensors.put(array) for pair in parts for array in pair))
    else:

        def packed(rows, cols, seed):
            values = np.random.default_rng(seed).integers(0, 256, (EXPERTS, rows, cols // 2), "B")
            scales = np.full((EXPERTS, rows, cols // 32), 122, "B")
            return moekern.pack(tensors.put(values), tensors.put(scales), "mxfp4")

        experts = Bank(
            (packed(WIDTH, LATENT, 1), packed(WIDTH, LATENT, 2)), packed(LATENT, WIDTH, 3)
        )
    normed = Layer(dataclasses.replace(experts, norm=Norm(epsilon=1e-6)), top_k=1)
    for tokens in (1, 5, 40, 300):
        x, logits = (tensors.put(normal((tokens, side), 4)) for side in (LATENT, EXPERTS))
        rows = wide(tensors.get(Layer(experts, top_k=1)(x, logits=logits)))
        expected = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-6)
        np.testing.assert_allclose(wide(tensors.get(normed(x, logits=logits))), expected, 2**-8)


@pytest.mark.parametrize("name", [name for name in MODELS if "latent" in name or "each" in name])
def test_an_exchange_gives_the_bits_of_one_rank(tensors, name):
    model, hidden = make(name)
    model = placed(tensors, model)
    team, share, (whole,) = Team(tensors, 3), EXPERTS // 3, model["gate_up"]
    exchanges = team.exchanges(EXPERTS, TOP_K, whole.down.shape[1], 9)
    x = tensors.put(normal((13, hidden), 11))
    expected, steps = tensors.get(Layer(**model)(x)), []
    for rank, tokens in enumerate(x.split([9, 0, 4])):
        own, norm = slice(rank * share, (rank + 1) * share), whole.norm
        if norm and norm.weights.ndim == 2:
            norm = dataclasses.replace(norm, weights=norm.weights[own])
        part = {"gate_up": Bank(whole.gate_up[own], whole.down[own], norm=norm)}
        layer = Layer(**model | part, ranks=3, context=team.contexts[rank])
        workspace = moekern.Workspace(
            layer.scratch_size(9, exchange=exchanges[rank]), layer.context
        )
        call = {"out": tokens, "workspace": workspace, "exchange": exchanges[rank]}
        steps.append((layer, tokens, call))
    team.run(lambda rank: steps[rank][0](steps[rank][1], **steps[rank][2]))
    for exchange in exchanges:
        exchange.check()
    assert same_bits(tensors.get(x), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_follows_its_input(gpu, name, tokens):
    model, hidden = make(name)
    layer, x = Layer(**placed(gpu, model)), gpu.put(normal((tokens, hidden), 11))
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        y = layer(layer(x))
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert same_bits(gpu.get(y), gpu.get(layer(layer(x))))


def test_the_plan_names_every_step():
    model, hidden = make("a latent with a norm after, and a shared expert")
    experts = "route, sort, gemm(plain: gate_up), gemm(plain: down), combine"
    plan = Layer(**model).plan(normal((1, hidden), 1))
    assert plan == f"project, router, {experts}, norm, project, {experts}, combine"


def test_the_layer_keeps_the_arrays_alive():
    model, _ = make("a latent with norms before and inside")
    around, (experts,) = model["latent"], model["gate_up"]
    kept = list(map(weakref.ref, (around.input, around.input_norm.weights, experts.norm.weights)))
    layer = Layer(**model)
    del model, around, experts
    gc.collect()
    assert layer.hidden == HIDDEN and all(each() is not None for each in kept)


def changed(**fields):
    return {"latent": dataclasses.replace(latent(BF16), **fields)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (changed(input_norm=Norm(epsilon=-1)), "input_norm.epsilon is -1"),
        (changed(output_norm=norm(HIDDEN)), r"output_norm.weights.shape\[0\] is 2320"),
        (changed(output_norm=norm(1, LATENT)), "output_norm.weights.rank is 2"),
        (changed(output_norm=1e-6), "output_norm has type float"),
        (changed(input=normal((128, HIDDEN), 1)), r"input.values.shape\[0\] is 128"),
        (changed(input=normal((LATENT, 100), 1)), "multiple of 16"),
        (changed(output=normal((LATENT, LATENT), 1)), r"output.values.shape\[0\] is 256"),
        (changed() | {"shared": bank(1, LATENT, 1, BF16)}, "input count 2320"),
        (changed() | {"shared_gate": normal(HIDDEN, 1)}, "latent only without one"),
        ({"shared": bank(1, LATENT, 1, BF16, norm(2, LATENT))}, "the bank's expert count 1"),
        ({"latent": 256}, "latent has type int"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(moekern.Error, match=message):
        Layer(bank(2, LATENT, 1, BF16), **options)
