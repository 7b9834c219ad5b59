//! The routes that a node ought to have to the pods, worked out from where the pods are and from how the other nodes
//! reach them.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{
        Case,
        routing::{as_other_nodes_do, device_to_pod, main_routes, pod_network_node},
    },
    model::{Host, Link, LinkRole, MAIN_TABLE, Route, RouteKind},
};

/// `None` if the address is not in the pod network, or no node shows how it is reached.
pub fn to_pod(case: &Case, node: &str, to: IpAddr) -> Option<Route> {
    let (host, owner) = (case.recording.host(node)?, pod_network_node(case, to)?);
    if owner == node {
        let device = device_to_pod(host, to)?;
        let subnet = device.addresses.iter().find(|own| own.contains(&to)).map(IpNet::trunc);
        return Some(unicast(subnet.unwrap_or(to.into()), None, device, false));
    }
    let (prefix, gateway, model) =
        as_other_nodes_do(case, node, owner, to).or_else(|| as_for_other_nodes(case, owner, to))?;
    let tunnel = model
        .device
        .as_ref()
        .and_then(|name| host.netns.link(name))
        .filter(|link| link.role == LinkRole::Tunnel);
    Some(unicast(prefix, Some(gateway), tunnel.or_else(|| on_link(host, gateway))?, model.onlink))
}

fn unicast(prefix: IpNet, gateway: Option<IpAddr>, device: &Link, onlink: bool) -> Route {
    Route {
        table: MAIN_TABLE,
        prefix,
        kind: RouteKind::Unicast,
        gateway,
        device: Some(device.name.clone()),
        next_hops: Vec::new(),
        metric: 0,
        onlink,
        mtu: None,
    }
}

fn on_link(host: &Host, address: IpAddr) -> Option<&Link> {
    host.netns
        .links
        .iter()
        .find(|link| link.addresses.iter().any(|own| own.contains(&address) && own.addr() != address))
}

/// By analogy with a route to another node's pod range, whose gateway is that node's address or the
/// first address of the range.
fn as_for_other_nodes<'a>(case: &'a Case<'a>, owner: &str, to: IpAddr) -> Option<(IpNet, IpAddr, &'a Route)> {
    let owner = case.cluster().node(owner)?;
    let range = *owner.pod_ranges.iter().find(|range| range.contains(&to))?;
    main_routes(case).filter(|(_, route)| route.prefix.addr().is_ipv6() == to.is_ipv6()).find_map(
        |(_, route)| {
            let other = case.cluster().nodes.iter().find(|other| other.pod_ranges.contains(&route.prefix))?;
            let gateway = match route.gateway? {
                gateway if gateway == route.prefix.network() => range.network(),
                gateway if other.addresses.contains(&gateway) => {
                    *owner.addresses.iter().find(|own| own.is_ipv6() == to.is_ipv6())?
                }
                _ => return None,
            };
            Some((range, gateway, route))
        },
    )
}

/// Another node's default route, if its gateway is within this one's reach too.
pub fn default_route(case: &Case, node: &str, ipv6: bool) -> Option<Route> {
    let host = case.recording.host(node)?;
    let mut defaults =
        main_routes(case).filter(|(_, route)| route.is_default() && route.prefix.addr().is_ipv6() == ipv6);
    defaults.find_map(|(_, route)| {
        Some(unicast(route.prefix, route.gateway, on_link(host, route.gateway?)?, false))
    })
}

/// The route by which all other nodes reach an address, if its gateway is on one of this node's links too.
pub fn of_other_nodes<'a>(case: &Case<'a>, node: &str, to: IpAddr) -> Option<&'a Route> {
    let others = case.recording.known_hosts().filter(|&(name, _)| name != node && case.is_node(name));
    let routes = others
        .filter_map(|(name, _)| case.recording.host_network(name)?.lookup(None, to).usable())
        .collect_vec();
    let usual = *routes.first()?;
    let device = on_link(case.recording.host(node)?, usual.gateway?)?;
    let are_agreed = routes.len() > 1 && routes.iter().all(|route| route.has_next_hop_of(usual));
    (are_agreed && usual.device.as_ref() == Some(&device.name)).then_some(usual)
}

/// Every route to a pod that a node ought to have and has not.
pub fn missing(case: &Case, node: &str) -> Vec<Route> {
    let Some(network) = case.recording.host_network(node) else { return Vec::new() };
    let addresses = case
        .recording
        .known_hosts()
        .flat_map(|(_, host)| host.namespaces())
        .flat_map(crate::model::Netns::addresses);
    let expected =
        addresses.filter_map(|address| to_pod(case, node, address.addr())).unique_by(|route| route.prefix);
    let is_there = |route: &Route| {
        network.routes.iter().any(|own| own.prefix == route.prefix && own.kind == RouteKind::Unicast)
    };
    expected.filter(|route| !is_there(route)).collect()
}

/// The tunnel device by which other nodes reach this address, if this node has none of that name.
pub fn missing_tunnel<'a>(case: &'a Case<'a>, node: &str, to: IpAddr) -> Option<&'a str> {
    let (host, owner) = (case.recording.host(node)?, pod_network_node(case, to)?);
    let (.., model) =
        as_other_nodes_do(case, node, owner, to).or_else(|| as_for_other_nodes(case, owner, to))?;
    let device = model.device.as_deref().filter(|device| host.netns.link(device).is_none())?;
    let mut alike = case.recording.known_hosts().filter_map(|(_, host)| host.netns.link(device));
    alike.any(|link| link.role == LinkRole::Tunnel).then_some(device)
}
