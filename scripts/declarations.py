"""Writes the raw declarations of every binding, and the library's list of fields."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from textwrap import wrap

from scripts.header import Header, Variable, read
from scripts.shell import ROOT

NOTICE = "Generated from moekern.h by ./dev declarations. Do not edit."

# What each enum is. The first word is the name of its type in Go and Rust.
ENUMS = {
    "STATUS": "Status is the kind of a failure.",
    "DTYPE": "DType is the type of a tensor's elements.",
    "ENCODING": "Encoding says how a matrix's tensors give its weights.",
    "CONTENTS": "Contents says whether earlier work may still write a matrix.",
    "QUANTIZATION": "Quantization says how activations meet scaled weights.",
    "ACTIVATION": "ActivationFunction is the non-linearity of an activation.",
    "BACKEND": "Backend is the kind of device.",
    "KERNELS": "Kernels chooses among a back end's kernels.",
    "PDL": "PDL switches programmatic dependent launch.",
    "PINNING": "Pinning says whether a CPU context's threads keep to one processor each.",
    "SCORE": "Score turns logits into scores.",
    "GROUP_RANK": "GroupRank says how groups of experts compete.",
    "RENORMALIZE": "Renormalize says what divides the winners' scores.",
    "TIES": "Ties says which of two equal experts wins.",
    "WEIGHTING": "Weighting says where a route's weight applies.",
    "TAIL": "Tail fills an alignment's unused blocks.",
    "MAP": "MapMode says when an alignment applies its expert map.",
    "WEIGHT": "WeightOrder says whether a GEMM's route weights multiply its bias too.",
    "TRANSPORT": "Transport carries an exchange's messages.",
    "EXCHANGE": "ExchangeMode says which rows come back from other ranks.",
    "COUNTS": "Counts says whether an exchange's messages are padded.",
    "LAYOUT": "Layout is that of a repack's source.",
    "BALANCE": "BalancePolicy is the search that the load balancer makes.",
}
# Go keeps the capitals of these words. Others get one capital.
GO_WORDS = "AWQ BF16 CPU CUDA DType EPLB GELU GPTQ IDs MXFP4 NCCL NVFP4 OK PDL ReLU ReLU2 SiLU"
GO_WORDS += " SparseMixer AVX2 AVX512 GGUF IQ4 MXFP8 NL XS"
RUST_TYPES = {"int": "c_int", "char": "c_char", "void": "c_void", "size_t": "usize", "float": "f32"}


def _short(name: str) -> str:
    return re.sub("^moekern_", "", name, flags=re.IGNORECASE)


def camel(name: str, spellings: str = "") -> str:
    known = {word.upper(): word for word in spellings.split()}
    words = re.split(r"(?<!\d)_|_(?!\d)", _short(name))  # Q8_0 keeps its underscore
    return "".join(known.get(word, word.title()) for word in words)


def _enum_doc(prefix: str) -> str:
    return ENUMS.get(prefix, f"{camel(prefix)} is one of MOEKERN_{prefix}_*.")


def python(header: Header) -> Iterator[str]:
    handle = [Variable("opaque", "size_t")]
    names = {name: "Handle" if of == handle else camel(name) for name, of in header.types.items()}

    def ctype(of: Variable) -> str:
        text = names.get(of.base, f"c_{of.base}")
        for _ in of.pointers:
            text = f"{text}_p" if text in ("c_void", "c_char") else f"POINTER({text})"
        return f"{text} * {_short(of.length)}" if of.length else text

    yield f"# {NOTICE}\n# ruff: noqa: E501, I001\n# fmt: off"
    yield '"""The header\'s names without their prefix. All kinds of handle are `Handle`."""\n'
    scalars = "c_char, c_char_p, c_float, c_int, c_size_t, c_void_p"
    yield f"from ctypes import CFUNCTYPE, POINTER, Structure, {scalars}"
    yield "from typing import Any, Literal\n"
    yield from (f"{_short(name)} = {value}" for name, value in header.constants.items())
    encodings = header.enums["ENCODING"]
    in_place_only = ("PLAIN", "SCALED", "MXFP8", "GGUF_Q2_K")
    packed = {name: value for name, value in encodings.items() if name not in in_place_only}
    for prefix, members in (header.enums | {"PACKED_ENCODING": packed}).items():
        choices = {name.lower(): value for name, value in members.items()}
        yield f"\n{camel(prefix)}Name = Literal{json.dumps(list(choices))}"
        yield f"{prefix}_BY_NAME = {json.dumps(choices)}"
    for name, kind in {names[name]: kind for name, kind in header.types.items()}.items():
        if isinstance(kind, list):
            yield f"\n\nclass {name}(Structure):\n    _fields_ = ("
            yield from (f'        ("{field.name}", {ctype(field)}),' for field in kind)
            yield "    )"
        elif kind.parameters is None:
            yield f"\n{name} = {ctype(kind)}"
        else:
            yield f"\n\n{name} = CFUNCTYPE({', '.join(map(ctype, [kind, *kind.parameters]))})"
    yield "\n\n# name: (result, parameters)\nFUNCTIONS: dict[str, tuple[Any, list[Any]]] = {"
    for name, function in header.functions.items():
        parameters = ", ".join(map(ctype, function.parameters or ()))
        yield f'    "{_short(name)}": ({ctype(function)}, [{parameters}]),'
    yield "}"


def rust(header: Header) -> Iterator[str]:
    def typed(of: Variable) -> str:
        text = RUST_TYPES.get(of.base, of.base)
        for const in of.pointers:
            text = f"*{'const' if const else 'mut'} {text}"
        if of.parameters is not None:
            return f"({', '.join(f'{p.name}: {typed(p)}' for p in of.parameters)}) -> {text}"
        return f"[{text}; {of.length}]" if of.length else text

    yield f"// {NOTICE}\nuse std::ffi::{{c_char, c_int, c_void}};\n"
    for name, value in header.constants.items():
        is_size = name in header.macros and name != "MOEKERN_VERSION"
        yield f"pub const {name}: {'usize' if is_size else 'c_int'} = {value};"
    for name, kind in header.types.items():
        if isinstance(kind, list):
            fields = "".join(f"    pub {field.name}: {typed(field)},\n" for field in kind)
            yield f"\nstructure!({name} {{\n{fields}}});"
        elif kind.parameters is None:
            yield f"\npub type {name} = {typed(kind)};"
        else:
            yield f'\npub type {name} = Option<unsafe extern "C" fn{typed(kind)}>;'
    yield "\nfunctions! {"
    yield from (f"    fn {name}{typed(function)};" for name, function in header.functions.items())
    yield "}"


def rust_enums(header: Header) -> Iterator[str]:
    yield f"// {NOTICE}\n//! The header's constants, which it explains. Defaults are zero there.\n"
    yield "enums! {"
    for prefix, members in header.enums.items():
        if prefix == "TRANSPORT":  # its variants carry data, so it is written by hand
            continue
        has_default = prefix not in ("STATUS", "DTYPE")  # whose zeros are Ok and None
        yield f"    /// {_enum_doc(prefix)}" + "\n    #[derive(Default)]" * has_default
        yield f"    {_enum_doc(prefix).split()[0].replace('PDL', 'Pdl')} {{"
        for name, value in members.items():
            if value or has_default:
                mark = "" if value else "#[default] "
                yield f"        {mark}{camel(name)} = MOEKERN_{prefix}_{name},"
        yield "    }"
    yield "}"


def go(header: Header) -> Iterator[str]:
    def block(constants: list[str], kind: str = "") -> str:
        names = {camel(constant, GO_WORDS): constant for constant in constants}
        width = max(map(len, names))
        lines = (f"\t{name:{width}}{kind} = C.{constant}\n" for name, constant in names.items())
        return f"const (\n{''.join(lines)})"

    yield "// Code generated from moekern.h by ./dev declarations. DO NOT EDIT.\n"
    yield 'package moekern\n\n// #include "abi.h"\nimport "C"\n'
    yield "// Version is the header's: major * 1000000 + minor * 1000 + patch. StackBytes is what"
    yield "// a call may need of its thread's stack, not the goroutine's. The rest are limits."
    yield block(list(header.macros))
    for prefix, members in header.enums.items():
        kind = _enum_doc(prefix).split()[0]
        yield f"\n// {_enum_doc(prefix)}\ntype {kind} int32\n"
        yield block([f"MOEKERN_{prefix}_{name}" for name in members], f" {kind}")


def go_abi(header: Header) -> Iterator[str]:
    def declared(of: Variable, name: str) -> str:
        text = f"{of.base} "
        for depth, const in enumerate(of.pointers):
            text = f"{text}{'const ' * const}*" if depth else f"{'const ' * const}{text}*"
        if of.parameters is not None:
            name += f"({', '.join(declared(p, p.name) for p in of.parameters) or 'void'})"
        return text + name + (f"[{of.length}]" if of.length else "")

    def for_cgo(of: Variable) -> Variable:
        if (of.base, len(of.pointers)) != ("void", 1):
            return of
        return Variable(of.name, "uintptr_t") if of.name == "stream" else replace(of, base="char")

    yield f"""// {NOTICE}
// Its declarations, so that the module builds where the library is not installed.
// clang-format off
#pragma once\n\n#include <stddef.h>\n#include <stdint.h>\n"""
    yield from (f"#define {name} {value}" for name, value in header.constants.items())
    for name, kind in header.types.items():
        if isinstance(kind, list):
            fields = "".join(f"  {declared(field, field.name)};\n" for field in kind)
            yield f"\ntypedef struct {name} {{\n{fields}}} {name};"
        else:
            yield f"\ntypedef {declared(kind, name if kind.parameters is None else f'(*{name})')};"
    yield "\n// library.go fills the table with the functions of these names.\n#define GO_NAMES \\"
    yield " \\\n".join(f'  "{name} "' for name in header.functions)
    yield f"""extern void *moekern_go_functions[{len(header.functions)}];

// A stream is an integer here: Go aborts if it finds a pointer as small as CUDA's 0x1 or 0x2 on a
// goroutine's stack. Memory is a char *: for a void *, cgo checks all of the object around it."""
    for index, (name, function) in enumerate(header.functions.items()):
        given = function.parameters or ()
        ours = replace(function, parameters=tuple(map(for_cgo, given)))
        values = ", ".join("(void *)" * (for_cgo(p) != p) + p.name for p in given)
        yield f"static inline {declared(ours, name)} {{"
        yield f"  {declared(function, '(*function)')} = moekern_go_functions[{index}];"
        yield f"  return function({values});\n}}"


def layouts(header: Header) -> Iterator[str]:
    yield f"// {NOTICE}"
    yield "// The fields of each size-tagged struct, to refuse a struct_size that cuts one."
    yield '#pragma once\n\n#include "moekern.h"\n\n#include <array>\n\nnamespace moekern {\n'
    yield "// clang-format off"
    for name, (first, *fields) in header.structs.items():
        if first.name == "struct_size":
            yield f"template <class Visit> auto visit_fields({name} &value, const Visit &visit) {{"
            call = f"return visit({', '.join(f'value.{field.name}' for field in fields)});"
            yield from wrap(call, 100, initial_indent="  ", subsequent_indent=" " * 15)
            yield "}\n"
    yield """// The addresses of all but struct_size.
template <class Struct> auto fields_of(Struct &value) {
  return visit_fields(value, [](const auto &...fields) {
    return std::array{static_cast<const void *>(&fields)...};
  });
}
// clang-format on\n\n} // namespace moekern"""


WRITERS: dict[str, Callable[[Header], Iterator[str]]] = {
    "bindings/python/moekern/_abi.py": python,
    "bindings/rust/src/sys/declarations.rs": rust,
    "bindings/rust/src/enums.rs": rust_enums,
    "bindings/go/constants.go": go,
    "bindings/go/abi.h": go_abi,
    "src/core/layouts.h": layouts,
}


def generated(path: str, header: Header) -> str:
    return "".join(f"{line}\n" for line in WRITERS[path](header))


if __name__ == "__main__":
    header = read()
    for path in WRITERS:
        text = generated(path, header)
        if text != (ROOT / path).read_text():  # an untouched file is not compiled again
            (ROOT / path).write_text(text)
            print(f"wrote {path}")
