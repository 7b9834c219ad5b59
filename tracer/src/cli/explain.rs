//! `explain`: a recording's answer, or the manual's entry for a cause.

use std::{path::Path, process::ExitCode};

use anyhow::{Result, bail, ensure};
use nettrace_core::{
    names::suggestion,
    report::{manual, terminal},
};

use super::output;
use crate::{
    files,
    flags::{Flags, Format},
};

/// A file of that name comes first.
pub fn run(file: &Path, flags: &Flags) -> Result<ExitCode> {
    let typed = file.to_string_lossy();
    if !file.exists() {
        if let Some(entry) = manual::entry(&typed) {
            ensure!(
                flags.output == Format::Text && flags.pcap.is_none() && flags.html.is_none(),
                "the entry for a cause is only text: leave out -o, --pcap and --html"
            );
            return output::print(&terminal::render(&entry, output::width())).map(|()| ExitCode::SUCCESS);
        }
        if !typed.contains(['/', '.']) {
            let near = suggestion(&typed.to_lowercase(), manual::entries().map(|(code, _)| code));
            bail!("cannot read {typed}: there is no such file, and no cause has that code{near}");
        }
    }
    let recording = files::read_recording(file)?;
    ensure!(
        recording.setup.is_some() || recording.question.is_some(),
        "{} ends before its trace began",
        file.display()
    );
    output::answer(&recording, flags, flags.exports(Some(file))?)
}
