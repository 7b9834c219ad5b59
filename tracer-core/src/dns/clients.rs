//! Each source's resolver: read from its files, or else derived from its pod's spec as the kubelet would.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::files;
use crate::{
    model::{
        Cluster, DnsClient, DnsPolicy, DnsSetup, Fact, FilesOf, Libc, Pod, PodDns, Query, Resolver, Source,
        SourceKind,
    },
    recording::Recording,
};

const USUAL_DOMAIN: &str = "cluster.local";
const CLUSTER_NDOTS: u32 = 5;

fn pod_of<'a>(cluster: &'a Cluster, source: &Source) -> Option<&'a Pod> {
    cluster.pods.iter().find(|pod| source.kind == SourceKind::Pod && pod.full_name() == source.name)
}

/// Whose files and variables a source has.
pub fn files_of(cluster: &Cluster, source: &Source) -> FilesOf {
    match (source.kind, pod_of(cluster, source).and_then(|pod| pod.dns.as_ref())) {
        (SourceKind::Pod, Some(spec)) if spec.host_network => FilesOf::Pod(spec.uid.clone()),
        (SourceKind::Pod, _) => FilesOf::Container,
        (SourceKind::Netns, _) => FilesOf::Netns(source.name.clone()),
        (SourceKind::Container, _) => FilesOf::Named(source.name.clone()),
        (SourceKind::Process, _) => source.name.parse().map_or(FilesOf::Node, FilesOf::Process),
        (SourceKind::Here, _) => FilesOf::Own,
        (SourceKind::Node | SourceKind::Client | SourceKind::ApiServer, _) => FilesOf::Node,
    }
}

fn files_query(cluster: &Cluster, source: &Source, setup: &DnsSetup) -> Query {
    // Recordings hold the answer under this question.
    let of = Some(files_of(cluster, source)).filter(|of| *of != FilesOf::Own).unwrap_or(FilesOf::Node);
    Query::Resolver {
        netns: source.netns,
        of,
        names: setup.all_names().map(|each| each.name.clone()).collect(),
    }
}

fn node_query(recording: &Recording, source: &Source) -> Option<Query> {
    let netns = recording.host(&source.host)?.netns.id;
    Some(Query::Resolver { netns, of: FilesOf::Node, names: Vec::new() })
}

/// What [`add`] needs to know, by host.
pub fn queries(
    recording: &Recording,
    cluster: &Cluster,
    sources: &[Source],
    setup: &DnsSetup,
) -> Vec<(String, Query)> {
    let of_source = |source: &Source| {
        let for_pod = [node_query(recording, source), Some(Query::KubeletDns)].into_iter().flatten();
        let all =
            for_pod.filter(|_| source.kind == SourceKind::Pod).chain([files_query(cluster, source, setup)]);
        all.map(|query| (source.host.clone(), query)).collect_vec()
    };
    sources.iter().flat_map(of_source).collect()
}

/// By the DNS servers' own configuration, else the kubelets', else the pods' search lists.
fn cluster_domain(recording: &Recording) -> String {
    let facts = || recording.hosts.values().flat_map(|host| host.facts.values().flatten());
    let of_server = |fact: &Fact| {
        let Fact::DnsServer(zones) = fact else { return None };
        let mut domains = zones.iter().flat_map(|zone| &zone.cluster_domains);
        domains.find(|domain| !domain.is_empty() && !super::is_within(domain, "arpa")).cloned()
    };
    let of_kubelet =
        |fact: &Fact| if let Fact::KubeletDns(kubelet) = fact { kubelet.domain.clone() } else { None };
    let of_pod = |fact: &Fact| {
        let Fact::Resolver(resolver) = fact else { return None };
        resolver.search.iter().find_map(|domain| Some(domain.strip_prefix("svc.")?.to_owned()))
    };
    let found = facts()
        .find_map(of_server)
        .or_else(|| facts().find_map(of_kubelet))
        .or_else(|| facts().find_map(of_pod));
    found.unwrap_or_else(|| USUAL_DOMAIN.to_owned())
}

/// Sets the cluster's domain, and makes each source a client or says why it cannot be one.
pub fn add(recording: &Recording, cluster: &Cluster, sources: &[Source], setup: &mut DnsSetup) {
    setup.domain = cluster_domain(recording);
    for source in sources.iter().filter(|source| recording.is_live(&source.host)) {
        let pod = pod_of(cluster, source).and_then(|pod| pod.dns.as_deref()).cloned();
        let read = match recording.fact(&source.host, &files_query(cluster, source, setup)) {
            Some(Fact::Resolver(resolver)) => Ok((resolver.clone(), None)),
            other => {
                let why = if let Some(Fact::Unknown(why)) = other {
                    why.clone()
                } else {
                    "it was not read".to_owned()
                };
                let derived = pod.as_ref().and_then(|spec| derived(recording, source, spec, setup));
                derived.map(|resolver| (resolver, Some(why.clone()))).ok_or(why)
            }
        };
        match read {
            Ok((resolver, assumed)) => {
                setup.clients.push(DnsClient { source: source.clone(), resolver, assumed, pod });
            }
            Err(why) => setup.unknown.push((source.clone(), why)),
        }
    }
}

/// A node has no use for the cluster's names. Where there is no pod to ask, it asks as a pod would.
pub fn add_stand_ins(nodes: &[Source], setup: &mut DnsSetup) {
    let Some(&nameserver) = setup.cluster_dns().and_then(|service| service.cluster_ips.first()) else {
        return;
    };
    let clients = nodes.iter().map(|source| DnsClient {
        source: source.clone(),
        resolver: usual(source, &setup.domain, vec![nameserver]),
        assumed: Some("no pod was there to ask from".to_owned()),
        pod: None,
    });
    setup.clients.extend(clients.collect_vec());
}

/// What a pod with the default policy has in its namespace, without the node's search domains.
pub fn usual(source: &Source, domain: &str, nameservers: Vec<IpAddr>) -> Resolver {
    let namespace = source.name.split_once('/').map_or("default", |(namespace, _)| namespace);
    let search = vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.to_owned()];
    Resolver { nameservers, search, ndots: CLUSTER_NDOTS, ..Resolver::default() }
}

fn derived(recording: &Recording, source: &Source, spec: &PodDns, setup: &DnsSetup) -> Option<Resolver> {
    let of_node = || match recording.fact(&source.host, &node_query(recording, source)?)? {
        Fact::Resolver(resolver) => Some(resolver.clone()),
        _ => None,
    };
    let base = if spec.uses_cluster_dns() {
        let kubelet = recording.kubelet_dns(&source.host).filter(|kubelet| !kubelet.cluster_dns.is_empty());
        let of_service = || Some(vec![*setup.cluster_dns()?.cluster_ips.first()?]);
        let nameservers = kubelet.map(|kubelet| kubelet.cluster_dns.clone()).or_else(of_service)?;
        let domain = kubelet.and_then(|kubelet| kubelet.domain.as_ref()).unwrap_or(&setup.domain);
        let mut resolver = usual(source, domain, nameservers);
        resolver.search.extend(of_node().into_iter().flat_map(|node| node.search));
        resolver
    } else if spec.policy == DnsPolicy::None {
        Resolver { ndots: 1, ..Resolver::default() }
    } else {
        // The kubelet passes over a stub on loopback for the file behind it, which is not known here.
        of_node().filter(|node| spec.host_network || !node.nameservers.iter().any(IpAddr::is_loopback))?
    };
    let nameservers = base.nameservers.iter().chain(&spec.nameservers).unique();
    let text = format!(
        "{}\nsearch {}\noptions ndots:{} {}\n",
        nameservers.map(|address| format!("nameserver {address}")).join("\n"),
        base.search.iter().chain(&spec.search).unique().join(" "),
        base.ndots,
        spec.options.join(" ")
    );
    let is_traced = |(alias, _): &&(String, IpAddr)| setup.all_names().any(|each| each.name == *alias);
    let hosts = spec.aliases.iter().filter(is_traced).cloned().collect();
    Some(Resolver { hosts, ..files::resolver(&text, Libc::Glibc) })
}
