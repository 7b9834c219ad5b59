//! Finds the Service that a target names, or what a client gets in its place.

use anyhow::{Context as _, Result};
use nettrace_core::{
    model::{Cluster, Endpoint, EndpointState, Goal, Service},
    names::Name,
    recording::Mode,
    target::{Port, Target},
};
use tokio::time::Instant;

use super::{
    aliases, ports,
    sources::Start,
    target::{Draft, first_address},
};
use crate::{
    cluster::{Api, Unavailable},
    flags::Flags,
};

impl Draft {
    pub(super) async fn look_up_service(
        &mut self,
        (name, port): (&Name, Option<Port>),
        api: &Api,
        deadline: Instant,
        mode: Mode,
        flags: &Flags,
    ) -> Result<()> {
        let subject = &mut self.subject;
        let mut service = match service_named(api, name, self.dns.is_some(), flags).await {
            Err(error) if mode == Mode::Trace && !error.is::<Unavailable>() => {
                subject.service = Some(Box::pin(api.missed_service(name)).await.ok_or(error)?);
                self.dns = None;
                return Ok(());
            }
            found => found?,
        };
        // A port in a client's own URL is no slip of the user's.
        if let Some((to, protocol)) =
            ports::missing(&service, port.as_ref()).filter(|_| self.dns.is_some() && mode == Mode::Trace)
        {
            subject.goal = Goal::Address { to, protocol };
            subject.cluster.services_without_port = vec![service];
            self.dns = None;
            return Ok(());
        }
        let is_resolved_by_client = self.dns.is_some() && mode == Mode::Trace && !service.ports.is_empty();
        if !is_resolved_by_client && let Some(aliased) = aliases::service_behind(api, &service).await? {
            self.unchecked.push(format!(
                "Service {} is a DNS alias of {}, which was traced in its place. The alias's own \
                         look-up was not tested.",
                service.full_name(),
                aliased.full_name()
            ));
            service = aliased;
        }
        let service = ports::of_service(service, port.as_ref())?;
        let client_name = self.dns.as_mut().and_then(|dns| dns.names.first_mut());
        // An alias leads wherever the client's DNS says, which this machine's may not know.
        if let (Some(name), Mode::Trace, "ExternalName", [port]) =
            (client_name, mode, service.kind.as_str(), &service.ports[..])
        {
            if name.name == service.name
                && clients_namespace(api, flags).await.as_ref() != Some(&service.namespace)
            {
                name.name = format!("{}.{}", service.name, service.namespace);
            }
            subject.goal = Goal::Name { name: name.clone(), port: Some((port.protocol, port.port)) };
            self.target =
                Target::Address { host: name.name.clone(), port: port.port, protocol: port.protocol };
        } else {
            subject.service = Some(with_external_endpoints(service, deadline).await?);
        }
        Ok(())
    }
}

/// Where several namespaces have the name, a client means that of its own.
async fn service_named(api: &Api, name: &Name, is_clients: bool, flags: &Flags) -> Result<Service> {
    let found = api.service(name).await;
    if found.is_ok() || !is_clients || name.namespace.is_some() {
        return found;
    }
    let Some(namespace) = clients_namespace(api, flags).await else { return found };
    api.service(&Name { namespace: Some(namespace), ..name.clone() }).await.or(found)
}

/// The namespace of the first pod that `--from` names.
async fn clients_namespace(api: &Api, flags: &Flags) -> Option<String> {
    let origin = flags.from.iter().find(|origin| origin.is_pods())?;
    match Start::resolve(origin, Mode::Trace, Some(api), &mut Cluster::default(), flags).await.as_deref() {
        Ok([Start::Pod(pod), ..]) => Some(pod.namespace.clone()),
        _ => None,
    }
}

/// An ExternalName is a DNS alias, so its one endpoint is whatever the name resolves to.
async fn with_external_endpoints(mut service: Service, deadline: Instant) -> Result<Service> {
    let Some(host) = service.external_name.clone().filter(|_| service.kind == "ExternalName") else {
        return Ok(service);
    };
    let name = service.full_name();
    for port in &mut service.ports {
        let address = first_address(&host, port.port, deadline)
            .await
            .with_context(|| format!("Service {name} is a DNS alias"))?;
        port.endpoints =
            vec![Endpoint { address, pod: None, node: None, state: EndpointState::Ready, slice: None }];
    }
    Ok(service)
}
