//! Changes to devices, addresses, routes and routing rules.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use anyhow::Result;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::{
    history::{changes, refusals},
    model::{Area, Changed, Link, LinkRole, RouteKind},
};
use nix::libc;

use super::{Log, Origin, Pace, actors};
use crate::agent::{
    facts::{DeviceNames, routes},
    links,
    netlink::Netlink,
};

const GROUPS: [u32; 7] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

pub struct Routing {
    socket: Netlink,
    links: Vec<Link>,
    /// With those that have appeared since the links were read.
    names: DeviceNames,
    /// Of the first notification about a device that is not in `links` yet.
    stale_since: Option<Origin>,
    /// Whether a route or a rule has changed that may bear on the log's refusals.
    has_stale_refusals: bool,
    pace: Pace,
}

impl Routing {
    pub fn start(log: &Log) -> Result<Self> {
        let socket = Netlink::open(NETLINK_ROUTE)?;
        GROUPS.into_iter().try_for_each(|group| socket.subscribe(Some(group)))?;
        let mut routing = Self {
            socket,
            links: Vec::new(),
            names: DeviceNames::new(),
            stale_since: None,
            has_stale_refusals: true,
            pace: Pace::new(500),
        };
        routing.read_links()?;
        routing.read_refusals(log);
        Ok(routing)
    }

    /// Without pods' ports.
    pub fn own_links(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| link.role != LinkRole::PodPort)
    }

    /// Returns the former ones.
    fn read_links(&mut self) -> Result<Vec<Link>> {
        let links: Vec<Link> = links::read()?.into_iter().map(|(link, _)| link).collect();
        self.names = links.iter().map(|link| (link.index, link.name.clone())).collect();
        Ok(std::mem::replace(&mut self.links, links))
    }

    /// If they cannot be read, the next update tries again.
    fn read_refusals(&mut self, log: &Log) {
        let start = Instant::now();
        if let (Ok(routes), Ok(rules)) = (routes::read(&self.names), routes::rules()) {
            log.noted().refusals = refusals::standing(&routes, &rules);
            self.has_stale_refusals = false;
        }
        self.pace.charge(start);
    }

    pub fn update(&mut self, log: &Log) {
        let mut actors = HashMap::new();
        let has_refusals = !log.noted().refusals.is_empty();
        let lost = self.socket.for_each_pending(|port, message: Message| {
            self.has_stale_refusals |= has_refusals || is_refusal(&message, &self.names);
            let mut origin =
                || Origin::now(actors.entry(port).or_insert_with(|| actors::of_port(port)).clone());
            match &message {
                Message::NewRoute(_) | Message::DelRoute(_) => {
                    match route_change(&message, &self.names, &self.links) {
                        Some(Changed::PodWiring) => log.add(Changed::PodWiring, Origin::unknown()),
                        change => change.into_iter().for_each(|change| log.add(change, origin())),
                    }
                }
                Message::NewRule(_) | Message::DelRule(_) => {
                    if let Some(rule) = routes::rule(&message) {
                        log.add(
                            Changed::RoutingRule { rule, is_added: matches!(message, Message::NewRule(_)) },
                            origin(),
                        );
                    }
                }
                other => {
                    if let Message::NewLink(link) = other {
                        self.names.insert(link.header.index, links::name(link));
                    }
                    self.stale_since.get_or_insert_with(Origin::unknown);
                }
            }
        });
        if lost > 0 {
            log.add(Changed::Many(Area::Routing), Origin::unknown());
            self.has_stale_refusals = true;
            self.stale_since.get_or_insert_with(Origin::unknown);
        }
        if self.stale_since.is_some() && self.pace.is_due() {
            self.compare_links(log);
        }
        if self.has_stale_refusals && self.pace.is_due() {
            self.read_refusals(log);
        }
    }

    /// If a device goes while they are read, the next update tries again.
    fn compare_links(&mut self, log: &Log) {
        let start = Instant::now();
        if let Ok(before) = self.read_links()
            && let Some(origin) = self.stale_since.take()
        {
            for change in changes::of_links(&before, &self.links) {
                log.add(change, origin.clone());
            }
        }
        self.pace.charge(start);
    }
}

fn is_refusal(message: &Message, names: &DeviceNames) -> bool {
    let kind = routes::route(message, names).map(|route| route.kind);
    kind.or_else(|| Some(routes::rule(message)?.action)).is_some_and(|kind| kind.refusal().is_some())
}

/// `None` for what the kernel adds by itself with an address or a device.
fn route_change(message: &Message, names: &DeviceNames, links: &[Link]) -> Option<Changed> {
    let route = routes::route(message, names)?;
    let is_link_local =
        matches!(route.prefix.addr(), std::net::IpAddr::V6(address) if address.is_unicast_link_local());
    if route.kind == RouteKind::Local || is_link_local {
        return None;
    }
    let is_own_device =
        |name: &String| links.iter().any(|link| link.name == *name && link.role != LinkRole::PodPort);
    let is_to_one_address = route.prefix.prefix_len() == route.prefix.max_prefix_len();
    if is_to_one_address
        && route.kind == RouteKind::Unicast
        && route.next_hops.is_empty()
        && !route.device.as_ref().is_some_and(is_own_device)
    {
        return Some(Changed::PodWiring);
    }
    Some(Changed::Route { route, is_added: matches!(message, Message::NewRoute(_)) })
}

impl AsFd for Routing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
