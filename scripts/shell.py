"""Running programs from the root of the checkout."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = ROOT / "include/moekern.h"


class Stop(Exception):
    """The command cannot go on. The message says why, and what would help."""


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT).returncode == 0


def run(*command: str | Path, failure: str) -> None:
    if not succeeds(*command):
        raise Stop(failure)


def capture(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def output(*command: str | Path) -> str:
    result = capture(*command)
    if result.returncode != 0:
        raise Stop(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def passes(step: Callable[..., bool], *arguments: object) -> bool:
    try:
        return step(*arguments)
    except Stop as stop:
        say(str(stop))
        return False


def main(command: Callable[..., bool]) -> None:
    """Calls `command` with the program's arguments, and exits with its verdict."""
    try:
        sys.exit(0 if passes(command, *sys.argv[1:]) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
