"""Times the layer in each format of weights: `python -m bench.formats`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from moekern.bench.grid import SHAPE_FORMATS, SHAPES, Cell, Shape
from moekern.bench.library import Library
from moekern.bench.report import not_run_lines, ratio
from moekern.bench.results import CellResult
from moekern.bench.runner import Peers
from moekern.bench.table import Figures, Options, Table
from moekern.bench.workload import make_batches, make_weights

from .peers import FOUR_BIT_PEERS, load_peers

MODELS = {
    "gpt-oss-120b": Shape("", 2880, 2880, 128, 4, "bf16", activation="gpt-oss", biases=True),
    "qwen3-30b": SHAPES["qwen3-30b"],
}
_PREFILL_TOKENS = 4096
_GGUF_WITH_TARGETS = ("q4_k_m", "q8_0")


def _is_packed_four_bit(name: str) -> bool:
    form = SHAPE_FORMATS[name][0]
    return form.bits == 4 and not form.is_blocks


def target_us(name: str, tokens: int, floor_us: float, bf16_us: float | None) -> float | None:
    is_packed = _is_packed_four_bit(name)
    if not (is_packed or name.removesuffix("-packed") in _GGUF_WITH_TARGETS):
        return None
    if tokens == 1:
        return floor_us + (12 if is_packed else 14)
    if 8 <= tokens <= 64:
        return (1.3 if is_packed else 1.35) * floor_us
    return 1.5 * bf16_us if is_packed and tokens == _PREFILL_TOKENS and bf16_us else None


def _plan(formats: Sequence[str], tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    """The token counts of each format. bf16 comes first, as a target refers to its time."""
    plan: dict[str, Sequence[int]] = {}
    if "bf16" in formats:
        plan["bf16"] = tokens
    elif _PREFILL_TOKENS in tokens and any(map(_is_packed_four_bit, formats)):
        plan["bf16"] = [_PREFILL_TOKENS]
    return plan | dict.fromkeys(formats, tokens)


def _add_peers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        metavar="LIST",
        help=f"none, or those of `./dev bench`; default on a GPU: {','.join(FOUR_BIT_PEERS)}",
    )


def _load_peers(options: Options) -> Peers:
    default = ",".join(FOUR_BIT_PEERS) if options.device.type == "cuda" else "none"
    try:
        peers = load_peers(options.device.type, options.arguments.peers or default)
    except ValueError as error:
        options.refuse(str(error))
    for note in peers.notes:
        print(note)
    return peers


def main(argv: Sequence[str] | None = None) -> int:
    description = "Checks and times the layer in each format of weights."
    formats = [name for name in SHAPE_FORMATS if name != "f32"]
    options = Options(argv, description, MODELS, "1,8,16,32,64,512,4096", formats, _add_peers)
    peers = _load_peers(options)
    ceilings = options.print_ceilings()
    print(
        "Floors count weights as checkpoints store them. Four-bit targets: the floor + 12 µs at 1 "
        f"token, 1.3x the floor from 8 to 64, and 1.5x our bf16 time at {_PREFILL_TOKENS}.\n"
        f"Those of {' and '.join(_GGUF_WITH_TARGETS)}: the floor + 14 µs, and 1.35x the floor.\n"
        "Errors are against the exact weights; for fp8-ue8m0, on rounded activations.\n"
    )
    titles = ("tokens", "time", "floor", "/floor", "/bf16", "error %", "target", "met")
    columns = [("model", 13), ("format", 17), *((title, 8) for title in titles)]
    table = Table([*columns, *((name, 16) for name in peers.loaded)])
    results: list[CellResult] = []
    bf16_times: dict[tuple[str, int], float | None] = {}

    def figures(model: str, library: Library, tokens: int) -> Figures:
        shape = library.weights.shape
        batches = make_batches(Cell(shape, "uniform", tokens), [], options.device)
        result = table.time_layer(library, batches, ceilings, peers)
        results.append(result)
        us, floor, error = result.passed_us, result.floor_us, result.error
        if shape.format == "bf16":
            bf16_times[model, tokens] = us
        bf16 = bf16_times.get((model, tokens))
        target = target_us(shape.format, tokens, floor, bf16) if floor else None
        met = us <= target if us and target else None
        yield from (
            us,
            floor,
            ratio(us, floor),
            ratio(us, bf16),
            error and 100 * error,
            target,
            met,
        )
        for theirs in map(result.peers_us.get, peers.loaded):
            yield f"{theirs:.2f} ({theirs / us:.2f}x)" if theirs and us else theirs

    def set_up(model: str, form: str) -> Callable[[int], Figures]:
        weights = make_weights(replace(MODELS[model], format=form), options.device)
        return partial(figures, model, Library(weights, options.context))

    left_out = []
    for model in options.names:
        for form, counts in _plan(options.formats, options.tokens).items():
            if misfit := replace(MODELS[model], format=form).misfit:
                left_out.append(f"{model} in {form} is left out: {misfit}.")
                continue
            table.sweep([model, form], counts, partial(set_up, model, form))
            torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs
    if table.met:
        print(f"\nTargets: {sum(table.met)} of {len(table.met)} met.")
    for line in (*left_out, *not_run_lines(peers.not_run(results))):
        print(line)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
