//! Routes and routing rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context as _, Result, bail};
use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHop, RouteType,
        RouteVia,
    },
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{
    Netns, NextHop, Protocol, Route, RouteAnswer, RouteKind, RouteQuery, RoutingRule,
};
use nix::libc;

use super::DeviceNames;
use crate::agent::netlink::{Netlink, attribute};

pub fn read(names: &DeviceNames) -> Result<Vec<Route>> {
    let messages = Netlink::open(NETLINK_ROUTE)?.dump(Message::GetRoute(RouteMessage::default()))?;
    Ok(messages.iter().filter_map(|message| route(message, names)).collect())
}

pub fn rules() -> Result<Vec<RoutingRule>> {
    let messages = Netlink::open(NETLINK_ROUTE)?.dump(Message::GetRule(RuleMessage::default()))?;
    Ok(messages.iter().filter_map(rule).collect())
}

/// The kernel's own answer. It sends nothing.
pub fn look_up(query: &RouteQuery, netns: &Netns) -> Result<RouteAnswer> {
    let mut request = RouteMessage::default();
    let (family, length) =
        if query.to.is_ipv6() { (AddressFamily::Inet6, 128) } else { (AddressFamily::Inet, 32) };
    let header = &mut request.header;
    (header.address_family, header.destination_prefix_length, header.source_prefix_length) =
        (family, length, length);
    header.flags = RouteFlags::LookupTable;
    let device =
        query.in_device.as_ref().map(|name| netns.link(name).context("no such device")).transpose()?;
    let attributes = &mut request.attributes;
    attributes.extend([RouteAttribute::Destination(query.to.ip().into()), RouteAttribute::Mark(query.mark)]);
    attributes.extend((!query.from.is_unspecified()).then(|| RouteAttribute::Source(query.from.into())));
    attributes.extend(device.map(|link| RouteAttribute::Iif(link.index)));
    if query.protocol.has_ports() {
        // `RTA_IP_PROTO` and `RTA_DPORT`.
        let number = if query.protocol == Protocol::Tcp { 6 } else { 17 };
        let selectors =
            [DefaultNla::new(27, vec![number]), DefaultNla::new(29, query.to.port().to_be_bytes().into())];
        attributes.extend(selectors.map(RouteAttribute::Other));
    }
    match Netlink::open(NETLINK_ROUTE)?.request(Message::GetRoute(request)) {
        Ok(answers) => {
            let Some(Message::NewRoute(route)) = answers.first() else { bail!("the kernel gave no route") };
            Ok(RouteAnswer::Table(
                attribute!(route.attributes, RouteAttribute::Table(table) => *table)
                    .unwrap_or(route.header.table.into()),
            ))
        }
        Err(error) => Ok(match error.raw_os_error() {
            Some(libc::ENETUNREACH) => RouteAnswer::NoRoute,
            Some(libc::EHOSTUNREACH) => RouteAnswer::Error(RouteKind::Unreachable),
            Some(libc::EACCES) => RouteAnswer::Error(RouteKind::Prohibit),
            Some(libc::EINVAL) => RouteAnswer::Error(RouteKind::Blackhole),
            _ => bail!(error),
        }),
    }
}

fn any_address(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

pub fn route(message: &Message, names: &DeviceNames) -> Option<Route> {
    let (Message::NewRoute(RouteMessage { header, attributes, .. })
    | Message::DelRoute(RouteMessage { header, attributes, .. })) = message
    else {
        return None;
    };
    let any = any_address(header.address_family).filter(|_| !header.flags.contains(RouteFlags::Cloned))?;
    let destination = attribute!(attributes, RouteAttribute::Destination(to) => address(to)).flatten();
    let next_hops = attribute!(attributes, RouteAttribute::MultiPath(hops) => hops);
    Some(Route {
        table: attribute!(attributes, RouteAttribute::Table(table) => *table).unwrap_or(header.table.into()),
        prefix: IpNet::new(destination.unwrap_or(any), header.destination_prefix_length).ok()?,
        kind: match header.kind {
            RouteType::Unicast => RouteKind::Unicast,
            RouteType::Local => RouteKind::Local,
            RouteType::BlackHole => RouteKind::Blackhole,
            RouteType::Unreachable => RouteKind::Unreachable,
            RouteType::Prohibit => RouteKind::Prohibit,
            RouteType::Throw => RouteKind::Throw,
            _ => return None,
        },
        gateway: gateway(attributes),
        device: attribute!(attributes, RouteAttribute::Oif(index) => names.get(index).cloned()).flatten(),
        next_hops: next_hops.into_iter().flatten().filter_map(|hop| next_hop(hop, names)).collect(),
        metric: attribute!(attributes, RouteAttribute::Priority(metric) => *metric).unwrap_or_default(),
        onlink: header.flags.contains(RouteFlags::Onlink),
        mtu: attribute!(attributes, RouteAttribute::Metrics(metrics) => metrics)
            .and_then(|metrics| attribute!(metrics, RouteMetric::Mtu(mtu) => *mtu)),
    })
}

fn address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    }
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attribute!(attributes, RouteAttribute::Gateway(via) => address(via))
        .flatten()
        .or(attribute!(attributes, RouteAttribute::Via(RouteVia::Inet6(via)) => IpAddr::from(*via)))
}

fn next_hop(hop: &RouteNextHop, names: &DeviceNames) -> Option<NextHop> {
    Some(NextHop { gateway: gateway(&hop.attributes), device: names.get(&hop.interface_index)?.clone() })
}

pub fn rule(message: &Message) -> Option<RoutingRule> {
    use RuleAttribute as Attribute;
    let (Message::NewRule(RuleMessage { header, attributes, .. })
    | Message::DelRule(RuleMessage { header, attributes, .. })) = message
    else {
        return None;
    };
    let is_understood = |attribute: &Attribute| match attribute {
        Attribute::SuppressPrefixLen(length) => *length == u32::MAX,
        Attribute::Source(_)
        | Attribute::Destination(_)
        | Attribute::Priority(_)
        | Attribute::Table(_)
        | Attribute::Protocol(_) => true,
        _ => false,
    };
    Some(RoutingRule {
        priority: attribute!(attributes, Attribute::Priority(priority) => *priority).unwrap_or_default(),
        ipv6: any_address(header.family)?.is_ipv6(),
        from: attribute!(attributes, Attribute::Source(from) => IpNet::new(*from, header.src_len).ok())
            .flatten(),
        to: attribute!(attributes, Attribute::Destination(to) => IpNet::new(*to, header.dst_len).ok())
            .flatten(),
        conditional: header.tos != 0
            || header.flags.contains(RuleFlags::Invert)
            || !attributes.iter().all(is_understood),
        action: match header.action {
            RuleAction::ToTable => RouteKind::Unicast,
            RuleAction::Blackhole => RouteKind::Blackhole,
            RuleAction::Unreachable => RouteKind::Unreachable,
            RuleAction::Prohibit => RouteKind::Prohibit,
            _ => return None,
        },
        table: attribute!(attributes, Attribute::Table(table) => *table).unwrap_or(header.table.into()),
    })
}
