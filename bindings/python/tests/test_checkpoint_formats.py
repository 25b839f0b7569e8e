"""fp8 checkpoints, and formats that must be refused, written by hand."""

import moekern
import oracle
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import load_layer  # noqa: E402

HIDDEN, WIDTH, EXPERTS = 384, 256, 4
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
IN_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
ROLES = ("gate", "up", "down")
UP = f"{BLOCK}experts.2.up_proj."


def quantized(name="weight_scale_inv", dtype=torch.float32, block=128, width=WIDTH, shape=None):
    """A config, its tensors, and the same model in float32. Every block has another scale."""
    config, source = plain(width, HIDDEN, EXPERTS)
    stored, exact = dict(source), {key: value.float() for key, value in source.items()}
    generator = torch.Generator().manual_seed(2)
    for key in (key for key in source if key.endswith("proj.weight")):
        rows, columns = source[key].shape
        size = (-(-rows // block), -(-columns // block))
        scales = (2 ** (-9 + 3 * torch.rand(size, generator=generator))).to(dtype)
        stored[key] = (source[key].float() * 256).to(FP8)
        stored[key.removesuffix("weight") + name] = shape(scales) if shape else scales
        spread = scales.float()[torch.arange(rows) // block][:, torch.arange(columns) // block]
        exact[key] = stored[key].float() * spread
    return config, stored, exact


def per_tensor(**options):
    return quantized("weight_scale", block=1024, **{"shape": torch.squeeze} | options)


def with_input_scales(stored, value=lambda key: 0.25 if "down" in key else 0.02):
    stems = [key.removesuffix("weight") for key in stored if key.endswith("proj.weight")]
    return stored | {f"{stem}input_scale": torch.tensor(value(stem)) for stem in stems}


def stack(stored, part, roles, transposed=False):
    each = [
        torch.cat([torch.atleast_2d(stored[f"{BLOCK}experts.{e}.{r}_proj.{part}"]) for r in roles])
        for e in range(EXPERTS)
    ]
    return torch.stack(each).mT if transposed else torch.stack(each)


def fused(stored, transposed=False):
    result = {key: value for key, value in stored.items() if ".experts." not in key}
    for name, roles in (("gate_up", ROLES[:2]), ("down", ROLES[2:])):
        for part, ending in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            result[f"{BLOCK}experts.{name}_proj{ending}"] = stack(stored, part, roles, transposed)
    return result


def error_of(folder, config, stored, exact, device="cpu", shards=({},)):
    x = tokens(HIDDEN)
    expected = load_layer(write(folder / "exact", config, exact), LAYER)(x.float())
    write(folder, config, stored)
    parts = [load_layer(folder, LAYER, device=device, **shard)(x.to(device)) for shard in shards]
    y = sum(part.float().cpu() for part in parts)
    error = oracle.error(y.numpy(), expected.double().numpy())
    print(f"\n{device}: {error:.2%}")
    return error


FORMS = {
    "blocks-f32": quantized,
    "blocks-bf16": lambda: quantized(dtype=torch.bfloat16),
    "blocks-e8m0": lambda: quantized("scale", E8M0),
    "blocks-modelopt": lambda: quantized("weight_scale", shape=lambda s: s[:, None, :, None]),
    "blocks-ragged": lambda: quantized(width=192),
    "tensor-scalar": per_tensor,
    "tensor-bf16": lambda: per_tensor(dtype=torch.bfloat16, shape=torch.flatten),
}


@pytest.mark.parametrize("form", FORMS)
def test_fp8(form, tensors, tmp_path):
    assert error_of(tmp_path, *FORMS[form](), tensors.device) < oracle.BATCH_BOUND["fp8"]


@pytest.mark.parametrize("form", ["blocks-f32", "tensor-scalar"])
def test_fp8_shards(form, tensors, tmp_path):
    shards = [
        {"expert_parallel": (e, 3), "tensor_parallel": (t, 2)} for e in (0, 1, 2) for t in (0, 1)
    ]
    assert error_of(tmp_path, *FORMS[form](), tensors.device, shards) < oracle.BATCH_BOUND["fp8"]


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_equals_separate(transposed, tmp_path):
    config, stored, _ = quantized()
    if transposed:
        config |= {"model_type": "llama4_text", "intermediate_size": WIDTH}
        del stored[f"{BLOCK}shared_expert_gate.weight"]
    config["quantization_config"] = IN_BLOCKS
    separate = load_layer(write(tmp_path / "separate", config, stored), LAYER)
    layer = load_layer(write(tmp_path, config, fused(stored, transposed)), LAYER)
    assert torch.equal(layer(tokens(HIDDEN)), separate(tokens(HIDDEN)))


def test_static_input_scales(tensors, tmp_path):
    config, stored, _ = per_tensor()
    config["shared_expert_intermediate_size"] = 0
    stored = with_input_scales({k: v for k, v in stored.items() if "shared" not in k})
    values, scales = (
        [stack(stored, part, [role]).to(tensors.device) for role in ROLES]
        for part in ("weight", "weight_scale")
    )
    bank = moekern.Bank(
        tuple(values[:2]),
        values[2],
        tuple(scales[:2]),
        scales[2],
        input_scale=torch.tensor([0.02], device=tensors.device),
        down_input_scale=torch.tensor([0.25], device=tensors.device),
    )
    router, x = stored[f"{BLOCK}gate.weight"].to(tensors.device), tokens(HIDDEN).to(tensors.device)
    expected = moekern.Layer(bank, top_k=2, router=router, renormalize=False)(x)
    layer = load_layer(write(tmp_path, config, stored), LAYER, device=tensors.device)
    assert torch.equal(layer(x), expected)


def test_unequal_input_scales_give_every_rank_the_largest(tmp_path):
    config, stored, _ = per_tensor()
    unequal = with_input_scales(stored, lambda key: 0.01 if "experts.0" in key else 0.3)
    with pytest.warns(UserWarning, match="range from 0.01 to 0.3; .* takes the largest"):
        layer = load_layer(write(tmp_path / "a", config, unequal), LAYER, expert_parallel=(0, 4))
    equal = write(tmp_path / "b", config, with_input_scales(stored, lambda _: 0.3))
    x = tokens(HIDDEN)
    assert torch.equal(layer(x), load_layer(equal, LAYER, expert_parallel=(0, 4))(x))


def refusal(folder, config, stored, message, **options):
    with pytest.raises(moekern.Error, match=message) as caught:
        load_layer(write(folder, config, stored), LAYER, **options)
    return caught.value.status


def packed(dtype=torch.uint8):
    return torch.zeros(WIDTH, HIDDEN // 2, dtype=dtype)


W8A16 = {"config_groups": {"group_0": {"weights": {"num_bits": 8}, "input_activations": None}}}
BLOCK_GROUP = {"weights": {"block_structure": [128, 128]}, "input_activations": {"dynamic": True}}
STATIC = {"config_groups": {"group_0": {"input_activations": {"dynamic": False}}}}
# message: the tensors of one matrix that replace its own (None removes), and quantization_config
NOT_RUN = {
    "weight has dtype float16": ({"weight": torch.zeros(WIDTH, HIDDEN).half()}, {}),
    "dtype float8_e5m2": ({"weight": torch.zeros(WIDTH, HIDDEN).to(torch.float8_e5m2)}, {}),
    "weight_scale_inv .* per-channel": ({"weight_scale_inv": torch.ones(WIDTH, 1)}, {}),
    "weight_scale_inv has dtype uint8": ({"weight_scale_inv": torch.ones(2, 3).byte()}, {}),
    r"blocks of \[1, 32\]": ({}, {"weight_block_size": [1, 32]}),
    "16-bit activations": ({}, W8A16),
    "asks for 16-bit": ({}, {"config_groups": W8A16["config_groups"] | {"attention": BLOCK_GROUP}}),
    "weight .* MXFP4": ({"weight": packed(torch.int8)}, {}),
    "weight_scale_2 .* NVFP4": ({"weight": packed(), "weight_scale_2": torch.ones(())}, {}),
    "weight_global_scale .* NVFP4": (
        {"weight": None, "weight_packed": packed(), "weight_global_scale": torch.ones(1)},
        {},
    ),
    "weight_packed .* int4": ({"weight": None, "weight_packed": packed(torch.int32)}, {}),
    "qweight .* GPTQ or AWQ .*'awq'": (
        {"weight": None, "qweight": packed(torch.int32)},
        {"quant_method": "awq"},
    ),
}
MALFORMED = {
    f"no tensor {UP}weight_scale_inv": ({"weight_scale_inv": None}, {}),
    r"scale_inv has shape \[3, 2\]; .* \[2, 3\]": ({"weight_scale_inv": torch.ones(3, 2)}, {}),
    r"scale_inv has shape \[1\]; .* \[2, 3\]": ({"weight_scale_inv": torch.ones(1)}, IN_BLOCKS),
    r"scales of shape \[1, 1\], but .* \[2, 3\]": ({"weight_scale_inv": torch.ones(1)}, {}),
    "scale_inv holds nan": ({"weight_scale_inv": torch.full((2, 3), torch.nan)}, {}),
    "both .*weight_scale_inv and .*weight_scale;": ({"weight_scale": torch.ones(2, 3)}, {}),
    "values in bfloat16, but": ({"weight": torch.zeros(WIDTH, HIDDEN).bfloat16()}, {}),
    f"a tensor {UP}weight_zero_point": ({"weight_zero_point": torch.ones(1)}, {}),
    "no tensor .*0.gate_proj.input_scale or": ({"input_scale": torch.ones(1)}, {}),
    "a tensor .*input_scale;": ({"input_scale": torch.ones(1)}, {"activation_scheme": "dynamic"}),
    "no tensor .*input_scale": ({}, STATIC),
    "no tensor .*activation_scale": ({}, {"activation_scheme": "static"}),
}


@pytest.fixture(scope="module")
def blocks():
    return quantized()[:2]


@pytest.mark.parametrize("message", [*NOT_RUN, *MALFORMED])
def test_refused(message, blocks, tmp_path):
    changes, quantization = (NOT_RUN | MALFORMED)[message]
    stored = blocks[1] | {UP + part: tensor for part, tensor in changes.items()}
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    status = refusal(tmp_path, blocks[0] | {"quantization_config": quantization}, stored, message)
    assert (status == moekern.Status.UNSUPPORTED) == (message in NOT_RUN)


def test_gpt_oss_in_mxfp4_is_refused(tmp_path):
    stored = {f"{BLOCK}experts.gate_up_proj_blocks": packed()}
    refusal(tmp_path, {"model_type": "gpt_oss"}, stored, "gate_up_proj_blocks .* MXFP4")


def test_zero_input_scale_is_refused(blocks, tmp_path):
    stored = with_input_scales(blocks[1], lambda _: 0.0)
    refusal(tmp_path, blocks[0], stored, "input_scale holds 0.0; .* positive")


@pytest.mark.parametrize("rank", range(4))
def test_shard_that_cuts_a_scale_block_is_refused(rank, blocks, tmp_path):
    message = "tensor_parallel takes rows .*gate_proj.weight, which cuts a scale block"
    status = refusal(tmp_path, *blocks, message, tensor_parallel=(rank, 4))
    assert status == moekern.Status.UNSUPPORTED


def test_fused_blocks_that_may_straddle_gate_and_up_are_refused(tmp_path):
    config, stored, _ = quantized(width=224)  # four rows of scales, whether they straddle or not
    refusal(tmp_path, config, fused(stored), "telling gate from up .* cuts a scale block")


def test_the_older_name_of_the_quantisation_config_counts(blocks, tmp_path):
    config = {key: value for key, value in blocks[0].items() if key != "quantization_config"}
    refusal(tmp_path, config | {"compression_config": W8A16}, blocks[1], "16-bit activations")


def test_per_tensor_experts_beside_a_group_in_blocks(tmp_path):
    config, stored, _ = per_tensor()
    groups = {"attention": BLOCK_GROUP, "experts": {"input_activations": {"dynamic": True}}}
    mixed = config | {"quantization_config": {"config_groups": groups}}
    x = tokens(HIDDEN)
    expected = load_layer(write(tmp_path / "a", config, stored), LAYER)(x)
    assert torch.equal(load_layer(write(tmp_path / "b", mixed, stored), LAYER)(x), expected)
