//! The devices that lie between two neighbours.

use std::net::IpAddr;

use super::Case;
use crate::model::{Host, Link, Netns};

/// A device, with its node and namespace.
pub type Device<'a> = (&'a str, &'a Netns, &'a Link);

/// Both ends of a pod's veth, and the bridge.
pub fn of_pod<'a>(node: &'a str, host: &'a Host, pod: &'a Netns) -> Vec<Device<'a>> {
    let port = host.port_of(pod.id);
    let bridge = port.and_then(|port| host.netns.link(&port.bridge_port.as_ref()?.bridge));
    let addressed = pod.links.iter().find(|link| !link.addresses.is_empty());
    let own = addressed
        .or_else(|| pod.links.iter().find(|link| link.mac.is_some() && link.up))
        .map(|link| (node, pod, link));
    port.into_iter().chain(bridge).map(|link| (node, &host.netns, link)).chain(own).collect()
}

/// Those by which the one traced namespace that has this address answers ARP.
pub fn answering<'a>(case: &Case<'a>, address: IpAddr) -> Vec<Device<'a>> {
    match case.recording.owner(address) {
        Some(owner) if owner.is_pod() => of_pod(owner.name, owner.host, owner.netns),
        Some(owner) => {
            owner.netns.link_with(address).map(|link| (owner.name, owner.netns, link)).into_iter().collect()
        }
        None => Vec::new(),
    }
}
