//! The pods and policies around a target. What cannot be read is noted, and costs only detail.

use futures_util::{StreamExt as _, future::join_all, stream};
use itertools::Itertools as _;
use k8s_openapi::api::{
    core::v1::{Namespace, Pod},
    networking::v1::NetworkPolicy,
};
use kube::{ResourceExt as _, api::ListParams};
use nettrace_core::model::{Cluster, Policy, Service};

use super::{
    Api, Unavailable,
    api::{AT_ONCE, cached},
    convert,
};

/// Enough to find an ordinary pod to probe from.
const MAX_PODS_PER_NODE: u32 = 60;
/// Past this, only some nodes get a pod to probe from.
const MAX_NODES: usize = 64;
const MAX_PODS_OF_SERVICE: u32 = 500;

impl Api {
    pub async fn add_surroundings(&self, cluster: &mut Cluster, service: Option<&Service>, nodes: &[String]) {
        let on_node = |node: &String| {
            let running = cached().fields(&format!("spec.nodeName={node},status.phase=Running"));
            self.list_as(None, running.limit(MAX_PODS_PER_NODE), convert::pod)
        };
        let (behind, on_nodes, policies) = tokio::join!(
            self.pods_behind(service),
            stream::iter(nodes.iter().step_by(nodes.len().div_ceil(MAX_NODES).max(1)))
                .map(on_node)
                .buffered(AT_ONCE)
                .collect::<Vec<_>>(),
            self.policies(service)
        );
        let behind = behind.map(|pods| pods.into_iter().map(convert::pod).collect());
        for pods in [behind].into_iter().chain(on_nodes) {
            let pods = note_gap(cluster, pods);
            cluster.add_pods(pods);
        }

        let is_refused = policies.as_ref().is_err_and(Unavailable::is_refusal);
        cluster.policies = note_gap(cluster, policies.map(|(policies, _)| policies));
        // The policies of one namespace say all about its own pods.
        if is_refused {
            let own = self.list_as(Some(self.default_namespace()), ListParams::default(), policy).await;
            cluster.policies = own.into_iter().flatten().flatten().collect();
        }
        if !cluster.policies.is_empty() {
            let mut namespaces = note_gap(cluster, self.list::<Namespace>(ListParams::default()).await);
            // A role in one namespace may get that one.
            if namespaces.is_empty() {
                namespaces.extend(
                    self.namespace(service.map_or(self.default_namespace(), |own| &own.namespace)).await,
                );
            }
            cluster.namespace_labels =
                namespaces.iter().map(|each| (each.name_any(), each.labels().clone())).collect();
        }
    }

    /// Those of more Services than the target.
    pub async fn pods_behind_all(&self, services: &[Service]) -> Vec<nettrace_core::model::Pod> {
        let pods = join_all(services.iter().map(|service| self.pods_behind(Some(service)))).await;
        pods.into_iter().flatten().flatten().map(convert::pod).collect()
    }

    /// The pods that the selector matches. If there are none, those among which it should have.
    async fn pods_behind(&self, service: Option<&Service>) -> Result<Vec<Pod>, Unavailable> {
        let Some(service) = service.filter(|service| !service.selector.is_empty()) else {
            return Ok(Vec::new());
        };
        let some = ListParams::default().limit(MAX_PODS_OF_SERVICE);
        let selector = service.selector.iter().map(|(key, value)| format!("{key}={value}")).join(",");
        let list = |filter: ListParams| self.list_in::<Pod>(Some(&service.namespace), filter);
        let listed: Vec<&String> =
            service.endpoints().filter_map(|each| each.pod.as_ref()).unique().collect();
        let is_small = listed.len() < MAX_PODS_OF_SERVICE as usize;
        let mut selected = if is_small {
            list(cached().limit(MAX_PODS_OF_SERVICE).labels(&selector)).await?
        } else {
            Vec::new()
        };
        // A pod that is missing would be taken for the cause, so the cache's word is not enough for that.
        if selected.is_empty()
            || !listed.iter().all(|&name| selected.iter().any(|pod| pod.name_any() == *name))
        {
            selected = list(some.clone().labels(&selector)).await?;
        }
        if selected.is_empty() { list(some).await } else { Ok(selected) }
    }

    /// With whether they are only those of the Service's namespace.
    pub(super) async fn policies(
        &self,
        service: Option<&Service>,
    ) -> Result<(Vec<Policy>, bool), Unavailable> {
        let own = service.map(|service| service.namespace.as_str());
        match self.list_all_or_in(own, ListParams::default()).await {
            (None, Some(gap)) => Err(gap),
            (policies, gap) => {
                Ok((policies.into_iter().flatten().filter_map(policy).collect(), gap.is_some()))
            }
        }
    }
}

pub(super) fn policy(policy: NetworkPolicy) -> Option<Policy> {
    let manager = convert::manager(&policy.metadata);
    Some(Policy {
        namespace: policy.namespace()?,
        name: policy.name_any(),
        spec: policy.spec?.into(),
        manager,
    })
}

fn note_gap<T>(cluster: &mut Cluster, objects: Result<Vec<T>, Unavailable>) -> Vec<T> {
    objects.unwrap_or_else(|gap| {
        cluster.note_gap(gap.to_string());
        Vec::new()
    })
}
