//! Holds a packet's translation against the Service: whether it should have had a backend, and which.

pub mod diverted;
pub mod local_policy;
pub mod missing;
pub mod shares;
pub mod stale;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use self::{
    diverted::{Author, Diversion},
    local_policy::NoLocalPod,
    missing::Untranslated,
    stale::{Stale, StaleEntry},
};
use super::{
    Blame, Cause, Divergence,
    destination::{DestinationFault, endpoints},
    suspects::{self, Suspect},
};
use crate::{
    case::{Case, pod_ranges, routing::pod_network_node},
    dataplane::{Meaning, NodeView},
    journey::{Ending, Hop, HopKind, Journey, Origin, Translation, rules},
    model::{Aim, Leg, Pod, Service, TrafficPolicy},
    ruleset::Rewrite,
};

pub enum TranslationFault<'a> {
    /// Something that is not the Service proxy has given it other addresses.
    Diverted(Diversion<'a>),
    /// Conntrack at this hop did not match the reply to its request.
    UntrackedReply(&'a Hop<'a>, Vec<Suspect<'a>>),
    /// A UDP server has answered from this address, and not from the one that was called.
    OtherReplySource {
        node: &'a str,
        from: SocketAddr,
    },
    NoLocalPod(NoLocalPod<'a>),
    /// The Service's `loadBalancerSourceRanges` leave this client out.
    OutsideSourceRanges {
        service: &'a Service,
        client: IpAddr,
    },
    /// The Service proxy has turned away a port that no Service has.
    NoSuchPort,
    /// This node serves the NodePort, though not on the loopback address that was called.
    LoopbackNodePort(&'a str),
    StaleConntrack(StaleEntry<'a>),
    StaleRules(Stale<'a>),
    /// A rule that an earlier pod left behind takes this pod's hostPort.
    StaleHostPort {
        hop: &'a Hop<'a>,
        pod: &'a Pod,
    },
    Untranslated(Untranslated<'a>),
    /// Real packets for a pod that is no endpoint, though nothing keeps sending them there.
    FormerEndpoint(&'a Service),
    WrongPodRange(WrongRange<'a>),
    /// It was translated at this hop and not masqueraded, so its reply need not come back that way.
    Unmasqueraded(&'a Hop<'a>, Vec<Suspect<'a>>),
}

/// What the API asks for comes first, then the node's tables, then what the translation led to.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    if let Some(diversion) = diverted::check(case, journey) {
        return Some(Divergence::Translation(TranslationFault::Diverted(diversion)));
    }
    if let Some(empty) = endpoints::empty_for(case, journey) {
        return Some(Divergence::Destination(DestinationFault::NoEndpoints(empty)));
    }
    diverted::reply_source(case, journey)
        .or_else(|| refused_as_asked(case, journey))
        .or_else(|| check_rules(case, journey))
        .or_else(|| diverted::stale_host_port(case, journey))
        .or_else(|| former_endpoint(case, journey).map(TranslationFault::FormerEndpoint))
        .or_else(|| wrong_pod_range(case, journey).map(TranslationFault::WrongPodRange))
        .or_else(|| {
            unmasqueraded(case, journey).map(|hop| {
                TranslationFault::Unmasqueraded(hop, suspects::rewriting(case, hop, Rewrite::Mark))
            })
        })
        .or_else(|| diverted::reply_left_translated(case, journey))
        .map(Divergence::Translation)
}

/// In the kernel's order: a conntrack entry decides before any rule does.
pub fn check_rules<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    stale::conntrack_entry(case, journey)
        .map(TranslationFault::StaleConntrack)
        .or_else(|| stale::backend(case, journey).map(TranslationFault::StaleRules))
        .or_else(|| missing::check(case, journey).map(TranslationFault::Untranslated))
}

/// For a reply that a firewall called invalid, where its request had passed. Every route on its way is in question first.
pub fn check_invalid_reply<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let hop = journey.reply_called_invalid()?;
    // Conntrack knew it when it first came by. The fault is wherever it was sent back.
    if journey.leg(Leg::Reply).any(|each| each.is_beside(hop) && journey.is_departure(each))
        && journey.leg(Leg::Reply).any(|each| each.node != hop.node)
    {
        return Some(Divergence::Undecided);
    }
    let exemptions = suspects::rewriting(case, hop, Rewrite::Tracking);
    Some(Divergence::Translation(TranslationFault::UntrackedReply(hop, exemptions)))
}

/// For a probe that was answered: another pod or host may have answered in the destination's place.
pub fn check_answered<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    let is_answered = journey.outcome.is_success() && !journey.is_padded();
    let diversion = is_answered.then(|| diverted::check(case, journey))??;
    let is_proven = matches!(diversion.author, Author::Rule(_));
    (is_proven && (journey.odd_rewrite().is_some() || diversion.claimant.is_some()))
        .then_some(TranslationFault::Diverted(diversion))
}

/// The Service proxy has done what the API asks of it, and that is to serve no such call.
fn refused_as_asked<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    if let Aim::NodePort(node) = &journey.probe.aim
        && journey.probe.to.ip().is_loopback()
        && journey.dnat().is_none()
        && case.frontends(node, journey).is_some_and(|all| all.iter().any(|each| !each.backends.is_empty()))
    {
        return Some(TranslationFault::LoopbackNodePort(node));
    }
    if let Some(no_pod) = local_policy::check(case, journey) {
        return Some(TranslationFault::NoLocalPod(no_pod));
    }
    if journey.ending() != Ending::Netfilter {
        return None;
    }
    let node = NodeView::at_end_of(journey);
    let meanings = node.meanings(journey);
    if journey.probe.aim == Aim::Address && meanings.contains(&Meaning::NoSuchPort) && node.rule.is_some() {
        return Some(TranslationFault::NoSuchPort);
    }
    let service = case.service()?;
    let client = journey.end().packet.flow.source.ip();
    if meanings.contains(&Meaning::NodeOutsideSourceRanges) {
        let registered = case.cluster().node(node.name).and_then(|node| node.addresses.first().copied());
        return Some(TranslationFault::OutsideSourceRanges { service, client: registered.unwrap_or(client) });
    }
    let ranges =
        service.source_ranges.iter().filter(|range| range.addr().is_ipv6() == client.is_ipv6()).collect_vec();
    let is_unlisted = !ranges.is_empty() && !ranges.iter().any(|range| range.contains(&client));
    (is_unlisted && service.balancer_ips.contains(&journey.destination().ip()))
        .then_some(TranslationFault::OutsideSourceRanges { service, client })
}

/// They were under way when the pod went, or were sent to it directly.
fn former_endpoint<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<&'a Service> {
    let (service, port) = case.port(journey).filter(|_| journey.origin() != Origin::Sent)?;
    let is_translated = journey.dnat().is_some() || !journey.probe.aim.is_frontend();
    let is_former =
        journey.end().packet.leg == Leg::Request && is_translated && !port.may_use(journey.destination());
    (is_former && !service.from_rules).then_some(service)
}

/// The Service proxy tells pods from other clients by a range, and masquerades the others. With the wrong range it
/// masquerades the wrong ones, and a reply has no way back.
pub struct WrongRange<'a> {
    pub node: &'a str,
    pub configured: IpNet,
    pub client: IpAddr,
    pub is_pod: bool,
}

fn wrong_pod_range<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<WrongRange<'a>> {
    let hop = journey
        .dnat()
        .filter(|_| journey.probe.aim == Aim::ClusterIp)
        .or_else(|| translated_unseen(journey))?;
    let backend = journey.destination();
    let range = pod_ranges::range_missing(case, hop.node, backend.ip())?;
    let client = hop.packet.flow.source.ip();
    let is_pod = pod_network_node(case, client).is_some();
    let is_masqueraded =
        journey.leg(Leg::Request).any(|each| matches!(each.kind, HopKind::Translate(Translation::Snat, _)));
    let is_misclassified = is_pod == is_masqueraded && is_pod != range.contains(&client);

    // The same client reaches the same pod directly, and the request got as far as the pod's node.
    let works_directly = case.journeys.iter().any(|each| {
        each.probe.source == journey.probe.source
            && each.probe.to == backend
            && !each.is_padded()
            && each.outcome.is_success()
    });
    let far = journey.last_of_request();
    let got_there = Some(far.node) == case.node_of(backend.ip()) && far.node != hop.node;
    let has_shared_source = case.recording.owners(far.packet.flow.source.ip()).count() > 1;
    // A real packet has no direct probe beside it, and an address that the far node has too says enough.
    let lacks_way_back = if journey.origin() == Origin::Sent {
        works_directly && (journey.end().packet.leg == Leg::Reply || has_shared_source)
    } else {
        has_shared_source
    };
    (is_misclassified && got_there && lacks_way_back).then_some(WrongRange {
        node: hop.node,
        configured: range,
        client,
        is_pod,
    })
}

/// A watch first sees a node's own packet after its translation. It then has the source that was chosen for the way
/// to the ClusterIP, and leaves by another device.
fn translated_unseen<'a>(journey: &'a Journey<'a>) -> Option<&'a Hop<'a>> {
    let first = &journey.hops[0];
    let is_nodes_own = journey.origin() != Origin::Sent
        && first.kind == HopKind::Transmit
        && journey.is_in_host_netns(first);
    let own = journey.recording.host(first.node)?.netns.link_with(first.packet.flow.source.ip())?;
    (is_nodes_own && first.device != Some(&own.name)).then_some(first)
}

/// A rule that sends a pod's call back to that pod has it masqueraded too. Under the `Cluster` policy, so does one that
/// sends an outside call to another node's pod.
pub fn unmasqueraded<'j, 'a>(case: &Case<'a>, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let service = case.service()?;
    let hop = journey.dnat().filter(|hop| journey.virtual_server(hop).is_none())?;
    let client = hop.packet.flow.source.ip();
    let far = journey.last_of_request();
    let is_from_outside = matches!(journey.probe.aim, Aim::NodePort(_) | Aim::External)
        && service.external_policy == TrafficPolicy::Cluster
        && ![journey.probe.source.host.as_str(), far.node].contains(&hop.node);
    let reply_passed_by =
        journey.end().packet.leg == Leg::Reply && !journey.leg(Leg::Reply).any(|each| each.node == hop.node);
    let came_back_to_client = case.recording.owner(client).is_some_and(|owner| owner.is(far.node, far.netns));
    let needs_masquerade = if is_from_outside {
        reply_passed_by || came_back_to_client
    } else {
        came_back_to_client && journey.destination().ip() == client && !journey.is_in_host_netns(far)
    };
    let kept_its_source = far.packet.flow.source.ip() == client;
    (needs_masquerade && kept_its_source && rules::printed(journey, hop).is_some()).then_some(hop)
}

impl<'a> TranslationFault<'a> {
    pub fn blame(&self, journey: &Journey) -> Blame<'a> {
        match self {
            Self::Diverted(Diversion { hop, author: Author::Rule(rule), .. }) => {
                Blame::on(hop.node, Cause::Misrouted).key(rule.identity())
            }
            Self::Diverted(Diversion { hop, .. }) => {
                Blame::on(hop.node, Cause::Misrouted).key("rewritten").located()
            }
            Self::UntrackedReply(hop, _) => {
                Blame::on(hop.node, Cause::KernelDrop).key("untracked reply").located()
            }
            Self::OtherReplySource { node, .. } => {
                let server = journey.destination();
                Blame::on(node, Cause::WrongReplySource).key(server).of_server(server)
            }
            Self::NoLocalPod(no_pod) => no_pod.blame(),
            Self::OutsideSourceRanges { service, .. } => {
                let is_asked_about = journey.probe.source.requested;
                let blame = if is_asked_about {
                    Blame::elsewhere(Cause::Firewall)
                } else {
                    Blame::intended(Cause::Firewall)
                };
                blame.key((service.full_name(), &service.source_ranges))
            }
            Self::NoSuchPort => Blame::elsewhere(Cause::NotListening).key((
                "no Service",
                journey.probe.protocol,
                journey.probe.to,
            )),
            Self::LoopbackNodePort(node) => Blame::on(node, Cause::NotListening).key("loopback"),
            Self::StaleConntrack(StaleEntry { service, node, entry, .. }) => {
                Blame::on(node, Cause::StaleConntrack).key((service.full_name(), entry.backend))
            }
            Self::StaleRules(stale) => stale.blame(),
            Self::StaleHostPort { hop, .. } => {
                Blame::on(hop.node, Cause::StaleServiceRules).key(("host port", hop.packet.flow.destination))
            }
            Self::Untranslated(Untranslated {
                service,
                node,
                reason: missing::Reason::PerhapsExempt(_),
                ..
            }) => Blame::on(node, Cause::MissingServiceRules).key(service.full_name()).located(),
            Self::Untranslated(Untranslated { service, node, .. }) => {
                Blame::on(node, Cause::MissingServiceRules).key(service.full_name())
            }
            Self::FormerEndpoint(service) => {
                Blame::intended(Cause::StaleConntrack).key((service.full_name(), journey.destination()))
            }
            Self::WrongPodRange(wrong) => Blame::on(wrong.node, Cause::CidrMismatch).key(wrong.configured),
            Self::Unmasqueraded(hop, _) => Blame::on(hop.node, Cause::NoMasquerade).key("Service").located(),
        }
    }
}
