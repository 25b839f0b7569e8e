"""Holds the header to what the kept ones promise. The same types in order lay out the same."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.header import bare, statements
from scripts.shell import ROOT

CLIENT = ROOT / "tests/kept"


@dataclass
class Declarations:
    constants: dict[str, int]
    structs: dict[str, list[str]]
    others: dict[str, str]  # functions and typedefs
    version: int

    @staticmethod
    def of(header: str) -> Declarations:
        numbers = re.findall(r"(MOEKERN_\w+) +(?:= )?(-?\d+)", bare(header))
        constants = {name: int(value) for name, value in numbers}
        code = statements(header)
        struct = r"typedef struct (\w+) \{(.*?); \} \1;"
        structs = {name: body.strip().split("; ") for name, body in re.findall(struct, code)}
        others = {}
        for statement in re.sub(struct + r"|enum \{.*?\};", "", code).split(";")[:-1]:
            name = re.findall(r"moekern_\w+", statement.split(")")[0].split("(*")[-1].split("(")[0])
            others[name[-1]] = statement.strip()
        return Declarations(constants, structs, others, constants.pop("MOEKERN_VERSION"))


def _keeps_fields(old: list[str], new: list[str]) -> bool:
    grows = old[0] == "size_t struct_size"
    return (len(new) >= len(old) if grows else len(new) == len(old)) and all(
        before == after or (before == "int reserved" and re.fullmatch(r"(int|float) \w+", after))
        for before, after in zip(old, new, strict=False)
    )


def breaches(kept: Declarations, current: Declarations) -> Iterator[str]:
    for name, value in kept.constants.items():
        found = current.constants.get(name)
        may_rise = name.startswith("MOEKERN_MAX_") and name != "MOEKERN_MAX_RANK"
        if found is None or found < value or (found > value and not may_rise):
            yield f"{name} is {found}, but was {value}"
    for name, fields in kept.structs.items():
        if not _keeps_fields(fields, current.structs.get(name, [])):
            yield f"{name} has changed, other than by growing at the end after a struct_size"
    for name, declaration in kept.others.items():
        if current.others.get(name) != declaration:
            yield f"{name} is no longer `{declaration}`"
    same = (kept.constants, kept.structs, kept.others) == (
        current.constants,
        current.structs,
        current.others,
    )
    if not same and current.version // 1000 <= kept.version // 1000:
        yield "the declarations differ, but the minor number of MOEKERN_VERSION has not risen"


def _left_out_by_the_client(kept: Declarations) -> Iterator[str]:
    used = set(re.findall(r"\w+", "".join(path.read_text() for path in CLIENT.glob("*.c"))))
    functions = {name for name, text in kept.others.items() if not text.startswith("typedef")}
    for name in sorted((functions | kept.structs.keys()) - used):
        yield f"the client in {CLIENT.relative_to(ROOT)} does not use {name}"


def findings(header: Path) -> list[str]:
    current = Declarations.of(header.read_text())
    paths = sorted(ROOT.glob("abi/*/moekern.h"))
    found = [] if paths else ["abi/ holds no kept header"]
    for path in paths:
        kept = Declarations.of(path.read_text())
        for finding in (*breaches(kept, current), *_left_out_by_the_client(kept)):
            found.append(f"{path.relative_to(ROOT)}: {finding}")
    return found
