//! The least that a firewall must let through for the clients that the user asked about.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{Case, clients, proposal::Opens, routing},
    dataplane::{Job, NodeView, PLANES},
    journey::{Journey, rules::NamedRule},
    model::{Aim, Leg, Protocol, RuleHit},
    ruleset::{Action, Terms},
    words::list,
};

/// The most address ranges in one opening.
const MAX_RANGES: usize = 32;
/// The most endpoints that are opened besides the one that was probed.
const MAX_OTHER_SERVERS: usize = 16;

type Port = (Protocol, u16);

/// Traffic from some clients to one server, or with `replies`, back.
#[derive(Clone)]
pub struct Opening {
    pub clients: Clients,
    /// `None` for any address of the node.
    pub server: Option<IpNet>,
    pub port: Option<Port>,
    pub replies: bool,
    pub opens: Opens,
}

/// How a rule tells the clients from all others.
#[derive(Clone, PartialEq, Eq)]
pub enum Clients {
    /// By the address in the packet.
    Ranges(Vec<IpNet>),
    /// By conntrack's original source, where the node has replaced that in the packet.
    OriginalSource(IpAddr),
    /// By conntrack's original destination: a NodePort, or with an address, a load balancer.
    Calling(Option<IpAddr>, u16),
    /// The server is itself a NodePort or a load balancer.
    Anyone,
}

/// Whether it is a tunnel's or a routing protocol's own traffic.
pub fn is_between_nodes(journey: &Journey) -> bool {
    journey.end().packet.tunnel.is_some()
        || (journey.probe.aim == Aim::Tunnel && journey.end().is_plain_request())
}

/// The error says, in sentences, why no rule can admit just the clients that were asked about.
pub fn of(case: &Case, journey: &Journey, rule: &NamedRule) -> Result<Vec<Opening>, String> {
    let openings = if is_between_nodes(journey) {
        vec![between_nodes(case, journey)?]
    } else if journey.end().packet.flow.protocol.has_ports() {
        DroppedCall::new(case, journey, rule).openings()?
    } else {
        // A rule for a protocol without ports could let in more than was dropped.
        Vec::new()
    };
    if openings.iter().any(|each| matches!(&each.clients, Clients::Ranges(all) if all.len() > MAX_RANGES)) {
        return Err(
            "No command is given, because the cluster's addresses are too scattered for one rule. Keep \
                    them in a set, and accept that."
                .to_owned(),
        );
    }
    Ok(openings)
}

/// Whoever can reach a tunnel's port can send packets into the pod network, so it is opened to the nodes alone.
fn between_nodes(case: &Case, journey: &Journey) -> Result<Opening, String> {
    let outer = journey.end().packet.outer();
    let (sender, port) = (outer.source.ip(), outer.destination.port());
    let nodes = clients::nodes(case, journey, sender);
    if !nodes.iter().any(|range| range.contains(&sender)) {
        return Err(format!("No command is given, because {sender} is not known as a node's address."));
    }
    let whom = if knows_every_node(case) { "the cluster's present nodes" } else { "the traced nodes alone" };
    Ok(Opening {
        clients: Clients::Ranges(nodes),
        server: None,
        port: Some((outer.protocol, port)),
        replies: false,
        opens: Opens::new(outer.protocol.with_port(port), whom),
    })
}

/// Without the API, only those with an agent are known.
fn knows_every_node(case: &Case) -> bool {
    !case.cluster().nodes.is_empty()
}

/// A request or a reply that a rule dropped.
struct DroppedCall<'d> {
    case: &'d Case<'d>,
    journey: &'d Journey<'d>,
    rule: &'d NamedRule<'d>,
    server: SocketAddr,
    is_reply: bool,
}

impl<'d> DroppedCall<'d> {
    fn new(case: &'d Case, journey: &'d Journey, rule: &'d NamedRule) -> Self {
        let packet = journey.end().packet;
        let is_reply = packet.leg == Leg::Reply;
        let server = if is_reply { packet.flow.source } else { packet.flow.destination };
        Self { case, journey, rule, server, is_reply }
    }

    fn openings(&self) -> Result<Vec<Opening>, String> {
        let groups = if self.journey.probe.source.requested {
            vec![self.named_client()?]
        } else if clients::stands_for_cluster(self.case, self.journey) {
            self.cluster_clients()?
        } else {
            Vec::new()
        };
        let mut openings = Vec::new();
        for ((server, port), (clients, whom)) in self.servers()?.into_iter().cartesian_product(groups) {
            let what = port.map_or_else(
                || format!("every port of {server}"),
                |(protocol, port)| format!("{} of {}", protocol.with_port(port), server.addr()),
            );
            for &replies in self.directions() {
                let opens = Opens::new(&what, &whom);
                openings.push(Opening {
                    clients: clients.clone(),
                    server: Some(server),
                    port,
                    replies,
                    opens,
                });
            }
        }
        Ok(openings)
    }

    fn named_client(&self) -> Result<(Clients, String), String> {
        let client = clients::single(self.case, self.journey)?;
        if client.address == clients::address_at(self.journey.end()) {
            Ok((Clients::Ranges(vec![client.address.into()]), client.name))
        } else if has_conntrack(self.rule) {
            Ok((Clients::OriginalSource(client.address), client.name))
        } else {
            Err(format!(
                "No command admits {} alone: the node masquerades it, and that table cannot ask conntrack who \
                 the client was.",
                client.name
            ))
        }
    }

    /// With no `--from`, the question is about nodes and pods, and about outside clients of the frontends that were probed.
    fn cluster_clients(&self) -> Result<Vec<(Clients, String)>, String> {
        if let Some(why) = self.sign_of_purpose() {
            return Err(format!(
                "No command is given, because {why}. Name a client with --from to get one that admits only it."
            ));
        }
        let journey = self.journey;
        let own = clients::address_at(journey.end());
        if journey.is_egress() && !self.is_reply {
            let range = self.case.range_around(journey.end().node, own);
            return Ok(vec![(Clients::Ranges(vec![range]), range.to_string())]);
        }
        let whom = if knows_every_node(self.case) {
            "the cluster's nodes and pods"
        } else {
            "the traced nodes and their pods alone"
        };
        let inside = (Clients::Ranges(clients::cluster(self.case, own)), whom.to_owned());
        let client_field = if self.is_reply { ["-d", "daddr"] } else { ["-s", "saddr"] };
        let spares_outsiders = self.rule.terms().is_some_and(|terms| terms.after(&client_field).is_some());
        if spares_outsiders || !journey.is_in_host_netns(journey.end()) {
            return Ok(vec![inside]);
        }
        if matches!(journey.probe.aim, Aim::NodePort(_) | Aim::External) && journey.probe.to == self.server {
            return Ok(vec![(Clients::Anyone, "any client".to_owned())]);
        }
        Ok([inside].into_iter().chain(self.outside_clients()).collect())
    }

    /// Other nodes masquerade the outside clients that they pass on, so only those that enter here need a rule.
    fn outside_clients(&self) -> Vec<(Clients, String)> {
        let is_endpoint = self.endpoints().contains(&self.server);
        if !is_endpoint || !has_conntrack(self.rule) {
            return Vec::new();
        }
        let probes = self.case.journeys.iter().map(|each| each.probe);
        let alike = probes.filter(|probe| {
            probe.service_port == self.journey.probe.service_port
                && probe.to.is_ipv6() == self.server.is_ipv6()
        });
        let groups = alike.filter_map(|probe| match probe.aim {
            Aim::NodePort(_) => {
                let port = probe.to.port();
                Some((Clients::Calling(None, port), format!("any client of NodePort {port}")))
            }
            Aim::External => Some((
                Clients::Calling(Some(probe.to.ip()), probe.to.port()),
                format!("any client of {}", probe.to),
            )),
            _ => None,
        });
        groups.unique_by(|(_, whom)| whom.clone()).collect()
    }

    /// Why the rule looks meant to keep some of the cluster out, as a clause.
    fn sign_of_purpose(&self) -> Option<String> {
        let terms = self.rule.terms();
        if terms.as_ref().is_some_and(|terms| !terms.comment.is_empty()) {
            return Some("the rule has a comment, so someone wrote it on purpose".to_owned());
        }
        let has_exception = terms
            .is_some_and(|terms| terms.excluded_source().is_some() || terms.after(&["saddr"]) == Some("!="));
        let rules =
            self.rule.listing.into_iter().flat_map(|listing| &listing.chains).flat_map(|chain| &chain.rules);
        if has_exception
            || rules.map(|rule| Terms::of(&rule.text)).any(|terms| self.admits_chosen_clients(&terms))
        {
            return Some(
                "the rules admit only chosen clients to this server, which looks deliberate".to_owned(),
            );
        }
        let engines = self.later_policy_engines();
        (!engines.is_empty()).then(|| {
            format!("a rule that accepts there would skip the policies that {} enforces", list(engines))
        })
    }

    /// Whether a rule accepts certain sources for this very server.
    fn admits_chosen_clients(&self, terms: &Terms) -> bool {
        let destination = terms.after(&["-d", "daddr"]).and_then(|word| {
            word.parse::<IpNet>().ok().or_else(|| word.parse::<IpAddr>().ok().map(IpNet::from))
        });
        let is_for_server = if terms.destination_port().is_some() {
            terms.destination_ports().contains(&(self.server.port(), self.server.port()))
                && destination.is_none_or(|range| range.contains(&self.server.ip()))
        } else {
            destination == Some(self.server.ip().into())
        };
        let names_sources = terms.after(&["-s", "saddr", "--match-set", "--src-range"]).is_some();
        is_for_server && names_sources && terms.action() == Some(Action::Accept)
    }

    /// The policy engines whose chains the packet would have met after the rule.
    fn later_policy_engines(&self) -> Vec<&'static str> {
        let Some(((number, _), chain)) = self.rule.rule().zip(self.rule.chain()) else { return Vec::new() };
        let node = NodeView::at_end_of(self.journey);
        let later = chain.rules.iter().skip(number).map(|rule| Terms::of(&rule.text));
        let targets = later.flat_map(|terms| terms.jumps().map(str::to_owned).collect_vec());
        let engines = targets.filter_map(|chain| {
            let hit = RuleHit { chain, ..self.rule.hit.clone() };
            PLANES.iter().find(|plane| plane.owns(&hit)).filter(|plane| plane.does(&node, Job::Policies))
        });
        engines.map(|plane| plane.name()).collect()
    }

    /// Whether the rule names no address, and so drops more than this probe.
    fn is_general(&self) -> bool {
        self.rule.terms().is_none_or(|terms| terms.ranges().next().is_none())
    }

    fn endpoints(&self) -> Vec<SocketAddr> {
        let serving = self.case.port(self.journey).into_iter().flat_map(|(_, port)| port.serving());
        serving
            .map(|endpoint| endpoint.address)
            .filter(|each| each.is_ipv6() == self.server.is_ipv6())
            .collect()
    }

    /// Each with its port.
    fn servers(&self) -> Result<Vec<(IpNet, Option<Port>)>, String> {
        let is_forwarded = self.journey.ended_in_transit();
        // Such a probe asks whether two nodes' pods reach each other at all, and its own port means nothing.
        if self.journey.probe.aim == Aim::Pair {
            let names_port = self.rule.terms().is_some_and(|terms| terms.destination_port().is_some());
            if is_forwarded && self.is_general() && !names_port {
                return Ok(vec![(routing::block_of(self.case, self.server.ip()), None)]);
            }
            return Err(
                "No command is given for traffic between nodes' pods in general. Trace a Service to get \
                        one for its port."
                    .to_owned(),
            );
        }
        // The Service's other endpoints would meet the same rule, though this probe went to one.
        let meets_all = is_forwarded && self.is_general() && self.journey.destination() == self.server;
        let others = self.endpoints().into_iter().filter(|_| meets_all).take(MAX_OTHER_SERVERS);
        let protocol = self.journey.end().packet.flow.protocol;
        let servers = [self.server].into_iter().chain(others).unique();
        Ok(servers.map(|server| (server.ip().into(), Some((protocol, server.port())))).collect())
    }

    /// For each rule that is needed, whether it is for replies.
    fn directions(&self) -> &'static [bool] {
        if self.is_reply && self.rule.terms().is_some_and(|terms| terms.names_established()) {
            // The client's own later packets are in that state too.
            &[false, true]
        } else if self.is_reply {
            &[true]
        } else if self.journey.ended_in_transit() && self.matches_replies() && !self.accepts_replies() {
            &[false, true]
        } else {
            &[false]
        }
    }

    /// Whether the rule's addresses fit a reply too. Among the cluster's clients is the server itself.
    fn matches_replies(&self) -> bool {
        let server = self.server.ip();
        let client = if self.journey.probe.source.requested {
            clients::address_at(self.journey.end())
        } else {
            server
        };
        let holds_both = |range: IpNet| range.contains(&server) && range.contains(&client);
        self.rule.terms().is_none_or(|terms| terms.ranges().all(holds_both))
    }

    /// Whether the rule spares replies: it names the server's port, or an earlier one accepts all of them.
    fn accepts_replies(&self) -> bool {
        if self.rule.terms().is_some_and(|terms| terms.destination_port().is_some()) {
            return true;
        }
        let earlier = self.rule.rule().map_or(usize::MAX, |(number, _)| number - 1);
        let mut rules = self.rule.chain().into_iter().flat_map(|chain| &chain.rules).take(earlier);
        rules.any(|rule| ACCEPTS_ALL_REPLIES.contains(&rule.text.as_str()))
    }
}

/// As iptables and nft print that rule.
const ACCEPTS_ALL_REPLIES: [&str; 3] = [
    "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
    "-m state --state RELATED,ESTABLISHED -j ACCEPT",
    "ct state established,related accept",
];

/// The raw table runs before conntrack, and so do those of bridges and devices.
pub fn has_conntrack(rule: &NamedRule) -> bool {
    let table = &rule.hit.table;
    table.name != "raw" && ["ip", "ip6", "inet"].contains(&table.family.as_str())
}
