"""The GPU peers' adapters and the ceilings, on the CPU in Triton's interpreter."""

from types import SimpleNamespace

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

from bench.peers import deepgemm, grouped_mm, vllm_triton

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
@pytest.mark.parametrize("tokens", [1, 5])
def test_vllm_kernel(weight_format, tokens):
    prepare = vllm_triton.FusedMoe("no card").prepare
    assert fault_of(prepare, Shape("", 256, 128, 8, 2, weight_format), tokens) is None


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


def test_the_memory_ceiling_reads_every_value():
    assert ceilings.read_all(torch.ones(3 * 8192)).sum() == 3 * 8192
