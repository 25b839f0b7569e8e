"""Finds tools on the machine, and fetches those it lacks into .tools/ in the checkout."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from scripts.shell import ROOT, Stop, capture, run, say, succeeds

TOOLS = ROOT / ".tools"
VENV = TOOLS / "venv"
PINS = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
# Other versions of these give other verdicts. Of the other packages, any version will do.
EXACT = {"mypy", "ruff", "torch", "transformers"}
BINDING_PACKAGES = ("numpy", "ml_dtypes", "torch", "transformers", "safetensors")
BENCH_PACKAGES = (*BINDING_PACKAGES, "matplotlib")
TEST_PACKAGES = (*BENCH_PACKAGES, "pytest", "accelerate", "peft")
LLVM_MAJORS = {"clang-format": 14, "clang-tidy": 22}
NEEDS = "It needs Python 3.11 or later and a network; or install the packages for python3"


def _lacking(names: Sequence[str], search_path: list[str]) -> list[str]:
    def usable(name: str) -> bool:
        found = next(iter(metadata.distributions(name=name, path=search_path)), None)
        return found is not None and (
            name not in EXACT or found.version.partition("+")[0] == PINS[name]
        )

    return [name for name in names if not usable(name)]


def _uv() -> Path:
    """It unpacks PyTorch's gigabytes much faster than pip does."""
    program = VENV / "bin/uv"
    if not program.exists():
        advice = "on Debian and Ubuntu it needs the package python3-venv"
        run(sys.executable, "-m", "venv", VENV, failure=f"cannot make .tools/venv: {advice}")
        install = ["-m", "pip", "install", "--no-cache-dir", "--quiet", f"uv=={PINS['uv']}"]
        run(VENV / "bin/python", *install, failure=f"pip could not fetch uv. {NEEDS}")
    return program


def _venv_with(names: Sequence[str]) -> Path:
    """The checkout's own environment, with these packages in it. Returns its bin folder."""
    folders = [str(path) for path in VENV.glob("lib/python*/site-packages")]
    pinned = [f"{name}=={PINS[name]}" for name in _lacking(names, folders)]
    if pinned:
        say(f"fetching {', '.join(pinned)} into .tools/venv")
        install = ["pip", "install", "--no-cache", "--quiet", f"--python={VENV}"]
        run(_uv(), *install, *pinned, failure=f"uv could not fetch {', '.join(pinned)}. {NEEDS}")
    return VENV / "bin"


def python_with(*names: str) -> Path:
    """An interpreter that has these packages: the running one, if it does."""
    return _venv_with(names) / "python" if _lacking(names, sys.path) else Path(sys.executable)


def _folder_with(python: Path, paragraph: str, home: str) -> Path:
    """The folder of one paragraph of requirements. It is absent if pip fails."""
    wanted = re.findall(r"^[^#\s]+", paragraph, re.MULTILINE)
    folder = TOOLS / home / hashlib.sha256(f"{python}{wanted}".encode()).hexdigest()[:12]
    if not folder.exists():
        say(f"fetching {' '.join(wanted)} into .tools/{home}")
        options = ["--quiet", "--no-cache-dir", "--no-compile", "--no-deps", "--retries=1"]
        options += ["--ignore-requires-python"]  # gpt-oss asks for more than its reader needs
        succeeds(python, "-m", "pip", "install", *options, "--target", folder, *wanted)
    return folder


def put_on_python_path(python: Path, requirements: Path, home: str) -> bool:
    """Puts these packages before the interpreter's own. False if some could not be fetched."""
    paragraphs = requirements.read_text().split("\n\n")
    folders = [_folder_with(python, paragraph, home) for paragraph in paragraphs]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    return all(folder.exists() for folder in folders)


def _version(program: str | Path, flag: str = "--version") -> tuple[int, ...]:
    """Major and minor, or nothing if the program is missing or does not run."""
    if not shutil.which(program):
        return ()
    found = re.search(r"(\d+)\.(\d+)", capture(program, flag).stdout)
    return (int(found[1]), int(found[2])) if found else ()


def _put_on_path(program: Path) -> None:
    """Links one program, so that its neighbours do not hide the machine's own."""
    link = TOOLS / "bin" / program.name
    link.parent.mkdir(exist_ok=True)
    if not link.exists():
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(program, link.parent))
    os.environ["PATH"] = f"{link.parent}{os.pathsep}{os.environ['PATH']}"


def build_tools() -> None:
    """Puts Meson and Ninja on PATH."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if variable not in os.environ and not shutil.which(default):
            raise Stop(f"found no `{default}`: install GCC 12 or later, or set {variable}")
    oldest = {"meson": (1, 1), "ninja": (1, 10)}
    for name, version in oldest.items():
        if _version(name) < version:
            _put_on_path(_venv_with([name]) / name)


def _from_conda(folder: str, proof: str, *arguments: str) -> Path | None:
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


def catch2() -> Path | None:
    """The pkg-config folder of a fetched Catch2; None leaves it to the system or Meson's wrap."""
    if not shutil.which("pkg-config"):
        program = _from_conda("pkg-config", "bin/pkg-config", "pkg-config")
        if program is None:
            return None
        _put_on_path(program)
    if capture("pkg-config", "--atleast-version=3.3", "catch2-with-main").returncode == 0:
        return None
    # The last release there that is built with GCC 12. Later ones need a newer libstdc++.
    found = _from_conda("catch2", "share/pkgconfig/catch2.pc", "catch2=3.6.0", "--no-deps")
    if found is None:
        return None
    for recipe in found.parent.glob("*.pc"):  # so that the checkout can be moved
        text = recipe.read_text()
        if str(TOOLS) in text:
            recipe.write_text(text.replace(str(TOOLS / "catch2"), "${pcfiledir}/../.."))
    return found.parent


def llvm_tool(name: str) -> str:
    """clang-format or clang-tidy, of the one release that the sources are checked with."""
    major = LLVM_MAJORS[name]
    for program in (f"{name}-{major}", name):
        if _version(program)[:1] == (major,):
            return program
    fetched = _from_conda(f"llvm-{major}", f"bin/{name}", f"clang-tools={major}")
    if fetched is None:
        raise Stop(f"found no {name} {major}: install it, or micromamba to fetch it with")
    return str(fetched)


def go() -> Path | None:
    """Debian 12's is too old to pin memory."""
    if (found := shutil.which("go")) and _version(found, "version") >= (1, 22):
        return Path(found)
    return _from_conda("go", "bin/go", "go=1.26.3", "--no-deps")
