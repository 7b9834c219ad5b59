//! A CNI's own objects, and its agents' pods.

use futures_util::{StreamExt as _, future::join_all, stream};
use k8s_openapi::{
    api::core::v1::{Namespace, Pod},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{
    ResourceExt as _,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use nettrace_core::{
    dataplane::is_agents_pod,
    model::{Cni, CniObject, Labels, Listed, ObjectKind, Service, SystemPod},
    plan::cni::Wanted,
};
use serde::Deserialize as _;

use super::{
    Api,
    api::{AT_ONCE, by_name, cached},
    convert,
    statements::objects::kind_of,
};

impl Api {
    /// After a policy's drop, this adds what policies are decided by, as it is now.
    pub async fn cni_objects(&self, wanted: &Wanted, service: Option<&Service>) -> Cni {
        let (kinds, with_policies) = (&wanted.kinds, wanted.has_policy_drop);
        let selectors = wanted.pods.iter().map(async |(namespace, name)| {
            Some((format!("{namespace}/{name}"), self.workloads_selector(namespace, name).await?))
        });
        let listings = stream::iter(kinds).map(async |kind| (kind.resource(), self.listed(kind).await));
        let (selectors, objects, policies, namespaces) = tokio::join!(
            join_all(selectors),
            listings.buffer_unordered(AT_ONCE).collect(),
            async { if with_policies { self.policies(service).await.ok() } else { None } },
            async {
                if with_policies { self.list::<Namespace>(ListParams::default()).await.ok() } else { None }
            },
        );
        let namespace_labels =
            namespaces.iter().flatten().map(|each| (each.name_any(), each.labels().clone())).collect();
        let is_one_namespace = policies.as_ref().is_some_and(|&(_, is_one)| is_one);
        Cni {
            objects,
            policies: policies.map(|(all, _)| all),
            is_one_namespace,
            namespace_labels,
            selectors: selectors.into_iter().flatten().collect(),
            ..Cni::default()
        }
    }

    /// `None` unless the pod's controller can be read, and selects by labels alone.
    async fn workloads_selector(&self, namespace: &str, pod: &str) -> Option<Labels> {
        let pod = self.find_pod(namespace, pod).await.ok()??;
        let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
        let kind = Some(kind_of(&owner.kind.to_lowercase())).filter(|kind| kind.kind == owner.kind)?;
        let workload = self.list_dynamic(&kind, Some(namespace), by_name(&owner.name)).await.ok()?.pop()?;
        let selector = LabelSelector::deserialize(&workload.data["spec"]["selector"]).ok()?;
        selector.match_labels.filter(|_| selector.match_expressions.is_none())
    }

    async fn listed(&self, kind: &ObjectKind) -> Listed {
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(kind.group, kind.version, ""),
            kind.plural,
        );
        let filter = kind.only.map_or_else(ListParams::default, |(name, _)| by_name(name));
        match self.list_kind(&resource, filter).await {
            Ok(Some(objects)) => Listed::Objects(objects.iter().map(|each| object(kind, each)).collect()),
            Ok(None) => Listed::NotInstalled,
            Err(why) => Listed::Unreadable(why.to_string()),
        }
    }

    /// A node whose pods cannot be listed is left out.
    pub async fn system_pods(&self, nodes: Vec<String>) -> Cni {
        let of_node = async |node: String| {
            let filter = cached().fields(&format!("spec.nodeName={node}"));
            let pods = self.list::<Pod>(filter).await.ok()?;
            Some((node, pods.into_iter().filter(|pod| is_agents_pod(pod.labels())).map(system_pod).collect()))
        };
        let found: Vec<_> = stream::iter(nodes).map(of_node).buffer_unordered(AT_ONCE).collect().await;
        Cni { pods: found.into_iter().flatten().collect(), ..Cni::default() }
    }
}

fn object(kind: &ObjectKind, object: &DynamicObject) -> CniObject {
    let data = &object.data;
    let setting = |key: &&str| Some(((*key).to_owned(), data["data"].get(key)?.clone()));
    CniObject {
        namespace: object.namespace(),
        name: object.name_any(),
        labels: object.labels().clone(),
        spec: kind
            .only
            .map_or_else(|| data["spec"].clone(), |(_, keys)| keys.iter().filter_map(setting).collect()),
        specs: data["specs"].as_array().cloned().unwrap_or_default(),
        manager: convert::manager(&object.metadata),
    }
}

fn system_pod(pod: Pod) -> SystemPod {
    let is_static = pod.annotations().contains_key("kubernetes.io/config.mirror");
    let daemon_set =
        pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet").map(|owner| owner.name.clone());
    let pod = convert::pod(pod);
    SystemPod {
        namespace: pod.namespace,
        name: pod.name,
        labels: pod.labels,
        unready: pod.unready,
        is_static,
        daemon_set,
    }
}
