//! A next hop that does not answer, or whose entry is wrong.

use std::net::IpAddr;

use crate::{
    case::{
        Case, neighbours,
        proposal::{Edits, Proposal},
        routing::{neighbour_command, route_command, sysctl},
        status,
    },
    dataplane::NodeView,
    diagnose::neighbour::{
        NeighbourFault,
        entry::StaleEntry,
        unanswered::{FullTable, Holder, proxy_arp},
    },
    explain::Words,
    journey::Journey,
    model::Neighbour,
    path::expected_routes,
    words::{list, quote},
};

const ROOMY_LIMIT: u64 = 8192;

pub fn describe(case: &Case, journey: &Journey, fault: &NeighbourFault) -> Words {
    match *fault {
        NeighbourFault::Stale(ref stale) => stale.describe(case),
        NeighbourFault::TableFull(ref table) => table.describe(case),
        NeighbourFault::NoAnswer { next, device, holder, ref suspects } => {
            let words = no_answer(case, journey, next, device, holder).evidence(case.translation(journey));
            if holder.is_proven() { words } else { super::suspects::as_candidates(case, suspects, words) }
        }
        NeighbourFault::ArpDropped(ref rule) => super::suspects::drops_all_arp(case, rule),
        NeighbourFault::Impostor { address, mac, owner } => Words::new(format!(
            "Another machine, with the MAC {mac}, has the address {address} of {owner}, and gets the packets that are meant for it."
        ))
        .evidence([
            format!("{} sends to that MAC, which no device of {owner} has", journey.end().node),
            format!("{address} answered a packet that {owner} never got"),
        ])
        .advice(format!(
            "Find the machine with that MAC in the switch's table, and take {address} off it. Keep the nodes' addresses out \
             of the DHCP range."
        )),
        NeighbourFault::VanishedPod { pod, node } => {
            let to = journey.destination().ip();
            let what =
                format!("nothing has the address {to} of pod {}, so nothing answers for it.", pod.name);
            vanished_pod(case, node, to, &what)
        }
    }
}

/// One line of evidence on who looked for the packet's next hop in vain.
pub fn who_asked(case: &Case, journey: &Journey) -> Option<String> {
    match neighbours::failed_to_resolve(case, journey) {
        Some((next, device)) => {
            Some(format!("{} asked for {next} on {device}, and got no answer", journey.end().node))
        }
        None => journey
            .icmp()
            .map(|icmp| format!("the router {} answered with ICMP {}", icmp.from, icmp.meaning())),
    }
}

impl StaleEntry<'_> {
    fn describe(&self, case: &Case) -> Words {
        let Self {
            hop,
            entry: Neighbour { address, device, permanent, .. },
            believed,
            actual,
            witnesses,
            ..
        } = self;
        let (kind, place) =
            (if *permanent { "permanent neighbour entry" } else { "neighbour entry" }, case.inside(hop));
        let truth = if witnesses.is_empty() {
            format!("its MAC is {actual}")
        } else {
            format!("on {} it has {actual}", list(witnesses))
        };
        let what = format!(
            "a {kind}{place} gives {address}{} the MAC {believed} on {device}, but {truth}.",
            case.whose(*address)
        );
        let edits = if *permanent { Edits::Device(device.clone()) } else { Edits::Cache };
        // An address that is on no device may have nothing that answers ARP for it.
        let is_written_by_cni =
            *permanent && witnesses.is_empty() && case.recording.owner(*address).is_none();
        let removal = Proposal::repair(edits, format!("ip neigh del {address} dev {}", quote(device)));
        let (advice, command) = match permanent {
            _ if is_written_by_cni => {
                ("Correct the entry, and find what changed it:", neighbour_command(*address, actual, device))
            }
            true => ("Remove the entry, and find what wrote it:", removal),
            false => ("Remove the entry, so that the address is looked up again:", removal),
        };
        Words::on(hop.node, what)
            .advice(advice)
            .run(case, [command.inside(case, hop.node, hop.netns)])
            .or_by_a_restart(case)
    }
}

impl FullTable<'_> {
    fn describe(&self, case: &Case) -> Words {
        let &Self { node, table, .. } = self;
        let (name, family) = if table.ipv6 { ("IPv6 neighbour", "ipv6") } else { ("ARP", "ipv4") };
        let setting = |level: u8| format!("net/{family}/neigh/default/gc_thresh{level}");
        let limit = (4 * u64::from(table.limit)).max(ROOMY_LIMIT);
        Words::on(
            node,
            format!(
                "the {name} table is full, so the kernel drops packets for any neighbour that is not in it."
            ),
        )
        .evidence([format!(
            "{node} and its pods have {} entries, and {} is {}",
            table.entries,
            setting(3).replace('/', "."),
            table.limit
        )])
        .advice("Raise the limits, and keep them in /etc/sysctl.d. All pods of a node share the one table.")
        .run(case, [sysctl(&setting(3), limit), sysctl(&setting(2), limit / 2)])
    }
}

fn no_answer(case: &Case, journey: &Journey, next: IpAddr, device: &str, holder: Holder) -> Words {
    let node = NodeView::at_end_of(journey);
    let protocol = if next.is_ipv6() { "neighbour discovery" } else { "ARP" };
    let asker = holder.other_node(node.name).map_or(String::new(), |_| format!(" of {}", node.name));
    let what = format!(
        "{next}{} does not answer {protocol} on {device}{asker}{}.",
        case.whose(next),
        case.inside(journey.end())
    );
    let adding = |more: &str| Words::on(node.name, format!("{what} {more}").trim_end());
    match holder {
        Holder::BehindParentDevice => adding("").advice(
            "A pod on a macvlan or ipvlan and its own node cannot reach each other through the parent device. Call it from \
             elsewhere, or give the node such a device of its own.",
        ),
        Holder::SecondInterface(owner) => adding(&format!("That is a further interface of a pod on {owner}.")).could_be(
            format!("The switch of a hypervisor or a cloud carries only the MAC of {owner}, and a macvlan has one of its own."),
            format!("See whether the port of {owner} allows others (promiscuous mode, forged transmits). If not, allow them, or use ipvlan."),
        ),
        Holder::TracedHost(owner) => adding(&format!("That address is in use on {owner}."))
            .could_be(
                format!("Something on {owner} ignores or drops the requests."),
                "`tcpdump -ni any arp or icmp6` there shows them arrive, and no reply.",
            )
            .could_be("The two are not on one network, or the switch drops the requests.", "The same capture shows none."),
        Holder::UntracedNode(name) => {
            let known = status::of_node(case, name)
                .unwrap_or_else(|| "The API still calls it ready, but takes about a minute to notice a dead node.".to_owned());
            adding(&format!("Node {name} is down or cut off. {known}"))
                .could_be(
                    format!("{name} is down."),
                    "Look at its console. If it is gone for good, delete its Node, so that its pods are recreated elsewhere.",
                )
                .could_be(format!("{name} is cut off."), "Its console answers, and `ip link` there shows no carrier.")
        }
        Holder::ListedPod => vanished_pod(case, node.name, next, &what),
        Holder::UnconfirmedBackend => {
            let proxy = node.service_proxy();
            adding(&format!("A DNAT rule sends {} there.", journey.probe.to))
                .could_be(
                    format!("The endpoint has moved, and {proxy} has stale Service rules."),
                    format!("`kubectl get endpointslices -A | grep -F {next}` finds nothing. Then restart {proxy} there."),
                )
                .could_be("The endpoint is listed, and its machine is down.", "The same command finds it.")
        }
        Holder::MissingGateway(bridge) => adding(&format!("That is the pod's gateway, and the bridge {} has {} in its place.", bridge.name, list(&bridge.addresses)))
            .advice(format!("Give {} that address back, and find what changed it.", bridge.name)),
        Holder::ProxyArpOff(port) => {
            let command = Proposal { edits: Edits::Device(port.name.clone()), ..sysctl(&proxy_arp(&port.name), 1) };
            adding(&format!("The node should answer for it by proxy ARP, which is off on {}.", port.name))
                .advice("Turn it on, and find what has reset it, such as a network manager:")
                .run(case, [command])
                .or_by_a_restart(case)
        }
        Holder::ProxyArpWithoutRoute => {
            let default = expected_routes::default_route(case, node.name, false);
            adding("The node should answer for it by proxy ARP, and does so only for an address that it has a route to.")
                .advice(format!("Give {} a default route, or any route that covers {next}.", node.name))
                .run(case, default.map(|route| route_command("replace", &route)))
        }
        Holder::Unknown => adding("")
            .could_be(
                format!("The machine with {next} is down, or gone."),
                "Look at its console. If it is gone for good, remove the endpoint or route that points at it.",
            )
            .could_be(format!("It is not on the same network as {device}."), "It is running, and its own neighbours reach it."),
    }
}

fn vanished_pod(case: &Case, node: &str, address: IpAddr, what: &str) -> Words {
    match case.cluster().pod_with(address).and_then(|pod| status::of_pod(case, pod)) {
        Some((state, advice)) => Words::on(node, format!("{what} {state}")).advice(advice),
        None => Words::on(node, what).advice(
            "The API lists a pod whose network is gone. Check the kubelet and the container runtime there, and delete the \
             pod so that it is recreated.",
        ),
    }
}
