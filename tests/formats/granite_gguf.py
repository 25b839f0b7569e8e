"""Granite as llama.cpp converts and quantises it. Only scripts/llama_cpp.py runs these tests."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace

import gguf
import moekern
import numpy as np
import pytest
import record_granite
import torch
from moekern._check import oracle
from moekern.bench.gguf_weights import GgufMatrix
from moekern.bench.grid import Shape
from moekern.bench.library import Library
from moekern.bench.workload import Batch, Weights
from moekern.checkpoint import load_layer

from bench.peers import ggml

FOLDER = Path(os.environ["MOEKERN_TEST_GGUF"])
DOWN_TYPES = {11: "Q6_K", 12: "Q4_K"}  # a layer of each kind that Q4_K_M has
TOKENS = 256
GGML_BOUND = 0.03  # it rounds activations to 8 bits, with a scale for each 256
# Rounding to 16 levels over four deviations costs a matrix 8%, and an expert has three.
QUANTIZATION_BOUND = 0.08 * 3**0.5


@functools.cache
def trained_blocks():
    """Each block's inputs on some prose, rounded to bf16, with transformers' results for those."""
    model, tokenizer = record_granite.load_model()
    blocks, inputs = {n: model.model.layers[n].block_sparse_moe for n in DOWN_TYPES}, {}
    for block in blocks.values():
        block.register_forward_pre_hook(lambda block, x: inputs.update({block: x[0].bfloat16()}))
    model.model(record_granite.prose(tokenizer, TOKENS))
    return {n: (inputs[b][0], b(inputs[b].float())[0]) for n, b in blocks.items()}


@functools.cache
def stored_tensors():
    return {tensor.name: tensor for tensor in gguf.GGUFReader(FOLDER / "q4_k_m.gguf").tensors}


@pytest.fixture(scope="module", params=DOWN_TYPES)
def block(request):
    """`exact` is float64 arithmetic on the weights as the gguf package dequantises them."""
    number, names = request.param, ("gate_inp", "gate_exps", "up_exps", "down_exps")
    x, trained = trained_blocks()[number]
    stored = [stored_tensors()[f"blk.{number}.ffn_{name}.weight"] for name in names]
    assert [each.tensor_type.name for each in stored] == ["F32", "Q4_K", "Q4_K", DOWN_TYPES[number]]
    router, *matrices = (gguf.dequantize(each.data, each.tensor_type) for each in stored)
    logits = x.double().numpy() @ router.T
    routes = oracle.route(logits, 8)
    return SimpleNamespace(
        number=number,
        x=x,
        trained=trained.double().numpy(),
        experts=stored[1:],
        logits=torch.from_numpy(logits).float(),
        exact=oracle.layer(x.double().numpy(), *matrices, *routes),
    )


def ggml_outputs(block):
    """With the weights in place, and in each other layout that ggml has for them."""

    def matrix(*parts):
        values = torch.tensor(np.stack([part.data for part in parts]))  # aligned, as ggml needs
        block_size = gguf.GGML_QUANT_SIZES[kind := parts[0].tensor_type][0]
        stored = {"encoding": f"gguf_{kind.name.lower()}"}
        return GgufMatrix(values, None, stored, (1, block_size), len(parts))

    gate, up, down = block.experts
    shape = Shape("granite", *gate.shape.tolist(), top_k=8, format="q4_k_m")
    library = Library(Weights(shape, matrix(gate, up), matrix(down), None), moekern.Context())
    batch = Batch(block.x, block.logits, torch.empty(block.x.shape))
    for variant, set_up in ggml.load("ggml").prepare(library, [batch]).items():
        batch.out.fill_(torch.nan)
        set_up()(batch)
        yield variant, batch.out


def error(block, title, y, exact):
    y = y.double().numpy()
    overall, worst = oracle.error(y, exact), oracle.error(y, exact, 1).max()
    print(f"\nlayer {block.number}, {title}: error {overall:.3%}, worst row {worst:.3%}", end="")
    return overall


def test_q4_k_m_beside_ggml(block):
    path, x = FOLDER / "q4_k_m.gguf", block.x.float()
    default, int8 = (load_layer(path, block.number, input_dtype=d)(x) for d in (None, "int8"))
    assert error(block, "default", default, block.exact) < oracle.BATCH_BOUND["bf16"]
    assert error(block, "8-bit activations", int8, block.exact) < oracle.BATCH_BOUND["int8"]
    for variant, y in ggml_outputs(block):
        error(block, f"ggml, {variant}", y, block.exact)
        apart = error(block, f"default against ggml, {variant}", default, y.double().numpy())
        assert apart < GGML_BOUND


def test_q4_k_m_is_the_trained_block_but_for_quantisation(block):
    y = load_layer(FOLDER / "q4_k_m.gguf", block.number)(block.x)
    unquantized = load_layer(record_granite.MODEL, block.number)(block.x).double().numpy()
    assert error(block, "Q4_K_M against safetensors", y, unquantized) < QUANTIZATION_BOUND


def test_the_bf16_file_is_the_trained_block(block):
    """Without quantisation, nothing could hide a wrong recipe."""
    y = load_layer(FOLDER / "bf16.gguf", block.number)(block.x)
    unquantized = load_layer(record_granite.MODEL, block.number)(block.x).double().numpy()
    assert error(block, "bf16 against safetensors", y, unquantized) < oracle.BATCH_BOUND["bf16"]
    assert error(block, "bf16 against transformers", y, block.trained) < oracle.BATCH_BOUND["bf16"]


def test_splits_give_the_same_bits(block):
    """Each has fewer tensors than a layer."""
    files = FOLDER / "q4_k_m.gguf", min(FOLDER.glob("split-*.gguf"))
    assert torch.equal(*(load_layer(file, block.number)(block.x) for file in files))
