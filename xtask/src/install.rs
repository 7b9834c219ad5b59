//! Proves that the committed tree installs as the README says.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{lab, target_directory};

pub fn check(sh: &Shell) -> Result<()> {
    let root = target_directory(sh).join("installed");
    let (url, build) = (format!("file://{}", sh.current_dir().canonicalize()?.display()), root.join("build"));
    cmd!(sh, "cargo install --locked --git {url} nettrace --force --root {root} --target-dir {build}")
        .run()?;
    let suite = lab::prepare(sh)?.suite;
    sh.set_var("NETTRACE_BIN", root.join("bin/nettrace"));
    Ok(lab::as_root(sh, &suite)?.arg("founding::").run()?)
}
