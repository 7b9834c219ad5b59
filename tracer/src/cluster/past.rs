//! What the API adds to the nodes' records: its Events and last writes, and the cluster that a policy would meet.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context as _, Result};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Event, Namespace, Service},
        networking::v1::NetworkPolicy,
    },
    jiff::Timestamp,
};
use kube::{ResourceExt as _, api::ListParams};
use nettrace_core::{
    dataplane::policy_kinds,
    model::{ClusterChange, Listed, Period, PolicyProposal},
    plan::cni::Wanted,
    quoting::Mask,
};

use super::{
    Api,
    api::{Object, cached},
    convert,
    statements::objects::{last_seen, last_writer},
    surroundings::policy,
};

/// Of the Events that are no warnings, those that mark a pod's or a rollout's turns.
const TELLING_REASONS: [&str; 6] =
    ["Killing", "Started", "ScalingReplicaSet", "NodeNotReady", "NodeReady", "Rebooted"];

pub struct ClusterPast {
    pub changes: Vec<ClusterChange>,
    /// Each Service's addresses, with its name as `name.namespace`.
    pub services: BTreeMap<IpAddr, String>,
    pub unread: Vec<String>,
}

impl Api {
    pub async fn past(&self, period: Period) -> ClusterPast {
        let (events, services, policies, deployments) = tokio::join!(
            self.list_as(None, ListParams::default(), |event: Event| of_event(&event)),
            self.list_as(None, cached(), |service: Service| (
                last_write(&service),
                convert::service(service, &[])
            )),
            self.list_as(None, cached(), |policy: NetworkPolicy| last_write(&policy)),
            self.list_as(None, cached(), |deployment: Deployment| last_write(&deployment)),
        );
        let mut past = ClusterPast { changes: Vec::new(), services: BTreeMap::new(), unread: Vec::new() };
        for service in services.iter().flatten().map(|(_, service)| service) {
            let addresses = service.cluster_ips.iter().chain(service.outer_ips());
            past.services.extend(
                addresses.map(|&address| (address, format!("{}.{}", service.name, service.namespace))),
            );
        }
        let of_services = services.map(|all| all.into_iter().map(|(write, _)| write).collect());
        for listed in [events, of_services, policies, deployments] {
            match listed {
                Ok(all) => past.changes.extend(
                    all.into_iter().flatten().filter(|each| period.is_near(Period::at(each.time_ms), 0)),
                ),
                Err(why) => past.unread.push(why.to_string()),
            }
        }
        past
    }

    /// A policy may admit pods of any namespace, so all must be read.
    pub async fn complete(&self, proposal: &mut PolicyProposal) -> Result<()> {
        let wanted = Wanted { kinds: policy_kinds(), ..Wanted::default() };
        let (lists, others) = tokio::join!(
            async {
                tokio::try_join!(
                    self.pods(None),
                    self.services(None, None),
                    self.list_as(None, ListParams::default(), policy),
                    self.list::<Namespace>(ListParams::default())
                )
            },
            self.cni_objects(&wanted, None)
        );
        let (pods, services, policies, namespaces) =
            lists.context("policies can be evaluated only against the whole cluster")?;
        proposal.services = services;
        proposal.cluster.context = Some(self.context.clone());
        proposal.cluster.pods = pods;
        proposal.cluster.policies = policies.into_iter().flatten().collect();
        proposal.cluster.namespace_labels =
            namespaces.iter().map(|each| (each.name_any(), each.labels().clone())).collect();
        let may_be_in_force = wanted.kinds.into_iter().filter(|kind| match others.listed(kind) {
            Some(Listed::Objects(objects)) => !objects.is_empty(),
            other => matches!(other, Some(Listed::Unreadable(_))),
        });
        proposal.other_kinds_in_force = may_be_in_force.map(|kind| kind.title.to_owned()).collect();
        Ok(())
    }
}

fn of_event(event: &Event) -> Option<ClusterChange> {
    let reason = event
        .reason
        .as_deref()
        .filter(|reason| event.type_.as_deref() == Some("Warning") || TELLING_REASONS.contains(reason))?;
    let object = &event.involved_object;
    Some(ClusterChange {
        time_ms: last_seen(event)?.as_millisecond().try_into().ok()?,
        kind: object.kind.clone()?,
        namespace: object.namespace.clone(),
        name: object.name.clone()?,
        event: Some(
            Mask::default().apply(&format!("{reason}: {}", event.message.as_deref().unwrap_or_default())),
        ),
        by: None,
    })
}

/// The API keeps only the time of each manager's last write.
fn last_write<K: Object>(object: &K) -> Option<ClusterChange> {
    let writer = last_writer(object, |fields| fields.get("f:spec").is_some())?;
    Some(ClusterChange {
        time_ms: writer.time?.parse::<Timestamp>().ok()?.as_millisecond().try_into().ok()?,
        kind: K::kind(&()).into_owned(),
        namespace: object.namespace(),
        name: object.name_any(),
        event: None,
        by: writer.manager,
    })
}
