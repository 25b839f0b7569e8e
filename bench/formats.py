"""Times the layer in each format of weights: `python -m bench.formats`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from moekern.bench import FORMATS
from moekern.bench.grid import SHAPES, Cell, Shape
from moekern.bench.library import Library
from moekern.bench.reference import Reference
from moekern.bench.results import Ceilings
from moekern.bench.workload import make_batches, make_weights

from .table import Options, Table, checked_us, parse_options, print_ceilings

MODELS = {
    "gpt-oss-120b": Shape("", 2880, 2880, 128, 4, "bf16", activation="gpt-oss", biases=True),
    "qwen3-30b": SHAPES["qwen3-30b"],
}
_PREFILL_TOKENS = 4096


def four_bit_target_us(tokens: int, floor_us: float, bf16_us: float | None) -> float | None:
    if tokens == 1:
        return floor_us + 12
    if 8 <= tokens <= 64:
        return 1.3 * floor_us
    return 1.5 * bf16_us if tokens == _PREFILL_TOKENS and bf16_us else None


def _plan(formats: Sequence[str], tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    """The token counts of each format. bf16 comes first, as a target refers to its time."""
    plan: dict[str, Sequence[int]] = {}
    if "bf16" in formats:
        plan["bf16"] = tokens
    elif _PREFILL_TOKENS in tokens and any(FORMATS[name].encoding for name in formats):
        plan["bf16"] = [_PREFILL_TOKENS]
    return plan | dict.fromkeys(formats, tokens)


class _Run:
    def __init__(self, options: Options, ceilings: Ceilings | None) -> None:
        self._options, self._ceilings = options, ceilings
        self._bf16_us: dict[tuple[str, int], float] = {}
        self.targets_met: list[bool] = []
        titles = ("tokens", "time", "floor", "/floor", "/bf16", "error %", "target", "met")
        self.table = Table([("model", 13), ("format", 11), *((title, 8) for title in titles)])

    def measure(self, model: str, form: str, counts: Sequence[int]) -> None:
        with self.table.attempt(f"{model} in {form}"):
            weights = make_weights(replace(MODELS[model], format=form), self._options.device)
            library = Library(weights, self._options.context)
            for tokens in counts:
                with self.table.attempt(f"{model} in {form} at {tokens}"):
                    self._cell(model, library, tokens)

    def _cell(self, model: str, library: Library, tokens: int) -> None:
        shape, device = library.weights.shape, self._options.device
        batches = make_batches(Cell(shape, "uniform", tokens), [], device)
        reference = Reference(library.weights, batches)
        call, _ = library.layer(tokens)
        us = checked_us([partial(call, batch) for batch in batches], reference, device)
        error, _ = reference.check()
        if shape.format == "bf16":
            self._bf16_us[model, tokens] = us
        bf16_us = self._bf16_us.get((model, tokens))
        floor = target = met = None
        if self._ceilings:
            floor = self._ceilings.floor_us(*shape.least_work(tokens, reference.active_experts))
            if shape.form.encoding and (target := four_bit_target_us(tokens, floor, bf16_us)):
                self.targets_met.append(us <= target)
                met = "yes" if us <= target else "NO"
        figures = us, floor, floor and us / floor, bf16_us and us / bf16_us, error and 100 * error
        self.table.row(model, shape.format, tokens, *figures, target, met)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(
        argv,
        "Checks and times the layer in each format of weights.",
        list(MODELS),
        "1,8,16,32,64,512,4096",
        formats=[name for name in FORMATS if name != "f32"],
    )
    ceilings = print_ceilings(options)
    print(
        "Floors count weights as checkpoints store them. Four-bit targets: the floor + 12 µs at 1 "
        f"token, 1.3x the floor from 8 to 64, and 1.5x our bf16 time at {_PREFILL_TOKENS}.\n"
        "Errors are against fp32 on the exact weights; for fp8-ue8m0, on rounded activations.\n"
    )
    run = _Run(options, ceilings)
    for model in options.names:
        for form, counts in _plan(options.formats, options.tokens).items():
            run.measure(model, form, counts)
            torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs
    if run.targets_met:
        print(f"\nFour-bit targets: {sum(run.targets_met)} of {len(run.targets_met)} met.")
    return int(run.table.failed)


if __name__ == "__main__":
    sys.exit(main())
