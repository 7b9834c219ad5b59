//! An address that several machines have, or none.

use std::{
    cmp::Reverse,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{
        Case,
        proposal::{Edits, Proposal},
    },
    diagnose::destination::{
        balancer::Announcer,
        nodes::SharedAddress,
        pods::{Holder, Misplaced, Rightful},
    },
    explain::Words,
    model::{Aim, Host, LinkRole, Node, Pod, Service, Topic, TrafficPolicy},
    words::{list, quote},
};

pub fn by_pods(case: &Case, address: IpAddr, holders: &[Holder]) -> Words {
    let pods = case.cluster().pods.iter().filter(|pod| !pod.host_network && pod.addresses.contains(&address));
    let pods = pods.unique_by(|pod| pod.full_name()).collect_vec();
    let unlisted =
        (pods.len() < holders.len()).then(|| "a sandbox that the API does not list with it".to_owned());
    let names = list(pods.iter().map(|pod| format!("pod {}", pod.full_name())).chain(unlisted));
    let place =
        if holders.iter().map(|holder| holder.node).all_equal() { "" } else { "On different nodes, " };
    let delete = pods.last().map(|pod| deletion_of(case, pod)).unwrap_or_default();
    Words::new(format!("{place}{names} have the same address, {address}. Packets for one go to the other."))
        .evidence(holders.iter().map(|Holder { node, pod, port }| {
            format!("on {node}, {} behind {} has {address}", pod.path, port.name)
        }))
        .advice(format!(
            "Recreate one of them, for example with `{delete}`. {}",
            why_handed_out_twice(case, address)
        ))
}

fn why_handed_out_twice(case: &Case, address: IpAddr) -> String {
    let nodes = case
        .cluster()
        .nodes
        .iter()
        .filter(|node| node.pod_ranges.iter().any(|range| range.contains(&address)));
    match &nodes.map(|node| &node.name).collect_vec()[..] {
        several @ [_, _, ..] => {
            format!("The pod ranges of {} overlap, so give each Node its own.", list(several))
        }
        _ => {
            "The CNI has handed the address out twice, as it does once its record of addresses is wiped (for \
              host-local, /var/lib/cni/networks). That record was not read."
                .to_owned()
        }
    }
}

pub fn misplaced(
    case: &Case,
    &Misplaced { address, device: (node, netns, link), rightful }: &Misplaced,
) -> Words {
    let owner = match rightful {
        Rightful::Pod(pod) => format!("pod {}", pod.full_name()),
        Rightful::Node(node) => format!("node {}", node.name),
        Rightful::Service(service) => format!("Service {}", service.full_name()),
    };
    let own = netns
        .addresses()
        .filter(|own| own.addr() != address)
        .find_map(|own| case.cluster().pod_with(own.addr()));
    let holder = own.map_or("the node itself".to_owned(), |pod| format!("pod {}", pod.full_name()));
    let advice = match (own, rightful) {
        (Some(pod), _) => format!(
            "Find what in that pod adds the address, and recreate it with `{}`.",
            deletion_of(case, pod)
        ),
        (None, Rightful::Pod(pod)) => format!(
            "If the node is meant to have it, take it out of what the CNI hands out, and recreate the pod with `{}`. \
             Otherwise take it off {}.",
            deletion_of(case, pod),
            link.name
        ),
        (None, _) => format!(
            "Take it off {}, and out of whatever put it there, such as keepalived or DHCP.",
            link.name
        ),
    };
    let what = format!(
        "{owner} has the address {address}, which {holder} has on {}, and so keeps the packets that are meant for it.",
        link.name
    );
    Words::on(node, what).evidence([format!("the API lists {address} for {owner}")]).advice(advice)
}

fn deletion_of(case: &Case, pod: &Pod) -> String {
    case.kubectl(&pod.namespace, &format!("delete pod {}", quote(&pod.name)))
}

pub fn several_announcers(case: &Case, address: IpAddr, machines: &[Announcer]) -> Words {
    let are_nodes = machines.iter().all(|each| each.host.is_some_and(|host| case.is_node(host)));
    let advice = if are_nodes {
        "Let only the load balancer's speaker announce the address. With IPVS every node answers for it, unless the \
         Service proxy has strictARP. Otherwise take it off the nodes' devices."
    } else {
        "Let only the load balancer's speaker announce the address. Take it off the other machine, and out of the \
         LAN's DHCP range or the other cluster's pool."
    };
    let names = machines
        .iter()
        .map(|each| each.host.map_or(format!("a machine that is not a node ({})", each.mac), str::to_owned));
    Words::new(format!(
        "Several machines announce the load balancer address {address}: {}. A client gets whichever it heard last, and \
         not all of them serve it.",
        list(names)
    ))
    .evidence([format!("ARP for {address} is answered by {}", list(machines.iter().map(|each| each.mac)))])
    .advice(advice)
}

pub fn not_announced(case: &Case, service: &Service, address: IpAddr) -> Words {
    let what = format!(
        "No machine announces {address}, the load balancer address of Service {}, so clients on its network \
         cannot reach it. Nodes and pods can, since their own rules translate it.",
        service.full_name()
    );
    let advice = match case.recording.statements_on(&Topic::Speakers) {
        _ if service.external_policy == TrafficPolicy::Local && service.lacks_endpoints() => {
            "Under externalTrafficPolicy Local only a node with a ready pod announces it, so get one ready."
        }
        Some([]) => "No pod of MetalLB's speaker or of kube-vip runs. Start whatever is to announce it.",
        Some([speaker, ..]) if speaker.containers.iter().any(|each| !each.is_ready) => {
            "Get the speaker running."
        }
        Some(_) => {
            "The speaker runs. Its advertisement must cover this address's pool and the nodes' device, and MetalLB \
             passes over nodes labelled node.kubernetes.io/exclude-from-external-load-balancers."
        }
        None => {
            "The speaker, such as MetalLB's or kube-vip's, must run, and its advertisement must cover this address's \
             pool and the nodes' device."
        }
    };
    Words::new(what).advice(advice)
}

pub fn on_several_nodes(case: &Case, to: SocketAddr, nodes: &[&str], server: &str) -> Words {
    let address = to.ip();
    let others = list(nodes.iter().filter(|&&node| node != server));
    let answered = case.journeys.iter().filter(|each| {
        each.probe.aim == Aim::Comparison && each.probe.to.port() == to.port() && each.outcome.is_success()
    });
    let working = answered.map(|each| (each.probe.to, each.probe.source.short_label())).into_group_map();
    let best = working.into_iter().max_by_key(|(to, clients)| (clients.len(), Reverse(*to)));
    let instead =
        best.as_ref().map_or(format!("an address that {server} alone has"), |(to, _)| to.ip().to_string());
    Words::new(format!("On {others}, calls to the endpoint {to} go to the node itself, and not to the server on {server}."))
        .evidence([format!("{} all have {address}. It works only on {server}, where the server runs", list(nodes))])
        .evidence(best.map(|(to, clients)| format!("{to} answers from {}", list(clients))))
        .advice(format!(
            "Have the endpoint listed as {instead}. An API server takes that from --advertise-address, and a pod on its \
             node's network from the kubelet's --node-ip."
        ))
}

pub fn tunnel_ends_elsewhere(address: IpAddr, node: &str, others: &[&str]) -> Words {
    let others = list(others);
    Words::on(node, format!("the tunnel ends at {address}, and that address is on {others} too, so its pods' traffic goes there."))
        .evidence([format!("the other nodes' entries have {address}, as {node}'s tunnel device does")])
        .advice(format!(
            "Take {address} off the node that should not have it, such as a floating address that was left behind. Then \
             restart the CNI's agent on {node}, so that it announces the node's own address."
        ))
}

pub fn on_no_device(case: &Case, address: IpAddr, node: &Node, host: &Host) -> Words {
    let own = list(host.netns.links_as(LinkRole::Uplink).flat_map(|link| &link.addresses));
    let what = format!(
        "the kubelet registered {address}, which is on none of the node's devices, so the API server cannot reach it."
    );
    with_fix(case, Words::on(&node.name, what).evidence([format!("{} has {own}", node.name)]), &[node])
}

pub fn by_nodes(case: &Case, shared: &SharedAddress) -> Words {
    let SharedAddress { address, nodes, strayed } = shared;
    let names = nodes.iter().map(|each| each.name.as_str()).collect_vec();
    let what = format!(
        "the kubelet registered {address}, and so did {}. The API server's connections for logs, exec and port-forward go \
         to whichever machine has that address on the API server's network, not to this node.",
        list(&names[1..])
    );
    let seen = strayed.map(|journey| {
        format!(
            "a connection from {} to {} arrived at {}",
            journey.probe.source.short_label(),
            journey.probe.to,
            journey.last_of_request().node
        )
    });
    let words = Words::on(names[0], what)
        .evidence([format!("the Node objects of {} all have the address {address}", list(&names))]);
    with_fix(case, words.evidence(seen), nodes)
}

/// Commands only for nodes whose agents found the file that the kubelet's flags are kept in.
fn with_fix(case: &Case, words: Words, nodes: &[&Node]) -> Words {
    nodes.iter().fold(words.advice(advice(case, nodes)), |words, node| {
        let file = case.recording.host(&node.name).and_then(|host| host.kubelet_flags_file.as_deref());
        let commands = file.zip(better_address(case, node)).map(|(file, address)| {
            let edit = format!(
                r#"/^KUBELET_EXTRA_ARGS=/ {{ s/ *--node-ip[= ][^ "]*//; s/="?/&--node-ip={address} / }}"#
            );
            [
                Proposal::setting(format!("sed -Ei {} {}", quote(&edit), quote(file))),
                Proposal::repair(Edits::Restart, "systemctl restart kubelet".to_owned()),
            ]
        });
        words.run(case, commands.into_iter().flatten().map(|command| command.on(&node.name)))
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
