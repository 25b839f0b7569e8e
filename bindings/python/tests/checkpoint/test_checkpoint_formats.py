"""fp8 checkpoints, and formats that must be refused, written by hand."""

import functools
import json
import re

import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import load_layer  # noqa: E402

HIDDEN, WIDTH, EXPERTS = 384, 256, 4
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
IN_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
ROLES = ("gate", "up", "down")
UP = f"{BLOCK}experts.2.up_proj."


def quantized(
    name="weight_scale_inv", dtype=torch.float32, block=(128, 128), width=WIDTH, shape=None
):
    """A config, its tensors, and the same model in float32. Every block has another scale."""
    config, source = plain(width, HIDDEN, EXPERTS)
    stored, exact = dict(source), {key: value.float() for key, value in source.items()}
    generator = torch.Generator().manual_seed(2)
    for key in (key for key in source if key.endswith("proj.weight")):
        rows, columns = source[key].shape
        size = (-(-rows // block[0]), -(-columns // block[1]))
        scales = (2 ** (-9 + 3 * torch.rand(size, generator=generator))).to(dtype)
        stored[key] = (source[key].float() * 256).to(FP8)
        stored[key.removesuffix("weight") + name] = shape(scales) if shape else scales
        spread = scales.float()[torch.arange(rows) // block[0]]
        spread = spread[:, torch.arange(columns) // block[1]]
        exact[key] = stored[key].float() * spread
    return config, stored, exact


def per_tensor(**options):
    return quantized("weight_scale", block=(1024, 1024), **{"shape": torch.squeeze} | options)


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
    "blocks-bytes": lambda: quantized("scale", E8M0, shape=lambda s: s.view(torch.uint8)),
    "channels": lambda: quantized(block=(1, 1024)),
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


@pytest.mark.parametrize("form", ["blocks-f32", "blocks-ragged", "channels"])
@pytest.mark.parametrize(("quantization", "kind"), [(None, "fp8"), ("none", "bf16")])
def test_shards_that_cut_scale_blocks(form, quantization, kind, tensors, tmp_path):
    shards = [{"tensor_parallel": (rank, 3), "quantization": quantization} for rank in range(3)]
    assert error_of(tmp_path, *FORMS[form](), tensors.device, shards) < oracle.BATCH_BOUND[kind]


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


def without(stored, pattern):
    return {key: value for key, value in stored.items() if not re.search(pattern, key)}


def one_expert_has(scale):
    return lambda stored: with_input_scales(stored, lambda key: scale if ".3." in key else 0.02)


UNCALIBRATED = {
    "one differs": one_expert_has(0.3),
    "one is 1": one_expert_has(1.0),
    "one is 0": one_expert_has(0.0),
    "one is NaN": one_expert_has(torch.nan),
    "one is absent": lambda stored: without(with_input_scales(stored), "3.up_proj.input_scale"),
    "all are 1": lambda stored: with_input_scales(stored, lambda _: 1.0),
    "all are 0": lambda stored: with_input_scales(stored, lambda _: 0.0),
    "all are inf": lambda stored: with_input_scales(stored, lambda _: torch.inf),
    "all are absent": lambda stored: stored,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", UNCALIBRATED)
def test_input_scales_that_do_not_suit_a_bank_are_dynamic_on_every_rank(case, tmp_path):
    config, stored, _ = per_tensor()
    config["shared_expert_intermediate_size"] = 0
    stored = without(stored, "shared")
    static = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    write(tmp_path, config | static, UNCALIBRATED[case](stored))
    if case == "one is absent":  # down's inputs keep their static scale
        stored = without(with_input_scales(stored), "(gate|up)_proj.input")
    dynamic, x = write(tmp_path / "dynamic", config, stored), tokens(HIDDEN)
    for shard in ({}, {"expert_parallel": (0, 4)}, {"tensor_parallel": (1, 2)}):
        y = load_layer(tmp_path, LAYER, **shard)(x)
        assert torch.equal(y, load_layer(dynamic, LAYER, **shard)(x))


def test_an_uncalibrated_expert_leaves_the_usual_error(tmp_path):
    config, stored, exact = per_tensor()
    stored = without(
        with_input_scales(stored, lambda key: 1e5 if ".3." in key else 0.25), "shared.*input"
    )
    assert error_of(tmp_path, config, stored, exact) < oracle.BATCH_BOUND["fp8"]


def test_a_dynamic_config_leaves_input_scales_unused(tmp_path):
    config, stored, _ = per_tensor()
    stated = {"quantization_config": {"activation_scheme": "dynamic"}}
    assert quantization_of(write(tmp_path, config | stated, with_input_scales(stored))) == "groups"


def refusal(folder, config, stored, message, **options):
    with pytest.raises(moekern.Error, match=message) as caught:
        load_layer(write(folder, config, stored), LAYER, **options)
    return caught.value.status


def groups(**listed):
    return {"config_groups": listed}


def group(*targets, inputs=None, **weights):
    return {"targets": targets or ["Linear"], "weights": weights, "input_activations": inputs}


ROTATED = {"transform_config": groups(R4={"apply": [{"location": "input"}]})}
# message: the tensors of one matrix that replace its own (None removes), and quantization_config
NOT_RUN = {
    "dtype float8_e5m2": ({"weight": torch.zeros(WIDTH, HIDDEN).to(torch.float8_e5m2)}, {}),
    "weight_scale_inv has dtype int32": ({"weight_scale_inv": torch.ones(2, 3).int()}, {}),
    r"blocks of \[64, 64\]": ({}, {"weight_block_size": [64, 64]}),
    r"blocks of \[1, 32\]": ({"weight_scale_inv": torch.ones(WIDTH, HIDDEN // 32)}, {}),
    r"blocks of \[1, 64\]": ({"weight_scale_inv": torch.ones(WIDTH, HIDDEN // 64).byte()}, {}),
    "weight .* eight-bit integers": ({"weight": torch.zeros(WIDTH, HIDDEN).char()}, {}),
    "R4.apply.0.location 'input'; .* a transform of the activations": ({}, ROTATED),
}
MALFORMED = {
    f"no tensor {UP}weight_scale_inv": ({"weight_scale_inv": None}, {}),
    r"scale_inv has shape \[3, 2\]; .* \[2, 3\]": ({"weight_scale_inv": torch.ones(3, 2)}, {}),
    r"scale_inv has shape \[1\]; .* \[2, 3\]": ({"weight_scale_inv": torch.ones(1)}, IN_BLOCKS),
    "scale_inv holds nan": ({"weight_scale_inv": torch.full((2, 3), torch.nan)}, {}),
    "both .*weight_scale_inv and .*weight_scale;": ({"weight_scale": torch.ones(2, 3)}, {}),
    f"a tensor {UP}weight_scale_inv": ({"weight": torch.zeros(WIDTH, HIDDEN).bfloat16()}, {}),
    r"scale_inv has shape \[1, 384\]": ({"weight_scale_inv": torch.ones(1, HIDDEN)}, {}),
    r"target 're:\('; it is no pattern": ({}, groups(all=group("re:("))),
    f"a tensor {UP}weight_zero_point": ({"weight_zero_point": torch.ones(1)}, {}),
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


def test_input_scales_for_channels_are_refused(blocks, tmp_path):
    stored = with_input_scales(blocks[1], lambda _: [0.5] * HIDDEN)
    refusal(tmp_path, blocks[0], stored, rf"input_scale has shape \[{HIDDEN}\]")


def test_fused_blocks_that_may_straddle_gate_and_up_are_refused(tmp_path):
    config, stored, _ = quantized(width=224)  # four rows of scales, whether they straddle or not
    refusal(tmp_path, config, fused(stored), "each 128 rows, so gate and up share some")


PER_TOKEN = {"dynamic": True, "strategy": "token"}
IN_ATTENTION = group("re:.*attn", inputs={"dynamic": False}, block_structure=[64, 64])
ASKED = {
    "nothing": ({}, "groups"),
    "V3.1": (IN_BLOCKS | {"scale_fmt": "ue8m0"}, "power_of_two"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "tokens"),
    "weights only": (groups(all=group()), "none"),
    "another module's": (groups(a=IN_ATTENTION, b=group(inputs=PER_TOKEN)), "tokens"),
    "a pattern's": (groups(a=group(), b=group("re:.*expert", inputs=PER_TOKEN)), "tokens"),
    "a name's": (groups(a=group(inputs=PER_TOKEN), b=group(BLOCK[:-1])), "none"),
    "eight bits'": (groups(a=group(num_bits=4), b=group(inputs=PER_TOKEN)), "tokens"),
}


def quantization_of(folder):
    x = tokens(HIDDEN)
    y, all_four = load_layer(folder, LAYER)(x), ("groups", "power_of_two", "tokens", "none")
    [found] = (q for q in all_four if torch.equal(y, load_layer(folder, LAYER, quantization=q)(x)))
    return found


@pytest.mark.parametrize("case", ASKED)
def test_activations_follow_the_config(case, blocks, tmp_path):
    stated, wanted = ASKED[case]
    write(tmp_path, blocks[0] | {"quantization_config": stated}, blocks[1])
    assert quantization_of(tmp_path) == wanted


@pytest.mark.parametrize(
    ("form", "wanted"), [("channels", "tokens"), ("blocks-e8m0", "power_of_two")]
)
def test_without_a_config_activations_follow_the_scales(form, wanted, tmp_path):
    assert quantization_of(write(tmp_path, *FORMS[form]()[:2])) == wanted


def test_older_places_of_the_config_count(blocks, tmp_path):
    write(tmp_path, blocks[0] | {"compression_config": groups(all=group())}, blocks[1])
    assert quantization_of(tmp_path) == "none"
    own = {"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    (write(tmp_path, *blocks) / "hf_quant_config.json").write_text(json.dumps(own))
    assert quantization_of(tmp_path) == "tokens"


def test_llama_4_as_fbgemm_saves_it(tmp_path):
    config, stored, _ = FORMS["channels"]()
    config |= {"model_type": "llama4_text", "intermediate_size": WIDTH}
    del stored[f"{BLOCK}shared_expert_gate.weight"]
    saved = fused(stored, transposed=True)
    saved[f"{BLOCK}experts.down_proj_scale_inv"] = stack(stored, "weight_scale_inv", ["down"])
    saved = {name.removesuffix("_inv"): tensor for name, tensor in saved.items()}
    expected = load_layer(write(tmp_path / "separate", config, stored), LAYER)(tokens(HIDDEN))
    assert torch.equal(load_layer(write(tmp_path, config, saved), LAYER)(tokens(HIDDEN)), expected)


def test_float16(tensors, tmp_path):
    config, source = plain(WIDTH, HIDDEN, EXPERTS)
    halves = {name: tensor.half() for name, tensor in source.items()}
    exact = write(tmp_path / "exact", config, {name: t.float() for name, t in halves.items()})
    x = tokens(HIDDEN).half()
    expected = load_layer(exact, LAYER)(x.float()).double().numpy()
    load = functools.partial(load_layer, layer=LAYER, device=tensors.device)
    y = load(write(tmp_path / "f16", config, halves))(x.to(tensors.device))
    assert oracle.error(y.cpu().numpy(), expected) < oracle.BATCH_BOUND["bf16"] / 8
    converted = load(write(tmp_path, config, source), dtype=torch.float16)
    assert torch.equal(converted(x.to(tensors.device)), y)
