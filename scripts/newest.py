"""The suite `newest`: the tests that depend on transformers' code, with its newest release.

The suite `python` runs them with the oldest that the package allows.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from scripts import fetch
from scripts.shell import ROOT, say, succeeds
from scripts.suites import PYTEST_FOLDERS

_TESTS = (
    "block_changes",
    "checkpoint_keys",
    "choice",
    "experts_classes",
    "families",
    "hook",
    "hook_compile",
    "hook_libraries",
    "models",
)


def main(arguments: Sequence[str]) -> int:
    """`arguments` are pytest's."""
    python = fetch.python_with(*fetch.TEST_PACKAGES)
    if not fetch.put_on_python_path(python, ROOT / "scripts/newest.txt", "newest"):
        say("pip could not fetch the newest transformers")
        return 1
    os.environ["HF_HUB_OFFLINE"] = "1"  # from_pretrained looks for kernels on the Hub
    files = [f"{PYTEST_FOLDERS['python']}/test_{name}.py" for name in _TESTS]
    return 0 if succeeds(python, "-m", "pytest", "-q", "-m", "not model", *files, *arguments) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
