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
use nettrace_core::model::{Neighbour, NeighbourTable, StaticPort, TunnelPeer};

use super::DeviceNames;
use crate::agent::{
    links::mac,
    netlink::{Netlink, attribute},
};

pub fn read(names: &DeviceNames) -> Result<Vec<Neighbour>> {
    Ok(dump(AddressFamily::Unspec)?.iter().filter_map(|message| entry(message, names)).collect())
}

/// The forwarding entries of the tunnels, and those of the bridges that were not learnt.
pub fn forwarding_entries(names: &DeviceNames) -> Result<(Vec<TunnelPeer>, Vec<StaticPort>)> {
    let messages = dump(AddressFamily::Bridge)?;
    let peers = messages.iter().filter_map(|message| tunnel_peer(message, names));
    let ports = messages.iter().filter_map(|message| static_port(message, names));
    Ok((peers.collect(), ports.collect()))
}

fn tunnel_peer(message: &NeighbourMessage, names: &DeviceNames) -> Option<TunnelPeer> {
    let Neighbour { device, mac, address, .. } = entry(message, names)?;
    let attributes = &message.attributes;
    Some(TunnelPeer {
        device,
        mac: mac?,
        destination: address,
        vni: attribute!(attributes, NeighbourAttribute::Vni(vni) => *vni),
        port: attribute!(attributes, NeighbourAttribute::Port(port) => *port),
        via: attribute!(attributes, NeighbourAttribute::IfIndex(index) => index)
            .and_then(|index| names.get(index))
            .cloned(),
    })
}

fn static_port(
    NeighbourMessage { header, attributes, .. }: &NeighbourMessage,
    names: &DeviceNames,
) -> Option<StaticPort> {
    attribute!(attributes, NeighbourAttribute::Controller(_) => ())
        .filter(|()| header.state == NeighbourState::Noarp)?;
    Some(StaticPort {
        mac: attribute!(attributes, NeighbourAttribute::LinkLayerAddress(bytes) => mac(bytes))?,
        port: names.get(&header.ifindex)?.clone(),
    })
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

fn dump(family: AddressFamily) -> Result<Vec<NeighbourMessage>> {
    let mut request = NeighbourMessage::default();
    request.header.family = family;
    let of_neighbour = |message| if let Message::NewNeighbour(entry) = message { Some(entry) } else { None };
    Ok(Netlink::open(NETLINK_ROUTE)?.dump_some(Message::GetNeighbour(request), of_neighbour)?)
}

fn entry(
    NeighbourMessage { header, attributes, .. }: &NeighbourMessage,
    names: &DeviceNames,
) -> Option<Neighbour> {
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
