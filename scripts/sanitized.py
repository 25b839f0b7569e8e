"""Builds the CPU back end and tests/sanitized/ with clang's sanitizers, and runs the programs."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from scripts import fetch
from scripts.build import BUILD
from scripts.shell import ROOT, capture, say, succeeds
from scripts.suites import SKIPPED_STATUS

CLANG = "clang++-22"
MISSING = f"found no {CLANG} with its sanitizers' runtimes (in Debian, libclang-rt-22-dev)"
TESTS = ROOT / "tests/sanitized"
PROGRAMS = ("fuzzer", "allocations", "threads")
SEEDED_RUNS = 50_000

# Warnings are the business of the ordinary build.
COMMON = "-std=c++20 -w -gline-tables-only -ffp-contract=off -fpch-instantiate-templates"
ADDRESS = "-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
COVERAGE = "-fsanitize-coverage=inline-8bit-counters,pc-table"
THREAD = "-O0 -fsanitize=thread"
# Short allocation stacks and a small quarantine keep a run cheap.
ASAN_OPTIONS = "malloc_context_size=2:quarantine_size_mb=4:detect_stack_use_after_return=0"

RULES = f"""
rule compile
  command = {CLANG} {COMMON} $flags -I$root -I$root/include -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Instrumenting $out
rule link
  command = {CLANG} $flags $in -o $out
  description = Linking $out
"""


def is_available() -> bool:
    return bool(shutil.which(CLANG)) and any(
        Path(capture(CLANG, "-print-resource-dir").stdout.strip()).rglob("libclang_rt.fuzzer*.a")
    )


def _library() -> list[Path]:
    folders = ("src", "kernels/cpu", "kernels/host")
    sources = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.cpp"))
    avx2 = ROOT / "kernels/cpu/isa/avx2.cpp"
    sources.remove(avx2)
    return [*sources, avx2] if os.uname().machine == "x86_64" else sources


def _ninja_file() -> str:
    lines = [f"root = {ROOT}", RULES]

    def build(output: str, rule: str, inputs: str, flags: str) -> str:
        lines.append(f"build {output}: {rule} {inputs}\n  flags = {flags}")
        return output

    def objects(header: str, flags: str, sources: Iterable[Path]) -> list[str]:
        def one(source: Path) -> str:
            own = f"-include-pch {header}"
            if source.name == "avx2.cpp":
                own = "-mavx2 -mfma -mf16c"
            name = source.relative_to(ROOT)
            return build(
                f"{header}.p/{name}.o", "compile", f"$root/{name} | {header}", f"{flags} {own}"
            )

        return list(map(one, sources))

    def precompiled(name: str, flags: str) -> str:
        return build(
            name, "compile", "$root/tests/sanitized/precompiled.h", f"{flags} -xc++-header"
        )

    address, thread = precompiled("address.pch", ADDRESS), precompiled("thread.pch", THREAD)
    # The heap is called before ASan is ready.
    heap = build("heap.o", "compile", "$root/tests/sanitized/heap.cpp", "-O1")
    own_parts = (*PROGRAMS, "heap", "limits_test")
    scenarios = sorted(path for path in TESTS.glob("*.cpp") if path.stem not in own_parts)
    common = [heap, *objects(address, ADDRESS, scenarios)]
    common += objects(address, f"{ADDRESS} {COVERAGE}", _library())
    for name, flags in (("fuzzer", f"{ADDRESS} -fsanitize=fuzzer"), ("allocations", ADDRESS)):
        main = objects(address, ADDRESS, [TESTS / f"{name}.cpp"])
        build(name, "link", " ".join([*main, *common]), flags)
    parts = objects(thread, THREAD, [TESTS / "threads.cpp", *_library()])
    build("threads", "link", " ".join(parts), THREAD)
    return "\n".join([*lines, ""])


def run(folder: Path, program: str, arguments: Sequence[str] = ()) -> bool:
    """Builds a program and runs it in its folder, where libFuzzer keeps what it finds."""
    fetch.build_tools()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(_ninja_file())
    if not succeeds("ninja", "-C", folder, program):
        return False
    # The linker's package has addr2line, whereas clang's lacks its own symbolizer.
    symbolizer = f"external_symbolizer_path={shutil.which('addr2line')}"
    environment = {
        "ASAN_OPTIONS": f"{ASAN_OPTIONS}:{symbolizer}",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f"halt_on_error=1:{symbolizer}",
        **os.environ,
    }
    return subprocess.run([f"./{program}", *arguments], cwd=folder, env=environment).returncode == 0


def _fuzzer_options(runs: int) -> list[str]:
    return [
        f"-runs={runs}",
        "-max_len=512",
        "-len_control=0",
        "-use_counters=0",  # a loop that turns more often is slower, and seldom new
        "-entropic_scale_per_exec_time=1",
        "-detect_leaks=0",  # after each run, where the target counts blocks; still at the end
        "-timeout=60",
        "-verbosity=0",
        "-print_funcs=0",
        "-print_final_stats=1",
    ]


def fuzz(runs: int) -> bool:
    """With a new seed, and the corpus of earlier runs."""
    if not is_available():
        say(MISSING)
        return False
    folder = BUILD / "sanitized"
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    return run(folder, "fuzzer", [*_fuzzer_options(runs), "corpus"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build")
    parser.add_argument("program", choices=PROGRAMS)
    options = parser.parse_args()
    if not is_available():
        say(MISSING)
        return SKIPPED_STATUS
    seeded = [*_fuzzer_options(SEEDED_RUNS), "-seed=1"] if options.program == "fuzzer" else []
    return 0 if run(options.folder.resolve(), options.program, seeded) else 1


if __name__ == "__main__":
    sys.exit(main())
