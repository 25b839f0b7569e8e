"""MOEKERN_TEST_REQUIRE_GPU=1 turns a missing GPU into a failure, here and in bench/tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "arguments", ["bindings/python/tests/test_device_arrays.py -m cuda -x", "bench/tests --co"]
)
def test_a_hidden_gpu_fails_the_suite(arguments: str) -> None:
    pytest.importorskip("torch")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments.split()],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "MOEKERN_TEST_REQUIRE_GPU": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "a GPU is required, but torch sees no GPU" in done.stdout + done.stderr
