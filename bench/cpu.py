"""Times GGUF weights beside ggml, and bf16 beside torch, on the CPU: `python -m bench.cpu`."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import geometric_mean

import moekern
import torch
from moekern.bench import rotation
from moekern.bench.contest import Entry, time_entries
from moekern.bench.grid import GGUF_FORMATS, SHAPES, Shape
from moekern.bench.library import Library, bare_call, make_bank
from moekern.bench.reference import Expected, route
from moekern.bench.report import ratio
from moekern.bench.runner import PEER_SLACK, Peers
from moekern.bench.table import Figures, Options, Table
from moekern.bench.timing import Work
from moekern.bench.workload import Batch, Weights, make_weights

from .peers import ROTATING_MODULES, load_peers

MODELS = {name: SHAPES[name] for name in ("granite-1b", "qwen3-30b")}
FORMATS = ("bf16", "q4_k_m", "q4_0", "q8_0", "gguf-mxfp4")
_CHECKED_ROWS = 2
# Multiples of bf16's error bounds. Ours has some slack too, since so few rows scatter more.
_SLACK, _INT8_SLACK = 1.2, 7.0


@dataclass
class Figure:
    us: float
    error: float
    variant: str = ""


@dataclass
class Row:
    model: str
    format: str
    tokens: int
    weight_bytes: float  # that a call reads
    figures: dict[str, Figure] = field(default_factory=dict)  # "default", "int8" and "peer"

    def us(self, name: str) -> float | None:
        return self.figures[name].us if name in self.figures else None


def make_layer_weights(shape: Shape, form: str) -> Weights:
    if form != "bf16":
        return make_weights(replace(shape, format=form), torch.device("cpu"))
    # Drawing takes long, so the later experts are the first few with their rows shifted.
    few = make_weights(replace(shape, experts=min(shape.experts, 4)), torch.device("cpu"))
    matrices = []
    for matrix in (few.gate_up, few.down):
        values = matrix.values.new_empty(shape.experts, *matrix.values.shape[1:])
        for expert, each in enumerate(values):
            each.copy_(matrix.values[expert % len(matrix.values)].roll(expert, 0))
        matrices.append(replace(matrix, values=values, stored={"values": values}))
    return Weights(shape, matrices[0], matrices[1], None)


class Contest:
    """One model in one format: our layers on every copy of its weights, and the peers."""

    def __init__(self, options: Options, table: Table, peers: Peers, model: str, form: str) -> None:
        self._options, self._table, self._model = options, table, model
        weights, context = make_layer_weights(MODELS[model], form), options.context
        copies = rotation.make_copies(weights, options.arguments.working_set << 20)
        self._library = Library(weights, context, copies)
        self._kept: list[Work] = []  # what the bare calls point to
        self._peers = {n: peer for n, peer in peers.loaded.items() if peer.covers(weights.shape)}
        input_dtypes = {"default": None} | ({} if form == "bf16" else {"int8": "int8"})
        self._layers = {
            name: [
                moekern.Layer(make_bank(each, context, input_dtype=dtype), context=context)
                for each in self._library.copies
            ]
            for name, dtype in input_dtypes.items()
        }

    def _our_calls(self, layers: list[moekern.Layer], batches: Sequence[Batch]) -> list[Work]:
        weights, context = self._library.weights, self._options.context
        size = layers[0].scratch_size(len(batches[0].x), weights.shape.top_k)
        workspace, calls = moekern.Workspace(size, context), []
        for batch in batches:
            layer, routes = layers[batch.copy], route(weights, batch.logits)
            ids, factors = routes.ids.int(), routes.weights
            work = partial(
                layer, batch.x, ids=ids, weights=factors, out=batch.out, workspace=workspace
            )
            self._kept.append(work)
            calls.append(bare_call(layer, work))
        layer.plan(batch.x, ids=ids, weights=factors)  # a refusal has its message here
        return calls

    @contextmanager
    def _peer_attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # others' code may fail in any way
            print(f"Peer skipped: {name}: {error!r:.300}", flush=True)

    def measure(self, tokens: int) -> Row:
        library, shape = self._library, self._library.weights.shape
        distinct = rotation.disjoint_batches(shape, tokens)
        batches = [replace(b, copy=copy) for copy in range(len(library.copies)) for b in distinct]
        routes = route(library.weights, torch.cat([batch.logits for batch in distinct]))
        expected = Expected([library.weights], distinct, routes, _CHECKED_ROWS)
        ((active, _),) = routes.use([shape.experts], len(distinct))
        self._kept.clear()
        entries: list[Entry] = []

        def enter(name: str, calls: list[Work], slack: float) -> None:
            entries.append(Entry(name, calls, batches, expected.loosened(slack)))

        for name, layers in self._layers.items():
            with self._table.attempt(name):
                slack = _INT8_SLACK if name == "int8" else _SLACK
                enter(name, self._our_calls(layers, batches), slack)
        for name, peer in self._peers.items():
            with self._peer_attempt(name):
                prepared = peer.prepare(library, batches)
                assert not callable(prepared)
                for variant, set_up in (prepared or {}).items():
                    with self._peer_attempt(f"{name} {variant}"):
                        call = set_up()
                        slack = _INT8_SLACK if peer.precision == "int8" else PEER_SLACK
                        enter(f"{name} {variant}", [partial(call, b) for b in batches], slack)

        row = Row(self._model, shape.format, tokens, active * shape.expert_bytes)
        if entries:
            time_entries(entries, row.weight_bytes, self._options.arguments.seconds)
        for entry in sorted(entries, key=lambda each: each.us or 0):
            is_ours = entry.name in self._layers
            if entry.us is None:
                with (self._table.attempt if is_ours else self._peer_attempt)(entry.name):
                    raise ArithmeticError(entry.fault)
            else:
                figure = Figure(entry.us, entry.error or 0.0, entry.name)
                row.figures.setdefault(entry.name if is_ours else "peer", figure)
        return row


def _figures(row: Row, bf16_us: float | None, gb_per_s: float) -> Figures:
    for name in ("default", "int8", "peer"):
        yield (us := row.us(name)) and f"{us:.0f}"
    yield row.figures["peer"].variant if "peer" in row.figures else None
    yield from (ratio(row.us("peer"), row.us(name)) for name in ("default", "int8"))
    yield ratio(bf16_us, row.us("default"))
    for name in ("default", "int8", "peer"):
        yield 100 * row.figures[name].error if name in row.figures else None
    for name in ("default", "int8", "peer"):
        share = ratio(row.weight_bytes / 1e3 / gb_per_s, row.us(name))
        yield f"{100 * share:.0f}" if share and row.tokens == 1 else None
    yield f"{gb_per_s:.1f}" if row.tokens == 1 else None


def _bf16_us(rows: Sequence[Row], row: Row) -> float | None:
    """Our time in bf16, for a row in another format."""
    key = row.model, row.tokens, "bf16"
    found = [r for r in rows if (r.model, r.tokens, r.format) == key and r is not row]
    return found[0].us("default") if found else None


def print_means(rows: Sequence[Row]) -> None:
    gguf = [row for row in rows if row.format != "bf16"]
    bf16 = [row for row in rows if row.format == "bf16"]
    speed_ups = {
        "8-bit activations over ggml": [(ratio(r.us("peer"), r.us("int8")), r) for r in gguf],
        "default over ggml": [(ratio(r.us("peer"), r.us("default")), r) for r in gguf],
        "default over our bf16": [(ratio(_bf16_us(rows, r), r.us("default")), r) for r in gguf],
        "bf16 over torch": [(ratio(r.us("peer"), r.us("default")), r) for r in bf16],
    }
    if not any(value for values in speed_ups.values() for value, _ in values):
        return
    print("\nSpeed-ups as geometric means, by tokens:")
    tokens = sorted({row.tokens for row in rows})
    table = Table([("", 28), *((str(title), 6) for title in (*tokens, "all")), ("worst cell", 36)])
    for title, values in speed_ups.items():
        if known := [(value, row) for value, row in values if value]:
            bands = [[value for value, row in known if row.tokens == count] for count in tokens]
            bands.append([value for value, _ in known])
            worst, row = min(known, key=lambda each: each[0])
            place = f"{worst:.2f} ({row.model} {row.format} at {row.tokens})"
            table.row([title, *(geometric_mean(band) if band else None for band in bands), place])


def _add_options(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, ["bf16", *GGUF_FORMATS]
    add(
        "--formats", nargs="+", choices=names, default=FORMATS, help=f"default: {' '.join(FORMATS)}"
    )
    add("--threads", type=int, default=0, help="for the peers too; default: all")
    add("--peers", metavar="LIST", help=f"none, or of {', '.join(ROTATING_MODULES)}; default: all")
    add("--seconds", type=float, default=0.3, help="of timing for each figure; default: 0.3")
    add(
        "--working-set",
        type=int,
        default=rotation.working_set_bytes() >> 20,
        metavar="MIB",
        help="that copies of the weights fill; default: three times the cache, here %(default)s",
    )
    parser.set_defaults(device="cpu")


def main(argv: Sequence[str] | None = None) -> int:
    description = "Checks and times GGUF weights beside ggml, and bf16 beside torch, on the CPU."
    options = Options(argv, description, MODELS, "1,16,256", add_more=_add_options)
    arguments, threads = options.arguments, options.context.info.workers
    if options.device.type != "cpu":
        options.refuse(f"--device is {arguments.device}; it must be cpu")
    if arguments.working_set < 1:
        options.refuse(f"--working-set is {arguments.working_set}; it must be at least 1")
    torch.set_num_threads(threads)
    try:
        peers = load_peers("cpu", arguments.peers, ROTATING_MODULES)
    except ValueError as error:
        options.refuse(str(error))
    # A shared machine's rate varies, and one low reading would flatter every row.
    read_rate = partial(rotation.read_gb_per_s, arguments.working_set << 20)
    rates = [read_rate()]
    print(
        *peers.notes,
        f"Threads: {threads}. The working set is {arguments.working_set} MiB.",
        "int8 is ours with 8-bit activations. Speed-ups (x) are the other's time over ours.",
        "Errors are in %. Reads are of one token's weights, in % of torch's best GB/s so far.\n",
        sep="\n",
    )
    columns = [("model", 10), ("format", 10), ("tokens", 6)]
    columns += [("default", 8), ("int8", 8), ("peer", 8), ("peer's best", 12)]
    titles = "x peer,int8 x,x bf16,error,int8,peer,reads,int8,peer,GB/s"
    table = Table([*columns, *((title, 6) for title in titles.split(","))])
    rows: list[Row] = []

    def set_up(model: str, form: str) -> Callable[[int], Figures]:
        contest = Contest(options, table, peers, model, form)

        def figures(tokens: int) -> Figures:
            rows.append(row := contest.measure(tokens))
            if tokens == 1:
                rates.append(read_rate())
            return _figures(row, _bf16_us(rows, row), max(rates))

        return figures

    for model in options.names:
        for form in sorted(options.formats, key=lambda name: name != "bf16"):
            table.sweep([model, form], options.tokens, partial(set_up, model, form))
    print_means(rows)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
