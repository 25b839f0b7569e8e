"""Builds a release's wheels and archives with pinned toolchains, and checks them."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from package import choose_cuda
from scripts import build, fetch
from scripts.shell import ROOT, Stop, output, prepend, run, say

DIST = ROOT / "dist"
GLIBC = "2.28"
MOST_BYTES = 60_000_000
# The C library's parts, and the unwinder that it loads itself to end a thread.
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux.*)\.so")
# Those that start processes or threads by the hundred do not run under an emulator.
EMULATED_TESTS = "[cpu][gemm],[cpu][linear],[cpu][route],[cpu][blocks],[portable][blocks]"


@dataclass(frozen=True)
class Variant:
    machine: str
    cuda: int

    @property
    def is_cross(self) -> bool:
        return self.machine != os.uname().machine


VARIANTS = {
    f"{machine}-cuda{cuda}": Variant(machine, cuda)
    for machine, cuda in (("x86_64", 12), ("x86_64", 13), ("aarch64", 13))
}


class Toolchain:
    """GCC 14, which both releases of nvcc take, with the headers and libraries of an old glibc."""

    def __init__(self, variant: Variant) -> None:
        self._triple = f"{variant.machine}-conda-linux-gnu"
        platform = "linux-64" if variant.machine == "x86_64" else "linux-aarch64"
        packages = f"gxx_impl_{platform}=14.3", f"sysroot_{platform}={GLIBC}"
        self._bin = fetch.program(f"{self._triple}-g++", f"gcc-{variant.machine}", *packages).parent
        self.sysroot = self._bin.parent / self._triple / "sysroot"
        self.nvcc = self._fetch_nvcc(variant)

    def __getitem__(self, name: str) -> Path:
        return self._bin / f"{self._triple}-{name}"

    @staticmethod
    def _fetch_nvcc(variant: Variant) -> Path:
        if variant.cuda == 12:
            return fetch.program("nvcc", "cuda12", "cuda-nvcc-impl=12.8", "cuda-version=12.8")
        folder = fetch.TOOLS / f"cuda13-{variant.machine}"
        install: list[str | Path] = [fetch.uv(), "pip", "install", "--no-deps", "--target", folder]
        failure = "cannot fetch CUDA 13"
        run(*install, *choose_cuda.COMPILER, failure=failure)
        platform = f"--python-platform={variant.machine}-manylinux_2_28"
        run(*install, platform, choose_cuda.RUNTIME, failure=failure)
        return folder / choose_cuda.FETCHED_NVCC

    def machine_file(self, variant: Variant) -> str:
        programs = {"c": "gcc", "cpp": "g++", "ar": "ar", "strip": "strip", "objcopy": "objcopy"}
        lines = ["[binaries]", f"nvcc = '{self.nvcc}'"]
        lines += [f"{role} = '{self[name]}'" for role, name in programs.items()]
        if variant.is_cross:
            lines += ["[host_machine]", "system = 'linux'", "endian = 'little'"]
            lines += [f"{key} = '{variant.machine}'" for key in ("cpu_family", "cpu")]
        return "\n".join([*lines, ""])


def _compile(variant: Variant, tools: Toolchain, folder: Path) -> None:
    os.environ["NVCC_PREPEND_FLAGS"] = f"-ccbin {tools['g++']}"
    if not (folder / "build.ninja").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tools.ini").write_text(tools.machine_file(variant))
        run(
            *("meson", "setup", folder, "--prefix=/", "--libdir=lib", "--strip"),
            f"--{'cross' if variant.is_cross else 'native'}-file={folder / 'tools.ini'}",
            *("-Dcuda=enabled", f"-Dgpu_architectures={','.join(choose_cuda.ALL_TARGETS)}"),
            *("-Dstatic=true", "-Dprivate_runtime=true", "-Dpkgconfig.relocatable=true"),
            *("--force-fallback-for=catch2", "-Dcatch2:default_library=static"),
            failure="Meson cannot configure",
        )
    build.compile_targets(folder, "libmoekern.a", "moekern:shared_library", "tests/moekern_tests")


def _install(folder: Path, prefix: Path) -> Path:
    """Returns the shared library."""
    shutil.rmtree(prefix, ignore_errors=True)
    only = "--no-rebuild", "--skip-subprojects", "--quiet"
    run("meson", "install", "-C", folder, *only, "--destdir", prefix, failure="cannot install")
    (docs := prefix / "share/doc/moekern").mkdir(parents=True)
    for name in ("LICENSE", "CHANGELOG.md"):
        shutil.copy(ROOT / name, docs)
    library = (prefix / "lib/libmoekern.so").resolve()
    output("patchelf", "--remove-rpath", library)  # the compiler adds its own folder
    return library


def _check(variant: Variant, tools: Toolchain, folder: Path, library: Path) -> None:
    """Runs the installed libraries with the old glibc. Their GPU code is not run."""
    if (size := library.stat().st_size) > MOST_BYTES:
        raise Stop(f"{library} has {size} bytes, but may have {MOST_BYTES}")
    for name in output("patchelf", "--print-needed", library).split():
        if not SYSTEM_LIBRARY.match(name):
            raise Stop(f"{library} needs {name}")
    loader = next((tools.sysroot / "lib64").glob("ld-linux-*"))
    unwinder = Path(output(tools["gcc"], "-print-file-name=libgcc_s.so.1").strip())
    paths = library.parent, tools.sysroot / "lib64", unwinder.parent
    emulator = [f"qemu-{variant.machine}"] if variant.is_cross else []
    if emulator and not shutil.which(emulator[0]):
        raise Stop(f"found no qemu-{variant.machine} to test with (in Debian, qemu-user)")

    def run_with_old_glibc(program: Path, *arguments: str, failure: str) -> None:
        """The program itself names the loader, since one test starts it again."""
        copy, rpath = folder / f"{program.name}.old", ":".join(map(str, paths))
        output("patchelf", "--force-rpath", "--set-rpath", rpath, "--output", copy, program)
        output("patchelf", "--set-interpreter", loader, copy)
        run(*emulator, copy, *arguments, failure=failure)

    client, source = folder / "static_client", ROOT / "examples/c/minimal.c"
    archive = library.with_name("libmoekern.a")
    needs = "-lm", "-ldl", "-lpthread", "-lrt"
    output(tools["gcc"], f"-I{library.parents[1]}/include", source, archive, *needs, "-o", client)
    run_with_old_glibc(client, failure="the static library fails")
    tests = EMULATED_TESTS if variant.is_cross else "[cpu],[portable]"
    run_with_old_glibc(folder / "tests/moekern_tests", tests, failure="the tests failed")


def _make_wheel(
    variant: Variant, tools: Toolchain, python: Path, library: Path, into: Path
) -> None:
    strip = into.with_name("strip.ini")
    strip.write_text(f"[binaries]\nstrip = '{tools['strip']}'\n")
    settings = f"-Csetup-args=-Dwheel_library={library}", f"-Csetup-args=--native-file={strip}"
    output(python, "-m", "pip", "wheel", "--no-deps", *settings, "--wheel-dir", into, ROOT)
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{variant.machine}"
    output(python, "-m", "wheel", "tags", "--remove", f"--platform-tag={tag}", *into.glob("*.whl"))
    verdict = output(python, "-m", "auditwheel", "show", *into.glob("*.whl"))
    found = re.search(r'platform\s+tag:\s+"manylinux_2_(\d+)_', verdict)
    if not found or int(found[1]) > int(GLIBC.split(".")[1]):
        raise Stop(f"auditwheel does not allow {tag}:\n{verdict}")


def _write_checksums(folder: Path) -> None:
    lines = [
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n"
        for file in sorted(folder.iterdir())
    ]
    (folder / "SHA256SUMS").write_text("".join(lines))


def make(names: Iterable[str]) -> bool:
    """A variant's folder in dist/ is replaced only once all its checks have passed."""
    if os.uname().machine != "x86_64":
        raise Stop("releases are built on x86-64")
    fetch.build_tools()
    python = fetch.python_with("auditwheel", "patchelf", "wheel")
    prepend("PATH", python.parent)
    for name in names:
        variant, folder = VARIANTS[name], ROOT / "build-release" / name
        tools = Toolchain(variant)
        _compile(variant, tools, folder)
        version = json.loads((folder / "meson-info/intro-projectinfo.json").read_text())["version"]
        prefix, made = folder / f"moekern-{version}-linux-{name}", folder / "made"
        library = _install(folder, prefix)
        _check(variant, tools, folder, library)
        shutil.rmtree(made, ignore_errors=True)
        _make_wheel(variant, tools, python, library, made)
        archive = made / f"{prefix.name}.tar.gz"
        output(
            "tar",
            "--owner=0",
            "--group=0",
            "--sort=name",
            "-czf",
            archive,
            "-C",
            folder,
            prefix.name,
        )
        _write_checksums(made)
        shutil.rmtree(DIST / name, ignore_errors=True)
        DIST.mkdir(exist_ok=True)
        shutil.move(made, DIST / name)
        say(f"made dist/{name}, with a library of {library.stat().st_size / 1e6:.1f} MB")
    return True
