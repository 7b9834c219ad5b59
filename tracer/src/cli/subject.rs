//! Resolves the target, with as much help as the API gives.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, anyhow, bail, ensure};

use super::args::Flags;
use crate::{
    cluster::{Api, Unavailable, from_rules},
    model::{
        Cluster, Endpoint, EndpointState, Fact, Goal, Pod, PodPort, Protocol, Query, Service,
        ServiceSelector, Subject,
    },
    names,
    recording::Recording,
    target::{Port, Target},
    words::list,
};

/// A subject whose Service may still have to be read from the nodes.
pub struct Draft {
    pub subject: Subject,
    /// `None` if it does not answer at all.
    pub api: Option<Api>,
    /// Why the API did not say what the target is.
    unresolved: Option<String>,
}

impl Draft {
    pub async fn resolve(target: &Target, flags: &Flags) -> Result<Self> {
        let goal = match target {
            Target::Address { host, port, protocol } => {
                Goal::Address { to: first_address(host, *port).await?, protocol: *protocol }
            }
            Target::Everything => Goal::Everything,
            Target::Node(name) => Goal::Node(name.clone()),
            Target::Service(..) | Target::Pod(..) => Goal::Service,
        };
        let mut draft = Self {
            subject: Subject { goal, service: None, cluster: Cluster::default() },
            api: None,
            unresolved: None,
        };
        if let Err(error) = draft.ask_api(target, flags).await {
            let gap = error.downcast::<Unavailable>()?.to_string();
            ensure!(
                matches!(target, Target::Service(..) | Target::Address { .. } | Target::Everything),
                "only the API knows pods and nodes, and {gap}. `nettrace addr IP:PORT` needs no API"
            );
            draft.subject.cluster.note_gap(gap.clone());
            draft.unresolved = Some(gap);
        }
        Ok(draft)
    }

    async fn ask_api(&mut self, target: &Target, flags: &Flags) -> Result<()> {
        let api = Api::open(&flags.access()).await?;
        let subject = &mut self.subject;
        match api.nodes().await {
            Ok(nodes) => subject.cluster.nodes = nodes,
            Err(gap) if gap.is_refusal() && !matches!(target, Target::Node(_)) => {
                subject.cluster.note_gap(gap.to_string());
            }
            Err(gap) => bail!(gap),
        }
        subject.cluster.context = Some(api.context.clone());
        let api = self.api.insert(api);
        match (target, &subject.goal) {
            (Target::Service(name, port), _) => {
                let service = narrowed(api.service(name).await?, port.as_ref())?;
                subject.service = Some(with_external_endpoints(service).await?);
            }
            (Target::Pod(name, port), _) => {
                let pod = api.pod(name).await?;
                ensure!(
                    !pod.addresses.is_empty(),
                    "pod {} has no address: it is {}",
                    pod.full_name(),
                    pod.unready.as_deref().unwrap_or("starting")
                );
                subject.cluster.pods.push(pod.clone());
                subject.goal = Goal::Pod { ports: ports_of(&pod, port.as_ref())?, pod: Box::new(pod) };
            }
            (Target::Node(name), _) => {
                let known = subject.cluster.nodes.iter().map(|node| node.name.as_str());
                let node = subject.cluster.node(name).with_context(|| {
                    format!(
                        "context {} has no node named {name}{}",
                        api.context,
                        names::suggestion(name, known)
                    )
                })?;
                ensure!(!node.addresses.is_empty(), "node {name} has registered no IP address");
            }
            (_, Goal::Address { to, protocol }) => {
                subject.service =
                    api.service_at(*to, *protocol, subject.cluster.nodes_with(to.ip()).count() == 1).await?;
            }
            (Target::Address { .. } | Target::Everything, _) => {}
        }
        Ok(())
    }

    /// What to ask each node before the trace.
    pub fn questions(&self, target: &Target) -> Vec<Query> {
        let pods = self.unresolved.as_ref().map(|_| Query::Pods);
        self.selector(target).map(Query::ProxyRules).into_iter().chain(pods).collect()
    }

    /// In IPVS, one node may know the name of a Service that the others know only by its address.
    pub fn second_question(&self, recording: &Recording) -> Option<Query> {
        self.unresolved.as_ref().and_then(|_| from_rules::named_in_ipvs(recording)).map(Query::ProxyRules)
    }

    /// Which of kube-proxy's rules bear on the target.
    fn selector(&self, target: &Target) -> Option<ServiceSelector> {
        match (&self.subject.service, target, &self.subject.goal) {
            (Some(service), ..) => Some(ServiceSelector::Known(service.identity())),
            (_, Target::Service(name, _), _) => Some(ServiceSelector::Name(name.name.clone())),
            (.., Goal::Address { to, .. }) if self.unresolved.is_some() => {
                Some(ServiceSelector::Address(*to))
            }
            _ => None,
        }
    }

    /// Takes from the nodes' rules what the API did not give.
    pub fn complete(mut self, target: &Target, recording: &Recording) -> Result<Subject> {
        for (node, _) in recording.known_hosts() {
            if let Some(Fact::Pods(pods)) = recording.fact(node, &Query::Pods) {
                let placed = pods.iter().map(|pod| Pod { node: Some(node.to_owned()), ..pod.clone() });
                self.subject.cluster.pods.extend(placed);
            }
        }
        match (&self.unresolved, target, &self.subject.goal) {
            (Some(gap), Target::Service(name, port), _) => {
                let service = from_rules::service(recording, name).map_err(|error| {
                    anyhow!("{error}{}{gap}, so the API was no help", super::output::LINE_BREAK)
                })?;
                self.subject.service = Some(narrowed(service, port.as_ref())?);
            }
            (Some(_), _, Goal::Address { to, protocol }) => {
                self.subject.service = from_rules::service_at(recording, *to, *protocol);
            }
            _ => {}
        }
        Ok(self.subject)
    }
}

async fn first_address(host: &str, port: u16) -> Result<SocketAddr> {
    let mut addresses =
        tokio::net::lookup_host((host, port)).await.with_context(|| format!("cannot resolve {host}"))?;
    let to = addresses.next().with_context(|| format!("{host} has no address"))?;
    ensure!(
        !to.ip().is_unspecified() && !to.ip().is_multicast(),
        "{} is not the address of one host",
        to.ip()
    );
    Ok(SocketAddr::new(to.ip().to_canonical(), port))
}

fn narrowed(mut service: Service, wanted: Option<&Port>) -> Result<Service> {
    let name = service.full_name();
    let described = service
        .ports
        .iter()
        .map(crate::model::ServicePort::to_string)
        .chain(service.unsupported_ports.iter().cloned());
    let all = list(described);
    if let Some(wanted) = wanted {
        service.ports.retain(|port| {
            [Some(port.port), port.node_port]
                .into_iter()
                .flatten()
                .any(|number| wanted.matches(&port.name, number, port.protocol))
        });
        service.unsupported_ports.retain(|port| {
            port.split('/').next() == Some(&wanted.name_or_number) && service.ports.is_empty()
        });
        ensure!(
            !service.ports.is_empty() || !service.unsupported_ports.is_empty(),
            "Service {name} has no port {wanted}. It has {all}"
        );
    }
    match &service.external_name {
        _ if !service.ports.is_empty() => Ok(service),
        _ if !service.unsupported_ports.is_empty() => bail!(
            "Service {name} has {}, and only TCP and UDP can be traced",
            list(&service.unsupported_ports)
        ),
        Some(host) => bail!(
            "Service {name} is a DNS alias for {host}, and names no port: use `nettrace addr {host}:PORT`"
        ),
        None => bail!("Service {name} has no ports: trace one of its pods with `nettrace pod NAME:PORT`"),
    }
}

/// An ExternalName is a DNS alias, so its one endpoint is whatever the name resolves to.
async fn with_external_endpoints(mut service: Service) -> Result<Service> {
    let Some(host) = service.external_name.clone().filter(|_| service.kind == "ExternalName") else {
        return Ok(service);
    };
    let name = service.full_name();
    for port in &mut service.ports {
        let address = first_address(&host, port.port)
            .await
            .with_context(|| format!("Service {name} is a DNS alias"))?;
        port.endpoints = vec![Endpoint { address, pod: None, node: None, state: EndpointState::Ready }];
    }
    Ok(service)
}

fn ports_of(pod: &Pod, wanted: Option<&Port>) -> Result<Vec<PodPort>> {
    let Some(wanted) = wanted else { return Ok(pod.ports.clone()) };
    let declared: Vec<PodPort> = pod
        .ports
        .iter()
        .filter(|port| wanted.matches(&port.name, port.port, port.protocol))
        .cloned()
        .collect();
    if !declared.is_empty() {
        return Ok(declared);
    }
    // A pod may listen on a port that it does not declare.
    let names = list(pod.ports.iter().map(|port| &port.name).filter(|name| !name.is_empty()));
    let port = wanted
        .name_or_number
        .parse()
        .ok()
        .with_context(|| format!("pod {} has no port named {wanted}. It has {names}", pod.full_name()))?;
    Ok(vec![PodPort {
        name: String::new(),
        protocol: wanted.protocol.unwrap_or(Protocol::Tcp),
        port,
        host_port: None,
    }])
}
