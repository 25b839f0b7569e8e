"""Tests and lints the Rust binding."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts import build, fetch
from scripts.shell import ROOT, output, say
from scripts.suites import SKIPPED_STATUS, write_junit

CRATE = ROOT / "bindings/rust"
TARGET = fetch.TOOLS / "cargo-target"
_OUTCOMES = {"ok": "passed", "ignored": "skipped"}


def _has_cargo() -> bool:
    found = bool(shutil.which("cargo")) and int(output("cargo", "--version").split(".")[1]) >= 85
    if not found:
        say("found no Rust 1.85 or later: install it, with clippy and rustfmt")
    return found


def _cargo(arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "CARGO_TARGET_DIR": str(TARGET), **variables}
    command = ["cargo", *arguments.split()]
    result = subprocess.run(command, cwd=CRATE, env=environment, stdout=subprocess.PIPE, text=True)
    print(result.stdout, end="", flush=True)
    return result


def lint() -> bool:
    if not _has_cargo():
        return False
    clippy = "clippy --locked --all-targets {} -- -D warnings"
    checks = ["fmt --check", clippy.format(""), clippy.format("--all-features")]
    return not sum(_cargo(check).returncode != 0 for check in checks)


def _outcomes(library_folder: Path, gpu: bool) -> dict[str, str]:
    """Each case's, in cargo's words."""
    variables = {
        name: os.pathsep.join(filter(None, [str(library_folder), os.environ.get(name)]))
        for name in ("LD_LIBRARY_PATH", "LIBRARY_PATH")
    }
    variables["RUSTC_BOOTSTRAP"] = "1"  # else rustdoc takes any error for the expected one
    passed = {}
    for name, features in {"example, loading": "", "example, linked": "--features link"}.items():
        example = _cargo(f"run --locked --example layer {features}", **variables)
        passed[name] = example.returncode == 0
    outcomes = {name: "ok" if good else "FAILED" for name, good in passed.items()}
    for kind in ("--tests -- --include-ignored" if gpu else "--tests", "--doc"):
        tests = _cargo(f"test --locked --no-fail-fast {kind}", **variables)
        cases = dict(re.findall(r"^test (.+) \.\.\. (\w+)", tests.stdout, re.MULTILINE))
        if not cases or (tests.returncode != 0 and "FAILED" not in cases.values()):
            cases[kind] = "FAILED"
        outcomes |= cases
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libmoekern.so")
    parser.add_argument("--cuda", action="store_true", help="it has the CUDA back end")
    parser.add_argument("--junitxml", type=Path, help="where to write a report of the cases")
    options = parser.parse_args()
    if not _has_cargo():
        return SKIPPED_STATUS
    gpu = options.cuda and build.gpu_architecture() is not None
    outcomes = _outcomes(options.library.absolute().parent, gpu)
    cases = [(name, _OUTCOMES.get(word, "failed")) for name, word in outcomes.items()]
    if options.junitxml:
        write_junit(options.junitxml, cases)
    return int(any(outcome == "failed" for _, outcome in cases))


if __name__ == "__main__":
    sys.exit(main())
