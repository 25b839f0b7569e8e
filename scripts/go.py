"""Runs Go with the strictest checks: `python3 -m scripts.go LIBRARY ARGUMENTS...`."""

import os
import shutil
from pathlib import Path

from scripts import fetch
from scripts.shell import ROOT, Missing, main, output, prepend, succeeds

MODULE = ROOT / "bindings/go"


def _find() -> Path:
    if fetch.version("go", "version") >= (1, 22):  # Debian 12's is too old to pin memory
        return Path(str(shutil.which("go")))
    if fetched := fetch.from_conda("go", "bin/go", "go=1.26.3", "--no-deps"):
        return fetched
    raise Missing("found no Go 1.22 or later: install it, or micromamba to fetch it with")


def is_formatted() -> bool:
    if files := output(_find().with_name("gofmt"), "-l", MODULE):
        print(f"run gofmt -w on:\n{files}", end="", flush=True)
    return not files


def go(library: str, *arguments: str) -> bool:
    """Tests and vet get the same flags, so that the standard library is compiled once."""
    prepend("LD_LIBRARY_PATH", Path(library).resolve().parent)
    variables = {
        "CC": os.environ.get("CC", "cc"),
        "CGO_ENABLED": "1",
        "CGO_LDFLAGS": "-Wl,-rpath,$ORIGIN",  # for library_test.go
        "GOCACHE": str(fetch.TOOLS / "go-cache"),
        "GOEXPERIMENT": "cgocheck2",
        "GOFLAGS": "-race -buildvcs=false '-gcflags=all=-N -l -dwarf=false'",
        "GOGC": "400",
    }
    return succeeds("env", *map("=".join, variables.items()), _find(), *arguments, folder=MODULE)


if __name__ == "__main__":
    main(go)
