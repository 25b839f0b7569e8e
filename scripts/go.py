"""Tests and lints the Go binding, with the race detector and the strictest pointer checks."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from scripts import fetch
from scripts.build import BUILD
from scripts.shell import HEADER, ROOT, capture, say
from scripts.suites import SKIPPED_STATUS, write_junit

MODULE = ROOT / "bindings/go"
MISSING = "found no Go 1.22 or later: install it, or micromamba to fetch it with"
_OUTCOMES = {"pass": "passed", "fail": "failed", "skip": "skipped"}


def _environment(library_folder: Path) -> dict[str, str]:
    """The same for tests and vet, so that the standard library is compiled once, unoptimised."""
    # Go's cache does not see a change to a header outside the module.
    digest = hashlib.sha256(HEADER.read_bytes()).hexdigest()
    return {
        **os.environ,
        "CC": os.environ.get("CC", "cc"),
        "CGO_CFLAGS": shlex.join([f"-I{HEADER.parent}", f"-DHEADER_{digest}"]),
        "CGO_ENABLED": "1",
        "CGO_LDFLAGS": shlex.join([f"-L{library_folder}", f"-Wl,-rpath,{library_folder}"]),
        "GOCACHE": str(fetch.TOOLS / "go-cache"),
        "GOEXPERIMENT": "cgocheck2",
        "GOFLAGS": "-race -buildvcs=false '-gcflags=all=-N -l -dwarf=false'",
        "GOGC": "400",
    }


def lint() -> bool:
    go = fetch.go()
    if go is None:
        say(MISSING)
        return False
    layout = capture(go.with_name("gofmt"), "-d", MODULE)
    print(layout.stdout + layout.stderr, end="", flush=True)
    vet = subprocess.run([go, "vet", "./..."], cwd=MODULE, env=_environment(BUILD))
    return vet.returncode == 0 and layout.returncode == 0 and not layout.stdout


def _cases(events: str) -> list[tuple[str, str]]:
    """Also prints all that is not a passing test's output."""
    cases = []
    printed: defaultdict[str, str] = defaultdict(str)
    for event in map(json.loads, filter(lambda line: line.startswith("{"), events.splitlines())):
        name, action = event.get("Test", ""), event["Action"]
        printed[name] += event.get("Output", "")
        if name and action in _OUTCOMES:
            cases.append((name, _OUTCOMES[action]))
            if action == "pass":
                del printed[name]
    print(*printed.values(), sep="", end="", flush=True)
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libmoekern.so")
    parser.add_argument("--junitxml", type=Path, help="where to write a report of the cases")
    options = parser.parse_args()
    if go := fetch.go():
        tests = subprocess.run(
            [go, "test", "-json", "-count=1", "-vet=off", "./..."],
            cwd=MODULE,
            env=_environment(options.library.resolve().parent),
            stdout=subprocess.PIPE,
            text=True,
        )
        cases, status = _cases(tests.stdout), tests.returncode
    else:
        say(MISSING)
        cases, status = [], SKIPPED_STATUS
    if options.junitxml:
        write_junit(options.junitxml, cases)
    return status


if __name__ == "__main__":
    sys.exit(main())
