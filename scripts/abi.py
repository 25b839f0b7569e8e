"""Compares the library and its header with the baseline and the kept headers in abi/."""

import difflib
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile

from scripts.header import Header, Variable, read
from scripts.shell import ROOT, Stop, main, output, succeeds

LAYOUTS = ROOT / "abi/libmoekern.abi"
CONSTANTS = ROOT / "abi/constants.txt"  # debug information does not tie these to exports
# Leaves out what differs between machines, and between builds with and without CUDA.
ABIDW = """abidw --exported-interfaces-only --no-architecture --no-comp-dir-path --no-corpus-path
    --no-elf-needed --no-show-locs --short-locs --type-id-style hash"""


def _keeps_fields(old: list[Variable], new: list[Variable]) -> bool:
    """The same types in the same order lay out the same."""
    grows = old[0].name == "struct_size"
    return (len(new) >= len(old) if grows else len(new) == len(old)) and all(
        after in (Variable(after.name, "int"), Variable(after.name, "float"))
        if before.name == "reserved"
        else after == before
        for before, after in zip(old, new, strict=False)
    )


def breaches(kept: Header, current: Header) -> Iterator[str]:
    """Where the current header breaks what a kept one promises."""
    old, new = kept.constants, current.constants
    minor_rose = new.pop("MOEKERN_VERSION") // 1000 > old.pop("MOEKERN_VERSION") // 1000
    for name, value in old.items():
        found = new.get(name)
        may_rise = name.startswith("MOEKERN_MAX_") and name != "MOEKERN_MAX_RANK"
        if found is None or found < value or (found > value and not may_rise):
            yield f"{name} is {found}, but was {value}"
    before, after = kept.types | kept.functions, current.types | current.functions
    for name, declared in before.items():
        if isinstance(declared, list):
            if not _keeps_fields(declared, current.structs.get(name, [])):
                yield f"{name} has changed, other than by growing at the end after a struct_size"
        elif after.get(name) != declared:
            yield f"{name} has changed or gone"
    if (old, before) != (new, after) and not minor_rose:
        yield "the declarations differ, but the minor number of MOEKERN_VERSION has not risen"


def _findings(current: Header) -> Iterator[str]:
    client = "".join(path.read_text() for path in ROOT.glob("tests/kept/*.c"))
    paths = sorted(ROOT.glob("abi/*/moekern.h"))
    if not paths:
        yield "abi/ holds no kept header"
    for path in paths:
        kept = read(path.read_text())
        unused = {*kept.functions, *kept.structs} - set(re.findall(r"\w+", client))
        found = [*breaches(kept, current), *(f"tests/kept does not use {name}" for name in unused)]
        yield from (f"{path.relative_to(ROOT)}: {finding}" for finding in found)


def check(library: str, *flags: str) -> bool:
    """Additions count as differences too, so that each one is recorded on purpose."""
    header = read()
    if findings := list(_findings(header)):
        raise Stop("\n".join(findings))
    if not (shutil.which("abidw") and shutil.which("abidiff")):
        raise Stop("found no abidw and abidiff: install libabigail 2.2 or later (abigail-tools)")
    layouts = output(*ABIDW.split(), library)
    if "<class-decl" not in layouts:
        raise Stop(f"{library} has no debug information, so its struct layouts cannot be checked")
    del header.macros["MOEKERN_VERSION"]
    constants = [f"{name} {value}\n" for name, value in sorted(header.constants.items())]
    if "--update" in flags:
        LAYOUTS.write_text(layouts)
        CONSTANTS.write_text("".join(constants))
    with NamedTemporaryFile(suffix=".abi") as dump:
        Path(dump.name).write_text(layouts)
        same = succeeds("abidiff", "--harmless", "--no-default-suppression", LAYOUTS, dump.name)
    recorded = CONSTANTS.read_text().splitlines(True)
    sys.stdout.writelines(difflib.unified_diff(recorded, constants, CONSTANTS.name, "now", n=0))
    if not same or recorded != constants:
        raise Stop("the ABI differs from abi/. If that is meant, run ./dev abi --update")
    print("the ABI matches the baseline in abi/")
    return True


if __name__ == "__main__":
    main(check)
