//! The ARP and ND tables, and the tunnels' forwarding databases.

use std::net::IpAddr;

use anyhow::Result;
use netlink_packet_core::parse_ip;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::DeviceNames;
use crate::{
    agent::{
        links::mac,
        netlink::{Netlink, attribute},
    },
    model::{Neighbour, TunnelPeer},
};

pub fn read(names: &DeviceNames) -> Result<Vec<Neighbour>> {
    dump(AddressFamily::Unspec, names)
}

/// A bridge's own entries have no address, and so are left out.
pub fn tunnel_peers(names: &DeviceNames) -> Result<Vec<TunnelPeer>> {
    let peer = |entry: Neighbour| {
        Some(TunnelPeer { device: entry.device, mac: entry.mac?, destination: entry.address })
    };
    Ok(dump(AddressFamily::Bridge, names)?.into_iter().filter_map(peer).collect())
}

fn dump(family: AddressFamily, names: &DeviceNames) -> Result<Vec<Neighbour>> {
    let mut request = NeighbourMessage::default();
    request.header.family = family;
    let messages = Netlink::open(NETLINK_ROUTE)?.dump(Message::GetNeighbour(request))?;
    Ok(messages.iter().filter_map(|message| entry(message, names)).collect())
}

fn entry(message: &Message, names: &DeviceNames) -> Option<Neighbour> {
    let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = message else { return None };
    let address = match attribute!(attributes, NeighbourAttribute::Destination(address) => address)? {
        NeighbourAddress::Inet(address) => IpAddr::from(*address),
        NeighbourAddress::Inet6(address) => IpAddr::from(*address),
        NeighbourAddress::Other(bytes) => parse_ip(bytes).ok()?,
        _ => return None,
    };
    Some(Neighbour {
        address,
        device: names.get(&header.ifindex)?.clone(),
        mac: attribute!(attributes, NeighbourAttribute::LinkLayerAddress(bytes) => mac(bytes)),
        permanent: header.state == NeighbourState::Permanent,
    })
}
