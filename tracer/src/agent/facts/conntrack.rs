//! The connection tracking table's entries and failures.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use netlink_packet_core::{DefaultNla, NLA_F_NESTED, Nla as _, parse_u32_be};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    conntrack::{
        ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Status, Tuple,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::model::{Flow, TrackedFlow};

use crate::agent::netlink::{Netlink, attribute};

const MAX_FLOWS: usize = 1000;

fn request(message: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, 0), message)
}

pub fn udp_flows(of: &[SocketAddr], current: &[SocketAddr]) -> Result<Vec<TrackedFlow>> {
    let wanted = |message: NetfilterMessage| {
        udp_flow(message).filter(|flow| {
            (of.contains(&flow.frontend) || of.contains(&flow.backend)) && !current.contains(&flow.backend)
        })
    };
    let flows =
        Netlink::open(NETLINK_NETFILTER)?.dump_some(request(ConntrackMessage::Get(Vec::new())), wanted);
    Ok(flows.context("cannot read the conntrack table")?.into_iter().take(MAX_FLOWS).collect())
}

/// The kernel leaves TCP's entries out.
pub fn for_each_udp_flow(mut take: impl FnMut(TrackedFlow)) {
    const CTA_FILTER: u16 = 0x19 | NLA_F_NESTED;
    const ORIGINAL_FLAGS: u16 = 1;
    const BY_PROTOCOL: u32 = 1 << 3;
    let flags = [8_u16.to_ne_bytes(), ORIGINAL_FLAGS.to_ne_bytes()]
        .concat()
        .into_iter()
        .chain(BY_PROTOCOL.to_ne_bytes());
    let filter = vec![
        Attribute::CtaTupleOrig(vec![Tuple::Proto(vec![ProtoTuple::Protocol(Protocol::Udp)])]),
        Attribute::Other(DefaultNla::new(CTA_FILTER, flags.collect())),
    ];
    // Asking would load the module.
    for family in [Family::IPv4, Family::IPv6].into_iter().filter(|_| is_in_use()) {
        let question =
            NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), ConntrackMessage::Get(filter.clone()));
        let each = |message: NetfilterMessage| udp_flow(message).map(&mut take).and(None::<()>);
        if let Err(error) =
            Netlink::open(NETLINK_NETFILTER).and_then(|netlink| netlink.dump_some(question, each))
        {
            log::debug!("cannot read the UDP flows: {error}");
        }
    }
}

/// The client and the translated server of each TCP handshake that has had no reply.
pub fn for_each_unreplied(mut take: impl FnMut(SocketAddr, SocketAddr)) -> Result<()> {
    const CTA_STATUS_MASK: u16 = 26;
    // Asking would load the module.
    anyhow::ensure!(is_in_use(), "conntrack is not in use");
    // Before Linux 5.15 it is ignored, and all entries come.
    let filter = vec![
        Attribute::CtaStatus(Status::empty()),
        Attribute::Other(DefaultNla::new(CTA_STATUS_MASK, Status::SeenReply.bits().to_be_bytes().to_vec())),
    ];
    let each = |message: NetfilterMessage| -> Option<()> {
        let entry = entry(message)?;
        attribute!(entry, Attribute::CtaStatus(status) => status)
            .filter(|status| !status.contains(Status::SeenReply))?;
        let reply = attribute!(entry, Attribute::CtaTupleReply(tuple) => tuple)?;
        attribute!(attribute!(reply, Tuple::Proto(ports) => ports)?, ProtoTuple::Protocol(Protocol::Tcp) => ())?;
        let (server, client) = ends(reply)?;
        take(client, server);
        None
    };
    Netlink::open(NETLINK_NETFILTER)?.dump_some(request(ConntrackMessage::Get(filter)), each)?;
    Ok(())
}

fn entry(message: NetfilterMessage) -> Option<Vec<Attribute>> {
    match message.inner {
        NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) => Some(entry),
        _ => None,
    }
}

fn udp_flow(message: NetfilterMessage) -> Option<TrackedFlow> {
    let entry = entry(message)?;
    let (client, frontend) = udp_ends(attribute!(entry, Attribute::CtaTupleOrig(tuple) => tuple)?)?;
    let (backend, seen_as) = udp_ends(attribute!(entry, Attribute::CtaTupleReply(tuple) => tuple)?)?;
    Some(TrackedFlow { client, frontend, backend, seen_as })
}

/// A TCP flow's packets as they are after translation. Its entry outlives a reset by ten seconds.
pub fn translated(Flow { protocol, source, destination }: Flow) -> Result<Flow> {
    // Asking would load the module.
    anyhow::ensure!(is_in_use(), "conntrack is not in use");
    let tuple = vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(source.ip()), IPTuple::DestinationAddress(destination.ip())]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(Protocol::Tcp),
            ProtoTuple::SourcePort(source.port()),
            ProtoTuple::DestinationPort(destination.port()),
        ]),
    ];
    let header = NetfilterHeader::new(if source.is_ipv6() { Family::IPv6 } else { Family::IPv4 }, 0, 0);
    let question = NetfilterMessage::new(header, ConntrackMessage::Get(vec![Attribute::CtaTupleOrig(tuple)]));
    let flow = Netlink::open(NETLINK_NETFILTER)?.request(question)?.into_iter().find_map(|message| {
        let entry = entry(message)?;
        let (destination, source) = ends(attribute!(entry, Attribute::CtaTupleReply(tuple) => tuple)?)?;
        Some(Flow { protocol, source, destination })
    });
    flow.context("conntrack has no such entry")
}

fn is_in_use() -> bool {
    std::path::Path::new("/proc/sys/net/netfilter/nf_conntrack_count").exists()
}

fn udp_ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    attribute!(attribute!(tuple, Tuple::Proto(ports) => ports)?, ProtoTuple::Protocol(Protocol::Udp) => ())?;
    ends(tuple)
}

fn ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    let (ip, ports) =
        (attribute!(tuple, Tuple::Ip(ip) => ip)?, attribute!(tuple, Tuple::Proto(ports) => ports)?);

    Some((
        SocketAddr::new(
            attribute!(ip, IPTuple::SourceAddress(address) => *address)?,
            attribute!(ports, ProtoTuple::SourcePort(port) => *port)?,
        ),
        SocketAddr::new(
            attribute!(ip, IPTuple::DestinationAddress(address) => *address)?,
            attribute!(ports, ProtoTuple::DestinationPort(port) => *port)?,
        ),
    ))
}

/// What `conntrack -S` calls `insert_failed`, over all processors. Zero where conntrack is not in use.
pub fn clashes() -> u64 {
    const GET_STATS_OF_EACH_CPU: u8 = 4;
    const INSERT_FAILED: u16 = 9;
    // Asking would load the module.
    if !is_in_use() {
        return 0;
    }
    let failed = |message: NetfilterMessage| {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::Other { attributes, .. }) = message.inner
        else {
            return None;
        };
        let counter = attributes.iter().find(|each| each.kind() == INSERT_FAILED && each.value_len() == 4)?;
        let mut value = [0; 4];
        counter.emit_value(&mut value);
        parse_u32_be(&value).ok().map(u64::from)
    };
    let question =
        request(ConntrackMessage::Other { message_type: GET_STATS_OF_EACH_CPU, attributes: Vec::new() });
    Netlink::open(NETLINK_NETFILTER)
        .and_then(|netlink| netlink.dump_some(question, failed))
        .into_iter()
        .flatten()
        .sum()
}
