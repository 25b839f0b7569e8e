"""The handwritten Rust and Go wrappers leave nothing of the header out.

Python's are checked while they run, in its own test_coverage.py.
"""

import re

from scripts.header import read
from scripts.shell import ROOT

DECLARED = read()


def code(pattern: str) -> str:
    paths = (path for path in sorted(ROOT.glob(pattern)) if not path.name.endswith("_test.go"))
    return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", "".join(path.read_text() for path in paths))


def test_rust_uses_every_function_choice_and_answer() -> None:
    """rustc sees to the fields of the structs that the crate fills in."""
    needed = [*DECLARED.functions, *(DECLARED.constants.keys() - DECLARED.macros.keys())]
    for name, fields in DECLARED.structs.items():
        if name.endswith("_info"):
            needed += [rf"info\.{field.name}" for field in fields[1:]]
    source = code("bindings/rust/src/*.rs")
    assert [name for name in needed if not re.search(rf"\b{name}\b", source)] == []


def test_go_calls_every_function() -> None:
    called = re.findall(r"C\.(moekern_\w+)\(", code("bindings/go/*.go"))
    assert DECLARED.functions.keys() - called == set()


# The structs that are not filled in from a Go struct, with the variable that holds each.
GO_READS = {
    "moekern_error": "report",
    "moekern_library_info": "library",
    "moekern_plan": "plan",
    "moekern_transfer": "transfer",
    "moekern_tensor": "view",
}
# The fields that do not come from a Go field of the same name.
GO_DERIVES = {
    "type_count": r"C\.size_t\(len\(a\.TypeRanges\)\)",
    "bank_count": r"C\.size_t\(len\(a\.Banks\)\)",
    "scratch": r"c\.memory\(",
    "scratch_bytes": r"C\.size_t\(scratch\.bytes\)",
    "exchange": r"c\.optionalExchange\(a\.Exchange\)",
    "timeout_ms": r"c\.milliseconds\(a\.Timeout\)",
}


def go_carries(source: str, struct: str, field: str) -> bool:
    variable = GO_READS.get(struct, "info" if struct.endswith("_info") else None)
    if field in ("opaque", "reserved") or (variable, field) == ("transfer", "struct_size"):
        return True
    if variable == "view" and field not in ("shape", "strides"):
        pattern = rf"C\.moekern_tensor\{{.*\b{field}: "
    elif field == "struct_size":
        pattern = rf"struct_size: +C\.sizeof_{struct}\b"
    elif variable or field in ("all_to_all", "user"):
        pattern = rf"{variable or 'chosen'}\.{field}\b"
    else:
        source = source.partition(f"C.{struct}{{\n")[2].partition("\n\t}")[0]
        namesake = rf'(c\.\w+\("{field}", |C\.\w+\(|array\(c, )?\w\.(?i:{field.replace("_", "")})\b'
        pattern = rf"\t{field}: +{GO_DERIVES.get(field, namesake)}"
    return re.search(pattern, source) is not None


def test_go_carries_every_field_under_its_own_name() -> None:
    source = code("bindings/go/*.go")
    fields = [(name, field.name) for name, each in DECLARED.structs.items() for field in each]
    assert [field for field in fields if not go_carries(source, *field)] == []
