"""Runs nvcc, and fails if ptxas reports that it made a kernel slow.

ptxas only mentions spilled registers and serialised wgmma in passing, and either costs a GEMM much
of its speed.
"""

import re
import subprocess
import sys

SLOW = re.compile(r"Potential Performance Loss|\b[1-9]\d* bytes (spill|stack frame)")


def main(command: list[str]) -> int:
    result = subprocess.run(
        [*command, "-Xptxas=--verbose"], capture_output=True, text=True, check=False
    )
    report = result.stdout + result.stderr
    if result.returncode == 0 and not SLOW.search(report):
        return 0
    print(report, file=sys.stderr)
    return result.returncode or 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
