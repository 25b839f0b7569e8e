"""Four-bit checkpoints written by hand. tests/formats has those that their makers write."""

import json

import four_bit
import moekern
import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import _target, load_layer  # noqa: E402

HIDDEN, WIDTH, EXPERTS, GROUP = 256, 192, 4, 64
UP = f"{BLOCK}experts.2.up_proj."
QWEIGHT = {"values": "qweight", "scales": "scales", "zero_points": "qzeros"}
COMPRESSED = {"values": "weight_packed", "zero_points": "weight_zero_point"}
MODELOPT = {"values": "weight", "scales": "weight_scale", "global_scales": "weight_scale_2"}
ASYMMETRIC = {"weights": {"num_bits": 4, "group_size": GROUP, "symmetric": False}}
# The tensors' names, and quantization_config
SAVED_AS = {
    "mxfp4": (MODELOPT, {}),
    "nvfp4": (MODELOPT, {}),
    "int4": (MODELOPT | COMPRESSED, {"config_groups": {"all": ASYMMETRIC}}),
    "gptq": (QWEIGHT, {"quant_method": "gptq", "group_size": GROUP}),
    "gptq_v2": (QWEIGHT, {"quant_method": "gptq", "group_size": GROUP, "format": "gptq_v2"}),
    "awq": (QWEIGHT, {"quant_method": "awq", "group_size": GROUP, "version": "GEMM"}),
}


def as_torch(array):
    array = np.ascontiguousarray(array)
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def quantized(encoding):
    """A config, its tensors, and the same model in bf16. The shared expert is not quantised."""
    config, exact = plain(WIDTH, HIDDEN, EXPERTS)
    names, quantization = SAVED_AS[encoding]
    stored = {name: tensor for name, tensor in exact.items() if ".experts." not in name}
    for seed, role in enumerate(("gate", "up", "down")):
        stems = [f"{BLOCK}experts.{e}.{role}_proj." for e in range(EXPERTS)]
        shape = (EXPERTS, *exact[f"{stems[0]}weight"].shape)
        arrays, weights = four_bit.make(encoding, shape, seed, group=GROUP)
        for e, stem in enumerate(stems):
            stored |= {stem + names[k]: as_torch(arrays[k][e]) for k in arrays if k in names}
            exact[f"{stem}weight"] = torch.from_numpy(weights[e]).bfloat16()
    return config | {"quantization_config": quantization}, stored, exact


def output(folder, config, stored, device="cpu", **options):
    layer = load_layer(write(folder, config, stored), LAYER, device=device, **options)
    return layer(tokens(HIDDEN).to(device))


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_gives_the_bits_of_its_dequantised_weights(encoding, tensors, tmp_path):
    config, stored, exact = quantized(encoding)
    for shard in ({}, {"expert_parallel": (1, 2), "tensor_parallel": (1, 2)}):  # it cuts a group
        y = output(tmp_path, config, stored, tensors.device, **shard)
        assert torch.equal(y, output(tmp_path / "exact", config, exact, tensors.device, **shard))


@pytest.mark.parametrize(
    ("encoding", "packing"),
    [
        ("gptq", "auto_round:auto_gptq"),
        ("gptq_v2", "auto_round"),
        ("gptq_v2", "auto_round:gptqmodel"),
        ("awq", "auto_round:auto_awq"),
    ],
)
def test_autoround_names_its_packing_and_has_negative_scales(encoding, packing, tmp_path):
    config, stored, exact = quantized(encoding)
    stored[f"{UP}scales"], exact[f"{UP}weight"] = -stored[f"{UP}scales"], -exact[f"{UP}weight"]
    stated = {"quant_method": "auto-round", "packing_format": packing, "group_size": GROUP}
    config["quantization_config"] = stated | {"bits": 4, "data_type": "int", "sym": False}
    assert torch.equal(output(tmp_path, config, stored), output(tmp_path / "b", config, exact))


def test_llama_4_as_modelopt_saves_it(tmp_path):
    config, stored, _ = quantized("nvfp4")
    config |= {"model_type": "llama4_text", "intermediate_size": WIDTH}
    del stored[f"{BLOCK}shared_expert_gate.weight"]
    fused = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    for name, roles in (("gate_up", ("gate", "up")), ("down", ("down",))):
        for part in MODELOPT.values():
            each = [
                torch.cat([stored[f"{BLOCK}experts.{e}.{role}_proj.{part}"] for role in roles])
                for e in range(EXPERTS)
            ]
            stack = torch.stack(each)
            key = f"{BLOCK}experts.{name}_proj_{part}".removesuffix("_weight")
            fused[key] = stack.mT if stack.ndim == 3 else stack[:, 0]
    assert torch.equal(output(tmp_path, config, fused), output(tmp_path / "b", config, stored))


@pytest.mark.parametrize(
    ("encoding", "file", "own"),
    [
        ("gptq", "quantize_config.json", {"group_size": GROUP}),
        ("awq", "quant_config.json", {"q_group_size": GROUP, "version": "GEMM"}),
    ],
)
def test_config_in_the_quantisers_own_file(encoding, file, own, tmp_path):
    config, stored, exact = quantized(encoding)
    del config["quantization_config"]
    (tmp_path / file).write_text(json.dumps(own))
    assert torch.equal(output(tmp_path, config, stored), output(tmp_path / "b", config, exact))


def test_float32_beside_quantised_weights_needs_a_dtype(tmp_path):
    config, stored, _ = quantized("gptq")
    wide = stored | {name: t.float() for name, t in stored.items() if "shared" in name}
    with pytest.raises(moekern.Error, match=r"is float32, but .*qweight is quantised; pass dtype="):
        output(tmp_path, config, wide)
    assert torch.equal(output(tmp_path, config, wide, dtype=BF16), output(tmp_path, config, stored))


def test_another_ranks_scales_are_not_read(tmp_path):
    config, stored, exact = quantized("mxfp4")
    stored[f"{UP}weight_scale"].view(torch.uint8)[WIDTH // 2 :] = 255
    y = output(tmp_path, config, stored, tensor_parallel=(0, 2))
    assert torch.equal(y, output(tmp_path / "b", config, exact, tensor_parallel=(0, 2)))


@pytest.mark.parametrize("symmetric", [False, True])
def test_packs_an_expert_at_a_time_without_needless_zero_points(symmetric, tmp_path, monkeypatch):
    config, stored, _ = quantized("gptq")
    for name in (name for name in stored if name.endswith("qzeros")):
        if symmetric or "experts.3" not in name:
            stored[name].fill_(0x77777777)
    seen = []

    def pack(**arguments):
        seen.append((len(arguments["values"]), "zero_points" not in arguments))
        return moekern.pack(**arguments)

    monkeypatch.setattr(_target, "pack", pack)
    output(tmp_path, config, stored)
    assert seen == [(1, symmetric)] * 3 * EXPERTS


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def full(dtype, value, *shape):
    return torch.full(shape, value).to(dtype)


BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SHUFFLED = (torch.arange(HIDDEN) % (HIDDEN // GROUP)).int()
# message: the encoding, the tensors that replace one matrix's (None removes), and the config's keys
NOT_RUN = {
    "g_idx .* reordered groups": ("gptq", {"g_idx": SHUFFLED}, {}),
    "weight_g_idx .* reordered groups": ("int4", {"weight_g_idx": SHUFFLED}, {}),
    "qweight .* 8-bit integers .*'awq'": ("awq", {"qweight": words(HIDDEN, WIDTH // 4)}, {}),
    "qweight .* 3-bit integers": ("gptq", {"qweight": words(HIDDEN * 3 // 32, WIDTH)}, {}),
    "weight_packed .* 2-bit": ("int4", {"weight_packed": words(WIDTH, HIDDEN // 16)}, {}),
    "qweight has dtype int16": ("gptq", {"qweight": words(HIDDEN // 4, WIDTH).short()}, {}),
    "version 'gemv'": ("awq", {}, {"version": "gemv"}),
    "backend 'llm-awq'": ("awq", {}, {"backend": "llm-awq"}),
    "checkpoint_format 'marlin'": ("gptq", {}, {"checkpoint_format": "marlin"}),
    "no config says .*'auto-round'": ("gptq", {}, {"quant_method": "auto-round"}),
    "packing_format 'auto_round:fake'": (
        "gptq",
        {},
        {"quant_method": "auto-round", "sym": True, "packing_format": "auto_round:fake"},
    ),
    "scales .* groups of 16": (
        "gptq",
        {"scales": full(BF16, 1, HIDDEN // 16, WIDTH)},
        {"dynamic": {"+:.*up_proj": {"group_size": 16}}},
    ),
    "scales has dtype float32": ("awq", {"scales": torch.ones(HIDDEN // GROUP, WIDTH)}, {}),
    "floats in groups of 32": ("nvfp4", {"weight_scale": full(E4M3, 1, WIDTH, HIDDEN // 32)}, {}),
    "bytes with scales in torch.float32": ("mxfp4", {"weight_scale": torch.ones(WIDTH, 2)}, {}),
    "bitsandbytes": ("mxfp4", {"weight.absmax": torch.ones(1)}, {}),
}
MALFORMED = {
    f"no tensor {UP}weight_zero_point": ("int4", {"weight_zero_point": None}, {}),
    f"no tensor {UP}qzeros": ("awq", {"qzeros": None}, {}),
    f"no tensor {UP}weight_scale_2 or": ("nvfp4", {"weight_scale_2": None}, {}),
    f"no tensor {UP}weight or .*'gptq'": ("gptq", {"qweight": None, "B": words(1)}, {}),
    r"qweight has shape \[256, 24\]; .* \[32, 192\]": ("gptq", {"qweight": words(HIDDEN, 24)}, {}),
    r"scales has shape \[4, 192\]; .* are \[128\]": ("gptq", {}, {"group_size": 128}),
    "group_size '64'; it must be an integer": ("gptq", {}, {"group_size": "64"}),
    "format 'gptq_v2', but .*format 'gptq'": ("gptq_v2", {}, {"checkpoint_format": "gptq"}),
    r"weight_shape is \[1, 2\]": ("int4", {"weight_shape": torch.tensor([1, 2])}, {}),
    "both .*_2 and .*global_scale": ("nvfp4", {"weight_global_scale": torch.ones(1)}, {}),
    "weight_global_scale holds 0.0": (
        "nvfp4",
        {"weight_scale_2": None, "weight_global_scale": torch.zeros(1)},
        {},
    ),
    "scales holds inf": ("awq", {"scales": full(BF16, torch.inf, HIDDEN // GROUP, WIDTH)}, {}),
    f"a tensor {UP}bias": ("gptq", {"bias": torch.ones(WIDTH)}, {}),
    f"a tensor {UP}pre_quant_scale": ("nvfp4", {"pre_quant_scale": torch.ones(HIDDEN)}, {}),
    f"a tensor {UP}qzeros": (
        "gptq",
        {"qweight": None, "weight": full(BF16, 0, WIDTH, HIDDEN)},
        {},
    ),
}


@pytest.mark.parametrize("message", [*NOT_RUN, *MALFORMED])
def test_refused(message, tmp_path):
    encoding, changes, keys = (NOT_RUN | MALFORMED)[message]
    config, stored, _ = quantized(encoding)
    config["quantization_config"] = config["quantization_config"] | keys
    stored |= {UP + part: tensor for part, tensor in changes.items()}
    with pytest.raises(moekern.Error, match=message) as caught:
        output(tmp_path, config, {name: t for name, t in stored.items() if t is not None})
    assert (caught.value.status == moekern.Status.UNSUPPORTED) == (message in NOT_RUN)


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_scales_are_refused_from_where_the_library_counts_them_as_nan(encoding, tmp_path):
    config, stored, _ = quantized(encoding)
    name = f"{BLOCK}experts.2.down_proj.{SAVED_AS[encoding][0]['scales']}"
    largest = {"mxfp4": 2.0**33, "nvfp4": 448.0}.get(encoding, 2.0**34 - 2.0**26)
    wild = [torch.nan] if encoding == "nvfp4" else [2.0**34, 2.0**100, torch.nan]

    def run(scale):
        stored[name][-1, -1:] = full(stored[name].dtype, scale, 1)
        return output(tmp_path, config, stored)

    for sign in (1,) if encoding == "mxfp4" else (1, -1):
        assert run(sign * largest).isfinite().all()
        for scale in wild:
            with pytest.raises(moekern.Error, match=rf"{name} holds .* below 2\^34 in magnitude"):
                run(sign * scale)
