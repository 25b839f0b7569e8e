"""Configures and builds with Meson."""

import json
import os
from pathlib import Path

from package import choose_cuda
from scripts import fetch
from scripts.shell import ROOT, prepend, run

BUILD = ROOT / "build"
LIBRARY = BUILD / "libmoekern.so"


def gpu_architecture() -> str | None:
    """The code that suits the first GPU, if there is one."""
    return next(iter(choose_cuda.look_at_machine().targets), None)


def _architectures(*others: str) -> str:
    """Each takes minutes to compile, so only this machine's is added."""
    names = {gpu_architecture() or "sm_80", *others}
    return "-Dgpu_architectures=" + ",".join(sorted(names))


def configure(folder: Path, *options: str) -> None:
    """Sets up a build without tests, unless the folder holds a build already."""
    fetch.build_tools()
    if not (folder / "build.ninja").exists():
        options = ("-Dtests=false", _architectures(), *options)
        run("meson", "setup", folder, *options, failure="Meson cannot configure")


def configure_with_tests() -> None:
    configure(BUILD)
    catch2 = fetch.catch2()
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    if not next(option["value"] for option in options if option["name"] == "tests"):
        search = [f"-Dpkg_config_path={catch2}"] if catch2 else []
        failure = (
            "Meson cannot configure the tests. They need Catch2 3.3 or later: from the system, "
            "through micromamba, mamba or conda, or downloaded by subprojects/catch2.wrap"
        )
        tests = ["-Dtests=true", "-Dstatic=true", _architectures("sm_80", "sm_90a"), *search]
        run("meson", "setup", "--reconfigure", BUILD, *tests, failure=failure)


def compile_targets(folder: Path, *targets: str) -> None:
    run("meson", "compile", "-C", folder, *targets, failure="the build failed")


def build_library() -> None:
    configure(BUILD)
    compile_targets(BUILD, "moekern:shared_library")


def expose_to_python(library: Path) -> None:
    """Lets the programs started from here import the binding, which then loads `library`."""
    os.environ["MOEKERN_LIBRARY"] = str(library)
    prepend("PYTHONPATH", ROOT / "bindings/python")
