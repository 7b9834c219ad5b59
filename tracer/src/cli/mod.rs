//! The command line.

mod check;
mod cleanup;
mod command_line;
mod commands;
mod doctor;
mod flags;
mod hosts;
mod manifest;
mod muster;
mod offer;
mod output;
mod ports;
mod reach;
mod sources;
mod spelling;
mod subject;
mod survey;
mod trace;
mod watch;

use std::{io::Write as _, process::ExitCode};

use anyhow::{Context as _, Result, bail, ensure};
use clap::CommandFactory as _;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::{
    commands::{Cli, Command},
    flags::Format,
};
use crate::{agent, files, protocol::Station, target::Target, words::printable};

/// Bad usage, or no trace could be made. clap uses the same.
const COULD_NOT_TRACE: u8 = 2;

pub fn run() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    output::await_audience();
    let cli = spelling::parse(&std::env::args_os().collect::<Vec<_>>()).unwrap_or_else(|error| error.exit());
    output::start_log(cli.flags.debug);

    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(
            |runtime| {
                let outcome = runtime.block_on(dispatch(&cli));
                // A read of standard input cannot be cancelled, and must not hold up the exit.
                runtime.shutdown_background();
                outcome
            },
        );
    outcome.unwrap_or_else(|error| {
        let message = format!("{error:#}");
        let lines = message.split(output::LINE_BREAK).map(printable);
        // After a hang-up there is no terminal to tell.
        let _ = writeln!(
            anstream::stderr(),
            "{}error:{0:#} {}",
            crate::report::BAD,
            itertools::join(lines, "\n")
        );
        ExitCode::from(COULD_NOT_TRACE)
    })
}

async fn dispatch(cli: &Cli) -> Result<ExitCode> {
    let is_watch = matches!(cli.command, Command::Watch { .. });
    ensure!(is_watch || cli.flags.output != Format::Jsonl, "only watch streams its answer: use -o json");
    let has_packets =
        is_watch || matches!(cli.command, Command::Trace(_) | Command::Check | Command::Explain { .. });
    ensure!(
        has_packets || (cli.flags.pcap.is_none() && cli.flags.html.is_none()),
        "--pcap and --html go with a trace, check, watch or explain"
    );
    output::require_writable()?;
    match &cli.command {
        Command::Watch { target, duration } => {
            let target =
                target.as_ref().map_or(Ok(Target::Everything), |target| target.target(&cli.flags))?;
            Box::pin(watch::run(&target, *duration, &cli.flags)).await
        }
        Command::Check => Box::pin(check::run(&cli.flags)).await,
        Command::Trace(command) => Box::pin(trace::run(&command.target(&cli.flags)?, &cli.flags)).await,
        Command::Explain { file } => {
            let recording = files::read_recording(file)?;
            ensure!(recording.setup.is_some(), "{} ends before its trace began", file.display());
            output::answer(&recording, &cli.flags, cli.flags.exports(Some(file))?)
        }
        Command::Doctor => doctor::run(&cli.flags).await,
        Command::Cleanup => cleanup::run(&cli.flags).await,
        Command::Manifest => manifest::run(&cli.flags),
        Command::Completion { shell } => print_with(|text| {
            clap_complete::generate(*shell, &mut Cli::command(), "nettrace", text);
            Ok(())
        }),
        Command::Man => print_with(|text| clap_mangen::Man::new(Cli::command()).render(text)),
        Command::Agent => {
            let serving = agent::serve(Station::Node, tokio::io::stdin(), tokio::io::stdout());
            until_interrupted(serving).await.map(|()| ExitCode::SUCCESS)
        }
    }
}

fn print_with(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> Result<ExitCode> {
    let mut text = Vec::new();
    write(&mut text)?;
    output::print(&String::from_utf8(text)?).map(|()| ExitCode::SUCCESS)
}

/// A static glibc would load the node's NSS modules, which are built for another glibc and can crash it.
#[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings that live for ever, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// A signal drops the work, which runs its clean-up, instead of killing the process.
async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        // The agents get Ctrl-C too, and their leaving must not be taken for a result.
        biased;
        () = signals.next() => {}
        result = work => return result,
    }
    bail!("interrupted")
}

/// Those that ask a program to end.
struct Signals(Vec<Signal>);

impl Signals {
    fn listen() -> Result<Self> {
        let kinds =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
        Ok(Self(
            kinds.into_iter().map(signal).collect::<Result<_, _>>().context("cannot listen for signals")?,
        ))
    }

    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
