"""clang-tidy, the dearest check, on every core and in the background."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts import fetch
from scripts.build import BUILD
from scripts.shell import capture

# Clang cannot read GCC's precompiled headers, and without them a missing #include is found.
PRECOMPILED_HEADER = re.compile(r" -fpch-preprocess -include \S+")
SUPPRESSIONS = Path(__file__).with_name("tidy_suppressions.txt")
OPTIONS = ("--quiet", f"--extra-arg=--warning-suppression-mappings={SUPPRESSIONS}")


def _commands(sources: Sequence[Path]) -> dict[Path, dict[str, str]]:
    """One for each source that the C and C++ compilers build, even if two targets build it."""
    commands: dict[Path, dict[str, str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = (BUILD / entry["file"]).resolve()
        if source in sources:
            command = PRECOMPILED_HEADER.sub("", entry["command"])
            commands.setdefault(source, {**entry, "command": command})
    return commands


def is_compiled(source: Path) -> bool:
    return source in _commands([source])


@contextmanager
def started(sources: Sequence[Path]) -> Iterator[Callable[[], bool]]:
    """Gives a function that waits, prints the findings, and says whether there were none."""
    program = fetch.llvm_tool("clang-tidy")
    commands = _commands(sources)
    with TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        # The largest go first, so that no core is left alone with one at the end.
        runs = [
            pool.submit(capture, "nice", "-n", "19", program, *OPTIONS, "-p", folder, source)
            for source in sorted(commands, key=lambda path: -path.stat().st_size)
        ]

        def passes() -> bool:
            failures = [run.result() for run in runs if run.result().returncode != 0]
            for failure in failures:
                print(failure.stdout + failure.stderr, flush=True)
            return not failures

        try:
            yield passes
        finally:
            pool.shutdown(cancel_futures=True)
