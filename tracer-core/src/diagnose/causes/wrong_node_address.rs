//! A node registered an address that is not its own alone. Connections to it succeed, at the wrong
//! machine, so this is seen in the API more often than in a packet.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    journey::{Ending, Journey},
    model::{Aim, Goal, Host, LinkRole, Node},
    words::{list, quote},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::WrongNodeAddress), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
});

pub const IN_THE_API: CauseRule = CauseRule::of_the_whole(Of(Cause::WrongNodeAddress), |case| {
    let node = match &case.setup.subject.goal {
        Goal::Node(name) => Some(name),
        Goal::Pod { pod, .. } => pod.node.as_ref(),
        Goal::Service | Goal::Ingress(_) | Goal::Name { .. } | Goal::Address { .. } | Goal::Everything => {
            None
        }
    };
    let found = node.and_then(|name| shared(case, case.cluster().node(name)?));
    found.map(|found| found.describe(case)).into_iter().collect()
});

enum WrongAddress<'a> {
    Shared(SharedAddress<'a>),
    OnNoDevice(&'a Node, &'a Host),
}

struct SharedAddress<'a> {
    address: IpAddr,
    /// The one in question first.
    nodes: Vec<&'a Node>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey) -> Option<WrongAddress<'a>> {
    let Aim::Kubelet(name) = &journey.probe.aim else { return None };
    let (node, address) = (case.cluster().node(name)?, journey.probe.to.ip());
    if let Some(shared) = shared(case, node) {
        return Some(WrongAddress::Shared(shared));
    }
    // An address that a cloud translates is on no device either, but then the packet would arrive.
    let host = case.recording.host(name).filter(|host| !host.netns.has(address))?;
    let has_arrived =
        journey.hops.iter().any(|hop| hop.node == name && hop.node != journey.probe.source.host);
    (!has_arrived && journey.ending() != Ending::Netfilter).then_some(WrongAddress::OnNoDevice(node, host))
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

fn shared<'a>(case: &Case<'a>, node: &Node) -> Option<SharedAddress<'a>> {
    let (address, mut nodes) =
        duplicates(case).into_iter().find(|(_, nodes)| nodes.iter().any(|each| each.name == node.name))?;
    nodes.sort_by_key(|each| each.name != node.name);
    Some(SharedAddress { address, nodes })
}

impl WrongAddress<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (node, host) = match *self {
            Self::Shared(ref shared) => return shared.describe(case),
            Self::OnNoDevice(node, host) => (node, host),
        };
        let (name, address) = (&node.name, journey.probe.to.ip());
        let own = list(host.netns.links_as(LinkRole::Uplink).flat_map(|link| &link.addresses));
        let what = format!(
            "the kubelet registered {address}, which is on none of the node's devices, so the API server \
             cannot reach it."
        );
        let hypothesis = Hypothesis::on(name, Cause::WrongNodeAddress, what)
            .key(address)
            .evidence([format!("{name} has {own}"), case.describe_end(journey)]);
        with_fix(case, hypothesis.inferred(), &[node])
    }
}

impl SharedAddress<'_> {
    fn describe(&self, case: &Case) -> Hypothesis {
        let (address, nodes, node) = (self.address, &self.nodes, self.nodes[0]);
        let names = || nodes.iter().map(|each| each.name.as_str());
        let what = format!(
            "the kubelet registered {address}, and so did {}. The API server's connections for logs, exec \
             and port-forward go to whichever machine has that address on the API server's network, not to \
             this node.",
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
            .key((address, &node.name))
            .involving(names())
            .evidence([format!("the Node objects of {} all have the address {address}", list(names()))])
            .evidence(seen)
            .observed_if(strayed.is_some());
        let hypothesis = with_fix(case, hypothesis, nodes);
        strayed.into_iter().fold(hypothesis, Hypothesis::explaining)
    }
}

/// Commands only for nodes whose agents found the file that the kubelet's flags are kept in.
fn with_fix(case: &Case, hypothesis: Hypothesis, nodes: &[&Node]) -> Hypothesis {
    nodes.iter().fold(hypothesis.advice(advice(case, nodes)), |hypothesis, node| {
        let file = case.recording.host(&node.name).and_then(|host| host.kubelet_flags_file.as_deref());
        let commands = file.zip(better_address(case, node)).map(|(file, address)| {
            let edit = format!(
                r#"/^KUBELET_EXTRA_ARGS=/ {{ s/ *--node-ip[= ][^ "]*//; s/="?/&--node-ip={address} / }}"#
            );
            [
                Proposal::repair(Edits::Setting, format!("sed -Ei {} {}", quote(&edit), quote(file))),
                Proposal::repair(Edits::Restart, "systemctl restart kubelet".to_owned()),
            ]
        });
        hypothesis.run(case, commands.into_iter().flatten().map(|command| command.on(&node.name)))
    })
}

fn advice(case: &Case, nodes: &[&Node]) -> String {
    let values = nodes
        .iter()
        .filter_map(|node| Some(format!("--node-ip={} on {}", better_address(case, node)?, node.name)))
        .collect_vec();
    let flag = if values.is_empty() {
        "--node-ip set to that node's address on the network that the nodes share (`ip -brief address` there \
         lists them, and with --via, or run there, nettrace names it)"
            .to_owned()
    } else {
        list(values)
    };
    format!(
        "Start each kubelet with an address of its own: {flag}. With kubeadm the flag goes in \
         KUBELET_EXTRA_ARGS in /etc/default/kubelet (/etc/sysconfig/kubelet on RPM systems); then restart \
         the kubelet, and kube-proxy, which keeps the address that it started with."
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
            .flat_map(|(_, host)| host.netns.addresses())
    };
    let links = host.netns.links.iter().filter(|link| link.role == LinkRole::Uplink && link.up);
    let own = links.flat_map(|link| &link.addresses).filter(|own| is_free(&own.addr()));
    own.min_by_key(|own| !others().any(|other| own.contains(&other.addr()))).map(IpNet::addr)
}
