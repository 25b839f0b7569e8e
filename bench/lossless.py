"""Times lossless weights against the same weights unpacked: `python -m bench.lossless`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from moekern.bench.grid import GPU_SHAPES, Cell
from moekern.bench.library import Library
from moekern.bench.table import Figures, Options, Table
from moekern.bench.timing import Replay
from moekern.bench.workload import Batch, make_batches, make_weights
from torch import Tensor

SHAPES = {shape.name: shape for shape in GPU_SHAPES if shape.format == "bf16"}
MOST_MEMORY = 0.78
# The share of each power of two among the expert weights of granite-3.1-1b-a400m-instruct. Below
# 2^-11 each has half of the next. 2^-99 stands for its dead rows, which lie from 2^-116 to 2^-67.
_EXPONENT_SHARES = {
    -99: 2.9e-5,
    **{exponent: 0.0258 * 2.0 ** (exponent + 11) for exponent in range(-34, -10)},
    **{-10: 0.0512, -9: 0.101, -8: 0.187, -7: 0.292, -6: 0.26, -5: 0.0565},
    **{-4: 9.6e-4, -3: 2e-5, -2: 1.2e-6},
}


def target(tokens: int) -> float | None:
    """The least speed-up."""
    return 1.2 if 8 <= tokens <= 512 else {1: 1.0, 4096: 1 / 1.15}.get(tokens)


def draw_exponents(weights: Tensor, random: torch.Generator) -> None:
    """Gives bf16 weights granite's exponents, each drawn by itself. Their other bits stay."""
    shares = torch.tensor(list(_EXPONENT_SHARES.values()), dtype=torch.float64)
    ends = (shares.cumsum(0) / shares.sum())[:-1].float().to(weights.device)
    fields = (torch.tensor(list(_EXPONENT_SHARES), device=weights.device) + 127 << 7).short()
    for bits in weights.view(torch.int16):
        draws = torch.rand(bits.shape, generator=random, device=bits.device)
        bits.copy_(bits & ~0x7F80 | fields[torch.bucketize(draws, ends, out_int32=True)])


def _timed(library: Library, batches: Sequence[Batch]) -> tuple[float, Tensor]:
    """The time of a call, and the bits of all outputs."""
    call, _ = library.layer(len(batches[0].x))
    replay = Replay([partial(call, batch) for batch in batches], batches[0].x.device)
    for batch in batches:
        batch.out.fill_(torch.nan)
    us, outputs = replay.us(), torch.cat([batch.out for batch in batches])
    if not outputs.isfinite().all():
        raise ArithmeticError(f"an output of {library.weights.shape.format} is not finite")
    return us, outputs.view(torch.int16)


def main(argv: Sequence[str] | None = None) -> int:
    description = "Times lossless weights against plain ones, and checks that the bits are equal."
    options = Options(argv, description, SHAPES, "1,8,64,512,4096")
    print(f"Weights have granite's exponents. The target for memory is {MOST_MEMORY} of plain.\n")
    titles = ("tokens", "memory", "plain", "lossless", "speed-up", "target", "met")
    table = Table([("shape", 10), *((title, 9) for title in titles)])

    def figures(plain: Library, lossless: Library, memory: float, tokens: int) -> Figures:
        batches = make_batches(Cell(plain.weights.shape, "uniform", tokens), [], options.device)
        (plain_us, wanted), (us, found) = _timed(plain, batches), _timed(lossless, batches)
        if not torch.equal(found, wanted):
            raise ArithmeticError(f"{int((found != wanted).sum())} outputs have other bits")
        least = target(tokens)
        met = plain_us / us >= least and memory <= MOST_MEMORY if least else None
        return f"{memory:.4f}", plain_us, us, plain_us / us, least, met

    def set_up(name: str) -> Callable[[int], Figures]:
        weights = make_weights(replace(SHAPES[name], format="lossless"), options.device)
        random = torch.Generator(options.device).manual_seed(1 << 24)
        for matrix in (weights.gate_up, weights.down):
            draw_exponents(matrix.values, random)
        plain = Library(replace(weights, shape=SHAPES[name]), options.context)
        lossless = Library(weights, options.context)
        memory = lossless.weight_bytes / plain.weight_bytes
        return partial(figures, plain, lossless, memory)

    for name in options.names:
        table.sweep([name], options.tokens, partial(set_up, name))
        torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs
    print(f"\nTargets: {sum(table.met)} of {len(table.met)} met.")
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
