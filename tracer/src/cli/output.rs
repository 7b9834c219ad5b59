//! Standard output for the answer, standard error for progress.

use std::{
    borrow::Cow,
    io::{ErrorKind, IsTerminal as _, Write as _},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use terminal_size::terminal_size_of;

use super::args::{Flags, Format};
use crate::{cluster::in_pod, diagnose::Diagnosis, plan, protocol::Request, recording::Recording, report};

/// Breaks a line in an error message. A newline from anywhere else is escaped.
pub const LINE_BREAK: char = '\u{2028}';

const ATTACH_TIME: Duration = Duration::from_secs(15);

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
    terminal_size_of(std::io::stdout()).map_or(110, |(columns, _)| usize::from(columns.0).clamp(60, 120))
}

/// kubectl attaches to a pod that is running already, and never shows what was printed before. The pod's terminal
/// has no size until then.
pub fn await_audience() {
    let deadline = Instant::now() + ATTACH_TIME;
    let is_new_pod = in_pod::is_in_pod() && std::io::stdout().is_terminal();
    while is_new_pod && terminal_size_of(std::io::stdout()).is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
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
