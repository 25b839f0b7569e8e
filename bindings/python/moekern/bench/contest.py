"""Checks and times the implementations of one cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from . import rotation
from .residual import block_replays, in_turn
from .timing import Checker, Replay, Work
from .workload import Batch


@dataclass
class Entry:
    """An implementation in one configuration. Each of `calls` fills the output of a batch."""

    name: str
    calls: Sequence[Work]
    batches: Sequence[Batch]
    checker: Checker
    variant: str = ""
    in_graph: bool = True  # on a GPU
    us: float | None = None
    error: float | None = None
    fault: str | None = None


def time_entries(entries: Sequence[Entry], least_bytes: float, cpu_seconds: float) -> None:
    """Gives each its error and its time, or else its fault. `cpu_seconds` are for each."""
    if entries[0].batches[0].x.device.type == "cuda":
        for entry in entries:
            _attempt(entry, partial(_time_on_gpu, entry, least_bytes))
        return
    for entry in entries:
        _attempt(entry, partial(_check_on_cpu, entry))
    right = {str(n): entry for n, entry in enumerate(entries) if not entry.fault}
    times = rotation.time_in_turns({key: each.calls for key, each in right.items()}, cpu_seconds)
    for key, entry in right.items():
        entry.us = times[key]


def _attempt(entry: Entry, step: Work) -> None:
    try:
        step()
    except Exception as error:  # others' code may fail in any way
        entry.fault = f"{error!r:.300}"


def _check_on_cpu(entry: Entry) -> None:
    """On the last copy, so that timing starts with one that is not in the cache."""
    entry.checker.poison()
    rotation.wait_until_idle()
    for call, batch in zip(entry.calls, entry.batches, strict=True):
        if batch.copy == entry.batches[-1].copy:
            call()
    entry.error, entry.fault = entry.checker.check()


def _time_on_gpu(entry: Entry, least_bytes: float) -> None:
    if entry.in_graph:
        whole, adds = block_replays(entry.calls, entry.batches, least_bytes)
        us, entry.error, entry.fault = whole.checked(entry.checker)
        us -= adds.us()
    else:
        replay = Replay(entry.calls, torch.device("cuda"), partial(in_turn, *entry.calls))
        us, entry.error, entry.fault = replay.checked(entry.checker)
    entry.us = None if entry.fault else us
