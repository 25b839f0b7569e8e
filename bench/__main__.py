"""The command line. Reporting on saved results imports neither torch nor moekern."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from . import report
from .baseline import Baseline, read_baseline
from .grid import FORMATS, LOADS, SHAPES, parse_counts, parse_shape, select_cells
from .loads import read_loads
from .results import Results, best_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench",
        description="Checks and times the MoE layer. Exits with 1 if a cell fails. A figure "
        "such as 1.20x is a speed-up: the other's time over moekern's.",
        epilog="`./dev bench linear`, `recipes`, `formats`, `balance` and `exchange` measure other "
        "parts.",
    )
    add = parser.add_argument_group("what is timed").add_argument
    add(
        "--shape",
        action="append",
        default=[],
        help=f"H,I,E,k,format (of {', '.join(FORMATS)}) or one of {', '.join(SHAPES)}; "
        "may be repeated",
    )
    add("--tokens", metavar="LIST", help="token counts, such as 1,64,4096")
    add(
        "--routing",
        metavar="LIST",
        help="of uniform, skewed (needs --loads) and same (all tokens pick the same experts); "
        "default: uniform, and skewed with --loads",
    )
    add("--loads", metavar="FILE[:KEY]", help="JSON list of expert loads, or an object of them")
    add("--stages", action="store_true", help="time the stage calls too")
    add(
        "--peers",
        metavar="LIST",
        help="none, or of torch, triton and deepgemm on a GPU, and of hf-eager, hf-grouped_mm "
        "and hf-batched_mm on the CPU; default: all that are installed",
    )
    add = parser.add_argument_group("where").add_argument
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    add(
        "--kernels",
        choices=["best", "portable"],
        default="best",
        help="portable: those for any GPU from sm_80 on, or for any processor",
    )
    add("--threads", type=int, default=0, help="CPU threads, for peers too; default: all")
    add("--max-sms", type=int, default=0, help="SMs for moekern's expert GEMMs; default: all")
    add("--no-pdl", action="store_true", help="turn programmatic dependent launch off")
    add = parser.add_argument_group("results").add_argument
    add("--baseline", type=Path, metavar="CSV", help="recorded times to compare with")
    add("--json", type=Path, metavar="FILE", help="rewritten after every cell")
    add("--markdown", type=Path, metavar="FILE")
    add("--plot", type=Path, metavar="FILE", help="time against tokens (needs matplotlib)")
    add(
        "--report",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="time nothing, and report on saved runs: each cell from the fastest",
    )
    return parser


def _routing(arguments: argparse.Namespace) -> list[str]:
    default = "uniform,skewed" if arguments.loads else "uniform"
    loads: list[str] = (arguments.routing or default).split(",")
    if not set(loads) <= set(LOADS):
        raise ValueError(f"--routing {arguments.routing} must be a list of {', '.join(LOADS)}")
    if "skewed" in loads and not arguments.loads:
        raise ValueError("--routing skewed needs --loads")
    return loads


def _measure(arguments: argparse.Namespace, baseline: Baseline) -> Results:
    shapes = [parse_shape(text) for text in arguments.shape]
    tokens = parse_counts(arguments.tokens) if arguments.tokens else []
    routing = _routing(arguments)
    loads = read_loads(arguments.loads) if arguments.loads else []

    from .runner import Runner

    runner = Runner(
        device=arguments.device,
        threads=arguments.threads,
        max_sms=arguments.max_sms,
        pdl=not arguments.no_pdl,
        portable=arguments.kernels == "portable",
        peers=arguments.peers,
        stages=arguments.stages,
        loads=loads,
    )
    results = runner.results
    print(report.header(results), flush=True)
    for cell in runner.run(select_cells(runner.device.type, shapes, tokens, routing)):
        print(report.cell_lines(cell, baseline), flush=True)
        if arguments.json:
            results.save(arguments.json)
    return results


def _replay_saved(arguments: argparse.Namespace, baseline: Baseline) -> Results:
    results = best_of([Results.load(path) for path in arguments.report])
    print(report.header(results))
    for cell in results.cells:
        print(report.cell_lines(cell, baseline))
    if arguments.json:
        results.save(arguments.json)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        baseline = read_baseline(arguments.baseline) if arguments.baseline else {}
        results = (_replay_saved if arguments.report else _measure)(arguments, baseline)
        print(report.summary(results, baseline))
        if arguments.markdown:
            arguments.markdown.write_text(report.markdown(results, baseline), encoding="utf-8")
        if arguments.plot:
            from .plot import plot

            plot(results, baseline, arguments.plot)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"bench: {error}\n")
    return int(any(cell.failures for cell in results.cells))


if __name__ == "__main__":
    sys.exit(main())
