//! Builds the kernel programs. The result is committed, so that `cargo install` needs stable Rust alone.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sha2::{Digest as _, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::{cache, debian, target_directory, toolchain};

const COMMITTED: &str = "tracer/objects";
const OBJECTS: [&str; 3] = ["nettrace", "probes-only", "connections"];
const SOURCE_HASH: &str = "tracer/objects/source.sha256";
const LINKER_VERSION: &str = "0.13.0";
/// At least as new as rustc's own, whose bitcode it must read.
const LLVM: &str = "22";

pub fn commit(sh: &Shell) -> Result<()> {
    for object in sh.read_dir(build(sh)?)? {
        sh.copy_file(object, COMMITTED)?;
    }
    Ok(sh.write_file(SOURCE_HASH, source_hash(sh)? + "\n")?)
}

pub fn require_current(sh: &Shell) -> Result<()> {
    ensure!(
        sh.read_file(SOURCE_HASH)?.trim() == source_hash(sh)?,
        "the files in {COMMITTED} are older than their source: run `cargo xtask ebpf`"
    );
    Ok(())
}

/// Of the crate's files, and of the versions of the crates that go into the programs.
fn source_hash(sh: &Shell) -> Result<String> {
    let mut files: Vec<String> = cmd!(sh, "find tracer-ebpf -name *.rs -o -name Cargo.toml")
        .read()?
        .lines()
        .map(str::to_owned)
        .collect();
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        hash.update(&file);
        hash.update(sh.read_binary_file(&file)?);
    }
    let crates = cmd!(
        sh,
        "cargo tree --locked --package tracer-ebpf --features programs --edges normal,no-proc-macro --prefix none"
    )
    .read()?;
    crates.lines().skip(1).for_each(|line| hash.update(line));
    Ok(format!("{:x}", hash.finalize()))
}

/// `cargo build` or `cargo clippy` for the BPF target, which has no prebuilt `core`.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let (library, directory) = (toolchain::rust_source(sh)?, target_directory(sh).join("bpf"));
    // The programs read registers by offsets from BTF, so the architecture named here changes nothing.
    let flags = std::iter::once("--cfg=bpf_target_arch=\"x86_64\"".to_owned());
    let flags: Vec<String> = flags.chain(toolchain::without_paths(sh, Some(&library))?).collect();
    let command = cmd!(
        sh,
        "cargo {subcommand} --locked --package tracer-ebpf --features programs --profile ebpf --target bpfel-unknown-none -Zbuild-std=core --target-dir {directory}"
    );
    Ok(command
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

/// Returns the directory of the objects.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    let llvm = provide_llvm(sh)?;
    let linker = provide_linker(sh, &llvm)?;
    cargo(sh, "build")?.env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker).run()?;
    let directory = sh.create_dir(target_directory(sh).join("bpf/objects"))?;
    for name in OBJECTS {
        let linked = target_directory(sh).join(format!("bpf/bpfel-unknown-none/ebpf/{name}-bpf"));
        // The programs need no BTF of their own, and loading it would take longer than loading them.
        cmd!(
            sh,
            "{llvm}/bin/llvm-objcopy --strip-debug --remove-section=*.BTF* {linked} {directory}/{name}.bpf.o"
        )
        .quiet()
        .run()?;
    }
    Ok(directory)
}

/// A copy of the nettrace binary with the objects of that directory in it.
pub fn nettrace_with(sh: &Shell, objects: &Path) -> Result<PathBuf> {
    let (built, copy) =
        (target_directory(sh).join("debug/nettrace"), target_directory(sh).join("fresh/nettrace"));
    let contents = |directory: &Path| {
        OBJECTS.map(|name| sh.read_binary_file(directory.join(format!("{name}.bpf.o"))).ok())
    };
    if contents(objects) == contents(Path::new(COMMITTED)) {
        return Ok(built);
    }
    let build = || cmd!(sh, "cargo build --locked --workspace --bins");
    build().env("NETTRACE_BPF_OBJECTS", objects).run()?;
    cmd!(sh, "install -D {built} {copy}").quiet().run()?;
    build().run()?;
    Ok(copy)
}

fn provide_llvm(sh: &Shell) -> Result<PathBuf> {
    let prefix = format!("/usr/lib/llvm-{LLVM}");
    let needs = [
        ("bin/llvm-objcopy", format!("llvm-{LLVM}")),
        ("include/llvm-c", format!("llvm-{LLVM}-dev")),
        ("lib/libPolly.a", format!("libpolly-{LLVM}-dev")),
    ];
    let needs = needs.map(|(file, package)| (format!("{prefix}/{file}"), package));
    let needs: Vec<(&str, &str)> = needs
        .iter()
        .map(|(file, package)| (file.as_str(), package.as_str()))
        .chain([("/usr/include/zstd.h", "libzstd-dev")])
        .collect();
    debian::provide(sh, &needs)?;
    Ok(prefix.into())
}

fn provide_linker(sh: &Shell, llvm: &Path) -> Result<PathBuf> {
    let root = cache(sh)?.join("bpf-linker");
    let linker = root.join("bin/bpf-linker");
    if !linker.is_file() {
        eprintln!("Building bpf-linker {LINKER_VERSION} into {}", root.display());
        let install = cmd!(
            sh,
            "cargo install bpf-linker --version {LINKER_VERSION} --locked --no-default-features --features llvm-{LLVM} --root {root}"
        );
        install
            .env("LLVM_PREFIX", llvm)
            .env("PATH", format!("{}/bin:{}", llvm.display(), sh.var("PATH")?))
            .run()?;
    }
    Ok(linker)
}
