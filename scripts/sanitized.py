"""Builds the CPU back end and tests/sanitized/ with clang's sanitizers, and runs the programs."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from scripts import fetch
from scripts.shell import ROOT, Missing, main, output, succeeds

CLANG = "clang++-22"
TESTS = ROOT / "tests/sanitized"
PROGRAMS = ("fuzzer", "allocations", "threads")

# Warnings are the business of the ordinary build.
COMMON = "-std=c++20 -w -gline-tables-only -ffp-contract=off -fpch-instantiate-templates"
ADDRESS = "-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
COVERAGE = "-fsanitize-coverage=inline-8bit-counters,pc-table"
THREAD = "-O0 -fsanitize=thread"
INSTRUCTION_SETS = {
    "avx2.cpp": "-mavx2 -mfma -mf16c",
    "avx512.cpp": "-mfma -mf16c -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    "neon.cpp": "-march=armv8.2-a+dotprod",
}
# Short allocation stacks and a small quarantine keep a run cheap.
ASAN_OPTIONS = "malloc_context_size=2:quarantine_size_mb=4:detect_stack_use_after_return=0"
# A loop that turns more often is slower and seldom new, so counters are off. So is the search for
# leaks after each run, where the target counts blocks itself; that at the end stays.
FUZZER_OPTIONS = """-max_len=512 -len_control=0 -use_counters=0 -entropic_scale_per_exec_time=1
    -detect_leaks=0 -timeout=60 -verbosity=0 -print_funcs=0 -print_final_stats=1"""

RULES = f"""
rule compile
  command = {CLANG} {COMMON} $flags -iquote $root/tests/software_amx -I$root -I$root/include $
    -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Instrumenting $out
rule link
  command = {CLANG} $flags $in -o $out
  description = Linking $out
"""


def _library() -> list[Path]:
    folders = ("src", "kernels/cpu", "kernels/host")
    sources = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.cpp"))
    foreign = {"neon.cpp"} if os.uname().machine == "x86_64" else {"avx2.cpp", "avx512.cpp"}
    return [source for source in sources if source.name not in foreign]


def _ninja_file() -> str:
    lines = [f"root = {ROOT}", RULES]

    def build(target: str, rule: str, inputs: str, flags: str) -> str:
        lines.append(f"build {target}: {rule} {inputs}\n  flags = {flags}")
        return target

    def objects(header: str, flags: str, sources: Iterable[Path]) -> list[str]:
        def one(source: Path) -> str:
            own = INSTRUCTION_SETS.get(source.name, f"-include-pch {header}")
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
        own = objects(address, ADDRESS, [TESTS / f"{name}.cpp"])
        build(name, "link", " ".join([*own, *common]), flags)
    parts = objects(thread, THREAD, [TESTS / "threads.cpp", *_library()])
    build("threads", "link", " ".join(parts), THREAD)
    return "\n".join([*lines, ""])


def run(place: str, program: str, *arguments: str) -> bool:
    """Builds a program and runs it in its folder, where libFuzzer keeps what it finds."""
    runtimes = shutil.which(CLANG) and Path(output(CLANG, "-print-resource-dir").strip())
    if not (runtimes and any(runtimes.rglob("libclang_rt.fuzzer*.a"))):
        raise Missing(f"found no {CLANG} with its runtimes (in Debian, libclang-rt-22-dev)")
    fetch.build_tools()
    folder = Path(place).resolve()
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(_ninja_file())
    if not succeeds("ninja", "-C", folder, program):
        return False
    # The linker's package has addr2line, whereas clang's lacks its own symbolizer.
    symbolizer = f"external_symbolizer_path={shutil.which('addr2line')}"
    for variable, ours in {
        "ASAN_OPTIONS": f"{ASAN_OPTIONS}:{symbolizer}",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f"halt_on_error=1:{symbolizer}",
    }.items():
        os.environ[variable] = f"{ours}:{os.getenv(variable, '')}"
    options = FUZZER_OPTIONS.split() if program == "fuzzer" else []
    return succeeds(f"./{program}", *options, *arguments, folder=folder)


if __name__ == "__main__":
    main(run)
