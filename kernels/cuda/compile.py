"""Runs nvcc, and fails if ptxas reports that it made a kernel slow.

ptxas only mentions spilled registers and serialised wgmma in passing, and either costs a GEMM much
of its speed. Spills fail only with the compilers and targets that the project keeps free of them,
so that a user's build cannot fail on one that no test would have caught.
"""

import re
import subprocess
import sys
from collections.abc import Iterable

SPILL = re.compile(r"\b[1-9]\d* bytes (spill|stack frame)")
WATCHED = ("sm_80", "sm_90a")
FREE_OF_SPILLS = {"release 13.0,": WATCHED, "release 12.8,": ("sm_90a",)}


def spills(report: str, targets: Iterable[str]) -> bool:
    runs = report.split("bytes gmem")  # with which each run of ptxas opens its statistics
    return any(SPILL.search(run) for name in targets for run in runs if f"'{name}'" in run)


def is_slow(report: str, banner: str) -> bool:
    """`banner` is what nvcc says of its version."""
    return "Potential Performance Loss" in report or any(
        spills(report, targets) for release, targets in FREE_OF_SPILLS.items() if release in banner
    )


def main(command: list[str]) -> int:
    result = subprocess.run(
        [*command, "-Xptxas=--verbose"], capture_output=True, text=True, check=False
    )
    report = result.stdout + result.stderr
    banner = subprocess.check_output([command[0], "--version"], text=True)
    if result.returncode or is_slow(report, banner):
        print(report, file=sys.stderr)
        return result.returncode or 1
    if spills(report, WATCHED):
        print(f"warning: {command[-1]} spills registers, so it may be slower", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
