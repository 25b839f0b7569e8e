"""Quantisation configs: their keys at every depth, their overrides, and several of them at once."""

import json

import moekern
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import test_checkpoint_formats as fp8  # noqa: E402
from checkpoints import BLOCK, LAYER, one_thread, tokens, write  # noqa: E402, F401
from moekern.checkpoint import load_layer  # noqa: E402
from test_checkpoint_four_bit import GROUP, UP, output, quantized  # noqa: E402

SEVENS, EIGHTS = 0x77777777, 0x88888888 - 2**32
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
AWQ = GPTQ | {"quant_method": "awq"}


def with_zero_points(stored, word, within=""):
    names = [name for name in stored if name.endswith(("qzeros", "zero_point")) and within in name]
    return stored | {name: torch.full_like(stored[name], word) for name in names}


def result(folder, encoding, stated, change=lambda stored: stored, **files):
    config, stored, _ = quantized(encoding)
    folder.mkdir(exist_ok=True)
    for file, values in files.items():
        (folder / f"{file}.json").write_text(json.dumps(values))
    return output(folder, config | {"quantization_config": stated}, change(stored))


@pytest.fixture(scope="module")
def symmetric(tmp_path_factory):
    """Version 2 stores zero points as they are, and sym false has them taken at their word."""
    stated = GPTQ | {"format": "gptq_v2", "sym": False}
    folder = tmp_path_factory.mktemp("symmetric")
    return result(folder, "gptq", stated, lambda stored: with_zero_points(stored, EIGHTS))


@pytest.mark.parametrize("word", [SEVENS, EIGHTS])
@pytest.mark.parametrize("layout", [None, "gptq", "gptq_v2"])
@pytest.mark.parametrize("sym", [True, None])
def test_symmetric_means_8(sym, layout, word, symmetric, tmp_path):
    stated = GPTQ | {"sym": sym, "checkpoint_format": layout}
    y = result(tmp_path, "gptq", stated, lambda stored: with_zero_points(stored, word))
    assert torch.equal(y, symmetric)


def test_symmetric_needs_no_zero_points(symmetric, tmp_path):
    def without(stored):
        return {name: tensor for name, tensor in stored.items() if "qzeros" not in name}

    assert torch.equal(result(tmp_path, "gptq", GPTQ | {"sym": True}, without), symmetric)


@pytest.mark.parametrize("file", ["quantize_config", "quantization_config"])
def test_version_2_stated_only_in_the_quantisers_file(file, tmp_path):
    config, _, exact = quantized("gptq_v2")
    own = {file: {"bits": 4, "sym": False, "checkpoint_format": "gptq_v2"}}
    y = result(tmp_path, "gptq_v2", GPTQ, **own)
    assert torch.equal(y, output(tmp_path / "exact", config, exact))


@pytest.mark.parametrize(
    "override",
    [
        {"dynamic": {"-:.*attn": {}, r"+:.*experts\.2\.": {"sym": False}}},
        {"extra_config": {UP[:-1]: {"sym": False}}},
        {"extra_config": {r"experts\.2": {"sym": False}}},
    ],
)
def test_one_modules_override_is_followed(override, tmp_path):
    def nines(stored):  # in that module, and eights in the others
        return with_zero_points(with_zero_points(stored, SEVENS), EIGHTS, UP)

    y = result(tmp_path, "gptq", GPTQ | {"sym": True} | override, nines)
    assert torch.equal(y, result(tmp_path, "gptq", GPTQ | {"sym": False}, nines))
    assert not torch.equal(y, result(tmp_path, "gptq", GPTQ | {"sym": True}, nines))


def test_awq_as_transformers_saves_it_has_zero_points_though_it_says_sym(tmp_path):
    stated = json.loads(json.dumps(transformers.AwqConfig(group_size=GROUP).to_dict()))
    assert stated["sym"] and stated["zero_point"]
    assert torch.equal(result(tmp_path, "awq", stated), result(tmp_path, "awq", AWQ))


def test_zero_points_that_autogptq_overwrote_are_refused(tmp_path):
    def overwritten(stored):
        stored = with_zero_points(stored, 0x67867867)
        stored[f"{UP}qzeros"][1, 2] = 0xFFFFF867 - 2**32
        return stored

    with pytest.raises(moekern.Error, match=f"{UP}qzeros has lost zero points: AutoGPTQ's"):
        result(tmp_path, "gptq", GPTQ | {"sym": False}, overwritten)


def group(**changes):
    weights = {"num_bits": 4, "group_size": GROUP, "symmetric": False} | changes.pop("weights", {})
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights} | changes}}


def transform(**step):
    return {"transform_config": {"config_groups": {"R": {"apply": [{"inverse": True}, step]}}}}


def quark(**changes):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}} | changes


# message: the encoding, and quantization_config
NOT_RUN = {
    "quantization_config.novel False, a key that moekern does not know": (
        "nvfp4",
        {"novel": False},
    ),
    "all.weights.novel 1, a key": ("int4", group(weights={"novel": 1})),
    "all.input_activations.novel 1, a key": ("int4", group(input_activations={"novel": 1})),
    r"dynamic.\+:.\*attn.novel 1, a key": ("gptq", GPTQ | {"dynamic": {"+:.*attn": {"novel": 1}}}),
    "R.apply.1.novel 1, a key": ("nvfp4", transform(novel=1)),
    r"\*.weight.1.novel 1, a key": (
        "mxfp4",
        quark(layer_quant_config={"*": {"weight": [{}, {"novel": 1}]}}),
    ),
    "quant_method 'fp_quant'; moekern does not run": (
        "mxfp4",
        {"a": 1, "quant_method": "fp_quant"},
    ),
    "spinquant_config .* a rotation": ("gptq", GPTQ | {"spinquant_config": {"r1": True}}),
    "rotation 'hadamard'; .* a rotation": ("gptq", GPTQ | {"rotation": "hadamard"}),
    "x.rotation_config .* a rotation": ("nvfp4", {"extra_config": {"x": {"rotation_config": [1]}}}),
    "algo_config.1.name 'rotation'": (
        "mxfp4",
        quark(algo_config=[{"name": "awq", "scaling_layers": []}, {"name": "rotation"}]),
    ),
    "location 'output'; .* a transform": ("nvfp4", transform(location="output")),
    "location 'novel'; .* a transform": ("nvfp4", transform(location="novel")),
    "adapter .* an adapter": ("gptq", GPTQ | {"adapter": {"rank": 8}}),
    "format 'sparse-24-bitmask'": ("nvfp4", {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    "moe_sparsity_config .* pruned": ("nvfp4", {"moe_sparsity_config": {"method": "novice"}}),
    "all.output_activations": ("int4", group(output_activations={"num_bits": 4})),
    "output_tensors": ("mxfp4", quark(layer_quant_config={"*exp*": {"output_tensors": {"a": 1}}})),
    "all.format 'marlin-24'": ("int4", group(format="marlin-24")),
    "weights.type 'codebook'": ("int4", group(weights={"type": "codebook"})),
    "data_type 'mx_int4'": ("mxfp4", {"data_type": "mx_int4"}),
    "quant_algo 'NVFP4_SVD'": (
        "nvfp4",
        {"quantized_layers": {UP[:-1]: {"quant_algo": "NVFP4_SVD"}}},
    ),
    "expert_dtype 'int4'": ("mxfp4", {"expert_dtype": "int4"}),
    "scale_format 'e5m3'": (
        "mxfp4",
        quark(global_quant_config={"weight": {"scale_format": "e5m3"}}),
    ),
    "is_marlin_format True": ("gptq", GPTQ | {"is_marlin_format": True}),
    "pack_method 'order'": ("awq", AWQ | {"export": {"pack_method": "order"}}),
}
MALFORMED = {
    "sym 'true'; it must be true or false": ("gptq", GPTQ | {"sym": "true"}),
    "bits '4'; it must be an integer": ("gptq", GPTQ | {"bits": "4"}),
    "checkpoint_format 2; it must be a string": ("gptq", GPTQ | {"checkpoint_format": 2}),
    "dynamic True; it must be an object": ("gptq", GPTQ | {"dynamic": True}),
    "quantization_config 'gptq'; it must be an object": ("gptq", "gptq"),
    "sym True, so every zero point is 8, but .*qzeros has others": ("gptq", GPTQ | {"sym": True}),
    "zero_point False, so every zero point is 8": ("awq", AWQ | {"zero_point": False}),
    "symmetric True, so every zero point is 8": ("int4", group(weights={"symmetric": True})),
    "bits 8, but .*qweight is stored as four-bit integers": ("gptq", GPTQ | {"bits": 8}),
    "type 'float', but .* four-bit integers": ("int4", group(weights={"type": "float"})),
    "type 'int', but .* four-bit floats": ("mxfp4", group(weights={"type": "int"})),
    "desc_act True, but no g_idx gives the order": ("gptq", GPTQ | {"desc_act": True}),
    "actorder 'group', but no weight_g_idx": ("int4", group(weights={"actorder": "group"})),
    r"it must fit one group_size of the config's, which are \[-1\]": (
        "gptq",
        GPTQ | {"group_size": -1},
    ),
}


@pytest.mark.parametrize("message", [*NOT_RUN, *MALFORMED])
def test_refused(message, tmp_path):
    with pytest.raises(moekern.Error, match=message) as caught:
        result(tmp_path, *(NOT_RUN | MALFORMED)[message])
    assert (caught.value.status == moekern.Status.UNSUPPORTED) == (message in NOT_RUN)


@pytest.mark.parametrize(
    ("key", "value"),
    [("quant_method", "awq"), ("format", "gptq_v2"), ("sym", True), ("q_group_size", 2 * GROUP)],
)
def test_configs_that_contradict_each_other_are_refused(key, value, tmp_path):
    stated = GPTQ | {"checkpoint_format": "gptq", "sym": False}
    both = f"config.json has .*, but quantize_config.json has {key} {value!r}; they must agree"
    with pytest.raises(moekern.Error, match=both):
        result(tmp_path, "gptq", stated, quantize_config={key: value})


def test_overrides_that_contradict_each_other_are_refused(tmp_path):
    first, second = ({"dynamic": {"+:.*up_proj": {"sym": sym}}} for sym in (False, True))
    with pytest.raises(moekern.Error, match=r"sym False, but quantize_config\.json .*sym True"):
        result(tmp_path, "gptq", GPTQ | first, quantize_config=second)


def test_every_place_of_a_config_is_read(tmp_path):
    config, stored, _ = quantized("gptq")
    nested = {"text_config": config | {"quantization_config": {"novel": 1}}}
    for whole in (nested, config | {"compression_config": {"novel": 1}}):
        with pytest.raises(moekern.Error, match=r"_config\.novel 1"):
            output(tmp_path, whole | {"quantization_config": GPTQ}, stored)
    with pytest.raises(moekern.Error, match=r"hf_quant_config\.json has quantization\.novel 1"):
        result(tmp_path, "gptq", GPTQ, hf_quant_config={"quantization": {"novel": 1}})


FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MIXED = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
MIXED["quantized_layers"] = {
    f"{BLOCK}experts": {"quant_algo": "NVFP4", "group_size": 16},
    "model.layers.1.self_attn.q_proj": {"quant_algo": "MXFP8"},
}
# Shaped as published ones are: the encoding, quantization_config, and the quantiser's own file
HARMLESS = {
    "nulls": ("nvfp4", dict.fromkeys(["rotation", "sparsity_config", "sym", "novel"]), {}),
    "empty": ("nvfp4", {"sparsity_config": {}, "transform_config": {}, "dynamic": {}}, {}),
    "sparse zeros": ("nvfp4", {"sparsity_config": {"format": "dense", "targets": []}}, {}),
    "rotated weights": ("nvfp4", transform(location="weight_input"), {}),
    "NVFP4 experts in fp8": ("nvfp4", FP8_BLOCKS | MIXED, {"quantization": MIXED, "producer": {}}),
    "Quark's cache": (
        "mxfp4",
        quark(layer_quant_config={"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}),
        {},
    ),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_harmless_keys_change_nothing(case, tmp_path):
    encoding, stated, own = HARMLESS[case]
    y = result(tmp_path / "stated", encoding, stated, hf_quant_config=own)
    assert torch.equal(y, result(tmp_path, encoding, {}))


@pytest.mark.parametrize(
    "name", ["GPTQ", "Awq", "AutoRound", "FineGrainedFP8", "FbgemmFp8", "Mxfp4", "BitsAndBytes"]
)
def test_transformers_own_configs_leave_an_unquantised_layer_as_it_is(name, tmp_path):
    made = getattr(transformers, f"{name}Config")(**{"bits": 4} if name == "GPTQ" else {})
    config, _, exact = quantized("gptq")
    stated = {"quantization_config": json.loads(json.dumps(made.to_dict()))}
    assert torch.equal(output(tmp_path, config | stated, exact), output(tmp_path, config, exact))


DIVIDING = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}


@pytest.mark.parametrize(
    ("block", "stated"),
    [
        ((1, 1024), DIVIDING),
        ((1024, 1024), DIVIDING),
        ((128, 128), DIVIDING | {"weight_block_size": [128, 128]}),
        ((1, 1024), {"weight_scale_method": "row", "weight_scale_semantics": None}),
    ],
)
def test_scales_that_divide(block, stated, tmp_path):
    def run(config, stored):
        return load_layer(write(tmp_path, config, stored), LAYER)(tokens(fp8.HIDDEN))

    def exact(scales):  # powers of two, which have exact inverses
        return scales.log2().round().exp2().squeeze()

    config, stored, _ = fp8.quantized(block=block, shape=exact)
    inverse = fp8.quantized(block=block, shape=lambda scales: 1 / exact(scales))[1]
    assert torch.equal(run(config | {"quantization_config": stated}, inverse), run(config, stored))


@pytest.mark.parametrize(
    ("message", "stated"),
    [
        ("weight_scale_semantics 'log'", {"weight_scale_semantics": "log"}),
        ("fmt 'e5m2'", {"fmt": "e5m2"}),
        ("scale_fmt 'ue5m3'", {"scale_fmt": "ue5m3"}),
        ("activation_scheme 'delayed'", {"activation_scheme": "delayed"}),
        ("ch_axis 1", {"global_quant_config": {"weight": {"ch_axis": 1}}}),
    ],
)
def test_fp8_that_means_something_else_is_refused(message, stated, tmp_path):
    config, stored, _ = fp8.quantized(block=(1, 1024), shape=torch.flatten)
    fp8.refusal(tmp_path, config | {"quantization_config": stated}, stored, message)
