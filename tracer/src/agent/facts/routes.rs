//! Routes and routing rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{Route, RouteKind, RoutingRule};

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

fn any_address(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

fn route(message: &Message, names: &DeviceNames) -> Option<Route> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    let address = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    };
    let any = any_address(header.address_family).filter(|_| !header.flags.contains(RouteFlags::Cloned))?;
    let destination = attribute!(attributes, RouteAttribute::Destination(to) => address(to)).flatten();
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
        gateway: attribute!(attributes, RouteAttribute::Gateway(via) => address(via))
            .flatten()
            .or(attribute!(attributes, RouteAttribute::Via(RouteVia::Inet6(via)) => IpAddr::from(*via))),
        device: attribute!(attributes, RouteAttribute::Oif(index) => names.get(index).cloned()).flatten(),
        metric: attribute!(attributes, RouteAttribute::Priority(metric) => *metric).unwrap_or_default(),
        onlink: header.flags.contains(RouteFlags::Onlink),
    })
}

fn rule(message: &Message) -> Option<RoutingRule> {
    use RuleAttribute as Attribute;
    let Message::NewRule(RuleMessage { header, attributes, .. }) = message else { return None };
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
