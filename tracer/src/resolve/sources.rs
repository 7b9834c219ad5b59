//! The values of `--from`, and where on the traced hosts their probes start.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Cluster, Pod, Source, SourceKind},
    names,
    plan::sources,
    protocol::Station,
    recording::Recording,
    target::Origin,
    words::list,
};

use super::this_machine::require_root;
use crate::{
    agent::{self, Namespace},
    cluster::Api,
    collector::{Fleet, Transport},
};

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

    pub fn node(&self) -> Option<&String> {
        match self {
            Self::Node(name) => Some(name),
            Self::Pod(pod) => pod.node.as_ref(),
            Self::Netns { .. } | Self::Here => None,
        }
    }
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
    let source = sources::node(node, host, true);
    let Start::Pod(pod) = start else { return Ok(Some(source)) };
    let netns = if pod.host_network {
        Some(host.host_netns())
    } else {
        pod.addresses.iter().find_map(|&address| host.pod_with(address))
    };
    let netns = netns.with_context(|| {
        format!("no network namespace on {node} has the address of pod {}", pod.full_name())
    })?;
    Ok(Some(Source { kind: SourceKind::Pod, name: pod.full_name(), netns: netns.id, ..source }))
}
