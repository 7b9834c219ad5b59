//! Builds the binaries that the benchmark compares, and runs it here and in guests.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use xshell::{Shell, cmd};

use crate::{debian, dist, lab, target_directory, toolchain::Architecture, vm};

/// The commit of the last release.
const BASELINE: &str = "ec1e87c";

/// With no part named, it runs them all, and then the guests'.
pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    if sh.var_os("NETTRACE_BIN").is_none() {
        sh.set_var("NETTRACE_BIN", dist::static_binary(sh, &Architecture::X86_64)?);
    }
    if sh.var_os("NETTRACE_BASELINE").is_none() {
        sh.set_var("NETTRACE_BASELINE", baseline(sh)?);
    }
    if let [first, flags @ ..] = arguments
        && first == "vm"
    {
        return vm::bench(sh, flags);
    }
    debian::provide(sh, &[("bpftrace", "bpftrace")])?;
    lab::as_root(sh, &lab::program(sh)?)?.arg("bench").args(arguments).run()?;
    let names_a_part = arguments.iter().any(|word| word.starts_with(char::is_alphabetic) || word == "--help");
    if names_a_part { Ok(()) } else { vm::bench(sh, arguments) }
}

fn baseline(sh: &Shell) -> Result<PathBuf> {
    let (directory, target) =
        (target_directory(sh).join("baseline").join(BASELINE), Architecture::X86_64.rust);
    let (source, build) = (directory.join("source"), directory.join("build"));
    let binary = build.join(target).join("release/nettrace");
    if !binary.is_file() {
        let archive = cmd!(sh, "git archive {BASELINE}")
            .output()
            .context("the baseline is built from the whole history")?;
        tar::Archive::new(&archive.stdout[..]).unpack(&source)?;
        let _source = sh.push_dir(source);
        cmd!(sh, "cargo build --locked --release --package nettrace --target {target} --target-dir {build}")
            .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
            .run()?;
    }
    Ok(binary)
}
