//! The node's IPVS table, and which Service each part of it is.

mod servers;

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{BufRead as _, BufReader},
    net::{IpAddr, SocketAddr},
    path::Path,
};

use nettrace_core::{
    model::{Host, Protocol, ServiceIdentity, ServiceSelector, VirtualServer},
    ruleset::ipvs::{self, VirtualServers},
};

use super::pods;

const MAX_CONNECTIONS: usize = 200_000;

/// `None` where IPVS holds no Service.
pub fn read(host: &Host, selector: &ServiceSelector) -> Option<VirtualServers> {
    let service_addresses: HashSet<IpAddr> =
        host.netns.links.iter().flat_map(|link| &link.service_addresses).copied().collect();
    // Without the module there is nothing to read, and asking would load it.
    if service_addresses.is_empty() || !Path::new("/proc/thread-self/net/ip_vs").exists() {
        return None;
    }
    let identity = |namespace: &str, name: &str, addresses, node_ports| ServiceIdentity {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        addresses,
        node_ports,
    };
    let wanted: Vec<ServiceIdentity> = match selector {
        ServiceSelector::Known(service) => vec![service.clone()],
        ServiceSelector::Many(services) => services.clone(),
        ServiceSelector::Address(to) => vec![identity("", &to.ip().to_string(), vec![to.ip()], Vec::new())],
        ServiceSelector::Name(name) => {
            let links = pods::linked_addresses(host, name).into_iter();
            links.map(|(namespace, address)| identity(&namespace, name, vec![address], Vec::new())).collect()
        }
    };
    let own: HashSet<&IpAddr> = wanted.iter().flat_map(|service| &service.addresses).collect();
    let mut servers =
        servers::read(|address| own.contains(&address) || !service_addresses.contains(&address)).ok()?;
    // Others use IPVS too, such as keepalived.
    if !servers.iter().any(|server| service_addresses.contains(&server.address.ip())) {
        return None;
    }
    mark_reused_ports(&mut servers);
    Some(VirtualServers { servers, service_addresses, wanted })
}

/// With `conn_reuse_mode=0`, a SYN that matches an ended connection follows it. Newer kernels make an
/// exception for a weight of zero if `expire_nodest_conn` is set, so then it takes a stuck SYN to tell.
fn mark_reused_ports(servers: &mut [VirtualServer]) {
    let is_off = |name: &str| {
        fs::read_to_string(format!("/proc/sys/net/ipv4/vs/{name}")).is_ok_and(|value| value.trim() == "0")
    };
    let tcp = servers.iter_mut().filter(|server| server.protocol == Protocol::Tcp);
    let mut removed = tcp
        .flat_map(|server| &mut server.real_servers)
        .filter(|real| real.weight == 0 && real.connections > 0)
        .peekable();
    if removed.peek().is_none() || !is_off("conn_reuse_mode") {
        return;
    }
    let stuck = (!is_off("expire_nodest_conn")).then(with_unanswered_syns);
    removed.for_each(|real| {
        real.gets_reused_ports = stuck.as_ref().is_none_or(|stuck| stuck.contains(&real.address));
    });
}

fn with_unanswered_syns() -> HashSet<SocketAddr> {
    let Ok(table) = File::open("/proc/thread-self/net/ip_vs_conn") else { return HashSet::new() };
    let lines = BufReader::new(table).lines().map_while(Result::ok).take(MAX_CONNECTIONS);
    lines.filter_map(|line| ipvs::awaited_server(&line)).collect()
}
