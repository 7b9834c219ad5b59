//! `monitor`, and the two commands that read what it keeps.

use std::{
    io::Read as _,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use jiff::Zoned;
use nettrace_core::{
    history::window::TypedWindow, policy, secret::Secret, target::PastTarget, words::printable,
};
use serde_json::Value;

use super::{answers::open_files, output};
use crate::{
    flags::{Flags, absolute, duration_between, long_duration},
    run::{
        self,
        history::Past,
        observe::monitor::{self, Settings},
    },
    store::Limits,
};

const MAX_FILE_MIB: u64 = 16;

#[derive(Args)]
pub struct MonitorArguments {
    /// Where to keep the history [default: /var/lib/nettrace]
    #[arg(long, value_name = "DIRECTORY", value_parser = absolute)]
    dir: Option<String>,
    /// How long to keep it
    #[arg(long, value_name = "TIME", default_value = "48h", value_parser = time_to_keep)]
    keep: Duration,
    /// The most that it may take of the disk
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = size)]
    max_size: u64,
    /// Serve Prometheus metrics there, such as 127.0.0.1:9469
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = listening_address)]
    metrics: Option<SocketAddr>,
}

#[derive(Args)]
pub struct HistoryArguments {
    /// svc/, deploy/, sts/, ds/, job/ or pod/, then [NS/]NAME; node/NAME; or IP[:PORT]. The default is everything
    #[arg(value_name = "TARGET", num_args = 0..=2)]
    target: Vec<Secret>,
    /// From when: 2h, 03:12, '2027-01-03 03:12' or RFC 3339
    #[arg(long, value_name = "TIME", default_value = "2h")]
    since: String,
    /// Until when. The default is now
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// The ten minutes before and after this time
    #[arg(long, value_name = "TIME", conflicts_with_all = ["since", "until"])]
    at: Option<String>,
    /// The monitors' directory on the nodes [default: /var/lib/nettrace]
    #[arg(long, value_name = "DIRECTORY", value_parser = absolute)]
    dir: Option<String>,
}

#[derive(Args)]
pub struct PolicyArguments {
    /// A file of NetworkPolicies, in YAML or JSON. `-` reads standard input. Repeatable
    #[arg(short, long, value_name = "FILE", required = true)]
    filename: Vec<PathBuf>,
    /// From when to take the connections: 2h, 03:12, '2027-01-03 03:12' or RFC 3339
    #[arg(long, value_name = "TIME", default_value = "24h")]
    since: String,
    /// How long to observe the nodes that have no monitor
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = long_duration)]
    duration: Duration,
    /// The monitors' directory on the nodes [default: /var/lib/nettrace]
    #[arg(long, value_name = "DIRECTORY", value_parser = absolute)]
    dir: Option<String>,
}

pub async fn monitor(arguments: &MonitorArguments, flags: &Flags) -> Result<ExitCode> {
    ensure!(
        !flags.launch && flags.via.is_none() && flags.nodes.is_empty() && !flags.all_nodes,
        "a monitor runs on the node that it watches. `nettrace manifest --monitor` puts one on each"
    );
    ensure!(
        flags.record.is_none() && !flags.payload,
        "a monitor keeps its own files, and no payload, so --record and --payload do not apply"
    );
    let limits = Limits { keep: arguments.keep, max_bytes: arguments.max_size };
    let settings = Settings { directory: arguments.dir.as_deref(), limits, metrics: arguments.metrics };
    let announce = |node: &str, directory: &Path| {
        output::print(
            &(printable(&format!(
                "Monitoring {node}, into {}. `nettrace history` reads it.",
                directory.display()
            )) + "\n"),
        )
    };
    monitor::run(&settings, flags, announce).await.map(|()| ExitCode::SUCCESS)
}

pub async fn history(arguments: &HistoryArguments, flags: &Flags) -> Result<ExitCode> {
    let words: Vec<&str> = arguments.target.iter().map(Secret::expose).collect();
    ensure!(
        !words.is_empty() || flags.namespace.is_none(),
        "-n needs a target to look for, as in `history svc/NAME`"
    );
    let target = PastTarget::read(&words, flags.namespace.as_deref())?;
    let typed = TypedWindow {
        since: &arguments.since,
        until: arguments.until.as_deref(),
        at: arguments.at.as_deref(),
    };
    let past = Past { window: typed.read(&Zoned::now())?, directory: arguments.dir.as_deref() };
    let (recorder, exports) = open_files(flags)?;
    output::answer(&run::history::timeline(&target, &past, flags, recorder).await?, flags, exports)
}

pub async fn policy(arguments: &PolicyArguments, flags: &Flags) -> Result<ExitCode> {
    let mut documents = Vec::new();
    for path in &arguments.filename {
        documents.extend(read_policies(path).with_context(|| format!("cannot use {}", path.display()))?);
    }
    let typed = TypedWindow { since: &arguments.since, until: None, at: None };
    let past = Past { window: typed.read(&Zoned::now())?, directory: arguments.dir.as_deref() };
    let (recorder, exports) = open_files(flags)?;
    output::answer(
        &run::history::preview(&documents, &past, arguments.duration, flags, recorder).await?,
        flags,
        exports,
    )
}

/// They are checked here, so that a bad file costs no agent.
fn read_policies(path: &Path) -> Result<Vec<Value>> {
    let input: Box<dyn std::io::Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    input.take((MAX_FILE_MIB << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_MIB << 20, "it is larger than {MAX_FILE_MIB} MiB");
    // The file may hold Secrets too, so an error quotes none of it.
    let options = serde_saphyr::options! { with_snippet: false };
    let documents: Vec<Value> =
        serde_saphyr::read_with_options(&mut &bytes[..], options).collect::<Result<_, _>>()?;
    policy::file::read(&documents, "default").map(|_| documents)
}

fn time_to_keep(text: &str) -> Result<Duration> {
    duration_between(text, Duration::from_hours(1), Duration::from_hours(30 * 24))
}

/// In bytes. K, M and G are powers of 1,024, with or without "i" and "B".
fn size(text: &str) -> Result<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g"]
        .iter()
        .position(|own| *own == unit.trim().trim_end_matches('b').trim_end_matches('i'));
    let bytes = power
        .zip(number.parse::<u64>().ok())
        .and_then(|(power, number)| number.checked_mul(1 << (10 * power)));
    let bytes = bytes.context("write it as a whole number with a unit, such as 256M or 1G")?;
    ensure!((1 << 20..=64 << 30).contains(&bytes), "it must be between 1M and 64G");
    Ok(bytes)
}

/// `:PORT` is every address.
pub fn listening_address(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let whole = if text.starts_with(':') {
        format!("0.0.0.0{text}")
    } else {
        text.replace("localhost:", "127.0.0.1:")
    };
    whole
        .parse()
        .ok()
        .filter(|address: &SocketAddr| address.port() != 0)
        .context("it must be an IP address and a port, such as 127.0.0.1:9469")
}
