"""The generated files are current, and agree with the C compiler."""

import ctypes
import os
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from scripts.declarations import WRITERS, camel, generated
from scripts.header import read
from scripts.shell import HEADER, ROOT, output

DECLARED = read()


def probe(header: Path, folder: Path) -> dict[str, int]:
    """What the C compiler makes of each constant, size and offset, by its C expression."""
    expressions = list(DECLARED.constants)
    for name, fields in DECLARED.structs.items():
        expressions.append(f"sizeof({name})")
        expressions += [f"offsetof({name}, {field.name})" for field in fields]
    lines = "".join(f'printf("%ld\\n", (long){each});\n' for each in expressions)
    (folder / "probe.c").write_text(f"#include <stdio.h>\nint main(void) {{\n{lines}}}\n")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    output(*compiler, "-include", header, folder / "probe.c", "-o", folder / "probe")
    return dict(zip(expressions, map(int, output(folder / "probe").split()), strict=True))


@pytest.fixture(scope="module")
def facts(tmp_path_factory: pytest.TempPathFactory) -> dict[str, int]:
    return probe(HEADER, tmp_path_factory.mktemp("probe"))


@pytest.mark.parametrize("path", WRITERS)
def test_is_current(path: str) -> None:
    is_current = (ROOT / path).read_text() == generated(path, DECLARED)
    assert is_current, f"{path} is stale: run ./dev declarations"


@pytest.mark.parametrize("path", [path for path in WRITERS if path.startswith("bindings/")])
def test_a_new_constant_reaches(path: str) -> None:
    old = "MOEKERN_ENCODING_PLAIN = 0,"
    header = read(HEADER.read_text().replace(old, f"{old} MOEKERN_ENCODING_Z9_1 = 99,"))
    assert "ENCODING_Z9_1" in generated(path, header)


@pytest.mark.parametrize(
    "declaration",
    [
        "#define MOEKERN_MORE (1 + 1)",
        "enum { MOEKERN_MORE_IMPLICIT };",
        "extern int moekern_more;",
        "typedef union moekern_more { int a; } moekern_more;",
        "typedef struct moekern_more { int a : 3; } moekern_more;",
        "typedef struct moekern_more { int a[2][2]; } moekern_more;",
    ],
)
def test_what_cannot_be_translated_is_refused(declaration: str) -> None:
    with pytest.raises(ValueError):
        read(declaration)


def test_python_agrees_with_the_c_compiler(facts: dict[str, int]) -> None:
    abi = runpy.run_path(str(ROOT / "bindings/python/moekern/_abi.py"))
    ours = {name: abi[name.removeprefix("MOEKERN_")] for name in DECLARED.constants}
    for name in DECLARED.structs:
        struct = abi.get(camel(name), abi["Handle"])
        ours[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            ours[f"offsetof({name}, {field})"] = getattr(struct, field).offset
    assert ours == facts


def test_go_agrees_with_the_c_compiler(facts: dict[str, int], tmp_path: Path) -> None:
    assert probe(ROOT / "bindings/go/abi.h", tmp_path) == facts


def test_rust_agrees_with_the_c_compiler(facts: dict[str, int], tmp_path: Path) -> None:
    if not shutil.which("rustc") or int(output("rustc", "--version").split(".")[1]) < 85:
        pytest.skip("found no Rust 1.85 or later")
    lines = ["use moekern::sys::*;"]
    for fact, value in facts.items():
        rust = fact.replace("offsetof", "std::mem::offset_of!")
        if fact.startswith("sizeof"):
            rust = f"size_of::<{fact[7:-1]}>()"
        lines.append(f"const _: () = assert!({rust} == {value});")
    (tmp_path / "facts.rs").write_text("\n".join(lines))
    rustc = ["rustc", "--edition=2024", "--crate-type=lib", "--emit=metadata"]
    output(*rustc, f"--out-dir={tmp_path}", "--crate-name=moekern", "bindings/rust/src/lib.rs")
    crate = f"--extern=moekern={tmp_path}/libmoekern.rmeta"
    output(*rustc, f"--out-dir={tmp_path}", crate, tmp_path / "facts.rs")
