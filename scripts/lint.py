"""The formatters and linters, in checking mode."""

from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import fetch
from scripts.build import BUILD
from scripts.shell import ROOT, capture, say, succeeds

SOURCE_FOLDERS = ("include", "src", "balance", "kernels", "tests", "examples", "bindings", "bench")


def _sources(*suffixes: str) -> list[Path]:
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in files if path.suffix in suffixes)


def _clang_tidy() -> bool:
    """Checks what the C and C++ compilers build. nvcc's warnings, as errors, cover the rest."""
    program = fetch.llvm_tool("clang-tidy")
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    compiled = {(BUILD / command["file"]).resolve() for command in commands}

    def clean(source: Path) -> bool:
        result = capture(program, "--quiet", "-p", BUILD, source)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(clean, compiled.intersection(_sources(".c", ".cpp")))))


def failing_linters(python: Path) -> list[str]:
    """Runs them all, so that one run shows every finding."""
    formatted = _sources(".h", ".c", ".cpp", ".cu", ".cuh")
    clang_format = fetch.llvm_tool("clang-format")
    linters = {
        "clang-format": lambda: succeeds(clang_format, "--dry-run", "--Werror", *formatted),
        "ruff check": lambda: succeeds(python, "-m", "ruff", "check"),
        "ruff format": lambda: succeeds(python, "-m", "ruff", "format", "--check"),
        "mypy": lambda: succeeds(python, "-m", "mypy"),
        "clang-tidy": _clang_tidy,
    }
    failing = []
    for name, passes in linters.items():
        say(f"running {name}")
        if not passes():
            failing.append(name)
    return failing
