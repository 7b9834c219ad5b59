//! The ARP and ND tables, and the tunnels' forwarding databases.

use std::net::IpAddr;

use anyhow::Result;
use netlink_packet_core::parse_ip;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
    neighbour_table::{NeighbourTableAttribute as TableAttribute, NeighbourTableMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{Neighbour, NeighbourTable, TunnelPeer};

use super::DeviceNames;
use crate::agent::{
    links::mac,
    netlink::{Netlink, attribute},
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

/// Over netlink, since only the first namespace has the limits in `/proc/sys`.
pub fn tables() -> Result<Vec<NeighbourTable>> {
    let messages =
        Netlink::open(NETLINK_ROUTE)?.dump(Message::GetNeighbourTable(NeighbourTableMessage::default()))?;
    let table = |message: &Message| {
        let Message::NewNeighbourTable(NeighbourTableMessage { header, attributes, .. }) = message else {
            return None;
        };
        Some(NeighbourTable {
            ipv6: header.family == AddressFamily::Inet6,
            entries: attribute!(attributes, TableAttribute::Config(config) => config.entries)?,
            limit: attribute!(attributes, TableAttribute::Threshold3(limit) => *limit)?,
            overflows: attribute!(attributes, TableAttribute::Stats(stats) => stats.table_fulls)?,
        })
    };
    Ok(messages.iter().filter_map(table).collect())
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
