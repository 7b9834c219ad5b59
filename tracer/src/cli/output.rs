//! Standard output for the answer, standard error for progress.

use std::{
    borrow::Cow,
    io::{ErrorKind, Write as _},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::args::{Flags, Format};
use crate::{diagnose::Diagnosis, plan, protocol::Request, recording::Recording, report};

/// Breaks a line in an error message. A newline from anywhere else is escaped.
pub const LINE_BREAK: char = '\u{2028}';

pub fn answer(recording: &Recording, flags: &Flags) -> Result<ExitCode> {
    let diagnosis = Diagnosis::of(recording)?;
    print(&match flags.output {
        Format::Text => report::text::answer(&diagnosis, flags.verbose, width()),
        Format::Json => report::json::answer(&diagnosis),
    })?;
    Ok(ExitCode::from(diagnosis.verdict.exit_status()))
}

/// The first round of probes, for `--dry-run`.
pub fn plan(recording: &Recording, flags: &Flags) -> Result<ExitCode> {
    let setup = recording.setup.as_ref().context("there is no plan")?;
    let probes = plan::next(recording, true)
        .into_iter()
        .flat_map(|(_, request)| if let Request::Probe(probes) = request { probes } else { Vec::new() });
    let probes: Vec<_> = probes.collect();
    print(&match flags.output {
        Format::Text => report::text::plan(recording, setup, &probes, width()),
        Format::Json => report::json::plan(recording, &probes),
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn width() -> usize {
    if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        textwrap::termwidth().clamp(60, 120)
    } else {
        110
    }
}

/// Colour is kept only on a terminal, and not under `NO_COLOR`.
pub fn print(text: &str) -> Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the answer"),
        _ => Ok(()),
    }
}

/// A spinner, if standard error is a terminal. It leaves nothing behind.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(flags: &Flags) -> Self {
        let bar = if flags.debug { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        Self(bar.with_style(ProgressStyle::default_spinner()).with_finish(ProgressFinish::AndClear))
    }

    pub fn say(&self, step: impl Into<Cow<'static, str>>) {
        let step = step.into();
        if step != self.0.message() {
            log::debug!("{step}");
            self.0.set_message(step);
        }
    }

    /// Not from the start: the spinner would wipe out ssh's password prompt.
    pub fn keep_turning(&self) {
        self.0.enable_steady_tick(Duration::from_millis(100));
    }
}
