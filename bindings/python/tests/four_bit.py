"""Random four-bit weights for tests."""

from dataclasses import replace

import numpy as np
from moekern._check.matrices import Random, random_matrix
from moekern._check.oracle import BF16
from moekern._formats import ALL_FORMATS


def make(encoding, shape, seed, half=BF16, group=64, input_dtype=None):
    """The arguments of `pack`, and the exact weights. Integer scales have the dtype `half`."""
    form = next(form for form in ALL_FORMATS.values() if form.encoding == encoding)
    if form.scales.endswith("float16"):
        form = replace(form, scales=np.dtype(half).name, block=(1, group))
    matrix = random_matrix(replace(form, input_dtype=input_dtype), shape, Random(seed))
    return matrix.stored, matrix.dequantize(slice(None), "float64")
