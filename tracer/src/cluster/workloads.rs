//! Finds a workload's pods.

use anyhow::{Context as _, Result, ensure};
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        batch::v1::Job,
        core::v1 as core,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{api::ListParams, core::Selector};
use nettrace_core::{model::Pod, names::Name, plan::check::Scalable, target::Workload};

use super::{Api, api::cached, convert};

const MAX_PODS: u32 = 1000;

fn scalable(
    kind: &str,
    metadata: ObjectMeta,
    replicas: Option<i32>,
    template: core::PodTemplateSpec,
) -> Option<Scalable> {
    Some(Scalable {
        name: format!("{kind}/{}", metadata.name?),
        namespace: metadata.namespace?,
        labels: template.metadata?.labels?,
        wants_pods: replicas != Some(0),
    })
}

impl Api {
    async fn selector(&self, workload: Workload, name: &Name) -> Result<(ObjectMeta, Option<LabelSelector>)> {
        Ok(match workload {
            Workload::Deployment => self
                .named(name)
                .await
                .map(|it: Deployment| (it.metadata, it.spec.map(|spec| spec.selector)))?,
            Workload::StatefulSet => self
                .named(name)
                .await
                .map(|it: StatefulSet| (it.metadata, it.spec.map(|spec| spec.selector)))?,
            Workload::DaemonSet => self
                .named(name)
                .await
                .map(|it: DaemonSet| (it.metadata, it.spec.map(|spec| spec.selector)))?,
            Workload::Job => {
                self.named(name).await.map(|it: Job| (it.metadata, it.spec.and_then(|spec| spec.selector)))?
            }
            Workload::Service => {
                let service: core::Service = self.named(name).await?;
                let labels = service.spec.and_then(|spec| spec.selector).filter(|labels| !labels.is_empty());
                (
                    service.metadata,
                    labels.map(|labels| LabelSelector {
                        match_labels: Some(labels),
                        ..LabelSelector::default()
                    }),
                )
            }
        })
    }

    /// What cannot be listed is left out, and its Services then lack endpoints like any other.
    pub async fn scalable(&self, namespace: Option<&str>) -> Vec<Scalable> {
        let (deployments, sets) = tokio::join!(
            self.list_as(namespace, ListParams::default(), |it: Deployment| {
                it.spec.and_then(|spec| scalable("deploy", it.metadata, spec.replicas, spec.template))
            }),
            self.list_as(namespace, ListParams::default(), |it: StatefulSet| {
                it.spec.and_then(|spec| scalable("sts", it.metadata, spec.replicas, spec.template))
            })
        );
        [deployments, sets].into_iter().flatten().flatten().flatten().collect()
    }

    /// Those that have a node and an address, ready or not: a pod may be unready because its calls fail.
    pub async fn pods_of(&self, workload: Workload, name: &Name) -> Result<Vec<Pod>> {
        let (metadata, selector) = self.selector(workload, name).await?;
        let selector = Selector::try_from(selector.context("it has no selector, so it has no pods")?)?;
        let filter = cached().labels_from(&selector).limit(MAX_PODS);
        let listed = self.list_in::<core::Pod>(metadata.namespace.as_deref(), filter).await?;
        let pods = listed
            .into_iter()
            .map(convert::pod)
            .filter(|pod| pod.node.is_some() && !pod.addresses.is_empty());
        let pods: Vec<Pod> = pods.collect();
        ensure!(!pods.is_empty(), "none of its pods is running");
        Ok(pods)
    }
}
