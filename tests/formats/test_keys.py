"""The loader's table has a rule for every key that the makers' config classes can write."""

import json

import pytest
from moekern.checkpoint import _quantization_keys as tables
from moekern.checkpoint._rules import Source, Stated
from packages import module


def read(config):
    return Source(Stated("config.json", "", json.loads(json.dumps(config))), tables.KEYS)


@pytest.mark.parametrize(
    ("package", "name", "table"),
    [
        ("quantization", "QuantizationConfig", tables.KEYS),
        ("quantization", "QuantizationScheme", tables._GROUP),
        ("quantization", "QuantizationArgs", tables._WEIGHTS),
        ("transform", "TransformScheme", tables._TRANSFORM),
        ("transform", "TransformArgs", tables._TRANSFORM_STEP),
        ("config", "SparsityCompressionConfig", tables._SPARSITY),
    ],
)
def test_compressed_tensors_fields(package, name, table):
    fields = getattr(module(f"compressed_tensors.{package}"), name).model_fields
    assert fields and not fields.keys() - table.keys()


def test_compressed_tensors_presets():
    schemes = module("compressed_tensors.quantization.quant_scheme")
    made = (schemes.preset_name_to_scheme(name, ["Linear"]) for name in schemes.PRESET_SCHEMES)
    groups = {str(n): scheme.model_dump(mode="json") for n, scheme in enumerate(made)}
    overrides = read({"config_groups": groups}).overrides.values()
    assert {4, 8} <= {facts["bits"].meaning for facts in overrides if "bits" in facts}


@pytest.mark.parametrize(
    "algorithm",
    [
        "FP8",
        "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_PB_WO",
        "NVFP4",
        "W4A16_NVFP4",
        "MXFP4",
        "W4A16_MXFP4",
        "MXFP8",
    ],
)
def test_modelopt_alone_and_mixed(algorithm):
    convert = module("modelopt.torch.export.convert_hf_config").convert_hf_quant_config_format
    alone = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    mixed = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a.0.b": {"quant_algo": algorithm}},
    }
    for stated in (alone, mixed):
        own = {"producer": {"name": "modelopt"}, "quantization": stated}
        for config in (own, convert(own)):
            assert read(config).overall["algorithm"].meaning == stated["quant_algo"].lower()


@pytest.mark.parametrize("name", ["GPTQConfig", "AWQConfig", "RTNConfig", "FP8Config"])
def test_gptqmodel(name):
    dynamic = {"+:.*up_proj": {"group_size": 32}} if name != "FP8Config" else {"-:.*up_proj": {}}
    config = getattr(module("gptqmodel.quantization.config"), name)(dynamic=dynamic)
    assert len(read(config.to_dict()).overrides) == 1
