"""Runs each format on each set of kernels here, and prints a verdict for each."""

import argparse
import functools
import importlib.util
import itertools
from pathlib import Path

from .. import _abi
from .._blocks import GGUF_BLOCKS
from .._context import Context
from .._errors import Error
from .._formats import ALL_FORMATS
from .._layer import Layer
from .._library import library_info
from . import oracle, report
from .cases import Case

DESCRIPTION = (
    "Runs a layer in each format on each device, with each set of kernels that it can run. "
    "Compares it with fp64 arithmetic, and smaller batches with it bit for bit. Layers for bf16 "
    "tokens get f32 ones too. Exits with 1 on a failure."
)
# Kernels and tiles change with the size of the batch, and on a GPU up to larger ones.
_TOKENS = {"cpu": 96, "cuda": 1024}
_SMALLER_BATCHES = (1, 3, 8, 16, 17, 40, 130, 520)
_F32_TOKENS = slice(17)
_KERNELS: tuple[_abi.KernelsName, ...] = ("best", "avx512", "avx2", "portable")
_ROW = "{:<14} {:<7} {:<15} {:>8} {:>7} {:>10} {:>7}  {:<10} {}"
_TITLES = "format,device,kernels,error %,bound,worst row,bound,same bits,verdict"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", action="append", help="cpu or cuda:N; may be repeated; default: all there are"
    )
    parser.add_argument(
        "--format",
        action="append",
        choices=ALL_FORMATS,
        metavar="NAME",
        help="as `info` lists them",
    )
    parser.add_argument("--plans", action="store_true", help="print the kernels that each ran")
    parser.add_argument(
        "--report",
        type=Path,
        nargs="?",
        const=Path(report.DEFAULT_NAME),
        metavar="FILE",
        help="also describe this machine and all outcomes, with nothing private, in a new file; "
        f"default: {report.DEFAULT_NAME}",
    )


def run(arguments: argparse.Namespace) -> bool:
    """Whether all passed. A GPU that is there but cannot be used is a failure."""
    if arguments.report:
        given = {"device": arguments.device, "format": arguments.format}
        options = [f"--{key}={value}" for key, values in given.items() for value in values or ()]
        return report.write(arguments.report, options)
    library = library_info()
    contexts: list[Context] = []
    verdicts = []
    for device in arguments.device or ["cpu", *(f"cuda:{n}" for n in range(library.gpus))]:
        try:
            sets = {c.info.kernels: c for c in (Context(device, kernels=k) for k in _KERNELS)}
        except Error as error:
            if arguments.device:
                raise
            print(f"{device}: FAILED: {error}")
            verdicts.append(False)
            continue
        contexts += sets.values()
        print(f"{contexts[-1].device}: {contexts[-1].info.name}")
    if not arguments.device and not library.gpus:
        reason = "CUDA reaches none" if "cuda" in library.backends else "this build has no CUDA"
        print(f"No GPU is checked: {reason}.")
    names = arguments.format or list(ALL_FORMATS)
    in_gguf = [name for name in names if ALL_FORMATS[name].encoding in GGUF_BLOCKS]
    if in_gguf and not importlib.util.find_spec("gguf"):
        print("GGUF's types are not checked: their reference, the gguf package, is not installed.")
        names = [name for name in names if name not in in_gguf]
    print("\n" + _ROW.format(*_TITLES.split(",")))
    for name in names:
        for backend, same in itertools.groupby(contexts, lambda context: context.info.backend):
            if backend in ALL_FORMATS[name].backends:
                case = Case(ALL_FORMATS[name], _TOKENS[backend])
                verdicts += [_verdict(name, case, each, arguments.plans) for each in same]
    if not verdicts:
        raise Error("nothing was checked: these devices have none of these formats")
    print(f"\n{sum(verdicts)} passed, {verdicts.count(False)} failed")
    return all(verdicts)


def _verdict(name: str, case: Case, context: Context, with_plans: bool) -> bool:
    plans: dict[str, list[int]] = {}
    try:
        layer = case.layer(context)
        for tokens in _batches(case) if with_plans else ():
            plans.setdefault(case.plan(layer, tokens), []).append(tokens)
        cells, faults = _measure(case, layer)
    except Error as error:
        cells, faults = ["-"] * 5, [str(error)]
    verdict = f"FAILED: {'; '.join(faults)}" if faults else "ok"
    print(_ROW.format(name, context.device, context.info.kernels, *cells, verdict), flush=True)
    for plan, counts in plans.items():
        print(f"    plan at {', '.join(map(str, counts))}: {plan}")
    return not faults


def _batches(case: Case) -> list[int]:
    return [*(n for n in _SMALLER_BATCHES if n < len(case.x)), len(case.x)]


def _measure(case: Case, layer: Layer) -> tuple[list[str], list[str]]:
    """The table's figures, and what is wrong."""
    run = functools.partial(case.run, layer)
    y = run(slice(None))
    errors = oracle.error(y, case.exact), oracle.error(y, case.exact, axis=1).max()
    cells, faults = [], []
    for what, error, bound in zip(("the error", "a row's error"), errors, case.bounds, strict=True):
        cells += [f"{100 * error:.3g}", f"{100 * bound:.3g}"]
        if not error <= bound:
            faults.append(f"{what} is not within its bound")
    # Backwards, so that tokens also change their places and neighbours.
    parts = {n: slice(-1, -1 - n, -1) for n in _batches(case)}
    differing = [str(n) for n, part in parts.items() if not oracle.same_bits(run(part), y[part])]
    if differing:
        faults.append(f"bits change in a batch of {', '.join(differing)}")
    if case.x.dtype == oracle.BF16:  # which is what f32 is rounded to if the weights do not say
        rows = oracle.error(run(_F32_TOKENS, "float32"), case.exact[_F32_TOKENS], axis=1)
        if not rows.max() <= case.bounds[1]:
            faults.append("a row's error with f32 tokens is not within its bound")
    return [*cells, "no" if differing else "yes"], faults
