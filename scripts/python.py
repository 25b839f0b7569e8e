"""The Python binding's tests for Meson: `python -m scripts.python SUITE LIBRARY [pytest's]`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from scripts import fetch
from scripts.shell import succeeds
from scripts.suites import PYTEST_FOLDERS

_SUITES = {
    "python": (PYTEST_FOLDERS["python"], fetch.TEST_PACKAGES),
    "header": ("tests/header", ("pycparser", "pytest")),
    "wheel": ("tests/wheel", ("build", "pytest")),
}


def main(suite: str, library: str, *arguments: str) -> int:
    folder, packages = _SUITES[suite]
    os.environ["MOEKERN_LIBRARY"] = str(Path(library).resolve())
    return (
        0 if succeeds(fetch.python_with(*packages), "-m", "pytest", "-q", folder, *arguments) else 1
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
