"""What may count as a skip. Each test hides the GPU, and runs the built tests as Meson does."""

import os
import sys
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from scripts.shell import REQUIRE_GPU, capture

LIBRARY = Path(os.environ["MOEKERN_LIBRARY"])
BUILD = LIBRARY.parent
SKIPPED = 77


def without_gpu(*command: str | Path, required: bool) -> CompletedProcess[str]:
    return capture("env", "CUDA_VISIBLE_DEVICES=", f"{REQUIRE_GPU}={required:d}", *command)


@pytest.mark.parametrize(
    ("tags", "required", "status"),
    [("[no-such-tag]", False, 1), ("[cuda][tiny]", False, SKIPPED), ("[cuda][tiny]", True, 1)],
)
def test_catch2(tags: str, required: bool, status: int, tmp_path: Path) -> None:
    program = BUILD / "tests/moekern_tests"
    assert program.exists()
    done = without_gpu("tests/catch2.sh", tmp_path / "report.xml", program, tags, required=required)
    assert done.returncode == status


@pytest.mark.parametrize(
    ("backend", "required", "status"),
    [("cuda", False, SKIPPED), ("cuda", True, 1), ("cpu", True, 0)],
)
def test_a_c_program(backend: str, required: bool, status: int) -> None:
    command = ["tests/needs_gpu.sh", BUILD / "tests/kept/client-next", backend]
    assert without_gpu(*command, required=required).returncode == status


@pytest.mark.parametrize(
    ("script", "arguments", "failures"),
    [
        (
            "go",
            "test -vet=off -count=1 -run=CUDA ./...",
            "--- FAIL: TestCUDA,--- FAIL: TestBatches",
        ),
        ("rust", "test --locked --tests host_and_gpu", "are_kept_apart ... FAILED"),
    ],
)
def test_a_binding_fails_if_a_gpu_is_required(script: str, arguments: str, failures: str) -> None:
    command = [sys.executable, "-m", f"scripts.{script}", str(LIBRARY), *arguments.split()]
    done = without_gpu(*command, required=True)
    if done.returncode == SKIPPED:
        pytest.skip(done.stderr)
    assert done.returncode == 1
    assert all(failure in done.stdout for failure in failures.split(","))
