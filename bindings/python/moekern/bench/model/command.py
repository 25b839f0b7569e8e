"""A run on a real model, from the options to the printed table."""

import importlib.util
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath

import torch

from ..._errors import Error, Status
from ..._library import version
from .. import rotation, torch_cpu
from ..contest import Entry, time_entries
from ..residual import CACHED_REPLAY
from ..results import CellResult, Results
from ..runner import CommandSetup, LoadPeers, Peers, Setup, check_room
from . import table, work
from .block import Block, Routed, arrays
from .exact import Written
from .expert_peers import ExpertPeer
from .source import Found, Source

_TOKENS = {"cpu": (1, 16, 256), "cuda": (1, 8, 64, 512, 4096)}
_CPU_SECONDS = 0.3  # for each entry
# A peer's configurations for some batches. Each is set up by a call, which may fail.
Entrant = Callable[[Routed], Iterator[Callable[[], Entry]]]


class Run:
    """Its steps are the constructor, `enter_peers`, and `measure` for each count of tokens."""

    def __init__(self, setup: Setup, source: Source, found: Found, tokens: Sequence[int]) -> None:
        self._source, self._found, self._on_gpu = source, found, setup.device.type == "cuda"
        working_set = rotation.working_set_bytes()
        if self._on_gpu:
            cache = torch.cuda.get_device_properties(setup.device).L2_cache_size
            working_set = CACHED_REPLAY * cache
        self._ceilings = setup.measure_ceilings() or rotation.measure_ceilings(working_set)
        self._block = block = Block(source, found.layer, tokens, working_set)
        self._layers = {table.OURS: block.layers}
        first = block.stored.routed[0].down[0]
        if first.is_blocks and first.encoding != "mxfp8" and not self._on_gpu:
            self._layers[table.INT8] = block.more_layers(block.copies, "int8")
        self._peers: dict[str, Entrant] = {}
        self.results = Results(setup.context.info.name, [self._method()], self._ceilings)

    def _method(self) -> str:
        copies = self._block.copies
        text = "Tokens are random, and go through the model's router. "
        text += f"Calls take turns with {copies} copies of the weights, " * (copies > 1)
        if not self._block.fills_cache:
            return f"{text}{'but' if copies > 1 else 'Here'} some weights may stay in the cache."
        return f"{text}{'so that the' if copies > 1 else 'The'} experts come from memory."

    def enter_peers(self, peers: Peers) -> None:
        results = self.results
        results.peers_not_run |= peers.missing
        with self._attempt("transformers"):
            if self._source.config_path is None:
                raise LookupError("its block needs a config.json, and a GGUF file has none")
            if not importlib.util.find_spec("transformers"):
                raise LookupError("it is not installed")
            from .own_block import OwnBlock

            own = OwnBlock(self._block, self._found, self._source.config_path)
            self._peers["transformers"] = own.entries
            dtype = str(self._block.dtype).removeprefix("torch.")
            results.notes.append(f"Peer transformers, in {dtype}: {own.description}.")
        for name, peer in peers.loaded.items():
            with self._attempt(name):
                other = ExpertPeer(self._block, name, peer, converts=name == "torch")
                self._peers[other.name] = other.entries
                results.notes.append(f"Peer {name}: {other.description}.")

    @contextmanager
    def _attempt(self, peer: str, cell: CellResult | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # others' code may fail in any way
            is_plain = type(error) in (LookupError, ArithmeticError, Error, ModuleNotFoundError)
            reason = str(error) if is_plain else f"{error!r:.300}"
            if cell:
                cell.peer_failures.append(f"{peer}: {reason}")
            else:
                self.results.peers_not_run[peer] = reason

    def _our_entries(self, routed: Routed) -> list[Entry]:
        block, entries = self._block, []
        exact, batches = block.exact(routed), routed.turns(block.copies)
        for name, layers in self._layers.items():
            precision = "int8" if name == table.INT8 else block.precision
            checker = Written(routed.batches, exact, precision)
            entries.append(Entry(name, block.calls(layers, batches), batches, checker))
        if self._on_gpu and "transformers" in self._peers:
            entries.append(replace(entries[0], name=table.EAGER, in_graph=False))
        return entries

    def measure(self, tokens: int) -> list[CellResult]:
        """A cell for each way to run our layer. The first has the peers."""
        block, routed = self._block, self._block.routed(tokens)
        active, least_bytes, flops = block.mean_work(routed)
        cell = CellResult(
            PurePath(self._source.name).name or self._found.family,
            *("router", tokens, active, least_bytes, round(sum(flops.values()))),
        )
        ours, theirs = self._our_entries(routed), []
        cells = [cell]
        for entry in ours[1:]:
            name = entry.name.replace(table.OURS, cell.shape)
            cells.append(CellResult(name, cell.load, tokens, active, least_bytes, cell.flops))
        cell.floor_us = self._ceilings.floor_us(least_bytes, flops)
        cell.plan = block.layers[0].plan(routed.batches[0].x, **arrays(routed.batches[0]))
        for name, entrant in self._peers.items():
            with self._attempt(name, cell):
                for set_up in entrant(routed):
                    with self._attempt(name, cell):
                        theirs.append(set_up())
        time_entries(ours + theirs, least_bytes, _CPU_SECONDS)
        for each, entry in zip(cells, ours, strict=True):
            each.us, each.error = entry.us, entry.error
            each.failures += [entry.fault] if entry.fault else []
        for entry in theirs:
            if entry.us is None:
                parts = entry.name, entry.variant, entry.fault
                cell.peer_failures.append(": ".join(filter(None, parts)))
            else:
                cell.add_peer(entry.name, entry.variant, entry.us)
        self.results.cells += cells
        return cells


def measure(
    arguments: Namespace,
    tokens: Sequence[int],
    load_peers: LoadPeers | None,
    progress: Callable[[str], None],
) -> Results:
    def say(*paragraphs: str) -> None:
        progress("")
        for each in paragraphs:
            print(textwrap.fill(each, table.WIDTH, subsequent_indent="  "), flush=True)

    setup = CommandSetup(arguments)
    device, info = setup.device.type, setup.context.info
    tokens = list(dict.fromkeys(tokens or _TOKENS[device]))
    if load_peers:
        peers = load_peers(device)
    else:
        peers = Peers({"torch": torch_cpu.load("torch")} if device == "cpu" else {})
    progress(f"Reading the headers of {arguments.model}")
    source = Source(arguments, setup.context)
    found = source.find()
    size = work.Costs(found.block, torch.bfloat16).bytes
    check_room("this block", size, setup.device)
    workers = f"{info.workers} SMs" if device == "cuda" else f"threads: {info.workers}"
    release = ".".join(map(str, version()))
    notes = [
        f"{source.name}, layer {found.layer} ({found.family}): {work.describe(found.block)}; "
        f"{size / 1e6:.1f} MB.",
        f"moekern {release}, {info.kernels} kernels, {workers}.",
    ]
    say(notes[0], f"{info.name}; {notes[1]}")
    try:
        progress("Loading the layer, and measuring the ceilings")
        run = Run(setup, source, found, tokens)
        progress("Setting the peers up")
        run.enter_peers(peers)
        results = run.results
        say(*results.notes, str(results.ceilings))
        results.notes[:0] = notes
        print(f"\n{table.TITLES}")
        for number, count in enumerate(tokens, 1):
            progress(f"[{number}/{len(tokens)}] at {count} tokens")
            cells = run.measure(count)
            progress("")
            print(*table.lines(cells), sep="\n", flush=True)
            if arguments.json:
                results.save(arguments.json)
    except torch.OutOfMemoryError as reason:
        raise Error(str(reason), Status.OUT_OF_MEMORY) from reason
    print()
    say(*table.closing(results, device))
    return results
