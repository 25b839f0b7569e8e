"""Four-bit matrices: MXFP4, NVFP4, and the integers of compressed-tensors, GPTQ and AWQ."""

import dataclasses

import torch

from .._packed import Encoding
from . import _scales, _zero_points
from ._integers import check_stated, check_stated_shape, read_scales
from ._matrices import GROUP_MULTIPLE, Matrix, Part
from ._quantizer import Scheme
from ._stored import EXPONENT_DTYPES, INPUT_SCALE_NAMES, SCALE_NAMES, Stored
from ._tensors import HALF_DTYPES, PLAIN_DTYPES

BYTE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_NVFP4_GROUP = 16
_WORDS = (torch.int32,)


def read_floats(stored: Stored) -> Matrix:
    """Two e2m1 values to a byte. Their scales' dtype tells MXFP4 from NVFP4."""
    tensors = stored.tensors
    if stored.find("weight.absmax"):
        raise stored.not_run(stored.name, "bitsandbytes' four bits")
    in_blocks = stored.name.endswith("_blocks")  # gpt-oss's, which are never transposed
    stored = dataclasses.replace(stored, transposed=stored.transposed and not in_blocks)
    name = stored.require(*SCALE_NAMES, "scales")
    is_mx = tensors.dtype(name) in EXPONENT_DTYPES
    if not is_mx and tensors.dtype(name) != torch.float8_e4m3fn:
        raise stored.not_run(stored.name, f"bytes with scales in {tensors.dtype(name)}")
    stored.scheme(4, "float")  # refuses what the configs say of it, if that is not run
    check_stated(stored, "kind", "float", "four-bit floats")
    group, inputs = GROUP_MULTIPLE if is_mx else _NVFP4_GROUP, stored.shape[-1]
    blocks = [(*stored.shape[:-1], inputs // group, group // 2)] if inputs % group == 0 else []
    values = stored.part(stored.name, BYTE_DTYPES, (1, 2), also=blocks)
    parts = {"values": dataclasses.replace(values, data=values.data.view(torch.uint8))}
    rows, groups = stored.found_counts(name)
    if rows == stored.shape[-2] and groups and inputs % groups == 0 and inputs > group * groups:
        raise stored.not_run(name, f"four-bit floats in groups of {inputs // groups}")
    # Activations are 16-bit or dynamic e4m3, whatever the quantiser meant them to be.
    stored.skip(*INPUT_SCALE_NAMES, "input_global_scale", "input_amax")
    stored.skip("original_shape")
    if is_mx:
        parts["scales"] = stored.part(name, EXPONENT_DTYPES, (1, group), _scales.four_bit)
        return Matrix("mxfp4", parts)
    parts["scales"] = stored.part(name, [torch.float8_e4m3fn], (1, group), _scales.four_bit)
    if denominator := stored.find("outer_scale_denominator"):
        raise stored.not_run(denominator, "Inkling-2's NVFP4")
    name = stored.require("weight_scale_2", "weight_global_scale", "scale2")
    prepare = _scales.multiplying if name.endswith("2") else _scales.dividing
    return Matrix("nvfp4", parts | {"global_scales": stored.scalar(name, PLAIN_DTYPES, prepare)})


def read_compressed_integers(stored: Stored) -> Matrix:
    check_stated_shape(stored)
    scheme = stored.scheme(4, "int")
    parts = _integers(stored, scheme, "int4", "weight_scale", "weight_g_idx")
    name = stored.find(word := "weight_zero_point")
    if scheme["symmetric"] is False or (name and stored.tensors.dtype(name) in _WORDS):
        group, symmetric = parts["scales"].cell[1], scheme.facts.get("symmetric")
        parts["zero_points"] = _zero_points.read(stored, word, "int4", group, symmetric)
    stored.skip_zeros(word)
    return Matrix("int4", parts)


def read_qweight(stored: Stored) -> Matrix:
    scheme = stored.scheme(4, "int")
    encoding = stored.quantizer.qweight_encoding(stored.tensors.prefix + stored.name, scheme)
    stored = dataclasses.replace(stored, transposed=True)
    parts = _integers(stored, scheme, encoding, "scales", "g_idx")
    # transformers' AwqConfig saves a sym that means nothing.
    symmetric = scheme.facts.get("awq_symmetric" if encoding == "awq" else "symmetric")
    group = parts["scales"].cell[1]
    parts["zero_points"] = _zero_points.read(stored, "qzeros", encoding, group, symmetric)
    stored.skip_zeros("bias")  # AutoGPTQ gives every Linear one
    return Matrix(encoding, parts)


def _integers(
    stored: Stored, scheme: Scheme, encoding: Encoding, scales: str, order: str
) -> dict[str, Part]:
    axis = 0 if encoding == "awq" else 1  # along which a word holds its values
    words, sides = stored.found_counts(stored.name), stored.shape[-2:]
    bits, rest = divmod(32 * words[axis], sides[axis])
    is_words = stored.tensors.dtype(stored.name) in _WORDS
    if is_words and words[1 - axis] == sides[1 - axis] and bits != 4 and not rest:
        raise stored.not_run(stored.name, f"{bits}-bit integers")
    cell = (1, _zero_points.IN_WORD) if axis else (_zero_points.IN_WORD, 1)
    values = stored.part(stored.name, _WORDS, cell)
    check_stated(stored, "bits", 4, "four-bit integers")
    check_stated(stored, "kind", "int", "four-bit integers")
    part = read_scales(stored, scheme, scales, order, HALF_DTYPES, _scales.four_bit)
    return {"values": values, "scales": part}
