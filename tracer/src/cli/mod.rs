//! The command line.

mod args;
mod doctor;
mod hosts;
mod output;
mod subject;
mod target;
mod trace;

use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Parser as _;
use tokio::signal::unix::{SignalKind, signal};

use self::args::{Cli, Command};
use crate::{
    agent::{self, Station},
    recording,
    words::printable,
};

/// Bad usage, or no trace could be made. clap uses the same.
const COULD_NOT_TRACE: u8 = 2;

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    let level = if cli.flags.debug { log::LevelFilter::Debug } else { log::LevelFilter::Warn };
    env_logger::Builder::new().filter_module("nettrace", level).format_target(false).init();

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
        anstream::eprintln!("{}error:{0:#} {}", crate::report::BAD, itertools::join(lines, "\n"));
        ExitCode::from(COULD_NOT_TRACE)
    })
}

async fn dispatch(cli: &Cli) -> Result<ExitCode> {
    match &cli.command {
        Command::Trace(command) => Box::pin(trace::run(&command.target(&cli.flags)?, &cli.flags)).await,
        Command::Explain { file } => {
            let recording = recording::read(file)?;
            ensure!(recording.setup.is_some(), "{} ends before its trace began", file.display());
            output::answer(&recording, &cli.flags)
        }
        Command::Doctor => doctor::run(&cli.flags).await,
        Command::Agent => {
            let serving = agent::serve(Station::Node, tokio::io::stdin(), tokio::io::stdout());
            until_interrupted(serving).await.map(|()| ExitCode::SUCCESS)
        }
    }
}

/// A signal drops the work, which runs its clean-up, instead of killing the process.
async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let (mut hangup, mut quit) = (listen(SignalKind::hangup())?, listen(SignalKind::quit())?);
    tokio::select! {
        // The agents get Ctrl-C too, and their leaving must not be taken for a result.
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
        _ = quit.recv() => {}
        result = work => return result,
    }
    bail!("interrupted")
}
