"""Chooses nvcc and the GPU targets for Meson, and fetches NVIDIA's compiler if a GPU needs one.

It prints three lines: nvcc's path (empty for a build without CUDA), the targets, and why.
"""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ALL_TARGETS = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120", "compute_80")
PTX = "compute_80"
OLDEST_RELEASE = (12, 5)
# NVIDIA's own packages. Those of CUDA 12 lack the compiler.
FETCHED_RELEASE = (13, 0)
COMPILER = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
)
RUNTIME = "nvidia-cuda-runtime==13.0.96"
FETCHED_NVCC = "nvidia/cu13/bin/nvcc"
_DRIVERS_GPUS = Path("/proc/driver/nvidia/gpus")
_FOR_THE_CPU = "To build for the CPU alone, give Meson -Dcuda=disabled."


class Refusal(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    targets: tuple[str, ...] = ()  # one for each kind of GPU that moekern runs on
    cuda: int | None = None  # the driver's major version
    has_unknown_gpu: bool = False  # Linux lists one, but the driver's library does not answer


def target_for(major: int, minor: int) -> str:
    ampere = "sm_89" if minor == 9 else "sm_80"
    return {8: ampere, 9: "sm_90a", 10: "sm_100", 12: "sm_120"}.get(major, PTX)


def look_at_machine() -> Machine:
    silent = Machine(has_unknown_gpu=any(_DRIVERS_GPUS.glob("*")))
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return silent
    count, version, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return silent
    driver.cuDriverGetVersion(ctypes.byref(version))
    targets = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        targets += [target_for(major.value, minor.value)] if major.value >= 8 else []
    return Machine(tuple(dict.fromkeys(targets)), version.value // 1000 if targets else None)


def choose_targets(wanted: list[str], machine: Machine) -> tuple[list[str], str]:
    if "native" not in wanted:
        return wanted, "as given"
    own = [*machine.targets, PTX] if machine.targets else ALL_TARGETS
    targets = [name for name in ALL_TARGETS if name in own or name in wanted]
    return targets, "this machine's, and PTX" if machine.targets else "all, as no GPU is in sight"


def fault_of(release: tuple[int, int], targets: list[str], machine: Machine) -> str | None:
    """Why that release of nvcc will not do."""
    name = f"nvcc {release[0]}.{release[1]}"
    if release < OLDEST_RELEASE:
        return f"{name} is older than 12.5"
    if release < (12, 8) and (late := [each for each in targets if each in ("sm_100", "sm_120")]):
        return f"{name} cannot build {late[0]}, which needs 12.8"
    if machine.cuda is not None and release[0] > machine.cuda:
        return f"{name} is too new for this machine's driver, which runs CUDA {machine.cuda}"
    return None


def release_of(nvcc: str) -> tuple[int, int]:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not (found := re.search(r"release (\d+)\.(\d+)", banner)):
        raise Refusal(f"{nvcc} --version names no release. {_FOR_THE_CPU}")
    return int(found[1]), int(found[2])


def fetch_nvcc(folder: Path) -> Path | None:
    """pip hides itself from a build, so this one comes from an environment of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    toolkit, partial = folder / "toolkit", folder / "partial"
    pip = [str(folder / "venv/bin/python"), "-m", "pip", "install", "--quiet", "--no-deps"]
    steps = (
        [sys.executable, "-m", "venv", str(folder / "venv")],
        [*pip, f"--target={partial}", *COMPILER, RUNTIME],
    )
    if not toolkit.exists():
        shutil.rmtree(partial, ignore_errors=True)
        if any(subprocess.run(step, env=environment, stdout=2).returncode for step in steps):
            return None
        partial.rename(toolkit)
    return toolkit / FETCHED_NVCC


def choose(
    nvcc: str, wanted: list[str], required: bool, machine: Machine, folder: Path
) -> list[str]:
    targets, reason = choose_targets(wanted, machine)
    release = release_of(nvcc) if nvcc else None
    fault = fault_of(release, targets, machine) if release else "there is no nvcc"
    if fault is None:
        return [nvcc, " ".join(targets), reason]
    if not (machine.targets or machine.has_unknown_gpu):
        if required or (release and release >= OLDEST_RELEASE):
            raise Refusal(
                f"{fault}. Put a suitable nvcc on the PATH, or name other targets in "
                f"-Dgpu_architectures. {_FOR_THE_CPU}"
            )
        return ["", "", f"no GPU is in sight and {fault}"]
    if fault_of(FETCHED_RELEASE, targets, machine):
        raise Refusal(
            f"this machine has a GPU, but {fault}. Its driver needs an nvcc of CUDA 12, from 12.8 "
            f"on: install that toolkit, or a driver from 580 on. {_FOR_THE_CPU}"
        )
    if fetched := fetch_nvcc(folder):
        return [str(fetched), " ".join(targets), f"{reason}; fetched nvcc, since {fault}"]
    raise Refusal(
        f"this machine has a GPU, but {fault}, and pip could not fetch {COMPILER[0]}. "
        f"Install the CUDA toolkit. {_FOR_THE_CPU}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvcc", default="", help="the one that Meson found")
    parser.add_argument("--required", action="store_true", help="as with -Dcuda=enabled")
    parser.add_argument("--cross", action="store_true", help="ignore this machine's GPUs")
    parser.add_argument("folder", type=Path, help="where a fetched compiler goes")
    parser.add_argument("targets", nargs="+")
    given = parser.parse_args()
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # a shell's choice is not the machine's
    machine = Machine() if given.cross else look_at_machine()
    try:
        print(*choose(given.nvcc, given.targets, given.required, machine, given.folder), sep="\n")
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
