//! Resolves the target, with as much help as the API gives.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use futures_util::future::OptionFuture;
use nettrace_core::{
    case::from_rules,
    model::{
        ApiCaller, CLUSTER_DNS_NAME, Cluster, ControlPlane, DnsSetup, Fact, Goal, HostName, Pod, Protocol,
        Query, Service, ServiceSelector, Subject,
    },
    names::{self, Name},
    plan::Routes,
    recording::{Mode, Recording},
    target::{Call, Origin, Port, Target, TypedUrl},
};
use tokio::time::{Instant, timeout_at};

use super::{ingress, names as dns_names, ports};
use crate::{
    LINE_BREAK,
    cluster::{Api, Unavailable},
    flags::Flags,
};

/// A subject whose Service may still have to be read from the nodes.
pub struct Draft {
    /// Never [`Target::ServiceAt`].
    pub target: Target,
    pub subject: Subject,
    /// `None` if it does not answer at all.
    pub api: Option<Api>,
    /// When the API's share of the time began.
    pub started: Instant,
    /// The names that the sources are to resolve, if any. It has no clients yet.
    pub dns: Option<DnsSetup>,
    pub routes: Routes,
    /// `None` unless the API server is to be a source.
    pub control_plane: Option<ControlPlane>,
    /// What was not checked, in sentences.
    pub unchecked: Vec<String>,
    /// What to type for this target, where that is not the target's own spelling.
    pub words: Option<String>,
    pub is_proxy_url: bool,
    /// Why the API did not say what the target is.
    unresolved: Option<String>,
    /// Has the address's port as a NodePort. Only the agents know all of a node's addresses.
    on_node_port: Option<Service>,
}

impl Draft {
    pub async fn resolve(
        Call { target, name, url, is_proxy_url }: &Call,
        mode: Mode,
        flags: &Flags,
    ) -> Result<Self> {
        let api = split(Api::open(&flags.access()).await)?;
        let started = Instant::now();
        // The rest of the share is for the pods around the target.
        let deadline = started + flags.lookup_time() * 4 / 5;
        let hurried = api.clone().map(|api| api.until(deadline));
        let target = match target {
            Target::ServiceAt(address, port) => named(*address, port.as_ref(), hurried.as_ref()).await?,
            other => other.clone(),
        };
        let goal = match &target {
            Target::Dns(name) => Goal::Name { name: name.clone(), port: None },
            Target::Address { host, port, protocol } if mode == Mode::Trace && is_name(host) => Goal::Name {
                name: HostName { name: host.clone(), record: None },
                port: Some((*protocol, *port)),
            },
            Target::Address { host, port, protocol } => {
                let hint = |error: anyhow::Error| match Target::service(&format!("{host}:{port}"), None) {
                    Ok(service @ Target::Service(..))
                        if host.matches('.').count() < 2 || host.contains(".svc.") =>
                    {
                        anyhow!("{error:#}. If it is a Service, use `nettrace {service}`")
                    }
                    _ => error,
                };
                Goal::Address {
                    to: first_address(host, *port, deadline).await.map_err(hint)?,
                    protocol: *protocol,
                }
            }
            Target::Everything => Goal::Everything,
            Target::Node(name) => Goal::Node(name.clone()),
            Target::Service(..) | Target::ServiceAt(..) | Target::Pod(..) | Target::Ingress(..) => {
                Goal::Service
            }
        };
        let name = if let Goal::Name { name, .. } = &goal { Some(name) } else { name.as_ref() };
        let dns = name.cloned().map(dns_names::for_name);
        let subject = Subject { goal, service: None, cluster: Cluster::default() };
        let mut draft = Self {
            target,
            subject,
            api: api.ok(),
            started,
            dns,
            routes: Routes::default(),
            control_plane: None,
            unchecked: Vec::new(),
            words: None,
            is_proxy_url: *is_proxy_url,
            unresolved: None,
            on_node_port: None,
        };
        let asked = match hurried {
            Ok(api) => {
                let (target, is_trace) = (draft.target.clone(), mode == Mode::Trace);
                let may_be_called = is_trace
                    && flags.from.iter().all(|origin| *origin == Origin::ApiServer)
                    && (matches!(target, Target::Service(..))
                        || matches!(draft.subject.goal, Goal::Address { .. }));
                let (asked, routes, callers) = tokio::join!(
                    draft.ask(&api, deadline, mode, flags),
                    OptionFuture::from(
                        routed_host(&target, url.as_ref())
                            .filter(|_| is_trace)
                            .map(|host| ingress::for_call(&api, host, url.as_ref()))
                    ),
                    OptionFuture::from(may_be_called.then(|| api.api_callers()))
                );
                let asked = split(asked)?;
                // A role in one namespace may read its routes, and not the cluster's DNS.
                draft.routes =
                    routes.filter(|own| asked.is_ok() || !own.matching.is_empty()).unwrap_or(draft.routes);
                if asked.is_ok() {
                    draft.add_control_plane(&api, callers.unwrap_or_default(), flags).await;
                }
                asked
            }
            Err(gap) => Err(gap),
        };
        if let Err(gap) = asked {
            ensure!(
                !matches!(draft.target, Target::Pod(..) | Target::Node(_)),
                "only the API knows pods and nodes, and {gap}. `nettrace addr IP:PORT` needs no API"
            );
            ensure!(!matches!(draft.target, Target::Ingress(..)), "only the API knows Ingresses, and {gap}");
            ensure!(!flags.from.contains(&Origin::ApiServer), "--from apiserver needs the API, and {gap}");
            draft.subject.cluster.note_gap(gap.to_string());
            draft.unresolved = Some(gap.to_string());
        }
        Ok(draft)
    }

    async fn add_control_plane(
        &mut self,
        api: &Api,
        (all, unread): (Vec<(Name, ApiCaller)>, Vec<Unavailable>),
        flags: &Flags,
    ) {
        let callers = self
            .subject
            .service
            .as_ref()
            .map(|service| ApiCaller::of_service(&all, service))
            .unwrap_or_default();
        if !callers.is_empty() || flags.from.contains(&Origin::ApiServer) {
            self.control_plane = Some(api.control_plane(callers).await);
        } else if !unread.is_empty() && self.subject.service.is_some() {
            self.unchecked.push(format!(
                "Whether the API server calls this Service, as for a webhook, was not checked: {}.",
                in_words(&unread)
            ));
        }
    }

    /// For the nodes and the target at once, so that a failure of one does not cost the other.
    async fn ask(&mut self, api: &Api, deadline: Instant, mode: Mode, flags: &Flags) -> Result<()> {
        let (nodes, found) = tokio::join!(api.nodes(), self.look_up(api, deadline, mode, flags));
        let cluster = &mut self.subject.cluster;
        let has_answered = !matches!(self.target, Target::Everything)
            && !found
                .as_ref()
                .is_err_and(|error| matches!(error.downcast_ref(), Some(Unavailable::Silent(_))));
        match nodes {
            Ok(nodes) => cluster.nodes = nodes,
            Err(gap) if (gap.is_refusal() || has_answered) && !matches!(self.target, Target::Node(_)) => {
                cluster.note_gap(gap.to_string());
            }
            Err(gap) => {
                self.api = None;
                bail!(gap);
            }
        }
        cluster.context = Some(api.context.clone());
        match &self.subject.goal {
            Goal::Node(name) => {
                let near = || names::suggestion(name, cluster.nodes.iter().map(|node| node.name.as_str()));
                let node = cluster
                    .node(name)
                    .with_context(|| format!("context {} has no node named {name}{}", api.context, near()))?;
                ensure!(!node.addresses.is_empty(), "node {name} has registered no IP address");
            }
            Goal::Address { to, .. } => {
                let holders = cluster.nodes_with(to.ip()).count();
                // An address that several nodes have registered leads to none in particular.
                let on_node_port = self.on_node_port.take_if(|_| holders > 0).filter(|_| holders == 1);
                self.subject.service = self.subject.service.take().or(on_node_port);
            }
            _ => {}
        }
        found
    }

    async fn look_up(&mut self, api: &Api, deadline: Instant, mode: Mode, flags: &Flags) -> Result<()> {
        if let Target::Service(name, port) = self.target.clone() {
            self.look_up_service((&name, port), api, deadline, mode, flags).await?;
        }
        let subject = &mut self.subject;
        match (&self.target, &subject.goal) {
            (Target::Service(..), _) => {}
            (Target::Pod(name, port), _) => {
                let pod = api.pod(name).await?;
                let state = pod.unready.as_deref().unwrap_or("starting");
                ensure!(
                    !pod.addresses.is_empty() || mode == Mode::Trace,
                    "pod {} has no address: it is {state}",
                    pod.full_name()
                );
                subject.cluster.pods.push(pod.clone());
                subject.goal = Goal::Pod { ports: ports::of_pod(&pod, port.as_ref())?, pod: Box::new(pod) };
            }
            (Target::Ingress(kind, name), _) => {
                let (object, routes) = ingress::named(api, *kind, name).await?;
                subject.service = routes.matching[0].service.clone().map(|mut service| {
                    service
                        .ports
                        .retain(|port| port.protocol == Protocol::Tcp && [80, 443].contains(&port.port));
                    service
                });
                (subject.goal, self.routes) = (Goal::Ingress(object), routes);
            }
            (_, &Goal::Address { to, protocol }) => {
                let at_address = |service: Service| service.at(to, protocol);
                let at_node_port = |service: Service| service.at_node_port(to.port(), protocol);
                let off_port = |service: Service| service.lacks_port(to, protocol).then_some(service);
                let without_port;
                [subject.service, self.on_node_port, without_port] =
                    api.find_services([&at_address, &at_node_port, &off_port]).await?;
                subject.cluster.services_without_port.extend(without_port);
            }
            _ => {}
        }
        let service = subject
            .service
            .as_ref()
            .filter(|service| mode == Mode::Trace && subject.goal == Goal::Service && service.serves_dns());
        if self.dns.is_none() && service.is_none() {
            return Ok(());
        }
        let mut dns = self.dns.take().unwrap_or_default();
        let found = dns_names::look_up(api, &mut dns).await;
        if service.is_some_and(|service| {
            dns.cluster_dns().is_some_and(|own| own.cluster_ips == service.cluster_ips)
        }) {
            dns_names::add_own_test(&mut dns);
        }
        self.dns = Some(dns).filter(|dns| !dns.names.is_empty());
        match found {
            Err(gap) if subject.service.is_some() => subject.cluster.note_gap(gap.to_string()),
            found => found?,
        }
        Ok(())
    }

    /// Those that the names and the routes lead to, whose nodes are worth an agent.
    pub fn related_services(&self) -> Vec<Service> {
        let of_names = self.dns.iter().flat_map(|dns| dns.services.iter().take(1).chain(&dns.namesakes));
        let others = self.dns.iter().flat_map(|dns| dns.services.iter().skip(1));
        self.routes.services().chain(of_names).chain(others).cloned().collect()
    }

    /// Adds the pods and policies around the target, the pods on these nodes, and those of the related Services.
    pub async fn add_surroundings(&mut self, api: &Api, nodes: &[String]) {
        let (service, related) = (self.likely_service().cloned(), self.related_services());
        let cluster = &mut self.subject.cluster;
        let ((), behind) = tokio::join!(
            api.add_surroundings(cluster, service.as_ref(), nodes),
            api.pods_behind_all(&related)
        );
        cluster.add_pods(behind);
    }

    /// Those of the controller and of the API servers.
    pub fn related_nodes(&self) -> Vec<String> {
        let addresses = self.control_plane.iter().flat_map(|plane| &plane.addresses);
        let of_api = addresses
            .flat_map(|&address| self.subject.cluster.nodes_with(address))
            .map(|node| node.name.clone());
        self.routes.pods().filter_map(|pod| pod.node.clone()).chain(of_api).collect()
    }

    /// The Service that the target is, or may turn out to be.
    pub fn likely_service(&self) -> Option<&Service> {
        self.subject.service.as_ref().or(self.on_node_port.as_ref())
    }

    /// What to ask each node before the trace.
    pub fn questions(&self) -> Vec<Query> {
        let selector = match (self.likely_service(), &self.target, &self.subject.goal) {
            (Some(service), ..) => Some(ServiceSelector::Known(service.identity())),
            (_, Target::Service(name, _), _) => Some(ServiceSelector::Name(name.name.clone())),
            (.., Goal::Address { to, .. }) if self.unresolved.is_some() => {
                Some(ServiceSelector::Address(*to))
            }
            (.., Goal::Name { .. }) if self.unresolved.is_some() => {
                Some(ServiceSelector::Name(CLUSTER_DNS_NAME.to_owned()))
            }
            _ => None,
        };
        selector
            .map(Query::ProxyRules)
            .into_iter()
            .chain(self.dns.as_ref().and_then(|dns| Query::rules_of(&dns.services)))
            .chain(self.unresolved.as_ref().map(|_| Query::Pods))
            .chain(
                self.unresolved
                    .as_ref()
                    .filter(|gap| {
                        *gap == Cluster::NO_KUBECONFIG && !matches!(self.target, Target::Service(..))
                    })
                    .map(|_| Query::Containers),
            )
            .collect()
    }

    /// In IPVS, one node may know the name of a Service that the others know only by its address.
    pub fn second_question(&self, recording: &Recording) -> Option<Query> {
        self.unresolved.as_ref().and_then(|_| from_rules::named_in_ipvs(recording)).map(Query::ProxyRules)
    }

    /// Takes from the nodes' rules what the API did not give.
    pub fn complete(mut self, recording: &Recording) -> Result<(Subject, Option<DnsSetup>)> {
        for (node, _) in recording.known_hosts() {
            if let Some(Fact::Pods(pods)) = recording.fact(node, &Query::Pods) {
                let placed = pods.iter().map(|pod| Pod { node: Some(node.to_owned()), ..pod.clone() });
                self.subject.cluster.pods.extend(placed);
            }
        }
        match (&self.unresolved, &self.target, &self.subject.goal) {
            (Some(gap), Target::Service(name, port), _) => {
                let service = from_rules::service(recording, name)
                    .map_err(|error| anyhow!("{error}{LINE_BREAK}{gap}, so the API was no help"))?;
                let narrowed = ports::of_service(service.clone(), port.as_ref())?;
                if narrowed.serves_dns() && service.name == CLUSTER_DNS_NAME {
                    let dns = self.dns.get_or_insert_default();
                    (dns.services, dns.has_cluster_dns) = (vec![service], true);
                    dns_names::add_own_test(dns);
                }
                self.subject.service = Some(narrowed);
            }
            (Some(_), _, Goal::Name { .. }) => {
                let name =
                    Name { namespace: Some("kube-system".to_owned()), name: CLUSTER_DNS_NAME.to_owned() };
                if let (Some(dns), Ok(service)) = (&mut self.dns, from_rules::service(recording, &name)) {
                    (dns.services, dns.has_cluster_dns) = (vec![service], true);
                }
            }
            (Some(_), _, Goal::Address { to, protocol }) => {
                self.subject.service = from_rules::service_at(recording, *to, *protocol);
            }
            (None, _, Goal::Address { to, .. })
                if recording.known_hosts().any(|(name, host)| {
                    (to.ip().is_loopback() || recording.owner(to.ip()).is_some() && host.netns.has(to.ip()))
                        && self.subject.cluster.node(name).is_some()
                }) =>
            {
                self.subject.service = self.subject.service.or(self.on_node_port);
            }
            _ => {}
        }
        Ok((self.subject, self.dns))
    }
}

/// The host by which a controller would route the call.
fn routed_host<'c>(target: &'c Target, url: Option<&'c TypedUrl>) -> Option<&'c str> {
    match (url, target) {
        (Some(TypedUrl { url, private, .. }), _) => {
            let given = private.host().and_then(|value| value.split(':').next());
            Some(given.unwrap_or(&url.host))
        }
        (None, Target::Address { host, protocol: Protocol::Tcp, .. }) if is_name(host) => Some(host),
        _ => None,
    }
}

/// As a clause.
pub fn in_words(gaps: &[Unavailable]) -> String {
    Cluster { gaps: gaps.iter().map(ToString::to_string).collect(), ..Cluster::default() }.describe_gaps()
}

/// The C library reads more than the usual spellings as addresses, such as `127.1`.
fn is_name(host: &str) -> bool {
    host.parse::<IpAddr>().is_err() && !host.chars().all(|c| c.is_ascii_digit() || c == '.')
}

/// Tells what ends the trace from what only leaves a gap.
fn split<T>(result: Result<T>) -> Result<Result<T, Unavailable>> {
    result.map(Ok).or_else(|error| error.downcast().map(Err))
}

/// The Service that has this address, or else the address itself.
async fn named(address: IpAddr, port: Option<&Port>, api: Result<&Api, &Unavailable>) -> Result<Target> {
    let found = match api {
        Ok(api) => {
            api.find_services([&|service: Service| service.has_address(address).then_some(service)]).await
        }
        Err(gap) => Err(gap.clone()),
    };
    let example = SocketAddr::new(address, 443);
    match (found, port.and_then(|port| Some((port.name_or_number.parse().ok()?, port.protocol)))) {
        (Ok([Some(service)]), _) => Ok(Target::Service(Name::of(&service), port.cloned())),
        (_, Some((port, protocol))) => Ok(Target::Address {
            host: address.to_string(),
            port,
            protocol: protocol.unwrap_or(Protocol::Tcp),
        }),
        (Ok(_), None) => bail!("no Service has the address {address}, so it needs a port, as in {example}"),
        (Err(gap), None) => bail!("{address} needs a port, as in {example}, because {gap}"),
    }
}

pub(super) async fn first_address(host: &str, port: u16, deadline: Instant) -> Result<SocketAddr> {
    let lookup = timeout_at(deadline, tokio::net::lookup_host((host, port))).await;
    let mut addresses =
        lookup.unwrap_or_else(|late| Err(late.into())).with_context(|| format!("cannot resolve {host}"))?;
    let to = addresses.next().with_context(|| format!("{host} has no address"))?;
    ensure!(
        !to.ip().is_unspecified() && !to.ip().is_multicast(),
        "{} is not the address of one host",
        to.ip()
    );
    Ok(SocketAddr::new(to.ip().to_canonical(), port))
}
