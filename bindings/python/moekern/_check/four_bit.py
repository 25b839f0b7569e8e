"""Random four-bit weights in each encoding of moekern.h, with the values that they stand for."""

from typing import Any

import ml_dtypes
import numpy as np

from .oracle import BF16, E4M3, E8M0, Values, wide

ENCODINGS = ["mxfp4", "nvfp4", "int4", "gptq", "gptq_v2", "awq"]


def joined(codes: Values, dtype: Any, order: list[int] | None = None) -> Values:
    """Neighbouring codes of the last axis in one `dtype`, from its low end."""
    count = 2 * np.dtype(dtype).itemsize
    grouped = codes.reshape(*codes.shape[:-1], -1, count)[..., order or slice(None)]
    words = (grouped.astype(np.int64) << 4 * np.arange(count)).sum(-1)
    return np.ascontiguousarray(words.astype(dtype))


def make(
    encoding: str, shape: tuple[int, int, int], seed: int, half: Any = BF16, group: int = 64
) -> tuple[dict[str, Any], Values]:
    """The arguments of `pack`, and the exact weights. Integer scales have the dtype `half`."""
    random = np.random.default_rng(seed)
    experts, rows, columns = shape
    group = {"mxfp4": 32, "nvfp4": 16}.get(encoding, group)
    codes = random.integers(16, size=shape, dtype=np.uint8)
    factors = random.uniform(0.5, 2, (experts, rows, -(-columns // group)))

    def spread(each_group: Values) -> Values:
        return wide(each_group).repeat(group, -1)[..., :columns]

    if encoding in ("mxfp4", "nvfp4"):
        stored: dict[str, Any] = {"encoding": encoding, "values": joined(codes, np.uint8)}
        exact = wide(codes.view(ml_dtypes.float4_e2m1fn))
        if encoding == "mxfp4":
            stored["scales"] = (factors / 64).astype(E8M0)
        else:
            stored["scales"] = (factors * 32).astype(E4M3)
            stored["global_scales"] = np.exp2(-11 - np.arange(experts) % 2).astype("f")
            exact *= stored["global_scales"][:, None, None]
        return stored, exact * spread(stored["scales"])

    scales, zeros = (factors / 128).astype(half), random.integers(16, size=factors.shape)
    order = [0, 2, 4, 6, 1, 3, 5, 7] if encoding == "awq" else None
    values, zero_points = joined(codes, np.int32), joined(zeros.swapaxes(1, 2), np.int32, order)
    if encoding == "int4":
        arrays = values, scales, zero_points.swapaxes(1, 2)
    elif encoding == "awq":
        arrays = joined(codes.swapaxes(1, 2), np.int32, order), scales.swapaxes(1, 2), zero_points
    else:
        too_small = 0x11111111 if encoding == "gptq" else 0
        arrays = values.swapaxes(1, 2), scales.swapaxes(1, 2), zero_points - too_small
    names = ("values", "scales", "zero_points")
    stored = {name: array.copy("C") for name, array in zip(names, arrays, strict=True)}
    exact = (codes - spread(zeros)) * spread(scales)
    return stored | {"encoding": encoding, "group_size": group}, exact
