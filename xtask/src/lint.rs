//! Formatting and lints, for every kind of code in the repository.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{debian, ebpf};

const SCRIPTS: [&str; 2] = [".ci/run", "xtask/vm/init"];

pub fn run(sh: &Shell) -> Result<()> {
    debian::provide(sh, &[("shellcheck", "shellcheck")])?;
    cmd!(sh, "shellcheck {SCRIPTS...}").run()?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -D warnings").run()?;
    Ok(ebpf::cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}
