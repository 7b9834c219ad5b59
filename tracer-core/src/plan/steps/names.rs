//! The first steps of a call that begins with a name: each source resolves it, and then calls what it got.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    dns::{
        clients,
        servers::{Server, ServerKind, Servers},
    },
    model::{DNS_PORT, DnsSetup, Goal, Protocol, Query, Service, Source, SourceKind},
    plan::{Action, calls, names},
    protocol::Request,
    recording::{Entry, Part},
};

/// Of a Service's default sources.
const MAX_CLIENTS: usize = 10;
/// How many servers deep a lookup is followed.
const MAX_FORWARDS: usize = 3;

struct Resolvers {
    /// They resolve by their own files.
    clients: Vec<Source>,
    /// Nodes that ask in place of pods.
    stand_ins: Vec<Source>,
}

impl Planner<'_> {
    fn resolvers(&self, dns: &DnsSetup) -> Resolvers {
        let all = || self.setup.sources.iter().cloned();
        let is_pod = |source: &Source| source.kind == SourceKind::Pod;
        let is_node = |source: &Source| source.kind == SourceKind::Node;
        if let Goal::Name { name, .. } = &self.setup.subject.goal {
            let is_internal = name.is_internal(&dns.namesakes);
            let may_stand_in = |source: &Source| dns.has_cluster_dns && !source.requested && is_node(source);
            let is_for_pods =
                is_internal || !(all().any(|source| is_pod(&source)) || name.name == "localhost");
            return Resolvers {
                // Any other name may be known to the node alone, or to the cluster's DNS alone.
                clients: all().filter(|source| !(is_internal && may_stand_in(source))).collect(),
                stand_ins: all().filter(|source| is_for_pods && may_stand_in(source)).collect(),
            };
        }
        let cluster = &self.setup.subject.cluster;
        let is_client = |source: &Source| source.requested || !names::has_own_dns(cluster, source);
        let clients = all().filter(is_pod).filter(is_client).take(MAX_CLIENTS).collect_vec();
        let nodes =
            all().filter(|source| is_node(source) && clients.is_empty() && dns.outside_name.is_some());
        Resolvers { stand_ins: nodes.take(MAX_CLIENTS).collect(), clients }
    }

    pub(super) fn resolver_queries(&self, dns: &DnsSetup) -> Vec<(String, Query)> {
        clients::queries(self.recording, &self.setup.subject.cluster, &self.resolvers(dns).clients, dns)
    }

    /// Finds the clients and the servers, and opens a part for each DNS Service.
    pub(super) fn open_lookups(&self) -> Planned {
        let Some(mut dns) = self.names_to_resolve()? else { return Ok(Vec::new()) };
        self.require_facts(self.resolver_queries(&dns))?;
        let known_services = dns.services.len();
        let servers = self.find_clients_and_servers(&mut dns)?;

        let mut actions = Vec::new();
        if dns.services.len() > known_services || dns.services.iter().any(|service| service.from_rules) {
            actions
                .extend(Query::rules_of(&dns.services).map(|query| Action::ask_all(self.recording, &query)));
        }
        if !self.task.is_dry_run {
            let places = servers.iter().filter_map(|server| server.source.as_ref());
            let by_host = places.map(|at| (at.host.clone(), at.netns)).unique().into_group_map();
            let requests = by_host.into_iter().map(|(host, all)| (host, Request::FollowNewFlows(all)));
            actions.push(Action::Send(requests.collect()));
        }
        let parts =
            dns.names.first().map(|name| names::dns_parts(self.setup, &dns, name)).unwrap_or_default();
        actions.extend([
            Action::AwaitAnswers(self.preparation_timeout()),
            Action::Record(Entry::Dns(Box::new(dns))),
            Action::Record(Entry::Open(parts)),
        ]);
        Ok(actions)
    }

    /// A server's configuration names the cluster's domain and the next servers, which may be Services.
    fn find_clients_and_servers(&self, dns: &mut DnsSetup) -> Planned<Vec<Server>> {
        let cluster = &self.setup.subject.cluster;
        let resolvers = self.resolvers(dns);
        let mut servers = Vec::new();
        for _ in 0..MAX_FORWARDS {
            dns.clients.clear();
            dns.unknown.clear();
            clients::add(self.recording, cluster, &resolvers.clients, dns);
            clients::add_stand_ins(&resolvers.stand_ins, dns);
            servers = names::servers(Servers { recording: self.recording, cluster, setup: dns });

            let strangers =
                servers.iter().filter(|each| each.kind == ServerKind::Other && each.source.is_none());
            let strangers = strangers.map(|each| each.address.ip()).filter(|&ip| may_be_service(dns, ip));
            let strangers = strangers.map(|ip| SocketAddr::new(ip, DNS_PORT)).collect_vec();
            let found = self.services_at(&strangers, Protocol::Udp)?.into_iter().filter(Service::serves_dns);
            dns.services = dns.services.drain(..).chain(found).unique_by(Service::full_name).collect();
            dns.has_cluster_dns = !dns.services.is_empty();

            self.require_facts(servers.iter().filter_map(|server| {
                let at = server.source.as_ref()?;
                Some((at.host.clone(), Query::DnsServer { netns: at.netns, address: server.address }))
            }))?;
        }
        Ok(servers)
    }

    /// Probes each address that a source would call.
    pub(super) fn connect(&self) -> Planned {
        let Goal::Name { ref name, port: Some((protocol, port)) } = self.setup.subject.goal else {
            return self.call_balancer();
        };
        // A forward proxy may be given by its address.
        let addresses = match name.name.parse() {
            Ok(ip) => vec![(ip, self.setup.sources.clone())],
            Err(_) => names::addresses_to_call(self.recording),
        };
        let calls = addresses.into_iter().map(|(ip, sources)| (SocketAddr::new(ip, port), sources));
        self.probe_addresses(calls.collect(), protocol)
    }

    pub(super) fn probe_addresses(
        &self,
        calls: Vec<(SocketAddr, Vec<Source>)>,
        protocol: Protocol,
    ) -> Planned {
        Ok(self.probe_parts(self.parts_for(calls, protocol)?))
    }

    /// Each address is a part, with the Service that has it.
    pub(super) fn parts_for(
        &self,
        calls: Vec<(SocketAddr, Vec<Source>)>,
        protocol: Protocol,
    ) -> Planned<Vec<Part>> {
        let namesakes = self.recording.dns.setup.iter().flat_map(|dns| &dns.namesakes);
        let addresses = calls.iter().map(|(to, _)| *to);
        let unknown = addresses.filter(|to| !namesakes.clone().any(|service| service.has_address(to.ip())));
        let found = self.services_at(&unknown.collect_vec(), protocol)?;
        let mut cluster = self.setup.subject.cluster.clone();
        cluster.add_pods(self.pods_behind(&found)?);

        let services = namesakes.chain(&found);
        let lacks_port = |service: &&Service| calls.iter().any(|&(to, _)| service.lacks_port(to, protocol));
        cluster.services_without_port = services.clone().filter(lacks_port).cloned().collect();
        let parts = calls.into_iter().enumerate().map(|(number, (to, sources))| {
            let is_on_node = cluster.nodes_with(to.ip()).count() == 1;
            let service = services.clone().find_map(|each| each.clone().at(to, protocol)).or_else(|| {
                services
                    .clone()
                    .filter(|_| is_on_node)
                    .find_map(|each| each.clone().at_node_port(to.port(), protocol))
            });
            calls::part(
                self.recording,
                (self.setup, &cluster),
                number,
                (Goal::Address { to, protocol }, service),
                sources,
            )
        });
        Ok(parts.collect())
    }
}

/// Listing every Service is no small thing, and ClusterIPs come from one range of at most this size.
fn may_be_service(dns: &DnsSetup, address: IpAddr) -> bool {
    let length = if address.is_ipv6() { 64 } else { 12 };
    dns.cluster_dns().is_none_or(|service| {
        service
            .cluster_ips
            .iter()
            .any(|&own| IpNet::new(own, length).is_ok_and(|range| range.contains(&address)))
    })
}
