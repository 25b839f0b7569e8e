"""Runs Cargo with a built library in reach: `python3 -m scripts.rust LIBRARY ARGUMENTS...`."""

import os
from pathlib import Path

from scripts import build, fetch
from scripts.shell import REQUIRE_GPU, ROOT, Missing, main, prepend, succeeds

CRATE = ROOT / "bindings/rust"
# Debian 12's crates, as .ci/run installs them. Where they are, Cargo needs no registry.
DEBIAN = Path("/usr/share/cargo/registry")
DEBIANS_CRATES = ("half-1.6.0", "memmap2-0.5.7", "serde-1.0.152", "serde_json-1.0.87")


def cargo(command: str, *arguments: str, folder: Path = CRATE, cache: str = "target") -> bool:
    if fetch.version("cargo") < (1, 85):
        raise Missing("found no Rust 1.85 or later: install it, with clippy and rustfmt")
    os.environ["CARGO_TARGET_DIR"] = str(fetch.TOOLS / f"cargo-{cache}")
    sources = []
    if command != "fmt" and all((DEBIAN / name).exists() for name in DEBIANS_CRATES):
        sources += ["--config", 'source.crates-io.replace-with="debian"']
        sources += ["--config", f'source.debian.directory="{DEBIAN}"']
    unbuilt = ["env", "DOCS_RS=1"] if command == "clippy" else []  # it needs no vendored library
    return succeeds(*unbuilt, "cargo", command, *sources, *arguments, folder=folder)


def test(library: str, *arguments: str) -> bool:
    """`--cuda` says that the library has that back end. The ignored tests need a GPU."""
    for variable in ("LD_LIBRARY_PATH", "LIBRARY_PATH"):
        prepend(variable, Path(library).absolute().parent)
    os.environ["RUSTC_BOOTSTRAP"] = "1"  # else rustdoc takes any error for the expected one
    on_gpu = os.getenv(REQUIRE_GPU) == "1" or ("--cuda" in arguments and build.gpu_architecture())
    ignored = ["--", "--include-ignored"] if on_gpu and "--tests" in arguments else []
    return cargo(*(word for word in arguments if word != "--cuda"), *ignored)


if __name__ == "__main__":
    main(test)
