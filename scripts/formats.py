"""The suite `formats`: fetches the packages of the formats' makers, and runs pytest with them."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from scripts import fetch
from scripts.shell import ROOT, say, succeeds

SUITE = ROOT / "tests/formats"


def main(arguments: Sequence[str]) -> int:
    """`arguments` are pytest's."""
    python = fetch.python_with(*fetch.BINDING_PACKAGES, "pytest")
    if not fetch.put_on_python_path(python, SUITE / "requirements.txt", "makers"):
        say("pip failed, so the tests that need what it lacks are skipped")
    return 0 if succeeds(python, "-m", "pytest", "-q", SUITE, *arguments) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
