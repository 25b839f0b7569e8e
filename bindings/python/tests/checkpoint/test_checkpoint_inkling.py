"""Inkling's published config and NVFP4 tensors, written by hand. test_registry.py has its block."""

import four_bit
import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import LAYER, one_thread, tokens, write  # noqa: E402, F401
from moekern.checkpoint import load_layer  # noqa: E402
from test_checkpoint_four_bit import as_torch  # noqa: E402
from test_inspect import inspect  # noqa: E402, F401

HIDDEN, WIDTH, EXPERTS, SHARED = 128, 64, 6, 2
BLOCK = f"model.llm.layers.{LAYER}.mlp."
TEXT = {
    "num_hidden_layers": 2,
    "dense_mlp_idx": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "dense_intermediate_size": 4 * WIDTH,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": SHARED,
    "num_experts_per_tok": 3,
    "route_scale": 8.0,
    "gate_activation": "sigmoid",
    **dict.fromkeys(["use_gate_bias", "use_global_scale", "norm_after_topk"], True),
    **dict.fromkeys(["shared_expert_sink", "inference_moe_w13_interleaved"], True),
}
CONFIG = {"model_type": "inkling_mm_model", "text_config": TEXT}
SHAPES = {"w13_weight": (2 * WIDTH, HIDDEN), "w2_weight": (HIDDEN, WIDTH)}


def plain(global_scale=0.75):
    torch.manual_seed(0)
    shapes = {"gate.weight": (EXPERTS + SHARED, HIDDEN), "gate.bias": (EXPERTS,)}
    for name, shape in SHAPES.items():
        shapes[f"experts.{name}"] = (EXPERTS, *shape)
        shapes[f"shared_experts.shared_{name}"] = (SHARED, *shape)
    found = {BLOCK + name: (torch.randn(shape) / 10).bfloat16() for name, shape in shapes.items()}
    return found | {f"{BLOCK}gate.global_scale": torch.tensor([global_scale])}


def test_nvfp4_experts_beside_plain_shared_ones(tensors, tmp_path):
    stored, exact = plain(), plain()
    for seed, (role, shape) in enumerate(SHAPES.items()):
        name = f"{BLOCK}experts.{role}"
        arrays, weights = four_bit.make("nvfp4", (EXPERTS, *shape), seed)
        endings = {"values": "", "scales": ".scale", "global_scales": ".scale2"}
        stored |= {name + ending: as_torch(arrays[key]) for key, ending in endings.items()}
        stored[f"{name}.original_shape"] = torch.tensor(weights.shape)
        stored[f"{name}.input_amax"] = torch.ones(1)
        exact[name] = torch.from_numpy(weights).bfloat16()
    recipe = {"quant_algo": "NVFP4", "group_size": 16, "modelopt_quant_config": {"quant_cfg": {}}}
    write(tmp_path / "stored", CONFIG | {"quantization_config": {"quantization": recipe}}, stored)
    write(tmp_path / "exact", CONFIG, exact)
    x = tokens(HIDDEN).to(tensors.device)
    found, expected = (
        load_layer(tmp_path / name, LAYER, device=tensors.device) for name in ("stored", "exact")
    )
    assert torch.equal(found(x), expected(x))


def test_fused_and_interleaved_mxfp8_experts(tmp_path):
    stored, exact = plain(), plain()
    for name in (f"{BLOCK}experts.{role}" for role in SHAPES):
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        powers = torch.randint(-7, -4, stored[name][..., ::32].shape)
        stored[f"{name}_scale"] = (powers + 127).byte()
        exact[name] = (stored[name].float() * powers.exp2().repeat_interleave(32, -1)).bfloat16()
    found, expected = (
        load_layer(write(tmp_path / name, CONFIG, each), LAYER)(tokens(HIDDEN)).double().numpy()
        for name, each in {"stored": stored, "exact": exact}.items()
    )
    assert oracle.error(found, expected) <= oracle.BATCH_BOUND["bf16"]


def test_inkling_2s_nvfp4_is_refused(tmp_path):
    rows, name = (EXPERTS, 2 * WIDTH), f"{BLOCK}experts.w13_weight"
    stored = plain() | {name: torch.zeros(*rows, HIDDEN // 2, dtype=torch.uint8)}
    stored[f"{name}_scale"] = torch.zeros(*rows, HIDDEN // 16, dtype=torch.float8_e4m3fn)
    stored[f"{name}_outer_scale_denominator"] = torch.ones(1)
    with pytest.raises(moekern.Error, match="Inkling-2's NVFP4") as refusal:
        load_layer(write(tmp_path, CONFIG, stored), LAYER)
    assert refusal.value.status == moekern.Status.UNSUPPORTED


def test_every_token_chooses_the_shared_experts(tensors, tmp_path):
    layer = load_layer(write(tmp_path, CONFIG, plain()), LAYER, device=tensors.device)
    x = tokens(HIDDEN).to(tensors.device)
    ids, weights = (x.new_empty(len(x), 5, dtype=dtype) for dtype in (torch.int32, torch.float32))
    layer(x, chosen_ids=ids, chosen_weights=weights)
    assert (layer.experts, layer.top_k) == (EXPERTS + SHARED, 5)
    assert (ids >= EXPERTS).sum(1).tolist() == [SHARED] * len(x)
    assert weights.sum(1).tolist() == pytest.approx([8 * 0.75] * len(x), rel=1e-5)


@pytest.mark.parametrize("global_scale", [0.0, float("nan")])
def test_a_global_scale_that_the_library_cannot_take(global_scale, tmp_path):
    with pytest.raises(moekern.Error, match=r"the scale times .*gate\.global_scale is"):
        load_layer(write(tmp_path, CONFIG, plain(global_scale)), LAYER)


def test_missing_shared_experts(tmp_path):
    stored = {name: tensor for name, tensor in plain().items() if "shared" not in name}
    with pytest.raises(moekern.Error, match=r"no tensor .*shared_experts\.gate_proj"):
        load_layer(write(tmp_path, CONFIG, stored), LAYER)


def test_inspect(inspect, command, tmp_path):  # noqa: F811
    options = inspect(write(tmp_path, CONFIG, plain()))["options"]
    routing = options["routing"]
    assert (routing["top_k"], routing["scale"], routing["bias"]["infinities"]) == (5, 8, SHARED)
    assert routing["scale_factor"]["name"] == "mlp.gate.global_scale"
    ups = [bank["up"][0] for bank in options["banks"]]
    assert [(up["first_expert"], up["experts"]) for up in ups] == [(0, EXPERTS), (0, SHARED)]
    assert all(up["rows"] == {"first": 1, "step": 2} for up in ups)
    out = command(f"inspect {tmp_path} --layer {LAYER}")[1]
    assert "mlp.gate.bias BF16 [6], and then 2 of +infinity" in out
