"""One layer whose experts are split between the GPU and the CPU. It needs no torch.

The weights are GGUF's Q8_0 blocks, which both read as they are. Without a GPU, a second CPU context
takes its place.
"""

import sys
from collections.abc import Sequence

import moekern
import numpy as np
from numpy.typing import NDArray

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 16, 4, 512, 256, 64
ON_DEVICE = [1, 2, 3, 5, 8, 13]  # a server would pick the busiest that fit

random = np.random.default_rng(0)


def normal(*shape: int, deviation: float = 1.0) -> NDArray[np.float32]:
    return (random.standard_normal(shape) * deviation).astype(np.float32)


def q8_0(weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Rows as a GGUF file has them. A block is an f16 scale and 32 signed bytes."""
    groups = weights.reshape(*weights.shape[:-1], -1, 32)
    scales = abs(groups).max(-1, keepdims=True) / 127
    parts = scales.astype(np.float16), (groups / scales).round().astype(np.int8)
    blocks = np.concatenate([part.view(np.uint8) for part in parts], -1)
    return blocks.reshape(*weights.shape[:-1], -1)


def expert_map(held: Sequence[int]) -> NDArray[np.int32]:
    """Each expert's place in a bank that holds these. The others get -1, and add nothing."""
    places = np.full(EXPERTS, -1, np.int32)
    places[held] = range(len(held))
    return places


gate_up = q8_0(normal(EXPERTS, 2 * WIDTH, HIDDEN, deviation=HIDDEN**-0.5))
down = q8_0(normal(EXPERTS, HIDDEN, WIDTH, deviation=WIDTH**-0.5))
router = normal(EXPERTS, HIDDEN, deviation=HIDDEN**-0.5)

host = moekern.Context("cpu")
device = moekern.Context("cuda" if moekern.library_info().gpus else "cpu")
on_device = moekern.Layer(
    moekern.Blocks(device.upload(gate_up[ON_DEVICE]), "gguf_q8_0"),
    moekern.Blocks(device.upload(down[ON_DEVICE]), "gguf_q8_0"),
    expert_map=device.upload(expert_map(ON_DEVICE)),
    context=device,
)
# The host's bank is all the weights, where they lie. Its map hides those that the device has.
others = np.arange(EXPERTS, dtype=np.int32)
others[ON_DEVICE] = -1
bank = moekern.Blocks(gate_up, "gguf_q8_0"), moekern.Blocks(down, "gguf_q8_0")
on_host = moekern.Layer(*bank, expert_map=others, context=host)

# Route once: two back ends round logits differently, and could choose different experts.
x = normal(TOKENS, HIDDEN)
logits = moekern.linear(x, router, context=host)
weights, ids = moekern.route(logits, TOP_K, context=host)

# A GPU's call only enqueues, so the host's part runs meanwhile.
device_x, device_ids, device_weights = map(device.upload, (x, ids, weights))
device_part = on_device(device_x, ids=device_ids, weights=device_weights)
host_part = on_host(x, ids=ids, weights=weights)
y = device_part.numpy() + host_part

whole = moekern.Layer(*bank, context=host)(x, ids=ids, weights=weights)
difference = np.linalg.norm(y - whole) / np.linalg.norm(whole)
routes = np.isin(ids, ON_DEVICE).sum()
print(f"{routes} routes on {device.device} and {ids.size - routes} on {host.device}")
print(f"their sum differs from the whole layer by {difference:.2%}")
sys.exit(0 if difference < 0.01 else 1)
