"""Times whole MoE blocks as servers hold them: `python -m bench.blocks`.

A block runs from x to y: its own router, the routed experts and the shared one. torch adds the
residual after each call, so that no call overlaps the last, and those adds' time is taken off.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import moekern
import torch
from moekern.bench.grid import SHAPES, Cell, Shape
from moekern.bench.reference import Expected, Routes
from moekern.bench.report import ratio
from moekern.bench.residual import block_replays
from moekern.bench.results import Ceilings, CellResult, Results
from moekern.bench.table import Figures, Options, Table
from moekern.bench.timing import timing_device
from moekern.bench.workload import Batch

from .models import (
    GPU_FORMATS,
    MODEL_TYPES,
    WIDTH_MULTIPLE,
    Model,
    ModelLayers,
    ModelWeights,
    family_model,
)

_V3 = Model("dsv3-tp8", SHAPES["dsv3-tp8"], "sigmoid", selection_bias=True, shared_width=256)
_V3_RANK = replace(_V3.routed, width=2048, experts=32)
_KIMI = Shape("", 7168, 256, 384, 8, "int4")
_V4 = Shape("", 4096, 512, 256, 6, "mxfp4")
BLOCKS = {
    model.name: model
    for model in (
        _V3,
        replace(_V3, name="dsv3-ep8", routed=_V3_RANK, shared_width=0, ranks=8),
        Model("kimi-k2-tp8", _KIMI, shared_width=256, shared_format="bf16"),
        Model("dsv4-flash-tp4", _V4, shared_width=512, shared_format="fp8"),
        Model("gpt-oss-120b", Shape("", 2880, 2880, 128, 4, "mxfp4")),
        Model("qwen3.5-35b", Shape("", 2048, 512, 256, 8, "fp8"), shared_width=512),
    )
}

_CHECKED_ROWS = 32
# The error of a few rows scatters more than that of the batches for which the bounds hold.
_SLACK = 1.2
_SIZES = ("hidden", "width", "experts", "top_k", "shared_width")


class Block(ModelLayers):
    """A model's seeded block in a context. `weights` may be those of another context's block."""

    def __init__(
        self, model: Model, context: moekern.Context, weights: ModelWeights | None = None
    ) -> None:
        device = timing_device(context.info.backend)
        calls = Cell(model.routed, "uniform", 1).calls
        super().__init__(weights or ModelWeights(model, calls, device), context)


class Run:
    """A block at one count of tokens. Each of `calls` fills the output of one of `batches`.

    With `like`, a run on the same weights, it has that one's batches.
    """

    def __init__(self, block: Block, tokens: int, like: "Run | None" = None) -> None:
        self.tokens, self._weights = tokens, block.weights
        self.batches: list[Batch] = like.batches if like else block.weights.make_batches(tokens)
        self.calls, self.plan = block.calls(self.batches)
        self._routes: Routes = like._routes if like else block.weights.routes(self.batches)
        self._work = block.weights.least_work(self._routes, tokens, router=True)

    def floor_us(self, ceilings: Ceilings) -> float:
        return ceilings.floor_us(*self._work)

    def us(self) -> float:
        """The time of a call, with no check of its output."""
        whole, adds = block_replays(self.calls, self.batches, self._work[0])
        return whole.us() - adds.us()

    def expected(self, rows: int = _CHECKED_ROWS) -> Expected:
        return self._weights.expected(self.batches, self._routes, rows, _SLACK)

    def measure(self, name: str, expected: Expected, ceilings: Ceilings | None) -> CellResult:
        """Checks and times the calls."""
        active = sum(experts for experts, _ in self._weights.use(self._routes, self.tokens))
        least_bytes, flops = self._work[0], round(sum(self._work[1].values()))
        result = CellResult(name, "uniform", self.tokens, active, least_bytes, flops)
        result.plan, result.floor_us = self.plan, self.floor_us(ceilings) if ceilings else None
        whole, adds = block_replays(self.calls, self.batches, self._work[0])
        us, result.error, fault = whole.checked(expected)
        result.us, result.failures = us - adds.us(), [fault] if fault else []
        return result


class Record:
    """The cells so far. The file of --json is rewritten after each."""

    def __init__(self, options: Options) -> None:
        self._path: Path | None = options.arguments.json
        if self._path and (self._path.is_dir() or not self._path.parent.is_dir()):
            options.refuse(f"--json {self._path} must name a file in a folder that exists")
        self.ceilings = options.print_ceilings()
        info = options.context.info
        self._results = Results(info.name, [f"{info.kernels} kernels"], self.ceilings)

    def measure(self, table: Table, name: str, run: Run, expected: Expected) -> CellResult:
        cell = run.measure(name, expected, self.ceilings)
        self._results.cells.append(cell)
        if self._path:
            self._results.save(self._path)
        if cell.failures:
            table.fail(f"{cell.failures[0]}, in {cell.us:.2f} µs")
        return cell


def free_cache_if_large(device: torch.device) -> None:
    """Graphs and the library need memory beside torch's, but freeing that is slow."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > 0.6 * total:
            torch.cuda.empty_cache()


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--with-portable", action="store_true", help="time the portable kernels too")
    add("--json", type=Path, metavar="FILE", help="rewritten after every cell")
    add = parser.add_argument_group("other models, in place of the six blocks").add_argument
    add(
        "--model",
        nargs="+",
        choices=MODEL_TYPES,
        default=[],
        metavar="MODEL_TYPE",
        help=f"of {', '.join(MODEL_TYPES)}",
    )
    add("--format", choices=GPU_FORMATS, help="default: bf16")
    add("--shared-format", choices=GPU_FORMATS, help="default: that of the routed experts")
    for size in _SIZES:
        add(f"--{size.replace('_', '-')}", type=int, metavar="N", help="default: the family's")


def _chosen_models(options: Options) -> list[Model]:
    arguments = options.arguments
    sizes = {name: getattr(arguments, name) for name in _SIZES}
    if not arguments.model:
        if arguments.format or arguments.shared_format or set(sizes.values()) != {None}:
            raise ValueError("formats and sizes need --model")
        return [BLOCKS[name] for name in options.names]
    for name, size in sizes.items():
        step = 1 if name in ("experts", "top_k") else WIDTH_MULTIPLE
        least = 0 if name == "shared_width" else step
        if size is not None and (size < least or size % step):
            rule = f"at least {least}" + f", and a multiple of {step}" * (step > 1)
            raise ValueError(f"--{name.replace('_', '-')} is {size}; it must be {rule}")
    formats = arguments.format or "bf16", arguments.shared_format or ""
    families = [family_model(model_type, *formats, **sizes) for model_type in arguments.model]
    return [*(BLOCKS[name] for name in arguments.only or ()), *families]


def main(argv: Sequence[str] | None = None) -> int:
    description = "Checks and times whole blocks: router, routed experts and shared expert."
    tokens = "1,4,16,64,256,1024,8192"
    options = Options(argv, description, BLOCKS, tokens, add_more=_add_arguments)
    try:
        models = _chosen_models(options)
    except ValueError as error:
        options.refuse(str(error))
    portable = options.new_context(kernels="portable") if options.arguments.with_portable else None
    record = Record(options)
    print(*(f"{model.name}: {model}" for model in models), "", sep="\n")
    titles = ["tokens", "time", "floor", "/floor", "above"]
    titles += ["portable", "/time"] if portable else []
    name_width = max(len(model.name) for model in models)
    table = Table([("block", name_width), *((title, 8) for title in titles), (" plan", 0)])
    over_floor: dict[int, list[float | None]] = {count: [] for count in options.tokens}
    over_time: dict[int, list[float | None]] = {count: [] for count in options.tokens}

    def figures(name: str, block: Block, other: Block | None, tokens: int) -> Figures:
        free_cache_if_large(options.device)
        run = Run(block, tokens)
        expected = run.expected()
        cell = record.measure(table, name, run, expected)
        us, floor = cell.passed_us, cell.floor_us
        over_floor[tokens].append(ratio(us, floor))
        yield from (us, floor, ratio(us, floor), us - floor if us and floor else None)
        if other:
            other_us = None
            with table.attempt("portable"):
                run = Run(other, tokens, like=run)
                other_us = record.measure(table, f"{name}, portable", run, expected).passed_us
            over_time[tokens].append(ratio(other_us, us))
            yield from (other_us, ratio(other_us, us))
        yield f" {cell.plan}"

    def set_up(model: Model) -> Callable[[int], Figures]:
        block = Block(model, options.context)
        other = Block(model, portable, block.weights) if portable else None
        return partial(figures, model.name, block, other)

    def means(title: str, ratios: dict[int, list[float | None]]) -> None:
        """A mean that left a failed block out would flatter."""
        known = ([each for each in column if each] for column in ratios.values())
        summary.row([title, *(geometric_mean(k) if len(k) == len(models) else None for k in known)])

    for model in models:
        table.sweep([model.name], options.tokens, partial(set_up, model))
    print()
    summary = Table([("geometric mean", 15), *((str(count), 6) for count in over_floor)])
    means("time / floor", over_floor)
    if portable:
        means("portable / time", over_time)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
