//! Each script's answer, from its recording. This needs neither root nor a lab.

use std::{
    fs::File,
    io,
    process::{Command, ExitCode},
};

use anyhow::{Context as _, Result};
use flate2::read::GzDecoder;
use libtest_mimic::{Arguments, Trial};
use nettrace_lab::{answer::Answer, field::Script, system::built};

fn explain(script: &Script) -> Result<()> {
    let packed = File::open(script.recording())
        .with_context(|| format!("no recording: run `cargo xtask lab record {}`", script.path.display()))?;
    let mut plain = tempfile::NamedTempFile::new()?;
    io::copy(&mut GzDecoder::new(packed), &mut plain)?;
    script.judge(&Answer::of(Command::new(built("nettrace")?).arg("explain").arg(plain.path()))?)
}

fn main() -> Result<ExitCode> {
    let trials = Script::all()?.into_iter().map(|script| {
        let skipped = script.known_failure.as_ref().map(|why| format!("known failure: {why}"));
        Trial::test(format!("recorded::{}", script.test_name()), move || {
            Ok(explain(&script).map_err(|error| format!("{error:#}"))?)
        })
        .with_ignored_flag(skipped.is_some())
        .with_kind(skipped.unwrap_or_default())
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}
