"""Compares the built library and its header with the baseline and the kept headers in abi/."""

from __future__ import annotations

import difflib
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts import kept_headers
from scripts.header import HEADER, bare, printed_by
from scripts.shell import ROOT, Stop, output, succeeds

LAYOUTS = ROOT / "abi/libmoekern.abi"
CONSTANTS = ROOT / "abi/constants.txt"

# Leaves out what differs between machines, and between builds with and without CUDA.
ABIDW_OPTIONS = (
    "--exported-interfaces-only",
    "--no-architecture",
    "--no-comp-dir-path",
    "--no-corpus-path",
    "--no-elf-needed",
    "--no-show-locs",
    "--short-locs",
    *("--type-id-style", "hash"),
)


def _need_libabigail() -> None:
    if not (shutil.which("abidw") and shutil.which("abidiff")):
        raise Stop("found no abidw and abidiff: install libabigail 2.2 or later (abigail-tools)")


def _constants() -> str:
    """The value of each enumerator and macro, which debug information does not tie to exports."""
    found = set(re.findall(r"\bMOEKERN_\w+", bare(HEADER.read_text())))
    names = sorted(found - {"MOEKERN_H", "MOEKERN_VERSION"})
    return printed_by(f'printf("{name} %ld\\n", (long){name});' for name in names)


def _need_promises_kept() -> None:
    if findings := kept_headers.findings(HEADER):
        raise Stop("\n".join(findings))


def update(library: Path) -> None:
    _need_promises_kept()
    _need_libabigail()
    LAYOUTS.write_text(output("abidw", *ABIDW_OPTIONS, library))
    CONSTANTS.write_text(_constants())


def matches(library: Path) -> bool:
    """Additions count as differences too, so that each one is recorded on purpose."""
    _need_promises_kept()
    _need_libabigail()
    current = output("abidw", *ABIDW_OPTIONS, library)
    if "<class-decl" not in current:
        raise Stop(f"{library} has no debug information, so its struct layouts cannot be checked")
    with TemporaryDirectory() as folder:
        dump = Path(folder, LAYOUTS.name)
        dump.write_text(current)
        same_layouts = succeeds("abidiff", "--harmless", "--no-default-suppression", LAYOUTS, dump)
    recorded, found = (text.splitlines(True) for text in (CONSTANTS.read_text(), _constants()))
    print("".join(difflib.unified_diff(recorded, found, CONSTANTS.name, HEADER.name, n=0)), end="")
    return same_layouts and recorded == found
