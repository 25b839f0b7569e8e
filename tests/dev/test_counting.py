"""How `./dev test` counts the cases of each test in Meson's log."""

from pathlib import Path

import pytest

from scripts.suites import OUTCOMES, cases_of

CATCH2 = '<run><OverallResultsCases successes="{}" failures="{}" skips="{}"/></run>'
PASSING = "<suite><testcase/><testcase/><testcase><skipped/></testcase></suite>"
FAILING = "<suite><testcase><error/></testcase><testcase><failure/></testcase></suite>"
GO = "--- PASS: TestA (0s)\n    --- PASS: TestA/b (0s)\n--- SKIP: TestC (0s)\nPASS\n"
CARGO = "test a ... ok\ntest b ... ignored, needs a GPU\ntest result: ok. 1 passed\n"


def counted(name: str, result: str, *arguments: str, stdout: str = "") -> tuple[int, ...]:
    test = {"name": name, "result": result, "command": ["program", *arguments], "stdout": stdout}
    return tuple(cases_of(test)[outcome] for outcome in OUTCOMES)


@pytest.mark.parametrize(
    ("result", "report", "expected"),
    [
        ("OK", CATCH2.format(5, 0, 2), (5, 0, 2)),
        ("FAIL", CATCH2.format(5, 3, 2), (5, 3, 2)),
        ("SKIP", CATCH2.format(0, 0, 7), (0, 0, 7)),
        ("FAIL", CATCH2.format(5, 0, 0), (5, 1, 0)),  # a crash at exit
        ("OK", CATCH2.format(0, 0, 0), (0, 1, 0)),
        ("OK", PASSING, (2, 0, 1)),
        ("FAIL", FAILING, (0, 2, 0)),
        ("TIMEOUT", "<run><TestCase", (0, 1, 0)),
        ("OK", None, (0, 1, 0)),
    ],
)
def test_a_report(
    result: str, report: str | None, expected: tuple[int, ...], tmp_path: Path
) -> None:
    if report:
        (tmp_path / "report.xml").write_text(report)
    assert counted("moekern:any", result, str(tmp_path / "report.xml")) == expected


@pytest.mark.parametrize(
    ("name", "result", "stdout", "expected"),
    [
        ("bindings - moekern:go", "OK", GO, (2, 0, 1)),
        ("moekern:bindings / go", "FAIL", GO + "panic: ...\n", (2, 1, 1)),  # an older Meson's name
        ("bindings - moekern:go", "SKIP", "", (0, 0, 1)),
        ("bindings - moekern:rust", "OK", CARGO, (1, 0, 1)),
        ("bindings - moekern:rust-doc", "OK", "running 0 tests\n", (0, 1, 0)),
        ("moekern:plain", "OK", "", (1, 0, 0)),
        ("moekern:plain", "SKIP", "", (0, 0, 1)),
        ("moekern:plain", "TIMEOUT", "", (0, 1, 0)),
    ],
)
def test_no_report(name: str, result: str, stdout: str, expected: tuple[int, ...]) -> None:
    assert counted(name, result, stdout=stdout) == expected
