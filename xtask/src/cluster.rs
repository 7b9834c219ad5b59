//! Builds the machine that `vm cluster` boots, and runs the suite's tests of real pods on it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sha2::{Digest as _, Sha256};
use xshell::{Shell, cmd};

use crate::{cache, debian, dist, kubernetes, lab, sudo};

const RECIPE: [&str; 2] = ["xtask/vm/machine.sh", "vagrant/guest/packages"];

pub fn run(sh: &Shell, filter: Option<&str>) -> Result<()> {
    ensure!(
        std::env::consts::ARCH == "x86_64",
        "the VMs run this machine's binaries, which must be for x86_64"
    );
    debian::provide(sh, &[("qemu-system-x86_64", "qemu-system-x86"), ("qemu-img", "qemu-utils")])?;
    let suite = lab::prepare(sh)?.suite;
    sh.set_var("LAB_MACHINE", machine(sh)?);
    sh.set_var("NETTRACE_BIN", dist::build(sh, Some("x86_64"))?.join("nettrace-linux-x86_64"));
    sh.set_var("LAB_SLOWNESS", "20");
    Ok(lab::as_root(sh, &suite)?
        .args(["--ignored", "--test-threads", "1", filter.unwrap_or("cluster::")])
        .run()?)
}

/// A directory with a disk, its kernel and a key to log in with. The VMs have no network to install
/// from, so the disk holds what the provisioning scripts would otherwise download.
fn machine(sh: &Shell) -> Result<PathBuf> {
    let mut recipe = Sha256::new();
    RECIPE.iter().try_for_each(|file| sh.read_binary_file(file).map(|bytes| recipe.update(bytes)))?;
    let directory = cache(sh)?.join(format!("machine-{:.12x}", recipe.finalize()));
    if !directory.join("disk.qcow2").is_file() {
        debian::provide(sh, &[("mmdebstrap", "mmdebstrap"), ("mke2fs", "e2fsprogs")])?;
        eprintln!("Building a Debian machine into {}", directory.display());
        let (bin, sudo) = (kubernetes::provide(sh)?, sudo(sh)?);
        let programs = kubernetes::PROGRAMS.iter().chain(&["etcd"]).map(|name| bin.join(name));
        cmd!(sh, "env {sudo...} bash xtask/vm/machine.sh {directory} {programs...}").quiet().run()?;
    }
    Ok(directory)
}
