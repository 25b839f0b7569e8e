"""Translates the header into the crate's raw declarations. Run it to rewrite them."""

from __future__ import annotations

import re

from scripts.header import HEADER, bare, statements
from scripts.shell import ROOT

DECLARATIONS = ROOT / "bindings/rust/src/sys/declarations.rs"

_SCALARS = {"int": "c_int", "char": "c_char", "void": "c_void", "size_t": "usize", "float": "f32"}
_PREAMBLE = """\
// Written from moekern.h by `python3 -m scripts.rust_declarations`. Do not edit.
use std::ffi::{c_char, c_int, c_void};
"""


def _type(c_type: str) -> str:
    base, *levels = (part.split() for part in c_type.split("*"))
    (name,) = (word for word in base if word != "const")
    rust = _SCALARS.get(name, name)
    for pointee in [base, *levels][:-1]:
        rust = f"*{'const' if 'const' in pointee else 'mut'} {rust}"
    return rust


def _variable(declaration: str) -> str:
    found = re.fullmatch(r"(.+?)(\w+)(?:\[(\w+)\])?", declaration.strip())
    if not found:
        raise ValueError(f"cannot translate `{declaration}`")
    c_type, name, length = found.groups()
    return f"{name}: [{_type(c_type)}; {length}]" if length else f"{name}: {_type(c_type)}"


def _signature(parameters: str, result: str) -> str:
    each = [] if parameters == "void" else parameters.split(",")
    return f"({', '.join(map(_variable, each))}) -> {_type(result)}"


def _item(statement: str) -> str:
    if found := re.fullmatch(r"enum \{(.*)\}", statement):
        pairs = (entry.strip().split(" = ") for entry in found[1].split(","))
        return "\n".join(f"pub const {name}: c_int = {value};" for name, value in pairs)
    if found := re.fullmatch(r"typedef struct (\w+) \{(.*); \} \1", statement):
        fields = "".join(f"    pub {_variable(field)},\n" for field in found[2].split(";"))
        return f"structure!({found[1]} {{\n{fields}}});"
    if found := re.fullmatch(r"typedef (\w+) \(\*(\w+)\)\((.*)\)", statement):
        signature = _signature(found[3], found[1])
        return f'pub type {found[2]} = Option<unsafe extern "C" fn{signature}>;'
    if found := re.fullmatch(r"typedef (\w+) (\w+)", statement):
        return f"pub type {found[2]} = {_type(found[1])};"
    raise ValueError(f"cannot translate `{statement}`")


def translation() -> str:
    """Leaves nothing out: what it does not understand raises ValueError."""
    header = HEADER.read_text()
    limits = [
        f"pub const {name}: {'c_int' if name == 'MOEKERN_VERSION' else 'usize'} = {value.strip()};"
        for name, value in re.findall(r"#define (\w+) (.+)", bare(header))
    ]
    items, functions = ["\n".join(limits)], ""
    for statement in re.findall(r" ?((?:[^;{]|\{[^}]*\})+);", statements(header)):
        if found := re.fullmatch(r"([\w *]+?)(\w+)\(([^()]*)\)", statement):
            functions += f"    fn {found[2]}{_signature(found[3], found[1])};\n"
        else:
            items.append(_item(statement))
    return "\n".join(
        [_PREAMBLE, *(f"{item}\n" for item in items), f"functions! {{\n{functions}}}\n"]
    )


if __name__ == "__main__":
    DECLARATIONS.write_text(translation())
