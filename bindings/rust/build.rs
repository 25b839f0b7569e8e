//! Links the library for the feature `link`, and for `vendored` builds it first.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

const OPTIONS: &str = "MOEKERN_MESON_OPTIONS";

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn meson(command: &mut Command) -> Result<(), String> {
    let status = command.status().map_err(|reason| {
        format!("cannot run meson: {reason}. `pip install meson ninja` gives what it needs")
    })?;
    let failure = || format!("{command:?} failed. {OPTIONS} gives Meson more options");
    status.success().then_some(()).ok_or_else(failure)
}

/// Builds libmoekern.a in `folder`.
fn build(folder: &Path) -> Result<(), String> {
    let (options, target) = (variable(OPTIONS), variable("TARGET"));
    if target != variable("HOST") && !options.contains("--cross-file") {
        return Err(format!(
            "the target is {target}, so {OPTIONS} must give Meson a --cross-file for it"
        ));
    }

    // Meson remembers options and compilers, so other ones need a new folder.
    let settings = format!("{:?}", [OPTIONS, "CC", "CXX", "CUDA_HOME"].map(variable));
    let record = folder.join("settings");
    if fs::read_to_string(&record).ok().as_ref() != Some(&settings) {
        let _ = fs::remove_dir_all(folder);
        meson(
            Command::new("meson")
                .arg("setup")
                .args([folder, Path::new("library")])
                .args(["-Dstatic=true", "-Dtests=false", "-Dexamples=false"])
                .args(options.split_whitespace()),
        )?;
        fs::write(&record, settings).map_err(|reason| format!("{record:?}: {reason}"))?;
    }
    meson(
        Command::new("meson")
            .args(["compile", "-j", &variable("NUM_JOBS"), "-C"])
            .args([folder, Path::new("libmoekern.a")]),
    )
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    let has = |feature| env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
    if variable("CARGO_CFG_TARGET_OS") != "linux" || !has("LINK") {
        return ExitCode::SUCCESS;
    }
    for name in [OPTIONS, "CC", "CXX", "CUDA_HOME", "DOCS_RS"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    if !has("VENDORED") || env::var_os("DOCS_RS").is_some() {
        println!("cargo::rustc-link-lib=moekern");
        return ExitCode::SUCCESS;
    }

    println!("cargo::rerun-if-changed=library");
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("library");
    if let Err(message) = build(&folder) {
        eprintln!("cannot build the moekern library: {message}");
        return ExitCode::FAILURE;
    }
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=static=moekern");
    for name in ["stdc++", "m", "dl", "pthread", "rt"] {
        println!("cargo::rustc-link-lib={name}");
    }
    ExitCode::SUCCESS
}
