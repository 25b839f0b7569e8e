"""The checks that `cargo test` cannot make: `python3 -m bindings.rust.tests.checks NAME [LIBRARY]`.

`vendored` compiles the library, which takes minutes, so Meson does not run it.
"""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts import build, fetch, rust
from scripts.shell import Missing, Stop, main, output, prepend, succeeds

PACKAGE = tomllib.loads((rust.CRATE / "Cargo.toml").read_text())["package"]
OTHER_TARGETS = ("x86_64-pc-windows-msvc", "aarch64-apple-darwin", "wasm32-unknown-unknown")
EXAMPLE = rust.CRATE / "examples/granite"


def oldest() -> bool:
    """The oldest Rust that we name compiles the crate, for this platform and for others."""
    version, own = PACKAGE["rust-version"], f"{os.uname().machine}-unknown-linux-gnu"
    packages = [f"rust={version}", *(f"rust-std-{t}={version}" for t in (own, *OTHER_TARGETS))]
    if not (rustc := fetch.from_conda(f"rust-{version}", "bin/rustc", *packages, "--no-deps")):
        raise Missing(f"found no Rust {version}: install micromamba to fetch it with")
    prepend("PATH", rustc.parent)
    assert fetch.version("rustc") == tuple(map(int, version.split(".")))
    os.environ["RUSTFLAGS"] = "-Dwarnings"
    others = [f"--target={target}" for target in OTHER_TARGETS]
    return all(
        rust.cargo("check", "--locked", *arguments, cache="oldest")
        for arguments in (["--all-targets", "--features=half"], ["--all-features", *others])
    )


def _safetensors() -> Path:
    """Debian lacks the crate, but its makers put it in the Python package's sources."""
    cache, pattern = fetch.TOOLS / "safetensors-crate", "sdists-*/**/src/safetensors/Cargo.toml"
    resolve = [fetch.uv(), "pip", "compile", "-q", "--no-deps", f"--cache-dir={cache}", "-"]

    def resolved(requirement: str, *options: str) -> str:
        done = subprocess.run(
            [*resolve, *options], input=requirement, text=True, stdout=subprocess.PIPE
        )
        if done.returncode != 0:
            raise Stop("uv could not fetch the sources of safetensors")
        return done.stdout

    if not any(cache.glob(pattern)):
        lock = resolved("safetensors==0.6.2", "--no-binary=:all:", "--format=pylock.toml")
        resolved(f"safetensors @ {tomllib.loads(lock)['packages'][0]['sdist']['url']}")  # unpacks
    return next(cache.glob(pattern)).parent


def granite(library: str) -> bool:
    """The example gives the bits of Python's `load_layer`."""
    patch = f'patch.crates-io.safetensors.path="{_safetensors()}"'
    options = [f"--config={patch}", "--config=profile.dev.debug=false"]
    # A copy, so that no lock file names this machine's crates.
    folder = fetch.TOOLS / "granite-example"
    shutil.copytree(EXAMPLE / "src", folder / "src", dirs_exist_ok=True)
    manifest = (EXAMPLE / "Cargo.toml").read_text()
    (folder / "Cargo.toml").write_text(manifest.replace('"../.."', f'"{rust.CRATE}"'))
    if not (
        rust.cargo("fmt", "--check", folder=EXAMPLE)
        and rust.cargo("build", *options, folder=folder)
    ):
        return False
    prepend("LD_LIBRARY_PATH", Path(library).absolute().parent)
    build.expose_to_python(Path(library).resolve())
    python, program = fetch.python_with(*fetch.BINDING_PACKAGES), "cargo-target/debug/granite"
    done = subprocess.run([python, Path(__file__).with_name("granite.py"), fetch.TOOLS / program])
    if done.returncode == 77:
        raise Missing("the checkpoint cannot be had")
    return done.returncode == 0


def vendored() -> bool:
    """A program outside the checkout builds the packaged crate, and runs with no shared library."""
    name = f"moekern-{PACKAGE['version']}"
    fetch.build_tools()
    os.environ.setdefault("MOEKERN_MESON_OPTIONS", "-Dcuda=disabled")
    if not rust.cargo("package", "--locked", "--allow-dirty"):
        return False
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        output("tar", "-xf", fetch.TOOLS / f"cargo-target/package/{name}.crate", "-C", folder)
        (folder / "src").mkdir()
        shutil.copy(folder / name / "examples/layer.rs", folder / "src/main.rs")
        (folder / "Cargo.toml").write_text(
            '[package]\nname = "user"\nedition = "2024"\n'
            f'[workspace]\nexclude = ["{name}"]\n'
            f'[dependencies]\nmoekern = {{ path = "{name}", features = ["vendored"] }}\n'
        )
        alone = ["env", "-u", "CARGO_TARGET_DIR", "-u", "LD_LIBRARY_PATH"]
        return succeeds(*alone, "cargo", "run", "--offline", folder=folder)


def check(name: str = "", *arguments: str) -> bool:
    checks = {each.__name__: each for each in (oldest, granite, vendored)}
    if name not in checks:
        raise Stop(f"name one of {', '.join(checks)}")
    return checks[name](*arguments)


if __name__ == "__main__":
    main(check)
