"""Runs `meson test` and counts the cases in its log, where Meson itself counts programs."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from scripts.shell import succeeds

OUTCOMES = ("passed", "failed", "skipped")
# A line for each case, with a group for each outcome, from the tests that write no XML report.
_CARGO = r"^test .+ \.\.\. (?:(ok)|(FAILED)|(ignored))"
_PRINTED = {"go": r"^ *--- (?:(PASS)|(FAIL)|(SKIP))", "rust": _CARGO, "rust-doc": _CARGO}


def _reported(path: str) -> Counter[str]:
    try:
        report = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError):  # the program did not finish
        return Counter()
    if (totals := report.find("OverallResultsCases")) is not None:  # Catch2's
        counts = (int(totals.attrib[name]) for name in ("successes", "failures", "skips"))
        return Counter(dict(zip(OUTCOMES, counts, strict=True)))
    cases = ({child.tag for child in case} for case in report.iter("testcase"))
    return Counter(
        "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        for tags in cases
    )


def cases_of(test: dict[str, Any]) -> Counter[str]:
    """A program that lists no cases is one. One that should, and crashes or has none, fails."""
    tally = Counter(passed=int(test["result"] == "OK"))
    if reports := [word for word in test["command"] if word.endswith(".xml")]:
        tally = _reported(reports[0])
    elif pattern := _PRINTED.get(re.split("[ :]", test["name"])[-1]):
        lines = re.finditer(pattern, test["stdout"], re.MULTILINE)
        tally = Counter(OUTCOMES[(line.lastindex or 0) - 1] for line in lines)
    if test["result"] == "SKIP":
        return +tally or Counter(skipped=1)
    return +tally if test["result"] == "OK" and tally.total() else tally | Counter(failed=1)


def run(folder: Path, selection: Sequence[str]) -> Counter[str]:
    log = folder / "meson-logs/testlog.json"
    for stale in (log, *folder.glob("reports/*.xml")):
        stale.unlink(missing_ok=True)
    os.environ.setdefault("MALLOC_PERTURB_", "0")  # else Meson has every allocation filled
    options = ["--no-rebuild", "--num-processes=1", "--verbose"]
    passed = succeeds("meson", "test", "-C", folder, *options, *selection)
    tests = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    tally = sum(map(cases_of, tests), Counter[str]())
    return tally if passed and tally else tally | Counter(failed=1)
