"""Times whole blocks as a model runs them: with the residual added after each, so none overlap."""

from collections.abc import Sequence
from functools import partial

import torch

from .timing import Replay, Work
from .workload import Batch

_HOT_TOKENS = 512  # from here on, a burst of calls can reach the power limit
CACHED_REPLAY = 6  # times L2's size; part of a replay that reads less might stay there
_EVICTING_READ = 4  # times L2's size
_HEAD_START_CYCLES = 200_000


def block_replays(
    calls: Sequence[Work], batches: Sequence[Batch], least_bytes: float
) -> tuple[Replay, Replay]:
    """Of the calls with their residual adds, and of the adds alone. A call reads `least_bytes`."""
    device, total = batches[0].x.device, torch.empty_like(batches[0].out)
    adds = [partial(torch.add, batch.x, batch.out, out=total) for batch in batches]
    steps = [partial(in_turn, *step) for step in zip(calls, adds, strict=True)]
    evict = head_start = None
    if device.type == "cuda":
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        if least_bytes * len(steps) < CACHED_REPLAY * cache_bytes:
            evict = torch.zeros(_EVICTING_READ * cache_bytes // 4, device=device).sum
        # The adds alone take less time than the host needs to launch them.
        head_start = partial(torch.cuda._sleep, _HEAD_START_CYCLES)
    whole = Replay(steps, device, before=evict, pause=len(total) >= _HOT_TOKENS)
    return whole, Replay(adds, device, before=head_start, pause=False)


def in_turn(*calls: Work) -> None:
    for call in calls:
        call()
