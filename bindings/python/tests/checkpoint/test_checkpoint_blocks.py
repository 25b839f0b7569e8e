"""Which block `load_layer` takes, as which family, and blocks whose tensors differ in format."""

import re

import four_bit
import moekern
import pytest
from moekern._check import oracle

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import test_checkpoint_formats as fp8  # noqa: E402
from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: E402, F401
from moekern.checkpoint import load_layer  # noqa: E402
from test_checkpoint_four_bit import GROUP, SAVED_AS, as_torch, output, quantized  # noqa: E402

CONFIG, TENSORS = plain()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_layer(write(tmp_path_factory.mktemp("clean"), CONFIG, TENSORS), LAYER)(tokens())


def under(prefix):
    return {name.replace(f"model.layers.{LAYER}.", prefix): t for name, t in TENSORS.items()}


@pytest.mark.parametrize(
    ("prefix", "keys"),
    [
        ("model.layers.3.", {"num_nextn_predict_layers": 1, "mlp_layer_types": ["dense"] * 3}),
        ("mtp.layers.0.", {}),
        ("mtp.0.", {"num_nextn_predict_layers": 1}),
        ("model.mtp_layers.0.", {}),
    ],
)
def test_the_multi_token_predictor_follows_the_decoder(prefix, keys, clean, tmp_path):
    write(tmp_path, CONFIG | keys, plain(layers=[0])[1] | under(prefix))
    assert torch.equal(load_layer(tmp_path, 3)(tokens()), clean)
    with pytest.raises(moekern.Error, match=r"from 0 to 3, .* or the multi-token predictor's"):
        load_layer(tmp_path, 4)


@pytest.mark.parametrize(
    ("prefix", "keys"),
    [("model.layers.3.", {}), ("model.layers.2.", {"num_nextn_predict_layers": 1})],
)
def test_a_predictor_that_is_not_both_stated_and_saved_is_no_layer(prefix, keys, tmp_path):
    with pytest.raises(moekern.Error, match="layer is 3; it must be from 0 to 2"):
        load_layer(write(tmp_path, CONFIG | keys, under(prefix)), 3)


@pytest.mark.parametrize("section", ["language_config", "llm_config"])
def test_other_homes_of_the_text_config(section, clean, tmp_path):
    write(tmp_path, {"model_type": "outer", section: CONFIG}, TENSORS)
    assert torch.equal(load_layer(tmp_path, LAYER)(tokens()), clean)


def test_the_caller_may_name_the_family(clean, tmp_path):
    write(tmp_path, CONFIG | {"model_type": "novel"}, TENSORS)
    assert torch.equal(load_layer(tmp_path, LAYER, family="qwen2_moe")(tokens()), clean)
    for family, message in {
        None: "model_type 'novel'; .* name that one as the family",
        "other": "family is 'other'; it must be one of",
        "qwen3_moe": "a tensor .*shared_expert",
    }.items():
        with pytest.raises(moekern.Error, match=message):
            load_layer(tmp_path, LAYER, family=family)


def mixed(pattern, stored, exact):
    """The modules that match are quantised, and the others in bf16."""
    kept = {name: t for name, t in stored.items() if re.search(pattern, name)}
    return kept | {name: t.bfloat16() for name, t in exact.items() if not re.search(pattern, name)}


PATTERNS = [
    r"experts\.\d\.down",
    r"experts\.\d\.(gate|up)",
    r"experts\.\d\.up",
    r"experts\.[012]\.",
]


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_four_bit_matrices_beside_plain_ones(encoding, tensors, tmp_path):
    config, stored, exact = quantized(encoding)
    for shard in ({}, {"tensor_parallel": (1, 2)}):
        expected = output(tmp_path / "exact", config, exact, tensors.device, **shard)
        for pattern in PATTERNS:
            y = output(tmp_path, config, mixed(pattern, stored, exact), tensors.device, **shard)
            assert torch.equal(y, expected), pattern


@pytest.mark.parametrize("pattern", PATTERNS)
def test_fp8_matrices_beside_plain_ones(pattern, tensors, tmp_path):
    config, stored, exact = fp8.quantized()
    stored = mixed(pattern, fp8.with_input_scales(stored), exact)
    halves = [{"tensor_parallel": (rank, 2)} for rank in range(2)]
    bound = oracle.BATCH_BOUND["fp8" if "(gate|up)" in pattern else "bf16"]
    assert fp8.error_of(tmp_path, config, stored, exact, tensors.device, halves) < bound


def test_a_rank_whose_own_experts_are_alike_computes_as_the_whole_layer_does(tmp_path):
    config, stored, exact = fp8.quantized()
    stored, halves = (
        mixed(PATTERNS[3], stored, exact),
        [{"expert_parallel": (n, 2)} for n in (0, 1)],
    )
    assert fp8.error_of(tmp_path, config, stored, exact, "cpu", halves) < oracle.BATCH_BOUND["bf16"]


def test_a_shard_cannot_cut_the_fp8_block_of_one_side_alone(tmp_path):
    config, stored, exact = fp8.quantized()
    stored, message = mixed(PATTERNS[0], stored, exact), "at channel 64; it must start at a"
    fp8.refusal(tmp_path, config, stored, message, tensor_parallel=(1, 4))


def test_plain_experts_of_two_dtypes_need_a_dtype(clean, tmp_path):
    name = f"{BLOCK}experts.2.up_proj.weight"
    write(tmp_path, CONFIG, TENSORS | {name: TENSORS[name].float()})
    with pytest.raises(moekern.Error, match=f"{name} is float32, but .* pass dtype="):
        load_layer(tmp_path, LAYER)
    assert torch.equal(load_layer(tmp_path, LAYER, dtype=torch.bfloat16)(tokens()), clean)


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_a_four_bit_router(encoding, tensors, tmp_path):
    config, exact = plain(hidden=256, experts=16)
    names, config["quantization_config"] = SAVED_AS[encoding]
    arrays, weights = four_bit.make(encoding, (1, 16, 256), 0, group=GROUP)
    stored = {name: t for name, t in exact.items() if name != f"{BLOCK}gate.weight"}
    stored |= {f"{BLOCK}gate.{names[k]}": as_torch(arrays[k][0]) for k in arrays if k in names}
    exact[f"{BLOCK}gate.weight"] = torch.from_numpy(weights[0]).float()
    y = output(tmp_path, config, stored, tensors.device)
    assert torch.equal(y, output(tmp_path / "exact", config, exact, tensors.device))


@pytest.mark.parametrize("module", ["gate", "shared_expert_gate"])
def test_an_fp8_router_or_shared_gate(module, tmp_path):
    name = f"{BLOCK}{module}.weight"
    values, scales = (TENSORS[name] * 256).to(fp8.FP8), 2.0 ** -torch.arange(7, 11)[:, None]
    scales = scales[: len(values)]
    stored = {name: values, f"{name}_scale": scales, f"{BLOCK}{module}.input_scale": torch.ones(1)}
    exact = {
        name: (values.float() * scales).to(torch.float32 if module == "gate" else torch.bfloat16)
    }
    found, expected = (
        load_layer(write(tmp_path, CONFIG, TENSORS | t), LAYER) for t in (stored, exact)
    )
    assert torch.equal(found(tokens()), expected(tokens()))
