//! The last steps of a failed trace: asks the owners of the failing stages, and traces the calls that they blame.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    case::counters,
    model::{Pod, Protocol, Source, Statement, is_private},
    plan::{Action, owners, sources},
    quoting::{Mask, failed_call},
    recording::{Role, StepEntry},
};

const MAX_LEADS: usize = 2;

impl Planner<'_> {
    pub(super) fn ask_owners(&self) -> Planned {
        self.require_facts(counters::last_readings(self.recording))?;
        let questions = owners::questions(self.recording);
        if questions.is_empty() {
            return Ok(Vec::new());
        }
        let mask = self.task.url.as_ref().map(|typed| Mask::knowing(&typed.private)).unwrap_or_default();
        Ok(vec![Action::AskOwners(questions, mask, self.wait_timeout())])
    }

    pub(super) fn ask_owners_of_leads(&self) -> Planned {
        let has_leads = self.recording.steps.roles.values().any(|role| matches!(role, Role::Lead(_)));
        if has_leads { self.ask_owners() } else { Ok(Vec::new()) }
    }

    /// Probes, from each pod at fault, the address that its log or its Events say it cannot reach.
    pub(super) fn follow_leads(&self) -> Planned {
        // A server that the user has not named must not see a connection.
        if self.setup.options.connect {
            return Ok(Vec::new());
        }
        let statements = self.recording.statements.iter().flat_map(|(_, reading)| &reading.statements);
        let leads = statements.filter_map(|each| self.lead_of(each)).unique_by(|(_, to, _)| *to);
        let (mut pods, mut calls) = (Vec::new(), Vec::new());
        for (pod, to, source) in leads.take(MAX_LEADS) {
            if self.may_probe(to)? {
                pods.push(pod);
                calls.push((to, vec![source]));
            }
        }
        let parts = self.parts_for(calls, Protocol::Tcp)?;
        let roles = parts
            .iter()
            .zip(pods)
            .map(|(part, pod)| StepEntry::Role(part.index, Role::Lead(pod.name.clone())));
        Ok(roles.map(Action::note).collect_vec().into_iter().chain(self.probe_parts(parts)).collect())
    }

    fn lead_of(&self, statement: &Statement) -> Option<(&Pod, SocketAddr, Source)> {
        let name = format!("{}/{}", statement.namespace.as_ref()?, statement.name);
        let mut setups = self.recording.cases().filter_map(|case| case.setup.as_ref());
        let pod = setups
            .find_map(|setup| setup.subject.cluster.pod_named(&name))
            .filter(|_| statement.kind == "Pod")?;
        let lines = statement.log.iter().flat_map(|log| log.lines.iter().rev());
        let mut lines = lines.chain(statement.events.iter().map(|event| &event.message));
        let to = lines.find_map(|line| failed_call(line))?;
        let source = if pod.addresses.contains(&to.ip()) && !pod.host_network {
            self.kubelet_calling(to)?
        } else {
            sources::pod(self.recording, pod)?
        };
        let is_new =
            self.recording.probes_sent().all(|probe| (probe.to, &probe.source.name) != (to, &source.name));
        (is_new && self.recording.is_live(&source.host)).then_some((pod, to, source))
    }

    /// Anyone who can write to a log chooses the address, so it must be the cluster's or on a node's own network.
    fn may_probe(&self, to: SocketAddr) -> Planned<bool> {
        let (address, cluster) = (to.ip(), &self.setup.subject.cluster);
        let subnets = self.recording.known_hosts().flat_map(|(_, host)| host.netns.addresses());
        let mut ranges = subnets.chain(cluster.nodes.iter().flat_map(|node| node.pod_ranges.iter().copied()));
        let is_near = cluster.pod_with(address).is_some() || ranges.any(|range| range.contains(&address));
        let is_service = || {
            Ok(self.services_at(&[to], Protocol::Tcp)?.iter().any(|each| each.cluster_ips.contains(&address)))
        };
        Ok(cluster.nodes_with(address).next().is_some()
            || (is_private(address) && (is_near || is_service()?)))
    }

    /// For the kubelet's probe of a pod. `None` if nothing listens there, which explains its failure.
    fn kubelet_calling(&self, to: SocketAddr) -> Option<Source> {
        let owner = self.recording.owner(to.ip())?;
        let listeners = self.recording.listeners(owner.name, owner.netns.id)?;
        let node = sources::node(owner.name, self.recording.host(owner.name)?, true);
        listeners.iter().any(|each| each.takes(Protocol::Tcp, to)).then_some(node)
    }
}
