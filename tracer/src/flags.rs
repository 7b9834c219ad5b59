//! The flags, which every command takes.

use crate::{
    cluster::{Access, Logs},
    collector::spec,
    files::Exports,
};
use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueEnum};
use nettrace_core::{
    protocol::Kprobes,
    recording::Limits,
    target::{self, Origin},
    via::Via,
};
use std::{
    path::{Path, PathBuf},
    time::Duration,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Jsonl,
    Junit,
    Prometheus,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum KprobeUse {
    Auto,
    Always,
    Never,
}

const SHORTEST_DURATION: Duration = Duration::from_millis(100);

const CLUSTER: &str = "Cluster";
const WHERE: &str = "Where to trace";
const AGENTS: &str = "Agents";
const PROBES: &str = "Probes";
const OUTPUT: &str = "Output";

#[derive(Args, Clone)]
#[expect(clippy::struct_excessive_bools, reason = "one for each flag")]
pub struct Flags {
    /// Look only in this namespace
    #[arg(short, long, global = true, help_heading = CLUSTER)]
    pub namespace: Option<String>,
    /// The kubeconfig file. Under sudo, the default is still your own
    #[arg(long, global = true, value_name = "FILE", help_heading = CLUSTER)]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME", help_heading = CLUSTER)]
    pub context: Option<String>,
    /// Whose logs an answer may quote: none, infrastructure or all
    #[arg(long, global = true, value_name = "WHOSE", default_value = "infrastructure", ignore_case = true, hide_possible_values = true, help_heading = CLUSTER)]
    pub logs: Logs,

    /// Trace every node, through temporary privileged pods
    #[arg(long, global = true, conflicts_with = "via", help_heading = WHERE)]
    pub launch: bool,
    /// Trace every node, through a command such as 'ssh {node} sudo'. {ip} works too
    #[arg(long, global = true, value_name = "PREFIX", help_heading = WHERE)]
    pub via: Option<Via>,
    /// The nodes to trace. The default is all, up to ten
    #[arg(long, global = true, value_name = "A,B", value_delimiter = ',', help_heading = WHERE)]
    pub nodes: Vec<String>,
    /// Trace every node, however many
    #[arg(long, global = true, conflicts_with = "nodes", help_heading = WHERE)]
    pub all_nodes: bool,
    /// The client to test from: pod/[NS/]NAME (or deploy/, sts/, ds/, job/, svc/), node/NAME, netns/NAME, container/NAME, pid/N, apiserver or here. Repeatable
    #[arg(long, global = true, value_name = "SOURCE", value_delimiter = ',', help_heading = WHERE)]
    pub from: Vec<Origin>,

    /// The image of agent pods: any that has sh and tar
    #[arg(long, global = true, env = "NETTRACE_IMAGE", hide_env_values = true, default_value = spec::STOCK_IMAGE, help_heading = AGENTS)]
    pub image: String,
    /// The namespace of agent pods [default: nettrace for standing ones, kube-system for --launch]
    #[arg(long, global = true, value_name = "NAME", value_parser = target::namespace, help_heading = AGENTS)]
    pub agent_namespace: Option<String>,
    /// A Linux binary to send to nodes of another architecture. Repeatable
    #[arg(long, global = true, value_name = "FILE", help_heading = AGENTS)]
    pub agent_binary: Vec<PathBuf>,
    /// For --via: where nettrace is on the nodes. Nothing is then sent to them
    #[arg(long, global = true, value_name = "PATH", requires = "via", help_heading = AGENTS)]
    pub agent_path: Option<String>,
    /// A BTF file on the nodes, for kernels that have none
    #[arg(long, global = true, value_name = "FILE", value_parser = absolute, help_heading = AGENTS)]
    pub btf: Option<String>,

    /// Complete TCP handshakes, so that the application sees each connection
    #[arg(long, global = true, help_heading = PROBES)]
    pub connect: bool,
    /// Also send datagrams to UDP ports other than DNS
    #[arg(long, global = true, help_heading = PROBES)]
    pub udp: bool,
    /// Repeat each probe N times, up to 1000, and report loss and delay
    #[arg(long, global = true, value_name = "N", help_heading = PROBES)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
    /// More loss is a fault. Implies --count 100 [default: 1%]
    #[arg(long, global = true, value_name = "PERCENT", value_parser = percentage, help_heading = PROBES)]
    pub max_loss: Option<f64>,
    /// A slower 90th percentile is a fault. Implies --count 100
    #[arg(long, global = true, value_name = "TIME", value_parser = round_trip, help_heading = PROBES)]
    pub max_rtt: Option<Duration>,
    /// Print the plan and send nothing
    #[arg(long, global = true, conflicts_with_all = ["record", "pcap", "html"], help_heading = PROBES)]
    pub dry_run: bool,
    /// Add no tracing table to the firewall. A dropping rule is then not named
    #[arg(long, global = true, help_heading = PROBES)]
    pub no_rule_trace: bool,
    /// When to attach kprobes: always, never, or auto (for -v, and when a cause is not proven)
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto", ignore_case = true, hide_possible_values = true, help_heading = PROBES)]
    pub kprobes: KprobeUse,
    /// Send no full-size packets. MTU faults are then missed
    #[arg(long, global = true, help_heading = PROBES)]
    pub no_full_size: bool,
    /// Time limit for the trace [default: 10s; request 20s; with --count 1m; check 5m]
    #[arg(long, global = true, value_name = "TIME", value_parser = duration, help_heading = PROBES)]
    pub timeout: Option<Duration>,
    /// Time limit for starting the agents
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", value_parser = duration, help_heading = AGENTS)]
    pub setup_timeout: Duration,
    /// Each agent's buffer for kernel events. Raise it if events are lost
    #[arg(long, global = true, value_name = "KIB", help_heading = AGENTS)]
    #[arg(value_parser = clap::value_parser!(u32).range(4..=262_144))]
    pub buffer: Option<u32>,

    /// text, json, junit or prometheus
    #[arg(short, long, global = true, value_name = "FORM", default_value = "text", ignore_case = true, hide_possible_values = true, help_heading = OUTPUT)]
    pub output: Format,
    /// Show every hop of every probe
    #[arg(short, long, global = true, help_heading = OUTPUT)]
    pub verbose: bool,
    /// Also write a recording, for `nettrace explain`
    #[arg(long, global = true, value_name = "FILE", help_heading = OUTPUT)]
    pub record: Option<PathBuf>,
    /// Also write the packets as pcapng, with each hop as a comment
    #[arg(long, global = true, value_name = "FILE", help_heading = OUTPUT)]
    pub pcap: Option<PathBuf>,
    /// Also write the answer as one self-contained page
    #[arg(long, global = true, value_name = "FILE", help_heading = OUTPUT)]
    pub html: Option<PathBuf>,
    /// Keep packets' contents in --pcap and --record, and not only their headers
    #[arg(long, global = true, help_heading = OUTPUT)]
    pub payload: bool,
    /// Log each step to standard error
    #[arg(long, global = true, help_heading = OUTPUT)]
    pub debug: bool,
}

impl Flags {
    pub fn buffer_kib(&self) -> u32 {
        self.buffer.unwrap_or(4096)
    }

    pub const fn kprobes(&self) -> Kprobes {
        match self.kprobes {
            KprobeUse::Auto if !self.verbose => Kprobes::Auto,
            KprobeUse::Auto | KprobeUse::Always => Kprobes::Always,
            KprobeUse::Never => Kprobes::Never,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(if self.limits().is_some() { 60 } else { 10 }))
    }

    /// `None` unless a measurement was asked for.
    pub fn limits(&self) -> Option<Limits> {
        let limits = Limits {
            count: self.count.or(Some(100)),
            max_loss: self.max_loss.unwrap_or(Limits::default().max_loss),
            max_rtt: self.max_rtt,
        };
        (self.count.is_some() || self.max_loss.is_some() || self.max_rtt.is_some()).then_some(limits)
    }

    /// The API's share, before the trace. Launching pods is part of starting the agents.
    pub fn lookup_time(&self) -> Duration {
        (if self.launch { self.setup_timeout } else { self.timeout() } / 2).max(Duration::from_secs(1))
    }

    /// The longest that a trace can need its agents: to start, to attach, to trace and to clean up.
    pub fn lifetime(&self) -> Duration {
        2 * self.setup_timeout + self.timeout() + Duration::from_secs(20)
    }

    /// `recording` is the one that is read or written besides.
    pub fn exports(&self, recording: Option<&Path>) -> Result<Exports> {
        Exports::open(self.pcap.as_deref(), self.html.as_deref(), recording)
    }

    pub fn access(&self) -> Access {
        Access {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            namespace: self.namespace.as_deref().and_then(|name| target::namespace(name).ok()),
            sign_in_time: self.setup_timeout,
        }
    }
}

/// An agent's working directory is not the user's.
pub fn absolute(path: &str) -> Result<String> {
    Ok(std::path::absolute(path)?.display().to_string())
}

/// As a fraction. A bare 0.5 could mean either 0.5% or half.
fn percentage(text: &str) -> Result<f64> {
    let text = text.trim();
    let number = text.strip_suffix('%').or(Some(text).filter(|&text| text == "0"));
    let number: f64 = number
        .and_then(|number| number.trim().parse().ok())
        .context("write it as a percentage, such as 0.5%")?;
    ensure!((0.0..100.0).contains(&number), "it must be at least 0% and below 100%");
    Ok(number / 100.0)
}

fn round_trip(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text.trim()).ok().context("write it with a unit, such as 50ms")?;
    ensure!(
        !time.is_zero() && time <= Duration::from_millis(900),
        "it must be above 0 and at most 900ms, after which a probe counts as lost"
    );
    Ok(time)
}

fn duration(text: &str) -> Result<Duration> {
    duration_between(text, SHORTEST_DURATION, Duration::from_hours(1))
}

pub fn long_duration(text: &str) -> Result<Duration> {
    duration_between(text, SHORTEST_DURATION, Duration::from_hours(7 * 24))
}

/// A bare number is seconds.
pub fn duration_between(text: &str, shortest: Duration, longest: Duration) -> Result<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!(
        (shortest..=longest).contains(&duration),
        "it must be between {} and {}",
        humantime::format_duration(shortest),
        humantime::format_duration(longest)
    );
    Ok(duration)
}
