//! The files of a release.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    debian, ebpf, image, target_directory,
    toolchain::{self, Architecture},
};

const ARCHITECTURES: [Architecture; 3] = [Architecture::X86_64, Architecture::AARCH64, Architecture::ARMV7];
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "nettrace.bash"), ("fish", "nettrace.fish"), ("zsh", "_nettrace")];
/// In `xtask/release`.
const COPIED: [&str; 2] = ["nettrace-alerts.yml", "nettrace-monitor.service"];

/// Returns the directory.
pub fn build(sh: &Shell, only: Option<&str>) -> Result<PathBuf> {
    ebpf::require_current(sh)?;
    let directory = sh.current_dir().canonicalize()?.join("dist");
    sh.remove_path(&directory)?;
    sh.create_dir(&directory)?;
    let mut variants = Vec::new();
    for machine in &ARCHITECTURES {
        if only.is_some_and(|only| only != machine.name) {
            continue;
        }
        let binary = directory.join(format!("nettrace-linux-{}", machine.name));
        let agent = directory.join(format!("nettrace-agent-linux-{}", machine.name));
        let built = static_binary(sh, machine)?;
        sh.copy_file(&built, &binary)?;
        sh.copy_file(built.with_file_name("nettrace-agent"), &agent)?;
        // Writing these also proves that each binary runs.
        let emulator = &emulator(sh, machine)?;
        cmd!(sh, "env {emulator...} {binary} man --into {directory}").run()?;
        for (shell, file) in COMPLETIONS {
            let script = cmd!(sh, "env {emulator...} {binary} completion {shell}").read()?;
            sh.write_file(directory.join(file), script + "\n")?;
        }
        let busybox = debian::unpack(sh, "busybox-static", "bookworm", machine.debian)?;
        variants.push(image::Variant { architecture: machine.go, nettrace: binary, agent, busybox });
    }
    image::write(&directory.join("nettrace-image.tar"), &variants)?;
    for file in COPIED {
        sh.copy_file(Path::new("xtask/release").join(file), &directory)?;
    }

    let _directory = sh.push_dir(&directory);
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|path| path.file_name());
    sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum -- {names...}").read()? + "\n")?;
    eprintln!("The release is in {}", directory.display());
    Ok(directory)
}

/// Its small agent lies beside it.
pub fn static_binary(sh: &Shell, machine: &Architecture) -> Result<PathBuf> {
    machine.build_static(sh)?.arg("--release").run()?;
    let binary = target_directory(sh).join(machine.rust).join("release/nettrace");
    require_static(sh, &binary)?;
    Ok(binary)
}

fn require_static(sh: &Shell, binary: &Path) -> Result<()> {
    let headers = cmd!(sh, "readelf --program-headers --dynamic {binary}").read()?;
    ensure!(!headers.contains("INTERP") && !headers.contains("NEEDED"), "{} is not static", binary.display());
    Ok(())
}

fn emulator(sh: &Shell, machine: &Architecture) -> Result<Option<String>> {
    if machine.is_native() {
        return Ok(None);
    }
    // Not the -static or -binfmt package, which would register handlers for the whole machine.
    let emulator = format!("qemu-{}", machine.qemu);
    debian::provide(sh, &[(&emulator, "qemu-user")])?;
    Ok(Some(emulator))
}

/// Only the Rust is checked: the dependencies' C needs Apple's SDK, so their build scripts get no real compiler.
pub fn check_macos(sh: &Shell) -> Result<()> {
    let tool = sh.current_dir().canonicalize()?.join("xtask/no-compiler.sh");
    let clippy = toolchain::cargo(sh, "clippy", "aarch64-apple-darwin", &[])?;
    let clippy = clippy.env("CC_aarch64_apple_darwin", &tool).env("AR_aarch64_apple_darwin", &tool);
    Ok(clippy.env("SDKROOT", "/").args(["--", "-D", "warnings"]).run()?)
}
