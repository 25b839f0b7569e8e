"""int8 and MXFP8 checkpoints, written by hand."""

import json

import moekern
import pytest
from moekern.__main__ import main
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from descriptions import check_names  # noqa: E402
from moekern.checkpoint import load_layer  # noqa: E402

HIDDEN, WIDTH = 192, 320  # a last group of 128 is short
UP = f"{BLOCK}experts.2.up_proj."
FORMS = {  # the format, and the width of a group
    "channels": ("int-quantized", None),
    "groups": ("int-quantized", 64),
    "words": ("pack-quantized", 128),
    "gptq": ("gptq", 128),
    "mxfp8": ("mxfp8-quantized", 32),
}


def quantized(form, suffixes="proj.weight", **changes):
    """A config, its tensors, and the same model in float32."""
    (layout, group), (config, source) = FORMS[form], plain(WIDTH, HIDDEN)
    stored, exact = dict(source), {key: value.float() for key, value in source.items()}
    generator = torch.Generator().manual_seed(2)
    for key in (key for key in source if key.endswith(suffixes)):
        rows, columns = source[key].shape
        groups = torch.arange(columns) // (group or columns)
        powers = torch.rand(rows, groups[-1] + 1, generator=generator) * 2 - 10
        if form == "mxfp8":
            values, scales = (
                (source[key].float() * 512).to(torch.float8_e4m3fn),
                2 ** powers.round(),
            )
            stored[f"{key}_scale"] = (powers.round() + 127).byte()
        else:
            values = torch.randint(-128, 128, (rows, columns), generator=generator).char()
            stored[f"{key}_scale"] = scales = (2**powers / 2).bfloat16()
        stored[key], exact[key] = values, values.float() * scales.float()[:, groups]
        if form in ("words", "gptq"):
            stored[f"{key}_packed"] = (stored.pop(key).int() + 128).byte().view(torch.int32)
        if form == "gptq":
            module = key.removesuffix("weight")
            stored[f"{module}qweight"] = stored.pop(f"{key}_packed").T
            stored[f"{module}scales"] = stored.pop(f"{key}_scale").T
    if form == "gptq":
        stated = {"quant_method": "gptq", "bits": 8, "group_size": group, "sym": True} | changes
        return config | {"quantization_config": stated}, stored, exact
    weights = {"num_bits": 8, "type": "float" if form == "mxfp8" else "int", "symmetric": True}
    weights |= {"strategy": "group" if group else "channel", "group_size": group} | changes
    stated = {"quant_method": "compressed-tensors", "format": layout}
    stated["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return config | {"quantization_config": stated}, stored, exact


def error(folder, config, exact, y):
    expected = load_layer(write(folder / "exact", config, exact), LAYER)(tokens(HIDDEN).float())
    return oracle.error(y.float().numpy(), expected.double().numpy())


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_layer_and_its_shards_have_the_exact_weights(form, pack, tensors, tmp_path):
    config, stored, exact = quantized(form)
    folder, x = write(tmp_path, config, stored), tokens(HIDDEN).to(tensors.device)
    whole, *shards = (
        load_layer(folder, LAYER, device=x.device, tensor_parallel=shard, pack=pack)(x)
        .float()
        .cpu()
        for shard in ((0, 1), (0, 2), (1, 2))
    )
    for y in (whole, sum(shards)):
        assert error(tmp_path, config, exact, y) <= oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize("form", ["channels", "mxfp8"])
def test_only_int8_weights_meet_8_bit_activations(form, tmp_path):
    config, stored, exact = quantized(form)
    stored[f"{UP}input_scale"] = torch.ones(1)
    y = load_layer(write(tmp_path, config, stored), LAYER, input_dtype=torch.int8)(tokens(HIDDEN))
    found = error(tmp_path, config, exact, y)
    assert found <= oracle.BATCH_BOUND["int8"]
    assert (found > oracle.BATCH_BOUND["bf16"]) == (form == "channels")


def test_four_bit_weights_refuse_8_bit_activations(tmp_path):
    config, stored, _ = quantized("words", num_bits=4)
    stored = {k: v[:, : v.shape[1] // 2] if "_packed" in k else v for k, v in stored.items()}
    with pytest.raises(moekern.Error, match=r"input_dtype .*int8"):
        load_layer(write(tmp_path, config, stored), LAYER, input_dtype="int8")


@pytest.mark.parametrize("form", FORMS)
def test_a_router_and_a_lone_matrix_are_dequantised(form, tmp_path):
    config, stored, exact = quantized(form, ("mlp.gate.weight", f"{UP}weight"))
    y = load_layer(write(tmp_path, config, stored), LAYER)(tokens(HIDDEN))
    assert error(tmp_path, config, exact, y) <= oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize(
    ("stated", "scales"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale"),
    ],
)
def test_other_writers_of_mxfp8(stated, scales, tmp_path):
    config, stored, _ = quantized("mxfp8")
    expected = load_layer(write(tmp_path / "first", config, stored), LAYER)(tokens(HIDDEN))
    stored = {key.replace("weight_scale", scales): value for key, value in stored.items()}
    folder = write(tmp_path, config | {"quantization_config": stated}, stored)
    assert torch.equal(load_layer(folder, LAYER)(tokens(HIDDEN)), expected)


@pytest.mark.parametrize("form", FORMS)
def test_inspect_names_their_tensors(form, tmp_path, capsys):
    folder = write(tmp_path, *quantized(form)[:2])
    assert main(["inspect", str(folder), "--layer", str(LAYER), "--json"]) == 0
    [layer] = json.loads(capsys.readouterr().out)["layers"]
    check_names(layer, folder)
    [down] = layer["options"]["banks"][0]["down"]
    assert down["encoding"] == f"MOEKERN_ENCODING_{'MXFP8' if form == 'mxfp8' else 'INT8'}"
    assert down.get("transposed", False) == (form == "gptq")
    assert (down["block_rows"], down["block_cols"]) == (0, FORMS[form][1] or moekern._abi.MAX_WIDTH)


def zero_points(byte):
    return torch.full((2, WIDTH), byte).byte().view(torch.int32)


@pytest.mark.parametrize("byte", [127, 128])
def test_gptq_stores_symmetry_in_two_ways(byte, tmp_path):
    config, stored, exact = quantized("gptq")
    folder = write(tmp_path, config, stored | {f"{UP}qzeros": zero_points(byte)})
    y = load_layer(folder, LAYER)(tokens(HIDDEN))
    assert error(tmp_path, config, exact, y) <= oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}, "quant_algo 'W8A8_SQ"),
        ({"quant_method": "bitsandbytes"}, "eight-bit integers .*'bitsandbytes'"),
        ({"quant_method": "quark"}, "eight-bit integers .*'quark'"),
    ],
)
def test_other_writers_of_int8_are_named(stated, message, tmp_path):
    config, stored, _ = quantized("channels")
    with pytest.raises(moekern.Error, match=message):
        load_layer(write(tmp_path, config | {"quantization_config": stated}, stored), LAYER)


NANS = torch.full((WIDTH, HIDDEN // 32), 255).byte()
REFUSALS = {  # the form, changes to its config, and further tensors of one matrix
    "eight-bit integers with zero points": ("groups", {"symmetric": False}, {}),
    "qweight .* integers with zero points": ("gptq", {"sym": False}, {}),
    "qzeros .* other than 128": ("gptq", {}, {"qzeros": zero_points(100)}),
    "no tensor .*qzeros": ("gptq", {"sym": None}, {}),
    "AWQ's eight-bit integers": ("gptq", {"quant_method": "awq"}, {}),
    "strategy 'tensor'": ("channels", {"strategy": "tensor"}, {}),
    "num_bits 4, but .* is stored as eight-bit integers": ("words", {"num_bits": 4}, {}),
    "must fit one group_size": ("groups", {"group_size": 32}, {}),
    "reordered groups": ("groups", {}, {"weight_g_idx": torch.arange(HIDDEN).flip(0) // 64}),
    "a tensor .*weight_zero_point": ("channels", {}, {"weight_zero_point": torch.ones(WIDTH, 1)}),
    "holds inf": ("channels", {}, {"weight_scale": torch.full((WIDTH, 1), torch.inf).bfloat16()}),
    "holds nan": ("mxfp8", {}, {"weight_scale": NANS}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message, tmp_path):
    form, changes, tensors = REFUSALS[message]
    config, stored, _ = quantized(form, **changes)
    stored |= {UP + name: tensor for name, tensor in tensors.items()}
    with pytest.raises(moekern.Error, match=message):
        load_layer(write(tmp_path, config, stored), LAYER)
