//! The steps of a request: the queries that resolve a name, then the addresses that each client would call.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;
use tracer_ebpf::identity::{FIRST_QUESTION_SERIAL, QUESTION_SERIALS, Tag};

use super::Round;
use crate::{
    dns::{
        exchange::{DnsQuery, Exchange},
        servers::{Server, Servers},
        survey::{Resolution, Survey},
    },
    model::{
        Aim, Cluster, DNS_PORT, DnsSetup, Goal, HostName, Netns, Probe, ProbeId, Protocol, Question, Service,
        Source, Style, Subject, Transport,
    },
    protocol::Request,
    recording::{Part, Recording, Setup},
};

/// Of the queries to an address that is no Service's. Those to each DNS Service follow.
const FIRST_DNS_PART: u32 = 0;
/// For each client.
const MAX_ADDRESSES: usize = 3;
const MAX_CONNECT_PARTS: usize = 8;

pub(super) fn part(
    index: usize,
    goal: Goal,
    service: Option<Service>,
    sources: Vec<Source>,
    setup: &Setup,
    cluster: &Cluster,
) -> Part {
    let cluster =
        cluster.narrowed(cluster.pods.clone(), setup.sources.iter().map(|source| source.host.as_str()));
    Part {
        index: FIRST_DNS_PART + u32::try_from(index).unwrap_or(u32::MAX),
        subject: Subject { goal, service, cluster },
        sources,
        command: setup.command.clone(),
        is_thorough: true,
        packets: 0,
        clashes: 0,
        excerpt: None,
    }
}

/// A query's packets are judged against the Service that they are for, so each has a part.
pub fn dns_parts(setup: &Setup, dns: &DnsSetup, name: &HostName) -> Vec<Part> {
    let sources = dns.clients.iter().map(|client| client.source.clone()).collect_vec();
    let services = [None].into_iter().chain(dns.services.iter().cloned().map(Some)).enumerate();
    let goal = Goal::Name { name: name.clone(), port: None };
    services
        .map(|(index, service)| {
            part(index, goal.clone(), service, sources.clone(), setup, &setup.subject.cluster)
        })
        .collect()
}

/// Whether it is a pod whose spec keeps it from the cluster's DNS.
pub(super) fn has_own_dns(cluster: &Cluster, source: &Source) -> bool {
    let pod = cluster.pods.iter().find(|pod| pod.full_name() == source.name);
    pod.and_then(|pod| pod.dns.as_ref()).is_some_and(|spec| !spec.uses_cluster_dns())
}

/// The servers that the clients' nameservers stand for, and those that their configurations lead to.
pub fn servers(servers: Servers) -> Vec<Server> {
    let behind = |asker: &Source, address: SocketAddr| servers.behind(asker, address, Protocol::Udp);
    let asked = servers.setup.clients.iter().flat_map(|client| {
        let of_cluster = servers.setup.cluster_dns().into_iter().flat_map(|service| &service.cluster_ips);
        client
            .resolver
            .nameservers
            .iter()
            .chain(of_cluster)
            .flat_map(|&ip| behind(&client.source, (ip, DNS_PORT).into()))
    });
    let key = |server: &Server| (server.address, server.source.clone());
    let asked = asked.unique_by(key).collect_vec();
    let further = asked
        .iter()
        .filter_map(|server| Some((server.source.as_ref()?, upstreams(servers.recording, server))));
    let further =
        further.flat_map(|(source, upstreams)| upstreams.into_iter().flat_map(move |to| behind(source, to)));
    asked.iter().cloned().chain(further).unique_by(key).collect()
}

fn upstreams(recording: &Recording, server: &Server) -> Vec<SocketAddr> {
    let zones = server.source.as_ref().and_then(|at| recording.zones(&at.host, at.netns, server.address));
    let forwards = zones.into_iter().flatten().flat_map(|zone| &zone.forwards);
    forwards.flat_map(|forward| &forward.to).map(|to| to.address).unique().collect()
}

fn open_survey(recording: &Recording) -> Option<Survey<'_>> {
    Survey::of(recording).filter(|_| recording.is_open(FIRST_DNS_PART))
}

/// The queries that have not been sent, as probes without an id.
pub fn unsent(recording: &Recording) -> Vec<(Probe, Question)> {
    open_survey(recording).map(|survey| unsent_of(survey.servers, survey.exchanges())).unwrap_or_default()
}

fn unsent_of<'a>(
    servers: Servers,
    exchanges: impl Iterator<Item = &'a Exchange<'a>>,
) -> Vec<(Probe, Question)> {
    let unsent =
        exchanges.filter(|each| each.probe.is_none() && servers.recording.is_live(&each.query.source.host));
    unsent.map(|each| (probe(servers, &each.query), each.query.question.clone())).collect()
}

/// It needs no more than the sockets' results, so it can be asked while other queries are still out.
pub fn next(recording: &Recording) -> Round {
    send(recording, unsent(recording))
}

/// The queries that would follow if these ones to an upstream were never answered.
pub(super) fn ahead(recording: &Recording, stalled: &[ProbeId]) -> Round {
    let Some(survey) = open_survey(recording) else { return Vec::new() };
    let upstream = survey.checks.iter().flat_map(|check| &check.upstream);
    let silent = upstream.filter(|each| each.probe.is_some_and(|id| stalled.contains(&id)));
    let from_nodes = silent.filter_map(|each| survey.as_its_node_asks(&each.query));
    send(
        recording,
        unsent_of(survey.servers, from_nodes.unique_by(|each| each.query.clone()).collect_vec().iter()),
    )
}

/// The queries that have been sent, and that the answers so far call for.
pub(super) fn needed(recording: &Recording) -> Vec<ProbeId> {
    open_survey(recording).iter().flat_map(Survey::exchanges).filter_map(|each| each.probe).collect()
}

fn send(recording: &Recording, queries: Vec<(Probe, Question)>) -> Round {
    let tag = Tag::new(recording.setup.as_ref().map_or(0, |setup| setup.options.tag));
    let serials = (FIRST_QUESTION_SERIAL..).take(QUESTION_SERIALS.into()).skip(recording.dns.questions.len());
    let numbered = queries.into_iter().zip(serials).map(|((probe, question), serial)| {
        (probe.source.host.clone(), (Probe { id: ProbeId(tag.probe(serial)), ..probe }, question))
    });
    let by_host = numbered.into_group_map().into_iter().sorted_by(|one, other| one.0.cmp(&other.0));
    by_host.map(|(host, queries)| (host, Request::Resolve(queries))).collect()
}

fn probe(servers: Servers, query: &DnsQuery) -> Probe {
    let protocol = query.transport.protocol();
    let service = servers.service(&query.source, query.server, protocol);
    Probe {
        id: super::UNSENT,
        source: query.source.clone(),
        to: query.server,
        protocol,
        style: if query.transport == Transport::Tls { Style::Syn } else { Style::DnsQuery },
        aim: match service {
            Some((_, service, _)) if service.cluster_ips.contains(&query.server.ip()) => Aim::ClusterIp,
            Some(_) => Aim::Endpoint,
            None => Aim::Address,
        },
        service_port: service.map(|(.., port)| port.index),
        replaces: None,
        confirms: None,
        source_port: None,
        part: Some(
            FIRST_DNS_PART + service.and_then(|(index, ..)| u32::try_from(index + 1).ok()).unwrap_or(0),
        ),
    }
}

/// Each address that some client would call, with those clients.
pub fn addresses_to_call(recording: &Recording) -> Vec<(IpAddr, Vec<Source>)> {
    let Some(survey) = Survey::of(recording) else { return Vec::new() };
    let calls = survey.resolutions.iter().flat_map(|each| {
        called_by(recording, each).into_iter().map(|address| (address, each.client.source.clone()))
    });
    let calls = calls.collect_vec();
    let clients = |address: IpAddr| {
        calls.iter().filter(|(to, _)| *to == address).map(|(_, from)| from.clone()).unique().collect()
    };
    calls
        .iter()
        .map(|(address, _)| *address)
        .unique()
        .take(MAX_CONNECT_PARTS)
        .map(|to| (to, clients(to)))
        .collect()
}

/// A client tries IPv6 first only from an address of the same scope, and falls back to IPv4.
pub fn called_by(recording: &Recording, resolution: &Resolution) -> Vec<IpAddr> {
    let source = &resolution.client.source;
    let netns = recording.host(&source.host).and_then(|host| host.netns(source.netns));
    let own = || netns.into_iter().flat_map(Netns::addresses).map(|own: IpNet| own.addr());
    let is_private = |address: IpAddr| matches!(address, IpAddr::V6(address) if address.is_unique_local());
    let hosts =
        || resolution.lookup.addresses().filter(|to| !to.is_unspecified() && !to.is_multicast()).sorted();
    let is_reachable =
        |to: &IpAddr| own().any(|own| own.is_ipv6() == to.is_ipv6() && is_private(own) == is_private(*to));
    let of_family =
        |ipv6: bool| hosts().filter(move |to| to.is_ipv6() == ipv6).filter(is_reachable).take(MAX_ADDRESSES);
    let chosen = of_family(false).chain(of_family(true)).collect_vec();
    if chosen.is_empty() { hosts().take(1).collect() } else { chosen }
}
