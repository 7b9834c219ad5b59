//! What a step needs from the nodes, the API and this machine's resolver.

use std::net::{IpAddr, SocketAddr};

use itertools::{Itertools as _, iproduct};

use super::{Missing, Planned, Planner};
use crate::{
    case::from_rules,
    model::{Pod, Protocol, Query, Service, ServiceSelector},
    plan::{Action, action::live_hosts, unasked},
    recording::{Found, Inquiry},
};

impl<'a> Planner<'a> {
    /// Passes once each live host has been asked its queries.
    pub(super) fn require_facts(&self, queries: impl IntoIterator<Item = (String, Query)>) -> Planned<()> {
        let round = unasked(self.recording, queries);
        if round.is_empty() {
            return Ok(());
        }
        Err(Missing(vec![Action::Send(round), Action::AwaitAnswers(self.preparation_timeout())]))
    }

    pub(super) fn found(&self, inquiry: Inquiry) -> Planned<&'a Found> {
        let earlier = self.recording.progress.inquiries.iter().find(|(asked, _)| *asked == inquiry);
        earlier
            .map(|(_, found)| found)
            .ok_or_else(|| Missing(vec![Action::Inquire(inquiry, self.wait_timeout())]))
    }

    pub(super) fn addresses_of(&self, name: &str) -> Planned<&'a [IpAddr]> {
        Ok(&self.found(Inquiry::AddressesOf(name.to_owned()))?.addresses)
    }

    pub(super) fn pods_behind(&self, services: &[Service]) -> Planned<Vec<Pod>> {
        if services.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.found(Inquiry::PodsBehind(services.to_vec()))?.pods.clone())
    }

    /// It may give further Services. Without the API, the nodes' rules tell.
    pub(super) fn services_at(&self, addresses: &[SocketAddr], protocol: Protocol) -> Planned<Vec<Service>> {
        let unknown = addresses.iter().copied().filter(|&to| self.found_at(to).is_none()).collect_vec();
        if let Some(first) = unknown.first() {
            let cluster = &self.setup.subject.cluster;
            let is_on_node = unknown.iter().any(|to| cluster.nodes_with(to.ip()).count() == 1);
            let node_port = is_on_node.then_some(first.port());
            self.found(Inquiry::ServicesAt { addresses: unknown, node_port })?;
        }
        let answers = addresses.iter().filter_map(|&to| self.found_at(to)).collect_vec();
        if answers.iter().all(|found| found.failure.is_none()) {
            let services = answers.into_iter().flat_map(|found| &found.services);
            return Ok(services.unique_by(|service| service.full_name()).cloned().collect());
        }
        // A second reading of the rules would hide that of the target's own Service.
        if self.setup.subject.service.is_some() {
            return Ok(Vec::new());
        }
        let queries = addresses.iter().map(|&to| Query::ProxyRules(ServiceSelector::Address(to)));
        self.require_facts(iproduct!(live_hosts(self.recording).cloned(), queries))?;
        Ok(addresses.iter().filter_map(|&to| from_rules::service_at(self.recording, to, protocol)).collect())
    }

    fn found_at(&self, to: SocketAddr) -> Option<&'a Found> {
        self.recording.progress.inquiries.iter().find_map(|(inquiry, found)| {
            matches!(inquiry, Inquiry::ServicesAt { addresses, .. } if addresses.contains(&to))
                .then_some(found)
        })
    }
}
