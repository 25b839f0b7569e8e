"""One MoE layer with random weights, on the GPU if there is one. It needs no torch."""

import sys

import moekern
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 16, 4, 512, 256, 64

random = np.random.default_rng(0)


def normal(*shape: int, deviation: float = 1.0) -> NDArray[np.generic]:
    return (random.standard_normal(shape) * deviation).astype(bfloat16)


# On the CPU, NumPy's arrays would do as they are, and anywhere torch's tensors.
context = moekern.Context("cuda" if moekern.library_info().gpus else "cpu")
layer = moekern.Layer(
    context.upload(normal(EXPERTS, 2 * WIDTH, HIDDEN, deviation=HIDDEN**-0.5)),  # gate, then up
    context.upload(normal(EXPERTS, HIDDEN, WIDTH, deviation=WIDTH**-0.5)),
    top_k=TOP_K,
    router=context.upload(normal(EXPERTS, HIDDEN, deviation=HIDDEN**-0.5)),
    context=context,
)

x = normal(TOKENS, HIDDEN)
y = layer(context.upload(x)).numpy()
print(f"{TOKENS} tokens on {context.info.name}: y[5] starts with {y[5, :4]}")

same = layer(context.upload(x[5:6])).numpy().tobytes() == y[5].tobytes()
print(f"token 5 alone and in the batch: {'the same' if same else 'OTHER'} bits")
sys.exit(0 if same else 1)
