"""What the smaller benchmarks share: their options, and a table that outlives a failed cell."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import moekern
import torch
from moekern.bench.grid import parse_counts
from moekern.bench.reference import Verdict
from moekern.bench.results import Ceilings
from moekern.bench.timing import Replay, Work, timing_device


@dataclass(frozen=True)
class Options:
    names: Sequence[str]
    tokens: Sequence[int]
    device: torch.device
    context: moekern.Context
    portable: bool
    formats: Sequence[str]


def parse_options(
    argv: Sequence[str] | None,
    description: str,
    names: Sequence[str],
    tokens: str,
    formats: Sequence[str] = (),
) -> Options:
    parser = argparse.ArgumentParser(description=f"{description} Exits with 1 if a cell fails.")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--tokens", metavar="LIST", default=tokens, help=f"default: {tokens}")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    parser.add_argument("--kernels", choices=["best", "portable"], default="best")
    if formats:
        parser.add_argument("--formats", nargs="+", choices=formats, help="default: all")
    parser.set_defaults(formats=formats)
    arguments = parser.parse_args(argv)
    try:
        counts = parse_counts(arguments.tokens)
        device = timing_device(arguments.device)
        portable = arguments.kernels == "portable"
        context = moekern.Context(device, portable=portable)
        return Options(arguments.only, counts, device, context, portable, arguments.formats)
    except (ValueError, moekern.Error) as error:
        parser.error(str(error))


def print_ceilings(options: Options) -> Ceilings | None:
    """Names the device. If that is a GPU, measures and prints its ceilings too."""
    info = options.context.info
    print(f"{info.name}, {info.kernels} kernels. Times are µs per call.")
    if options.device.type != "cuda":
        return None
    from moekern.bench.ceilings import (
        measure_ceilings,  # needs Triton, which comes with CUDA torch
    )

    print(ceilings := measure_ceilings(options.device))
    return ceilings


class Checker(Protocol):
    def poison(self) -> None: ...

    def check(self) -> Verdict: ...


def checked_us(calls: Sequence[Work], checker: Checker, device: torch.device) -> float:
    return checked_replay_us(Replay(calls, device), checker)


def checked_replay_us(replay: Replay, checker: Checker) -> float:
    """The time of a call, if the outputs are right both before and after the timed replays."""
    checker.poison()
    seconds = replay.once()
    fault = checker.check()[1]
    us = replay.us_per_call(seconds)
    if fault := fault or checker.check()[1]:
        raise ArithmeticError(f"{fault}, in {us:.2f} µs")
    return us


class Table:
    """Prints each row as it comes. `columns` has the titles and their widths."""

    def __init__(self, columns: Sequence[tuple[str, int]]) -> None:
        self._widths = [width for _, width in columns]
        self.failed = False
        self.row(*(title for title, _ in columns))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch and cuBLAS fail in many ways
            self.failed = True
            print(f"FAILED: {what}: {error!r:.600}", flush=True)

    def time(self, what: str, measure: Callable[[], float]) -> float | None:
        with self.attempt(what):
            return measure()
        return None

    def row(self, name: str, *values: str | int | float | None) -> None:
        texts = [
            "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
            for value in values
        ]
        cells = [text.rjust(width) for text, width in zip(texts, self._widths[1:], strict=True)]
        print(name.ljust(self._widths[0]), *cells, flush=True)
