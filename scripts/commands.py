"""Builds, runs and checks moekern. Tools that the machine lacks are fetched into .tools/."""

import argparse
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from scripts import build, fetch, ggml, lint, python, release, sanitized, sass, suites
from scripts.shell import REQUIRE_GPU, ROOT, Stop, prepend, say, succeeds

BENCH_MODULES = (
    "peers",
    "cpu",
    "blocks",
    "sweep",
    "linear",
    "recipes",
    "formats",
    "lossless",
    "balance",
    "exchange",
)
NAMED_SUITES = ("python", "bench", "formats", "newest", "vllm", "sglang")
SUITES = ("native", *NAMED_SUITES)  # "native" is all that Meson has beside those


def run_demo() -> bool:
    folder, options = build.BUILD, []
    if not build.gpu_architecture():
        say("found no GPU, so the demo runs on the CPU and CUDA is not built")
        folder, options = ROOT / "build-cpu", ["-Dcuda=disabled"]
    build.configure(folder, *options)
    build.compile_targets(folder, "examples/demo")
    return succeeds(folder / "examples/demo")


def run_tests(chosen: Sequence[str]) -> Counter[str]:
    try:
        if "native" in chosen:
            build.configure_with_tests()
            build.compile_targets(build.BUILD)
            selection = [f"--no-suite={name}" for name in NAMED_SUITES if name not in chosen]
        else:
            build.build_library()
            selection = [f"--suite={name}" for name in chosen]
        for name in python.SUITES.keys() & chosen:  # a download is no part of a suite's time limit
            fetch.python_with(*python.SUITES[name][1])
    except Stop as stop:
        say(str(stop))
        return Counter(failed=1)
    return suites.run(build.BUILD, selection)


def report(tally: Counter[str]) -> bool:
    print(", ".join(f"{tally[outcome]} {outcome}" for outcome in suites.OUTCOMES), flush=True)
    return tally["failed"] == 0


def run_python(packages: Sequence[str], *arguments: str) -> bool:
    """Runs a program that needs the built library."""
    interpreter = fetch.python_with(*packages)
    build.build_library()
    build.expose_to_python(build.LIBRARY)
    return succeeds(interpreter, *arguments)


def run_bench(module: str, options: Sequence[str]) -> bool:
    """Only `peers` installs the GPU's peers. The others that time them use what it has left."""
    helps = bool({"-h", "--help"} & set(options))
    if module == "bench.cpu" and not helps and ggml.is_wanted(options):
        ggml.expose()
    if module in ("bench", "bench.formats", "bench.peers"):
        installs = module == "bench.peers" and not helps
        if installs and not build.gpu_architecture():
            say("found no GPU, so its peers are not installed")
            installs = False
        python.expose_peers(installs)
    return run_python(fetch.BENCH_PACKAGES, "-m", module, *options)


def check_abi(*flags: str) -> bool:
    return run_python(["pycparser"], "-m", "scripts.abi", str(build.LIBRARY), *flags)


def check_everything() -> bool:
    """clang-tidy runs from the start, on whatever the other steps leave of the cores."""
    try:
        with lint.clang_tidy() as tidy:
            tally = run_tests(SUITES)
            steps = {"test": lambda: not tally["failed"], "abi": check_abi, **lint.linters(tidy)}
            failed = lint.failures(steps)
    except Stop as stop:
        say(str(stop))
        return report(Counter(failed=1))
    return report(tally) and not failed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev", description=__doc__)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("demo", help="run one layer from C, on the GPU if there is one")
    test = add("test", help="build in build/ and run every test")
    test.add_argument("--only", nargs="+", choices=SUITES, default=SUITES, help="these suites")
    test.add_argument("--require-gpu", action="store_true", help="fail if no GPU works")
    add("bench", help=f"run the layer's benchmark, or one of {', '.join(BENCH_MODULES)}")
    add("generate", help="run a Hugging Face model; see ./dev generate --help")
    add("lint", help="run the formatters and linters of every language")
    tidy = add("tidy", help="run clang-tidy alone, on some sources")
    tidy.add_argument("files", nargs="+", type=Path, help="C or C++ sources that the build lists")
    abi = add("abi", help="compare the ABI with the baseline in abi/")
    abi.add_argument("--update", action="store_true", help="record the present ABI instead")
    add("declarations", help="rewrite the files that are generated from moekern.h")
    compare = add("sass", help="compare each GPU kernel's machine code in two builds")
    compare.add_argument("old", type=Path, help="a libmoekern.so")
    compare.add_argument("new", type=Path, help="another")
    fuzz = add("fuzz", help="fuzz the ABI on the CPU, under ASan and UBSan")
    fuzz.add_argument("--runs", type=int, default=10_000_000, help="default: %(default)s")
    ship = add("release", help="build and check the wheels and archives, in dist/")
    ship.add_argument("--only", nargs="+", choices=release.VARIANTS, default=release.VARIANTS)
    add("check", help="test, abi and lint in one, sharing the cores")
    return parser


def dispatch(*arguments: str) -> bool:
    match arguments:  # these parse their own arguments
        case "bench", module, *rest if module in BENCH_MODULES:
            return run_bench(f"bench.{module}", rest)
        case "bench", *rest:
            return run_bench("bench", rest)
        case "generate", *rest:
            return run_python(fetch.BINDING_PACKAGES, "examples/python/generate.py", *rest)
    options = _parser().parse_args(arguments)
    if options.command == "test":
        if options.require_gpu:
            os.environ[REQUIRE_GPU] = "1"
        return report(run_tests(options.only))
    if options.command == "abi":
        return check_abi("--update") if options.update else check_abi()
    if options.command == "release":
        return release.make(options.only)
    if options.command == "declarations":
        return succeeds(fetch.python_with("pycparser"), "-m", "scripts.declarations")
    if options.command == "sass":
        if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
            prepend("PATH", fetch.program("cuobjdump", "sass", "cuda-cuobjdump=13.2").parent)
        return sass.compare(options.old.resolve(), options.new.resolve())
    if options.command == "fuzz":
        return sanitized.run(
            f"{build.BUILD}/sanitized", "fuzzer", f"-runs={options.runs}", "corpus"
        )
    if options.command in ("lint", "tidy"):
        with lint.clang_tidy(getattr(options, "files", ())) as tidy:
            return tidy() if options.command == "tidy" else not lint.failures(lint.linters(tidy))
    return run_demo() if options.command == "demo" else check_everything()
