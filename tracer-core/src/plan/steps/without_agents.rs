//! The steps of a trace that has no agent. Each Service on the call's way is a part that gets no probe.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    model::{Goal, Protocol, Service},
    plan::{Action, Route, calls},
    recording::{Entry, Role, StepEntry},
};

impl Planner<'_> {
    pub(super) fn read_the_way(&self) -> Planned {
        let route = self.named_route();
        let backends = route.into_iter().flat_map(|route| &route.backends);
        let backends =
            backends.map(|(object, service)| (Some(Role::Backend(object.clone())), service.clone()));
        let behind = self.cluster_dns().map(|service| (None, service)).into_iter().chain(backends);
        let mut ways = behind.map(|(role, service)| (role, (Goal::Service, Some(service)))).collect_vec();
        let mut cluster = self.setup.subject.cluster.clone();
        if let Some((service, to, protocol)) = self.named_service() {
            cluster.services_without_port.extend(service.lacks_port(to, protocol).then(|| service.clone()));
            ways.push((None, (Goal::Address { to, protocol }, service.clone().at(to, protocol))));
        }
        let (roles, goals): (Vec<_>, Vec<_>) = ways.into_iter().unzip();
        cluster.add_pods(
            self.pods_behind(&goals.iter().filter_map(|(_, service)| service.clone()).collect_vec())?,
        );

        let parts = goals.into_iter().enumerate().map(|(number, goal)| {
            let mut part = calls::part(self.recording, (self.setup, &cluster), number, goal, Vec::new());
            // It has no source by which its clients would be kept.
            part.subject.cluster = cluster.clone();
            part
        });
        let parts = parts.collect_vec();
        let roles =
            parts.iter().zip(roles).filter_map(|(part, role)| Some(StepEntry::Role(part.index, role?)));
        let routing = route.map(|route| StepEntry::Routing(route.routing.clone()));
        let mut actions = routing.into_iter().chain(roles).map(Action::note).collect_vec();
        if !parts.is_empty() {
            actions.extend([Entry::Open(parts), Entry::Seal].map(Action::Record));
        }
        Ok(actions)
    }

    /// Without a packet nothing shows where a name leads. So it counts only if the target is the route, or one of the
    /// addresses that serve it, or a host that it alone names.
    fn named_route(&self) -> Option<&Route> {
        let [route] = &self.task.routes.matching[..] else { return None };
        let is_meant = match &self.setup.subject.goal {
            Goal::Ingress(_) => true,
            Goal::Address { to, .. } => route.serves(&to.ip().to_string()),
            Goal::Name { port: Some(_), .. } => route.names_host(),
            _ => false,
        };
        is_meant.then_some(route)
    }

    /// The one Service that the target's name stands for, with the address that its clients would call.
    fn named_service(&self) -> Option<(&Service, SocketAddr, Protocol)> {
        let Goal::Name { name, port: Some((protocol, port)) } = &self.setup.subject.goal else { return None };
        let namesakes = &self.task.dns.as_ref()?.namesakes;
        let service = namesakes.iter().exactly_one().ok().filter(|_| name.is_internal(namesakes))?;
        let is_neighbour = |client: &String| client.split('/').next() == Some(&service.namespace);
        let is_reached = name.name.contains('.') || self.clients().iter().all(is_neighbour);
        is_reached.then_some((service, SocketAddr::new(*service.cluster_ips.first()?, *port), *protocol))
    }

    fn clients(&self) -> &[String] {
        self.recording.steps.no_agents.as_ref().map_or(&[], |no_agents| &no_agents.clients)
    }

    /// If pods would ask it for the target's name.
    fn cluster_dns(&self) -> Option<Service> {
        let dns = self.task.dns.as_ref()?;
        let is_for_pods =
            !self.clients().is_empty() || dns.names.iter().any(|name| name.is_internal(&dns.namesakes));
        let is_target = |service: &&Service| self.setup.subject.full_name() == Some(service.full_name());
        dns.cluster_dns().filter(|service| is_for_pods && !is_target(service)).cloned()
    }
}
