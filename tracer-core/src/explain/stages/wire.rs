//! Packets that are lost between two hosts, or beyond the cluster.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    case::{Case, new_rules, proposal::Proposal, routing},
    dataplane::{NodeView, Problem},
    diagnose::wire::{Asymmetry, Block, Loss, WireFault},
    explain::{Words, egress_proxy},
    journey::{HopKind, Journey, Outcome},
    model::{Leg, LinkRole, ServicePort, Style},
    recording::Owner,
    words::{list, quote},
};

pub fn describe(case: &Case, journey: &Journey, fault: &WireFault) -> Words {
    match fault {
        WireFault::Asymmetric(asymmetry) => asymmetry.describe(case, journey),
        WireFault::Unmasqueraded(pod) => unmasqueraded(case, journey, *pod),
        WireFault::BlockedOutside(block) => egress_proxy::mention(journey, blocked_outside(case, journey, block)),
        WireFault::LostBetweenNodes(loss) => between_nodes(journey, loss),
        WireFault::UnreachableAddress(loss, experiment) => {
            let used = journey.end().packet.outer().destination.ip();
            let working = experiment.probe.to.ip();
            let sender = journey.end().node;
            Words::on(loss.receiver, format!("the address {used} cannot be reached from other nodes on any port, and {working} can."))
                .evidence([format!("a packet from {sender} to {working} arrived")])
                .advice(format!(
                    "Have the CNI and the kubelet use {working} for that node (flannel: the annotation \
                     flannel.alpha.coreos.com/public-ip-overwrite; the kubelet: --node-ip). Or let the network carry {used}."
                ))
        }
        WireFault::BlackHole(hole) => black_hole(case, journey, hole.passes),
        WireFault::LargeRepliesLost => Words::new(format!(
            "Large packets from {} never get to the cluster, and the smaller ones after them do. No ICMP error tells the sender.",
            journey.destination()
        ))
        .evidence([format!("clients on {} acknowledge data past a gap of full segments, and no full segment arrives", journey.end().node)])
        .advice(
            "The limit lies beyond the nodes' gateway. Raise the MTU there, or clamp the MSS. `nettrace request URL` \
             measures a size that passes, and prints the command to clamp it.",
        ),
    }
}

impl Asymmetry<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (&Self { arrival, departure, taken, .. }, end) = (self, journey.end());
        let (client, arrival) = (end.packet.flow.destination.ip(), &arrival.name);
        let what = format!(
            "requests from {client} come in by {arrival}, and their replies leave by {departure} and are \
             lost. A gateway that checks sources or tracks connections discards them."
        );
        Words::on(end.node, what)
            .evidence([format!("the replies take the route `{taken}`")])
            .advice(format!(
                "Route the replies through {arrival}, and make the same change in the node's network \
                 configuration."
            ))
            .run(case, self.commands(case, journey).into_iter().flatten())
    }

    /// `None` if the way back through that card is not known.
    fn commands(&self, case: &Case, journey: &Journey) -> Option<Vec<Proposal>> {
        let flow = journey.end().packet.flow;
        let (own, client, device) = (flow.source.ip(), flow.destination.ip(), quote(&self.arrival.name));
        let ip = if client.is_ipv6() { "ip -6" } else { "ip" };
        let subnet =
            self.arrival.addresses.iter().find(|subnet| subnet.contains(&client)).map(ipnet::IpNet::trunc);
        let way = match subnet {
            Some(_) => format!("dev {device}"),
            None => format!("via {} dev {device}", self.gateway(case, client)?),
        };
        // A pod's reply is routed before it gets the node's address back, so no rule on that address matches.
        if journey.leg(Leg::Reply).any(|hop| hop.packet.flow.source.ip() != own) {
            return Some(vec![Proposal::addition(format!("{ip} route replace {client} {way}"))]);
        }
        let is_used = |table: &u32| {
            self.network.routes.iter().any(|route| route.table == *table)
                || self.network.rules.iter().any(|rule| rule.table == *table)
        };
        let (table, prefix) =
            ((100..250).find(|table| !is_used(table))?, subnet.unwrap_or(self.taken.prefix));
        let commands = [
            format!("{ip} route add {prefix} {way} table {table}"),
            format!("{ip} rule add from {own} lookup {table}"),
        ];
        // A later rule goes first. This one keeps the routes to pods and neighbours.
        let specific = (prefix.prefix_len() == 0)
            .then(|| format!("{ip} rule add from {own} lookup main suppress_prefixlength 0"));
        Some(commands.into_iter().chain(specific).map(Proposal::addition).collect())
    }

    /// That of a route through the card, or else its only neighbour that is no node.
    fn gateway(&self, case: &Case, client: IpAddr) -> Option<IpAddr> {
        let name = &self.arrival.name;
        let is_candidate =
            |address: &IpAddr| address.is_ipv6() == client.is_ipv6() && case.node_of(*address).is_none();
        let routed = self
            .network
            .routes
            .iter()
            .filter(|route| route.device.as_ref() == Some(name))
            .filter_map(|route| route.gateway);
        let heard = self
            .network
            .neighbours
            .iter()
            .filter(|entry| entry.device == *name && entry.mac.is_some())
            .map(|entry| entry.address);
        routed
            .filter(is_candidate)
            .unique()
            .exactly_one()
            .ok()
            .or_else(|| heard.filter(is_candidate).exactly_one().ok())
    }
}

pub fn unmasqueraded(case: &Case, journey: &Journey, pod: IpAddr) -> Words {
    let (node, to) = (journey.end().node, journey.destination());
    let what = format!(
        "packets for {to} leave with their sender's own address, {pod}{}, and no reply finds its way back. \
         The node itself gets through.",
        case.whose(pod)
    );
    let words =
        Words::on(node, what).evidence([format!("{node} gets an answer from {to} with its own address")]);
    let remedy =
        NodeView::of(case.recording, node).remedy(case, &Problem::Unmasqueraded { pod, to: to.ip() });
    if !remedy.advice.is_empty() {
        return words.remedy(case, remedy);
    }
    let clients =
        if journey.probe.source.is_named_client() { pod.into() } else { case.range_around(node, pod) };
    let command = new_rules::masquerade(case, node, clients, to.ip());
    words
        .advice(format!(
            "Have the CNI masquerade this egress, with no exception for {}. If pods' \
             addresses are meant to be routed there, give that network a route back to them, and let them \
             through its firewalls.",
            to.ip()
        ))
        .stopgap(case, "This masquerades only that destination:", command)
}

fn blocked_outside(case: &Case, journey: &Journey, block: &Block) -> Words {
    let to = journey.destination();
    let host = to.ip();
    let router = block.router();
    let alike = case.journeys.iter().filter(|each| {
        each.destination() == to && !each.is_padded() && !matches!(each.probe.style, Style::Ttl(_))
    });
    let seen_as = |each: &Journey| each.last_of_request().packet.flow.source.ip();
    let senders = list(
        alike.clone().filter(|each| each.has_failed() && each.is_unanswered_outside()).map(seen_as).sorted(),
    );
    let passing = alike
        .filter(|each| each.outcome.is_success())
        .map(|each| format!("{} as {}", each.probe.source.short_label(), seen_as(each)))
        .collect_vec();

    let allow = format!(
        "Read its rules or its log. It must allow egress from {senders} to {} of {host}.",
        journey.probe.protocol.with_port(to.port())
    );
    let is_running = format!("See whether {host} is running, and answers on its own network.");
    let words = match block {
        Block::Refused(icmp) => {
            let who = if router == host { format!("The host {router} itself") } else { format!("The router {router}") };
            let words = Words::new(format!("{who} refuses packets to {to} with ICMP {}. Nothing inside the cluster stops them.", icmp.meaning()));
            if icmp.is_time_exceeded() {
                words.could_be(format!("The route to {host} on {router} or on its neighbour leads in a loop."), format!("`tracepath -n {host}` shows the loop."))
            } else if router == host {
                words.could_be(format!("The firewall of {host} rejects them."), allow)
            } else if icmp.is_host_unreachable() {
                words.could_be(format!("{host} is down."), is_running).could_be(format!("A firewall on {router} rejects them."), allow)
            } else {
                words
                    .could_be(format!("A firewall on {router} rejects them."), allow)
                    .could_be(format!("{router} has no route there."), format!("Look up {host} in its routes."))
            }
        }
        Block::Silent(routers) => Words::new(format!("Packets to {to} leave the cluster and get as far as the router {router}. Nothing beyond it answers."))
            .evidence([format!("routers on the way, found with a rising TTL as traceroute does: {}", routers.iter().join(", "))])
            .could_be(format!("A firewall on {router} or behind it drops them."), allow)
            .could_be(format!("{host} is down."), is_running)
            .could_be(format!("{host} has no route back."), "A capture there shows the packets arrive."),
    };
    words.evidence((!passing.is_empty()).then(|| format!("these get through: {}", list(passing))))
}

fn between_nodes(journey: &Journey, loss: &Loss) -> Words {
    let end = journey.end();
    let protocol = end.packet.outer().protocol;
    let sender = end.node;
    let &Loss { receiver, port, carries_pod_address, .. } = loss;
    let traffic = match (end.packet.tunnel, end.packet.leg) {
        (Some(tunnel), _) => format!("The overlay's packets ({tunnel})"),
        (None, _) if !protocol.has_ports() => format!("Packets of {}", protocol.with_port(port)),
        (None, Leg::Reply) => format!("Replies from {protocol} port {port}"),
        (None, _) => format!("Packets to {protocol} port {port}"),
    };
    let answer = match (journey.icmp(), journey.outcome) {
        (Some(icmp), _) => Some(format!("{} answered with ICMP {}", icmp.from, icmp.meaning())),
        (None, Outcome::Refused) => Some("something on the way answered with a reset".to_owned()),
        _ => None,
    };
    let words = Words::new(format!("{traffic} leave {sender} and never reach {receiver}."))
        .evidence(answer)
        .could_be(
            "A firewall between them, such as a security group or a switch's ACL.",
            format!(
                "Read its rules or its flow log. It must allow {} in both directions.",
                protocol.with_port(port)
            ),
        );
    let route = routing::route_taken(journey, end).filter(|route| carries_pod_address && route.is_default());
    if let Some(route) = route {
        words.evidence([format!("{sender} sends them by `{route}`, and has no route of its own for them")]).could_be(
            "The routes to the other nodes' pods are missing: from the nodes, or from that gateway.",
            "The CNI's configuration says which should have them. Then see the state of its BGP sessions, if it has any.",
        )
    } else if carries_pod_address {
        words.could_be(
            "The network does not carry pods' addresses.",
            "It must route the pod range, and must not check sources and destinations on the nodes' cards.",
        )
    } else {
        words
    }
}

fn black_hole(case: &Case, journey: &Journey, passes: u32) -> Words {
    let size = journey.size();
    let what = format!(
        "Connections open, but full-size packets vanish, and no ICMP error tells the sender. From {} to {}, packets of up \
         to {passes} bytes pass, and a connection would send {size}.",
        journey.probe.source.short_label(),
        case.named(journey.probe.to)
    );
    let words = Words::new(what);
    if let Some((node, netns)) = journey.too_big_filtered_at() {
        let firewall = format!("the firewall{} on {node}", case.inside_of(node, netns));
        return words
            .evidence([format!("{firewall} drops the ICMP error that would tell the sender")])
            .advice(format!(
                "Have {firewall} accept ICMP \"packet too big\", or all packets that conntrack calls related."
            ));
    }
    let passes_gateway =
        routing::route_taken(journey, journey.end()).is_none_or(|route| route.gateway.is_some());
    if journey.is_egress() && passes_gateway && journey.is_unanswered_outside() {
        let server = journey.destination().ip();
        return with_clamp(case, words, server, segment_size(server, passes));
    }
    let Some((device, is_tunnel)) = device_to_shrink(journey) else {
        return words.advice(format!("Set the MTU of the pods' devices to {passes}."));
    };
    let too_wide = case.recording.known_hosts().filter(|(name, host)| {
        case.is_node(name) && host.netns.link(device).is_some_and(|link| link.mtu > passes)
    });
    let run = format!("ip link set dev {} mtu {passes}", quote(device));
    let commands = too_wide.map(|(node, _)| Proposal::on_device(device, run.clone()).on(node));
    let setting = if is_tunnel { "the overlay's MTU" } else { "the nodes' and pods' MTU" };
    words
        .advice(format!(
            "Raise the MTU of the network between the nodes, or set {setting} to {passes} in the CNI's configuration and \
             recreate the pods."
        ))
        .stopgap(case, "Until then:", commands.chain(clamps_for_backends(case, passes)))
}

const fn segment_size(server: IpAddr, packet_size: u32) -> u32 {
    packet_size.saturating_sub(if server.is_ipv6() { 60 } else { 40 })
}

/// A tunnel's MTU does not hold for the calls to a NodePort, which cross the same network outside it. Nor does a node
/// adapt to it when it calls its own NodePort.
fn clamps_for_backends(case: &Case, passes: u32) -> Vec<Proposal> {
    const MAX_BACKENDS: usize = 16;
    let ports =
        case.service().into_iter().flat_map(|service| &service.ports).filter(|port| port.node_port.is_some());
    let servers = ports.flat_map(ServicePort::serving).map(|endpoint| endpoint.address.ip()).unique();
    let clamps = servers.take(MAX_BACKENDS).filter_map(|server| {
        let node = case.recording.owner(server).filter(Owner::is_pod)?.name;
        Some(new_rules::clamp_mss(case, node, server, segment_size(server, passes)))
    });
    clamps.flatten().collect()
}

/// The tunnel that the packet went into, or else the uplink that it left by.
fn device_to_shrink<'a>(journey: &'a Journey<'a>) -> Option<(&'a str, bool)> {
    let sent = journey
        .leg(Leg::Request)
        .filter(|hop| hop.kind == HopKind::Transmit && journey.is_in_host_netns(hop));
    let link = sent
        .filter_map(|hop| journey.link(hop))
        .find(|link| matches!(link.role, LinkRole::Tunnel | LinkRole::Uplink))?;
    Some((&link.name, link.role == LinkRole::Tunnel))
}

/// For a limit that lies outside the cluster, where no node's MTU is wrong.
pub fn with_clamp(case: &Case, words: Words, server: IpAddr, mss: u32) -> Words {
    let advice = format!(
        "The limit lies beyond the nodes' gateway. Raise the MTU there, or have that link send ICMP \
         \"packet too big\". Until then, clamp the MSS for {server} to {mss}, on the gateway or on each \
         node."
    );
    let nodes = case.recording.known_hosts().map(|(name, _)| name).filter(|name| case.is_node(name));
    words.advice(advice).run(case, nodes.flat_map(|node| new_rules::clamp_mss(case, node, server, mss)))
}
