"""Random weights in each format: what they stand for, and how checkpoints store them.

The same code makes NumPy arrays for the checks and torch tensors for the benchmark.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from .._arrays import library_of
from .._blocks import GGUF_BLOCKS, dequantize_gguf
from .._formats import Format
from .gguf_blocks import random_blocks

_Array = TypeVar("_Array")
_Made = tuple[Any, Any, dict[str, Any]]  # a Matrix's values, scales and stored
Size = tuple[int, ...]

_E4M3_DEVIATION = 64.0  # puts the largest e4m3 value at seven deviations
# Root mean squares of uniform codes' values.
_FP4_RMS = 2.93
_INT4_RMS = 4.7
_INT8_RMS = 73.9
_FP4_AS_E4M3 = 2.0**-6  # how much smaller e2m1's bits read in the middle of an e4m3
_NVFP4_SCALE = 200.0  # quantisers use the top of e4m3's range


class Random:
    """Draws NumPy arrays."""

    # Zero points always, and of every value; global scales that add no rounding.
    for_checks = True

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def codes(self, low: int, high: int, size: Size) -> Any:
        return self._random.integers(low, high, size, np.uint8)

    def uniform(self, low: float, high: float, size: Size) -> Any:
        return self._random.uniform(low, high, size).astype("f")

    def normal(self, deviation: float, size: Size, dtype: str) -> Any:
        return (self._random.standard_normal(size, "f") * deviation).astype(dtype)


@dataclass(frozen=True)
class Matrix(Generic[_Array]):
    """A weight is its value times the scale of its block."""

    values: _Array  # [E, N, K]; four-bit ones take a byte each
    scales: _Array | None  # f32
    stored: dict[str, Any]  # a checkpoint's values and scales, or arguments of `pack` or `Blocks`
    block: tuple[int, int]  # the rows and columns of each scale
    parts: int  # matrices stacked along N, each with scale blocks of its own
    bias: _Array | None = None  # [E, N]

    def dequantize(self, experts: int | slice, dtype: str) -> Any:
        values: Any = self.values
        scales: Any = self.scales
        weights = _cast(values[experts], dtype)
        if scales is None:
            return weights
        _, rows, columns = values.shape
        part, row = np.divmod(np.arange(rows), rows // self.parts)
        row_blocks = part * (scales.shape[1] // self.parts) + row // self.block[0]
        return weights * _spread(scales[experts][..., row_blocks, :], self.block[1], columns)


def random_matrix(form: Format, size: Size, random: Random, parts: int = 1) -> Matrix[Any]:
    """Weights that keep the variance of their input. `size` is [E, N, K] of each of the parts."""
    experts, rows, columns = size
    size, deviation = (experts, parts * rows, columns), columns**-0.5
    row_blocks, column_blocks = form.scale_counts(rows, columns)
    # Scales differ widely, so that using the wrong one fails a check.
    factors = partial(random.uniform, 0.5, 1.5, (experts, parts * row_blocks, column_blocks))
    stored: dict[str, Any]
    if form.encoding in GGUF_BLOCKS:  # in NumPy only
        codes = random.codes(0, 256, (*size[:2], column_blocks, GGUF_BLOCKS[form.encoding][1]))
        stored = {"values": random_blocks(form.encoding, codes, factors() * deviation)}
        values, scales = dequantize_gguf(stored["values"], form.encoding), None
    elif form.encoding == "int8":
        values = _view(random.codes(0, 256, size), "int8")
        kept = _cast(factors() * (deviation / _INT8_RMS), form.scales)
        scales = _cast(kept, "float32")
        stored = {"values": values, "scales": kept, "group_size": form.block[1]}
    elif form.bits == 4:
        make = ENCODINGS[form.encoding]
        values, scales, stored = make(
            form, random.codes(0, 16, size), factors() * deviation, random
        )
    elif form.scales:
        values = random.normal(_E4M3_DEVIATION, size, form.activations).clip(-448, 448)
        values, scales = _cast(values, "float8_e4m3fn"), factors() * (deviation / _E4M3_DEVIATION)
        scales, kept = _powers_of_two(scales) if form.scales == "e8m0" else (scales, scales)
        stored = {"values": values, "scales": kept}
    else:
        values, scales = random.normal(deviation, size, form.activations), None
        stored = {"values": values}
    if form.encoding:
        stored["encoding"] = form.encoding
    if form.input_dtype:
        stored["input_dtype"] = form.input_dtype
    return Matrix(values, scales, stored, form.block, parts)


def _mxfp4(form: Format, codes: Any, deviations: Any, random: Random) -> _Made:
    scales, e8m0 = _powers_of_two(deviations / _FP4_RMS)
    return _e2m1(codes, scales, scales=e8m0)


def _nvfp4(form: Format, codes: Any, deviations: Any, random: Random) -> _Made:
    scales, experts = deviations / _FP4_RMS, len(codes)
    overall = random.uniform(0.8, 1.2, (experts, 1, 1)) * (scales.mean() / _NVFP4_SCALE)
    if random.for_checks:  # the same for gate and up, as in a fused checkpoint
        exponent = np.ceil(np.log2(codes.shape[2] ** -0.5 / _FP4_RMS / _NVFP4_SCALE))
        overall[:, 0, 0] = np.exp2(exponent + np.arange(experts) % 2)
    e4m3 = _cast(scales / overall, "float8_e4m3fn")
    return _e2m1(
        codes, _cast(e4m3, "float32") * overall, scales=e4m3, global_scales=overall.ravel()
    )


def _e2m1(codes: Any, exact_scales: Any, **stored: Any) -> _Made:
    values = _view((codes & 7) << 2 | (codes & 8) << 4, "float8_e4m3fn")
    return values, exact_scales / _FP4_AS_E4M3, {"values": _joined(codes, "uint8"), **stored}


def _integers(
    lay_out: Callable[..., Any], form: Format, codes: Any, deviations: Any, random: Random
) -> _Made:
    """`lay_out` gives the stored values, scales and zero points, from their [E, N, ...] forms."""
    scales, group = _cast(deviations / _INT4_RMS, form.scales), form.block[1]
    zeros, names = codes[..., ::group] * 0 + 8, ["values", "scales"]
    if form.zero_points or random.for_checks:
        # Far from the codes' mean they make weights of low rank, whose fp8 error scatters more.
        low, high = (0, 16) if random.for_checks and not form.input_dtype else (6, 10)
        zeros, names = random.codes(low, high, scales.shape), [*names, "zero_points"]
    arrays = zip(names, lay_out(codes, scales, zeros), strict=False)
    stored = {name: array.ravel().reshape(array.shape) for name, array in arrays}  # contiguous
    values = _view(codes - _spread(zeros, group, codes.shape[2]), "int8")
    return values, _cast(scales, "float32"), stored | {"group_size": group}


def _int4(codes: Any, scales: Any, zeros: Any) -> Any:
    return _joined(codes), scales, _joined(zeros.mT).mT


def _gptq(codes: Any, scales: Any, zeros: Any, too_small: int = 0) -> Any:
    return _joined(codes).mT, scales.mT, _joined(zeros.mT) - too_small


def _awq(codes: Any, scales: Any, zeros: Any) -> Any:
    def words(each: Any) -> Any:  # in the order 0, 2, 4, 6, 1, 3, 5, 7
        return _joined(each.reshape(*each.shape[:2], -1, 4, 2).mT.reshape(each.shape))

    return words(codes.mT), scales.mT, words(zeros.mT)


# Each takes uniform codes [E, N, K], and the deviation that each block's weights should have.
ENCODINGS: dict[str, Callable[[Format, Any, Any, Random], _Made]] = {
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "int4": partial(_integers, _int4),
    "gptq": partial(_integers, partial(_gptq, too_small=0x11111111)),
    "gptq_v2": partial(_integers, _gptq),
    "awq": partial(_integers, _awq),
}


def _powers_of_two(scales: Any) -> tuple[Any, Any]:
    """The nearest ones, as f32 and as e8m0."""
    exponents = _cast(library_of("scales", scales).log2(scales).round(), "int32") + 127
    return _view(exponents << 23, "float32"), _view(_cast(exponents, "uint8"), "float8_e8m0fnu")


def _joined(codes: Any, dtype: str = "int32") -> Any:
    """Neighbouring codes of the last axis in one `dtype`, from its low end."""
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    return _view(pairs.ravel(), dtype).reshape(*codes.shape[:-1], -1)


def _spread(each_group: Any, group: int, columns: int) -> Any:
    return each_group[..., np.arange(columns) // group]


# torch has each dtype as an attribute. NumPy knows those of ml_dtypes only by name.
def _cast(array: Any, dtype: str) -> Any:
    library = library_of("array", array)
    return library.asarray(array, dtype=getattr(library, dtype, dtype))


def _view(array: Any, dtype: str) -> Any:
    return array.view(getattr(library_of("array", array), dtype, dtype))
