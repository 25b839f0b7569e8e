"""What the makers pack must run as the weights that they dequantise it to."""

import functools
from types import SimpleNamespace

import makers
import moekern
import pytest
import torch
from checkpoints import BLOCK, LAYER, one_thread, plain, tokens, write  # noqa: F401
from makers import asymmetric, symmetric
from moekern._check import oracle
from moekern.checkpoint import load_layer

HIDDEN, WIDTH, EXPERTS = 256, 384, 3
BF16, F16 = torch.bfloat16, torch.float16
ROLES = ("gate", "up", "down")


def case(maker, *arguments, encoding=None, dtype=F16, quantization=None, **options):
    """Four-bit weights have an `encoding`, and fp8 ones the `quantization` that their config asks
    for. `dtype` is the calls'."""
    make = lambda weights: maker(weights, *arguments, **options)  # noqa: E731
    return {"make": make, "encoding": encoding, "dtype": dtype, "quantization": quantization}


compressed = functools.partial(case, makers.compressed_tensors)
modelopt = functools.partial(case, makers.modelopt)
gptqmodel = functools.partial(case, makers.gptqmodel)
auto_gptq = functools.partial(case, makers.auto_gptq, encoding="gptq")
INT4 = {"encoding": "int4", "dtype": BF16}
FOUR_BIT = {
    "compressed-int4": compressed("W4A16", **INT4),
    "compressed-int4-32": compressed("W4A16", group_size=32, ignore=["re:.*shared.*"], **INT4),
    "compressed-int4-channel": compressed("W4A16", strategy="channel", group_size=None, **INT4),
    "compressed-int4-asymmetric": compressed("W4A16_ASYM", **INT4),
    "compressed-mxfp4": compressed("MXFP4A16", encoding="mxfp4"),
    "compressed-nvfp4": compressed("NVFP4", encoding="nvfp4"),
    "modelopt-mxfp4": modelopt("MXFP4", encoding="mxfp4", dtype=BF16),
    "modelopt-nvfp4": modelopt("NVFP4", encoding="nvfp4"),
    "gptqmodel-symmetric": gptqmodel("gptq", symmetric, encoding="gptq"),
    "gptqmodel-asymmetric": gptqmodel("gptq", asymmetric, 64, encoding="gptq"),
    "gptqmodel-v2": gptqmodel("gptq_v2", asymmetric, encoding="gptq_v2"),
    "gptqmodel-short-last-group": gptqmodel("gptq_v2", symmetric, 256, encoding="gptq_v2"),
    "autogptq-asymmetric": auto_gptq(makers.zero_only_last, 128),
    "autogptq-channel": auto_gptq(symmetric, -1),
    "autoawq": case(makers.auto_awq, 128, encoding="awq"),
}
FP8 = {
    "compressed-fp8-static": compressed("FP8", quantization="static"),
    "compressed-fp8-channel": compressed("FP8_DYNAMIC", quantization="tokens"),
    "compressed-fp8-block": compressed("FP8_BLOCK", quantization="groups"),
    "modelopt-fp8-static": modelopt("FP8", quantization="static"),
    "modelopt-fp8-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN", quantization="tokens"),
    "modelopt-fp8-block": modelopt("FP8_PB_WO", quantization="none"),
    "gptqmodel-fp8-row": case(makers.gptqmodel_fp8, "row", quantization="tokens"),
    "gptqmodel-fp8-tensor": case(makers.gptqmodel_fp8, "tensor", quantization="groups"),
    "gptqmodel-fp8-block": case(makers.gptqmodel_fp8, "block", [128, 128], quantization="groups"),
    "transformers-fp8": case(makers.transformers_fp8, "float", quantization="groups"),
    "transformers-ue8m0": case(makers.transformers_fp8, "ue8m0", quantization="power_of_two"),
}
BLOCKS = {
    "compressed-w8a16": compressed("W8A16"),
    "compressed-w8a16-channel": compressed("W8A16", strategy="channel", group_size=None),
    "compressed-w8a8": compressed("W8A8"),
    "compressed-mxfp8": compressed("MXFP8"),
    "modelopt-mxfp8": modelopt("MXFP8"),
    "gptqmodel-int8": gptqmodel("gptq", symmetric, bits=8),
    "gptqmodel-v2-int8": gptqmodel("gptq_v2", symmetric, 64, bits=8),
}
CASES = FOUR_BIT | FP8 | BLOCKS
DAMAGED = {"autogptq-zero-anywhere": auto_gptq(asymmetric, 128)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        made, folder = SimpleNamespace(**(CASES | DAMAGED)[name]), tmp_path_factory.mktemp(name)
        config, source = plain(WIDTH, HIDDEN, EXPERTS)
        others = {key: value for key, value in source.items() if "_proj" not in key}
        weights = {k.removesuffix(".weight"): v for k, v in source.items() if k not in others}
        # Scales in float32 keep a maker from rounding the weights that it dequantises.
        wide = {key: weight.float() for key, weight in weights.items()}
        made.config, made.tensors, made.exact = made.make(wide if made.quantization else weights)
        made.folder = write(
            folder, config | {"quantization_config": made.config}, others | made.tensors
        )
        exact = others | {f"{key}.weight": value for key, value in made.exact.items()}
        made.exact_folder = write(
            folder / "exact", config, {k: v.float() for k, v in exact.items()}
        )
        made.x = tokens(HIDDEN).to(made.dtype)
        made.y = load_layer(made.exact_folder, LAYER)(made.x.float()).double().numpy()
        return made

    return save


def stacked(tensors, role, *endings):
    """Of all routed experts, under the first of these names that is there."""
    for ending in endings:
        names = [f"{BLOCK}experts.{e}.{role}_proj{ending}" for e in range(EXPERTS)]
        if names[0] in tensors:
            return torch.stack([tensors[name] for name in names])
    return None


def packed(made, role):
    find = functools.partial(stacked, made.tensors, role)
    global_scales, group = find(".weight_scale_2"), made.config.get("group_size")
    if (divisors := find(".weight_global_scale")) is not None:
        global_scales = 1 / divisors.flatten()
    if made.encoding == "int4":
        [scheme] = made.config["config_groups"].values()
        group = scheme["weights"]["group_size"] or -1
    return moekern.pack(
        find(".weight_packed", ".qweight", ".weight"),
        find(".weight_scale", ".scales"),
        made.encoding,
        zero_points=find(".weight_zero_point", ".qzeros"),
        global_scales=global_scales,
        group_size=WIDTH if group == -1 else group,
    )


def assert_close(y, exact):
    assert oracle.error(y.double().numpy(), exact) < oracle.BATCH_BOUND["bf16"]


@pytest.mark.parametrize("name", FOUR_BIT)
def test_pack(name, saved):
    made = saved(name)
    logits = torch.randn(len(made.x), EXPERTS, generator=torch.Generator().manual_seed(2))

    def run(gate, up, down, x):
        return moekern.Layer((gate, up), down, top_k=2)(x, logits=logits)

    y = run(*(packed(made, role) for role in ROLES), made.x)
    exact = [stacked(made.exact, role, "") for role in ROLES]
    if made.encoding == "nvfp4":  # its global scales multiply the sums, and not the weights
        assert_close(y, run(*(each.float() for each in exact), made.x.float()).double().numpy())
    else:
        assert torch.equal(y, run(*(each.to(made.dtype) for each in exact), made.x))


@pytest.mark.parametrize("name", CASES)
def test_load(name, saved):
    made = saved(name)
    y = load_layer(made.folder, LAYER, dtype=made.dtype, quantization="none")(made.x)
    if made.encoding in ("nvfp4", None):
        assert_close(y, made.y)
    else:
        assert torch.equal(y, load_layer(made.exact_folder, LAYER, dtype=made.dtype)(made.x))


@pytest.mark.parametrize("name", FOUR_BIT | FP8)
def test_shards_that_cut_blocks_and_groups(name, saved):
    made = saved(name)
    options = {"dtype": F16, "quantization": "none"}
    layers = (load_layer(made.folder, LAYER, tensor_parallel=(r, 5), **options) for r in range(5))
    assert_close(sum(layer(made.x.half()).double() for layer in layers), made.y)


def through_e4m3(x, quantization):
    """Rows as the header's rule leaves them."""
    if quantization == "none":
        return x
    groups = x.reshape(len(x), -1, x.shape[1] if quantization == "tokens" else 128)
    scales = groups.abs().amax(-1, keepdim=True) * (1 / 448)
    if quantization == "power_of_two":
        scales = scales.log2().ceil().exp2()
    elif quantization == "static":
        scales = makers.INPUT_SCALE
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).reshape(x.shape)


@pytest.mark.parametrize("name", FP8)
def test_activations_are_quantised_as_the_config_asks(name, saved):
    """Another quantisation's results would be several percent away."""
    made = saved(name)
    layer = load_layer(made.folder, LAYER, dtype=made.dtype, shared=None, shared_gate=None)
    ids = torch.ones(len(made.x), 1, dtype=torch.int32)
    y = layer(made.x, ids=ids, weights=ids.float())
    gate, up, down = (stacked(made.exact, role, "")[1].float().T for role in ROLES)
    x = through_e4m3(made.x.float(), made.quantization)
    inner = torch.nn.functional.silu(x @ gate) * (x @ up)
    inner = through_e4m3(inner, "groups" if made.quantization == "tokens" else made.quantization)
    assert_close(y, (inner @ down).double().numpy())


def test_zero_points_that_autogptq_loses_are_refused(saved):
    with pytest.raises(moekern.Error, match="qzeros has lost zero points"):
        load_layer(saved("autogptq-zero-anywhere").folder, LAYER)


def test_gptq_cases_have_the_zero_points_at_which_readers_differ(saved):
    """GPTQModel's 0 is a stored 15 that borrows from the next zero point of its word."""
    words = stacked(saved("gptqmodel-asymmetric").tensors, "up", ".qzeros")
    assert (words & 0xF == 0xF).any()
