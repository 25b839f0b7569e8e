"""Checks and times cells: moekern's layer, its stages, then the peers."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

import moekern

from .grid import Cell
from .library import Library
from .reference import Reference
from .results import CellResult, Results
from .timing import Replay, host_us_per_call, timing_device
from .workload import Batch, Call, make_batches, make_weights

# A peer's check only shows that it did the same work; some round more often than moekern does.
_PEER_SLACK = 2.0
_SMALL_BATCH = 512
_PEER_FORMATS = ("f32", "bf16", "fp8")


@dataclass(frozen=True)
class Peer:
    description: str
    # The layer for these weights and batches, or None if the peer does not cover them.
    prepare: Callable[[Library, Sequence[Batch]], Call | None]


# For a type of device: the peers by name, and notes on them for people.
LoadPeers = Callable[[str], tuple[dict[str, Peer], list[str]]]


class Runner:
    def __init__(
        self,
        *,
        device: str | None,
        threads: int,
        max_sms: int,
        pdl: bool,
        portable: bool,
        load_peers: LoadPeers,
        stages: bool,
        loads: Sequence[float],
    ) -> None:
        self.device = timing_device(device)
        self._stages = stages
        self._loads = loads
        self._peers, peer_notes = load_peers(self.device.type)
        self._context = moekern.Context(self.device, threads, pdl, max_sms, portable)
        info = self._context.info
        note = f"moekern {'.'.join(map(str, moekern.version()))}, {info.kernels} kernels"
        ceilings = None
        if self.device.type == "cuda":
            from .ceilings import measure_ceilings  # needs Triton, which comes with CUDA torch

            ceilings = measure_ceilings(self.device)
            note += f", {info.workers} SMs, PDL {'on' if pdl else 'off'}. "
            note += "Host time is that of the C call, made through ctypes."
        else:
            torch.set_num_threads(info.workers)
            note += f", threads: {info.workers}, for torch too."
        self.results = Results(info.name, [note, *peer_notes], ceilings)

    def check_room(self, cells: Sequence[Cell]) -> None:
        """The CPU's allocator grants more than there is, and the process is then killed."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
        for cell in cells:
            least = cell.shape.least_bytes(cell.calls * cell.tokens, cell.shape.experts)
            if least > memory:
                raise ValueError(
                    f"{cell.shape.name} at {cell.tokens} tokens needs over {least / 1e9:.1f} GB; "
                    f"{self.results.device} has {memory / 1e9:.1f}"
                )

    def run(self, cells: Sequence[Cell]) -> Iterator[CellResult]:
        """Adds each cell to `results`, and yields it."""
        for shape, same_shape in groupby(cells, lambda cell: cell.shape):
            library = Library(make_weights(shape, self.device), self._context)
            for index, cell in enumerate(same_shape):
                # A capture cannot reclaim the memory of earlier graphs, but freeing it is slow.
                if index == 0 or cell.tokens > _SMALL_BATCH:
                    torch.cuda.empty_cache()
                self.results.cells.append(self._measure(cell, library))
                yield self.results.cells[-1]

    def _measure(self, cell: Cell, library: Library) -> CellResult:
        batches = make_batches(cell, self._loads, self.device)
        reference = Reference(library.weights, batches)
        result = CellResult(
            cell.shape.name,
            cell.load,
            cell.tokens,
            reference.active_experts,
            cell.shape.least_bytes(cell.tokens, reference.active_experts),
            cell.shape.flops(cell.tokens),
        )
        try:
            self._time_layer(result, library, batches, reference)
            if self._stages:
                self._time_stages(result, library, batches, reference)
        except moekern.Error as error:
            result.failures.append(str(error))
        for name in self._peers if cell.shape.format in _PEER_FORMATS else ():
            try:
                self._time_peer(name, result, library, batches, reference)
            except Exception as error:  # others' code may fail in any way
                traceback.print_exc(limit=-3)
                result.peer_failures.append(f"{name}: {error!r:.300}")
        return result

    def _time_layer(
        self, result: CellResult, library: Library, batches: Sequence[Batch], reference: Reference
    ) -> None:
        call, result.workspace_bytes = library.layer(result.tokens)
        if ceilings := self.results.ceilings:
            flops = {library.weights.shape.form.precision: result.flops}
            result.floor_us = ceilings.floor_us(result.least_bytes, flops)
        calls = [partial(call, batch) for batch in batches]
        replay = Replay(calls, self.device)
        reference.poison()
        seconds = replay.once()
        result.error, fault = reference.check()
        result.us = replay.us_per_call(seconds)
        # A race may show only in one of the many replays that were timed.
        if fault := fault or reference.check()[1]:
            result.failures.append(fault)
        if self.device.type == "cuda":
            result.host_us = host_us_per_call(library.without_binding(call, batches[0]))

    def _time_stages(
        self, result: CellResult, library: Library, batches: Sequence[Batch], reference: Reference
    ) -> None:
        stages = library.run_stages(batches)
        if fault := reference.check()[1]:
            result.failures.append(f"stages: {fault}")
        for name, calls in stages.items():
            replay = Replay(calls, self.device)
            result.stages_us[name] = replay.us_per_call(replay.once())

    def _time_peer(
        self,
        name: str,
        result: CellResult,
        library: Library,
        batches: Sequence[Batch],
        reference: Reference,
    ) -> None:
        call = self._peers[name].prepare(library, batches)
        if call is None:
            return
        replay = Replay([partial(call, batch) for batch in batches], self.device)
        reference.poison()
        seconds = replay.once()
        if fault := reference.check(_PEER_SLACK)[1]:
            result.peer_failures.append(f"{name}: {fault}")
        else:
            result.peers_us[name] = replay.us_per_call(seconds)
