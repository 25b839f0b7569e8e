"""Builds, runs and checks moekern. Tools that the machine lacks are fetched into .tools/."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from scripts import build, fetch, lint, sanitized, suites, tidy
from scripts.fetch import BENCH_PACKAGES, BINDING_PACKAGES, TEST_PACKAGES
from scripts.shell import ROOT, Stop, say, succeeds
from scripts.suites import PYTEST_FOLDERS

BENCH_MODULES = ("linear", "recipes", "formats", "balance", "exchange")
SCRIPTED_SUITES = ("formats", "newest")
SUITES = ("native", *PYTEST_FOLDERS, *SCRIPTED_SUITES)


def run_demo() -> bool:
    folder = build.BUILD
    if build.gpu_architecture():
        build.configure(folder)
    else:
        say("found no GPU, so the demo runs on the CPU and CUDA is not built")
        folder = ROOT / "build-cpu"
        build.configure(folder, "-Dcuda=disabled")
    build.compile_targets(folder, "examples/demo")
    return succeeds(folder / "examples/demo")


def run_tests(chosen: Sequence[str]) -> suites.Tally:
    tally: suites.Tally = Counter()
    try:
        if "native" in chosen:
            build.configure_with_tests()
            build.compile_targets(build.BUILD)
            tally += suites.run_native()
        else:
            build.build_library()
        build.expose_to_python()
        for name, folder in PYTEST_FOLDERS.items():
            if name in chosen:
                tally += suites.run_pytest(fetch.python_with(*TEST_PACKAGES), folder)
        for name in SCRIPTED_SUITES:
            if name in chosen:
                tally += suites.run_script(name)
    except Stop as stop:
        say(str(stop))
        tally["failed"] += 1
    return tally


def report(tally: suites.Tally) -> bool:
    print(suites.summary(tally), flush=True)
    return tally["failed"] == 0


def run_python(packages: Sequence[str], *arguments: str) -> bool:
    """Runs a program that uses the binding."""
    python = fetch.python_with(*packages)
    build.build_library()
    build.expose_to_python()
    return succeeds(python, *arguments)


def run_bench(arguments: Sequence[str]) -> bool:
    if arguments and arguments[0] in BENCH_MODULES:
        return run_python(BENCH_PACKAGES, "-m", f"bench.{arguments[0]}", *arguments[1:])
    return run_python(BENCH_PACKAGES, "-m", "bench", *arguments)


def start_clang_tidy(files: Sequence[Path] = ()) -> AbstractContextManager[Callable[[], bool]]:
    build.configure_with_tests()
    build.refresh(build.BUILD)
    return tidy.started([file.resolve() for file in files] or lint.sources(".c", ".cpp"))


def run_clang_tidy(files: Sequence[Path]) -> bool:
    with start_clang_tidy(files) as passes:
        for file in files:
            if not tidy.is_compiled(file.resolve()):
                raise Stop(f"cannot lint {file}: it must be a C or C++ source that the build lists")
        return passes()


def run_linters(clang_tidy: Callable[[], bool]) -> bool:
    python = fetch.python_with(*BENCH_PACKAGES, "ruff", "mypy", "pycparser")
    failing = lint.failing_linters(python, clang_tidy)
    say(f"failed: {', '.join(failing)}" if failing else "the linters found nothing")
    return not failing


def check_abi(update: bool) -> bool:
    build.build_library()
    flags = ["--update"] if update else []
    return succeeds(fetch.python_with("pycparser"), "-m", "scripts.abi", build.LIBRARY, *flags)


def _passes(step: Callable[[], bool]) -> bool:
    try:
        return step()
    except Stop as stop:
        say(str(stop))
        return False


def check_everything() -> bool:
    """clang-tidy runs from the start, on whatever the other steps leave of the cores."""
    tally: suites.Tally = Counter(failed=1)  # stands if the tests cannot start
    try:
        with start_clang_tidy() as clang_tidy:
            tally = run_tests(SUITES)
            verdicts = {
                "test": tally["failed"] == 0,
                "abi": _passes(lambda: check_abi(update=False)),
                "lint": _passes(lambda: run_linters(clang_tidy)),
            }
    except Stop as stop:
        say(str(stop))
        return report(tally)
    failing = [name for name, passed in verdicts.items() if not passed]
    if failing:
        say(f"FAILED: {', '.join(failing)}")
    return report(tally) and not failing


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run one layer from C, on the GPU if there is one")
    test = commands.add_parser("test", help="build in build/ and run every test")
    test.add_argument("--only", nargs="+", choices=SUITES, default=SUITES, help="these suites")
    modules = ", ".join(BENCH_MODULES)
    commands.add_parser("bench", help=f"run the layer's benchmark, or one of {modules}; see --help")
    commands.add_parser("generate", help="run a Hugging Face model; see ./dev generate --help")
    commands.add_parser("lint", help="run the formatters and linters of every language")
    some = commands.add_parser("tidy", help="run clang-tidy alone, on some sources")
    some.add_argument("files", nargs="+", type=Path, help="C or C++ sources that the build lists")
    check = commands.add_parser("abi", help="compare the ABI with the baseline in abi/")
    check.add_argument("--update", action="store_true", help="record the present ABI instead")
    commands.add_parser("declarations", help="rewrite the files generated from moekern.h")
    fuzz = commands.add_parser("fuzz", help="fuzz the ABI on the CPU, under ASan and UBSan")
    fuzz.add_argument("--runs", type=int, default=10_000_000, help="default: %(default)s")
    commands.add_parser("check", help="test, abi and lint in one, sharing the cores")
    return parser


def _dispatch(arguments: Sequence[str]) -> bool:
    # These two parse their own arguments.
    if arguments and arguments[0] == "bench":
        return run_bench(arguments[1:])
    if arguments and arguments[0] == "generate":
        return run_python(BINDING_PACKAGES, "examples/python/generate.py", *arguments[1:])
    options = _parser().parse_args(arguments)
    if options.command == "test":
        return report(run_tests(options.only))
    if options.command == "abi":
        return check_abi(options.update)
    if options.command == "declarations":
        return succeeds(fetch.python_with("pycparser"), "-m", "scripts.declarations")
    if options.command == "fuzz":
        return sanitized.fuzz(options.runs)
    if options.command == "lint":
        with start_clang_tidy() as clang_tidy:
            return run_linters(clang_tidy)
    if options.command == "tidy":
        return run_clang_tidy(options.files)
    return run_demo() if options.command == "demo" else check_everything()


def main(arguments: Sequence[str]) -> int:
    try:
        return 0 if _passes(lambda: _dispatch(arguments)) else 1
    except KeyboardInterrupt:
        return 130
