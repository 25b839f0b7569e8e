"""Running programs from the root of the checkout."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = ROOT / "include/moekern.h"
REQUIRE_GPU = "MOEKERN_TEST_REQUIRE_GPU"


class Stop(Exception):
    """The command cannot go on. The message says why, and what would help."""


class Missing(Stop):
    """An optional toolchain is absent, which skips a test but fails a linter."""


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def prepend(variable: str, *paths: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, paths), os.getenv(variable)]))


def succeeds(*command: str | Path, folder: Path = ROOT) -> bool:
    return subprocess.run(command, cwd=folder).returncode == 0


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


def main(command: Callable[..., bool]) -> None:
    """Calls `command` with the program's arguments, and exits. Meson takes 77 for a skip."""
    try:
        sys.exit(0 if command(*sys.argv[1:]) else 1)
    except Stop as stop:
        say(str(stop))
        sys.exit(77 if isinstance(stop, Missing) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
