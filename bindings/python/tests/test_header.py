"""The ctypes declarations against moekern.h. The same types in the same order lay out the same."""

import ctypes
import re
from pathlib import Path

import moekern
from moekern import _abi

HEADER = (Path(__file__).parents[3] / "include/moekern.h").read_text()
CODE = re.sub(r"/\*.*?\*/", "", HEADER, flags=re.DOTALL)
CONSTANTS = {n: int(v) for n, v in re.findall(r"MOEKERN_(\w+)(?: =)? (\d+)", CODE)}
HANDLES = {f"moekern_{kind}" for kind in ("context", "buffer", "workspace", "layer", "exchange")}
SCALARS = {
    "void": None,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "size_t": ctypes.c_size_t,
    "moekern_status": ctypes.c_int,
}


def base_type(name):
    if name in SCALARS:
        return SCALARS[name]
    if name in HANDLES:
        return _abi.Handle
    return getattr(_abi, name.removeprefix("moekern_").title().replace("_", ""))


def declared(declaration):
    """The name and ctypes type of a declaration such as `const char *name[4]`."""
    text = re.sub(r"\bconst\b", "", declaration)
    base, stars, name, length = re.fullmatch(r"\s*(\w+)([\s*]+)(\w+)(?:\[(\w+)\])?", text).groups()
    kind = base_type(base)
    for _ in range(stars.count("*")):
        kind = ctypes.c_char_p if kind is ctypes.c_char else ctypes.POINTER(kind)
    if length:
        kind *= CONSTANTS.get(length.removeprefix("MOEKERN_")) or int(length)
    return name, kind


def test_constants():
    ours = {n: v for n, v in vars(_abi).items() if n.isupper() and isinstance(v, int)}
    assert ours == {name: value for name, value in CONSTANTS.items() if name != "VERSION"}
    statuses = {f"STATUS_{status.name}": status.value for status in moekern.Status}
    assert statuses == {n: v for n, v in ours.items() if n.startswith("STATUS_") and v}


def test_structs():
    structs = re.findall(r"typedef struct (\w+) \{(.*?)\}", CODE, flags=re.DOTALL)
    assert len(structs) == CODE.count("typedef struct") > 0
    for name, body in structs:
        assert base_type(name)._fields_ == [declared(f) for f in body.split(";")[:-1]], name


def test_functions():
    theirs = {}
    for head, parameters in re.findall(r"^(\w[^(\n]*)\(([^)]*)\);", CODE, flags=re.MULTILINE):
        name, result = declared(head)
        kinds = [declared(p)[1] for p in parameters.split(",") if p != "void"]
        theirs[name.removeprefix("moekern_")] = (result, kinds)
    assert theirs == _abi.FUNCTIONS


def test_callback():
    ((result, name, parameters),) = re.findall(r"typedef (\w+) \(\*(\w+)\)\(([^)]*)\);", CODE)
    kinds = [declared(p)[1] for p in parameters.split(",")]
    assert base_type(name) is ctypes.CFUNCTYPE(base_type(result), *kinds)


def test_version():
    major, minor, patch = moekern.version()
    assert major * 1_000_000 + minor * 1000 + patch == CONSTANTS["VERSION"]
