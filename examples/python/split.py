"""One layer whose experts are split between the GPU and the CPU. It needs no torch.

Without a GPU, a second CPU context takes its place.
"""

import sys
from collections.abc import Sequence

import moekern
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 16, 4, 512, 256, 64
ON_DEVICE = [1, 2, 3, 5, 8, 13]  # a server would pick the busiest that fit

random = np.random.default_rng(0)


def normal(*shape: int, deviation: float = 1.0) -> NDArray[np.generic]:
    return (random.standard_normal(shape) * deviation).astype(bfloat16)


def expert_map(held: Sequence[int]) -> NDArray[np.int32]:
    """Each expert's place in a bank that holds these. The others get -1, and add nothing."""
    places = np.full(EXPERTS, -1, np.int32)
    places[held] = range(len(held))
    return places


gate_up = normal(EXPERTS, 2 * WIDTH, HIDDEN, deviation=HIDDEN**-0.5)
down = normal(EXPERTS, HIDDEN, WIDTH, deviation=WIDTH**-0.5)
router = normal(EXPERTS, HIDDEN, deviation=HIDDEN**-0.5)

host = moekern.Context("cpu")
device = moekern.Context("cuda" if moekern.library_info().gpus else "cpu")
on_device = moekern.Layer(
    device.upload(gate_up[ON_DEVICE]),
    device.upload(down[ON_DEVICE]),
    expert_map=device.upload(expert_map(ON_DEVICE)),
    context=device,
)
# The host's bank is all the weights, where they lie. Its map hides those that the device has.
others = np.arange(EXPERTS, dtype=np.int32)
others[ON_DEVICE] = -1
on_host = moekern.Layer(gate_up, down, expert_map=others, context=host)

# Route once: two back ends round logits differently, and could choose different experts.
x = normal(TOKENS, HIDDEN)
logits = moekern.linear(x, router, out=np.empty((TOKENS, EXPERTS), np.float32), context=host)
weights, ids = moekern.route(logits, TOP_K, context=host)

# A GPU's call only enqueues, so the host's part runs meanwhile.
device_x, device_ids, device_weights = map(device.upload, (x, ids, weights))
device_part = on_device(device_x, ids=device_ids, weights=device_weights)
host_part = on_host(x, ids=ids, weights=weights)
y = device_part.numpy().astype(np.float32) + host_part.astype(np.float32)

whole = moekern.Layer(gate_up, down, context=host)(x, ids=ids, weights=weights).astype(np.float32)
difference = np.linalg.norm(y - whole) / np.linalg.norm(whole)
routes = np.isin(ids, ON_DEVICE).sum()
print(f"{routes} routes on {device.device} and {ids.size - routes} on {host.device}")
print(f"their sum differs from the whole layer by {difference:.2%}")
sys.exit(0 if difference < 0.01 else 1)
