//! Answers questions about the node's state. Nothing here changes anything, and only `announcers` sends a packet.

mod announcers;
pub mod cilium;
pub mod conntrack;
pub mod counters;
mod daemons;
pub mod device;
mod dns_server;
pub mod history;
pub mod http_proxy;
mod ipvs;
pub mod listeners;
mod neighbours;
mod pods;
mod proxy;
mod proxy_connections;
pub mod resolver;
pub mod routes;
pub mod settings;
pub mod sockets;
mod switch;
mod unmet_rules;
mod wireguard;

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use nettrace_core::model::{Fact, Netns, NetnsId, Network, Query, RouteQuery};

pub use self::proxy::KnownChains;
use super::{
    firewall::{listing, tables},
    inventory::Inventory,
    links,
};

/// Device names by index.
pub type DeviceNames = HashMap<u32, String>;

pub fn answer(inventory: &Inventory, known: &mut KnownChains, queries: Vec<Query>) -> Vec<(Query, Fact)> {
    let answer = |query: Query| {
        let fact =
            look_up(inventory, known, &query).unwrap_or_else(|error| Fact::Unknown(format!("{error:#}")));
        (query, fact)
    };
    queries.into_iter().map(answer).collect()
}

/// The namespace that it is about. `None` for the node itself.
const fn netns_of(query: &Query) -> Option<NetnsId> {
    match query {
        Query::ProxyRules(_)
        | Query::ProxyRulesAgain(_)
        | Query::Pods
        | Query::History(_)
        | Query::FailingFor(_)
        | Query::KubeletDns
        | Query::Announcers(_)
        | Query::PromptAnnouncers(_)
        | Query::Containers
        | Query::Daemons
        | Query::RateLimits
        | Query::CiliumServices(_)
        | Query::CiliumDrops
        | Query::OvnBalancers(_)
        | Query::SwitchReplay(_)
        | Query::HttpProxy { of: None, .. }
        | Query::Conntrack { .. } => None,
        Query::Rules { netns, .. }
        | Query::DataRules(netns)
        | Query::Network(netns)
        | Query::Listeners(netns)
        | Query::Tables(netns)
        | Query::Queues(netns)
        | Query::Route(RouteQuery { netns, .. })
        | Query::Translation { netns, .. }
        | Query::Qdisc { netns, .. }
        | Query::Settings { netns, .. }
        | Query::Counters { netns, .. }
        | Query::Connections { netns, .. }
        | Query::ProxyConnections { netns, .. }
        | Query::HttpProxy { of: Some((netns, _)), .. }
        | Query::Resolver { netns, .. }
        | Query::DnsServer { netns, .. }
        | Query::Device { netns, .. } => Some(*netns),
    }
}

fn look_up(inventory: &Inventory, known: &mut KnownChains, query: &Query) -> Result<Fact> {
    let id = netns_of(query).unwrap_or(inventory.host.netns.id);
    let namespace = inventory.namespace(id)?;
    let netns = inventory.host.netns(id).context("no such namespace")?;
    namespace.run(|| match query {
        Query::ProxyRules(selector) | Query::ProxyRulesAgain(selector) => {
            proxy::read(&inventory.host, selector, known).map(Fact::ProxyRules)
        }
        Query::Rules { table, chain: Some(chain), .. }
            if let Some(listing) = known.listing(table, chain).filter(|_| id == inventory.host.netns.id) =>
        {
            Ok(Fact::Rules(listing.into()))
        }
        Query::Rules { table, chain, .. } => {
            listing::read(table, chain.as_deref()).map(|listing| Fact::Rules(listing.into()))
        }
        Query::History(request) => history::read(request).map(|own| Fact::History(own.into())),
        Query::FailingFor(servers) => history::failing_for(servers).map(Fact::FailingFor),
        Query::Pods => Ok(Fact::Pods(pods::read(&inventory.host))),
        Query::Conntrack { of, current } => conntrack::udp_flows(of, current).map(Fact::Conntrack),
        Query::Network(_) => network(inventory, netns).map(Fact::Network),
        Query::Listeners(_) => listeners::read().map(Fact::Listeners),
        Query::Resolver { of, names, .. } => resolver::read(of, names).map(Fact::Resolver),
        Query::DnsServer { address, .. } => dns_server::read(*address).map(Fact::DnsServer),
        Query::Tables(_) => Ok(Fact::Tables(tables::all())),
        Query::Translation { flow, .. } => {
            conntrack::translated(*flow).map(|flow| Fact::Translation(flow.destination))
        }
        Query::HttpProxy { of: Some((_, of)), url } => {
            Ok(Fact::HttpProxy(http_proxy::of_client(of, url)?.map(|(proxy, _)| proxy)))
        }
        Query::HttpProxy { of: None, url } => Ok(Fact::HttpProxy(http_proxy::of_runtime(url))),
        Query::Announcers(address) => {
            announcers::ask(netns, *address, &announcers::WAITS).map(Fact::Announcers)
        }
        Query::PromptAnnouncers(address) => {
            announcers::ask(netns, *address, &announcers::WAITS[..1]).map(Fact::Announcers)
        }
        Query::Containers if inventory.host.pods.is_empty() => Ok(Fact::Containers(Vec::new())),
        Query::Containers => Ok(Fact::Containers(super::containers::namespaces())),
        Query::RateLimits => Ok(Fact::RateLimits(unmet_rules::rate_limits())),
        Query::DataRules(_) => Ok(Fact::DataRules(unmet_rules::data_rules())),
        Query::Daemons => Ok(Fact::Daemons(daemons::read())),
        Query::Queues(_) => daemons::queues().map(Fact::Queues),
        Query::Route(query) => routes::look_up(query, netns).map(Fact::Route),
        Query::CiliumServices(wanted) => cilium::frontends(wanted).map(Fact::Balancers),
        Query::CiliumDrops => cilium::drops_since(inventory.cilium_drops.as_ref()).map(Fact::Drops),
        Query::OvnBalancers(wanted) => switch::balancers(wanted).map(Fact::Balancers),
        Query::SwitchReplay(packet) => switch::verdict(packet).map(Fact::SwitchVerdict),
        Query::Qdisc { device, .. } => {
            device::root_qdisc(netns.link(device).context("no such device")?).map(Fact::Qdisc)
        }
        Query::Settings { device, .. } => Ok(Fact::Settings(settings::read_all(device.as_deref()))),
        Query::ProxyConnections { proxy, server, .. } => {
            proxy_connections::count(*proxy, *server).map(Fact::ProxyConnections)
        }
        Query::Counters { is_first: true, .. } if id == inventory.host.netns.id => {
            Ok(Fact::Counters(inventory.counters.clone()))
        }
        Query::Counters { .. } => Ok(Fact::Counters(counters::read())),
        Query::Connections { servers, .. } => {
            super::connections::read_once(id, servers).map(Box::new).map(Fact::Connections)
        }
        Query::KubeletDns => resolver::kubelet().map(Fact::KubeletDns),
        Query::Device { name, .. } => {
            device::hooks(netns.link(name).context("no such device")?).map(Fact::Device)
        }
    })
}

fn network(inventory: &Inventory, netns: &Netns) -> Result<Network> {
    let names: DeviceNames = netns.links.iter().map(|link| (link.index, link.name.clone())).collect();
    let earlier_errors =
        if netns.id == inventory.host.netns.id { counters::checksum_errors(&inventory.counters) } else { 0 };
    let (tunnel_peers, static_ports) =
        neighbours::forwarding_entries(&names).context("cannot read the forwarding database")?;
    Ok(Network {
        routes: routes::read(&names).context("cannot read the routes")?,
        rules: routes::rules().context("cannot read the routing rules")?,
        neighbours: neighbours::read(&names).context("cannot read the neighbours")?,
        tunnel_peers,
        static_ports,
        settings: settings::read(netns),
        firewall_tables: tables::all(),
        // These three only refine a cause, and not every kernel has them.
        neighbour_tables: neighbours::tables().unwrap_or_default(),
        wireguard: netns.links.iter().filter(|link| link.is_wireguard()).flat_map(wireguard::read).collect(),
        checksum_errors: counters::checksum_errors(&counters::read()).saturating_sub(earlier_errors),
        changed_devices: links::changed_since(&netns.links)?,
    })
}
