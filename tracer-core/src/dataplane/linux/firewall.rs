//! The narrowest rules that let the dropped traffic through, in the syntax of the table that dropped it.

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{Case, routing::pod_network_node},
    dataplane::Remedy,
    journey::{Journey, rules::NamedRule},
    model::{Aim, Backend, DNS_PORT, Leg, Position, Protocol},
    words::quote,
};

/// Traffic to one server, or with `replies`, from it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opening {
    pub server: Option<IpNet>,
    pub clients: Option<IpNet>,
    pub port: Option<(Protocol, u16)>,
    pub replies: bool,
}

pub fn remedy(case: &Case, journey: &Journey, rule: &NamedRule) -> Remedy {
    let hop = journey.end();
    let openings = openings(case, journey, rule);
    let commands = openings
        .iter()
        .filter_map(|opening| command(rule, opening))
        .map(|command| case.command_in(hop.node, hop.netns, &command));
    let how = if journey.is_egress() && rule.position == Position::Policy {
        "Let this outgoing traffic pass"
    } else if journey.is_egress() {
        "If that client should get out, let its outgoing traffic pass ahead of that rule"
    } else if rule.position == Position::Policy {
        "Accept this traffic"
    } else {
        "Remove that rule, or accept this traffic ahead of it"
    };
    Remedy {
        commands: commands.collect(),
        exposed: exposed(journey, &openings),
        ..Remedy::advice(format!(
            "{how}, and make the same change in the tool or file that manages the firewall, so that it lasts."
        ))
    }
}

/// Who gains access to what.
pub fn exposed(journey: &Journey, openings: &[Opening]) -> Vec<(String, String)> {
    let exposed = openings.iter().filter(|each| !each.replies).map(|each| {
        let what = match each.port {
            Some((protocol, port)) if journey.is_egress() => {
                format!("{} of {}", protocol.with_port(port), journey.destination().ip())
            }
            Some((protocol, port)) => protocol.with_port(port),
            None => each.server.iter().join(""),
        };
        let anyone = || {
            if journey.is_egress() { "the node itself" } else { "any client that can reach the node" }
                .to_owned()
        };
        (each.clients.map_or_else(anyone, |clients| clients.to_string()), what)
    });
    exposed.collect()
}

/// Whether it is a tunnel's or a routing protocol's own traffic.
pub fn is_between_nodes(journey: &Journey) -> bool {
    journey.end().packet.tunnel.is_some()
        || (journey.probe.aim == Aim::Tunnel && journey.end().is_plain_request())
}

pub fn openings(case: &Case, journey: &Journey, rule: &NamedRule) -> Vec<Opening> {
    let hop = journey.end();
    if is_between_nodes(journey) {
        let outer = hop.packet.outer();
        let sender = outer.source.ip();
        let subnets = case.recording.known_hosts().flat_map(|(_, host)| host.netns.addresses());
        let clients = subnets
            .filter(|subnet| subnet.contains(&sender))
            .min_by_key(IpNet::prefix_len)
            .map_or(sender.into(), |subnet| subnet.trunc());
        return vec![Opening {
            server: None,
            clients: Some(clients),
            port: Some((outer.protocol, outer.destination.port())),
            replies: false,
        }];
    }
    let (flow, is_reply) = (hop.packet.flow, hop.packet.leg == Leg::Reply);
    let server = if is_reply { flow.source } else { flow.destination };
    let is_forwarded = journey.ended_in_transit();

    // The Service's other endpoints would meet the same rule, though this probe went to one.
    let endpoints =
        case.port(journey).into_iter().flat_map(|(_, port)| port.serving()).map(|endpoint| endpoint.address);
    let is_general = rule.terms().is_none_or(|terms| terms.ranges().next().is_none());
    let alike = endpoints.filter(|each| {
        is_forwarded && is_general && each.is_ipv6() == server.is_ipv6() && journey.destination() == server
    });
    let servers = [server].into_iter().chain(alike.take(16)).map(|server| {
        // Pods come and go, so a policy that stops forwarding is opened for their whole route.
        let route = case
            .network(hop)
            .and_then(|network| network.lookup(None, server.ip()).usable())
            .filter(|route| !route.is_default());
        let is_pod = pod_network_node(case, server.ip()).is_some();
        match route.filter(|_| is_forwarded && is_pod && rule.position == Position::Policy) {
            Some(route) => (route.prefix, None),
            None => (server.ip().into(), Some((flow.protocol, server.port()))),
        }
    });
    let directions: &[bool] = if is_reply {
        &[true]
    } else if is_forwarded && is_general {
        &[false, true]
    } else {
        &[false]
    };
    let client = if is_reply { flow.destination.ip() } else { flow.source.ip() };
    // A sampled pod stands for its neighbours, and a DNS server's address does not last.
    let is_only_client =
        journey.probe.source.requested && journey.question().is_none() && server.port() != DNS_PORT;
    let clients = (journey.is_egress() && is_forwarded)
        .then(|| if is_only_client { client.into() } else { case.range_around(hop.node, client) });
    let opening = |((server, port), &replies)| Opening { server: Some(server), clients, port, replies };
    servers.unique().cartesian_product(directions).map(opening).collect()
}

fn command(rule: &NamedRule, opening: &Opening) -> Option<String> {
    let (listing, table) = (rule.listing?, &rule.hit.table);
    let chain = quote(&rule.hit.chain);
    // The raw table runs before conntrack.
    let stateful = opening.replies && table.name != "raw";
    let side = |request: &'static str, reply: &'static str| if opening.replies { reply } else { request };
    let words = if listing.backend == Backend::Nftables {
        let is_plain = [&table.name, &rule.hit.chain].iter().all(|name| quote(name) == **name);
        // iptables cannot read its own table any more once nft has added a rule to it.
        let is_iptables_own = table.is_named_as_iptables()
            && ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"]
                .iter()
                .any(|name| listing.chain(name).is_some());
        let place = format!("{} {} {chain}", quote(&table.family), quote(&table.name));
        let range = |field: &str, range: IpNet| {
            format!("{} {field} {range}", if range.addr().is_ipv6() { "ip6" } else { "ip" })
        };
        [
            Some(match rule.position {
                _ if !is_plain || is_iptables_own => return None,
                Position::Handle(handle) => format!("nft insert rule {place} position {handle}"),
                Position::Number(_) | Position::Policy => format!("nft add rule {place}"),
            }),
            opening.clients.map(|clients| range(side("saddr", "daddr"), clients)),
            opening.server.map(|server| range(side("daddr", "saddr"), server)),
            opening.port.map(|(protocol, port)| match protocol {
                Protocol::Ipip => format!("meta l4proto {}", protocol.keyword()),
                _ => format!("{} {} {port}", protocol.keyword(), side("dport", "sport")),
            }),
            stateful.then(|| "ct state established,related".to_owned()),
            Some("accept".to_owned()),
        ]
    } else {
        let program = format!(
            "{}{}",
            quote(&listing.program),
            if table.name == "filter" { String::new() } else { format!(" -t {}", quote(&table.name)) }
        );
        [
            Some(rule.rule().map_or(format!("{program} -A {chain}"), |(number, _)| {
                format!("{program} -I {chain} {number}")
            })),
            opening.clients.map(|clients| format!("{} {clients}", side("-s", "-d"))),
            opening.server.map(|server| format!("{} {server}", side("-d", "-s"))),
            opening.port.map(|(protocol, port)| match protocol {
                Protocol::Ipip => format!("-p {}", protocol.keyword()),
                _ => format!("-p {} {} {port}", protocol.keyword(), side("--dport", "--sport")),
            }),
            stateful.then(|| "-m conntrack --ctstate ESTABLISHED,RELATED".to_owned()),
            Some("-j ACCEPT".to_owned()),
        ]
    };
    Some(words.iter().flatten().join(" "))
}
