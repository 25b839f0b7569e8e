"""The formatters and linters, in checking mode."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts import build, fetch, go, rust
from scripts.shell import ROOT, Stop, output, say, succeeds

FOLDERS = ("include", "src", "kernels", "tests", "examples", "bindings", "bench")
SUPPRESSIONS = ROOT / "scripts/tidy_suppressions.txt"


def _sources(*suffixes: str) -> list[Path]:
    files = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in files if path.suffix in suffixes)


def _llvm_tool(name: str, major: int) -> Path:
    """Other releases give other verdicts."""
    for program in (f"{name}-{major}", name):
        if fetch.version(program)[:1] == (major,):
            return Path(str(shutil.which(program))).resolve()
    return fetch.program(name, f"llvm-{major}", f"clang-tools={major}")


@contextmanager
def clang_tidy(files: Sequence[Path] = ()) -> Iterator[Callable[[], bool]]:
    """Starts it at low priority. Gives a function that waits, and prints any findings."""
    build.configure_with_tests()
    output("ninja", "-C", build.BUILD, "build.ninja")  # refreshes the compile commands
    wanted = {file.resolve() for file in files or _sources(".c", ".cpp")}
    commands: dict[Path, dict[str, str]] = {}  # one each, even if two targets build a source
    for entry in json.loads((build.BUILD / "compile_commands.json").read_text()):
        # Clang cannot read GCC's precompiled headers, and without them a missing #include shows.
        entry["command"] = re.sub(r" -fpch-preprocess -include \S+", "", entry["command"])
        if (source := (build.BUILD / entry["file"]).resolve()) in wanted:
            commands.setdefault(source, entry)
    if files and (unknown := wanted - commands.keys()):
        raise Stop(f"cannot lint {min(unknown)}: it must be a C or C++ source that the build lists")
    tidy = _llvm_tool("clang-tidy", 22)
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        runner = ["nice", "-n19", f"{tidy.parent}/run-clang-tidy", f"-clang-tidy-binary={tidy}"]
        options = [f"-p={folder}", f"-j={len(os.sched_getaffinity(0))}", "-quiet", "-hide-progress"]
        options += [f"-extra-arg=--warning-suppression-mappings={SUPPRESSIONS}"]
        process = subprocess.Popen([*runner, *options], stdout=log, stderr=log, cwd=ROOT)

        def passes() -> bool:
            if process.wait() != 0:
                print(Path(log.name).read_text(), flush=True)
            return process.returncode == 0

        try:
            yield passes
        finally:
            process.terminate()


def failures(steps: dict[str, Callable[[], bool]]) -> list[str]:
    """Runs every step, so that one run shows every finding."""
    failed = []
    for name, step in steps.items():
        say(f"running {name}")
        try:
            failed += [] if step() else [name]
        except Stop as stop:
            say(str(stop))
            failed.append(name)
    say(f"FAILED: {', '.join(failed)}" if failed else "all of them passed")
    return failed


def linters(tidy: Callable[[], bool]) -> dict[str, Callable[[], bool]]:
    def module(*arguments: str) -> Callable[[], bool]:
        packages = (*fetch.BENCH_PACKAGES, "ruff", "mypy", "pycparser")
        return lambda: succeeds(fetch.python_with(*packages), "-m", *arguments)

    formatted = ["--dry-run", "--Werror", *map(str, _sources(".h", ".c", ".cpp", ".cu", ".cuh"))]
    clippy = ["clippy", "--locked", "--all-targets"]
    return {
        "clang-format": lambda: succeeds(_llvm_tool("clang-format", 14), *formatted),
        "ruff check": module("ruff", "check"),
        "ruff format": module("ruff", "format", "--check"),
        "mypy": module("mypy"),
        "gofmt": go.is_formatted,
        "go vet": lambda: go.go(str(build.LIBRARY), "vet", "./..."),
        "rustfmt": lambda: rust.cargo("fmt", "--check"),
        "clippy": lambda: rust.cargo(*clippy, "--", "-Dwarnings"),
        "clippy, linked": lambda: rust.cargo(*clippy, "--all-features", "--", "-Dwarnings"),
        "clang-tidy": tidy,
    }
