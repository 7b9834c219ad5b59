//! Holds one count of past traffic against the policies, before and after the proposal.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use itertools::Itertools as _;

use super::{Denial, SeenCall};
use crate::{
    diagnose::filter::policy::policy_names,
    history::parties::{Parties, PodName},
    model::{Cluster, FlowCount, Holder, Period, Pod, Policy, PolicyProposal, Protocol},
    policy::{Connection, Direction, Isolation},
    recording::Recording,
};

/// Who had an address.
#[derive(Clone)]
enum End<'a> {
    /// As it is now, or another pod of its workload.
    Pod(&'a Pod),
    /// A pod that no longer exists, and neither does its workload.
    Gone,
    Node(&'a str),
    Outside,
}

pub struct Evaluator<'a> {
    proposal: &'a PolicyProposal,
    parties: Parties<'a>,
    /// Those in force, with the proposed ones applied.
    applied: Vec<Policy>,
    by_address: HashMap<IpAddr, &'a Pod>,
    by_name: HashMap<PodName<'a>, &'a Pod>,
    by_workload: HashMap<(&'a str, &'a str), &'a Pod>,
    endpoints: HashMap<(Protocol, SocketAddr), Vec<SocketAddr>>,
}

impl<'a> Evaluator<'a> {
    pub fn new(recording: &'a Recording, proposal: &'a PolicyProposal) -> Self {
        let is_replaced = |old: &Policy| {
            proposal.policies.iter().any(|new| (&new.namespace, &new.name) == (&old.namespace, &old.name))
        };
        let pods = || proposal.cluster.pods.iter().filter(|pod| !pod.host_network);
        let nodes = proposal.cluster.nodes.iter().flat_map(|node| node.addresses.clone()).collect_vec();
        let mut endpoints = HashMap::new();
        for (service, port) in
            proposal.services.iter().flat_map(|service| service.ports.iter().map(move |port| (service, port)))
        {
            let own = port.endpoints.iter().map(|endpoint| endpoint.address).collect_vec();
            endpoints.extend(
                service.frontends(port, &nodes).map(|frontend| ((port.protocol, frontend), own.clone())),
            );
        }
        Self {
            proposal,
            parties: Parties::of(recording.histories()),
            applied: proposal
                .cluster
                .policies
                .iter()
                .filter(|old| !is_replaced(old))
                .chain(&proposal.policies)
                .cloned()
                .collect(),
            by_address: pods()
                .flat_map(|pod| pod.addresses.iter().map(move |&address| (address, pod)))
                .collect(),
            by_name: pods().map(|pod| (name_of(pod), pod)).collect(),
            by_workload: pods().map(|pod| ((pod.namespace.as_str(), name_of(pod).workload()), pod)).collect(),
            endpoints,
        }
    }

    /// For each call that it may stand for, and that the proposal bears on. `None` if the count has lost one of its ends.
    pub fn outcomes(&self, count: &FlowCount, period: Period) -> Option<Vec<(SeenCall, Option<Denial>)>> {
        let (from, called, protocol) = (count.ends.client?, count.ends.server?, count.ends.protocol);
        let behind = || self.endpoints.get(&(protocol, called)).cloned();
        let servers =
            count.backend.map(|backend| vec![backend]).or_else(behind).unwrap_or_else(|| vec![called]);
        let mut outcomes = Vec::new();
        for to in servers.into_iter().filter(|to| to.ip() != from && to.is_ipv6() == from.is_ipv6()) {
            let connection = Connection { from, to: to.ip(), protocol, port: to.port() };
            let pairs = self.ends(from, period).into_iter().cartesian_product(self.ends(to.ip(), period));
            let mut own =
                pairs.filter_map(|(client, server)| self.outcome(connection, &client, &server)).collect_vec();
            if !own.iter().map(|(call, _)| call).all_equal() {
                for denial in own.iter_mut().flat_map(|(_, denial)| denial) {
                    denial.doubt = Some("several workloads had the address in that time");
                }
            }
            outcomes.extend(own);
        }
        Some(
            outcomes
                .into_iter()
                .sorted_by_key(|(_, denial)| denial.is_none())
                .unique_by(|(call, _)| call.clone())
                .collect(),
        )
    }

    fn ends(&self, address: IpAddr, period: Period) -> Vec<End<'a>> {
        let as_it_is_now = || self.by_address.get(&address).map(|pod| End::Pod(pod));
        let end = |(node, holder): (&'a str, &'a Holder)| match PodName::of(holder) {
            Some(name) => {
                let successor = || self.by_workload.get(&(name.namespace, name.workload()));
                self.by_name.get(&name).or_else(successor).map_or(End::Gone, |pod| End::Pod(pod))
            }
            None if *holder == Holder::Node => End::Node(node),
            None => as_it_is_now().unwrap_or(End::Gone),
        };
        let ends = self.parties.holders(address, period).map(end).collect_vec();
        let of_node = || self.proposal.cluster.nodes_with(address).next().map(|node| End::Node(&node.name));
        if ends.is_empty() { vec![as_it_is_now().or_else(of_node).unwrap_or(End::Outside)] } else { ends }
    }

    fn outcome(
        &self,
        connection: Connection,
        client: &End,
        server: &End,
    ) -> Option<(SeenCall, Option<Denial>)> {
        let is_proposed_for = |end: &End| matches!(end, End::Pod(pod) if self.proposal.policies.iter().any(|policy| policy.namespace == pod.namespace));
        if !is_proposed_for(client) && !is_proposed_for(server) {
            return None;
        }
        let ends = [(client, connection.from), (server, connection.to)];
        let (before, after) =
            (self.around(&ends, &self.proposal.cluster.policies), self.around(&ends, &self.applied));
        let proposed = self.around(&ends, &self.proposal.policies);
        let is_selected =
            DIRECTIONS.iter().any(|&direction| Isolation::of(&proposed, connection, direction).is_some());
        let denial = |cluster: &Cluster| {
            let all = DIRECTIONS.iter().filter_map(|&direction| {
                denial_by(Isolation::of(cluster, connection, direction)?, client, server)
            });
            all.min_by_key(|denial| denial.doubt.is_some())
        };
        let (old, new) = (denial(&before), denial(&after));
        let is_new = |new: &Denial| old.as_ref().is_none_or(|old| old.doubt.is_some() && new.doubt.is_none());
        let mut cut = new.filter(is_new);
        if let Some(cut) = cut.as_mut().filter(|_| !self.proposal.other_kinds_in_force.is_empty()) {
            cut.doubt = cut.doubt.or(Some("a policy of another kind may admit it"));
        }
        let call = SeenCall {
            client: client.name(connection.from),
            server: server.name(connection.to),
            port: connection.port,
            protocol: connection.protocol,
        };
        (is_selected || cut.is_some()).then_some((call, cut))
    }

    /// Only the two ends, at the addresses that they had, and the policies of their namespaces.
    fn around(&self, ends: &[(&End, IpAddr); 2], policies: &[Policy]) -> Cluster {
        let pods = ends.iter().filter_map(|&(end, address)| match end {
            End::Pod(pod) => Some(Pod { addresses: vec![address], ..(*pod).clone() }),
            _ => None,
        });
        let pods = pods.collect_vec();
        let labels = |pod: &Pod| {
            Some((pod.namespace.clone(), self.proposal.cluster.namespace_labels.get(&pod.namespace)?.clone()))
        };
        Cluster {
            policies: policies
                .iter()
                .filter(|policy| pods.iter().any(|pod| pod.namespace == policy.namespace))
                .cloned()
                .collect(),
            namespace_labels: pods.iter().filter_map(labels).collect(),
            pods,
            ..Cluster::default()
        }
    }
}

/// `None` if it lets the call pass.
fn denial_by(isolation: Isolation, client: &End, server: &End) -> Option<Denial> {
    let (direction, policies) = (isolation.direction, policy_names(&isolation));
    let peer = if direction == Direction::Ingress { client } else { server };
    let is_own_node = matches!(peer, End::Node(node) if isolation.pod.node.as_deref() == Some(node));
    let is_admitted = isolation.admits();
    let doubt = match peer {
        // The kubelet's probes get in with every CNI.
        _ if is_own_node && direction == Direction::Ingress => return None,
        End::Pod(_) if is_admitted => {
            let needs_block = !isolation.ignoring_blocks(true).admits();
            Some(needs_block.then_some("only an ipBlock admits it, and with some CNIs none matches a pod")?)
        }
        _ if is_admitted => return None,
        _ if is_own_node => Some("CNIs differ on whether a pod may call its own node"),
        End::Gone => Some("its other end no longer exists, so its labels are not known"),
        _ => None,
    };
    Some(Denial { direction, policies, doubt })
}

const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

fn name_of(pod: &Pod) -> PodName<'_> {
    PodName { namespace: &pod.namespace, name: &pod.name }
}

impl End<'_> {
    fn name(&self, address: IpAddr) -> String {
        match self {
            Self::Pod(pod) => name_of(pod).to_string(),
            Self::Node(name) => format!("node/{name}"),
            Self::Gone | Self::Outside => address.to_string(),
        }
    }
}
