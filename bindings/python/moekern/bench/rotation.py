"""Times calls on the CPU so that their weights come from memory, however large the cache is.

The weights have copies, which together are several times the cache. A cycle of batches goes
through the copies, and reads no expert of a copy twice.
"""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from .grid import Shape
from .results import Ceilings
from .timing import Work
from .workload import Batch, Matrix, Weights

_CACHES = 3  # how many times the cache the copies take
_UNKNOWN_CACHE_BYTES = 1 << 27
_MAX_COPIES = 64
_MAX_BATCHES = 64  # of each copy
_ROUNDS = 3
_IDLE_SECONDS = 0.01


def working_set_bytes() -> int:
    """A multiple of the last-level caches of the processors that this process may use."""
    caches = {}
    for cpu in os.sched_getaffinity(0):
        levels = sorted(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*/size"))
        for last in levels[-1:]:
            kib = int(last.read_text().strip().removesuffix("K"))
            caches[last.with_name("shared_cpu_list").read_text()] = kib << 10
    return _CACHES * (sum(caches.values()) or _UNKNOWN_CACHE_BYTES)


def make_copies(weights: Weights, working_set: int) -> list[Weights]:
    """Those that `weights` need beside them to fill so many bytes. They must have no scales."""

    def copy(matrix: Matrix) -> Matrix:
        values = matrix.values.clone()
        stored = {key: values if key == "values" else old for key, old in matrix.stored.items()}
        return replace(matrix, values=values, stored=stored)

    count = math.ceil(working_set / (weights.shape.experts * weights.shape.expert_bytes))
    return [
        replace(weights, gate_up=copy(weights.gate_up), down=copy(weights.down))
        for _ in range(min(count, _MAX_COPIES) - 1)
    ]


def disjoint_batches(shape: Shape, tokens: int) -> list[Batch]:
    """Uniformly routed batches, for as long as each can have experts of its own."""
    random = torch.Generator().manual_seed(tokens)
    order, taken = torch.randperm(shape.experts, generator=random), 0
    batches: list[Batch] = []
    while len(batches) < _MAX_BATCHES:
        logits = torch.randn(tokens, shape.experts, generator=random)
        loads = logits.topk(shape.top_k).indices.flatten().bincount(minlength=shape.experts)
        used_first, used = (loads == 0).argsort(stable=True), int(loads.count_nonzero())
        if taken + used > shape.experts:
            break
        # Renumbering the experts leaves the loads as they were drawn.
        logits[:, order.roll(-taken)] = logits[:, used_first]
        x = torch.randn(tokens, shape.hidden, generator=random)
        x = x.to(getattr(torch, shape.form.activations))
        batches.append(Batch(x, logits, torch.empty_like(x)))
        taken += used
    return batches


def wait_until_idle(limit_seconds: float = 1.0) -> None:
    """Waits for this process's threads to stop spinning, as pools do for a while after work."""
    for _ in range(round(limit_seconds / _IDLE_SECONDS)):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return


def time_in_turns(cycles: Mapping[str, Sequence[Work]], seconds: float) -> dict[str, float]:
    """The µs of each contender's call: the median in its best round, of about `seconds` in all.

    Each has a call for every batch of the cycle, and goes on from where the one before stopped.
    """
    best, place = dict.fromkeys(cycles, math.inf), 0
    for _ in range(_ROUNDS):
        for name, calls in cycles.items():
            wait_until_idle()
            times: list[float] = []
            end = time.perf_counter() + seconds / _ROUNDS
            while not times or time.perf_counter() < end:
                call, place = calls[place % len(calls)], place + 1
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], median(times) * 1e6)
    return best


def read_gb_per_s(working_set: int) -> float:
    """The fastest that torch's threads read so many bytes, each in one stream or in several."""
    memory = torch.ones(math.ceil(working_set / 4 / 4096), 4096)
    rows = memory[0].clone()
    readers: dict[str, list[Work]] = {"sum": [memory.sum], "rows": [lambda: memory @ rows]}
    return memory.nbytes / min(time_in_turns(readers, 0.3).values()) / 1e3


def measure_ceilings(working_set: int, side: int = 2048) -> Ceilings:
    """What torch's threads reach. 16-bit operands may be widened, so f32's rate holds for them."""
    a, b = torch.randn(min(128 * torch.get_num_threads(), 2 * side), side), torch.randn(side, side)
    gemms: dict[str, list[Work]] = {"f32": [partial(torch.mm, a, b.T)]}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        gemms["bf16"] = [partial(torch.mm, a.bfloat16(), b.bfloat16().T)]
    times = time_in_turns(gemms, 0.3)
    tflops = {name: 2 * a.numel() * side / us / 1e6 for name, us in times.items()}
    return Ceilings(read_gb_per_s(working_set) / 1e3, tflops | {"bf16": max(tflops.values())})
