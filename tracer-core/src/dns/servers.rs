//! Which servers stand behind a nameserver's address, and where each sends a name that it does not know.

use std::{fmt, net::SocketAddr};

use itertools::Itertools as _;

use super::is_within;
use crate::{
    model::{
        Cluster, DnsSetup, Forward, Pod, Protocol, Service, ServicePort, Source, SourceKind, Transport,
        Upstream, Zone,
    },
    recording::Recording,
};

const MAX_REPLICAS: usize = 16;
const MAX_UPSTREAMS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerKind {
    /// One of the endpoints of the cluster's DNS.
    Replica,
    /// In the asking node's or pod's own namespace, as a cache is.
    Local,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub address: SocketAddr,
    pub kind: ServerKind,
    /// As `namespace/name`.
    pub pod: Option<String>,
    pub node: Option<String>,
    /// Its namespace, if an agent is there.
    pub source: Option<Source>,
}

/// "pod coredns-5c98", "the DNS cache 169.254.20.10" or an address.
impl fmt::Display for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pod, self.kind) {
            (Some(pod), _) => write!(out, "pod {}", pod.rsplit('/').next().unwrap_or(pod)),
            (None, ServerKind::Local) => write!(out, "the DNS cache {}", self.address.ip()),
            (None, _) => write!(out, "the nameserver {}", self.address.ip()),
        }
    }
}

/// Where a server sends one name.
#[derive(Clone, Debug, PartialEq)]
pub enum Forwarding {
    /// The name is one of the cluster's own.
    Authoritative,
    /// Its configuration names no upstream.
    Nowhere,
    To {
        upstreams: Vec<Upstream>,
        /// The server was seen to send the query there.
        is_observed: bool,
        /// It may answer the name by itself.
        has_own_records: bool,
        /// Each query goes to any of them.
        is_spread: bool,
        /// The file that lists them, if one does.
        file: Option<String>,
    },
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Servers<'a> {
    pub recording: &'a Recording,
    pub cluster: &'a Cluster,
    pub setup: &'a DnsSetup,
}

impl<'a> Servers<'a> {
    /// A cache may hold the Service's address on the node, and then takes its packets.
    pub fn is_local(&self, asker: &Source, address: SocketAddr) -> bool {
        let (ip, host) = (address.ip(), self.recording.host(&asker.host));
        ip.is_loopback()
            || host.is_some_and(|host| {
                host.netns.has(ip) || host.netns(asker.netns).is_some_and(|own| own.has(ip))
            })
    }

    /// The index of the Service that has this address as its own or as an endpoint's, with the Service and port.
    pub fn service(
        &self,
        asker: &Source,
        address: SocketAddr,
        protocol: Protocol,
    ) -> Option<(usize, &'a Service, &'a ServicePort)> {
        self.setup.services.iter().enumerate().find_map(|(index, service)| {
            let port = service.ports.iter().find(|port| {
                let is_frontend = port.port == address.port() && service.cluster_ips.contains(&address.ip());
                port.protocol == protocol
                    && ((is_frontend && !self.is_local(asker, address)) || port.may_use(address))
            })?;
            Some((index, service, port))
        })
    }

    pub fn behind(&self, asker: &Source, address: SocketAddr, protocol: Protocol) -> Vec<Server> {
        if let Some((_, service, port)) = self.service(asker, address, protocol) {
            let is_frontend = service.cluster_ips.contains(&address.ip());
            let serving = port.serving().filter(|each| {
                each.address == address || (is_frontend && each.address.is_ipv6() == address.is_ipv6())
            });
            let replicas = serving.map(|each| {
                let pod = each.pod.as_ref().map(|name| format!("{}/{name}", service.namespace));
                let mut ports = self.setup.cluster_dns().into_iter().flat_map(|own| &own.ports);
                let kind = if ports.any(|port| port.may_use(each.address)) {
                    ServerKind::Replica
                } else {
                    ServerKind::Other
                };
                self.server(each.address, kind, pod, each.node.clone())
            });
            return replicas.sorted_by_key(|each| each.source.is_none()).take(MAX_REPLICAS).collect();
        }
        let Some(host) = self.recording.host(&asker.host).filter(|_| self.is_local(asker, address)) else {
            return vec![self.server(address, ServerKind::Other, None, None)];
        };
        let is_in_pod = asker.netns != host.netns.id && !host.netns.has(address.ip());
        let (source, pod) = if is_in_pod {
            (asker.clone(), Some(asker.name.clone()))
        } else {
            let kind = if asker.kind == SourceKind::Here { asker.kind } else { SourceKind::Node };
            let source = Source { kind, name: asker.host.clone(), netns: host.netns.id, ..asker.clone() };
            (
                source,
                self.cluster
                    .dns_pod_on(&asker.host)
                    .filter(|_| !address.ip().is_loopback())
                    .map(Pod::full_name),
            )
        };
        let (node, source) = (Some(asker.host.clone()), Some(Source { requested: true, ..source }));
        vec![Server { address, kind: ServerKind::Local, pod, node, source }]
    }

    fn server(
        &self,
        address: SocketAddr,
        kind: ServerKind,
        pod: Option<String>,
        node: Option<String>,
    ) -> Server {
        let pod = pod.or_else(|| Some(self.cluster.pod_with(address.ip())?.full_name()));
        let owner = self.recording.owner(address.ip()).filter(|owner| self.recording.is_live(owner.name));
        let source = owner.map(|owner| {
            let (kind, name) = if owner.is_pod() {
                (SourceKind::Pod, pod.clone().unwrap_or_else(|| address.ip().to_string()))
            } else {
                (SourceKind::Node, owner.name.to_owned())
            };
            // No policy is meant to keep a DNS server from its upstream.
            Source { kind, name, host: owner.name.to_owned(), netns: owner.netns.id, requested: true }
        });
        Server { address, kind, pod, node: owner.map(|owner| owner.name.to_owned()).or(node), source }
    }

    /// `None` if its configuration could not be read.
    pub fn zones(&self, server: &Server) -> Option<&'a [Zone]> {
        server.source.as_ref().and_then(|at| self.recording.zones(&at.host, at.netns, server.address))
    }

    /// The server block that takes this name.
    pub fn zone(&self, server: &Server, name: &str) -> Option<&'a Zone> {
        let on_port = self.zones(server)?.iter().filter(|zone| zone.port == server.address.port());
        on_port.filter(|zone| is_within(name, &zone.name)).max_by_key(|zone| zone.name.len())
    }

    pub fn forwarding(&self, server: &Server, name: &str) -> Forwarding {
        let (zones, zone) = (self.zones(server), self.zone(server, name));
        // A reverse name that is no Service's or pod's falls through to the upstream.
        let is_own = |domain: &String| is_within(name, domain) && !is_within(name, "arpa");
        let is_authoritative = zone
            .map_or(server.kind == ServerKind::Replica && is_own(&self.setup.domain), |zone| {
                zone.cluster_domains.iter().any(is_own)
            });
        if is_authoritative {
            return Forwarding::Authoritative;
        }
        let applies = |each: &&Forward| {
            is_within(name, &each.domain) && !each.except.iter().any(|domain| is_within(name, domain))
        };
        let forward = zone.and_then(|zone| zone.forwards.iter().find(applies));
        let configured: &[Upstream] = forward.map_or(&[], |forward| &forward.to);
        let observed = self.observed(server, name, configured);
        let is_known = zones.is_some() && zone.is_none_or(|zone| !zone.is_partial);
        // A node's namespace has other senders than the server, so there its configuration counts for more.
        let is_alone = server.source.as_ref().is_some_and(|source| source.kind == SourceKind::Pod);
        let is_as_configured = observed.iter().all(|seen| configured.contains(seen));
        let has_own_records = zone.is_none_or(|zone| {
            zone.has_own_records || zone.cluster_domains.iter().any(|domain| is_within(name, domain))
        });
        if !is_as_configured && (is_alone || !is_known) {
            return Forwarding::To {
                upstreams: observed,
                is_observed: true,
                has_own_records,
                is_spread: false,
                file: None,
            };
        }
        match forward {
            Some(forward) => Forwarding::To {
                upstreams: configured.iter().copied().take(MAX_UPSTREAMS).collect(),
                is_observed: observed.iter().any(|seen| configured.contains(seen)),
                has_own_records,
                is_spread: forward.is_spread,
                file: forward.file.clone(),
            },
            None if is_known => Forwarding::Nowhere,
            None => Forwarding::Unknown,
        }
    }

    /// A SYN shows no name, so it counts only where it bears the configuration out or there is none.
    fn observed(&self, server: &Server, name: &str, configured: &[Upstream]) -> Vec<Upstream> {
        let Some(source) = &server.source else { return Vec::new() };
        let is_ours =
            |from: SocketAddr| self.recording.probe_records().any(|record| record.from == Some(from));
        let flows = self.recording.dns.new_flows.iter().filter(|(host, each)| {
            (host, each.netns) == (&source.host, source.netns)
                && each.flow.destination != server.address
                && each.name.as_ref().is_none_or(|asked| asked == name)
        });
        let upstreams = flows.filter(|(_, each)| !is_ours(each.flow.source)).filter_map(|(_, each)| {
            let address = each.flow.destination;
            let transport = match each.flow.protocol {
                Protocol::Udp => Transport::Udp,
                _ if address.port() == tracer_ebpf::dns::TLS_PORT => Transport::Tls,
                _ => Transport::Tcp,
            };
            let listed = configured.iter().copied().find(|each| each.address == address);
            listed
                .or((each.name.is_some() || configured.is_empty()).then_some(Upstream { address, transport }))
        });
        upstreams.unique_by(|each| each.address).take(MAX_UPSTREAMS).collect()
    }
}
