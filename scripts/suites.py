"""Runs the test suites and counts their cases."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

from scripts.build import BUILD, introspect
from scripts.shell import ROOT, say

Tally = Counter[str]  # of "passed", "failed" and "skipped"

REPORT = BUILD / "test-report.xml"
PYTEST_FOLDERS = {"python": "bindings/python/tests", "bench": "bench/tests"}
PYTEST_SECONDS = 1200
SKIPPED_STATUS = 77  # Meson's, for a program that cannot test here


def summary(tally: Tally) -> str:
    return ", ".join(f"{tally[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def _catch2_cases(report: ElementTree.Element) -> Tally:
    # Its JUnit report would count each section as a case.
    totals = next(report.iter("OverallResultsCases")).attrib
    names = {"passed": "successes", "failed": "failures", "skipped": "skips"}
    return Counter({outcome: int(totals[name]) for outcome, name in names.items()})


def _junit_cases(report: ElementTree.Element) -> Tally:
    def outcome(case: ElementTree.Element) -> str:
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            return "failed"
        return "skipped" if "skipped" in tags else "passed"

    return Counter(map(outcome, report.iter("testcase")))


def write_junit(path: Path, cases: Sequence[tuple[str, str]]) -> None:
    """Each case is a name, and an outcome as a Tally counts it."""
    report = ElementTree.Element("testsuite")
    for name, outcome in cases:
        case = ElementTree.SubElement(report, "testcase", name=name)
        if outcome != "passed":
            ElementTree.SubElement(case, "skipped" if outcome == "skipped" else "failure")
    ElementTree.ElementTree(report).write(path)


def _run_suite(
    name: str,
    command: Sequence[str | Path],
    count: Callable[[ElementTree.Element], Tally] | None,
    seconds: float | None,
    env: dict[str, str] | None = None,
    folder: Path = ROOT,
) -> Tally:
    """Without `count` the program is one case. One that crashes or overruns is one failure."""
    say(f"testing {name}")
    REPORT.unlink(missing_ok=True)
    try:
        status = subprocess.run(command, cwd=folder, env=env, timeout=seconds).returncode
        if count is not _catch2_cases and status == SKIPPED_STATUS:
            return Counter(skipped=1)
        tally = count(ElementTree.parse(REPORT).getroot()) if count else Counter(passed=1)
    except (subprocess.TimeoutExpired, OSError, ElementTree.ParseError, StopIteration) as error:
        say(f"{name} did not finish: {error}")
        return Counter(failed=1)
    all_skipped = count is _catch2_cases and status == 4 and tally["skipped"] > 0
    if tally["failed"] == 0 and not all_skipped and (status != 0 or not any(tally.values())):
        say(f"{name} ended with status {status}")
        return (tally if count else Counter()) + Counter(failed=1)
    return tally


def _with_own_reporters(command: list[str]) -> list[str]:
    """Those that the build names are for `meson test`."""
    kept = [word for before, word in pairwise(["", *command]) if "--reporter" not in (before, word)]
    return [*kept, "--reporter", "console", "--reporter", f"xml::out={REPORT}"]


def run_native() -> Tally:
    """Every test that Meson knows of, but for the suites that `./dev test` runs by their names."""
    apart = {"moekern:formats", "moekern:python"}
    tests = [test for test in introspect(BUILD, "tests") if apart.isdisjoint(test["suite"])]
    if not tests:
        say("the build defines no tests")
        return Counter(failed=1)
    tally: Tally = Counter()
    for test in tests:
        command, count = test["cmd"], None
        if "moekern:junit" in test["suite"]:  # it can report its cases
            command, count = [*command, f"--junitxml={REPORT}"], _junit_cases
        elif b"Catch2" in Path(command[0]).read_bytes():
            command, count = _with_own_reporters(command), _catch2_cases
        tally += _run_suite(
            test["name"],
            command,
            count,
            test["timeout"] if test["timeout"] > 0 else None,
            {**os.environ, **test["env"]},
            Path(test["workdir"] or BUILD),
        )
    return tally


def run_pytest(python: Path, folder: str) -> Tally:
    command: list[str | Path] = [python, "-m", "pytest", "-q", f"--junitxml={REPORT}", folder]
    return _run_suite(folder, command, _junit_cases, PYTEST_SECONDS)


def run_script(name: str) -> Tally:
    """A suite that fetches packages of its own, and then runs pytest."""
    command = [sys.executable, "-m", f"scripts.{name}", f"--junitxml={REPORT}"]
    return _run_suite(name, command, _junit_cases, PYTEST_SECONDS)
