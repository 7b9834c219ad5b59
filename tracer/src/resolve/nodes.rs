//! Which nodes get an agent.

use anyhow::{Result, bail, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Cluster, Goal, Host, Netns, Node, Service, Subject},
    names,
    words::list,
};

use super::{
    obstacle::Obstacle,
    sources::Start,
    this_machine::{local_node, require_root},
    transports::Reach,
};
use crate::typed_words::arguments;
use crate::{cluster::local_node::Machine, flags::Flags, program};

const MAX_DEFAULT_NODES: usize = 10;
const MAX_ENDPOINT_NODES: usize = 5;
/// Such as the DNS Service, one that a name leads to, a controller's and its backends.
const MAX_RELATED_SERVICES: usize = 4;
/// For each of them.
const MAX_RELATED_NODES: usize = 3;

/// The nodes to trace. `Ok(Err(_))` says why there can be none, and then only the API
/// is read.
pub fn choose_nodes(
    subject: &Subject,
    (related, related_nodes): (&[Service], &[String]),
    starts: &[Start],
    reach: &Reach,
    flags: &Flags,
) -> Result<Result<Vec<String>>> {
    let cluster = &subject.cluster;
    let named = flags
        .nodes
        .iter()
        .map(|name| name.trim())
        .filter(|name| !name.is_empty())
        .map(|name| cluster.node(&name.to_lowercase()).map_or(name.to_owned(), |node| node.name.clone()));
    let named = named.collect_vec();
    let needed = named.iter().chain(starts.iter().filter_map(Start::node)).cloned().unique().collect_vec();
    // `addr` may well be about a machine that is not a node.
    if !cluster.nodes.is_empty()
        && !matches!(subject.goal, Goal::Address { .. } | Goal::Name { .. })
        && let Some(name) = needed.iter().find(|name| cluster.node(name).is_none())
    {
        bail!(
            "the cluster has no node named {name}{}",
            names::suggestion(name, cluster.nodes.iter().map(|node| node.name.as_str()))
        );
    }
    if !reach.goes_beyond_this_node() {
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
        Goal::Service | Goal::Ingress(_) | Goal::Name { .. } => Vec::new(),
        Goal::Everything => {
            all.clone().step_by(cluster.nodes.len().div_ceil(MAX_DEFAULT_NODES - 2)).map(Some).collect()
        }
    };
    let chosen = needed.into_iter().chain(local_node(cluster)).chain(of_goal.into_iter().flatten());
    let of_related = related.iter().take(MAX_RELATED_SERVICES).flat_map(|service| {
        service.endpoints().filter_map(|endpoint| endpoint.node.clone()).unique().take(MAX_RELATED_NODES)
    });
    let mut chosen = chosen
        .chain(behind.unique().take(MAX_ENDPOINT_NODES))
        .chain(of_related)
        .chain(related_nodes.iter().unique().take(MAX_RELATED_NODES).cloned())
        .unique()
        .collect_vec();
    chosen.extend(all.filter(|name| !chosen.contains(name)).take(1).collect_vec());
    Ok(Ok(chosen))
}

fn this_node(
    subject: &Subject,
    needed: &[String],
    starts: &[Start],
    flags: &Flags,
) -> Result<Result<Vec<String>>> {
    const VIA: &str = "--via 'ssh {node} sudo'";
    let cluster = &subject.cluster;
    let is_plain_address =
        matches!(subject.goal, Goal::Address { .. } | Goal::Name { .. }) && subject.service.is_none();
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
    let obstacle = |why: String, lead: &str| {
        let commands = ["--launch", VIA].map(|flag| format!("{} {} {flag}", program(), arguments()));
        Err(Obstacle { why, lead: lead.to_owned(), commands: commands.into() }.into())
    };
    let are_clients = others
        .iter()
        .all(|&name| starts.iter().any(|start| start.pod().is_some() && start.node() == Some(name)));
    ensure!(are_clients, "to start an agent on {}, add --launch or {VIA}", list(others));
    if !others.is_empty() {
        return Ok(obstacle(
            format!("the client runs on {}, which has no agent", list(others)),
            "To start one",
        ));
    }
    ensure!(!flags.all_nodes, "--all-nodes needs agents on the other nodes: add --launch or {VIA}");

    let privileged = require_root();
    let is_outside = |start: &Start| {
        matches!(start, Start::Here) || (matches!(start, Start::Netns { .. }) && privileged.is_ok())
    };
    Ok(match local {
        Some(name) if privileged.is_ok() => Ok(vec![name]),
        _ if !starts.is_empty() && starts.iter().all(is_outside) => Ok(Vec::new()),
        Some(_) => privileged.map(|()| Vec::new()),
        None => obstacle(
            format!(
                "this machine is not a node of context {}",
                cluster.context.as_deref().unwrap_or_default()
            ),
            "Run it on a node, or start agents from here",
        ),
    })
}

/// Why this is not the machine of the Node with that name, if it is not.
pub fn why_another_machine(cluster: &Cluster, name: &str, host: &Host) -> Option<String> {
    let node = cluster.node(name).filter(|node| !node.addresses.is_empty())?;
    let has_any = |node: &Node| {
        node.addresses.iter().chain(&node.other_addresses).any(|&address| host.netns.has(address))
    };
    let other = cluster.nodes.iter().find(|other| has_any(other));
    // A node behind NAT, or one that has been renumbered, has none of the addresses that it has registered.
    let has_its_pods = host
        .namespaces()
        .flat_map(Netns::addresses)
        .any(|own| node.pod_ranges.iter().any(|range| range.contains(&own.addr())));
    if has_any(node) || (other.is_none() && (has_its_pods || node.boot_id == host.boot_id)) {
        return None;
    }
    let own = list(host.netns.addresses().map(|address| address.addr()));
    let machine = other.map_or(format!("a machine that has {own}"), |other| other.name.clone());
    Some(format!(
        "--via led to {machine}, whose addresses are not the Node's ({}), so its agent was refused",
        list(&node.addresses)
    ))
}
