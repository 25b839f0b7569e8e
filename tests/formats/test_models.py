"""Models with four-bit layouts of their own. Only their readers are public, so bytes are random."""

import makers
import pytest
import torch
from checkpoints import BLOCK, LAYER, one_thread, tokens, write  # noqa: F401
from moekern.checkpoint import load_layer
from packages import module

HIDDEN, EXPERTS = 256, 4


def config_of(model_type, **sizes):
    common = {"num_hidden_layers": 2, "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    return {"model_type": model_type, "hidden_size": HIDDEN} | common | sizes


def mxfp4(*shape):
    """Codes in blocks of 16 bytes, and an exponent for each."""
    blocks = (*shape[:-1], shape[-1] // 32)
    return torch.randint(256, (*blocks, 16)).byte(), torch.randint(119, 123, blocks).byte()


def assert_same_layers(folder, exact_folder, ranks, **options):
    """Each rank's too, so `ranks` must cut both at the same channels."""
    for shard in [(0, 1), *((rank, ranks) for rank in range(ranks))]:
        layer = load_layer(folder, LAYER, tensor_parallel=shard, **options)
        expected = load_layer(exact_folder, LAYER, tensor_parallel=shard)(tokens(HIDDEN))
        assert expected.isfinite().all() and torch.equal(layer(tokens(HIDDEN)), expected)


@pytest.mark.parametrize("reader", ["gpt_oss", "transformers"])
def test_gpt_oss(reader, tmp_path):
    torch.manual_seed(0)
    width = 96
    config = config_of("gpt_oss", intermediate_size=width)
    shapes = {"gate_up": (EXPERTS, 2 * width, HIDDEN), "down": (EXPERTS, HIDDEN, width)}
    shapes = {f"{BLOCK}experts.{role}_proj": shape for role, shape in shapes.items()}
    plain = {f"{BLOCK}router.weight": (EXPERTS, HIDDEN), f"{BLOCK}router.bias": (EXPERTS,)}
    plain |= {f"{name}_bias": shape[:2] for name, shape in shapes.items()}
    exact = {name: (torch.randn(shape) / 8).bfloat16() for name, shape in plain.items()}
    stored = dict(exact)
    for name, shape in shapes.items():
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = mxfp4(*shape)
    write(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    for name in shapes:
        names = (f"{name}_blocks", f"{name}_scales")
        if reader == "gpt_oss":
            files = module("gpt_oss.torch.weights").Checkpoint(tmp_path, torch.device("cpu"))
            exact[name] = files._get_mxfp4_tensor(*names).mT
        else:
            convert = module("transformers.integrations.mxfp4").convert_moe_packed_tensors
            exact[name] = convert(*(stored[each] for each in names))
    assert_same_layers(tmp_path, write(tmp_path / "exact", config, exact), 3)


def test_deepseek_v4_with_its_fp8_shared_expert(tmp_path):
    torch.manual_seed(0)
    width, block = 128, f"layers.{LAYER}.ffn."
    config = config_of("deepseek_v4", moe_intermediate_size=width, expert_dtype="fp4")
    shapes = {"w1": (width, HIDDEN), "w3": (width, HIDDEN), "w2": (HIDDEN, width)}
    router = (torch.randn(EXPERTS, HIDDEN) / 8).bfloat16()
    others = {f"{block}gate.weight": router, f"{block}gate.bias": torch.randn(EXPERTS) / 8}
    shared = {f"{block}shared_experts.{w}": torch.randn(s) / 16 for w, s in shapes.items()}
    quantization, stored, exact = makers.transformers_fp8(shared, "ue8m0")
    stored = {name.replace("weight_scale_inv", "scale"): value for name, value in stored.items()}
    for expert in range(EXPERTS):
        for role, shape in shapes.items():
            name, (codes, exponents) = f"{block}experts.{expert}.{role}", mxfp4(*shape)
            saved = codes.flatten(1).view(torch.int8), exponents.view(torch.float8_e8m0fnu)
            stored[f"{name}.weight"], stored[f"{name}.scale"] = saved
            exact[name] = makers.transformers_dequantized(*saved)
    exact = {f"{name}.weight": weight.bfloat16() for name, weight in exact.items()}
    write(tmp_path, config | {"quantization_config": quantization}, others | stored)
    exact_folder = write(tmp_path / "exact", config, others | exact)
    assert_same_layers(tmp_path, exact_folder, 4, quantization="none")
