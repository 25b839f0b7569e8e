"""Ranks in one process: streams that each have a share of one GPU, or threads on the CPU."""

import gc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import moekern
import torch
from moekern.bench.grid import Shape
from moekern.bench.table import Options
from moekern.bench.timing import Replay, Work, capture

# On a GPU a rank that waits this long has met a fault, and the other cells should still run.
_TIMEOUT_SECONDS = {"cuda": 1.0, "cpu": 60.0}


class Team:
    def __init__(self, options: Options, size: int) -> None:
        self.device, self.ranks = options.device, range(size)
        share = max(options.context.info.workers // size, 1)
        self._on_gpu = self.device.type == "cuda"
        limit: dict[str, Any] = {"max_sms" if self._on_gpu else "threads": share}
        self.contexts = [options.new_context(**limit) for _ in self.ranks]
        self._streams = [
            torch.cuda.Stream()  # type: ignore[no-untyped-call]
            for _ in self.ranks
            if self._on_gpu
        ]

    def exchanges(self, shape: Shape, capacity: int) -> list[moekern.Exchange]:
        """Connected, and with the payload that the shape's experts read."""
        size = len(self.ranks)
        transports = moekern.thread_transports(size)
        exchanges = [
            moekern.Exchange(
                rank,
                size,
                shape.experts,
                shape.top_k,
                shape.hidden,
                capacity,
                context=self.contexts[rank],
                transport="peer_memory" if self._on_gpu else transports[rank],
                payload="float8_e4m3fn" if shape.form.precision == "fp8" else None,
                timeout=_TIMEOUT_SECONDS[self.device.type],
            )
            for rank in self.ranks
        ]
        moekern.connect(exchanges)
        return exchanges

    def record(self, calls: Sequence[Sequence[Work]]) -> Replay:
        """A replay of each rank's `calls` side by side, from the first start to the last end."""
        if not self._on_gpu:
            return Replay(calls[0], self.device, lambda: self._on_threads(calls))
        graphs = []
        for stream, own in zip(self._streams, calls, strict=True):
            with torch.cuda.stream(stream):
                graphs.append(capture(own))
        return Replay(calls[0], self.device, lambda: self._on_streams(graphs))

    def _on_threads(self, calls: Sequence[Sequence[Work]]) -> None:
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(lambda own: [call() for call in own], calls))

    def _on_streams(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> None:
        current = torch.cuda.current_stream()
        gc.disable()  # dropping a handle would wait for a rank whose peer is not yet launched
        try:
            for stream, graph in zip(self._streams, graphs, strict=True):
                stream.wait_stream(current)
                with torch.cuda.stream(stream):
                    graph.replay()
        finally:
            gc.enable()
        for stream in self._streams:
            current.wait_stream(stream)
