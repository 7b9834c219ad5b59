//! The tables and settings that steer packets through one network namespace.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Table;
use crate::words::quote;

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub routes: Vec<Route>,
    pub rules: Vec<RoutingRule>,
    pub neighbours: Vec<Neighbour>,
    pub tunnel_peers: Vec<TunnelPeer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub static_ports: Vec<StaticPort>,
    /// By path below `/proc/sys`, since a device's name may hold dots.
    pub settings: BTreeMap<String, u64>,
    pub firewall_tables: Vec<Table>,
    #[serde(default)]
    pub neighbour_tables: Vec<NeighbourTable>,
    #[serde(default)]
    pub wireguard: Vec<Wireguard>,
    /// TCP and UDP packets that have failed their checksum: on the node since its agent started, in a pod ever.
    #[serde(default)]
    pub checksum_errors: u64,
    /// Those that have come, gone, or gone up or down since the agent looked at the node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changed_devices: Vec<String>,
}

/// The ARP or the ND table. There is one of each for all namespaces of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NeighbourTable {
    pub ipv6: bool,
    pub entries: u32,
    pub limit: u32,
    /// How often it has refused an entry.
    pub overflows: u64,
}

/// A WireGuard device's settings, without any secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wireguard {
    pub device: String,
    pub public_key: String,
    pub port: u16,
    pub peers: Vec<WireguardPeer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WireguardPeer {
    pub public_key: String,
    pub endpoint: Option<SocketAddr>,
    pub allowed: Vec<IpNet>,
}

impl Wireguard {
    /// The peer that packets for this address go to, and from which alone its packets are taken.
    pub fn peer_for(&self, address: IpAddr) -> Option<&WireguardPeer> {
        let ranges = self.peers.iter().flat_map(|peer| peer.allowed.iter().map(move |range| (peer, range)));
        ranges
            .filter(|(_, range)| range.contains(&address))
            .max_by_key(|(_, range)| range.prefix_len())
            .map(|(peer, _)| peer)
    }

    pub fn peer_with(&self, public_key: &str) -> Option<&WireguardPeer> {
        self.peers.iter().find(|peer| peer.public_key == public_key)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RouteKind {
    Unicast,
    Local,
    Blackhole,
    Unreachable,
    Prohibit,
    Throw,
}

impl RouteKind {
    /// As `ip route` takes it.
    pub(crate) const fn keyword(self) -> Option<&'static str> {
        match self {
            Self::Local => Some("local"),
            Self::Throw => Some("throw"),
            _ => self.refusal(),
        }
    }

    /// The keyword of a kind that discards packets.
    pub const fn refusal(self) -> Option<&'static str> {
        match self {
            Self::Blackhole => Some("blackhole"),
            Self::Unreachable => Some("unreachable"),
            Self::Prohibit => Some("prohibit"),
            Self::Unicast | Self::Local | Self::Throw => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub table: u32,
    pub prefix: IpNet,
    pub kind: RouteKind,
    pub gateway: Option<IpAddr>,
    pub device: Option<String>,
    /// In place of `gateway` and `device`, where a hash of the packet picks one of several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub next_hops: Vec<NextHop>,
    pub metric: u32,
    pub onlink: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NextHop {
    pub gateway: Option<IpAddr>,
    pub device: String,
}

impl Route {
    /// What two nodes' routes share if they say the same.
    pub(crate) fn identity(&self) -> impl std::hash::Hash {
        let refusal = self.kind.refusal();
        (
            refusal,
            self.prefix,
            self.gateway,
            self.device.as_ref().filter(|_| refusal.is_none()),
            &self.next_hops,
            self.onlink,
            self.table,
        )
    }

    pub(crate) fn has_next_hop_of(&self, other: &Self) -> bool {
        self.gateway == other.gateway && self.device == other.device && self.next_hops == other.next_hops
    }

    pub fn is_default(&self) -> bool {
        self.prefix.prefix_len() == 0
    }
}

/// As `ip route` takes it.
impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            self.kind.keyword().map(str::to_owned),
            Some(if self.is_default() { "default".to_owned() } else { self.prefix.to_string() }),
            self.gateway.map(|gateway| format!("via {gateway}")),
            self.device
                .as_ref()
                .filter(|_| matches!(self.kind, RouteKind::Unicast | RouteKind::Local))
                .map(|name| format!("dev {}", quote(name))),
            self.onlink.then(|| "onlink".to_owned()),
            (self.table != MAIN_TABLE).then(|| format!("table {}", self.table)),
        ];
        out.write_str(&itertools::join(words.iter().flatten(), " "))?;
        self.next_hops.iter().try_for_each(|NextHop { gateway, device }| {
            let via = gateway.map_or(String::new(), |gateway| format!(" via {gateway}"));
            write!(out, " nexthop{via} dev {}", quote(device))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutingRule {
    pub priority: u32,
    pub ipv6: bool,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    /// It also selects on something that a recording does not hold, such as a mark.
    pub conditional: bool,
    /// [`RouteKind::Unicast`] for a rule that consults `table`.
    pub action: RouteKind,
    pub table: u32,
}

impl RoutingRule {
    /// By its addresses alone.
    pub(crate) fn covers(&self, from: Option<IpAddr>, to: IpAddr) -> bool {
        self.ipv6 == to.is_ipv6()
            && self.to.is_none_or(|range| range.contains(&to))
            && self.from.is_none_or(|range| from.is_some_and(|from| range.contains(&from)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub address: IpAddr,
    pub device: String,
    /// `None` while the address is unresolved.
    pub mac: Option<String>,
    pub permanent: bool,
}

/// A VXLAN device's forwarding entry: which host a frame for `mac` is sent to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelPeer {
    pub device: String,
    pub mac: String,
    pub destination: IpAddr,
    /// These three take the place of the device's own, for this peer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vni: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
}

/// An entry that someone has added to a bridge: frames for `mac` go to this port alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaticPort {
    pub mac: String,
    pub port: String,
}

/// What the routing tables say about one packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup<'a> {
    Route(&'a Route),
    RefusedByRule(&'a RoutingRule),
    Nothing,
}

impl<'a> Lookup<'a> {
    /// The route, if it sends the packet somewhere.
    pub fn usable(self) -> Option<&'a Route> {
        match self {
            Self::Route(route) if route.kind.refusal().is_none() => Some(route),
            _ => None,
        }
    }
}

impl Network {
    /// Follows the kernel's order: rules by priority, then the longest prefix, then the lowest metric.
    pub fn lookup(&self, from: Option<IpAddr>, to: IpAddr) -> Lookup<'_> {
        let applies = |rule: &&RoutingRule| !rule.conditional && rule.covers(from, to);
        for rule in self.rules.iter().filter(applies) {
            if rule.action.refusal().is_some() {
                return Lookup::RefusedByRule(rule);
            }
            if let Some(route) =
                self.covering(rule.table, to).next().filter(|route| route.kind != RouteKind::Throw)
            {
                return Lookup::Route(route);
            }
        }
        Lookup::Nothing
    }

    /// One table's routes for an address, the winner first.
    pub fn covering(&self, table: u32, to: IpAddr) -> impl Iterator<Item = &Route> {
        let routes = self.routes.iter().filter(|route| route.table == table && route.prefix.contains(&to));
        itertools::Itertools::sorted_by_key(routes, |route| {
            (u8::MAX - route.prefix.prefix_len(), route.metric)
        })
    }

    /// `None` for a route of the main table.
    pub fn rule_leading_to(&self, route: &Route) -> Option<&RoutingRule> {
        self.rules.iter().find(|rule| rule.table == route.table && route.table != MAIN_TABLE)
    }

    pub fn neighbour(&self, address: IpAddr, device: &str) -> Option<&Neighbour> {
        self.neighbours.iter().find(|entry| entry.address == address && entry.device == device)
    }

    pub fn setting(&self, path: &str) -> Option<u64> {
        self.settings.get(path).copied()
    }
}
