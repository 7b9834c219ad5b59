//! The way behind what answers for the destination: a load balancer that is a proxy, and an Ingress controller.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    dataplane::ingress_controllers::is_known_proxy,
    model::{Cluster, DnsAnswer, Goal, Pod, Protocol, Routing, Service, Source, Subject},
    plan::{Action, Route, Routes, calls, sources},
    recording::{Inquiry, Recording, Role, StepEntry},
    words::list,
};

const MAX_BALANCER_ADDRESSES: usize = 3;
const MAX_CONTROLLER_PODS: usize = 6;

/// What the clients call.
#[derive(Default)]
struct Front {
    /// Its addresses, its name, and the names that this is an alias for.
    names: Vec<String>,
    port: Option<u16>,
    service: Option<Service>,
    pods: Vec<Pod>,
    /// One of its addresses is a node's, where a controller may have a host port.
    is_on_node: bool,
}

impl Front {
    fn of(recording: &Recording) -> Self {
        let mut front = Self::default();
        for Subject { goal, service, cluster } in
            recording.cases().filter_map(|case| Some(&case.setup.as_ref()?.subject))
        {
            match goal {
                Goal::Name { name, port: Some(_) } => {
                    front.names.push(name.name.trim_end_matches('.').to_owned());
                }
                Goal::Address { to, protocol: Protocol::Tcp } => {
                    front.names.push(to.ip().to_string());
                    front.port = Some(to.port());
                    front.is_on_node |=
                        cluster.nodes_with(to.ip()).count() > 0 || recording.owner(to.ip()).is_some();
                    front.service = front.service.or(service.clone());
                    let is_pods = |pod: &&Pod| {
                        pod.addresses.contains(&to.ip())
                            && (!pod.host_network || pod.ports.iter().any(|own| own.port == to.port()))
                    };
                    front.pods.extend(service.as_ref().map_or_else(
                        || cluster.pods.iter().filter(is_pods).cloned().collect(),
                        |service| service.serving_pods(cluster.pods.clone()),
                    ));
                }
                _ => {}
            }
        }
        front.names.extend(recording.dns.answers.values().filter_map(|answer| match answer {
            DnsAnswer::Complete { alias, .. } => alias.clone(),
            _ => None,
        }));
        front
    }

    fn is_controller_of(&self, route: &Route) -> bool {
        self.names.iter().any(|name| route.serves(name))
            && self
                .service
                .as_ref()
                .zip(route.service.as_ref())
                .is_none_or(|(own, its)| own.full_name() == its.full_name())
            || self.pods.iter().any(|pod| route.pods.iter().any(|its| its.full_name() == pod.full_name()))
    }

    fn is_web(&self) -> bool {
        self.port.is_some_and(|port| [80, 443].contains(&port))
    }

    /// Whether the route names the host of a call that reaches no Service.
    fn is_claimed_by(&self, route: &Route) -> bool {
        self.service.is_none() && self.is_web() && route.names_host()
    }

    /// Whether the call reaches something in the cluster that may be the route's controller.
    fn may_lead_to(&self, route: &Route) -> bool {
        let is_backend =
            |own: &Service| route.backends.iter().any(|(_, backend)| backend.full_name() == own.full_name());
        let is_proxy = self.pods.iter().any(is_known_proxy);
        match &self.service {
            Some(own) => {
                !is_backend(own)
                    && (is_proxy || (route.names_host() && route.service.is_none() && self.is_web()))
            }
            None => is_proxy || (self.is_on_node && self.is_claimed_by(route)),
        }
    }
}

/// A further part, before it has its number.
struct Onward {
    role: Role,
    service: Service,
    sources: Vec<Source>,
}

impl<'a> Planner<'a> {
    /// A Service's balancer that has only a name, or that is a proxy, is called by the clients that `--from` names.
    pub(super) fn call_balancer(&self) -> Planned {
        let subject = &self.setup.subject;
        let clients =
            self.setup.sources.iter().filter(|source| source.is_named_client()).cloned().collect_vec();
        let Some(service) =
            subject.service.as_ref().filter(|_| subject.goal == Goal::Service && !clients.is_empty())
        else {
            return Ok(Vec::new());
        };
        let ports = service.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
        let mut addresses = Vec::new();
        for (name, port) in itertools::iproduct!(&service.proxying_balancers, ports) {
            let found = self.addresses_of(name)?;
            if found.is_empty() {
                return Ok(vec![Action::note(StepEntry::Untested(format!(
                    "The load balancer's name {name} does not resolve on this machine, so it was not \
                     called. `nettrace dns` traces that lookup."
                )))]);
            }
            addresses.extend(
                found.iter().sorted().take(MAX_BALANCER_ADDRESSES).map(|&ip| SocketAddr::new(ip, port.port)),
            );
        }
        // An outside client seldom has both IP versions.
        let ipv6 = addresses.iter().all(SocketAddr::is_ipv6);
        let calls = addresses.into_iter().filter(|to| to.is_ipv6() == ipv6).map(|to| (to, clients.clone()));
        self.probe_addresses(calls.collect(), Protocol::Tcp)
    }

    /// Probes the Service behind a balancer, and each backend of a route.
    pub(super) fn go_behind(&self) -> Planned {
        // Nothing is known of the way on from a forward proxy.
        if self.forward_proxy().is_some() {
            return Ok(Vec::new());
        }
        let mut front = Front::of(self.recording);
        let mut cluster = self.setup.subject.cluster.clone();
        let mut notes = Vec::new();
        let mut onward = Vec::new();
        if let Some((name, service)) = self.behind_balancer(&front)? {
            cluster.add_pods(self.pods_behind(std::slice::from_ref(service))?);
            front.pods = service.serving_pods(cluster.pods.clone());
            front.service = Some(service.clone());
            let mut nodes = self.default_sources(service, &cluster);
            nodes.retain(|source| cluster.node(&source.name).is_some());
            if nodes.is_empty() {
                notes.push(StepEntry::Untested(format!(
                    "The load balancer {name} answers handshakes by itself, and no node has an agent to \
                     test the Service behind it."
                )));
            } else {
                onward.push(Onward {
                    role: Role::BehindBalancer(name.clone()),
                    service: service.clone(),
                    sources: nodes,
                });
            }
        }

        let routes = &self.task.routes;
        if let Some(route) = self.route_taken(&front)? {
            let pods = if front.pods.is_empty() { &route.pods } else { &front.pods };
            cluster.add_pods(pods.iter().cloned());
            let controller =
                pods.iter().filter_map(|pod| Some((pod.full_name(), pod.node.clone()?))).collect();
            notes.push(StepEntry::Routing(Routing { controller, ..route.routing.clone() }));
            onward.extend(self.to_backends(route, pods, &cluster));
        } else if let Some(route) = routes.matching.iter().find(|route| front.is_claimed_by(route)) {
            notes.push(not_taken(&front, route));
        } else {
            notes.extend(unrouted(&front, routes));
        }

        let mut parts = Vec::new();
        for Onward { role, service, sources } in onward {
            let part = calls::part(
                self.recording,
                (self.setup, &cluster),
                parts.len(),
                (Goal::Service, Some(service)),
                sources,
            );
            notes.push(StepEntry::Role(part.index, role));
            parts.push(part);
        }
        Ok(notes.into_iter().map(Action::note).chain(self.probe_parts(parts)).collect())
    }

    /// The name of the balancer that the clients have called, with its Service.
    fn behind_balancer(&self, front: &Front) -> Planned<Option<(&'a String, &'a Service)>> {
        let subject = &self.setup.subject;
        let Some(port) = front.port.filter(|_| front.service.is_none()) else { return Ok(None) };
        if let Some(service) = subject.service.as_ref().filter(|_| subject.goal == Goal::Service) {
            return Ok(service.proxying_balancers.first().map(|name| (name, service)));
        }
        if subject.cluster.context.is_none() {
            return Ok(None);
        }
        let found = self.found(Inquiry::BehindBalancer { names: front.names.clone(), port })?;
        Ok(found.services.first().and_then(|service| Some((service.balancer_among(&front.names)?, service))))
    }

    /// That an object names the host is not enough: anyone can write one.
    fn route_taken(&self, front: &Front) -> Planned<Option<&'a Route>> {
        let routes = &self.task.routes.matching;
        if matches!(self.setup.subject.goal, Goal::Ingress(_)) {
            return Ok(routes.first());
        }
        let own = routes.iter().find(|route| front.is_controller_of(route));
        if let Some(route) = own.or_else(|| routes.iter().find(|route| front.may_lead_to(route))) {
            return Ok(Some(route));
        }
        // Its load balancer may have only a name, which resolves to an address that the clients call.
        for route in routes.iter().filter(|route| front.is_claimed_by(route)) {
            for name in route.addresses().filter(|each| each.parse::<IpAddr>().is_err()) {
                if self.addresses_of(name)?.iter().any(|address| front.names.contains(&address.to_string())) {
                    return Ok(Some(route));
                }
            }
        }
        Ok(None)
    }

    /// From the controller's pods. Without those, a backend's own faults show from anywhere inside.
    fn to_backends(&self, route: &Route, controller: &[Pod], cluster: &Cluster) -> Vec<Onward> {
        let from_controller = controller_sources(self.recording, controller);
        let is_outside =
            |host: &str| self.setup.sources.iter().any(|own| own.host == host && own.is_outside());
        let backends = route.backends.iter().map(|(object, service)| {
            let mut sources = from_controller.clone();
            if sources.is_empty() {
                sources = self.default_sources(service, cluster);
                sources.retain(|source| !is_outside(&source.host));
            }
            Onward { role: Role::Backend(object.clone()), service: service.clone(), sources }
        });
        backends.collect()
    }

    fn default_sources(&self, service: &Service, cluster: &Cluster) -> Vec<Source> {
        let subject =
            Subject { goal: Goal::Service, service: Some(service.clone()), cluster: cluster.clone() };
        sources::defaults(self.recording, &subject)
    }
}

/// One pod on each node that has an agent.
fn controller_sources(recording: &Recording, pods: &[Pod]) -> Vec<Source> {
    pods.iter()
        .filter_map(|pod| sources::pod(recording, pod))
        .filter(|source| recording.is_live(&source.host))
        .unique_by(|source| source.host.clone())
        .take(MAX_CONTROLLER_PODS)
        .collect()
}

/// What to say of a route that names the host, while the call goes elsewhere.
fn not_taken(front: &Front, route: &Route) -> StepEntry {
    let served = match route.addresses().collect_vec()[..] {
        [] => "has no address".to_owned(),
        ref addresses => format!("is served at {}", list(addresses)),
    };
    StepEntry::Untested(format!(
        "The call goes to {}. {} names the same host but {served}, so it was not followed. A CDN or NAT may \
         lie between, or the DNS record may be wrong. `nettrace ingress` traces that route.",
        list(front.names.iter().filter(|each| each.parse::<IpAddr>().is_ok())),
        list(route.routing.rules.iter().map(|rule| &rule.object).unique())
    ))
}

/// What to say where no rule matches.
fn unrouted(front: &Front, routes: &Routes) -> Option<StepEntry> {
    let is_web = front.is_web();
    let is_controller = routes.is_looked_up
        && (front.pods.iter().any(is_known_proxy)
            || (is_web && front.names.iter().any(|name| routes.addresses.contains(name))));
    let gaps = routes.unread.as_ref().filter(|_| is_web || is_controller);
    Some(match (is_controller, gaps) {
        (true, Some(gaps)) => StepEntry::Untested(format!(
            "An Ingress controller answers, and its routes could not be followed: {gaps}."
        )),
        (true, None) => StepEntry::Untested(
            "An Ingress controller answers, and no Ingress or HTTPRoute matches this host and path. It \
             gives 404, unless it has a route of its own kind."
                .to_owned(),
        ),
        (false, Some(gaps)) => StepEntry::Unchecked(format!(
            "Whether an Ingress or an HTTPRoute stands behind this address was not checked: {gaps}."
        )),
        (false, None) => return None,
    })
}
