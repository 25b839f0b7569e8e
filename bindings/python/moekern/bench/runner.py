"""Checks and times cells: moekern's layer, its stages, then the peers."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

import moekern

from .grid import Cell, Shape
from .library import Library
from .reference import Reference
from .results import Ceilings, CellResult, Results
from .timing import Replay, host_us_per_call, timing_device
from .workload import Batch, Call, make_batches, make_weights

# A peer's check only shows that it did the same work; some round more often than moekern does.
PEER_SLACK = 2.0
_SMALL_BATCH = 512


# A peer's configurations by name. Each sets the layer up, and the fastest right one counts.
Variants = Mapping[str, Callable[[], Call]]


@dataclass(frozen=True)
class Peer:
    description: str
    # The layer for these weights and batches, or None if the peer does not cover them.
    prepare: Callable[[Library, Sequence[Batch]], Call | Variants | None]
    # `prepare` is asked only about these.
    formats: Sequence[str] = ("f32", "bf16", "fp8")
    activations: Sequence[str] = ("swiglu",)
    biases: bool = False
    precision: str = ""  # of its activations, if they are coarser than the format's

    def covers(self, shape: Shape) -> bool:
        known = shape.format in self.formats and shape.activation in self.activations
        return known and (self.biases or not shape.biases)


@dataclass(frozen=True)
class Peers:
    """Those that were asked for, by name."""

    loaded: dict[str, Peer] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why each could not be loaded
    notes: list[str] = field(default_factory=list)  # for people

    def not_run(self, cells: Sequence[CellResult]) -> dict[str, str]:
        """The reason for each that has no time in any of the cells."""
        reasons = dict(self.missing)
        failures = [failure for cell in cells for failure in cell.peer_failures]
        for name, peer in self.loaded.items():
            if any(name in cell.peers_us for cell in cells):
                continue
            if own := [failure for failure in failures if failure.startswith(f"{name}: ")]:
                reasons[name] = f"it failed: {own[0].removeprefix(f'{name}: ')}"
            else:
                formats = ", ".join(peer.formats)
                reasons[name] = f"it covers none of these layers (its formats: {formats})"
        return reasons


LoadPeers = Callable[[str], Peers]  # for a type of device


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10


def check_room(what: str, size: float, device: torch.device) -> None:
    """The CPU's allocator grants more than there is, and the process is then killed."""
    if size > (free := free_bytes(device)):
        found = f"{what} needs {size / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} free"
        raise moekern.Error(found, moekern.Status.OUT_OF_MEMORY)


class Setup:
    """The device and the kernels that --device and --kernels ask for."""

    def __init__(self, arguments: Namespace, **options: Any) -> None:
        self.device = timing_device(arguments.device)
        self.new_context = partial(moekern.Context, self.device, kernels=arguments.kernels)
        self.context = self.new_context(**options)

    def measure_ceilings(self) -> Ceilings | None:
        if self.device.type != "cuda":
            return None
        from .ceilings import measure_ceilings  # needs Triton, which comes with CUDA torch

        return measure_ceilings(self.device)


class CommandSetup(Setup):
    """With the further options of `moekern bench`. On the CPU, torch gets as many threads."""

    def __init__(self, arguments: Namespace) -> None:
        pdl = not arguments.no_pdl
        super().__init__(arguments, threads=arguments.threads, pdl=pdl, max_sms=arguments.max_sms)
        if self.device.type != "cuda":
            torch.set_num_threads(self.context.info.workers)


class Trial:
    """One cell of the plain layer. Each method checks and times something, and adds to `result`."""

    def __init__(self, library: Library, batches: Sequence[Batch], load: str = "uniform") -> None:
        self._library, self._batches, self._device = library, batches, batches[0].x.device
        self._reference = Reference(library.weights, batches)
        shape, tokens = library.weights.shape, len(batches[0].x)
        active = self._reference.active_experts
        least_bytes, self._flops = shape.least_work(tokens, active)
        self.result = CellResult(shape.name, load, tokens, active, least_bytes, shape.flops(tokens))

    def _replay(self, call: Call) -> Replay:
        return Replay([partial(call, batch) for batch in self._batches], self._device)

    def time_layer(self, ceilings: Ceilings | None, host: bool = False) -> None:
        result = self.result
        call, result.workspace_bytes = self._library.layer(result.tokens)
        result.plan = self._library.plan(self._batches[0])
        if ceilings:
            result.floor_us = ceilings.floor_us(result.least_bytes, self._flops)
        result.us, result.error, fault = self._replay(call).checked(self._reference)
        if fault:
            result.failures.append(fault)
        if host:
            result.host_us = host_us_per_call(self._library.without_binding(call, self._batches[0]))
            result.python_us = host_us_per_call(partial(self._library.eagerly, self._batches[0]))

    def time_sustained(self) -> None:
        call, _ = self._library.layer(self.result.tokens)
        self.result.sustained_us = self._replay(call).sustained_us()

    def time_stages(self) -> None:
        stages = self._library.run_stages(self._batches)
        if fault := self._reference.check()[1]:
            self.result.failures.append(f"stages: {fault}")
        for name, calls in stages.items():
            self.result.stages_us[name] = Replay(calls, self._device).us()

    def time_peers(self, peers: Peers) -> None:
        for name, peer in peers.loaded.items():
            if not peer.covers(self._library.weights.shape):
                continue
            with self._peer_attempt(name):
                prepared = peer.prepare(self._library, self._batches)
                if callable(prepared):
                    self._time_peer(name, "", prepared, peer.precision)
                    continue
                for variant, set_up in (prepared or {}).items():
                    with self._peer_attempt(name, variant):
                        self._time_peer(name, variant, set_up(), peer.precision)

    @contextmanager
    def _peer_attempt(self, *names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # others' code may fail in any way
            traceback.print_exc(limit=-3)
            self._peer_failed(*names, f"{error!r:.300}")

    def _peer_failed(self, *parts: str) -> None:
        self.result.peer_failures.append(": ".join(filter(None, parts)))

    def _time_peer(self, name: str, variant: str, call: Call, precision: str) -> None:
        replay = self._replay(call)
        self._reference.poison()
        seconds = replay.once()
        if fault := self._reference.check(PEER_SLACK, precision)[1]:
            self._peer_failed(name, variant, fault)
        else:
            self.result.add_peer(name, variant, replay.us(seconds))


class Runner(CommandSetup):
    """Measures any list of cells, as the options of `moekern bench` ask."""

    def __init__(
        self, arguments: Namespace, load_peers: LoadPeers | None, loads: Sequence[float]
    ) -> None:
        super().__init__(arguments)
        self._stages, self._sustained, self._loads = arguments.stages, arguments.sustained, loads
        self._peers = load_peers(self.device.type) if load_peers else Peers()
        info = self.context.info
        note = f"moekern {'.'.join(map(str, moekern.version()))}, {info.kernels} kernels"
        if self.device.type == "cuda":
            note += f", {info.workers} SMs, PDL {'off' if arguments.no_pdl else 'on'}. "
            note += "Host times are of the bare C call, and of a whole eager call from Python."
        else:
            note += f", threads: {info.workers}, for torch too."
        self.results = Results(info.name, [note, *self._peers.notes], self.measure_ceilings())

    def run(self, cells: Sequence[Cell]) -> Iterator[CellResult]:
        """Adds each cell to `results`, and yields it."""
        for shape, same_shape in groupby(cells, lambda cell: cell.shape):
            library = Library(make_weights(shape, self.device), self.context)
            for index, cell in enumerate(same_shape):
                # A capture cannot reclaim the memory of earlier graphs, but freeing it is slow.
                if index == 0 or cell.tokens > _SMALL_BATCH:
                    torch.cuda.empty_cache()
                self.results.cells.append(self._measure(cell, library))
                self.results.peers_not_run = self._peers.not_run(self.results.cells)
                yield self.results.cells[-1]

    def _measure(self, cell: Cell, library: Library) -> CellResult:
        trial = Trial(library, make_batches(cell, self._loads, self.device), cell.load)
        try:
            trial.time_layer(self.results.ceilings, host=self.device.type == "cuda")
            if self._stages:
                trial.time_stages()
        except moekern.Error as error:
            trial.result.failures.append(str(error))
        trial.time_peers(self._peers)
        if self._sustained and trial.result.passed_us:  # last, since it heats the device
            trial.time_sustained()
        return trial.result
