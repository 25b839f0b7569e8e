"""Finds tools on the machine, and fetches those it lacks into .tools/ in the checkout."""

import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from scripts.shell import ROOT, Stop, capture, prepend, run, say, succeeds

TOOLS = ROOT / ".tools"
VENV = TOOLS / "venv"
LOCK = ROOT / "requirements.txt"
PINS = dict(re.findall(r"^(\S+)==(\S+)", LOCK.read_text(), re.MULTILINE))
# Other versions of these give other verdicts. Of the other packages, any version will do.
EXACT = {"mypy", "ruff", "torch", "transformers"}
BINDING_PACKAGES = ("numpy", "ml_dtypes", "torch", "transformers", "safetensors", "gguf")
BENCH_PACKAGES = (*BINDING_PACKAGES, "matplotlib")
TEST_PACKAGES = (*BENCH_PACKAGES, "pytest", "accelerate", "peft")


def _has(name: str, folders: list[str]) -> bool:
    found = next(iter(metadata.distributions(name=name, path=folders)), None)
    return found is not None and (name not in EXACT or found.version.split("+")[0] == PINS[name])


def _venv_with(*names: str) -> Path:
    """The bin folder of the checkout's own environment, with these packages in it."""
    failure = "cannot fetch packages. It needs Python 3.11 or later, python3-venv and a network"
    if not (VENV / "bin/uv").exists():
        run(sys.executable, "-m", "venv", VENV, failure=failure)
        run(VENV / "bin/python", "-m", "pip", "install", "-q", "-c", LOCK, "uv", failure=failure)
    folders = [str(path) for path in VENV.glob("lib/python*/site-packages")]
    if lacking := [name for name in names if not _has(name, folders)]:
        install = ["pip", "install", "--no-cache", f"--python={VENV}", f"--constraints={LOCK}"]
        run(VENV / "bin/uv", *install, *lacking, failure=failure)
    return VENV / "bin"


def uv() -> Path:
    return _venv_with() / "uv"


def python_with(*names: str) -> Path:
    """An interpreter that has these packages: the running one, if it does."""
    suffices = all(_has(name, sys.path) for name in names)
    return Path(sys.executable) if suffices else _venv_with(*names) / "python"


def version(program: str, flag: str = "--version") -> tuple[int, ...]:
    """Major and minor, or nothing if the program is missing or does not run."""
    found = shutil.which(program) and re.search(r"(\d+)\.(\d+)", capture(program, flag).stdout)
    return (int(found[1]), int(found[2])) if found else ()


def _put_on_path(program: Path) -> None:
    """Links one program, so that its neighbours do not hide the machine's own."""
    link = TOOLS / "bin" / program.name
    link.parent.mkdir(exist_ok=True)
    if not link.exists():
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(program, link.parent))
    prepend("PATH", link.parent)


def build_tools() -> None:
    """Puts Meson and Ninja on PATH."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if variable not in os.environ and not shutil.which(default):
            raise Stop(f"found no `{default}`: install GCC 12 or later, or set {variable}")
    for name, oldest in {"meson": (1, 1), "ninja": (1, 10)}.items():
        if version(name) < oldest:
            _put_on_path(_venv_with(name) / name)


def from_conda(folder: str, proof: str, *arguments: str) -> Path | None:
    """Installs from conda-forge unless the file `proof` is there. Returns it, or None."""
    prefix = TOOLS / folder
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager and not (prefix / proof).exists():
        say(f"fetching {arguments[0]} from conda-forge into .tools/{folder}")
        shutil.rmtree(prefix, ignore_errors=True)
        os.environ["CONDA_PKGS_DIRS"] = str(TOOLS / "conda-packages")
        channel = ["--override-channels", "-c", "conda-forge"]
        succeeds(manager, "create", "-y", "-q", "-p", prefix, *channel, *arguments)
    return prefix / proof if (prefix / proof).exists() else None


def program(name: str, folder: str, *packages: str) -> Path:
    if fetched := from_conda(folder, f"bin/{name}", *packages):
        return fetched
    raise Stop(f"found no {name} ({packages[0]}): install it, or micromamba to fetch it with")


def catch2() -> Path | None:
    """The pkg-config folder of a fetched Catch2; None leaves it to the system or Meson's wrap."""
    if not shutil.which("pkg-config"):
        if not (fetched := from_conda("pkg-config", "bin/pkg-config", "pkg-config")):
            return None
        _put_on_path(fetched)
    if capture("pkg-config", "--atleast-version=3.3", "catch2-with-main").returncode == 0:
        return None
    # The last release there that is built with GCC 12. Later ones need a newer libstdc++.
    found = from_conda("catch2", "share/pkgconfig/catch2.pc", "catch2=3.6.0", "--no-deps")
    if not found:
        return None
    for recipe in found.parent.glob("*.pc"):  # so that the checkout can be moved
        if str(TOOLS) in (text := recipe.read_text()):
            recipe.write_text(text.replace(str(TOOLS / "catch2"), "${pcfiledir}/../.."))
    return found.parent
