"""Kimi K3, which transformers lacks: checkpoints written by hand, and their block in float64."""

import four_bit
import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import LAYER, exchanged, one_thread, tokens, write  # noqa: E402, F401
from descriptions import check_names  # noqa: E402
from moekern.checkpoint import load_layer  # noqa: E402
from test_checkpoint_four_bit import GROUP, SAVED_AS, as_torch  # noqa: E402
from test_inspect import inspect  # noqa: E402, F401

HIDDEN, LATENT, WIDTH, EXPERTS = 256, 128, 64, 8
BLOCK = f"language_model.model.layers.{LAYER}.block_sparse_moe."
PROJECTIONS = ("routed_expert_down_proj", "routed_expert_up_proj")
X = tokens(HIDDEN)
TEXT = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "hidden_size": HIDDEN,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
    "rms_norm_eps": 0.01,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "routed_scaling_factor": 1.5,
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "hidden_act": "situ",
    "activation_situ_beta": 0.75,  # far below the model's, so that they bite
    "activation_situ_linear_beta": 1.5,
}
_FLOATS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _FLOATS}},
}


def weights_of(text):
    """In float32, with values that bfloat16 holds."""
    latent, shared = text["routed_expert_hidden_size"], WIDTH * (text["num_shared_experts"] or 0)
    shapes = {"gate": (EXPERTS, HIDDEN)}
    for e in range(EXPERTS):
        up = (WIDTH, latent or HIDDEN)
        shapes |= {f"experts.{e}.w1": up, f"experts.{e}.w3": up, f"experts.{e}.w2": up[::-1]}
    if shared:
        shapes |= {f"shared_experts.{role}_proj": (shared, HIDDEN) for role in ("gate", "up")}
        shapes["shared_experts.down_proj"] = (HIDDEN, shared)
    if latent:
        shapes |= dict(zip(PROJECTIONS, [(latent, HIDDEN), (HIDDEN, latent)], strict=True))
    torch.manual_seed(0)
    found = {f"{name}.weight": torch.randn(s) / s[1] ** 0.5 for name, s in shapes.items()}
    found["gate.e_score_correction_bias"] = torch.randn(EXPERTS) / 10
    if latent and text["latent_moe_use_norm"]:
        found["routed_expert_norm.weight"] = torch.rand(latent) + 0.5
    return {name: tensor.bfloat16().float() for name, tensor in found.items()}


def reference(text, weights):
    def times(rows, module):
        return rows @ weights[f"{module}.weight"].double().T

    def capped(values, cap):
        return cap * (values / cap).tanh() if cap and text["hidden_act"] == "situ" else values

    def expert(rows, module, names):
        gate, up = (times(rows, module + name) for name in names[:2])
        gate = capped(gate, text["activation_situ_beta"] or 1) * gate.sigmoid()
        return times(gate * capped(up, text["activation_situ_linear_beta"]), module + names[2])

    x, is_latent = X.double(), text["routed_expert_hidden_size"]
    logits = times(x, "gate")
    is_sigmoid = text["moe_router_activation_func"] == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(1)
    keys = scores + weights["gate.e_score_correction_bias"]
    shares = scores * (keys >= keys.topk(text["num_experts_per_token"]).values[:, -1:])
    if text["moe_renormalize"]:
        shares /= shares.sum(1, keepdim=True)
    rows = times(x, PROJECTIONS[0]) if is_latent else x
    y = text["routed_scaling_factor"] * sum(
        shares[:, e, None] * expert(rows, f"experts.{e}.", ("w1", "w3", "w2"))
        for e in range(EXPERTS)
    )
    if is_latent and text["latent_moe_use_norm"]:
        y = y / (y.square().mean(1, keepdim=True) + text["rms_norm_eps"]).sqrt()
        y = y * weights["routed_expert_norm.weight"]
    y = times(y, PROJECTIONS[1]) if is_latent else y
    if text["num_shared_experts"]:
        y += expert(x, "shared_experts.", ("gate_proj", "up_proj", "down_proj"))
    return y.numpy()


def save(folder, text, weights, model_type="kimi_k3"):
    config = {"model_type": model_type, "text_config": text} if model_type else text
    return write(folder, config, {BLOCK + name: tensor for name, tensor in weights.items()})


def quantized(modules, encoding, names):
    """The stored tensors, whose others are in bfloat16, and the weights that they stand for."""
    exact = weights_of(TEXT)
    stored = {name: tensor.bfloat16() for name, tensor in exact.items()}
    for seed, module in enumerate(modules):
        shape = (1, *stored.pop(f"{module}.weight").shape)
        arrays, weights = four_bit.make(encoding, shape, seed, group=GROUP)
        stored |= {f"{module}.{names[k]}": as_torch(arrays[k][0]) for k in arrays if k in names}
        exact[f"{module}.weight"] = torch.from_numpy(weights[0]).float()
    return stored, exact


def published(folder):
    modules = [f"experts.{e}.w{n}" for e in range(EXPERTS) for n in (1, 2, 3)]
    names = {"values": "weight_packed", "scales": "weight_scale"}
    stored, exact = quantized(modules, "mxfp4", names)
    return save(folder, TEXT | {"quantization_config": MXFP4}, stored), exact


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"latent_moe_use_norm": False},
        {"routed_expert_hidden_size": None},
        {"num_shared_experts": None},
        {"activation_situ_beta": None, "activation_situ_linear_beta": None},
        {"hidden_act": "silu"},
        {"moe_router_activation_func": "softmax", "moe_renormalize": False},
    ],
    ids=str,
)
def test_matches_its_block(changes, tmp_path):
    weights = weights_of(text := TEXT | changes)
    y = load_layer(save(tmp_path, text, weights), LAYER)(X.float())
    assert oracle.error(y.numpy(), reference(text, weights)) < oracle.F32_BOUND


@pytest.mark.parametrize("model_type", ["kimi_k31", None])
def test_other_configs_around_its_text_model(model_type, tmp_path):
    weights = weights_of(TEXT)
    y = load_layer(save(tmp_path, TEXT, weights, model_type), LAYER)(X.float())
    assert oracle.error(y.numpy(), reference(TEXT, weights)) < oracle.F32_BOUND


def test_mxfp4_experts(tensors, tmp_path):
    folder, exact = published(tmp_path)
    y = load_layer(folder, LAYER, device=tensors.device)(X.to(tensors.device)).float().cpu()
    # The projections and the norm each round once more.
    assert oracle.error(y.numpy(), reference(TEXT, exact)) < 1.5 * oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_quantised_projections(encoding, inspect, tensors, tmp_path):  # noqa: F811
    names, quantization = SAVED_AS[encoding]
    stored, exact = quantized(PROJECTIONS, encoding, names)
    folders = [
        save(tmp_path / "stored", TEXT | {"quantization_config": quantization}, stored),
        save(tmp_path / "exact", TEXT, {name: each.bfloat16() for name, each in exact.items()}),
    ]
    found, expected = (load_layer(folder, LAYER, device=tensors.device) for folder in folders)
    assert torch.equal(found(X.to(tensors.device)), expected(X.to(tensors.device)))
    assert inspect(folders[0])["options"]["latent"]["output"]["dequantize"]


def test_without_its_norm_shards_sum_to_the_whole(tmp_path):
    weights = weights_of(text := TEXT | {"latent_moe_use_norm": False})
    save(tmp_path, text, weights)
    y = sum(
        load_layer(tmp_path, LAYER, expert_parallel=(e, 2), tensor_parallel=(t, 2))(X.float())
        for e in range(2)
        for t in range(2)
    )
    assert oracle.error(y.numpy(), reference(text, weights)) < oracle.F32_BOUND


@pytest.mark.parametrize(
    ("shard", "remedy"),
    [
        ({"expert_parallel": (1, 2)}, "they need exchanged=True"),
        ({"tensor_parallel": (0, 2)}, "it must have 1"),
        ({"tensor_parallel": (0, 2), "expert_parallel": (0, 2), "exchanged": True}, "it must have"),
    ],
)
def test_no_partial_sum_passes_its_norm(shard, remedy, tmp_path):
    with pytest.raises(moekern.Error, match=rf"routed_expert_norm\.weight; {remedy}") as refusal:
        load_layer(save(tmp_path, TEXT, weights_of(TEXT)), LAYER, **shard)
    assert refusal.value.status == moekern.Status.UNSUPPORTED


def test_exchanged_shards_have_the_bits_of_the_whole(tmp_path):
    folder, _ = published(tmp_path)
    assert torch.equal(exchanged(folder, LAYER, {"x": X}, LATENT), load_layer(folder, LAYER)(X))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latent_moe_use_norm": False}, "a tensor .*routed_expert_norm.weight; the layer"),
        ({"routed_expert_hidden_size": 64}, r"w1.weight has shape \[64, 128\]"),
        ({"rms_norm_eps": 0}, "rms_norm_eps is 0; it must not be zero"),
        ({"hidden_act": "gelu"}, "it must be one of silu, swish, situ"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, message, tmp_path):
    with pytest.raises(moekern.Error, match=message):
        load_layer(save(tmp_path, TEXT | changes, weights_of(TEXT)), LAYER)


def test_inspect(inspect, command, tmp_path):  # noqa: F811
    layer = inspect(published(tmp_path)[0])
    check_names(layer, tmp_path, BLOCK)
    latent, [bank] = layer["options"]["latent"], layer["options"]["banks"]
    assert (layer["hidden"], latent["hidden"], layer["call"]) == (HIDDEN, LATENT, [])
    assert (bank["activation"]["softcap"], bank["activation"]["up_softcap"]) == (0.75, 1.5)
    assert layer["options"]["shared"]["activation"] == bank["activation"]
    out = " ".join(command(f"inspect {tmp_path} --layer {LAYER}")[1].split())
    assert out.startswith("kimi_k3") and "function SILU, softcap 0.75, up_softcap 1.5" in out
    assert "output_norm epsilon 0.01, order WEIGHTS_AFTER weights block_sparse_moe.routed" in out
