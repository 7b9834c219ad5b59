//! The commands.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use nettrace_core::{
    secret::Secret,
    target::{Call, Origin, Target},
};

use crate::flags::{Flags, long_duration};

#[derive(Parser)]
#[command(version, about, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Trace(TraceCommand),
    /// List what a workload really calls, and trace each dependency that fails
    App {
        /// deploy/, sts/, ds/, job/ or pod/, then [NS/]NAME; or container/NAME
        #[arg(value_name = "KIND/NAME", value_parser = workload)]
        workload: Origin,
        /// How long to observe its connections
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = long_duration)]
        duration: Duration,
    },
    /// Trace the address, name or URL in an error message
    Why {
        /// The message, in quotes. `-` reads standard input. It is never shown or recorded
        #[arg(value_name = "LOG LINE", allow_hyphen_values = true)]
        message: Secret,
    },
    /// Send a real HTTP request to a URL and to each backend behind it, and show which step fails
    Request(super::request::RequestArguments),
    /// Watch real traffic, or all drops, and group the failures by cause. Sends nothing
    #[command(subcommand_value_name = "TARGET", subcommand_help_heading = "Targets")]
    Watch {
        #[command(subcommand)]
        target: Option<WatchTarget>,
        /// End after this long. The default is at Ctrl-C
        #[arg(long, global = true, value_name = "TIME", value_parser = long_duration)]
        duration: Option<Duration>,
    },
    /// Show the path of each packet that matches a tcpdump filter. Sends nothing
    Follow(super::follow::FollowArguments),
    /// Test every pair of nodes and every Service, and group the faults by cause
    Check(crate::run::check::Scope),
    /// Keep this node's failures, connections and network changes, until it is stopped
    Monitor(super::history::MonitorArguments),
    /// Show what failed in the past, why, and after which change, from what monitors have kept
    History(super::history::HistoryArguments),
    /// List the connections that NetworkPolicies would cut, without applying them
    Policy(super::history::PolicyArguments),
    /// Explain a cause's code, or print the answer of a recording. Needs no root
    Explain {
        /// A code that an answer gave in brackets, such as firewall, or a file that --record wrote
        #[arg(value_name = "CODE|FILE")]
        file: PathBuf,
    },
    /// Show what nettrace can and cannot see on a node
    Doctor,
    /// Remove what a killed run left on a node
    Cleanup,
    /// Print a DaemonSet and its RBAC, so that traces need no --launch
    Manifest {
        /// Have the agents run `monitor`. Their image must have nettrace in it
        #[arg(long)]
        monitor: bool,
        /// Have each monitor serve Prometheus metrics there, such as 0.0.0.0:9469
        #[arg(long, value_name = "ADDRESS:PORT", requires = "monitor", value_parser = super::history::listening_address)]
        metrics: Option<SocketAddr>,
    },
    /// Print a shell's completions
    Completion {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    #[command(hide = true)]
    Man {
        /// Write a page for each command into this directory instead
        #[arg(long, value_name = "DIRECTORY")]
        into: Option<PathBuf>,
    },
    /// The part that runs on each node. nettrace starts it by itself
    Agent,
}

#[derive(Subcommand)]
pub enum TraceCommand {
    /// Trace a Service: its ClusterIP, NodePorts, external addresses and endpoints
    #[command(aliases = ["service", "services"])]
    Svc {
        /// The Service's name, DNS name or address. Without a namespace, all are searched. Without a port, all are tested
        #[arg(value_name = "[NS/]NAME[:PORT]")]
        target: Secret,
    },
    /// Trace to a pod, its hostPort and its node's kubelet
    #[command(aliases = ["po", "pods"])]
    Pod {
        /// The pod's name. Without a namespace, all are searched. The port is a number or a name
        #[arg(value_name = "[NS/]NAME[:PORT]")]
        target: Secret,
    },
    /// Trace to a node's kubelet, which kubectl logs, exec and port-forward need
    #[command(aliases = ["no", "nodes"])]
    Node {
        /// As `kubectl get nodes` lists it
        name: Secret,
    },
    /// Trace an Ingress or an HTTPRoute: to its controller, and from there to each backend
    #[command(aliases = ["ing", "ingresses"])]
    Ingress {
        /// The object's name. Without a namespace, all are searched
        #[arg(value_name = "[httproute/][NS/]NAME")]
        name: Secret,
    },
    /// Resolve a name as a pod would, and follow the queries to each DNS replica and upstream
    Dns {
        /// The name as the application asks for it. The type is A, AAAA, CNAME, MX, NS, PTR, SOA, SRV or TXT
        #[arg(value_name = "NAME[:TYPE]")]
        name: Secret,
    },
    /// Trace to any address, name or URL, with or without Kubernetes
    #[command(alias = "address")]
    Addr {
        /// An IP address or a host name, with its port; or a URL. TCP, unless it ends in /udp
        #[arg(value_name = "HOST:PORT[/udp]")]
        target: Secret,
    },
}

#[derive(Subcommand)]
pub enum WatchTarget {
    /// A Service's addresses and its endpoints, as they change
    #[command(aliases = ["service", "services"])]
    Svc {
        /// The Service's name, DNS name or address. Without a namespace, all are searched. Without a port, all are tested
        #[arg(value_name = "[NS/]NAME[:PORT]")]
        target: Secret,
    },
    /// All that a pod sends and receives, or one of its ports
    #[command(aliases = ["po", "pods"])]
    Pod {
        /// The pod's name. Without a namespace, all are searched. The port is a number or a name
        #[arg(value_name = "[NS/]NAME[:PORT]")]
        target: Secret,
    },
    /// Any address, with or without Kubernetes
    #[command(alias = "address")]
    Addr {
        /// An IP address or a host name, with its port; or a URL. TCP, unless it ends in /udp
        #[arg(value_name = "HOST:PORT[/udp]")]
        target: Secret,
    },
}

/// A name alone is a Deployment's.
fn workload(text: &str) -> Result<Origin> {
    let origin = if text.contains('/') { text.parse() } else { format!("deploy/{}", text.trim()).parse() };
    match origin {
        Ok(
            origin @ (Origin::Workload(..)
            | Origin::Pod(_)
            | Origin::Container(_)
            | Origin::Netns(_)
            | Origin::Process(_)),
        ) => Ok(origin),
        _ => bail!("it must be deploy/, sts/, ds/, job/ or pod/, then [NS/]NAME; or container/NAME"),
    }
}

impl WatchTarget {
    pub fn target(&self, flags: &Flags) -> Result<Target> {
        match self {
            Self::Svc { target } => Target::service(target.expose(), flags.namespace.as_deref()),
            Self::Pod { target } => Target::pod(target.expose(), flags.namespace.as_deref()),
            Self::Addr { target } => Target::address(target.expose()),
        }
    }
}

impl TraceCommand {
    pub fn call(&self, flags: &Flags) -> Result<Call> {
        let namespace = flags.namespace.as_deref();
        match self {
            Self::Svc { target } => Call::service(target.expose(), namespace, &flags.from),
            Self::Pod { target } => Target::pod(target.expose(), namespace).map(Call::from),
            Self::Node { name } => Target::node(name.expose()).map(Call::from),
            Self::Ingress { name } => Target::ingress(name.expose(), namespace).map(Call::from),
            Self::Dns { name } => Target::dns(name.expose()).map(Call::from),
            Self::Addr { target } => Call::address(target.expose(), &flags.from),
        }
    }
}
