"""Runs nvcc, and fails if ptxas reports that it made a kernel slow.

ptxas only mentions spilled registers and serialised wgmma in passing, and either costs a GEMM much
of its speed. Spills count only on the architectures that `./dev test` builds, so that a user's
build cannot fail on one that no test would have caught.
"""

import re
import subprocess
import sys

SPILL = re.compile(r"\b[1-9]\d* bytes (spill|stack frame)")
TESTED = ("'sm_80'", "'sm_90a'")


def is_slow(report: str) -> bool:
    runs = report.split("bytes gmem")  # with which each run of ptxas opens its statistics
    return "Potential Performance Loss" in report or any(
        SPILL.search(run) for run in runs if any(name in run for name in TESTED)
    )


def main(command: list[str]) -> int:
    result = subprocess.run(
        [*command, "-Xptxas=--verbose"], capture_output=True, text=True, check=False
    )
    report = result.stdout + result.stderr
    if result.returncode == 0 and not is_slow(report):
        return 0
    print(report, file=sys.stderr)
    return result.returncode or 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
