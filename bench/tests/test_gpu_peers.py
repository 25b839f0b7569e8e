"""The GPU peers' adapters and the ceilings, on the CPU in Triton's interpreter."""

import contextlib
import importlib.util
import json
import re
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import moekern
import numpy as np
import pytest
import torch

pytest.importorskip("triton")
if torch.cuda.is_available():
    pytest.skip("with a GPU, Triton compiles and does not interpret", allow_module_level=True)

from moekern.bench import ceilings
from moekern.bench.grid import Cell, Shape
from moekern.bench.library import Library
from moekern.bench.reference import Reference
from moekern.bench.workload import make_batches, make_weights
from triton.runtime import interpreter

from bench.kernels import SWIGLUS, make_operand
from bench.peers import deepgemm, grouped_mm, marlin, vllm_triton
from bench.peers.sorted_rows import unpadded_sort
from bench.peers.vllm_files import read_definitions

CPU = torch.device("cpu")
FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
}


@pytest.fixture(autouse=True)
def compute_as_the_gpu_does(monkeypatch):
    """The interpreter's own casts do not round to nearest, and its dot takes bf16 for integers."""
    builder = interpreter.InterpreterBuilder
    dot, f32 = builder.create_dot, interpreter.tl.float32

    def dot_in_f32(self, a, b, *rest):
        return dot(self, *(self.create_fp_to_fp(side, f32, None) for side in (a, b)), *rest)

    def convert(values, source, target, rounding):
        converted = values.view(FLOATS[source.name]).astype(FLOATS[target.name])
        return converted.view(f"u{converted.itemsize}")

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(builder, "create_dot", dot_in_f32)


def fault_of(prepare, shape, tokens):
    weights = make_weights(shape, CPU)
    batches = make_batches(Cell(shape, "uniform", tokens), [], CPU)[:1]
    reference = Reference(weights, batches)
    reference.poison()
    prepare(Library(weights, moekern.Context("cpu", threads=1)), batches)(batches[0])
    return reference.check(slack=1.2)[1]  # a few narrow rows scatter more than a real batch


def test_grouped_mm():
    assert fault_of(grouped_mm.load("torch").prepare, Shape("", 160, 48, 8, 3, "bf16"), 7) is None


@pytest.mark.usefixtures("runnable_vllm")
@pytest.mark.parametrize("weight_format", ["bf16", "fp8"])
@pytest.mark.parametrize(("experts", "tokens"), [(8, 1), (8, 5), (2, 32)])
def test_vllm_kernel(weight_format, experts, tokens):
    prepare = vllm_triton.FusedMoe("no card").prepare
    shape = Shape("", 256, 128, experts, 2, weight_format)
    for index in range(3 if weight_format == "fp8" and tokens == 32 else 4):

        def configuration(*cell, index=index):
            return list(prepare(*cell).values())[index]()

        assert fault_of(configuration, shape, tokens) is None


def test_deepgemm_gets_sorted_rows_and_column_major_scales(monkeypatch):
    def gemm(activations, weights, out, row_experts):
        (rows, row_scales), (values, scales) = activations, weights
        assert row_scales.stride() == (1, len(rows))
        rows = rows.float() * row_scales.repeat_interleave(128, 1)
        values = values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        for expert, matrix in enumerate(values):
            out[row_experts == expert] = (rows[row_experts == expert] @ matrix.T).to(out.dtype)

    package = SimpleNamespace(
        __version__="",
        get_mk_alignment_for_contiguous_layout=lambda: 8,
        m_grouped_fp8_gemm_nt_contiguous=gemm,
    )
    monkeypatch.setattr(deepgemm, "_import_deep_gemm", lambda: package)
    assert fault_of(deepgemm.load("deepgemm").prepare, Shape("", 256, 256, 4, 2, "fp8"), 9) is None


def faults_of(prepare, shape, tokens, precision=""):
    """Of each of a peer's configurations."""
    library = Library(make_weights(shape, CPU), moekern.Context("cpu", threads=1))
    batches = make_batches(Cell(shape, "uniform", tokens), [], CPU)[:1]
    batches[0].x.mul_(4)  # some products then pass the activations' limits
    reference, faults = Reference(library.weights, batches), {}
    for name, set_up in prepare(library, batches).items():
        reference.poison()
        set_up()(batches[0])
        faults[name] = reference.check(2.0, precision)[1]
    return faults


def gpt_oss(weight_format):
    """As in the real one, neither side is a multiple of 128."""
    return Shape("", 192, 192, 4, 2, weight_format, activation="gpt-oss", biases=True)


def nibbles(packed):
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()


def four_bit_values(codes, e2m1):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return torch.cat([sizes, -sizes])[codes] if e2m1 else codes - 8.0


def routes_by_block(sorted_ids, block_experts, padded_count, block_size, routes):
    for block in range(int(padded_count) // block_size):
        ids = sorted_ids[block * block_size :][:block_size].long()
        yield int(block_experts[block]), ids[ids < routes]


@pytest.mark.parametrize("name", SWIGLUS)
def test_each_activation_of_the_operand_kernel(name):
    products = torch.linspace(-12, 12, 64).view(1, -1)
    products = torch.cat([products, products.flip(1)], 1)
    gate, up = products.chunk(2, 1)
    limit, alpha, offset = {"gpt-oss": (7, 1.702, 1), "clamped": (10, 1, 0)}.get(name, (99, 1, 0))
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + offset
    actual = make_operand(products, fp8=False, gated=True, activation=name).values
    torch.testing.assert_close(actual, gate * (alpha * gate).sigmoid() * up)


def test_the_unpadded_sort_bounds_empty_experts_too():
    shape = Shape("", 16, 16, 5, 2, "bf16")
    library = Library(make_weights(shape, CPU), moekern.Context("cpu", threads=1))
    sort = unpadded_sort(library, make_batches(Cell(shape, "uniform", 2), [], CPU)[0])
    order, bounds = sort(torch.tensor([[3, 1], [1, 2]], dtype=torch.int32))
    assert (order.sorted_ids.tolist(), order.positions.tolist()) == ([1, 2, 3, 0], [[3, 0], [1, 2]])
    assert bounds.tolist() == [0, 0, 2, 3, 4, 4]


def marlin_gemm(a, c_or_none, b_q_weight, b_scales, b_bias_or_none, size_n, size_k, **more):
    """Reads each weight from where the kernel's lanes do."""
    assert (a.shape, size_n % 256, size_k % 64) == ((more["size_m"], size_k), 0, 0)
    assert all(each.is_contiguous() for each in (a, b_q_weight, b_scales))
    e2m1 = more["b_type_id"] == "e2m1"
    n, k = torch.arange(size_n), torch.arange(size_k)[:, None]
    word = n // 64 * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + n % 64 // 16
    codes = nibbles(b_q_weight)[:, k // 16, 8 * word + k % 2 * 4 + n % 16 // 8 * 2 + k % 16 // 8]
    place = n // 64 * 64 + n % 8 * 8 + n % 64 // 8
    place = place // 4 * 4 + place % 2 * 2 + place % 4 // 2 if e2m1 else place
    weights = (
        four_bit_values(codes, e2m1) * b_scales.float()[:, k * b_scales.shape[1] // size_k, place]
    )
    alignment = (more[key] for key in ("sorted_token_ids", "expert_ids", "num_tokens_past_padded"))
    for expert, ids in routes_by_block(*alignment, more["moe_block_size"], len(c_or_none)):
        rows = a[ids // more["top_k"]].float() @ weights[expert]
        if b_bias_or_none is not None:
            rows += b_bias_or_none[expert, n // 32 * 32 + n % 8 // 2 * 8 + n % 32 // 8 * 2 + n % 2]
        if more["mul_topk_weights"]:
            rows *= more["topk_weights"].flatten()[ids, None]
        c_or_none[ids] = rows.bfloat16()
    return c_or_none


@pytest.mark.parametrize(
    "shape",
    [
        gpt_oss("mxfp4"),
        gpt_oss("int4"),
        *(Shape("", 256, 128, 4, 2, f) for f in ("int4", "int4-a8")),
    ],
)
def test_marlin_gets_tiled_and_padded_weights(shape):
    peer = marlin.Marlin(marlin_gemm, {"mxfp4": "e2m1", "int4": "offset"}, sms=1)
    assert list(faults_of(peer.prepare, shape, 5).values()) == [None] * 5


def test_marlin_leaves_out_an_input_that_its_tiles_do_not_divide():
    assert faults_of(marlin.Marlin(None, {}, 1).prepare, Shape("", 96, 64, 2, 1, "int4"), 1) == {}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@needs("vllm")
@pytest.mark.parametrize("weight_format", ["mxfp4", "int4"])
def test_marlins_layout_is_that_of_vllms_helpers(weight_format):
    names = {"torch": torch, "np": np, "GPTQ_MARLIN_TILE": 16, "get_pack_factor": lambda _: 8}
    for file, wanted in {
        "": ["get_scale_perms", "marlin_permute_scales", "marlin_permute_bias"],
        "_fp4": ["mxfp4_marlin_process_scales"],
        "_test": ["marlin_permute_weights", "marlin_weights", "get_weight_perm"],
    }.items():
        read_definitions(
            f"model_executor/layers/quantization/utils/marlin_utils{file}.py", wanted, names
        )
    vllm, matrix = SimpleNamespace(**names), make_weights(gpt_oss(weight_format), CPU).gate_up
    ours = marlin.tile_matrix(matrix, 192, 192)
    codes = nibbles(matrix.stored["values"][1]).T
    scales = vllm.marlin_permute_scales(matrix.stored["scales"][1].T.bfloat16(), 192, 384, 32)
    if weight_format == "mxfp4":
        scales = vllm.mxfp4_marlin_process_scales(scales)
    assert torch.equal(
        ours.codes[1], vllm.marlin_weights(codes, 192, 384, 4, vllm.get_weight_perm(4))
    )
    assert ours.scales.dtype == scales.dtype and torch.equal(ours.scales[1].float(), scales.float())
    assert torch.equal(ours.bias[1], vllm.marlin_permute_bias(matrix.bias[1]))


@needs("vllm")
def test_marlins_own_operator_takes_the_arguments():
    operator, type_ids = marlin.load_operator()

    def gemm(**arguments):
        # Arguments are matched with the schema before a kernel is looked for.
        with pytest.raises(NotImplementedError, match="'CPU' backend"):
            operator(**arguments)
        return marlin_gemm(**arguments | {"b_type_id": "e2m1"})

    prepare = marlin.Marlin(gemm, type_ids, sms=1).prepare
    assert set(faults_of(prepare, gpt_oss("mxfp4"), 2).values()) == {None}
    assert len(set(type_ids.values())) == 2


@needs("sonicmoe")
def test_sonic_with_quacks_reference_gemms(monkeypatch):
    from quack import gemm_interface as quack
    from sonicmoe.functional import forward, reduction_over_k_gather

    from bench.peers import sonic

    def gated(x, weights, postact_out, preact_out, concat_layout, **options):
        assert (weights.stride(1), preact_out, concat_layout) == (1, None, None)
        postact_out.copy_(quack.gemm_gated_ref(x, weights, **options)[1])

    def sort(ids, experts, counts, bounds, row_tokens, row_routes, positions):
        """Its own sort is more than Triton's interpreter can run."""
        counts.copy_(ids.flatten().bincount(minlength=experts))
        bounds.copy_(torch.nn.functional.pad(counts.cumsum(0), (1, 0)))
        row_routes.copy_(ids.flatten().argsort())
        row_tokens.copy_(row_routes // ids.shape[1])
        positions.copy_(row_routes.argsort())

    def add(rows, weights, out, positions, offsets, tokens, top_k, width, varying):
        assert (offsets, varying) == (None, False)
        out.copy_((rows[positions] * weights[:, None]).view(tokens, top_k, width).sum(1))

    for name, real, model in [
        ("gemm_gated", quack.gemm_gated, gated),
        ("gemm", quack.gemm, quack.gemm_ref),
        (
            "token_gather_and_sum_varlen_K_triton",
            reduction_over_k_gather.token_gather_and_sum_varlen_K_triton,
            add,
        ),
    ]:
        monkeypatch.setattr(forward, name, mock.create_autospec(real, side_effect=model))
    monkeypatch.setattr(sonic.triton_kernels, "TC_topk_router_metadata_triton", sort)
    faults = faults_of(sonic.load("sonic").prepare, Shape("", 128, 64, 8, 2, "bf16"), 7)
    assert list(faults.values()) == [None, None]


def humming_input(inputs, activation_type, activation_impl, scatter_idx, quant_mode, **options):
    rows = inputs.float()
    if activation_type == "binary_split":
        names = dict(zip("ab", rows.chunk(2, 1), strict=True))
        names |= {"fminf": torch.clamp_max, "fmaxf": torch.clamp_min}
        names |= {"__expf": torch.exp, "__fdividef": torch.div}
        rows = eval(re.sub(r"(?<=\d)f", "", activation_impl), names)
    if options["layout"] == "scatter":
        rows = rows[scatter_idx.flatten().argsort() // scatter_idx.shape[1]]
    if quant_mode == "none":
        return rows.bfloat16(), None, None
    groups = rows.unflatten(1, (-1, options["quant_group_size"] or rows.shape[1]))
    scales = groups.abs().amax(2) / 448
    values = (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
    scales = scales.T if options["use_m_major_input_scale"] else scales
    return (values, None, scales) if quant_mode == "dynamic_token" else (values, scales, None)


def humming_gemm(inputs, weight, weight_scale, bias, input_scale, top_k, **more):
    """Reads the weights as they are before Humming repacks them."""
    layer, compute, tiles = (
        json.loads(more[f"{key}_config"]) for key in ("layer", "compute", "tuning")
    )

    def scaled(values, scales):
        for axis in (-1, -2):
            scales = scales.float().repeat_interleave(
                values.shape[axis] // scales.shape[axis], axis
            )
        return values.float() * scales

    if layer["b_dtype"] == "float8e4m3":
        weights = scaled(weight.view(torch.float8_e4m3fn), weight_scale)
    else:
        weights = scaled(
            four_bit_values(nibbles(weight), layer["b_dtype"] == "float4e2m1"), weight_scale
        )
    assert (input_scale is None) == (layer["a_dtype"] == "bfloat16")
    if input_scale is not None:
        inputs = scaled(
            inputs, input_scale.T if compute["use_m_major_input_scale"] else input_scale
        )
    out = torch.full((len(inputs) * top_k, weights.shape[1]), torch.nan)
    if compute["gemm_type"] == "indexed":
        alignment = (more[key] for key in ("sorted_ids", "expert_ids", "num_tokens_padded"))
        groups = routes_by_block(*alignment, tiles["block_shape"][0], len(out))
    else:
        groups = enumerate(torch.arange(*ends) for ends in pairwise(more["expert_layout"].tolist()))
    for expert, ids in groups:
        out[ids] = inputs[ids // top_k].float() @ weights[expert].T
        out[ids] += 0 if bias is None else bias[expert]
    return out.bfloat16()


@pytest.fixture
def humming_on_a_mock_h100(monkeypatch):
    """Its layer, checks of tensors and heuristics are real. Its kernels are done in torch."""
    from humming import device, layer, ops, transform

    card = SimpleNamespace(index=0, name="H100", is_ppu=False, sm_count=132, sm_version=90)
    vars(card).update(sm_major=9, sm_minor=0, max_smem_size=227 << 10, l2_cache_size=50 << 20)
    vars(card).update(max_threads_per_sm=2048, max_registers_per_sm=1 << 16)
    vars(card).update(max_threads_per_block=1024, memory_bandwidth_gbps=3350)
    extension = SimpleNamespace(_DeviceInfo=lambda index: card)
    monkeypatch.setattr(device, "_get_device_info_extension", lambda: extension)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(layer.LayerConfig, "check_device", lambda *_: None)
    monkeypatch.setattr(ops, "get_stream_k_locks_numel", lambda device: 1)
    monkeypatch.setattr(ops, "convert_weight", lambda *_, check_only: torch.tensor(False))

    def only_check(config, tensors, allow_inplace):
        transform.check_and_pad_tensors(config, tensors)
        return tensors

    monkeypatch.setattr(layer, "transform_humming_tensors", only_check)
    for name, model in (("process_input", humming_input), ("humming_gemm", humming_gemm)):
        monkeypatch.setattr(ops, name, mock.create_autospec(getattr(ops, name), side_effect=model))


@needs("humming")
@pytest.mark.usefixtures("humming_on_a_mock_h100")
@pytest.mark.parametrize(
    ("name", "shape", "variants"),
    [
        ("humming", Shape("", 256, 128, 4, 2, "fp8"), 6),
        ("humming", Shape("", 256, 192, 4, 2, "fp8"), 0),
        ("humming", gpt_oss("mxfp4"), 2),
        ("humming", gpt_oss("int4"), 2),
        ("humming-a8", gpt_oss("int4"), 2),
        ("humming-a8", replace(gpt_oss("mxfp4"), hidden=256, width=128), 5),
        ("humming-a8", gpt_oss("mxfp4-a8"), 2),
        ("humming-a8", replace(gpt_oss("int4-a8"), hidden=256, width=128), 5),
        ("humming-a8", gpt_oss("int4-a8"), 2),
        ("humming", replace(gpt_oss("int4-a8"), hidden=256, width=128), 2),
    ],
)
def test_humming(name, shape, variants):
    from bench.peers import humming

    peer = humming.load(name)
    assert peer.covers(shape)
    assert list(faults_of(peer.prepare, shape, 9, peer.precision).values()) == [None] * variants


def test_the_memory_ceiling_reads_every_value():
    assert ceilings.read_all(torch.ones(3 * 8192)).sum() == 3 * 8192
