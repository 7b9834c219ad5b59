//! A node registered an address that is not its own alone. Connections to it succeed, at the wrong
//! machine, so this is seen in the API more often than in a packet.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    journey::Journey,
    model::{Aim, Goal, LinkRole, Node},
    words::{list, quote},
};

pub fn in_the_api(case: &Case) -> Vec<Hypothesis> {
    let node = match &case.setup.subject.goal {
        Goal::Node(name) => Some(name),
        Goal::Pod { pod, .. } => pod.node.as_ref(),
        Goal::Service | Goal::Address { .. } | Goal::Everything => None,
    };
    node.and_then(|name| shared(case, case.cluster().node(name)?)).into_iter().collect()
}

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let Aim::Kubelet(name) = &journey.probe.aim else { return None };
    let (node, address) = (case.cluster().node(name)?, journey.probe.to.ip());
    if let Some(hypothesis) = shared(case, node) {
        return hypothesis.found();
    }
    // An address that a cloud translates is on no device either, but then the packet would arrive.
    let host = case.recording.host(name).filter(|host| !host.host_netns().has(address))?;
    let own = list(host.host_netns().links_as(LinkRole::Uplink).flat_map(|link| &link.addresses));
    let what = format!(
        "the kubelet registered {address}, which is on none of the node's devices, so the API server cannot reach it."
    );
    let hypothesis = Hypothesis::on(name, Cause::WrongNodeAddress, what)
        .evidence([format!("{name} has {own}"), case.ending(journey)]);
    let has_arrived =
        journey.hops.iter().any(|hop| hop.node == name && hop.node != journey.probe.source.host);
    with_fix(case, hypothesis.inferred(), &[node])
        .found()
        .filter(|_| !has_arrived && !journey.dropped_by_netfilter())
}

/// Each address that more than one node has registered, with those nodes.
pub fn duplicates<'a>(case: &Case<'a>) -> Vec<(IpAddr, Vec<&'a Node>)> {
    let by_address = case
        .cluster()
        .nodes
        .iter()
        .filter_map(|node| Some((*node.addresses.first()?, node)))
        .into_group_map();
    by_address
        .into_iter()
        .filter(|(_, nodes)| nodes.len() > 1)
        .sorted_by_key(|(address, _)| *address)
        .collect()
}

fn shared(case: &Case, node: &Node) -> Option<Hypothesis> {
    let (address, mut nodes) =
        duplicates(case).into_iter().find(|(_, nodes)| nodes.iter().any(|each| each.name == node.name))?;
    nodes.sort_by_key(|each| each.name != node.name);
    let names = || nodes.iter().map(|each| each.name.as_str());
    let what = format!(
        "the kubelet registered {address}, and so did {}. The API server's connections for logs, exec and port-forward \
         go to whichever machine has that address on its side, not to this node.",
        list(names().skip(1))
    );
    let strayed = case.journeys.iter().find(|journey| {
        journey.probe.aim == Aim::Kubelet(node.name.clone())
            && journey.arrived()
            && journey.last_of_request().node != node.name
    });
    let seen = strayed.map(|journey| {
        format!(
            "a connection from {} to {} arrived at {}",
            journey.probe.source.short_label(),
            journey.probe.to,
            journey.last_of_request().node
        )
    });
    let hypothesis = Hypothesis::on(&node.name, Cause::WrongNodeAddress, what)
        .involving(names())
        .evidence([format!("the Node objects of {} all have the address {address}", list(names()))])
        .evidence(seen)
        .observed_if(strayed.is_some());
    let hypothesis = with_fix(case, hypothesis, &nodes);
    Some(strayed.into_iter().fold(hypothesis, Hypothesis::explaining))
}

/// Commands only for nodes whose agents found the file that the kubelet's flags are kept in.
fn with_fix(case: &Case, hypothesis: Hypothesis, nodes: &[&Node]) -> Hypothesis {
    nodes.iter().fold(hypothesis.advice(advice(case, nodes)), |hypothesis, node| {
        let file = case.recording.host(&node.name).and_then(|host| host.kubelet_flags_file.as_deref());
        let commands = file.zip(better_address(case, node)).map(|(file, address)| {
            let edit = format!(
                r#"/^KUBELET_EXTRA_ARGS=/ {{ s/ *--node-ip[= ][^ "]*//; s/="?/&--node-ip={address} / }}"#
            );
            [format!("sed -Ei {} {}", quote(&edit), quote(file)), "systemctl restart kubelet".to_owned()]
        });
        hypothesis.run_on(Some(&node.name), commands.into_iter().flatten())
    })
}

fn advice(case: &Case, nodes: &[&Node]) -> String {
    let values = nodes
        .iter()
        .filter_map(|node| Some(format!("--node-ip={} on {}", better_address(case, node)?, node.name)))
        .collect_vec();
    let flag = if values.is_empty() {
        "--node-ip set to that node's address on the network that the nodes share (`ip -brief address` there lists them, \
         and with --via, or run there, nettrace names it)"
            .to_owned()
    } else {
        list(values)
    };
    format!(
        "Start each kubelet with an address of its own: {flag}. With kubeadm the flag goes in KUBELET_EXTRA_ARGS in \
         /etc/default/kubelet (/etc/sysconfig/kubelet on RPM systems); then restart the kubelet."
    )
}

/// An address that is this node's alone, best one on a network that other nodes are on too.
fn better_address(case: &Case, node: &Node) -> Option<IpAddr> {
    let is_free = |address: &IpAddr| {
        let claims = case
            .cluster()
            .nodes
            .iter()
            .filter(|each| each.addresses.contains(address) || each.other_addresses.contains(address));
        let is_same_family = node.addresses.first().is_some_and(|own| own.is_ipv6() == address.is_ipv6());
        is_same_family
            && claims.into_iter().all(|each| each.name == node.name)
            && case.recording.owners(*address).count() <= 1
    };
    let Some(host) = case.recording.host(&node.name) else {
        return node.addresses.iter().skip(1).chain(&node.other_addresses).copied().find(is_free);
    };
    let others = || {
        case.recording
            .known_hosts()
            .filter(|(name, _)| *name != node.name)
            .flat_map(|(_, host)| host.host_netns().addresses())
    };
    let links = host.host_netns().links.iter().filter(|link| link.role == LinkRole::Uplink && link.up);
    let own = links.flat_map(|link| &link.addresses).filter(|own| is_free(&own.addr()));
    own.min_by_key(|own| !others().any(|other| own.contains(&other.addr()))).map(ipnet::IpNet::addr)
}
