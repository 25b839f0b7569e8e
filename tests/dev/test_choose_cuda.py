"""What a build from source chooses, with stand-ins for the driver and nvcc. pip is never run."""

import os
import subprocess
import sys

import pytest

from package import choose_cuda
from package.choose_cuda import Machine, Refusal

ALL = "sm_80 sm_89 sm_90a sm_100 sm_120 compute_80"
HOPPER = Machine(("sm_90a",), 13)
OLD_DRIVER = Machine(("sm_90a",), 12)

DRIVER = """
#include <stdlib.h>
static const int gpus[] = {GPUS};
int cuInit(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = sizeof gpus / sizeof *gpus; return 0; }
int cuDeviceComputeCapability(int *major, int *minor, int device) {
  *major = gpus[device] / 10;
  *minor = gpus[device] % 10;
  return 0;
}
"""


def make_nvcc(folder, release):
    nvcc = folder / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def run(release, machine, wanted=("native",), required=False, online=True):
        monkeypatch.setattr(choose_cuda, "fetch_nvcc", lambda _: "fetched" if online else None)
        nvcc = make_nvcc(tmp_path, release) if release else ""
        path, targets, _ = choose_cuda.choose(nvcc, list(wanted), required, machine, tmp_path)
        return os.path.basename(path), targets

    return run


@pytest.mark.parametrize(
    ("release", "machine", "want"),
    [
        ("13.0", HOPPER, ("nvcc", "sm_90a compute_80")),
        ("12.5", OLD_DRIVER, ("nvcc", "sm_90a compute_80")),
        ("13.0", Machine(), ("nvcc", ALL)),
        (None, HOPPER, ("fetched", "sm_90a compute_80")),
        ("11.8", HOPPER, ("fetched", "sm_90a compute_80")),
        ("12.6", Machine(("sm_120",), 13), ("fetched", "sm_120 compute_80")),
        (None, Machine(has_unknown_gpu=True), ("fetched", ALL)),
        (None, Machine(), ("", "")),
        ("11.8", Machine(), ("", "")),
    ],
)
def test_the_default(choose, release, machine, want):
    assert choose(release, machine) == want


def test_named_targets_are_kept(choose):
    assert choose("12.5", HOPPER, ["sm_80"]) == ("nvcc", "sm_80")
    assert choose("13.0", HOPPER, ["native", "sm_80"]) == ("nvcc", "sm_80 sm_90a compute_80")


@pytest.mark.parametrize(
    ("release", "machine", "options", "words"),
    [
        (None, HOPPER, {"online": False}, "has a GPU, but there is no nvcc, and pip could not"),
        (None, OLD_DRIVER, {}, "needs an nvcc of CUDA 12"),
        ("13.0", OLD_DRIVER, {}, "nvcc 13.0 is too new for this machine's driver"),
        ("12.6", Machine(), {}, "nvcc 12.6 cannot build sm_100"),
        (None, Machine(), {"required": True}, "there is no nvcc"),
    ],
)
def test_a_gpu_is_never_left_out_quietly(choose, release, machine, options, words):
    with pytest.raises(Refusal, match=words + ".*-Dcuda=disabled"):
        choose(release, machine, **options)


@pytest.mark.parametrize(
    ("gpus", "flags", "want"),
    [
        ("90,90", [], "sm_90a compute_80"),
        ("75,86,89,121", [], "sm_80 sm_89 sm_120 compute_80"),
        ("110", [], "compute_80"),
        ("75", [], ALL),
        ("90", ["--cross"], ALL),
    ],
)
def test_asks_the_driver_about_every_gpu(tmp_path, gpus, flags, want):
    compiler = ["cc", "-shared", "-fPIC", f"-DGPUS={gpus}", "-xc", "-"]
    subprocess.run([*compiler, "-o", tmp_path / "libcuda.so.1"], input=DRIVER.encode(), check=True)
    nvcc = make_nvcc(tmp_path, "12.8")
    printed = subprocess.check_output(
        [sys.executable, choose_cuda.__file__, "--nvcc", nvcc, *flags, tmp_path, "native"],
        env={"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert printed.splitlines()[:2] == [nvcc, want]
