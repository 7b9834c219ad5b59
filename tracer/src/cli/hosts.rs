//! Which hosts get an agent, and where on them the probes start.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use itertools::Itertools as _;

use super::{args::Flags, output::LINE_BREAK, target::Origin};
use crate::{
    agent::{self, Namespace, Station},
    cluster::{Api, local_node::Machine, names},
    collector::{Fleet, Transport},
    model::{Cluster, Goal, Pod, Service, Source, SourceKind, Subject},
    plan::sources,
    recording::{Entry, Recording},
    words::{list, quote},
};

const MAX_DEFAULT_NODES: usize = 10;
const MAX_ENDPOINT_NODES: usize = 5;
const HERE: &str = "here";

/// A value of `--from`, once the API has said what it means.
pub enum Start {
    Node(String),
    Pod(Box<Pod>),
    Netns { name: String, path: PathBuf },
    Here,
}

impl Start {
    pub async fn resolve(
        origin: &Origin,
        api: Option<&Api>,
        cluster: &mut Cluster,
        namespace: Option<&String>,
    ) -> Result<Self> {
        Ok(match origin {
            Origin::Here => Self::Here,
            Origin::Node(name) => Self::Node(name.clone()),
            Origin::Netns(name) => {
                let path = Path::new("/run/netns").join(name);
                ensure!(path.exists(), "--from {origin}: there is no such namespace. `ip netns` lists them");
                Self::Netns { name: name.clone(), path }
            }
            Origin::Pod(name) => {
                let api = api
                    .with_context(|| format!("--from {origin} needs the API, and {}", list(&cluster.gaps)))?;
                let nearby =
                    names::Name { namespace: name.namespace.clone().or(namespace.cloned()), ..name.clone() };
                let pod = match api.pod(&nearby).await {
                    Err(_) if nearby != *name => api.pod(name).await,
                    found => found,
                };
                let pod = pod.with_context(|| format!("--from {origin}"))?;
                ensure!(
                    pod.node.is_some() && !pod.addresses.is_empty(),
                    "--from {origin}: that pod is not running"
                );
                cluster.pods.push(pod.clone());
                Self::Pod(Box::new(pod))
            }
        })
    }

    fn node(&self) -> Option<&String> {
        match self {
            Self::Node(name) => Some(name),
            Self::Pod(pod) => pod.node.as_ref(),
            Self::Netns { .. } | Self::Here => None,
        }
    }
}

/// The nodes to trace. `Ok(Err(_))` says why there can be none, which matters only if the API alone
/// shows no fault.
pub fn choose_nodes(subject: &Subject, starts: &[Start], flags: &Flags) -> Result<Result<Vec<String>>> {
    let cluster = &subject.cluster;
    let named = flags
        .nodes
        .iter()
        .map(|name| name.trim())
        .filter(|name| !name.is_empty())
        .map(|name| cluster.node(&name.to_lowercase()).map_or(name.to_owned(), |node| node.name.clone()));
    let named = named.collect_vec();
    let needed = named.iter().chain(starts.iter().filter_map(Start::node)).cloned().unique().collect_vec();
    // `addr` may well be about a machine that is no node.
    if !cluster.nodes.is_empty()
        && !matches!(subject.goal, Goal::Address { .. })
        && let Some(name) = needed.iter().find(|name| cluster.node(name).is_none())
    {
        bail!(
            "the cluster has no node named {name}{}",
            names::suggestion(name, cluster.nodes.iter().map(|node| node.name.as_str()))
        );
    }
    if flags.via.is_none() {
        return this_node(subject, &needed, starts, flags);
    }
    if !named.is_empty() {
        return Ok(Ok(needed));
    }
    ensure!(!cluster.nodes.is_empty(), "--via needs --nodes a,b here, because {}", list(&cluster.gaps));
    let all = cluster.nodes.iter().map(|node| node.name.clone());
    if flags.all_nodes || cluster.nodes.len() <= MAX_DEFAULT_NODES {
        return Ok(Ok(all.chain(needed).unique().collect()));
    }
    let behind =
        subject.service.iter().flat_map(Service::endpoints).filter_map(|endpoint| endpoint.node.clone());
    let control_plane = cluster.nodes.iter().find(|node| node.control_plane).map(|node| node.name.clone());
    let of_goal = match &subject.goal {
        Goal::Pod { pod, .. } => vec![pod.node.clone(), control_plane],
        Goal::Node(name) => vec![Some(name.clone()), control_plane],
        Goal::Address { to, .. } => vec![cluster.nodes_with(to.ip()).next().map(|node| node.name.clone())],
        Goal::Service => Vec::new(),
    };
    let chosen = needed.into_iter().chain(local_node(cluster)).chain(of_goal.into_iter().flatten());
    let mut chosen = chosen.chain(behind.unique().take(MAX_ENDPOINT_NODES)).unique().collect_vec();
    chosen.extend(all.filter(|name| !chosen.contains(name)).take(1).collect_vec());
    Ok(Ok(chosen))
}

pub fn local_node(cluster: &Cluster) -> Option<String> {
    let machine = Machine::this();
    match std::env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty()) {
        Some(name) => Some(name.trim().to_lowercase()),
        None if cluster.nodes.is_empty() => Some(machine.hostname),
        None => machine.among(&cluster.nodes).map(|node| node.name.clone()),
    }
}

fn this_node(
    subject: &Subject,
    needed: &[String],
    starts: &[Start],
    flags: &Flags,
) -> Result<Result<Vec<String>>> {
    const HINT: &str = "--via 'ssh {node} sudo'";
    let cluster = &subject.cluster;
    let is_plain_address = matches!(subject.goal, Goal::Address { .. }) && subject.service.is_none();
    let local = local_node(cluster).or_else(|| is_plain_address.then(|| Machine::this().hostname));
    if let Some(name) = local
        .as_ref()
        .filter(|name| !is_plain_address && !cluster.nodes.is_empty() && cluster.node(name).is_none())
    {
        bail!(
            "NODE_NAME is {name}, and the cluster has no such node{}",
            names::suggestion(name, cluster.nodes.iter().map(|node| node.name.as_str()))
        );
    }
    let others = needed.iter().filter(|&name| Some(name) != local.as_ref()).collect_vec();
    ensure!(
        others.is_empty(),
        "starting an agent on {} takes a way to get there, such as {HINT}",
        list(others)
    );
    ensure!(!flags.all_nodes, "--all-nodes takes a way to get to them, such as {HINT}");

    let privileged = require_root();
    let is_outside = |start: &Start| {
        matches!(start, Start::Here) || (matches!(start, Start::Netns { .. }) && privileged.is_ok())
    };
    Ok(match local {
        Some(name) if privileged.is_ok() => Ok(vec![name]),
        _ if !starts.is_empty() && starts.iter().all(is_outside) => Ok(Vec::new()),
        Some(_) => privileged.map(|()| Vec::new()),
        None => Err(anyhow::anyhow!(
            "this machine is not a node of context {}.{LINE_BREAK}Run it on a node, or start agents from here:{LINE_BREAK}  {} {HINT}",
            cluster.context.as_deref().unwrap_or_default(),
            command_line()
        )),
    })
}

fn command_line() -> String {
    std::env::args_os().map(|word| quote(&word.to_string_lossy())).join(" ")
}

/// The message ends with what to type.
pub fn require_root() -> Result<()> {
    agent::privileges::require().map_err(|error| {
        if nix::unistd::geteuid().is_root() {
            return anyhow::anyhow!("{error}.{LINE_BREAK}Run it in a privileged container: `kubectl debug node/NAME --profile=sysadmin` makes one");
        }
        // sudo has a PATH of its own, without the user's directories, and drops KUBECONFIG.
        let program = std::env::current_exe().map_or("nettrace".to_owned(), |path| quote(&path.to_string_lossy()));
        let keep = if std::env::var_os("KUBECONFIG").is_some() { " --preserve-env=KUBECONFIG" } else { "" };
        let arguments = std::env::args_os().skip(1).map(|word| quote(&word.to_string_lossy())).join(" ");
        anyhow::anyhow!("{error}. Run:{LINE_BREAK}  sudo{keep} {program} {arguments}")
    })
}

pub fn start_nodes(fleet: &mut Fleet, nodes: &[String], cluster: &Cluster, flags: &Flags) -> Result<()> {
    for name in nodes {
        let address = cluster.node(name).and_then(|node| node.addresses.first().copied());
        match flags
            .via
            .as_ref()
            .map_or(Ok(Transport::InProcess(Station::Node)), |via| via.to(name, address, &flags.agent_path))
        {
            Ok(transport) => fleet.start(name, &transport)?,
            Err(error) => fleet.record(Entry::Blind { host: name.clone(), reason: error.to_string() })?,
        }
    }
    Ok(())
}

/// The sources that the user named. Those on this machine get an agent, unless a node's covers them.
pub fn start_sources(fleet: &mut Fleet, starts: &[Start]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for start in starts {
        let (kind, name, namespace, station) = match start {
            Start::Node(_) | Start::Pod(_) => {
                sources.extend(source_on_node(&fleet.recording, start)?);
                continue;
            }
            Start::Here => (SourceKind::Here, HERE, Namespace::current()?, Station::Outside),
            Start::Netns { name, path } => {
                (SourceKind::Netns, name.as_str(), Namespace::open(path)?, Station::Netns(path.clone()))
            }
        };
        let mut source =
            Source { kind, name: name.to_owned(), host: String::new(), netns: namespace.id, requested: true };
        let boot_id = agent::boot_id();
        let covering = fleet
            .recording
            .known_hosts()
            .find(|(_, host)| host.boot_id == boot_id && host.netns(namespace.id).is_some());
        source.host = covering.map_or(source.label(), |(name, _)| name.to_owned());
        if source.host == source.label() && !sources.contains(&source) {
            if kind == SourceKind::Netns {
                require_root()?;
            }
            fleet.start(&source.host, &Transport::InProcess(station))?;
        }
        sources.push(source);
    }
    Ok(sources.into_iter().unique().collect())
}

/// `None` if that node is a blind spot.
fn source_on_node(recording: &Recording, start: &Start) -> Result<Option<Source>> {
    let Some((node, host)) = start.node().and_then(|node| Some((node, recording.host(node)?))) else {
        return Ok(None);
    };
    let source = sources::node(node, host, true);
    let Start::Pod(pod) = start else { return Ok(Some(source)) };
    let netns = if pod.host_network {
        Some(&host.home)
    } else {
        pod.addresses.iter().find_map(|&address| host.pod_with(address))
    };
    let netns = netns.with_context(|| {
        format!("no network namespace on {node} has the address of pod {}", pod.full_name())
    })?;
    Ok(Some(Source { kind: SourceKind::Pod, name: pod.full_name(), netns: netns.id, ..source }))
}
