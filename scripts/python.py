"""Runs a pytest suite for Meson: `python3 -m scripts.python SUITE LIBRARY [pytest's options]`."""

import hashlib
import os
import re
import shutil
from pathlib import Path

from scripts import build, fetch
from scripts.shell import ROOT, Stop, main, prepend, say, succeeds

# Each suite's folder and packages.
SUITES = {
    "dev": ("tests/dev", ("pytest",)),
    "header": ("tests/header", ("pycparser", "pytest")),
    "wheel": ("tests/wheel", ("build", "pytest")),
    "python": ("bindings/python/tests", fetch.TEST_PACKAGES),
    "bench": ("bench/tests", fetch.TEST_PACKAGES),
    "formats": ("tests/formats", (*fetch.BINDING_PACKAGES, "pytest")),
    "newest": ("bindings/python/tests", fetch.TEST_PACKAGES),
    "sglang": ("bindings/python/tests/sglang_plugin", fetch.TEST_PACKAGES),
    "vllm": ("bindings/python/tests/vllm_plugin", fetch.TEST_PACKAGES),
}
# The tests that depend on transformers' code, which `newest` repeats with its newest release.
NEWEST = ("models", "checkpoint/test_checkpoint_keys.py")
SERVERS = ("vllm", "sglang")


def _installer(python: Path, home: str) -> list[str | Path]:
    if home in SERVERS:  # whose many files take pip half a minute
        return [fetch.uv(), "pip", "install", "--no-cache", f"--python={python}"]
    options = ["--no-cache-dir", "--no-compile", "--retries=1"]
    options += ["--ignore-requires-python"]  # gpt-oss asks for more than its reader needs
    return [python, "-m", "pip", "install", *options]


def _named_folders(folder: Path) -> list[Path]:
    """Those in its .pth files, which Python does not read in a folder of PYTHONPATH."""
    lines = [line for file in folder.glob("*.pth") for line in file.read_text().splitlines()]
    return [folder / line for line in lines if line and os.path.isdir(folder / line)]


def _overlay(python: Path, requirements: str, home: str, install: bool = True) -> bool:
    """Puts each paragraph's packages before the interpreter's own. False if one cannot be had."""
    folders = []
    for paragraph in (ROOT / requirements).read_text().split("\n\n"):
        wanted = re.findall(r"^[^#\s]+", paragraph, re.MULTILINE)
        folder = fetch.TOOLS / home / hashlib.sha256(f"{python}{wanted}".encode()).hexdigest()[:12]
        if install and not folder.exists():
            options: list[str | Path] = ["--quiet", "--no-deps", "--target", folder]
            if not succeeds(*_installer(python, home), *options, *wanted):
                shutil.rmtree(folder, ignore_errors=True)
        folders += [folder, *_named_folders(folder)]
    prepend("PYTHONPATH", *folders)
    return all(folder.exists() for folder in folders)


def expose_peers(install: bool) -> None:
    """Lets a benchmark import the peers in .tools/peers. `install` fetches those it lacks."""
    python = fetch.python_with(*fetch.BENCH_PACKAGES)
    if install:
        say("looking for the peers in .tools/peers, and fetching those that are not there")
    if not _overlay(python, "bench/peers/requirements.txt", "peers", install) and install:
        say("pip failed, so the peers that need what it lacks will not run")


def test(suite: str, library: str, *arguments: str) -> bool:
    folder, packages = SUITES[suite]
    python, targets = fetch.python_with(*packages), [folder]
    build.expose_to_python(Path(library).resolve())
    # On busy cores, torch's spinning threads make some tests five times as slow.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if suite == "formats" and not _overlay(python, f"{folder}/requirements.txt", "makers"):
        say("pip failed, so the tests that need what it lacks are skipped")
    if suite == "newest":
        if not _overlay(python, "scripts/newest.txt", "newest"):
            raise Stop("pip could not fetch the newest transformers")
        os.environ["HF_HUB_OFFLINE"] = "1"  # from_pretrained looks for kernels on the Hub
        targets = ["-m", "not model", *(f"{folder}/{path}" for path in NEWEST)]
    if suite in SERVERS and not _overlay(python, f"{folder}/requirements.txt", suite):
        raise Stop(f"uv could not fetch {suite}")
    return succeeds(python, "-m", "pytest", "-q", *targets, *arguments)


if __name__ == "__main__":
    main(test)
