//! Debian packages.

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::{has_program, sudo};

/// Installs the packages of those programs and files that are missing.
pub fn provide(sh: &Shell, needs: &[(&str, &str)]) -> Result<()> {
    let is_there =
        |need: &str| if need.starts_with('/') { sh.path_exists(need) } else { has_program(sh, need) };
    let missing: Vec<&str> =
        needs.iter().filter(|(need, _)| !is_there(need)).map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        has_program(sh, "apt-get"),
        "install your distribution's equivalents of these Debian packages: {names}"
    );
    eprintln!("Installing the Debian packages {names}");
    let sudo = sudo(sh)?;
    // One unreachable third-party source must not stop it: the install says if a package is not to be had.
    cmd!(sh, "env {sudo...} apt-get update -qq").quiet().ignore_status().run()?;
    let install = cmd!(
        sh,
        "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends {missing...}"
    );
    install.quiet().ignore_stdout().run().with_context(|| format!("cannot install {names}"))
}
