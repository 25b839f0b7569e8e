"""The one reading of moekern.h. Whatever it does not understand raises ValueError."""

import re
from dataclasses import dataclass, field

from pycparser import CParser, c_ast, c_generator  # type: ignore[import-untyped]

from scripts.shell import HEADER


@dataclass(frozen=True)
class Variable:
    """A field, a parameter, a typedef, or a function's name with its result."""

    name: str
    base: str  # the type under all pointers
    pointers: tuple[bool, ...] = ()  # innermost first: whether each points to const
    length: str | None = None  # of an array: a number or a macro
    parameters: tuple["Variable", ...] | None = None  # of a function or a callback


@dataclass
class Header:
    macros: dict[str, int] = field(default_factory=dict)
    # By the words that an enum's names share, as in {"PDL": {"ON": 0, "OFF": 1}}.
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    types: dict[str, list[Variable] | Variable] = field(default_factory=dict)
    functions: dict[str, Variable] = field(default_factory=dict)

    @property
    def structs(self) -> dict[str, list[Variable]]:
        return {name: kind for name, kind in self.types.items() if isinstance(kind, list)}

    @property
    def constants(self) -> dict[str, int]:
        return self.macros | {
            f"MOEKERN_{prefix}_{name}": value
            for prefix, members in self.enums.items()
            for name, value in members.items()
        }


def _text(node: c_ast.Node) -> str:
    return str(c_generator.CGenerator().visit(node))


def _variable(declaration: c_ast.Node) -> Variable:
    node, length, parameters, pointers = declaration.type, None, None, []
    if isinstance(node, c_ast.PtrDecl) and isinstance(node.type, c_ast.FuncDecl):
        node = node.type
    if isinstance(node, c_ast.FuncDecl):
        parameters = tuple(_variable(each) for each in node.args.params if _text(each) != "void")
        node = node.type
    elif isinstance(node, c_ast.ArrayDecl):
        node, length = node.type, _text(node.dim)
    while isinstance(node, c_ast.PtrDecl):
        node = node.type
        pointers.append("const" in getattr(node, "quals", ()))
    if not isinstance(node.type, c_ast.IdentifierType) or getattr(declaration, "bitsize", None):
        raise ValueError(f"cannot read `{_text(declaration)}`")
    base = " ".join(node.type.names)
    return Variable(declaration.name, base, tuple(reversed(pointers)), length, parameters)


def read(text: str | None = None) -> Header:
    """Reads this text, or else include/moekern.h."""
    skipped = r"/\*.*?\*/|#ifdef __cplusplus.*?#endif"
    code = re.sub(skipped, "", text or HEADER.read_text(), flags=re.DOTALL)
    header = Header({name: int(value) for name, value in re.findall(r"#define (\w+) (.+)", code)})
    for node in CParser().parse("typedef int size_t;" + re.sub("#.*", "", code)).ext[1:]:
        if isinstance(node.type, c_ast.Enum):
            values = {each.name: int(_text(each.value)) for each in node.type.values.enumerators}
            prefix = next(iter(values)).rpartition("_")[0]
            while prefix and not all(name.startswith(f"{prefix}_") for name in values):
                prefix = prefix.rpartition("_")[0]
            members = header.enums.setdefault(prefix.removeprefix("MOEKERN_"), {})
            members |= {name.removeprefix(f"{prefix}_"): value for name, value in values.items()}
        elif isinstance(node.type, c_ast.FuncDecl):
            header.functions[node.name] = _variable(node)
        elif not isinstance(node, c_ast.Typedef):
            raise ValueError(f"cannot read `{_text(node)}`")
        elif isinstance(node.type.type, c_ast.Struct):
            header.types[node.name] = list(map(_variable, node.type.type.decls))
        else:
            header.types[node.name] = _variable(node)
    return header
