//! The command line.

mod answers;
mod commands;
mod explain;
mod follow;
mod follow_printer;
mod help;
mod history;
mod manifest;
mod offer;
mod output;
mod request;
mod spelling;
mod watch_printer;
mod why;

use std::{io::Write as _, process::ExitCode};

use anyhow::{Context as _, Result, ensure};
use clap::CommandFactory as _;
use nettrace_core::{
    protocol::{RELEASE, Station},
    target::Target,
    words::printable,
};

use self::commands::{Cli, Command};
use crate::{
    LINE_BREAK, agent,
    flags::{Flags, Format},
    signals::until_interrupted,
    small_agent, typed_words,
};

/// Bad usage, or no trace could be made. clap uses the same.
const COULD_NOT_TRACE: u8 = 2;
const MAX_REPEATS: u32 = 1000;

pub fn run() -> ExitCode {
    if is_called_as_agent() {
        small_agent::hand_over();
    }
    output::await_attach();
    let cli = spelling::parse(&std::env::args_os().collect::<Vec<_>>()).unwrap_or_else(|error| error.exit());
    output::start_log(cli.flags.debug);
    run_to_the_end(dispatch(&cli))
}

/// All that `nettrace-agent` does.
pub fn run_agent() -> ExitCode {
    output::start_log(false);
    run_to_the_end(async {
        ensure!(
            is_called_as_agent(),
            "this is the agent of nettrace {RELEASE}, which starts it. Run `nettrace`"
        );
        serve().await
    })
}

fn is_called_as_agent() -> bool {
    std::env::args_os().skip(1).eq(["agent"])
}

async fn serve() -> Result<ExitCode> {
    let serving = agent::serve(Station::Node, tokio::io::stdin(), tokio::io::stdout());
    until_interrupted(serving).await.map(|()| ExitCode::SUCCESS)
}

fn run_to_the_end(command: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(
            |runtime| {
                let outcome = runtime.block_on(command);
                // A read of standard input cannot be cancelled, and must not hold up the exit.
                runtime.shutdown_background();
                outcome
            },
        );
    outcome.unwrap_or_else(|error| {
        let message = typed_words::hide_urls(format!("{error:#}"));
        let lines = message.split(LINE_BREAK).map(printable);
        // After a hang-up there is no terminal to tell.
        let _ = writeln!(
            anstream::stderr(),
            "{}error:{0:#} {}",
            nettrace_core::report::BAD,
            itertools::join(lines, "\n")
        );
        ExitCode::from(COULD_NOT_TRACE)
    })
}

fn check_flags(cli: &Cli) -> Result<()> {
    let is_follow = matches!(cli.command, Command::Follow(_));
    let is_watch = is_follow || matches!(cli.command, Command::Watch { .. });
    ensure!(
        is_watch || cli.flags.output != Format::Jsonl,
        "only watch and follow stream their answer: use -o json"
    );
    let sends = matches!(
        cli.command,
        Command::Trace(_) | Command::Request(_) | Command::Why { .. } | Command::Check(_)
    );
    let has_results = sends || matches!(cli.command, Command::Explain { .. });
    let is_past = matches!(cli.command, Command::History(_) | Command::Policy(_));
    let has_packets = has_results || is_watch || matches!(cli.command, Command::App { .. });
    ensure!(
        has_packets || (cli.flags.pcap.is_none() && (is_past || cli.flags.html.is_none())),
        "--pcap and --html go with a trace, app, check, watch or explain, and --html with history and policy too"
    );

    ensure!(
        sends
            || (cli.flags.max_loss.is_none()
                && cli.flags.max_rtt.is_none()
                && (is_follow || cli.flags.count.is_none())),
        "--count, --max-loss and --max-rtt go with a trace or check"
    );
    ensure!(
        is_follow || cli.flags.count.is_none_or(|count| count <= MAX_REPEATS),
        "--count repeats a probe at most {MAX_REPEATS} times"
    );
    ensure!(
        (has_results && !cli.flags.dry_run)
            || !matches!(cli.flags.output, Format::Junit | Format::Prometheus),
        "-o junit and -o prometheus go with a trace, check or explain, and not with --dry-run"
    );
    Ok(())
}

async fn dispatch(cli: &Cli) -> Result<ExitCode> {
    check_flags(cli)?;
    output::require_writable()?;
    match &cli.command {
        Command::Watch { target, duration } => {
            let target =
                target.as_ref().map_or(Ok(Target::Everything), |target| target.target(&cli.flags))?;
            Box::pin(answers::watch(&target, *duration, &cli.flags)).await
        }
        Command::Follow(arguments) => {
            Box::pin(answers::follow(&arguments.read(&cli.flags)?, &cli.flags)).await
        }
        Command::Check(scope) => Box::pin(answers::check(scope, &cli.flags)).await,
        Command::Trace(command) => {
            Box::pin(answers::trace(&command.call(&cli.flags)?, None, &cli.flags)).await
        }
        Command::App { workload, duration } => Box::pin(answers::app(workload, *duration, &cli.flags)).await,
        Command::Why { message } => {
            let (call, flags) = why::read(message, &cli.flags)?;
            Box::pin(answers::trace(&call, None, &flags)).await
        }
        Command::Request(arguments) => {
            let (call, options) = arguments.read(&cli.flags)?;
            let usual = cli.flags.timeout().max(request::TIMEOUT);
            let flags = Flags { timeout: cli.flags.timeout.or(Some(usual)), ..cli.flags.clone() };
            Box::pin(answers::trace(&call, Some(&options), &flags)).await
        }
        Command::Explain { file } => explain::run(file, &cli.flags),
        Command::Doctor => answers::doctor(&cli.flags).await,
        Command::Cleanup => answers::cleanup(&cli.flags).await,
        Command::Monitor(arguments) => Box::pin(history::monitor(arguments, &cli.flags)).await,
        Command::History(arguments) => Box::pin(history::history(arguments, &cli.flags)).await,
        Command::Policy(arguments) => Box::pin(history::policy(arguments, &cli.flags)).await,
        Command::Manifest { monitor, metrics } => manifest::run(*monitor, *metrics, &cli.flags),
        Command::Completion { shell } => print_with(|text| {
            clap_complete::generate(*shell, &mut Cli::command(), "nettrace", text);
            Ok(())
        }),
        Command::Man { into: None } => {
            print_with(|text| clap_mangen::Man::new(help::for_man_pages()).render(text))
        }
        Command::Man { into: Some(directory) } => clap_mangen::generate_to(help::for_man_pages(), directory)
            .map(|()| ExitCode::SUCCESS)
            .with_context(|| format!("cannot write the man pages into {}", directory.display())),
        Command::Agent => serve().await,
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
