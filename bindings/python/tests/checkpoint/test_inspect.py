"""`moekern inspect`, which must agree with `load_layer` without reading a weight."""

import json
import re
from types import SimpleNamespace

import moekern
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import huggingface_hub  # noqa: E402
import test_checkpoint_files as files  # noqa: E402
import test_checkpoint_formats as fp8  # noqa: E402
import test_checkpoint_four_bit as four_bit  # noqa: E402
from checkpoints import LAYER, model_of, one_thread, plain, write  # noqa: E402, F401
from descriptions import check_names, header_of  # noqa: E402
from moekern.checkpoint import load_layer  # noqa: E402
from test_checkpoint_blocks import mixed  # noqa: E402
from test_checkpoint_files import hub  # noqa: E402, F401


@pytest.fixture
def inspect(command):
    def inspect(source):
        status, out, _ = command(f"inspect {source} --layer {LAYER} --json")
        [layer] = json.loads(out)["layers"]
        assert status == (layer["status"] == "refused")
        return layer

    return inspect


@pytest.mark.parametrize("encoding", four_bit.SAVED_AS)
def test_four_bit(encoding, inspect, tmp_path):
    config, stored, _ = four_bit.quantized(encoding)
    layer = inspect(write(tmp_path, config, stored))
    check_names(layer, tmp_path)
    [down], [shared] = layer["options"]["banks"][0]["down"], layer["options"]["shared"]["down"]
    assert down["encoding"] == f"MOEKERN_ENCODING_{encoding.upper()}"
    assert down["block_cols"] == {"mxfp4": 32, "nvfp4": 16}.get(encoding, four_bit.GROUP)
    assert (shared["encoding"], layer["dtype"]) == ("MOEKERN_ENCODING_PLAIN", "BF16")


def test_fused_fp8(inspect, tmp_path):
    config, stored, _ = fp8.quantized()
    config["quantization_config"] = {"scale_fmt": "ue8m0"}
    layer = inspect(write(tmp_path, config, fp8.fused(stored)))
    check_names(layer, tmp_path)
    [bank] = layer["options"]["banks"]
    assert (bank["experts"], bank["width"], layer["hidden"]) == (4, 256, 384)
    assert bank["quantization"] == "MOEKERN_QUANTIZATION_POWER_OF_TWO"
    name = "mlp.experts.gate_up_proj"
    assert bank["up"] == [
        {
            "first_expert": 0,
            "experts": 4,
            "encoding": "MOEKERN_ENCODING_SCALED",
            "block_rows": 128,
            "block_cols": 128,
            "rows": {"first": 256, "step": 1},
            "values": {"name": name, "dtype": "F8_E4M3", "shape": [4, 512, 384]},
            "scales": {"name": f"{name}_scale_inv", "dtype": "F32", "shape": [4, 4, 3]},
        }
    ]


def test_static_scales_and_scales_that_divide(inspect, tmp_path):
    config, stored, _ = fp8.quantized(block=(1, 1024))
    config["quantization_config"] = {"weight_scale_semantics": "inverse"}
    layer = inspect(write(tmp_path, config, fp8.with_input_scales(stored)))
    check_names(layer, tmp_path)
    [down] = layer["options"]["banks"][0]["down"]
    assert down["scales"]["reciprocal"] and down["block_rows"] == 1


def test_experts_that_differ(inspect, tmp_path):
    config, stored, exact = four_bit.quantized("mxfp4")
    layer = inspect(write(tmp_path, config, mixed(r"experts\.[012]\.up", stored, exact)))
    check_names(layer, tmp_path)
    runs = layer["options"]["banks"][0]["up"]
    assert [(each["experts"], "dequantize" in each) for each in runs] == [(3, True), (1, False)]


def test_deepseek_v3s_recipe(inspect, tmp_path):
    model_of("DeepSeek-V3")[0].save_pretrained(tmp_path)
    layer = inspect(tmp_path)
    check_names(layer, tmp_path)
    assert layer["options"]["routing"] == {
        "top_k": 4,
        "score": "MOEKERN_SCORE_SIGMOID",
        "groups": 8,
        "top_groups": 3,
        "group_rank": "MOEKERN_GROUP_RANK_TOP2_SUM",
        "renormalize": "MOEKERN_RENORMALIZE_SUM",
        "scale": 2.5,
        "sparsemixer_epsilon": 0,
        "renormalize_epsilon": 0,
        "rank_by": "MOEKERN_RANK_BY_SCORE",
        "logit_scale": 0,
        "logit_softcap": 0,
        "bias": {"name": "mlp.gate.e_score_correction_bias", "dtype": "F32", "shape": [48]},
    }


def test_gpt_osss_layout(inspect, tmp_path):
    model_of("gpt-oss")[0].save_pretrained(tmp_path)
    layer = inspect(tmp_path)
    check_names(layer, tmp_path)
    [bank] = layer["options"]["banks"]
    activation = {"limit": 7, "alpha": 1.702, "up_offset": 1, "softcap": 0, "up_softcap": 0}
    assert bank["activation"] == {"function": "MOEKERN_ACTIVATION_SILU"} | activation
    assert bank["up"][0]["rows"] == {"first": 1, "step": 2} and bank["up"][0]["transposed"]


@pytest.mark.parametrize(
    ("name", "call"),
    [("ERNIE-4.5-VL", "token_routing.types"), ("DeepSeek-V4-table", "token_routing.token_ids")],
)
def test_what_a_call_needs(name, call, inspect, tmp_path):
    model_of(name)[0].save_pretrained(tmp_path)
    layer = inspect(tmp_path)
    check_names(layer, tmp_path, rf"{layer['prefix']}(mlp|ffn)\.")
    assert layer["call"] == [call]


@pytest.mark.parametrize("message", [m for m in four_bit.NOT_RUN if "reordered" not in m])
def test_a_refusal_is_the_loaders(message, inspect, tmp_path):
    encoding, changes, keys = four_bit.NOT_RUN[message]
    config, stored, _ = four_bit.quantized(encoding)
    config["quantization_config"] = config["quantization_config"] | keys
    write(tmp_path, config, stored | {four_bit.UP + part: t for part, t in changes.items()})
    with pytest.raises(moekern.Error) as refusal:
        load_layer(tmp_path, LAYER)
    assert inspect(tmp_path) == {"layer": LAYER, "status": "refused", "reason": str(refusal.value)}


@pytest.mark.parametrize("desc_act", [False, True])
def test_the_config_tells_whether_groups_are_reordered(desc_act, inspect, tmp_path):
    config, stored, _ = four_bit.quantized("gptq")
    config["quantization_config"] = config["quantization_config"] | {"desc_act": desc_act}
    orders = {
        name.replace("qweight", "g_idx"): torch.zeros(8 * len(tensor), dtype=torch.int32)
        for name, tensor in stored.items()
        if name.endswith("qweight")
    }
    layer = inspect(write(tmp_path, config, stored | orders))
    assert ("reordered groups" in layer["reason"]) if desc_act else layer["status"] == "runs"


def test_for_people(command, tmp_path):
    config, stored = plain(layers=[1, 2, 3, 5, 6, 7])
    stored["model.layers.0.mlp.up_proj.weight"] = stored["model.layers.3.mlp.odd"] = torch.ones(1)
    config |= {"model_type": "novel", "num_hidden_layers": 7, "num_nextn_predict_layers": 1}
    write(tmp_path, config, stored)
    status, out, _ = command(f"inspect {tmp_path} --family qwen2_moe")
    assert status == 1
    assert re.findall(r"^layers? .*", out, re.MULTILINE) == [
        "layer 0: dense",
        "layers 1-2, 5-6: runs",
        "layer 3: refused",
        "layer 4: refused",
        "layer 7 (multi-token predictor): runs",
    ]
    assert "top_k 2, score SOFTMAX" in out and "a tensor model.layers.N.mlp.odd" in out
    assert "mlp.experts.{e}.down_proj.weight BF16 [128, 32]" in out
    status, out, error = command(f"inspect {tmp_path}")
    assert (status, out) == (2, "") and "model_type 'novel'" in error


def test_the_hub_gives_only_headers(hub, inspect, tmp_path, monkeypatch):  # noqa: F811
    snapshot = next(tmp_path.glob("*/snapshots/*"))

    def fetch(name, file, revision):
        assert (name, revision) == (files.NAME, files.COMMIT)
        if not (snapshot / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        entries = header_of(snapshot / file).items()
        return SimpleNamespace(
            tensors={n: SimpleNamespace(dtype=d, shape=s) for n, (d, s) in entries}
        )

    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", fetch)
    layer = inspect(files.NAME)
    assert layer["status"] == "runs" and layer == inspect(snapshot)
    assert sorted(hub) == ["config.json", files.INDEX]
