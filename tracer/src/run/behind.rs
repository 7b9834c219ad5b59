//! The way behind what answers for the destination: a load balancer that is a proxy, and an Ingress controller.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    model::{Cluster, DnsAnswer, Goal, Pod, Protocol, Service, Source, Subject},
    plan::{calls, sources},
    recording::{Part, Recording, Role, StepEntry},
    words::list,
};
use tokio::time::{Instant, timeout_at};

use super::steps::Steps;
use crate::{
    cluster::ingresses::is_known_proxy,
    collector::Fleet,
    resolve::{
        ingress::{self, Route, Routes},
        sources::{Start, source_on_node},
        target::in_words,
    },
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
                        |service| ingress::serving(service, cluster.pods.clone()),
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

    /// Whether the route's load balancer has only a name, which resolves to an address that the clients call.
    async fn is_balancer_of(&self, route: &Route, deadline: Instant) -> bool {
        for name in route.addresses().filter(|each| each.parse::<IpAddr>().is_err()) {
            if let Ok(Ok(mut found)) = timeout_at(deadline, tokio::net::lookup_host((name.as_str(), 0))).await
                && found.any(|address| self.names.contains(&address.ip().to_string()))
            {
                return true;
            }
        }
        false
    }

    /// The route that the call takes. That an object names the host is not enough: anyone can write one.
    async fn route<'r>(&self, routes: &'r Routes, deadline: Instant) -> Option<&'r Route> {
        let own = routes.matching.iter().find(|route| self.is_controller_of(route));
        if let Some(route) = own.or_else(|| routes.matching.iter().find(|route| self.may_lead_to(route))) {
            return Some(route);
        }
        for route in routes.matching.iter().filter(|route| self.is_claimed_by(route)) {
            if self.is_balancer_of(route, deadline).await {
                return Some(route);
            }
        }
        None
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

impl Steps<'_> {
    /// A Service's balancer that has only a name, or that is a proxy, is called by the clients that `--from` names.
    pub async fn open_balancer(&self, fleet: &mut Fleet, deadline: Instant) -> Result<()> {
        let (subject, clients) =
            (&self.setup.subject, self.setup.sources.iter().filter(|source| source.is_named_client()));
        let clients = clients.cloned().collect_vec();
        let Some(service) =
            subject.service.as_ref().filter(|_| subject.goal == Goal::Service && !clients.is_empty())
        else {
            return Ok(());
        };
        let mut addresses: Vec<SocketAddr> = Vec::new();
        for (name, port) in itertools::iproduct!(&service.proxying_balancers, &service.ports)
            .filter(|(_, port)| port.protocol == Protocol::Tcp)
        {
            let Ok(Ok(found)) =
                timeout_at(deadline, tokio::net::lookup_host((name.as_str(), port.port))).await
            else {
                let why = format!(
                    "The load balancer's name {name} does not resolve on this machine, so it was not \
                     called. `nettrace dns` traces that lookup."
                );
                return fleet.record_step(StepEntry::Untested(why));
            };
            addresses.extend(found.sorted().take(MAX_BALANCER_ADDRESSES));
        }
        // An outside client seldom has both IP versions.
        let ipv6 = addresses.iter().all(SocketAddr::is_ipv6);
        let calls = addresses.into_iter().filter(|to| to.is_ipv6() == ipv6).map(|to| (to, clients.clone()));
        self.open_calls(fleet, calls.collect(), Protocol::Tcp, deadline).await
    }

    /// Opens a part for the Service behind a balancer, and one for each backend of a route.
    pub async fn open_behind(&self, fleet: &mut Fleet, routes: &Routes, deadline: Instant) -> Result<()> {
        let (mut front, mut cluster) = (Front::of(&fleet.recording), self.setup.subject.cluster.clone());
        let mut parts: Vec<(Role, Service, Vec<Source>)> = Vec::new();
        let is_proxied = fleet.recording.steps.call.as_ref().is_some_and(|call| call.proxy.is_some());
        if let Some((name, service)) = self.balanced(&front, deadline).await.filter(|_| !is_proxied) {
            if let Some(api) = self.api {
                cluster.add_pods(api.until(deadline).pods_behind_all(std::slice::from_ref(&service)).await);
            }
            (front.pods, front.service) =
                (ingress::serving(&service, cluster.pods.clone()), Some(service.clone()));
            let subject =
                Subject { goal: Goal::Service, service: Some(service.clone()), cluster: cluster.clone() };
            let mut nodes = sources::defaults(&fleet.recording, &subject);
            nodes.retain(|source| cluster.node(&source.name).is_some());
            if nodes.is_empty() {
                let why = format!(
                    "The load balancer {name} answers handshakes by itself, and no node has an agent to \
                     test the Service behind it."
                );
                fleet.record_step(StepEntry::Untested(why))?;
            } else {
                parts.push((Role::BehindBalancer(name), service, nodes));
            }
        }

        let route = match self.setup.subject.goal {
            Goal::Ingress(_) => routes.matching.first(),
            _ => front.route(routes, deadline).await,
        };
        if let Some(route) = route {
            let pods = if front.pods.is_empty() { &route.pods } else { &front.pods };
            cluster.add_pods(pods.iter().cloned());
            let controller =
                pods.iter().filter_map(|pod| Some((pod.full_name(), pod.node.clone()?))).collect();
            fleet.record_step(StepEntry::Routing(nettrace_core::model::Routing {
                controller,
                ..route.routing.clone()
            }))?;
            let from_controller = controller_sources(&fleet.recording, pods);
            parts.extend(route.backends.iter().map(|(object, service)| {
                let subject =
                    Subject { goal: Goal::Service, service: Some(service.clone()), cluster: cluster.clone() };
                // The backend's own faults show from anywhere.
                let sources = if from_controller.is_empty() {
                    let all = sources::defaults(&fleet.recording, &subject).into_iter();
                    all.filter(|source| {
                        !self.setup.sources.iter().any(|own| {
                            own.host == source.host && nettrace_core::plan::probes::is_outside(own)
                        })
                    })
                    .collect()
                } else {
                    from_controller.clone()
                };
                (Role::Backend(object.clone()), service.clone(), sources)
            }));
        } else if let Some(route) = routes.matching.iter().find(|route| front.is_claimed_by(route)) {
            fleet.record_step(not_taken(&front, route))?;
        } else if let Some(entry) = unrouted(&front, routes).filter(|_| !is_proxied) {
            fleet.record_step(entry)?;
        }
        self.open_roles(fleet, &cluster, parts, deadline).await
    }

    async fn open_roles(
        &self,
        fleet: &mut Fleet,
        cluster: &Cluster,
        roles: Vec<(Role, Service, Vec<Source>)>,
        deadline: Instant,
    ) -> Result<()> {
        let mut parts: Vec<Part> = Vec::new();
        for (role, service, sources) in roles {
            let part = calls::part(
                &fleet.recording,
                (self.setup, cluster),
                parts.len(),
                (Goal::Service, Some(service)),
                sources,
            );
            fleet.record_step(StepEntry::Role(part.index, role))?;
            parts.push(part);
        }
        if parts.is_empty() { Ok(()) } else { Self::open(fleet, parts, deadline).await }
    }

    /// The Service whose balancer the clients have called, with that balancer's name.
    async fn balanced(&self, front: &Front, deadline: Instant) -> Option<(String, Service)> {
        let (subject, port) = (&self.setup.subject, front.port.filter(|_| front.service.is_none())?);
        if let Some(service) = subject.service.as_ref().filter(|_| subject.goal == Goal::Service) {
            return Some((service.proxying_balancers.first()?.clone(), service.clone()));
        }
        let name = |service: &Service| {
            service.proxying_balancers.iter().find(|own| front.names.contains(&own.to_lowercase())).cloned()
        };
        let narrowed = |mut service: Service| {
            service.ports.retain(|own| (own.protocol, own.port) == (Protocol::Tcp, port));
            (name(&service).is_some() && !service.ports.is_empty()).then_some(service)
        };
        let api = self.api.filter(|_| subject.cluster.context.is_some())?.until(deadline);
        let [service] = api.find_services([&narrowed]).await.ok()?;
        service.and_then(|service| Some((name(&service)?, service)))
    }
}

/// One pod on each node that has an agent.
fn controller_sources(recording: &Recording, pods: &[Pod]) -> Vec<Source> {
    let sources =
        pods.iter().filter_map(|pod| source_on_node(recording, &Start::Pod(Box::new(pod.clone()))).ok()?);
    sources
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
    let gaps = (!routes.unread.is_empty() && (is_web || is_controller)).then(|| in_words(&routes.unread));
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
