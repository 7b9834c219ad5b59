//! Every probe got through, and something shows that the user's own client or server may be another than theirs.

use std::net::IpAddr;

use super::GapKind;
use crate::{
    case::Case,
    dataplane,
    model::{Fact, Link, Source, SourceKind},
    path::reads,
};

pub fn of<'a>(case: &'a Case<'a>) -> impl Iterator<Item = GapKind<'a>> {
    let nested = case.setup.sources.iter().find_map(|source| nested_network(case, source));
    [shadowed_server(case), misplaced_node(case), nested].into_iter().flatten()
}

fn shadowed_server<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    case.journeys.iter().find_map(|journey| {
        let hop = journey.translated_from_node()?;
        let mut listeners = case.recording.listeners(hop.node, hop.netns)?.iter();
        let process =
            listeners.find(|each| each.takes(journey.probe.protocol, journey.probe.to))?.process.as_ref()?;
        let is_server = !dataplane::only_reserves_ports(&process.name);
        is_server.then_some(GapKind::ShadowedServer(journey, process))
    })
}

/// Unless it is told otherwise, the API server calls a kubelet by its node's name.
fn misplaced_node<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    case.journeys.iter().find_map(|journey| {
        let caller = journey.probe.source.host.as_str();
        let (node, query) = reads::node_name_lookup(journey)?;
        let Fact::Resolver(resolver) = case.recording.fact(caller, &query)? else { return None };
        let own = case.cluster().node(node)?;
        let is_foreign = |address: &IpAddr| {
            !address.is_loopback()
                && !own.addresses.contains(address)
                && !own.other_addresses.contains(address)
                && case.node_of(*address) != Some(node)
        };
        let &(_, address) = resolver.hosts.first()?;
        resolver.hosts.iter().all(|(_, each)| is_foreign(each)).then_some(GapKind::MisplacedNode {
            caller,
            node,
            address,
        })
    })
}

fn nested_network<'a>(case: &Case<'a>, source: &Source) -> Option<GapKind<'a>> {
    let host =
        case.recording.host(&source.host).filter(|_| source.requested && source.kind == SourceKind::Pod)?;
    let links = &host.netns(source.netns)?.links;
    let outer = links
        .iter()
        .find(|link| link.addresses.iter().any(|own| case.cluster().pod_with(own.addr()).is_some()))?;
    let has_ports = |bridge: &Link| {
        links.iter().filter_map(|link| link.bridge_port.as_ref()).any(|port| port.bridge == bridge.name)
    };
    let inner = links.iter().find(|link| link.carrier && link.mtu > outer.mtu && has_ports(link))?;
    Some(GapKind::NestedNetwork { inner, outer })
}
