//! Rebuilds a Service from the nodes' kube-proxy rules, for when the API cannot say.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use itertools::Itertools as _;

use crate::{
    model::{
        Backend, Endpoint, EndpointState, Fact, FrontendKind, Protocol, ProxiedFrontend, Service,
        ServiceIdentity, ServicePort, ServiceSelector, TrafficPolicy,
    },
    names::Name,
    recording::Recording,
    words::list,
};

fn frontends(recording: &Recording) -> impl Iterator<Item = &ProxiedFrontend> {
    let facts = recording.hosts.values().flat_map(|host| host.facts.values().flatten());
    let rules = facts.filter_map(|fact| if let Fact::ProxyRules(rules) = fact { Some(rules) } else { None });
    rules.flat_map(|rules| &rules.frontends)
}

/// The one Service that was found in IPVS, if some node did not find it.
pub fn named_in_ipvs(recording: &Recording) -> Option<ServiceSelector> {
    let mut rules = recording.hosts.keys().filter_map(|host| recording.proxy_rules(host));
    rules.find(|rules| rules.frontends.is_empty())?;
    let found =
        frontends(recording).filter(|each| each.ipvs.is_some() && each.kind == FrontendKind::ClusterIp);
    let only = found.unique_by(|each| each.address.ip()).exactly_one().ok()?;
    Some(ServiceSelector::Known(ServiceIdentity {
        namespace: only.namespace.clone(),
        name: only.name.clone(),
        addresses: vec![only.address.ip()],
        node_ports: Vec::new(),
    }))
}

pub fn service(recording: &Recording, name: &Name) -> Result<Service> {
    let matching = frontends(recording).filter(|each| name.matches(&each.namespace, &each.name));
    let services = matching
        .into_group_map_by(|each| &each.namespace)
        .into_values()
        .map(|frontends| assemble(recording, &frontends));
    if let Some(service) = name.only("Service", services.collect(), Service::full_name)? {
        return Ok(service);
    }
    let rules = recording.hosts.keys().filter_map(|host| recording.proxy_rules(host)).collect_vec();
    let nodes = list(recording.known_hosts().map(|(name, _)| name));
    if rules.iter().all(|rules| rules.backends.is_empty()) {
        let facts = recording.hosts.values().flat_map(|host| host.facts.values().flatten());
        let failure = facts
            .into_iter()
            .find_map(|fact| if let Fact::Unknown(why) = fact { Some(why.as_str()) } else { None });
        bail!(
            "no kube-proxy rules could be read on {nodes} ({})",
            failure.unwrap_or("there are none for iptables, nftables or IPVS")
        );
    }
    let elsewhere = frontends(recording).map(|each| format!("{}/{}", each.namespace, each.name));
    let known = rules
        .iter()
        .flat_map(|rules| rules.other_services.iter().cloned())
        .chain(elsewhere)
        .unique()
        .collect_vec();
    if rules.iter().any(|rules| rules.backends.contains(&Backend::Ipvs)) {
        bail!(
            "IPVS keeps no names, and no pod on {nodes} has the address of Service {} in its environment. \
             Use `nettrace addr IP:PORT`: IPVS holds {}",
            name.name,
            list(&known)
        );
    }
    Err(name.not_found("Service", &format!("kube-proxy on {nodes}"), &known))
}

/// With only the port that the address is for.
pub fn service_at(recording: &Recording, to: SocketAddr, protocol: Protocol) -> Option<Service> {
    let found = frontends(recording).find(|each| each.address == to && each.protocol == protocol)?;
    let is_same = |each: &&ProxiedFrontend| {
        (&each.namespace, &each.name, &each.port_name) == (&found.namespace, &found.name, &found.port_name)
    };
    Some(assemble(recording, &frontends(recording).filter(is_same).collect_vec()))
}

/// Where nodes disagree, the Service has every endpoint that any of them uses.
fn assemble(recording: &Recording, frontends: &[&ProxiedFrontend]) -> Service {
    let of_kind = |kind| frontends.iter().filter(move |each| each.kind == kind);
    let addresses = |kind| of_kind(kind).map(|each| each.address.ip()).sorted().dedup().collect_vec();
    let policy = |is_local: bool| if is_local { TrafficPolicy::Local } else { TrafficPolicy::Cluster };
    let endpoint = |&address: &SocketAddr| {
        let node = recording.owner(address.ip()).map(|owner| owner.name.to_owned());
        Endpoint { address, pod: None, node, state: EndpointState::Ready, slice: None }
    };
    let ports = of_kind(FrontendKind::ClusterIp)
        .unique_by(|each| (each.address.port(), each.protocol))
        .enumerate()
        .map(|(index, first)| {
            let same = || {
                frontends
                    .iter()
                    .filter(|each| each.port_name == first.port_name && each.protocol == first.protocol)
            };
            ServicePort {
                index,
                name: first.port_name.clone(),
                protocol: first.protocol,
                port: first.address.port(),
                node_port: same()
                    .find(|each| each.kind == FrontendKind::NodePort)
                    .map(|each| each.address.port()),
                target: None,
                endpoints: same().flat_map(|each| &each.backends).sorted().dedup().map(endpoint).collect(),
            }
        });
    Service {
        namespace: frontends[0].namespace.clone(),
        name: frontends[0].name.clone(),
        kind: if of_kind(FrontendKind::NodePort).next().is_some() { "NodePort" } else { "ClusterIP" }
            .to_owned(),
        from_rules: true,
        cluster_ips: addresses(FrontendKind::ClusterIp),
        external_ips: addresses(FrontendKind::External),
        ports: ports.collect(),
        external_policy: policy(
            frontends.iter().any(|each| each.local_only && each.kind != FrontendKind::ClusterIp),
        ),
        internal_policy: policy(of_kind(FrontendKind::ClusterIp).any(|each| each.local_only)),
        sticky: frontends.iter().any(|each| each.sticky),
        ..Service::default()
    }
}
