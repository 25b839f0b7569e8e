"""What a maintainer needs to know of a machine, found without the library."""

import os
import platform
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_PACKAGES = "moekern numpy ml_dtypes torch triton transformers safetensors gguf vllm sglang"
# x86's and Arm's fields of /proc/cpuinfo, without serial numbers.
_PROCESSOR = (
    *("model name", "vendor_id", "cpu family", "model", "stepping", "flags"),
    *("CPU implementer", "CPU part", "Features"),
)
_GPU_FIELDS = "name,compute_cap,memory.total,driver_version,compute_mode,mig.mode.current"
_VARIABLES = ("MOEKERN_", "CUDA_", "LD_", "OMP_")
_SMI_SECONDS = 30


def facts() -> Iterator[tuple[str, str]]:
    """Each with its title."""
    yield "system", f"{platform.system()} {platform.release()}, {platform.machine()}"
    yield "distribution", _distribution()
    yield "C library", " ".join(platform.libc_ver()).strip() or "not glibc"
    yield "Python", f"{platform.python_implementation()} {platform.python_version()}"
    yield "packages", ", ".join(_packages())
    yield "variables set", " ".join(sorted(n for n in os.environ if n.startswith(_VARIABLES)))
    page = os.sysconf("SC_PAGE_SIZE")
    yield "memory", f"{os.sysconf('SC_PHYS_PAGES') * page / 2**30:.1f} GiB, in pages of {page} B"
    yield "NUMA nodes", str(len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))
    yield "processors", f"{len(os.sched_getaffinity(0))} allowed, of {os.cpu_count()}"
    yield from _processor()
    yield from (("nvidia-smi", line) for line in _gpus())


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "unknown"


def _packages() -> Iterator[str]:
    for name in _PACKAGES.split():
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue


def _processor() -> list[tuple[str, str]]:
    """Each distinct value, since cores may differ."""
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError as reason:
        return [("processor", f"unknown: {reason.strerror}")]
    fields = ((key.strip(), value.strip()) for key, _, value in (n.partition(":") for n in lines))
    return [field for field in dict.fromkeys(fields) if field[0] in _PROCESSOR]


def _gpus() -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS
        )
    except OSError as reason:
        return [f"cannot be run: {reason.strerror}"]
    except subprocess.TimeoutExpired:
        return [f"gave no answer in {_SMI_SECONDS} s"]
    return (done.stdout + done.stderr).strip().splitlines()
