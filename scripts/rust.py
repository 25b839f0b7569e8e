"""Runs Cargo with a built library in reach: `python3 -m scripts.rust LIBRARY ARGUMENTS...`."""

import os
from pathlib import Path

from scripts import build, fetch
from scripts.shell import REQUIRE_GPU, ROOT, Missing, main, prepend, succeeds


def cargo(*arguments: str) -> bool:
    if fetch.version("cargo") < (1, 85):
        raise Missing("found no Rust 1.85 or later: install it, with clippy and rustfmt")
    os.environ["CARGO_TARGET_DIR"] = str(fetch.TOOLS / "cargo-target")
    return succeeds("cargo", *arguments, folder=ROOT / "bindings/rust")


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
