"""Times seeded random blocks against their floors, to find cliffs: `python -m bench.sweep`."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from moekern.bench import FORMATS
from moekern.bench.grid import Shape
from moekern.bench.report import ratio
from moekern.bench.results import CellResult
from moekern.bench.table import Figures, Options, Table

from .blocks import Block, Record, Run, free_cache_if_large
from .models import GPU_FORMATS, WIDTH_MULTIPLE, Model

# Those that checkpoints come in.
DRAWN_FORMATS = tuple(
    name for name in GPU_FORMATS if name != "lossless" and not FORMATS[name].input_dtype
)
HIDDENS = (1024, 1536, 2048, 2304, 2560, 2688, 2880, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
WIDTHS = (128, 192, 256, 352, 384, 512, 704, 768, 1024, 1408, 1536, 1856, 2048, 2880, 4096, 8192)
EXPERTS = (8, 16, 32, 40, 60, 64, 72, 96, 128, 160, 256, 384, 512, 768, 1024)
TOP_KS = (1, 2, 3, 4, 4, 6, 6, 8, 8, 10, 12, 16)
# The first and last count of each band of tokens, and the band's share in per cent.
TOKEN_BANDS = {(1, 1): 20, (2, 4): 15, (5, 8): 15, (9, 16): 15, (17, 32): 15, (33, 64): 20}
MAX_BANK_BYTES = 3e9
_MAX_SHARED_VALUES = 128e6  # every call has a shared expert of its own
_ACTIVATIONS = {"swiglu": 65, "relu2": 14, "gpt-oss": 7, "clamped": 7, "gelu-tanh": 7}
_CHECKED_ROWS = 16
_FLOOR_FACTOR, _ALLOWANCE_US = 1.25, 16


def bound_us(floor_us: float) -> float:
    return _FLOOR_FACTOR * floor_us + _ALLOWANCE_US


def draw(number: int, seed: int = 0) -> tuple[Model, int]:
    """A block and its count of tokens. Neither depends on the other draws."""
    random = Random(f"{seed} {number}")
    tokens = random.randint(*random.choices(list(TOKEN_BANDS), list(TOKEN_BANDS.values()))[0])
    form, experts = random.choice(DRAWN_FORMATS), random.choice(EXPERTS)
    typed = random.random() < 0.12 and 2 * experts <= max(EXPERTS)
    shape = Shape(
        "",
        hidden=0,
        width=0,
        experts=experts,
        top_k=random.choice([k for k in TOP_KS if 2 * k <= experts]),
        format=form,
        activation=random.choices(list(_ACTIVATIONS), list(_ACTIVATIONS.values()))[0],
        biases=random.random() < 0.15,
        per_tensor=random.random() < 0.3 and form == "fp8",
        weighting="input" if random.random() < 0.05 else "output",
    )
    model = _with_recipe(Model(f"draw {number}", shape), random)
    if random.random() < 0.25:
        ranks = random.choice([count for count in (2, 4, 8, 16) if experts % count == 0])
        model = replace(model, routed=replace(model.routed, experts=experts // ranks), ranks=ranks)
    # Only the sides are drawn again, so that all else keeps its spread.
    while True:
        routed = replace(model.routed, hidden=random.choice(HIDDENS), width=_width(random))
        model = replace(model, routed=routed, vision_width=_width(random) if typed else 0)
        if model.bank_bytes <= MAX_BANK_BYTES:
            return _with_shared(model, random) if random.random() < 0.65 else model, tokens


def _width(random: Random) -> int:
    """Mostly that of some model, or of a shard of one."""
    if random.random() < 0.15:
        return random.randrange(128, 3072, WIDTH_MULTIPLE)
    return random.choice(WIDTHS)


def _with_recipe(model: Model, random: Random) -> Model:
    shape = model.routed
    score = random.choices(["softmax", "sigmoid", "sqrt_softplus"], [50, 40, 10])[0]
    groups = random.choice([4, 8])
    fits = shape.experts % groups == 0 and shape.experts >= 4 * groups
    if random.random() < (0.5 if score == "sigmoid" else 0.1) and fits:
        shape = replace(shape, groups=groups, top_groups=groups // 2)
    biased = score != "softmax"
    return replace(
        model,
        routed=replace(shape, scale=2.5 if biased else 1.0),
        score=score,
        renormalize=random.random() < 0.8,
        group_rank="top2_sum" if biased else "max",
        selection_bias=biased,
    )


def _with_shared(model: Model, random: Random) -> Model:
    routed = model.routed
    formats = [
        name for name in DRAWN_FORMATS if FORMATS[name].activations == routed.form.activations
    ]
    model = replace(model, shared_format=random.choice(formats), shared_gate=random.random() < 0.3)
    while True:
        width = random.choice([routed.width, routed.width, 2 * routed.width, _width(random)])
        if replace(routed, width=width).expert_values <= _MAX_SHARED_VALUES:
            return replace(model, shared_width=width)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, help="default: 0")
    add("--count", type=int, default=200, help="of draws, numbered from 0; default: 200")
    add("--only", type=int, nargs="+", metavar="N", help="just the draws with these numbers")
    add("--worst", type=int, default=20, metavar="N", help="so many are listed; default: 20")
    add("--json", type=Path, metavar="FILE", help="rewritten after every draw")


def _excess(cell: CellResult) -> float | None:
    """The time over the bound."""
    return ratio(cell.passed_us, cell.floor_us and bound_us(cell.floor_us))


def _table() -> Table:
    titles = ("tokens", "time", "floor", "bound", "/bound")
    return Table([("draw", 4), *((title, 7) for title in titles), (" block: plan", 0)])


def _row(number: int, model: Model, cell: CellResult) -> Figures:
    bound = cell.floor_us and bound_us(cell.floor_us)
    figures = cell.tokens, cell.passed_us, cell.floor_us, bound, _excess(cell)
    return number, *figures, f" {model}: {cell.plan}"


def main(argv: Sequence[str] | None = None) -> int:
    description = "Checks and times random blocks at 1 to 64 tokens, as `blocks` does."
    options = Options(argv, description, add_more=_add_arguments)
    arguments = options.arguments
    if arguments.count < 1 or arguments.worst < 1:
        options.refuse("--count and --worst must be at least 1")
    numbers = list(dict.fromkeys(arguments.only or range(arguments.count)))
    record = Record(options)
    print(f"The bound is {_FLOOR_FACTOR} x the floor + {_ALLOWANCE_US} µs.\n")
    table = _table()
    passed: dict[int, tuple[Model, CellResult]] = {}

    def measure(model: Model, tokens: int) -> CellResult:
        free_cache_if_large(options.device)
        run = Run(Block(model, options.context), tokens)
        return record.measure(table, f"{model.name}: {model}", run, run.expected(_CHECKED_ROWS))

    for number in numbers:
        model, tokens = draw(number, arguments.seed)
        with table.attempt(f"{model.name} ({model}) at {tokens}"):
            cell = measure(model, tokens)
            table.row(_row(number, model, cell))
            if cell.passed_us:
                passed[number] = model, cell

    if excess := {n: value for n, (_, cell) in passed.items() if (value := _excess(cell))}:
        ranked = sorted(excess, key=excess.__getitem__, reverse=True)
        print("\nThe worst against the bound:")
        worst = _table()
        for number in ranked[: arguments.worst]:
            worst.row(_row(number, *passed[number]))
        over = [number for number in ranked if excess[number] > 1]
        print(f"\n{len(over)} of {len(excess)} exceed the bound{':' if over else '.'}", *over)
    if failed := [number for number in numbers if number not in passed]:
        print(f"\n{len(failed)} of {len(numbers)} FAILED:", *failed)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
