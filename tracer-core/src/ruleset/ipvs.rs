//! Which of IPVS's servers belong to a Service, and its connections in `/proc/net/ip_vs_conn`. It keeps no names.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use itertools::Itertools as _;

use crate::model::{FrontendKind, ProxiedFrontend, ServiceIdentity, VirtualServer};

pub struct VirtualServers {
    pub servers: Vec<VirtualServer>,
    /// A virtual server on any other address is a NodePort.
    pub service_addresses: HashSet<IpAddr>,
    pub wanted: Vec<ServiceIdentity>,
}

impl VirtualServers {
    pub fn frontends(&self) -> Vec<ProxiedFrontend> {
        self.wanted.iter().flat_map(|service| self.frontends_of(service)).collect()
    }

    fn frontends_of(&self, service: &ServiceIdentity) -> Vec<ProxiedFrontend> {
        let (held, node_ports): (Vec<&VirtualServer>, Vec<_>) =
            self.servers.iter().partition(|server| self.service_addresses.contains(&server.address.ip()));
        let own =
            held.into_iter().filter(|server| service.addresses.contains(&server.address.ip())).collect_vec();
        let frontend = |server: &VirtualServer, kind, port: &VirtualServer| ProxiedFrontend {
            namespace: service.namespace.clone(),
            name: service.name.clone(),
            // Only to keep a Service's ports apart.
            port_name: if own.len() > 1 { port.address.port().to_string() } else { String::new() },
            kind,
            protocol: server.protocol,
            address: server.address,
            backends: server.backends().sorted().collect(),
            local_only: false,
            sticky: server.persistent,
            ipvs: Some(server.clone()),
        };
        let node_ports = node_ports.into_iter().filter_map(|server| {
            let is_twin = |port: &&&VirtualServer| {
                port.protocol == server.protocol
                    && server.backends().next().is_some()
                    && port.backends().sorted().eq(server.backends().sorted())
            };
            // Where no NodePort is known, one with the very same backends is taken to be it.
            let twin = own.iter().find(is_twin).copied();
            let port = if service.node_ports.contains(&server.address.port()) {
                twin.or(Some(server))
            } else {
                twin.filter(|_| service.node_ports.is_empty())
            };
            Some(frontend(server, FrontendKind::NodePort, port?))
        });
        own.iter().map(|server| frontend(server, FrontendKind::ClusterIp, server)).chain(node_ports).collect()
    }
}

/// The real server of a connection whose SYN it has not answered.
pub fn awaited_server(line: &str) -> Option<SocketAddr> {
    match line.split_whitespace().collect_vec()[..] {
        ["TCP", _, _, _, _, host, port, "SYN_RECV", ..] => address(host, port),
        _ => None,
    }
}

/// Ports and IPv4 addresses are in hexadecimal.
fn address(host: &str, port: &str) -> Option<SocketAddr> {
    let host =
        u32::from_str_radix(host, 16).map(|bits| Ipv4Addr::from_bits(bits).into()).or_else(|_| host.parse());
    Some(SocketAddr::new(host.ok()?, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unanswered_syn_is_awaited() {
        let line = |state| format!("TCP 0A000001 9C40 0A600001 01BB C0A80002 192B {state}  58");
        assert_eq!(
            (awaited_server(&line("SYN_RECV")), awaited_server(&line("TIME_WAIT"))),
            ("192.168.0.2:6443".parse().ok(), None)
        );
    }
}
