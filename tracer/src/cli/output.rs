//! Standard output for the answer, standard error for the log.

use std::{
    io::{BufWriter, ErrorKind, IsTerminal as _, Write as _},
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context as _, Result, ensure};
use jiff::tz::TimeZone;
use nettrace_core::{
    plan,
    recording::Recording,
    report::{Answer, history::HistoryAnswer, json, junit, prometheus, terminal, text},
    words::printable,
};
use terminal_size::terminal_size_of;

use crate::{
    cluster::in_pod,
    files::Exports,
    flags::{Flags, Format},
};

const ATTACH_TIME: Duration = Duration::from_secs(15);

/// The files come after the answer, which is not to be lost for their sake.
pub fn answer(recording: &Recording, flags: &Flags, exports: Exports) -> Result<ExitCode> {
    if recording.question.is_some() {
        return history(recording, flags, exports);
    }
    let answer = Answer::of(recording)?;
    match flags.output {
        Format::Text => print(&terminal::render(&answer.page(flags.verbose), width()))?,
        Format::Json | Format::Jsonl => {
            let mut out = BufWriter::new(std::io::stdout());
            is_read(answer.write_json(flags.verbose, &mut out).and_then(|()| out.flush()))?;
        }
        Format::Junit => print(&junit::render(&answer))?,
        Format::Prometheus => print(&prometheus::render(&answer))?,
    }
    exports.write(&answer, flags.verbose)?;
    Ok(ExitCode::from(answer.verdict().exit_status()))
}

fn history(recording: &Recording, flags: &Flags, mut exports: Exports) -> Result<ExitCode> {
    ensure!(
        matches!(flags.output, Format::Text | Format::Json) && flags.pcap.is_none(),
        "a history has no packets and no tests, so it takes only -o json and --html"
    );
    let (answer, zone) = (HistoryAnswer::of(recording)?, TimeZone::system());
    print(&match flags.output {
        Format::Text => terminal::render(&answer.page(&zone, flags.verbose), width()),
        _ => json::document(&answer.json()),
    })?;
    exports.write_page(|| answer.html(&zone, flags.verbose))?;
    Ok(ExitCode::from(answer.verdict().exit_status()))
}

/// The first round of probes, for `--dry-run`.
pub fn plan(recording: &Recording, flags: &Flags) -> Result<ExitCode> {
    let (setup, probes) =
        (recording.setup.as_ref().context("there is no plan")?, plan::rounds::first_probes(recording));
    print(&match flags.output {
        Format::Text => terminal::render(&text::plan(recording, setup, &probes), width()),
        _ => json::plan(recording, &probes),
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn width() -> usize {
    terminal_size_of(std::io::stdout()).map_or(110, |(columns, _)| usize::from(columns.0).clamp(60, 120))
}

/// kubectl attaches to a pod that is running already, and never shows what was printed before. The pod's terminal
/// has no size until then.
pub fn await_attach() {
    let deadline = Instant::now() + ATTACH_TIME;
    let is_new_pod = in_pod::is_in_pod() && std::io::stdout().is_terminal();
    while is_new_pod && terminal_size_of(std::io::stdout()).is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn start_log(is_debug: bool) {
    env_logger::Builder::new()
        .filter_module("nettrace", if is_debug { log::LevelFilter::Debug } else { log::LevelFilter::Warn })
        .format(move |out, record| {
            let time = if is_debug {
                format!("{} ", humantime::format_rfc3339_millis(SystemTime::now()))
            } else {
                String::new()
            };
            writeln!(out, "[{time}{}] {}", record.level(), printable(&record.args().to_string()))
        })
        .init();
}

/// A reader that has gone is no error, here or later.
pub fn require_writable() -> Result<()> {
    match nix::unistd::write(std::io::stdout(), &[]) {
        Ok(_) | Err(nix::errno::Errno::EPIPE) => Ok(()),
        Err(error) => Err(std::io::Error::from(error)).context("cannot write the answer"),
    }
}

pub fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// Returns whether anything still reads. Colour is kept only on a terminal, and not under `NO_COLOR`.
pub fn print_if_read(text: &str) -> Result<bool> {
    is_read(anstream::stdout().write_all(text.as_bytes()))
}

fn is_read(written: std::io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the answer"),
        written => Ok(written.is_ok()),
    }
}
