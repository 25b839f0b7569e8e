"""Four-bit matrices: MXFP4, NVFP4, and the integers of compressed-tensors, GPTQ and AWQ."""

import dataclasses

import torch

from .._errors import Error
from .._packed import Encoding
from . import _scales, _zero_points
from ._matrices import WHOLE, Matrix, Part
from ._quantizer import Scheme
from ._stored import EXPONENT_DTYPES, INPUT_SCALE_NAMES, SCALE_NAMES, Stored
from ._tensors import HALF_DTYPES, INDEX_DTYPES, PLAIN_DTYPES

BYTE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
GROUP_MULTIPLE = 32  # of integer groups, and MXFP4's own
_NVFP4_GROUP = 16
_WORDS = (torch.int32,)


def read_floats(stored: Stored) -> Matrix:
    """Two e2m1 values to a byte. Their scales' dtype tells MXFP4 from NVFP4."""
    tensors = stored.tensors
    if stored.find("weight.absmax"):
        raise stored.not_run(stored.name, "bitsandbytes' four bits")
    if stored.found_counts(stored.name) == stored.shape[-2:]:
        raise stored.not_run(stored.name, "eight-bit integers")
    in_blocks = stored.name.endswith("_blocks")  # gpt-oss's, which are never transposed
    stored = dataclasses.replace(stored, transposed=stored.transposed and not in_blocks)
    name = stored.require(*SCALE_NAMES, "scales")
    is_mx = tensors.dtype(name) in EXPONENT_DTYPES
    if not is_mx and tensors.dtype(name) != torch.float8_e4m3fn:
        raise stored.not_run(stored.name, f"bytes with scales in {tensors.dtype(name)}")
    stored.scheme(4, "float")  # refuses what the configs say of it, if that is not run
    _check_stated(stored, "kind", "float", "four-bit floats")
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
    if name := stored.find("weight_shape"):
        found = stored.tensors.read(name, INDEX_DTYPES, [(len(stored.shape),)])
        wanted = list(stored.counts((1, 1)))
        if stored.tensors.has_values and (sides := found.tolist()) != wanted:
            raise Error(f"{stored.tensors.prefix}{name} is {sides}; by config.json it is {wanted}")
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
    _check_stated(stored, "bits", 4, "four-bit integers")
    _check_stated(stored, "kind", "int", "four-bit integers")
    name = stored.require(scales)
    group = _group_size(stored, scheme, name)
    found = None
    if order_name := stored.find(order):
        found = stored.tensors.read(order_name, INDEX_DTYPES, [sides[1:]])
    said_reordered = scheme["reordered"] and group < sides[1]
    form = "reordered groups, as desc_act or actorder make them"
    if found is not None and not stored.tensors.has_values:
        if said_reordered:
            raise stored.not_run(stored.require(order), form)
    elif found is not None and not (encoding == "int4" and (found == -1).all()):  # -1 is unset
        if not (found == torch.arange(sides[1]) // group).all():
            raise stored.not_run(stored.require(order), form)
    elif said_reordered:
        raise Error(f"{scheme.facts['reordered']}, but no {order} gives the order of {values.name}")
    part = stored.part(name, HALF_DTYPES, (1, group), _scales.four_bit)
    return {"values": values, "scales": part}


def _check_stated(stored: Stored, fact: str, meaning: object, form: str) -> None:
    """Any module's config will do, since targets need not be the names that were saved."""
    if (stated := stored.quantizer.stated(fact)) and meaning not in stated:
        name = stored.tensors.prefix + stored.name
        raise Error(f"{next(iter(stated.values()))}, but {name} is stored as {form}")


def _group_size(stored: Stored, scheme: Scheme, name: str) -> int:
    """The scales' shape does not settle it, since the last group may be short."""
    inputs, (rows, groups) = stored.shape[-1], stored.found_counts(name)
    stated = sorted(stored.quantizer.stated("group_size"))
    fitting = [size for size in stated if -(-inputs // size) == groups]
    if groups == 1 and (fitting or not stated):
        return WHOLE
    if scheme["group_size"] in fitting:
        fitting = [scheme["group_size"]]
    if len(fitting) != 1 or rows != stored.shape[-2]:
        raise Error(
            f"{stored.tensors.prefix}{name} has shape {list(stored.tensors.shape(name))}; for "
            f"{stored.shape[-2]} outputs and {inputs} inputs it must fit one group_size of the "
            f"config's, which are {[-1 if size == WHOLE else size for size in stated]}"
        )
    if fitting[0] % GROUP_MULTIPLE:
        raise stored.not_run(name, f"groups of {fitting[0]}, no multiple of {GROUP_MULTIPLE}")
    return int(fitting[0])
