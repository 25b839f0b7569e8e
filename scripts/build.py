"""Configures and builds with Meson."""

from __future__ import annotations

import ctypes
import json
import os
from pathlib import Path
from typing import Any

from scripts import fetch
from scripts.shell import ROOT, run

BUILD = ROOT / "build"
LIBRARY = BUILD / "libmoekern.so"


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


def introspect(folder: Path, topic: str) -> Any:
    return json.loads((folder / "meson-info" / f"intro-{topic}.json").read_text())


def configure(folder: Path, *options: str) -> None:
    """Sets up a build without tests, unless the folder holds a build already."""
    fetch.build_tools()
    if not (folder / "build.ninja").exists():
        run("meson", "setup", folder, "-Dtests=false", *options, failure="Meson cannot configure")


def configure_with_tests() -> None:
    configure(BUILD)
    catch2 = fetch.catch2()
    options = {option["name"]: option["value"] for option in introspect(BUILD, "buildoptions")}
    if not options["tests"]:
        search = [f"-Dpkg_config_path={catch2}"] if catch2 else []
        failure = (
            "Meson cannot configure the tests. They need Catch2 3.3 or later: from the system, "
            "through micromamba, mamba or conda, or downloaded by subprojects/catch2.wrap"
        )
        tests = ["-Dtests=true", "-Dgpu_architectures=sm_80,sm_90a", *search]
        run("meson", "setup", "--reconfigure", BUILD, *tests, failure=failure)


def compile_targets(folder: Path, *targets: str) -> None:
    run("meson", "compile", "-C", folder, *targets, failure="the build failed")


def refresh(folder: Path) -> None:
    """Brings the list of compile commands up to date, without compiling."""
    run("ninja", "-C", folder, "build.ninja", failure="Meson cannot configure")


def build_library() -> None:
    configure(BUILD)
    compile_targets(BUILD, "moekern:shared_library")


def expose_to_python() -> None:
    """Lets the programs started from here import the binding, which then loads this build."""
    os.environ["MOEKERN_LIBRARY"] = str(LIBRARY)
    paths = [str(ROOT / "bindings/python"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
