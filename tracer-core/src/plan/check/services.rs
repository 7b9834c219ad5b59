//! Cuts a cluster's Services into the parts of a check.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use itertools::Itertools as _;

use crate::plan::sources;
use crate::{
    model::{Endpoint, Goal, Pod, Protocol, Service, ServicePort, Source, Subject, is_private},
    recording::{Part, Recording, Setup},
};

/// On more nodes than this, the Services take turns. DNS is probed from all.
const NODES_PER_SERVICE: usize = 8;
/// Among which one that the Service's policies admit is looked for.
const CLIENTS_PER_NODE: usize = 8;
const MAX_NAMED_ENDPOINTS: usize = 64;
/// Among which a selector's near miss is looked for.
const MAX_NEARBY_PODS: usize = 500;

pub struct ServiceBatcher<'a> {
    recording: &'a Recording,
    setup: &'a Setup,
    by_address: HashMap<IpAddr, &'a Pod>,
    by_namespace: HashMap<&'a String, Vec<&'a Pod>>,
    clients: Vec<(&'a str, Vec<&'a Pod>)>,
    /// The nodes whose pods have had a Service that got every probe, full-size ones too.
    covered: HashSet<String>,
}

impl<'a> ServiceBatcher<'a> {
    pub fn new(recording: &'a Recording, setup: &'a Setup, pods: &'a [Pod]) -> Self {
        let known = || pods.iter().chain(&setup.subject.cluster.pods).filter(|pod| !pod.host_network);
        let clients = recording.known_hosts().filter(|(name, _)| recording.is_live(name)).map(|(name, _)| {
            let usable = known().filter(|pod| pod.node.as_deref() == Some(name) && pod.unready.is_none());
            (name, usable.unique_by(|pod| pod.full_name()).collect())
        });
        Self {
            recording,
            setup,
            by_address: known()
                .flat_map(|pod| pod.addresses.iter().map(move |&address| (address, pod)))
                .collect(),
            by_namespace: pods.iter().into_group_map_by(|pod| &pod.namespace),
            clients: clients.collect(),
            covered: HashSet::new(),
        }
    }

    /// Managed clusters and some Ingress controllers list such addresses, which are not meant to answer a node.
    fn leads_only_outside(&self, service: &Service, port: &ServicePort) -> bool {
        let is_public = |endpoint: &Endpoint| {
            let address = endpoint.address.ip();
            !is_private(address)
                && !self.by_address.contains_key(&address)
                && self.setup.subject.cluster.nodes_with(address).next().is_none()
        };
        let is_the_api = (service.namespace.as_str(), service.name.as_str()) == ("default", "kubernetes");
        service.selector.is_empty()
            && !is_the_api
            && !port.endpoints.is_empty()
            && port.endpoints.iter().all(is_public)
    }

    /// For a Service without endpoints: the pods that it selects, or else the nearest miss.
    fn meant_for(&self, service: &Service) -> Vec<&'a Pod> {
        let Some(nearby) = self.by_namespace.get(&service.namespace).filter(|_| service.lacks_endpoints())
        else {
            return Vec::new();
        };
        let nearby = nearby.iter().copied();
        let is_selected =
            |pod: &&Pod| service.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value));
        if service.selector.is_empty() {
            return Vec::new();
        }
        let selected = nearby.clone().filter(is_selected).take(MAX_NEARBY_PODS).collect_vec();
        if !selected.is_empty() {
            return selected;
        }
        let candidates =
            nearby.k_smallest_by_key(MAX_NEARBY_PODS, |pod| !pod.name.starts_with(&service.name));
        let scored = candidates.map(|pod| (pod, service.likeness(pod)));
        scored.max_by(|one, other| one.1.total_cmp(&other.1)).map(|(pod, _)| pod).into_iter().collect()
    }

    pub fn part(&mut self, index: u32, mut service: Service, command: String) -> Part {
        service.ports =
            service.ports.iter().filter(|port| !self.leads_only_outside(&service, port)).cloned().collect();
        let turn = index as usize * NODES_PER_SERVICE;
        let nodes =
            self.clients.iter().cycle().skip(turn % self.clients.len().max(1)).take(
                self.clients.len().min(if service.serves_dns() { usize::MAX } else { NODES_PER_SERVICE }),
            );
        let hosts: HashSet<&str> = nodes
            .clone()
            .map(|(name, _)| *name)
            .chain(self.setup.sources.iter().map(|source| source.host.as_str()))
            .collect();
        // Its own namespace's pods are the likeliest to be let in.
        let clients = nodes
            .flat_map(|(_, pods)| {
                pods.iter().k_smallest_by_key(CLIENTS_PER_NODE, |pod| {
                    (pod.namespace != service.namespace, pod.meshed)
                })
            })
            .copied();
        let behind = service
            .endpoints()
            .filter_map(|endpoint| self.by_address.get(&endpoint.address.ip()))
            .copied()
            .take(MAX_NAMED_ENDPOINTS);
        let requested = self
            .setup
            .subject
            .cluster
            .pods
            .iter()
            .filter(|pod| self.setup.sources.iter().any(|source| source.name == pod.full_name()));
        let pods = behind
            .chain(self.meant_for(&service))
            .chain(requested)
            .chain(clients)
            .unique_by(|pod| (&pod.namespace, &pod.name))
            .cloned()
            .collect();

        let cluster = self.setup.subject.cluster.narrowed(pods, hosts.iter().copied());
        let first_node = service
            .ports
            .iter()
            .flat_map(|port| port.serving().filter(|_| port.protocol == Protocol::Tcp))
            .find_map(|endpoint| endpoint.node.clone());
        let is_thorough =
            first_node.is_some_and(|node| self.recording.is_live(&node) && self.covered.insert(node));
        let subject = Subject { goal: Goal::Service, service: Some(service), cluster };
        let sources: Vec<Source> = if self.setup.sources.is_empty() {
            sources::defaults(self.recording, &subject)
                .into_iter()
                .filter(|source| hosts.contains(source.host.as_str()))
                .collect()
        } else {
            self.setup.sources.clone()
        };
        Part { index, subject, sources, command, is_thorough, packets: 0, clashes: 0, excerpt: None }
    }
}
