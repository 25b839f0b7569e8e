"""Eight-bit matrices with a scale for each group of a row: symmetric integers, and MXFP8."""

import dataclasses

import torch

from . import _scales
from ._integers import check_stated, check_stated_shape, read_scales
from ._matrices import GROUP_MULTIPLE, Matrix, Part
from ._quantizer import Scheme
from ._stored import EXPONENT_DTYPES, INPUT_SCALE_NAMES, SCALE_NAMES, Stored
from ._tensors import PLAIN_DTYPES

_MX_BLOCK = (1, GROUP_MULTIPLE)
_FORM = "eight-bit integers"
# GPTQ's files store a zero point of 128 as 127 or as 128, whichever version they claim.
_SYMMETRIC_WORDS = (0x7F7F7F7F, 0x80808080 - 2**32)


def holds_integers(stored: Stored) -> bool:
    """Whether the values are a byte for each weight, or words of four."""
    dtype, (rows, columns) = stored.tensors.dtype(stored.name), stored.found_counts(stored.name)
    if stored.name.endswith(".qweight"):
        return dtype == torch.int32 and (columns, 4 * rows) == stored.shape[-2:]
    if stored.name.endswith(".weight_packed") and dtype == torch.int32:
        return (rows, 4 * columns) == stored.shape[-2:]
    return dtype in (torch.int8, torch.uint8) and (rows, columns) == stored.shape[-2:]


def read_integers(stored: Stored) -> Matrix:
    scheme = stored.scheme(8, "int")
    if stored.name.endswith(".qweight"):
        return _read_gptq(dataclasses.replace(stored, transposed=True), scheme)
    if scheme["method"] != "compressed-tensors":
        raise stored.not_run(stored.name, f"{_FORM} that no config says are compressed-tensors'")
    if scheme["strategy"] not in (None, "channel", "group"):
        raise stored.not_run(stored.name, scheme.facts["strategy"])
    check_stated_shape(stored)
    parts = _integers(stored, scheme, "weight_scale", "weight_g_idx")
    # Activations are 16-bit or dynamic int8, whatever the quantiser meant them to be.
    stored.skip(*INPUT_SCALE_NAMES, "input_zero_point")
    stored.skip_zeros("weight_zero_point")
    return Matrix("int8", parts)


def _read_gptq(stored: Stored, scheme: Scheme) -> Matrix:
    if stored.quantizer.qweight_encoding(stored.tensors.prefix + stored.name, scheme) == "awq":
        raise stored.not_run(stored.name, f"AWQ's {_FORM}")
    parts = _integers(stored, scheme, "scales", "g_idx")
    if stored.find("qzeros") or not scheme["symmetric"]:
        name = stored.require("qzeros")
        words = stored.part(name, [torch.int32], (4, parts["scales"].cell[1])).data
        if stored.tensors.has_values and not any((words == w).all() for w in _SYMMETRIC_WORDS):
            raise stored.not_run(name, f"{_FORM} with zero points other than 128")
    stored.skip_zeros("bias")  # AutoGPTQ gives every Linear one
    return Matrix("int8", parts, transposed=True)


def _integers(stored: Stored, scheme: Scheme, scales: str, order: str) -> dict[str, Part]:
    if scheme["symmetric"] is False:
        raise stored.not_run(stored.name, f"{_FORM} with zero points")
    if stored.shape[-1] % GROUP_MULTIPLE:
        raise stored.not_run(stored.name, f"{_FORM} in rows that are no multiple of 32")
    check_stated(stored, "bits", 8, _FORM)
    check_stated(stored, "kind", "int", _FORM)
    in_words = stored.tensors.dtype(stored.name) == torch.int32
    dtype, cell = (torch.int32, (1, 4)) if in_words else (torch.int8, (1, 1))
    return {
        "values": stored.part(stored.name, [dtype], cell),
        "scales": read_scales(stored, scheme, scales, order, PLAIN_DTYPES, _scales.finite),
    }


def holds_mxfp8(stored: Stored, scheme: Scheme) -> bool:
    """Of e4m3 values. Rows of one block count as scaled by channel, which a GPU runs too."""
    name, inputs = stored.find(*SCALE_NAMES), stored.shape[-1]
    return bool(
        name
        and inputs > GROUP_MULTIPLE
        and inputs % GROUP_MULTIPLE == 0
        and scheme["block"] in (None, list(_MX_BLOCK))
        and not scheme["divides"]
        and stored.tensors.dtype(name) in EXPONENT_DTYPES
        and stored.tensors.shape(name) == stored.counts(_MX_BLOCK)
    )


def read_mxfp8(stored: Stored, values: Part) -> Matrix:
    scales = stored.part(stored.require(*SCALE_NAMES), EXPONENT_DTYPES, _MX_BLOCK, _scales.finite)
    stored.skip(*INPUT_SCALE_NAMES)
    return Matrix("mxfp8", {"values": values, "scales": scales})
