//! The workloads behind a Service, and their rollouts.

use std::cmp::Reverse;

use futures_util::future::{join_all, try_join_all};
use itertools::Itertools as _;
use k8s_openapi::{api::apps::v1::ReplicaSet, jiff::Timestamp};
use kube::{ResourceExt as _, api::DynamicObject};
use nettrace_core::{
    model::{Labels, Rollout, Statement},
    quoting::differences,
};
use serde_json::json;

use super::{
    Interview,
    objects::{kind_of, with_history},
};
use crate::cluster::{
    Unavailable,
    api::{by_name, cached},
};

const MAX_WORKLOADS: usize = 2;
/// An older rollout is no news.
const RECENT_SECONDS: i64 = 24 * 3600;
const REVISION: &str = "deployment.kubernetes.io/revision";

impl Interview<'_> {
    /// Those whose pods would have all of these labels. One that wants pods comes first.
    pub(super) async fn workloads(
        &self,
        namespace: &str,
        selector: &Labels,
    ) -> Result<Vec<Statement>, Unavailable> {
        let kinds = ["deployment", "statefulset", "daemonset"].map(kind_of);
        let lists =
            try_join_all(kinds.iter().map(|kind| self.api.list_dynamic(kind, Some(namespace), cached())))
                .await?;
        let is_selected = |workload: &DynamicObject| {
            let labels = &workload.data["spec"]["template"]["metadata"]["labels"];
            selector.iter().all(|(key, value)| labels[key] == **value)
        };
        let all = kinds.iter().zip(&lists).flat_map(|(kind, list)| list.iter().map(move |each| (kind, each)));
        let statements = all.filter(|(_, each)| is_selected(each)).map(|(kind, workload)| {
            let replicas = workload.data["spec"]["replicas"].as_i64();
            let statement =
                Statement { replicas, ..self.statement(&kind.kind, workload, &workload.data["status"]) };
            if replicas == Some(0) { with_history(statement, workload, "replicas") } else { statement }
        });
        let chosen = statements.sorted_by_key(|each| each.replicas == Some(0)).take(MAX_WORKLOADS);
        let with_reasons = async |statement: Statement| {
            let has_reason = statement.replicas == Some(0) || !statement.conditions.is_empty();
            if has_reason { statement } else { self.with_events(statement).await }
        };
        Ok(join_all(chosen.map(with_reasons)).await)
    }

    /// The one that made this `ReplicaSet`, if it is recent and not the first.
    pub(super) async fn rollout(
        &self,
        namespace: &str,
        replica_set: &str,
    ) -> Result<Option<Rollout>, Unavailable> {
        let own = self.api.list_in::<ReplicaSet>(Some(namespace), by_name(replica_set)).await?.pop();
        let created = own.as_ref().and_then(ReplicaSet::creation_timestamp).map(|time| time.0);
        let is_recent = |time: &Timestamp| Timestamp::now().as_second() - time.as_second() < RECENT_SECONDS;
        let (Some(own), Some(created)) = (own, created.filter(is_recent)) else { return Ok(None) };

        let labels = own.spec.iter().flat_map(|spec| spec.selector.match_labels.iter().flatten());
        let shared = labels
            .filter(|(key, _)| *key != "pod-template-hash")
            .map(|(key, value)| format!("{key}={value}"));
        let all = self
            .api
            .list_in::<ReplicaSet>(Some(namespace), cached().labels(&shared.format(",").to_string()))
            .await?;
        let earlier = all.iter().filter(|each| {
            each.owner_references() == own.owner_references() && revision(each) < revision(&own)
        });
        let template = |set: &ReplicaSet| json!(set.spec.as_ref().and_then(|spec| spec.template.as_ref()));
        Ok(earlier.min_by_key(|each| Reverse(revision(each))).and_then(|previous| {
            Some(Rollout {
                deployment: own.owner_references().first()?.name.clone(),
                revision: revision(&own)?,
                time: created.to_string(),
                differences: differences(&template(previous), &template(&own)),
            })
        }))
    }
}

fn revision(set: &ReplicaSet) -> Option<u64> {
    set.annotations().get(REVISION)?.parse().ok()
}
