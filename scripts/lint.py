"""The formatters and linters, in checking mode."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from scripts import fetch, go, rust
from scripts.shell import ROOT, say, succeeds

SOURCE_FOLDERS = ("include", "src", "balance", "kernels", "tests", "examples", "bindings", "bench")


def sources(*suffixes: str) -> list[Path]:
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in files if path.suffix in suffixes)


def failing_linters(python: Path, clang_tidy: Callable[[], bool]) -> list[str]:
    """Runs them all, so that one run shows every finding."""
    formatted = sources(".h", ".c", ".cpp", ".cu", ".cuh")
    clang_format = fetch.llvm_tool("clang-format")
    linters = {
        "clang-format": lambda: succeeds(clang_format, "--dry-run", "--Werror", *formatted),
        "ruff check": lambda: succeeds(python, "-m", "ruff", "check"),
        "ruff format": lambda: succeeds(python, "-m", "ruff", "format", "--check"),
        "mypy": lambda: succeeds(python, "-m", "mypy"),
        "gofmt and go vet": go.lint,
        "rustfmt and clippy": rust.lint,
        "clang-tidy": clang_tidy,
    }
    failing = []
    for name, passes in linters.items():
        say(f"running {name}")
        if not passes():
            failing.append(name)
    return failing
