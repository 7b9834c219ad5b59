//! What any kind of object says: its conditions, its Events, and who has written it.

use std::cmp::Reverse;

use itertools::Itertools as _;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        coordination::v1::Lease,
        core::v1::{Event, Node, Service},
        networking::v1::{Ingress, NetworkPolicy},
    },
    apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry,
    jiff::Timestamp,
};
use kube::{
    ResourceExt as _,
    api::{ApiResource, DynamicObject, ListParams},
};
use nettrace_core::{
    model::{ObjectName, Remark, Statement, Writer},
    quoting::edits,
};
use serde_json::{Value, json};

use super::Interview;
use crate::cluster::{Unavailable, api::by_name, gateways::HttpRoute};

const MAX_REMARKS: usize = 2;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Its holder renews it every two seconds. The rest is room for clocks that differ.
const LEASE_SECONDS: i64 = 300;

/// By the name that kubectl takes.
pub fn kind_of(resource: &str) -> ApiResource {
    match resource {
        "daemonset" => ApiResource::erase::<DaemonSet>(&()),
        "deployment" => ApiResource::erase::<Deployment>(&()),
        "httproute" => ApiResource::erase::<HttpRoute>(&()),
        "ingress" => ApiResource::erase::<Ingress>(&()),
        "networkpolicy" => ApiResource::erase::<NetworkPolicy>(&()),
        "node" => ApiResource::erase::<Node>(&()),
        "replicaset" => ApiResource::erase::<ReplicaSet>(&()),
        "statefulset" => ApiResource::erase::<StatefulSet>(&()),
        _ => ApiResource::erase::<Service>(&()),
    }
}

impl Interview<'_> {
    pub(super) async fn object(
        &self,
        name: &ObjectName,
    ) -> Result<Option<(Statement, DynamicObject)>, Unavailable> {
        let kind = kind_of(&name.resource);
        let object =
            self.api.list_dynamic(&kind, name.namespace.as_deref(), by_name(&name.name)).await?.pop();
        Ok(object.map(|object| (self.statement(&kind.kind, &object, &object.data["status"]), object)))
    }

    pub(super) async fn field(&self, name: &ObjectName, key: &str) -> Result<Option<Statement>, Unavailable> {
        Ok(self.object(name).await?.map(|(statement, object)| with_history(statement, &object, key)))
    }

    pub(super) async fn status(&self, name: &ObjectName) -> Result<Option<Statement>, Unavailable> {
        let Some((statement, _)) = self.object(name).await? else { return Ok(None) };
        Ok(Some(self.with_events(statement).await))
    }

    /// Its Lease, with a condition if that has run out. `None` where it elects no leader.
    pub(super) async fn controller_manager(&self) -> Result<Option<Statement>, Unavailable> {
        let lease =
            self.api.list_in::<Lease>(Some("kube-system"), by_name("kube-controller-manager")).await?.pop();
        Ok(lease.and_then(|lease| {
            let renewed = lease.spec.as_ref()?.renew_time.as_ref()?.0;
            let expired =
                (Timestamp::now().as_second() - renewed.as_second() > LEASE_SECONDS).then(|| Remark {
                    reason: "not renewed since".to_owned(),
                    message: format!("{renewed:.0}"),
                    time: None,
                });
            Some(Statement {
                conditions: Vec::from_iter(expired),
                ..self.statement("Lease", &lease, &Value::Null)
            })
        }))
    }

    /// With the conditions of this status that are not as they should be.
    pub(super) fn statement(&self, kind: &str, object: &impl kube::Resource, status: &Value) -> Statement {
        let conditions = status["conditions"].as_array().into_iter().flatten().filter(|each| is_amiss(each));
        let text = |value: &Value| self.mask.apply(value.as_str().unwrap_or_default());
        let remarks = conditions.map(|each| Remark {
            reason: text(&each["reason"]),
            message: text(&each["message"]),
            time: each["lastTransitionTime"].as_str().map(str::to_owned),
        });
        let remarks = remarks.filter(|each| !each.message.is_empty()).unique_by(|each| each.message.clone());
        Statement {
            kind: kind.to_owned(),
            namespace: object.namespace(),
            name: object.name_any(),
            conditions: remarks.take(MAX_REMARKS).collect(),
            ..Statement::default()
        }
    }

    /// The API has no index of Events, and reads all of a namespace's for this. So only what is amiss is asked about.
    pub(super) async fn with_events(&self, mut statement: Statement) -> Statement {
        let Statement { kind, namespace, name, .. } = &statement;
        let fields = format!("type=Warning,involvedObject.kind={kind},involvedObject.name={name}");
        let filter = ListParams::default().fields(&fields);
        match self.api.list_in::<Event>(Some(namespace.as_deref().unwrap_or("default")), filter).await {
            Ok(events) => {
                let latest = events
                    .iter()
                    .sorted_by_key(|event| Reverse(last_seen(event)))
                    .unique_by(|event| &event.reason);
                let remarks = latest.map(|event| Remark {
                    reason: self.mask.apply(event.reason.as_deref().unwrap_or_default()),
                    message: self.mask.apply(event.message.as_deref().unwrap_or_default()),
                    time: last_seen(event).map(|time| format!("{time:.0}")),
                });
                let is_new =
                    |event: &Remark| statement.conditions.iter().all(|each| each.message != event.message);
                statement.events = remarks.filter(is_new).take(MAX_REMARKS).collect();
            }
            Err(why) => statement.unread.push(format!("the Events of {statement}: {why}")),
        }
        statement
    }
}

/// The others only sum up what is said elsewhere, such as that some container is not ready.
fn is_amiss(condition: &Value) -> bool {
    const SHOULD_HOLD: [&str; 3] = ["PodScheduled", "Progressing", "Ready"];
    const SHOULD_NOT: [&str; 4] = ["Pressure", "Unavailable", "Failure", "DisruptionTarget"];
    let kind = condition["type"].as_str().unwrap_or_default();
    if condition["status"] == "True" {
        SHOULD_NOT.iter().any(|ending| kind.ends_with(ending))
    } else {
        SHOULD_HOLD.contains(&kind) && condition["reason"] != "ContainersNotReady"
    }
}

pub fn last_seen(event: &Event) -> Option<Timestamp> {
    let in_series = event.series.as_ref().and_then(|series| Some(series.last_observed_time.as_ref()?.0));
    in_series
        .or(event.last_timestamp.as_ref().map(|time| time.0))
        .or(event.event_time.as_ref().map(|time| time.0))
}

/// The last manager whose fields fit. `None` where the API keeps no managers.
pub fn last_writer(object: &impl kube::Resource, fits: impl Fn(&Value) -> bool) -> Option<Writer> {
    let time = |entry: &ManagedFieldsEntry| entry.time.as_ref().map(|time| time.0);
    let entries = object.managed_fields();
    let of_status = entries.iter().filter(|entry| entry.subresource.as_deref() == Some("status"));
    let fitting =
        entries.iter().filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| fits(&fields.0)));
    let entry = fitting.max_by_key(|entry| time(entry));
    (!entries.is_empty()).then(|| Writer {
        manager: entry.and_then(|entry| entry.manager.clone()),
        time: entry.and_then(time).map(|time| time.to_string()),
        status_time: of_status.filter_map(time).max().map(|time| time.to_string()),
    })
}

/// Adds who has written this key of the spec, and how it differs from what was last applied. No key is the whole spec.
pub(super) fn with_history(statement: Statement, object: &DynamicObject, key: &str) -> Statement {
    let writer = last_writer(object, |fields| {
        fields.get("f:spec").is_some_and(|spec| key.is_empty() || spec.get(format!("f:{key}")).is_some())
    });
    let field = |object: &Value| {
        if key.is_empty() { object["spec"].clone() } else { json!({key: object["spec"][key]}) }
    };
    let applied = object.annotations().get(LAST_APPLIED).and_then(|text| serde_json::from_str(text).ok());
    let edits = applied.map_or(Vec::new(), |applied: Value| edits(&field(&applied), &field(&object.data)));
    Statement { writer, edits, ..statement }
}
