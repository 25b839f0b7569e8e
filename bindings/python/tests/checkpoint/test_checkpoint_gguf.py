"""GGUF files from the gguf package's writer, against float64 arithmetic."""

import json
import re
import struct
from pathlib import Path

import moekern
import numpy as np
import pytest
from moekern.__main__ import main
from moekern._check import oracle
from moekern._check.matrices import Random, random_matrix
from moekern._formats import ALL_FORMATS

torch = pytest.importorskip("torch")
gguf = pytest.importorskip("gguf")
pytest.importorskip("safetensors")

from moekern.checkpoint import load_layer  # noqa: E402
from moekern.checkpoint._gguf_architectures import ARCHITECTURES  # noqa: E402
from moekern.checkpoint._gguf_files import ENCODINGS  # noqa: E402

LAYER, EXPERTS, TOP_K, HIDDEN, WIDTH = 1, 8, 3, 256, 256
BOUND = oracle.BATCH_BOUND["bf16"]
X = torch.randn(24, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()


class Model:
    """A dense layer 0, and an MoE layer whose tensors are added by name."""

    def __init__(self, architecture="qwen3moe", **keys):
        self.architecture, self.stored, self.exact = architecture, {}, {}
        self.keys = {"block_count": 2, "embedding_length": HIDDEN, "expert_count": EXPERTS}
        self.keys |= {"expert_used_count": TOP_K} | keys
        self.add("ffn_norm.weight", HIDDEN).add("ffn_gate_inp.weight", EXPERTS, HIDDEN)

    def add(self, name, *shape, kind="F32"):
        form = ALL_FORMATS.get(f"gguf-{kind.lower()}") or ALL_FORMATS[kind.lower()]
        matrix = random_matrix(form, (1, 1, *shape)[-3:], Random(len(self.stored)))
        self.stored[name] = kind, matrix.stored["values"].reshape(*shape[:-1], -1)
        self.exact[name] = matrix.dequantize(slice(None), "float64").reshape(shape)
        return self

    def bank(self, suffix="exps", kinds=("Q8_0", "Q8_0"), ups=("gate", "up"), sides=None):
        experts, (hidden, width) = (EXPERTS,) * (suffix == "exps"), sides or (HIDDEN, 64)
        for role in ups:
            rows = 2 * width if role == "gate_up" else width
            self.add(f"ffn_{role}_{suffix}.weight", *experts, rows, hidden, kind=kinds[0])
        return self.add(f"ffn_down_{suffix}.weight", *experts, hidden, width, kind=kinds[1])

    def write(self, folder, **options):
        """The first file."""
        writer = gguf.GGUFWriter(folder / "model.gguf", self.architecture, **options)
        for key, value in self.keys.items():
            kinds = {bool: "bool", int: "uint32", float: "float32", list: "array"}
            getattr(writer, f"add_{kinds[type(value)]}")(f"{self.architecture}.{key}", value)
        writer.add_token_list(["a", "b"])
        writer.add_tensor("blk.0.ffn_up.weight", np.zeros((16, HIDDEN), "f"))
        for name, (kind, values) in self.stored.items():
            kind = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(f"blk.{LAYER}.{name}", values.view(np.uint8), raw_dtype=kind)
        writer.write_header_to_file(), writer.write_kv_data_to_file()
        writer.write_tensors_to_file(), writer.close()
        return min(folder.glob("*.gguf"))

    def expert(self, x, suffix, index, activate):
        def times(role, rows):
            bias = self.exact.get(f"ffn_{role}_{suffix}.bias")
            product = rows @ self.exact[f"ffn_{role}_{suffix}.weight"][index].T
            return product if bias is None else product + bias[index]

        roles = (r for r in ("gate", "up", "gate_up") if f"ffn_{r}_{suffix}.weight" in self.exact)
        first = [np.split(times(role, x), 1 + (role == "gate_up"), axis=1) for role in roles]
        return times("down", activate(*(part for parts in first for part in parts)))

    def output(self, x=X, activate=oracle.activate, on_input=False, **routing):
        x, exact = x.double().numpy(), self.exact
        weights = self.weights(x, **routing)
        inner = x @ exact["ffn_latent_down.weight"].T if "ffn_latent_down.weight" in exact else x
        y = 0
        for e, weight in enumerate(weights.T[..., None]):
            rows = self.expert(inner * weight if on_input else inner, "exps", e, activate)
            y = y + (rows if on_input else rows * weight)
        if inner is not x:
            y = y @ exact["ffn_latent_up.weight"].T
        if "ffn_down_shexp.weight" in exact:
            gate = exact.get("ffn_gate_inp_shexp.weight")
            weight = 1 if gate is None else sigmoid(x @ gate)[:, None]
            y = y + weight * self.expert(x, "shexp", ..., activate)
        return y

    def weights(self, x, score="softmax", renormalize=True, scale=1, best_of_group=0):
        """[T, E], with zeros for the experts that are not chosen. Of four groups, two compete."""
        logits = x @ self.exact["ffn_gate_inp.weight"].T + self.exact.get("ffn_gate_inp.bias", 0)
        scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        scores = sigmoid(logits) if score == "sigmoid" else scores
        keys = scores + self.exact.get("exp_probs_b.bias", 0)
        if best_of_group:
            ranks = np.sort(keys.reshape(len(x), 4, -1))[..., -best_of_group:].sum(-1)
            competes = (ranks >= np.sort(ranks)[:, -2, None]).repeat(EXPERTS // 4, axis=1)
            keys = np.where(competes, keys, -np.inf)
        weights = scores * (keys >= np.sort(keys)[:, -TOP_K, None])
        weights /= weights.sum(1, keepdims=True) if renormalize else 1
        return weights * scale * self.exact.get("ffn_down_exps.scale", 1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def error(y, exact):
    return oracle.error(y.float().cpu().numpy(), exact)


def with_shared(architecture, **keys):
    return Model(architecture, **keys).bank().bank("shexp")


def with_gate(architecture):
    return with_shared(architecture).add("ffn_gate_inp_shexp.weight", HIDDEN)


def with_bias(model):
    return model.add("exp_probs_b.bias", EXPERTS)


def gpt_oss():
    model = Model("gpt-oss").bank(kinds=("MXFP4", "MXFP4")).add("ffn_gate_inp.bias", EXPERTS)
    for role, rows in {"gate": 64, "up": 64, "down": HIDDEN}.items():
        model.add(f"ffn_{role}_exps.bias", EXPERTS, rows)
    return model


def nemotron(**keys):
    model = with_bias(Model("nemotron_h_moe", expert_weights_norm=True, **keys))
    hidden = keys.get("moe_latent_size", HIDDEN)
    if hidden != HIDDEN:
        model.add("ffn_latent_down.weight", hidden, HIDDEN, kind="BF16")
        model.add("ffn_latent_up.weight", HIDDEN, hidden, kind="BF16")
    return model.bank(ups=["up"], sides=(hidden, 64)).bank("shexp", ups=["up"])


def activation(**options):
    return {"activate": lambda *parts: oracle.activate(*parts, **options)}


RAW, SIGMOID = {"renormalize": False}, {"score": "sigmoid"}
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
V3 = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
CAPS = {"swiglu_clamp_exp": [0.0, 0.5], "swiglu_clamp_shexp": [9.0, 0.5]}
CAPPED = {"activate": lambda gate, up: oracle.silu(gate).clip(max=0.5) * up.clip(-0.5, 0.5)}
# For each of these architectures: its model, and its recipe as llama.cpp runs it.
RECIPES = {
    "llama minicpm mistral3 dbrx granitemoe qwen3moe qwen3vlmoe rnd1": (
        lambda name: Model(name).bank(),
        {},
    ),
    "olmoe llada-moe jamba": (lambda name: Model(name).bank(), RAW),
    "granitemoe granitehybrid hunyuan-moe": (with_shared, {}),
    "deepseek deepseek2 deepseek2-ocr bailingmoe mistral4": (with_shared, RAW),
    "qwen2moe": (with_gate, RAW),
    "qwen3next qwen35moe": (with_gate, {}),
    "llama4": (with_shared, SIGMOID | RAW | {"on_input": True}),
    "ernie4_5-moe": (lambda name: with_bias(with_shared(name)), {}),
    "lfm2moe mimo2 minimax-m2": (lambda name: with_bias(Model(name).bank()), SIGMOID),
    "kimi-linear": (lambda name: with_bias(with_shared(name)), SIGMOID),
    "afmoe bailingmoe2 deepseek2 deepseek32 dots1 exaone-moe glm-dsa glm4moe step35": (
        lambda name: with_bias(with_shared(name)),
        SIGMOID | RAW,
    ),
    "deepseek2 bailingmoe2": (
        lambda name: with_bias(with_shared(name, **V3, **GROUPS, expert_shared_count=1)),
        SIGMOID | {"scale": 2.5, "best_of_group": 2},
    ),
    # DeepSeek-V2 itself ranks a group by its best expert.
    "deepseek2": (lambda name: with_shared(name, **GROUPS), RAW | {"best_of_group": 1}),
    "mistral4": (lambda name: with_shared(name, **V3), SIGMOID | {"scale": 2.5}),
    "step35": (lambda name: with_shared(name, **CAPS), SIGMOID | RAW | CAPPED),
    "gpt-oss": (lambda _: gpt_oss(), activation(**oracle.ACTIVATIONS["gpt-oss"][1])),
    "nemotron_h_moe": (lambda _: nemotron(), SIGMOID | activation(function="relu2")),
}
CASES = [(name, names) for names in RECIPES for name in names.split()]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_each_architecture_has_its_recipe(name, recipe, tmp_path):
    make, options = RECIPES[recipe]
    model = make(name)
    layer = load_layer(model.write(tmp_path), LAYER)
    assert error(layer(X), model.output(**options)) <= BOUND


def test_every_architecture_is_tested_and_documented():
    assert {name for name, _ in CASES} | {"gemma4", "phimoe"} == ARCHITECTURES.keys()
    page = (Path(__file__).parents[4] / "docs/gguf.md").read_text()
    assert [name for name in ARCHITECTURES if f"`{name}`" not in page] == []


def test_gemma_has_fused_experts_with_scales_and_a_router_input(tmp_path):
    model = Model("gemma4").bank(ups=["gate_up"]).add("ffn_down_exps.scale", EXPERTS)
    layer = load_layer(model.add("ffn_gate_inp.scale", HIDDEN).write(tmp_path), LAYER)
    with pytest.raises(moekern.Error, match="router_input is None"):
        layer(X)
    exact = model.output(**activation(function="gelu_tanh"))
    assert error(layer(X, router_input=X), exact) <= BOUND


def test_phi_has_its_own_router(tmp_path):
    path = Model("phimoe", expert_used_count=2).bank().write(tmp_path)
    expected = load_layer(path, LAYER, family="llama", score="sparsemixer", renormalize=False)
    assert torch.equal(load_layer(path, LAYER)(X), expected(X))


def test_nemotron_has_its_latent_projections(tmp_path):
    """They round twice more, to f16 here, and its square doubles an error."""
    model = nemotron(moe_latent_size=96)
    layer = load_layer(model.write(tmp_path), LAYER, dtype=torch.float16)
    exact = model.output(X.half(), **SIGMOID, **activation(function="relu2"))
    assert error(layer(X.half()), exact) <= BOUND / 4


def mixed(routed=("Q4_K", "Q6_K"), shared=("Q5_K", "Q8_0"), width=WIDTH, **options):
    model = Model("qwen35moe").add("ffn_gate_inp_shexp.weight", HIDDEN)
    model.bank(kinds=routed, sides=(HIDDEN, width), **options)
    return model.bank("shexp", shared, sides=(HIDDEN, width))


@pytest.mark.parametrize(
    ("routed", "shared", "dtype", "converts"),
    [
        (("Q2_K", "Q3_K"), ("IQ4_XS", "IQ4_NL"), torch.bfloat16, False),
        (("Q4_0", "F16"), ("F16", "Q4_1"), torch.float16, False),
        (("BF16", "Q5_0"), ("Q5_1", "BF16"), torch.bfloat16, False),
        (("F32", "F32"), ("F32", "F32"), torch.float32, False),
        (("Q4_K", "F32"), ("BF16", "F16"), torch.float16, True),
    ],
)
def test_each_matrix_may_have_its_own_type(routed, shared, dtype, converts, tmp_path):
    model = mixed(routed, shared)
    path, x = model.write(tmp_path), X.to(dtype)
    if converts:
        with pytest.raises(moekern.Error, match=r"ffn_down_exps\.weight is float32, .* pass dtype"):
            load_layer(path, LAYER)
    layer = load_layer(path, LAYER, dtype=dtype if converts else None)
    assert error(layer(x), model.output(x)) <= BOUND


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("F16", "Q8_0"), ("BF16", "BF16")])
def test_float32_tokens(kinds, tensors, tmp_path):
    model, device = mixed(kinds), tensors.device
    y = load_layer(model.write(tmp_path), LAYER, device=device)(X.float().to(device))
    assert y.dtype == torch.float32 and error(y, model.output()) <= BOUND


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", ENCODINGS)
def test_each_type_loads(kind, pack, tensors, tmp_path):
    model = Model().bank(kinds=(kind, kind), sides=(HIDDEN, WIDTH))
    layer = load_layer(model.write(tmp_path), LAYER, device=tensors.device, pack=pack)
    assert error(layer(X.to(tensors.device)), model.output()) <= BOUND


@pytest.mark.parametrize(("shared", "packs"), [("Q5_K", True), ("Q2_K", False)])
def test_a_layer_is_packed_if_all_its_blocks_can_be(shared, packs, tmp_path):
    path = mixed(shared=(shared, "Q8_0")).write(tmp_path)
    layer = load_layer(path, LAYER, pack=True)
    before = layer(X)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if "exps" in tensor.name:
            tensor.data[...] = 0
    assert torch.equal(layer(X), before) == packs


def test_pack_is_a_flag_and_takes_no_8_bit_activations(tmp_path):
    path = mixed().write(tmp_path)
    with pytest.raises(moekern.Error, match="pack is 'yes'"):
        load_layer(path, LAYER, pack="yes")
    with pytest.raises(moekern.Error, match=r"pack is True; .* int8"):
        load_layer(path, LAYER, pack=True, input_dtype="int8")


def test_a_quantised_router_and_8_bit_activations(tmp_path):
    model = mixed().add("ffn_gate_inp.weight", EXPERTS, HIDDEN, kind="Q8_0")
    layer = load_layer(model.write(tmp_path), LAYER, input_dtype="int8")
    assert BOUND < error(layer(X), model.output()) <= oracle.BATCH_BOUND["int8"]


@pytest.mark.parametrize("kind", ["Q4_K", "BF16"])
def test_experts_stay_the_files_pages(kind, tmp_path):
    model = Model().bank(kinds=(kind, kind), ups=["gate_up"], sides=(HIDDEN, 2 * WIDTH))
    path = model.write(tmp_path)
    layers = [
        load_layer(path, LAYER, **shard)
        for shard in ({}, {"expert_parallel": (1, 2), "tensor_parallel": (1, 2)})
    ]
    for index in (-1, -2):  # down, and then gate and up
        data = gguf.GGUFReader(path, "r+").tensors[index].data
        assert all(layer(X).any() for layer in layers)
        kept, data[...] = data.copy(), 0
        assert not any(layer(X).any() for layer in layers)
        data[...] = kept


@pytest.mark.parametrize("pack", [False, True])
def test_shards_sum_to_the_layer(pack, tensors, tmp_path):
    model = mixed(width=3 * WIDTH, ups=["gate_up"])
    path = model.write(tmp_path)
    ranks = [{"expert_parallel": (n % 3, 3), "tensor_parallel": (n // 3, 2)} for n in range(6)]
    layers = (load_layer(path, LAYER, device=tensors.device, pack=pack, **rank) for rank in ranks)
    total = sum(layer(X.to(tensors.device)).float() for layer in layers)
    assert error(total, model.output()) <= BOUND
    with pytest.raises(moekern.Error, match="at least 256 channels"):
        load_layer(path, LAYER, tensor_parallel=(0, 4))


def test_splits(tmp_path):
    model = with_gate("qwen3next")
    (whole := tmp_path / "whole").mkdir()
    expected = load_layer(model.write(whole), LAYER)(X)
    model.write(tmp_path, split_max_tensors=4, small_first_shard=True)
    first, second, third, fourth = sorted(tmp_path.glob("*.gguf"))
    for split in (first, str(third)):
        assert torch.equal(load_layer(split, LAYER)(X), expected)
    second.replace(third)
    with pytest.raises(moekern.Error, match=r"no file .*model-00002-of-00004\.gguf; all splits"):
        load_layer(first, LAYER)
    second.write_bytes(third.read_bytes())
    with pytest.raises(moekern.Error, match=r"00003-of-00004\.gguf has split\.no 1 "):
        load_layer(fourth, LAYER)
    with pytest.raises(moekern.Error, match=r"alone\.gguf has split\.no 0 and split\.count 4"):
        load_layer(first.rename(tmp_path / "alone.gguf"), LAYER)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path = Model().bank().write(tmp_path)
    whole, start = path.read_bytes(), gguf.GGUFReader(path).data_offset
    load_layer(path, LAYER)  # whose header must not be taken for the later ones'
    for size in (*range(0, start + 9, 5), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(moekern.Error, match=rf"model\.gguf is truncated: its {size} bytes"):
            load_layer(path, LAYER)


def retyped(number):
    def change(path):
        field = gguf.GGUFReader(path, "r+").tensors[-1].field
        field.parts[-2][0] = number

    return change


def overwritten(start, data):
    def change(path):
        whole = path.read_bytes()
        path.write_bytes(whole[:start] + data + whole[start + len(data) :])

    return change


DAMAGE = {
    r"model\.gguf has a tensor of type 200, which the gguf package does not know": retyped(200),
    r"blk\.1\.ffn_down_exps\.weight in model\.gguf has type IQ2_XXS; it must be": retyped(16),
    r"model\.gguf cannot be read as GGUF: .* starts with b'GGML": overwritten(0, b"GGML"),
    r"model\.gguf cannot be read as GGUF: .* version 9": overwritten(4, struct.pack("I", 9)),
    "is a Git LFS pointer": overwritten(0, b"version https://git-lfs"),
    r"there is no file .*model\.gguf": Path.unlink,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named(message, tmp_path):
    DAMAGE[message](path := Model().bank(sides=(HIDDEN, WIDTH)).write(tmp_path))
    with pytest.raises(moekern.Error, match=message):
        load_layer(path, LAYER)


def keyed(**keys):
    return Model(**keys).bank()


REFUSALS = {  # the model, and the arguments of load_layer
    "general.architecture 'grok'; it must be one of afmoe": (lambda: Model("grok").bank(), {}),
    "family is 'mixtral'; for a GGUF file": (keyed, {"family": "mixtral"}),
    "revision is 'main'": (keyed, {"revision": "main"}),
    "blk.0 has no experts' tensors; it is dense": (keyed, {"layer": 0}),
    "layer is 2; it must be from 0 to 1": (keyed, {"layer": 2}),
    "no tensor named like blk.2": (lambda: keyed(block_count=3), {"layer": 2}),
    "input_dtype is 'float8_e4m3fn'; it must be int8": (keyed, {"input_dtype": "float8_e4m3fn"}),
    "ffn_gate_exps.weight has type Q8_0, but blk.1.ffn_up_exps.weight has Q4_0": (
        lambda: keyed().add("ffn_up_exps.weight", EXPERTS, 64, HIDDEN, kind="Q4_0"),
        {},
    ),
    "ffn_up_exps.weight has shape [8, 32, 256]; by the file's header it must be [8, 64, 256]": (
        lambda: keyed().add("ffn_up_exps.weight", EXPERTS, 32, HIDDEN, kind="Q8_0"),
        {},
    ),
    "multiples of 16": (lambda: Model().bank(kinds=("F32", "F32"), sides=(HIDDEN, 8)), {}),
    "no tensor blk.1.ffn_gate_exps.weight": (lambda: Model().bank(ups=["up"]), {}),
    "no tensor blk.1.ffn_down_shexp": (lambda: Model("dots1", expert_shared_count=1).bank(), {}),
    "no tensor blk.1.ffn_gate_inp_shexp": (lambda: with_shared("qwen2moe"), {}),
    "a tensor blk.1.ffn_down_shexp.weight": (lambda: with_shared("llama"), {}),
    "a tensor blk.1.exp_probs_b.bias": (lambda: with_bias(keyed()), {}),
    "a tensor blk.1.ffn_up_exps.scale": (lambda: keyed().add("ffn_up_exps.scale", EXPERTS), {}),
    "qwen3moe.expert_used_count is 9; it must be from 1 to 8": (
        lambda: keyed(expert_used_count=9),
        {},
    ),
    "expert_group_count is 3; it must divide": (lambda: keyed(expert_group_count=3), {}),
    "expert_group_used_count is None": (lambda: keyed(expert_group_count=2), {}),
    "expert_gating_func is 7": (lambda: keyed(expert_gating_func=7), {}),
    "swiglu_clamp_exp has 1 values, none for layer 1": (lambda: keyed(swiglu_clamp_exp=[1.0]), {}),
    "experts_per_group is 2; moekern does not know": (lambda: keyed(experts_per_group=2), {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message, tmp_path):
    make, arguments = REFUSALS[message]
    with pytest.raises(moekern.Error, match=re.escape(message)):
        load_layer(make().write(tmp_path), **{"layer": LAYER} | arguments)


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(moekern.Error, match="big-endian"):
        load_layer(keyed().write(tmp_path, endianess=gguf.GGUFEndian.BIG), LAYER)


def test_inspect(tmp_path, capsys):
    model = mixed(ups=["gate_up"])
    path = model.write(tmp_path)
    assert main(["inspect", str(path), "--json"]) == 0
    described = json.loads(out := capsys.readouterr().out)
    dense, layer = described["layers"]
    assert (described["family"], dense["status"]) == ("qwen35moe", "dense")
    assert (layer["prefix"], layer["dtype"]) == ("blk.1.", "BF16")
    assert set(re.findall(r'"name": "(.*)"', out)) == model.stored.keys() - {"ffn_norm.weight"}
    [up] = layer["options"]["banks"][0]["up"]
    assert (up["encoding"], up["rows"]["first"]) == ("MOEKERN_ENCODING_GGUF_Q4_K", WIDTH)
    assert main(["inspect", str(path)]) == 0
    assert "ffn_down_exps.weight Q6_K [8, 256, 256]" in capsys.readouterr().out


def test_f32_experts_are_refused_before_anything_goes_to_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    message = r"gate_exps\.weight is float32, which runs only on the CPU; pass dtype=torch"
    with pytest.raises(moekern.Error, match=message) as refusal:
        load_layer(Model().bank(kinds=("F32", "F32")).write(tmp_path), LAYER, device="cuda:0")
    assert refusal.value.status == moekern.Status.UNSUPPORTED


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "dtype"), [("BF16", None), ("F32", torch.bfloat16)])
def test_a_gpu_takes_unquantised_types(kind, dtype, tmp_path):
    model = Model().bank(kinds=(kind, kind))
    layer = load_layer(model.write(tmp_path), LAYER, device="cuda", dtype=dtype)
    assert error(layer(X.cuda()), model.output()) <= BOUND


@pytest.mark.cuda
def test_a_gpu_agrees_with_the_cpu_and_has_its_own_copy(tmp_path):
    path = mixed().write(tmp_path)
    layer, on_cpu = load_layer(path, LAYER, device="cuda"), load_layer(path, LAYER)(X)
    y = layer(X.cuda())
    assert error(y, on_cpu.double().numpy()) <= 2**0.5 * BOUND  # each has an error of its own
    assert torch.equal(load_layer(path, LAYER, device="cuda", input_dtype="int8")(X.cuda()), y)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[...] = 0
    assert torch.equal(layer(X.cuda()), y)
