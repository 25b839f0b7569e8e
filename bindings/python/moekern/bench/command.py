"""The benchmark's options, and a run of it. Reporting on saved results needs no torch."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _abi
from .._errors import Error, Status, integer
from .._inspect import add_checkpoint_arguments
from . import report
from .grid import LOADS, SHAPE_FORMATS, SHAPES, parse_counts, parse_shape, select_cells
from .recorded import Baseline, read_baseline, read_loads
from .results import Results, best_of

if TYPE_CHECKING:
    from .runner import LoadPeers

DESCRIPTION = (
    "Checks and times a real model's MoE block, or the layer on random weights of any shape. "
    "Exits with 1 if a cell fails."
)
_FOR_SHAPES = ("shape", "routing", "loads", "stages", "sustained", "baseline", "report")
_FOR_MODELS = ("layer", "revision", "family", "dtype")


class _ModelOrShape(argparse.Action):
    """--model also takes what --shape does."""

    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, name: Any, _: Any = None
    ) -> None:
        is_file = os.path.lexists(os.path.expanduser(name)) or name.endswith(".gguf")
        if name in SHAPES or ("," in name and "/" not in name and not is_file):
            given.shape = [*given.shape, name]
        elif not is_file and "/" not in name:
            parser.error(
                f"--model {name!r} must be a folder, a .gguf file, OWNER/NAME on the Hugging Face "
                f"hub, or one of {', '.join(SHAPES)}"
            )
        elif given.model:
            parser.error("--model names two real models; a run times one")
        else:
            given.model = name


def add_device_arguments(add: Callable[..., object]) -> None:
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    add(
        "--kernels",
        choices=list(_abi.KERNELS_BY_NAME),
        default="best",
        help="portable: those for any GPU from sm_80 on, or for any processor; "
        "avx2, avx512: the CPU's best that go no further",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is timed").add_argument
    add(
        "--model",
        action=_ModelOrShape,
        metavar="NAME",
        help="a real model: a folder, a .gguf file, or OWNER/NAME on the Hugging Face hub; "
        "or else a shape",
    )
    add(
        "--shape",
        action="append",
        default=[],
        help=f"random weights: H,I,E,k,format (of {', '.join(SHAPE_FORMATS)}) or one of "
        f"{', '.join(SHAPES)}; may be repeated",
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
    add("--sustained", action="store_true", help="also time the layer for two seconds on end")
    add = parser.add_argument_group("of a real model").add_argument
    add("--layer", type=int, help="default: the MoE layer nearest to the middle")
    add_checkpoint_arguments(add)
    add = parser.add_argument_group("where").add_argument
    add_device_arguments(add)
    add("--threads", type=int, default=0, help="CPU threads; default: all")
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


def _routing(arguments: argparse.Namespace) -> list[str]:
    default = "uniform,skewed" if arguments.loads else "uniform"
    loads: list[str] = (arguments.routing or default).split(",")
    if not set(loads) <= set(LOADS):
        raise ValueError(f"--routing {arguments.routing} must be a list of {', '.join(LOADS)}")
    if "skewed" in loads and not arguments.loads:
        raise ValueError("--routing skewed needs --loads")
    return loads


def _tokens(arguments: argparse.Namespace) -> list[int]:
    tokens = parse_counts(arguments.tokens) if arguments.tokens else []
    integer("the largest of --tokens", max(tokens, default=1), 1, _abi.MAX_TOKENS)
    return tokens


def _check_kind(arguments: argparse.Namespace) -> None:
    for option in _FOR_SHAPES if arguments.model else ():
        if getattr(arguments, option):
            raise ValueError(f"--{option} does not go with a real model, as {arguments.model} is")
    for option in () if arguments.model else _FOR_MODELS:
        if getattr(arguments, option) is not None:
            raise ValueError(f"--{option} needs --model with a real model")


def _measure_model(arguments: argparse.Namespace, load_peers: "LoadPeers | None") -> Results:
    tokens = _tokens(arguments)
    try:
        from .model.command import measure

        return measure(arguments, tokens, load_peers, _show_progress)
    except ImportError as reason:
        raise Error(f"{reason}; install moekern[bench,checkpoint]", Status.UNAVAILABLE) from reason
    finally:
        _show_progress("")


def _measure(
    arguments: argparse.Namespace, baseline: Baseline, load_peers: "LoadPeers | None"
) -> Results:
    shapes = [parse_shape(text) for text in arguments.shape]
    tokens, routing = _tokens(arguments), _routing(arguments)
    loads = read_loads(arguments.loads) if arguments.loads else []

    import torch

    from .runner import Runner, check_room

    runner = Runner(arguments, load_peers, loads)
    results = runner.results
    cells = select_cells(runner.device.type, shapes, tokens, routing)
    for cell in cells:
        least = cell.shape.least_bytes(cell.calls * cell.tokens, cell.shape.experts)
        check_room(f"{cell.shape.name} at {cell.tokens} tokens", least, runner.device)
    print(report.header(results), flush=True)
    measured = runner.run(cells)
    for number, cell in enumerate(cells, 1):
        _show_progress(f"[{number}/{len(cells)}] {cell.shape.name} at {cell.tokens} tokens")
        try:
            result = next(measured)
        except torch.OutOfMemoryError as reason:
            raise Error(str(reason), Status.OUT_OF_MEMORY) from reason
        finally:
            _show_progress("")
        print(report.cell_lines(result, baseline), flush=True)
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


def _show_progress(text: str) -> None:
    """Replaces the terminal's last line. A log has the rows themselves."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the minutes that a run takes."""
    for option in ("json", "markdown", "plot"):
        path = getattr(arguments, option)
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"--{option} {path} must name a file in a folder that exists")
    if arguments.plot:
        importlib.import_module(".plot", __package__).check_name(arguments.plot)


def run(arguments: argparse.Namespace, load_peers: "LoadPeers | None" = None) -> bool:
    """Whether every cell passed. Raises `Error` if the run cannot be made."""
    try:
        _check_kind(arguments)
        _check_outputs(arguments)
        baseline = read_baseline(arguments.baseline) if arguments.baseline else {}
        if arguments.model:
            results = _measure_model(arguments, load_peers)
        else:
            results = (
                _replay_saved(arguments, baseline)
                if arguments.report
                else _measure(arguments, baseline, load_peers)
            )
            print(report.summary(results, baseline))
        if arguments.markdown:
            arguments.markdown.write_text(report.markdown(results, baseline), encoding="utf-8")
        if arguments.plot:
            from .plot import plot

            plot(results, baseline, arguments.plot)
    except ImportError as reason:
        raise Error(f"{reason}; install moekern[bench]", Status.UNAVAILABLE) from reason
    except (OSError, ValueError) as reason:
        raise Error(str(reason)) from reason
    return not any(cell.failures for cell in results.cells)
