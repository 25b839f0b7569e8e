"""`moekern check --report`: a file for a maintainer who has not seen this machine.

The library runs in child processes, so that there is a report even if it crashes.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._errors import Error
from . import machine
from .privacy import redacted

DEFAULT_NAME = "moekern-report.txt"


def write(path: Path, options: Sequence[str]) -> bool:
    """Runs `check` with these options, and says whether it passed."""
    try:
        _check_place(path)
        facts = "".join(f"{title:<15} {text}\n" for title, text in machine.facts())
        library, _ = _run(["info"], echo=False)
        checks, status = _run(["check", "--plans", *options], echo=True)
        sections = {"Machine": facts, "Library": library, "Checks": checks}
        text = "".join(f"\n== {title} ==\n{body}" for title, body in sections.items())
        _create(path, redacted(f"Report of moekern check, which {_outcome(status)}.\n{text}"))
    except OSError as reason:
        raise Error(f"--report {path} cannot be written: {reason.strerror}") from reason
    print(f"\nThe report is in {path}. Nothing was sent anywhere.")
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    if status not in (0, 1):
        print(f"The check {_outcome(status)}.", file=sys.stderr)
    if status == 2:
        raise SystemExit(status)
    return status == 0


def _outcome(status: int) -> str:
    if status == -signal.SIGINT:
        return "was interrupted"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return {0: "passed", 1: "failed", 2: "could not run"}.get(status, f"exited with {status}")


def _run(arguments: Sequence[str], echo: bool) -> tuple[str, int]:
    """The output of a `moekern` command, and its status."""
    command = [sys.executable, "-uP", "-Xfaulthandler", "-m", "moekern", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    lines = [f"$ moekern {' '.join(arguments)}\n"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                lines.append(line)
                if echo and not line.startswith("    plan"):
                    print(line, end="", flush=True)
            status = child.wait()
        except KeyboardInterrupt:  # the report then shows where a check hung
            child.kill()
            status = -signal.SIGINT
    if status:
        lines.append(f"It {_outcome(status)}.\n")
    return "".join(lines), status


def _check_place(path: Path) -> None:
    if os.path.lexists(path):
        raise Error(f"--report {path} exists; remove it, or name another file")
    tempfile.TemporaryFile(dir=path.parent).close()


def _create(path: Path, text: str) -> None:
    """The file appears whole or not at all, and replaces none."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".moekern-") as folder:
        (whole := Path(folder, "report")).write_text(text, encoding="utf-8", errors="replace")
        try:
            os.link(whole, path)
        except OSError:  # the name is taken, or this file system has no links
            _check_place(path)
            whole.rename(path)
