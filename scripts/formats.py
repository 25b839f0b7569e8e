"""The suite `formats`: fetches the packages of the formats' makers, and runs pytest with them."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from scripts import fetch
from scripts.shell import ROOT, say, succeeds

SUITE = ROOT / "tests/formats"


def _installed(python: Path, paragraph: str) -> Path:
    """The folder of one paragraph of the requirements. It is absent if pip fails."""
    wanted = re.findall(r"^[^#\s]+", paragraph, re.MULTILINE)
    folder = fetch.TOOLS / "makers" / hashlib.sha256(f"{python}{wanted}".encode()).hexdigest()[:12]
    if not folder.exists():
        say(f"fetching {' '.join(wanted)} into .tools/makers")
        options = ["--quiet", "--no-cache-dir", "--no-compile", "--no-deps", "--retries=1"]
        options += ["--ignore-requires-python"]  # gpt-oss asks for more than its reader needs
        if not succeeds(python, "-m", "pip", "install", *options, "--target", folder, *wanted):
            say("pip failed, so the tests that need these are skipped")
    return folder


def main(arguments: Sequence[str]) -> int:
    """`arguments` are pytest's."""
    python = fetch.python_with(*fetch.BINDING_PACKAGES, "pytest")
    paragraphs = (SUITE / "requirements.txt").read_text().split("\n\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(str(_installed(python, p)) for p in paragraphs)
    return 0 if succeeds(python, "-m", "pytest", "-q", SUITE, *arguments) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
