//! Formatting and lints, for every kind of code in the repository.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{debian, ebpf};

pub fn run(sh: &Shell) -> Result<()> {
    debian::provide(sh, &[("shellcheck", "shellcheck"), ("c++", "g++")])?;
    let scripts = cmd!(sh, "find tracer/src tests vagrant/guest xtask -name *.sh").read()?;
    let scripts = scripts.lines().chain([".ci/run", "xtask/vm/init"]);
    cmd!(sh, "shellcheck --external-sources --source-path=SCRIPTDIR {scripts...}").run()?;
    check_alerts(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(
        sh,
        "cargo clippy --locked --workspace --all-targets --features nettrace-fuzz/targets -- -D warnings"
    )
    .run()?;
    Ok(ebpf::cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}

fn check_alerts(sh: &Shell) -> Result<()> {
    // Installing the package would start a server.
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let promtool = debian::unpack(sh, "prometheus", "bookworm", &architecture)?.join("usr/bin/promtool");
    cmd!(sh, "{promtool} check rules --lint-fatal xtask/release/nettrace-alerts.yml").run()?;
    Ok(cmd!(sh, "{promtool} test rules xtask/release/nettrace-alerts.test.yml").run()?)
}
