"""The public header, as text and as a C compiler reads it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.shell import ROOT, output

HEADER = ROOT / "include/moekern.h"


def bare(header: str) -> str:
    """Without comments, and without what is only for C++."""
    return re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)


def statements(header: str) -> str:
    """All but the preprocessor's lines of `bare(header)`, on one line."""
    return " ".join(re.sub(r"#.*", "", bare(header)).split())


def printed_by(lines: Iterable[str]) -> str:
    """The output of a program of these C statements, which see the header and printf."""
    with TemporaryDirectory() as folder:
        source, program = Path(folder, "probe.c"), Path(folder, "probe")
        source.write_text("\n".join(["#include <stdio.h>", "int main(void) {", *lines, "}\n"]))
        output(*shlex.split(os.environ.get("CC", "cc")), "-include", HEADER, source, "-o", program)
        return output(program)
