//! The values of `--from`, and where on the traced hosts their probes start.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Cluster, Pod, Source, SourceKind},
    names::Name,
    plan::sources,
    protocol::Station,
    recording::{Mode, Recording},
    target::Origin,
    words::list,
};

use super::{
    this_machine::{local_node, require_root},
    transports::Reach,
};
use crate::{
    agent::{self, Namespace},
    cluster::{Api, Unavailable},
    collector::{Fleet, Transport},
    flags::Flags,
};

const HERE: &str = "here";
const MAX_WORKLOAD_NODES: usize = 10;

/// A value of `--from`, once the API has said what it means.
pub enum Start {
    Node(String),
    Pod(Box<Pod>),
    /// On this machine: a named one, a container's or a process's.
    Netns {
        kind: SourceKind,
        name: String,
        path: PathBuf,
    },
    Here,
    ApiServer,
}

impl Start {
    /// A workload gives all its pods.
    pub async fn resolve(
        origin: &Origin,
        mode: Mode,
        api: Option<&Api>,
        cluster: &mut Cluster,
        flags: &Flags,
    ) -> Result<Vec<Self>> {
        let argument = if mode == Mode::App { origin.to_string() } else { format!("--from {origin}") };
        let (name, workload) = match origin {
            Origin::Here => return Ok(vec![Self::Here]),
            Origin::Node(name) => return Ok(vec![Self::Node(name.clone())]),
            Origin::Netns(name) => {
                let path = Path::new("/run/netns").join(name);
                ensure!(path.exists(), "{argument}: there is no such namespace. `ip netns` lists them");
                return Ok(vec![Self::Netns { kind: SourceKind::Netns, name: name.clone(), path }]);
            }
            Origin::ApiServer => return Ok(vec![Self::ApiServer]),
            Origin::Container(name) => {
                require_root()?;
                let pid = agent::containers::pid_of(name).with_context(|| argument.clone())?;
                return Ok(vec![Self::Netns {
                    kind: SourceKind::Container,
                    name: name.clone(),
                    path: netns_of(pid),
                }]);
            }
            Origin::Process(pid) => {
                require_root()?;
                ensure!(netns_of(*pid).exists(), "{argument}: this machine has no such process");
                return Ok(vec![Self::Netns {
                    kind: SourceKind::Process,
                    name: pid.to_string(),
                    path: netns_of(*pid),
                }]);
            }
            Origin::Pod(name) => (name, None),
            Origin::Workload(workload, name) => (name, Some(*workload)),
        };
        let api = api.with_context(|| format!("{argument} needs the API, and {}", list(&cluster.gaps)))?;
        let find = async |name: &Name| match workload {
            Some(workload) => api.pods_of(workload, name).await,
            None => Ok(vec![api.pod(name).await?]),
        };
        let nearby = Name { namespace: name.namespace.clone().or(flags.namespace.clone()), ..name.clone() };
        let pods = match find(&nearby).await {
            Err(_) if nearby != *name => find(name).await,
            found => found,
        };
        let pods = pods.map_err(|error| match error.downcast_ref() {
            Some(Unavailable::Refused(why)) if workload.is_some() => {
                anyhow!(
                    "{why}. Name one of its pods, as pod/NAME, or apply the role that `nettrace manifest` \
                     now prints"
                )
            }
            _ => error,
        });
        let pods = pods.with_context(|| argument.clone())?;
        ensure!(
            pods.iter().all(|pod| pod.node.is_some() && !pod.addresses.is_empty()),
            "{argument}: that pod is not running"
        );
        Ok(pods.into_iter().map(|pod| Self::Pod(Box::new(pod))).collect())
    }

    pub fn pod(&self) -> Option<&Pod> {
        if let Self::Pod(pod) = self { Some(pod) } else { None }
    }

    pub fn node(&self) -> Option<&String> {
        match self {
            Self::Node(name) => Some(name),
            Self::Pod(pod) => pod.node.as_ref(),
            Self::Netns { .. } | Self::Here | Self::ApiServer => None,
        }
    }
}

fn netns_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}/ns/net").into()
}

/// Of one workload's pods. A ready one is preferred.
pub fn one_on_each_node(starts: Vec<Start>) -> Vec<Start> {
    let ranked = starts
        .into_iter()
        .sorted_by_key(|start| (start.node().cloned(), start.pod().is_some_and(|pod| pod.unready.is_some())));
    ranked.unique_by(|start| start.node().cloned()).collect()
}

/// Of one workload's pods, those on the nodes that are to be traced. If none is there, all stay, and the
/// choice of nodes says what that takes.
pub fn within_reach(starts: Vec<Start>, reach: &Reach, cluster: &Cluster, flags: &Flags) -> Vec<Start> {
    let nodes: Vec<String> = if reach.goes_beyond_this_node() {
        flags.nodes.iter().map(|name| name.trim().to_lowercase()).collect()
    } else {
        local_node(cluster).into_iter().collect()
    };
    let is_traced = |start: &Start| start.node().is_some_and(|node| nodes.contains(node));
    let has_any = starts.iter().any(is_traced);
    let most = if flags.all_nodes { usize::MAX } else { MAX_WORKLOAD_NODES };
    starts.into_iter().filter(|start| !has_any || is_traced(start)).take(most).collect()
}

/// The sources that the user named. Those on this machine get an agent, unless a node's covers them.
pub fn start(fleet: &mut Fleet, starts: &[Start]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for start in starts {
        let (kind, name, namespace, station) = match start {
            Start::Node(_) | Start::Pod(_) => {
                sources.extend(source_on_node(&fleet.recording, start)?);
                continue;
            }
            // Where it runs is known only with the agents.
            Start::ApiServer => continue,
            Start::Here => (SourceKind::Here, HERE, Namespace::current()?, Station::Outside),
            Start::Netns { kind, name, path } => {
                (*kind, name.as_str(), Namespace::open(path)?, Station::Netns(path.clone()))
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
            if kind != SourceKind::Here {
                require_root()?;
            }
            fleet.start(&source.host, Transport::InProcess(station));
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
    let Start::Pod(pod) = start else { return Ok(Some(sources::node(node, host, true))) };
    let source = sources::pod(recording, pod);
    source
        .map(Some)
        .with_context(|| format!("no network namespace on {node} has the address of pod {}", pod.full_name()))
}
